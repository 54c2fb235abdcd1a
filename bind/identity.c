#include "bind/identity.h"

#include "ir/sketch.h"
#include "ops/build.h"

static Key key_of(const Sketch *s) {
    uint64_t digest[2];
    sketch_digest(s, digest);
    return (Key){digest[0], digest[1]};
}

/* Which elements of `v` the device holds. */
static void sketch_tile(Sketch *s, const Value *v, int device) {
    sketch_type(s, &v->type);
    const Mesh *mesh = v->layout ? v->layout->mesh : NULL;
    for (int d = 0; mesh && d < mesh->n_dims; d++) {
        Split split = split_normalise(v->layout->splits[d], &v->type, &mesh->dims[d]);
        if (split.kind == SPLIT_WHOLE) continue;
        sketch_split(s, split);
        sketch_word(s, (uint64_t)mesh->dims[d].size);
        const int part = mesh_coordinate(mesh, mesh_position(mesh, device), d);
        sketch_word(s, (uint64_t)part);
        if (split.kind != SPLIT_AXIS || !mesh->dims[d].shares) continue;
        const Range own = dealt_units(&mesh->dims[d], split_units(&split, &v->type), part);
        sketch_bytes(s, &own, sizeof own);
    }
    sketch_word(s, UINT64_MAX);
}

/* An op may look at a literal operand when it is prepared, and not hand it to its kernel. */
static void sketch_operands(Sketch *s, Values values, int device) {
    for (int i = 0; i < values.n; i++) {
        const Value *v = values.at[i];
        sketch_word(s, v != NULL);
        if (v) sketch_tile(s, v, device);
        if (v && value_constant(v)) sketch_tensor(s, value_constant(v));
    }
}

static Key key_of_node(const Node *n, int device) {
    Sketch s = {.hash = &(Hasher){0}};
    sketch_op(&s, n);
    sketch_operands(&s, node_inputs(n), device);
    sketch_operands(&s, (Values){n->out, n->n_out}, device);
    return key_of(&s);
}

Key job_key(const Call *c, int index, int device, Key *node_key) {
    const CallJob *job = &c->jobs.at[index];
    Sketch s = {.hash = &(Hasher){0}};
    sketch_text(&s, job->recipe ? job->recipe : "");
    if (!job->recipe) {
        sketch_word(&s, (uint64_t)index);
        if (!node_key->low) *node_key = key_of_node(c->node, device);
        sketch_bytes(&s, node_key, sizeof *node_key);
    }
    for (int i = 0; i < job->operands.n; i++) {
        const View *view = job->operands.at[i] ? &job->operands.at[i]->view : NULL;
        sketch_word(&s, view ? (uint64_t)view->offset : UINT64_MAX);
        if (!view) continue;
        sketch_type(&s, &view->type);
        sketch_bytes(&s, view->strides, view->type.rank * (int64_t)sizeof *view->strides);
    }
    return key_of(&s);
}

static Key first_key(const Buffer *b, int device) {
    Sketch s = {.hash = &(Hasher){0}};
    sketch_word(&s, (uint64_t)b->bytes);
    if (b->source) {
        sketch_op(&s, b->source->def);
        sketch_tile(&s, b->source, device);
    }
    return key_of(&s);
}

const Key *constant_keys(Arena *a, const RankProgram *p) {
    Key *keys = NEW_ARRAY(a, Key, p->buffers.n);
    for (int id = 0; id < p->buffers.n; id++)
        if (p->buffers.at[id]->kind == BUFFER_CONSTANT)
            keys[id] = first_key(p->buffers.at[id], p->device);
    for (int k = 0; k < p->setup.n; k++) {
        const Kernel *kernel = &p->setup.at[k];
        Sketch s = {.hash = &(Hasher){0}};
        sketch_bytes(&s, &kernel->key, sizeof(Key));
        for (int i = 0; i < kernel->n_operands; i++)
            if (kernel->operands[i].buffer)
                sketch_bytes(&s, &keys[kernel->operands[i].buffer->id], sizeof(Key));
        for (int i = kernel->n_read; i < kernel->n_operands; i++) {
            sketch_word(&s, (uint64_t)i);
            if (kernel->operands[i].buffer) keys[kernel->operands[i].buffer->id] = key_of(&s);
        }
    }
    return keys;
}
