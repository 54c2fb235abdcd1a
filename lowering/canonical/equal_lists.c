#include "lowering/canonical/equal_lists.h"

#include "ir/sketch.h"
#include "lowering/graph.h"
#include "ops/build.h"

void **slot_of_list(Arena *a, Map *lists, const Value *v) {
    const Tensor *t = value_constant(v);
    if (!t || !t->data || t->type.dtype != DTYPE_I64 || type_elements(&t->type) > MAX_RANK ||
        v->layout || v->def->mesh || v->def->fork)
        return NULL;
    Sketch s = {.hash = &(Hasher){0}};
    uint64_t key[2];
    sketch_tensor(&s, t);
    sketch_digest(&s, key);
    return map_slot(a, lists, key, sizeof key);
}

/* A declared type with a symbol in it may hold for some shapes alone. */
static bool has_symbols(const Type *declared) {
    for (int i = 0; i < declared->rank; i++)
        if (symbol_of_dim(declared->dims[i]) >= 0) return true;
    return false;
}

Module *with_lists_merged(Arena *a, Module *source, const LowerOptions *options) {
    const MeshConfig *config = options->config;
    if (options->outputs.n || options->grad.n || (config && (config->place.n || config->shard.n)))
        return source;
    Module *m = module_clone(a, source);
    Arena *work = arena_child(a);
    Map lists = {0};
    EACH_NODE_SAFE(n, main_body(m)) {
        if (!node_is(n, &op_Constant) || has_symbols(&n->out[0]->type)) continue;
        void **equal = slot_of_list(work, &lists, n->out[0]);
        if (!equal) continue;
        if (!*equal) *equal = n->out[0];
        if (*equal == n->out[0]) continue;
        value_replace(n->out[0], *equal);
        node_unlink(n);
    }
    module_resolve(m);
    arena_reset(work);
    return m;
}
