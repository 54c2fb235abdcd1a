#include "ir/sketch.h"

#include <xxhash.h>

static void hash_bytes(const void *data, size_t bytes, uint64_t digest[2]) {
    const XXH128_hash_t hash = XXH3_128bits(data, bytes);
    digest[0] = hash.low64, digest[1] = hash.high64;
}

void sketch_digest(const Sketch *s, uint64_t digest[2]) {
    hash_bytes(s->hash->words, (size_t)s->hash->n * sizeof(uint64_t), digest);
}

void sketch_word(Sketch *s, uint64_t word) {
    Hasher *h = s->hash;
    if (!h) {
        PUSH(s->arena, &s->words, word);
        return;
    }
    if (h->n == COUNT_OF(h->words)) sketch_digest(s, h->words), h->n = 2;
    h->words[h->n++] = word;
}

void sketch_bytes(Sketch *s, const void *data, int64_t bytes) {
    enum { WORD = sizeof(uint64_t), FEW_BYTES = 6 * WORD };
    sketch_word(s, (uint64_t)bytes);
    uint64_t digest[2];
    if (s->hash && bytes > FEW_BYTES) {
        hash_bytes(data, (size_t)bytes, digest);
        data = digest, bytes = sizeof digest;
    }
    const uint8_t *next = data;
    uint64_t word = 0;
    for (; bytes >= WORD; bytes -= WORD, next += WORD) {
        memcpy(&word, next, WORD);
        sketch_word(s, word);
    }
    if (!bytes) return;
    for (word = 0; bytes > 0; bytes--) word = word << 8 | next[bytes - 1];
    sketch_word(s, word);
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
