#include "formats/tensors/stored_tensor.h"

#include "base/text.h"
#include "formats/folder.h"
#include "mesh/view.h"

enum { LEAST_READ_BYTES = 4096 };

static Status read_file(const ByteSource *s, int64_t offset, int64_t bytes, void *to) {
    return data_file_read(s->state, offset, bytes, to);
}

ByteSource bytes_of_file(DataFile *file) {
    return (ByteSource){file->path, file->size, read_file, file};
}

const StoredTensor *stored_find(const StoredTensors *list, const char *name) {
    for (int i = 0; i < list->n; i++)
        if (same_text(list->at[i].name, name)) return &list->at[i];
    return NULL;
}

static Status read_tensor(const ByteSource *s, int64_t offset, int64_t bytes, void *to) {
    return tensor_read(s->state, offset, bytes, to);
}

StoredTensor stored_from(Arena *a, const char *path, const Tensor *t) {
    if (t->file) {
        StoredTensor s = {.type = t->type, .source = bytes_of_file(t->file), .offset = t->offset};
        s.source.path = path;
        return s;
    }
    return (StoredTensor){
        .type = t->type,
        .source = {path, type_bytes(&t->type), read_tensor, COPY_ARRAY(a, Tensor, t, 1)}};
}

DataFile *stored_file(const StoredTensor *s) {
    return s->source.read == read_file ? s->source.state : NULL;
}

bool stored_is_transposed(const StoredTensor *s) {
    return s->fortran_order && s->type.rank > 1 && type_elements(&s->type) > 0;
}

static Status read_elements(const StoredTensor *s, int64_t first, int64_t count, void *to) {
    int64_t size = dtype_size(s->type.dtype);
    return count ? s->source.read(&s->source, s->offset + first * size, count * size, to)
                 : STATUS_OK;
}

static void swap_bytes(const Tensor *t) {
    int size = dtype_size(t->type.dtype);
    for (char *e = t->data, *end = e + type_bytes(&t->type); e < end; e += size)
        for (int i = 0; i < size / 2; i++) {
            char byte = e[i];
            e[i] = e[size - 1 - i];
            e[size - 1 - i] = byte;
        }
}

void stored_normalise(const StoredTensor *s, const Tensor *t) {
    if (s->big_endian) swap_bytes(t);
    tensor_normalise_bools(t);
}

/* `from` has `from_rows` rows, in Fortran order; `to` gets those from `first` on. */
static void copy_from_fortran_order(const char *from, int64_t from_rows, int64_t first,
                                    const Tensor *to) {
    const Type *type = &to->type;
    View view = {.type = *type, .strides = {1}};
    for (int i = 1; i < type->rank; i++)
        view.strides[i] = from_rows * dims_product(type->dims, 1, i);
    const int last = type->rank - 1;
    const int64_t size = dtype_size(type->dtype), step = view.strides[last] * size;
    char *next = to->data;
    for (int64_t line = 0, n_lines = dims_product(type->dims, 0, last); line < n_lines; line++) {
        const char *start = from + (first + view_offset_of(&view, last, line)) * size;
        for (int64_t i = 0; i < type->dims[last]; i++, next += size)
            memcpy(next, start + i * step, (size_t)size);
    }
}

Status stored_load(Arena *a, const StoredTensor *s, Tensor *out) {
    Loc loc = FILE_LOC(s->source.path);
    TRY(tensor_allocate(a, loc, &s->type, out));
    if (stored_is_transposed(s)) {
        Arena *brief = arena_child(a);
        Tensor raw;
        TRY(tensor_allocate(brief, loc, &s->type, &raw));
        TRY(read_elements(s, 0, type_elements(&s->type), raw.data));
        copy_from_fortran_order(raw.data, s->type.dims[0], 0, out);
        arena_reset(brief);
    } else {
        TRY(read_elements(s, 0, type_elements(&s->type), out->data));
    }
    stored_normalise(s, out);
    return STATUS_OK;
}

static Status verify(const StoredTensor *s) {
    return s->source.verify ? s->source.verify(&s->source) : STATUS_OK;
}

Status row_reader_start(Arena *a, const StoredTensor *s, int64_t most_rows, bool reads_all,
                        RowReader *out) {
    const int64_t size = dtype_size(s->type.dtype), rows = s->type.dims[0];
    *out = (RowReader){*s, size * dims_product(s->type.dims, 1, s->type.rank)};
    if (!stored_is_transposed(s)) return reads_all ? STATUS_OK : verify(s);
    Loc loc = FILE_LOC(s->source.path);
    if (s->source.compressed && type_bytes(&s->type) > MAX_WINDOW_BYTES)
        return REFUSE(a->cx, loc,
                      "is compressed, in Fortran order and larger than %s, so it cannot be read a "
                      "batch at a time; save it uncompressed, or after numpy.ascontiguousarray",
                      bytes_text(a, MAX_WINDOW_BYTES));
    int64_t ahead = min_i64(LEAST_READ_BYTES / size, MAX_WINDOW_BYTES / out->row_bytes);
    Type window = s->type;
    if (!s->source.compressed) window.dims[0] = min_i64(rows, max_i64(most_rows, ahead));
    if (!reads_all || window.dims[0] < rows) TRY(verify(s));
    return tensor_allocate(a, loc, &window, &out->window);
}

static Status move_window(RowReader *r, int64_t first) {
    const StoredTensor *s = &r->stored;
    const int64_t rows = s->type.dims[0], held = r->window.type.dims[0];
    const int64_t size = dtype_size(s->type.dtype), columns = r->row_bytes / size;
    r->window_first = min_i64(first, rows - held);
    r->window_rows = 0;
    if (held == rows) TRY(read_elements(s, 0, rows * columns, r->window.data));
    for (int64_t c = 0; held < rows && c < columns; c++)
        TRY(read_elements(s, c * rows + r->window_first, held,
                          (char *)r->window.data + c * held * size));
    r->window_rows = held;
    return STATUS_OK;
}

Status row_reader_read(RowReader *r, int64_t first, const Tensor *to) {
    const StoredTensor *s = &r->stored;
    if (stored_is_transposed(s)) {
        if (first < r->window_first || first + to->type.dims[0] > r->window_first + r->window_rows)
            TRY(move_window(r, first));
        copy_from_fortran_order(r->window.data, r->window_rows, first - r->window_first, to);
    } else {
        int64_t columns = dims_product(s->type.dims, 1, s->type.rank);
        TRY(read_elements(s, first * columns, type_elements(&to->type), to->data));
    }
    stored_normalise(s, to);
    return STATUS_OK;
}
