/* Combines partial results. The terms are viewed as a tensor with further axes, which is resharded
 * and then reduced in the order of the devices. Many terms, and those of one host, are first
 * combined up a tree, whose heads hand the result down again. */
#include "lowering/shard/partition.h"

/* One value's reduction. */
typedef struct {
    Partitioner *partitioner;
    Site site;
    unsigned dims; /* The mesh dimensions that hold terms. */
    int n_terms;
    Combiner combiner;
    const Node *last_round;
} Reducer;

static bool try_split(Partitioner *p, Layout *layout, const Type *type, int dim, Split split) {
    layout->splits[dim] = split;
    if (layout_check(p->module->cx, NO_LOC, layout, type) == STATUS_OK) return true;
    layout->splits[dim] = (Split){SPLIT_WHOLE};
    return false;
}

/* Who adds which part: as the target wants if it is on this mesh, else the outermost free axis. */
static Layout layout_of_sum(Partitioner *p, const Value *v, const Layout *target) {
    const Mesh *mesh = v->layout->mesh;
    Layout sum = without_partial(*v->layout);
    for (int d = 0; d < mesh->n_dims; d++) {
        if (v->layout->splits[d].kind != SPLIT_PARTIAL) continue;
        if (target->mesh == mesh && target->splits[d].kind == SPLIT_AXIS &&
            try_split(p, &sum, &v->type, d, target->splits[d]))
            continue;
        bool scatter = type_bytes(&v->type) > SCATTER_ABOVE_BYTES &&
                       (mesh->dims[d].size > 2 || target->mesh != mesh);
        for (int axis = 0; scatter && axis < v->type.rank; axis++)
            if (v->type.dims[axis] >= mesh->dims[d].size)
                scatter = !try_split(p, &sum, &v->type, d, (Split){SPLIT_AXIS, axis, 1, 1});
    }
    return sum;
}

static Layout behind_axes(Layout layout, int n_axes) {
    for (int d = 0; d < layout.mesh->n_dims; d++)
        if (split_has_axis(layout.splits[d])) layout.splits[d].axis += n_axes;
    return layout;
}

/* `v` with leading axes of these lengths. */
static Value *view_as_terms(const Reducer *r, Value *v, const int64_t *lengths, int n_axes,
                            Layout layout) {
    Module *m = r->partitioner->module;
    if (v->type.rank + n_axes > MAX_RANK)
        ctx_escape(m->cx, REFUSE(m->cx, r->site.origin->loc,
                                 "summing its split result needs more than %d axes", MAX_RANK));
    Type type = {v->type.dtype, v->type.rank + n_axes};
    memcpy(type.dims, lengths, (size_t)n_axes * sizeof *type.dims);
    memcpy(type.dims + n_axes, v->type.dims, (size_t)v->type.rank * sizeof *type.dims);
    Value *terms =
        add_value(m, r->site, &op_terms, VALUES(v), NO_ATTRS, &type, layout_keep(m, layout));
    terms->name = v->name;
    return terms;
}

static Value *reduce_terms(const Reducer *r, Value *terms, const Type *type, Layout layout) {
    Module *m = r->partitioner->module;
    int64_t axes[MAX_MESH_DIMS];
    int n = terms->type.rank - type->rank;
    for (int i = 0; i < n; i++) axes[i] = i;
    Value *result = add_value(m, r->site, &op_reduce, VALUES(terms),
                              ATTRS(STRING_ATTR("kind", combiner_names[r->combiner]),
                                    INTS_ATTR("axes", axes, n), INT_ATTR("keepdims", 0)),
                              type, layout_keep(m, layout));
    result->name = terms->name;
    return result;
}

static Value *combine_at_once(const Reducer *r, Value *v, Layout sum) {
    const Mesh *mesh = sum.mesh;
    int64_t lengths[MAX_MESH_DIMS];
    int n = __builtin_popcount(r->dims);
    Layout apart = behind_axes(*v->layout, n), together = behind_axes(sum, n);
    for (int d = 0, axis = 0; d < mesh->n_dims; d++) {
        if (!(r->dims >> d & 1)) continue;
        apart.splits[d] = (Split){.kind = SPLIT_AXIS, .axis = axis, .outer = 1, .inner = 1};
        lengths[axis++] = mesh->dims[d].size;
    }
    Value *terms = view_as_terms(r, v, lengths, n, apart);
    return reduce_terms(r, move_to(r->partitioner, r->site, terms, &together, "reduce"), &v->type,
                        sum);
}

/* Each receiver combines up to `n_terms` terms. Any other device is left with the identity. */
static Value *combine_round(Reducer *r, Value *v, Round round, int64_t n_terms, Layout result) {
    Module *m = r->partitioner->module;
    Value *terms = view_as_terms(r, v, &n_terms, 1, behind_axes(*v->layout, 1));
    Value *moved =
        add_transfer(m, r->site, terms, layout_keep(m, behind_axes(result, 1)), "reduce");
    set_round(m, moved->def, round,
              r->last_round ? (int)node_int(r->last_round, "round", 0) + 1 : 0);
    if (r->last_round) node_set_attr(m->arena, moved->def, *node_attr(r->last_round, "key"));
    if (r->site.fork) node_set_attr(m->arena, moved->def, INT_ATTR("sender", r->site.fork));
    r->last_round = moved->def;
    return reduce_terms(r, moved, &v->type, result);
}

/* Leaves the terms on the devices of `level`. */
static Value *combine_up_to(Reducer *r, Tree *t, int level, Value *v) {
    for (int below = 0; below < level; below++) {
        const Mesh *heads = tree_level(t, below + 1);
        Round up = {.senders = tree_level(t, below), .receivers = heads, .heads = heads};
        v = combine_round(r, v, up, TREE_FAN_OUT, *v->layout);
    }
    return v;
}

Value *add_up(Partitioner *p, Site site, Value *v, const Layout *target) {
    const Mesh *mesh = v->layout->mesh;
    Reducer r = {.partitioner = p, .site = site, .n_terms = 1};
    Layout sum = layout_of_sum(p, v, target);
    int copies = 1; /* Of each part of the sum. */
    for (int d = 0; d < mesh->n_dims; d++) {
        if (v->layout->splits[d].kind != SPLIT_PARTIAL) continue;
        r.dims |= 1U << d;
        r.n_terms *= mesh->dims[d].size;
        r.combiner = v->layout->splits[d].combiner;
        if (sum.splits[d].kind == SPLIT_WHOLE) copies *= mesh->dims[d].size;
    }
    Tree *t = tree_of(&p->trees, mesh, r.dims);
    const Type tile = largest_tile(v->layout, &v->type);
    bool is_small = is_small_for(type_bytes(&tile), r.n_terms);
    bool stays_whole = t->top && (is_small || copies > (t->hosts ? 1 : MAX_TREE_TOP));
    int level = stays_whole ? t->top : t->hosts;
    if (level == 0 || type_elements(&v->type) == 0) return combine_at_once(&r, v, sum);

    v = combine_up_to(&r, t, level, v);
    Round across = {.senders = tree_level(t, level),
                    .receivers = tree_level(t, stays_whole ? level : 0),
                    .heads = tree_level(t, t->top + 1)};
    if (stays_whole) sum = without_partial(*v->layout);
    v = combine_round(&r, v, across, t->levels.at[level].widest, sum);
    return stays_whole ? pass_down(t, level, site, r.last_round, v) : v;
}

bool *find_summed_further(const Module *m) {
    const int *n_uses = module_count_uses(m);
    bool *summed = NEW_ARRAY(&m->cx->scratch, bool, m->n_values);
    EACH_NESTED_NODE(n, main_body(m)) {
        if (!node_is(n, &op_reduce) || !same_text(node_string(n, "kind", ""), "sum")) continue;
        for (const Value *v = n->in[0];
             n_uses[v->id] == 1 && v->def && v->def->parent == n->parent && v->def->mesh == n->mesh;
             v = v->def->in[0]) {
            summed[v->id] = true;
            if (!node_is(v->def, &op_reshape)) break;
        }
    }
    return summed;
}

bool keeps_terms(const Partitioner *p, const Value *v, const Layout *layout) {
    bool keeps = v->id < p->n_known && p->summed_further[v->id] && layout_has_partial(layout);
    for (int d = 0; keeps && d < layout->mesh->n_dims; d++)
        keeps =
            layout->splits[d].kind != SPLIT_PARTIAL || layout->splits[d].combiner == COMBINER_SUM;
    return keeps;
}

bool runs_on_terms(Partitioner *p, const Node *n, Layout *made) {
    const Value *v = node_input(n, 0);
    if (!v || !v->layout || v->layout->mesh != n->mesh || !keeps_terms(p, v, v->layout))
        return false;
    load_rule(&p->rule, n);
    const Sharding sharding = choose_sharding(&p->rule, n, n->mesh, NULL, 0);
    Layout needed = layout_of_port(&p->rule, &sharding, INPUT_PORT(0));
    *made = layout_of_port(&p->rule, &sharding, RESULT_PORT(0));
    for (int d = 0; d < n->mesh->n_dims; d++)
        if (v->layout->splits[d].kind == SPLIT_PARTIAL)
            needed.splits[d] = made->splits[d] = v->layout->splits[d];
    return layout_equal(&needed, v->layout, &v->type);
}
