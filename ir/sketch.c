#include "ir/sketch.h"

#include <xxhash.h>

void sketch_word(Sketch *s, uint64_t word) {
    if (s->hash)
        XXH3_128bits_update(s->hash, &word, sizeof word);
    else
        PUSH(s->arena, &s->words, word);
}

void sketch_bytes(Sketch *s, const void *data, int64_t bytes) {
    sketch_word(s, (uint64_t)bytes);
    if (s->hash && bytes) XXH3_128bits_update(s->hash, data, (size_t)bytes);
    for (int64_t at = 0; !s->hash && at < bytes; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)data + at, (size_t)min_i64(sizeof word, bytes - at));
        sketch_word(s, word);
    }
}

void sketch_text(Sketch *s, const char *text) { sketch_bytes(s, text, (int64_t)strlen(text)); }

void sketch_type(Sketch *s, const Type *type) {
    sketch_word(s, type->dtype);
    sketch_bytes(s, type->dims, type->rank * (int64_t)sizeof *type->dims);
}

void sketch_tensor(Sketch *s, const Tensor *tensor) {
    sketch_type(s, &tensor->type);
    sketch_text(s, tensor->file ? tensor->file->path : "");
    sketch_word(s, tensor->file ? (uint64_t)tensor->offset : 0);
    if (tensor->data) sketch_bytes(s, tensor->data, type_bytes(&tensor->type));
}

void sketch_split(Sketch *s, Split split) {
    const int64_t facts[] = {split.kind, split.axis, split.outer, split.inner};
    sketch_bytes(s, facts, sizeof facts);
    const PartRanges *parts = split.parts;
    if (!parts) return;
    sketch_bytes(s, parts->first, (parts->n_parts + 1) * (int64_t)sizeof *parts->first);
    sketch_bytes(s, parts->ranges, parts->first[parts->n_parts] * (int64_t)sizeof *parts->ranges);
}

static void sketch_attr(Sketch *s, const Attr *attr) {
    sketch_text(s, attr->name);
    switch (attr->kind) {
    case ATTR_INT:
    case ATTR_FLOAT: sketch_word(s, (uint64_t)attr->i); break;
    case ATTR_STRING: sketch_text(s, attr->s); break;
    case ATTR_INTS:
    case ATTR_FLOATS: sketch_bytes(s, attr->ints, attr->n * (int64_t)sizeof(int64_t)); break;
    case ATTR_STRINGS:
        sketch_word(s, (uint64_t)attr->n);
        for (int i = 0; i < attr->n; i++) sketch_text(s, attr->strings[i]);
        break;
    case ATTR_TENSOR: sketch_tensor(s, attr->tensor); break;
    case ATTR_LAYOUT:
        sketch_text(s, attr->layout->mesh->name);
        for (int d = 0; d < attr->layout->mesh->n_dims; d++)
            sketch_split(s, attr->layout->splits[d]);
        break;
    }
}

void sketch_op(Sketch *s, const Node *n) {
    const int counts[] = {n->opset, n->n_in, n->n_out, n->n_attrs};
    sketch_word(s, (uintptr_t)n->op);
    sketch_bytes(s, counts, sizeof counts);
    for (int i = 0; i < n->n_attrs; i++) sketch_attr(s, &n->attrs[i]);
}
