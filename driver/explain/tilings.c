#include "driver/explain/tilings.h"

#include <stdlib.h>

#include "lowering/graph.h"
#include "lowering/names.h"
#include "ops/build.h"

typedef struct {
    Arena *arena;
    Map groups;  /* To an index into the list. */
    Map counted; /* Tensors. */
    TensorGroupVec list;
} Grouper;

static const char *group_key(Arena *a, const Value *v) {
    const Mesh *mesh = v->layout->mesh;
    Text key = {.arena = a};
    text_put(&key, type_text(a, &v->type));
    for (int d = 0; d < mesh->n_dims; d++) {
        Split s = split_normalise(v->layout->splits[d], &v->type, &mesh->dims[d]);
        text_printf(&key, "\n%s=%d %d %d %lld %lld", mesh->dims[d].name, mesh->dims[d].size,
                    (int)s.kind, s.axis, (long long)s.outer, (long long)s.inner);
        for (int i = 0; s.kind == SPLIT_AXIS && mesh->dims[d].shares && i < mesh->dims[d].size; i++)
            text_printf(&key, ":%d", mesh->dims[d].shares[i]);
    }
    return key.data;
}

/* An exporter's own names say little, so the scope or the weight that it came from is preferred. */
static const char *telling_name(Arena *a, const Value *v) {
    StringVec names = {0};
    if (value_stored(v))
        value_names(a, v, &names);
    else
        node_names(a, v->def, &names);
    return names.n ? names.at[names.n > 1] : node_label(a, v->def);
}

/* Copies of one tensor, for each user or micro-batch, share their origin. */
static void add_tensor(Grouper *g, const Value *v) {
    Arena *a = g->arena;
    if (!v->layout || is_own_mesh(v->layout->mesh) || type_elements(&v->type) < 2) return;
    void **group = map_slot_name(a, &g->groups, group_key(a, v));
    if (!*group) {
        *group = COPY_ARRAY(a, int, &g->list.n, 1);
        PUSH(a, &g->list, (TensorGroup){&v->type, v->layout});
    }
    const void *tensor[] = {*group, v->def->origin, v->layout->mesh};
    void **counted = map_slot(a, &g->counted, tensor, sizeof tensor);
    if (*counted) return;
    *counted = g;
    TensorGroup *t = &g->list.at[*(const int *)tensor[0]];
    PUSH(a, &t->names, telling_name(a, v));
    t->bytes += type_bytes(&v->type);
}

/* The first names of two groups tell them apart when their sizes do not. */
static int largest_first(const void *left, const void *right) {
    const TensorGroup *x = left, *y = right;
    int64_t lead = type_bytes(y->type) - type_bytes(x->type);
    if (!lead) lead = y->bytes - x->bytes;
    return lead ? (lead > 0) - (lead < 0) : strcmp(x->names.at[0], y->names.at[0]);
}

static TensorGroupVec sorted(TensorGroupVec list) {
    if (list.n) qsort(list.at, (size_t)list.n, sizeof *list.at, largest_first);
    return list;
}

TensorGroups list_tensor_groups(Arena *a, const Module *lowered) {
    Grouper weights = {a}, activations = {a};
    const bool *constants = find_constants(lowered, ALL_CONSTANTS);
    for (int f = 0; f < lowered->funcs.n; f++)
        EACH_NESTED_NODE(n, &lowered->funcs.at[f]->body) {
            bool computes = n->op->prepare && !(n->op->flags & OP_VIEW);
            for (int i = 0; i < n->n_out; i++)
                if (value_stored(n->out[i]))
                    add_tensor(&weights, n->out[i]);
                else if (computes && !constants[n->out[i]->id])
                    add_tensor(&activations, n->out[i]);
        }
    return (TensorGroups){sorted(weights.list), sorted(activations.list)};
}
