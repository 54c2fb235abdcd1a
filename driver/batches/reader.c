#include "driver/batches/reader.h"

#include "base/hash.h"
#include "formats/tensors/tensor_convert.h"
#include "formats/tensors/tensor_file.h"

typedef struct {
    RowReader reader;
    Tensor unconverted; /* Without data if the model takes the stored element type. */
} Column;

struct Batches {
    Arena *arena;
    const Batching *batching;
    Column *columns; /* By input that is cut. */
    VEC(Batch *) buffers;
};

Status batches_open(Arena *a, const Batching *batching, Batches **out) {
    Batches *b = *out = NEW(a, Batches);
    *b = (Batches){
        .arena = a, .batching = batching, .columns = NEW_ARRAY(a, Column, batching->cut.n)};
    for (int i = 0; i < batching->cut.n; i++) {
        const StoredTensor *input = &batching->cut.at[i].stored;
        if (batching->cut.at[i].stand_in) continue;
        const bool reads_all = batching->rows > 0 && batching->rows == input->type.dims[0];
        TRY(row_reader_start(a, input, batching->size, reads_all, &b->columns[i].reader));
        Type stored = with_rows(input->type, batching->size);
        DType wanted = batching->cut.at[i].dtype;
        if (wanted == stored.dtype) continue;
        TRY(tensor_allocate(a, FILE_LOC(input->source.path), &stored, &b->columns[i].unconverted));
        notice_if_rounded(a->cx, input->name, stored.dtype, wanted);
    }
    return STATUS_OK;
}

static Status add_buffer(Batches *b, Batch **out) {
    const Batching *batching = b->batching;
    Batch *batch = *out = NEW(b->arena, Batch);
    batch->index = -1;
    for (int i = 0; i < batching->cut.n; i++) {
        const StoredTensor *input = &batching->cut.at[i].stored;
        Type type = batch_input_type(&batching->cut.at[i], batching->size);
        PUSH(b->arena, &batch->inputs, (NamedTensor){input->name});
        batch->inputs.at[i].tensor = (Tensor){.type = type, .file = batching->cut.at[i].stand_in};
        if (batching->cut.at[i].stand_in) continue;
        TRY(tensor_allocate(b->arena, FILE_LOC(input->source.path), &type,
                            &batch->inputs.at[i].tensor));
    }
    for (int i = 0; i < batching->whole.n; i++)
        PUSH(b->arena, &batch->inputs, batching->whole.at[i]);
    for (int i = 0; i < batching->starts.n; i++)
        PUSH(b->arena, &batch->inputs, batching->starts.at[i]);
    PUSH(b->arena, &b->buffers, batch);
    return STATUS_OK;
}

static Status read_rows(Ctx *cx, Column *c, int64_t first, const Tensor *to) {
    if (!c->unconverted.data) return row_reader_read(&c->reader, first, to);
    const StoredTensor *input = &c->reader.stored;
    c->unconverted.type.dims[0] = to->type.dims[0];
    TRY(row_reader_read(&c->reader, first, &c->unconverted));
    return tensor_convert_part(cx, FILE_LOC(input->source.path), input->name,
                               first * dims_product(input->type.dims, 1, input->type.rank),
                               &c->unconverted, to);
}

/* With a real row, since made-up ones could fail: an index, a divisor. */
static void pad(Tensor *t, int64_t size) {
    const int64_t rows = t->type.dims[0];
    t->type.dims[0] = size;
    const size_t row_bytes = (size_t)(type_bytes(&t->type) / size);
    char *data = t->data;
    if (rows == 0) memset(data, 0, (size_t)size * row_bytes);
    for (int64_t row = rows; rows && row < size; row++)
        memcpy(data + (size_t)row * row_bytes, data + (size_t)(rows - 1) * row_bytes, row_bytes);
}

static Status fill(Batches *b, int64_t index, Batch *batch) {
    const Batching *batching = b->batching;
    const int64_t first = batching->first + rows_before_batch(batching, index);
    const int64_t rows = rows_of_batch(batching, index);
    batch->index = -1;
    batch->hash = (uint64_t)index;
    batch->inputs.n = batching->cut.n + batching->whole.n + (index == 0 ? batching->starts.n : 0);
    for (int i = 0; i < batching->cut.n; i++) {
        Tensor *t = &batch->inputs.at[i].tensor;
        t->type.dims[0] = t->file && batching->padded ? batching->size : rows;
        if (t->file) continue;
        if (rows) TRY(read_rows(b->arena->cx, &b->columns[i], first, t));
        batch->hash = hash_long(t->data, (size_t)type_bytes(&t->type), batch->hash);
        if (batching->padded || rows == 0) pad(t, batching->size);
    }
    batch->index = index;
    return STATUS_OK;
}

Status batches_take(Batches *b, int64_t index, Batch **out) {
    Batch *batch = NULL;
    for (int i = 0; !batch && i < b->buffers.n; i++)
        if (!b->buffers.at[i]->taken) batch = b->buffers.at[i];
    if (!batch) TRY(add_buffer(b, &batch));
    if (batch->index != index) TRY(fill(b, index, batch));
    batch->taken = true;
    *out = batch;
    return STATUS_OK;
}
