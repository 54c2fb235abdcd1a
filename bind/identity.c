#include "bind/identity.h"

#define XXH_STATIC_LINKING_ONLY /* For a state on the stack. */
#include <xxhash.h>

#include "ops/build.h"

typedef XXH3_state_t Hash;

static void begin(Hash *h) {
    XXH3_INITSTATE(h);
    XXH3_128bits_reset(h);
}

static Key end(const Hash *h) {
    XXH128_hash_t digest = XXH3_128bits_digest(h);
    return (Key){digest.low64, digest.high64};
}

static void add_int(Hash *h, int64_t value) { XXH3_128bits_update(h, &value, sizeof value); }

static void add_bytes(Hash *h, const void *data, size_t bytes) {
    add_int(h, (int64_t)bytes);
    if (bytes) XXH3_128bits_update(h, data, bytes);
}

static void add_text(Hash *h, const char *text) { add_bytes(h, text, strlen(text)); }

static void add_axes(Hash *h, const int64_t *values, int n) {
    add_bytes(h, values, (size_t)n * sizeof *values);
}

static void add_type(Hash *h, const Type *type) {
    add_int(h, type->dtype);
    add_axes(h, type->dims, type->rank);
}

static void add_tensor(Hash *h, const Tensor *t) {
    add_type(h, &t->type);
    add_int(h, t->file ? t->offset : -1);
    if (t->file)
        add_text(h, t->file->path);
    else
        add_bytes(h, t->data, (size_t)type_bytes(&t->type));
}

/* Which elements of `v` the device holds. */
static void add_tile(Hash *h, const Value *v, int device) {
    add_type(h, &v->type);
    const Mesh *mesh = v->layout ? v->layout->mesh : NULL;
    for (int d = 0; mesh && d < mesh->n_dims; d++) {
        Split s = split_normalise(v->layout->splits[d], &v->type, mesh->dims[d].size);
        if (s.kind == SPLIT_WHOLE) continue;
        int part = mesh_coordinate(mesh, mesh_position(mesh, device), d);
        const int64_t facts[] = {s.kind, s.axis, s.outer, s.inner, mesh->dims[d].size, part};
        add_axes(h, facts, COUNT_OF(facts));
    }
    add_int(h, -1);
}

static void add_attr(Hash *h, const Attr *a) {
    add_text(h, a->name);
    switch (a->kind) {
    case ATTR_INT: add_int(h, a->i); break;
    case ATTR_FLOAT: add_bytes(h, &a->f, sizeof a->f); break;
    case ATTR_STRING: add_text(h, a->s); break;
    case ATTR_INTS: add_axes(h, a->ints, a->n); break;
    case ATTR_FLOATS: add_bytes(h, a->floats, (size_t)a->n * sizeof *a->floats); break;
    case ATTR_STRINGS:
        add_int(h, a->n);
        for (int i = 0; i < a->n; i++) add_text(h, a->strings[i]);
        break;
    case ATTR_TENSOR: add_tensor(h, a->tensor); break;
    case ATTR_LAYOUT: break; /* It routes a transfer, whose copies their views describe. */
    }
}

static void add_op(Hash *h, const Node *n) {
    add_text(h, n->op->name);
    add_int(h, n->n_attrs);
    for (int i = 0; i < n->n_attrs; i++) add_attr(h, &n->attrs[i]);
}

/* An op may look at a literal operand when it is prepared, and not hand it to its kernel. */
static void add_operands(Hash *h, Values values, int device) {
    for (int i = 0; i < values.n; i++) {
        const Value *v = values.at[i];
        add_int(h, v != NULL);
        if (v) add_tile(h, v, device);
        if (v && value_constant(v)) add_tensor(h, value_constant(v));
    }
}

Key job_key(const Call *c, int index, int device) {
    const CallJob *job = &c->jobs.at[index];
    Hash h;
    begin(&h);
    add_text(&h, job->recipe ? job->recipe : "");
    if (!job->recipe) {
        add_int(&h, index);
        add_op(&h, c->node);
        add_operands(&h, node_inputs(c->node), device);
        add_operands(&h, (Values){c->node->out, c->node->n_out}, device);
    }
    for (int i = 0; i < job->operands.n; i++) {
        const Operand *operand = job->operands.at[i];
        add_int(&h, operand ? operand->view.offset : -1);
        if (!operand) continue;
        add_type(&h, &operand->view.type);
        add_axes(&h, operand->view.strides, operand->view.type.rank);
    }
    return end(&h);
}

static Key first_key(const Buffer *b, int device) {
    Hash h;
    begin(&h);
    add_int(&h, b->bytes);
    if (b->source) {
        add_op(&h, b->source->def);
        add_tile(&h, b->source, device);
    }
    return end(&h);
}

const Key *constant_keys(Arena *a, const RankProgram *p) {
    Key *keys = NEW_ARRAY(a, Key, p->buffers.n);
    for (int id = 0; id < p->buffers.n; id++)
        if (p->buffers.at[id]->kind == BUFFER_CONSTANT)
            keys[id] = first_key(p->buffers.at[id], p->device);
    for (int k = 0; k < p->setup.n; k++) {
        const Kernel *kernel = &p->setup.at[k];
        Hash h;
        begin(&h);
        add_bytes(&h, &kernel->key, sizeof(Key));
        for (int i = 0; i < kernel->n_operands; i++)
            if (kernel->operands[i].buffer)
                add_bytes(&h, &keys[kernel->operands[i].buffer->id], sizeof(Key));
        for (int i = kernel->n_read; i < kernel->n_operands; i++) {
            add_int(&h, i);
            if (kernel->operands[i].buffer) keys[kernel->operands[i].buffer->id] = end(&h);
        }
    }
    return keys;
}
