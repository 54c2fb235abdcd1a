#include "ir/tensor.h"

#include "base/text.h"

NamedTensor *named_tensor_find(const NamedTensors *list, const char *name) {
    for (int i = 0; i < list->n; i++)
        if (same_text(list->at[i].name, name)) return &list->at[i];
    return NULL;
}

Status tensor_allocate(Arena *a, Loc loc, const Type *type, Tensor *out) {
    *out = (Tensor){.type = *type, .data = arena_try_bulk(a, (size_t)type_bytes(type))};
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
