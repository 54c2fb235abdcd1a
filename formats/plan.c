#include "formats/plan.h"

#include <inttypes.h>
#include <xxhash.h>

#include "base/files/out_file.h"
#include "formats/protobuf/wire.h"
#include "formats/sniff.h"
#include "ir/text.h"
#include "ops/registry.h"

enum {
    PLAN_VERSION = 1,
    PAGE_BYTES = 4096,
    TENSOR_ALIGNMENT = 64,
    MAX_CHUNK_BYTES = 64 << 20,
    INLINE_BYTES = 256, /* A tensor this small and in memory stays in the text. */
};

static const char signature[8] = {'\x89', 'M', 'E', 'S', 'H', 'C', '\r', '\n'};

typedef struct {
    char signature[8];
    uint64_t version, description_bytes, checksum;
} Header;

static int64_t weights_start(uint64_t description_bytes) {
    return round_up((int64_t)(sizeof(Header) + description_bytes), PAGE_BYTES);
}

bool file_is_plan(DataFile *file) {
    char first[sizeof signature];
    return file->size >= (int64_t)sizeof first &&
           data_file_read(file, 0, sizeof first, first) == STATUS_OK &&
           memcmp(first, signature, sizeof first) == 0;
}

static Status refuse_damaged(const DataFile *file, const char *cause) {
    return REFUSE(file->arena->cx, FILE_LOC(file->path), "is damaged: %s; copy or compile it again",
                  cause);
}

static Status refuse_size(const DataFile *file, int64_t expected) {
    return REFUSE(file->arena->cx, FILE_LOC(file->path),
                  "is %s: it has %" PRId64 " bytes where %" PRId64
                  " were expected; copy or compile it again",
                  file->size < expected ? "truncated" : "damaged", file->size, expected);
}

static Status read_header(DataFile *file, Header *header) {
    Ctx *cx = file->arena->cx;
    if (!file_is_plan(file)) {
        FileKind kind;
        TRY(sniff_file(file, &kind));
        return refuse_file_kind(cx, file->path, kind, "a meshc plan");
    }
    if (file->size < (int64_t)sizeof *header) return refuse_size(file, PAGE_BYTES);
    TRY(data_file_read(file, 0, sizeof *header, header));
    if (header->version < 1 || header->version > PLAN_VERSION)
        return REFUSE(cx, FILE_LOC(file->path),
                      "has plan format version %" PRIu64 ", but meshc " MESHC_VERSION
                      " reads up to version %d; use a newer meshc, or compile it again",
                      header->version, PLAN_VERSION);
    if (header->description_bytes > MAX_WIRE_BYTES)
        return refuse_damaged(file, "its header is wrong");
    int64_t start = weights_start(header->description_bytes);
    return file->size < start ? refuse_size(file, start) : STATUS_OK;
}

static bool describes_weights(const PlanDescription *d) {
    return d->weight_bytes >= 0 && d->weight_bytes <= INT64_MAX / 2 && d->chunk_bytes > 0 &&
           d->chunk_bytes <= MAX_CHUNK_BYTES &&
           (int64_t)d->n_checksums == ceil_div(d->weight_bytes, d->chunk_bytes);
}

Status plan_open(DataFile *file, Plan *out) {
    Header header;
    TRY(read_header(file, &header));
    int64_t start = weights_start(header.description_bytes);
    int64_t padded = start - (int64_t)sizeof header;
    Arena *work = arena_child(file->arena);
    uint8_t *bytes = NEW_ARRAY(work, uint8_t, padded);
    TRY(data_file_read(file, sizeof header, padded, bytes));
    if (XXH3_64bits(bytes, (size_t)padded) != header.checksum)
        return refuse_damaged(file, "the checksum of its description is wrong");

    WireSource source = {.path = file->path,
                         .what = "a meshc plan",
                         .data = bytes,
                         .length = header.description_bytes};
    ProtobufCMessage *message;
    TRY(wire_read(file->arena, &source, &meshc__plan_file__descriptor, &message));
    arena_reset(work);
    const PlanDescription *d = (PlanDescription *)message;
    if (!describes_weights(d)) return refuse_damaged(file, "its description is malformed");
    if (file->size != start + d->weight_bytes) return refuse_size(file, start + d->weight_bytes);
    file->checksums = d->checksums;
    file->checked_from = start;
    file->chunk_bytes = d->chunk_bytes;
    *out = (Plan){d, file};
    return STATUS_OK;
}

/* Whatever file the text names, a plan refers to nothing outside itself. */
static Status open_weight(void *user, Loc loc, const char *path, Tensor *tensor) {
    (void)loc, (void)path;
    const Plan *plan = user;
    if (tensor->offset < 0 ||
        tensor->offset > plan->description->weight_bytes - type_bytes(&tensor->type))
        return refuse_damaged(plan->file, "a tensor lies outside its weights");
    tensor->file = plan->file;
    tensor->offset += plan->file->checked_from;
    return STATUS_OK;
}

Status plan_read_module(Ctx *cx, const Plan *plan, ProtobufCBinaryData text, Module **out) {
    return ir_read(cx, all_ops(), plan->file->path,
                   arena_strndup(&cx->arena, (const char *)text.data, text.len), text.len,
                   &(TensorOpener){open_weight, (void *)plan}, out);
}

typedef struct {
    Tensor tensor;
    int64_t offset; /* From the start of the weights. */
} Weight;

/* The tensors in the order in which the programs first mention them, each once. */
typedef struct {
    Arena *arena;
    VEC(Weight *) list;
    Map by_place;
    int64_t bytes;
} Weights;

static bool add_weight(void *user, const Tensor *t, const char **path, int64_t *offset) {
    Weights *w = user;
    int64_t bytes = type_bytes(&t->type);
    if (!t->file && bytes <= INLINE_BYTES) return false;
    const int64_t place[] = {(intptr_t)t->file, t->file ? t->offset : (intptr_t)t->data, bytes};
    Weight *weight = map_get(&w->by_place, place, sizeof place);
    if (!weight) {
        weight = NEW(w->arena, Weight);
        *weight = (Weight){*t, round_up(w->bytes, TENSOR_ALIGNMENT)};
        w->bytes = weight->offset + bytes;
        *map_slot(w->arena, &w->by_place, place, sizeof place) = weight;
        PUSH(w->arena, &w->list, weight);
    }
    *path = "weights";
    *offset = weight->offset;
    return true;
}

static ProtobufCBinaryData module_text(const Module *m, Weights *w) {
    Text text = {.arena = w->arena};
    ir_print(m, &(PrintOptions){.origins = true, .relocate = add_weight, .user = w}, &text);
    return (ProtobufCBinaryData){text.length, (uint8_t *)text.data};
}

static Status write_weights(OutFile *file, const Weights *w, uint64_t *checksums) {
    char *chunk = NEW_ARRAY(w->arena, char, CHECKED_CHUNK_BYTES);
    int next = 0; /* The first weight that is not wholly written. */
    Progress progress = {.work = "Writing the plan", .unit = NULL, .done = 0, .total = w->bytes};
    ctx_progress(w->arena->cx, progress);
    for (int64_t start = 0; start < w->bytes; start += CHECKED_CHUNK_BYTES) {
        int64_t end = min_i64(start + CHECKED_CHUNK_BYTES, w->bytes);
        memset(chunk, 0, CHECKED_CHUNK_BYTES);
        for (; next < w->list.n && w->list.at[next]->offset < end; next++) {
            const Weight *weight = w->list.at[next];
            int64_t from = max_i64(weight->offset, start);
            int64_t to = weight->offset + type_bytes(&weight->tensor.type);
            TRY(tensor_read(&weight->tensor, from - weight->offset, min_i64(to, end) - from,
                            chunk + (from - start)));
            if (to > end) break;
        }
        checksums[start / CHECKED_CHUNK_BYTES] = XXH3_64bits(chunk, (size_t)(end - start));
        TRY(out_file_write(file, chunk, (size_t)(end - start)));
        ctx_advance(w->arena->cx, &progress, end - start);
    }
    return STATUS_OK;
}

Status plan_write(Arena *a, const char *path, PlanDescription description, const Module *source,
                  const Module *lowered) {
    PlanDescription *d = &description;
    Weights weights = {.arena = a};
    d->source = module_text(source, &weights);
    d->has_lowered = lowered != NULL;
    if (lowered) d->lowered = module_text(lowered, &weights);
    d->weight_bytes = weights.bytes;
    d->chunk_bytes = CHECKED_CHUNK_BYTES;
    d->n_checksums = (size_t)ceil_div(weights.bytes, CHECKED_CHUNK_BYTES);
    d->checksums = NEW_ARRAY(a, uint64_t, d->n_checksums);

    /* Checksums have a fixed width, so the description's length is known before they are. */
    Header header = {.version = PLAN_VERSION,
                     .description_bytes = meshc__plan_file__get_packed_size(d)};
    if (header.description_bytes > MAX_WIRE_BYTES)
        return REFUSE(a->cx, FILE_LOC(path), "the program's text passes a plan's limit of 1 GiB");
    size_t front_bytes = (size_t)weights_start(header.description_bytes);
    uint8_t *front = NEW_ARRAY(a, uint8_t, front_bytes);
    OutFile *file;
    TRY(out_file_create(a, path, &file));
    TRY(out_file_write(file, front, front_bytes));
    TRY(write_weights(file, &weights, d->checksums));

    meshc__plan_file__pack(d, front + sizeof header);
    memcpy(header.signature, signature, sizeof signature);
    header.checksum = XXH3_64bits(front + sizeof header, front_bytes - sizeof header);
    memcpy(front, &header, sizeof header);
    TRY(out_file_overwrite(file, 0, front, front_bytes));
    return out_file_commit(file);
}
