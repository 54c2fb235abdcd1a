#include "ir/tensor.h"

#include <xxhash.h>

#include "base/pages.h"
#include "base/text.h"

NamedTensor *named_tensor_find(const NamedTensors *list, const char *name) {
    for (int i = 0; i < list->n; i++)
        if (same_text(list->at[i].name, name)) return &list->at[i];
    return NULL;
}

Status tensor_allocate(Arena *a, Loc loc, const Type *type, Tensor *out) {
    *out = (Tensor){.type = *type, .data = arena_try_pages(a, (size_t)type_bytes(type))};
    if (out->data) return STATUS_OK;
    return REFUSE(a->cx, loc, "not enough memory for %s (%s)", type_text(a, &out->type),
                  bytes_text(a, (double)type_bytes(&out->type)));
}

Status tensor_read(const Tensor *t, int64_t offset, int64_t bytes, void *to) {
    if (bytes == 0) return STATUS_OK;
    if (t->file) return data_file_read(t->file, t->offset + offset, bytes, to);
    memcpy(to, (const char *)t->data + offset, (size_t)bytes);
    return STATUS_OK;
}

Status tensor_load(Arena *a, const Tensor *t, Tensor *out) {
    const Tensor source = *t;
    *out = source;
    if (!source.file) return STATUS_OK;
    TRY(tensor_allocate(a, FILE_LOC(source.file->path), &source.type, out));
    return tensor_read(&source, 0, type_bytes(&source.type), out->data);
}

Status tensor_hash(Ctx *cx, const Tensor *t, Progress *progress, uint64_t *out) {
    const int64_t bytes = type_bytes(&t->type);
    Arena brief = {.cx = cx};
    char *chunk = arena_try_bulk(&brief, (size_t)min_i64(bytes, CHECKED_CHUNK_BYTES));
    Status status = chunk ? STATUS_OK : FAIL(cx, STATUS_FAILED, NO_LOC, "out of memory");
    *out = 0;
    for (int64_t at = 0; at < bytes && status == STATUS_OK; at += CHECKED_CHUNK_BYTES) {
        int64_t length = min_i64(bytes - at, CHECKED_CHUNK_BYTES);
        status = tensor_read(t, at, length, chunk);
        if (status == STATUS_OK) *out = XXH3_64bits_withSeed(chunk, (size_t)length, *out);
        ctx_advance(cx, progress, length);
    }
    arena_reset(&brief);
    return status;
}
