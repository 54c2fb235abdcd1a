/* Each device gets the part of an operand that its part of the result reads (windows.h). That is a
 * transfer to a layout whose parts list their ranges, and the route finds the halos.
 *
 * The need is passed back through slices and joins, which are cloned for it. So the shifted slices
 * of a padded tensor all ask for ranges of the tensor itself, and share one transfer, which grows
 * to cover them all. Within what one op was rewritten into, it also passes through views and
 * windows, so that a transposed convolution fetches its input's halo and nothing else.
 *
 * The slices of a loop that was written out are panels. Each is cut where it lies and then sent by
 * itself, so that no device holds them all. */
#include "lowering/shard/halo.h"

#include "lowering/shard/windows.h"

/* A need is passed back through a tree of at most so many ops. */
enum { MAX_CLONES = 256 };

typedef struct {
    Node *node;
    Value **in;      /* Its operands, before they were given other layouts. */
    Layout natural;  /* Of its result, if `windowed`. */
    bool windowed;   /* The axis of a window is split. */
    bool computes;   /* Cloning it would repeat arithmetic. */
    int clones;      /* The ops that a need passes through from here on. */
    int passed_uses; /* The uses that pass their need through it. */
} Facts;

/* The slices that one op of the program takes of one tensor. */
typedef struct {
    int count;
    int64_t elements;
} Series;

/* A transfer that several users share. */
typedef struct {
    Value *value;
    unsigned axes; /* Along these, all of its users can take more than they asked for. */
} Exchange;

typedef VEC(Exchange) Exchanges;

struct Halos {
    Facts **facts; /* By the id of a value, if a need could pass through its op. */
    const int *uses;
    Map exchanges; /* By the id of their source. */
    Map series;    /* By the origin and the tensor. */
};

static Facts *facts_of(const Partitioner *p, const Value *v) {
    return v && v->id < p->n_known ? p->halos->facts[v->id] : NULL;
}

static bool only_moves(const Node *n) { return n->op->window && node_has(n, OP_VIEW | OP_MOVES); }

static bool passes_through(const Partitioner *p, const Node *user, const Value *v) {
    const Facts *f = facts_of(p, v);
    if (!f || f->node->mesh != user->mesh || f->clones > MAX_CLONES) return false;
    bool inner = f->node->origin == user->origin && p->halos->uses[v->id] == 1;
    return inner || (only_moves(f->node) && !f->computes);
}

static Series *series_of(Partitioner *p, const Facts *f) {
    const void *key[] = {f->node->origin, f->in[0]};
    void **slot = map_slot(p->scratch, &p->halos->series, key, sizeof key);
    if (!*slot) *slot = NEW(p->scratch, Series);
    return *slot;
}

static void note_op(Partitioner *p, Node *n) {
    Facts *f = NEW(p->scratch, Facts);
    *f = (Facts){.node = n,
                 .in = COPY_ARRAY(p->scratch, Value *, n->in, n->n_in),
                 .computes = !node_has(n, OP_VIEW | OP_MOVES),
                 .clones = 1};
    f->windowed = natural_layout(&p->rule, n, &f->natural);
    for (int i = 0; i < n->n_in; i++) {
        const Facts *before = passes_through(p, n, n->in[i]) ? facts_of(p, n->in[i]) : NULL;
        f->clones += before ? before->clones : 0;
        f->computes |= before && before->computes;
    }
    p->halos->facts[n->out[0]->id] = f;
    if (!node_is(n, &op_slice)) return;
    Series *series = series_of(p, f);
    series->count++;
    series->elements = min_i64(series->elements + type_elements(&n->out[0]->type), INT64_MAX / 2);
}

bool is_left_to_users(const Partitioner *p, const Node *n) {
    const Facts *f = n->n_out ? facts_of(p, n->out[0]) : NULL;
    return f && f->passed_uses && f->passed_uses == p->halos->uses[n->out[0]->id];
}

Halos *halos_new(Partitioner *p) {
    Halos *h = p->halos = NEW(p->scratch, Halos);
    h->facts = NEW_ARRAY(p->scratch, Facts *, p->n_known);
    h->uses = module_count_uses(p->module);
    NodeVec noted = {0};
    EACH_NESTED_NODE(n, main_body(p->module)) {
        bool is_view = node_has(n, OP_VIEW) && n->op->factors;
        if (!(n->op->window || is_view) || is_floating(p, n->out[0]) || n->mesh->n_devices == 1)
            continue;
        note_op(p, n);
        PUSH(p->scratch, &noted, n);
    }
    while (noted.n) {
        const Node *n = noted.at[--noted.n];
        const Facts *f = facts_of(p, n->out[0]);
        for (int i = 0; (f->windowed || is_left_to_users(p, n)) && i < n->n_in; i++)
            if (passes_through(p, n, n->in[i])) facts_of(p, n->in[i])->passed_uses++;
    }
    return h;
}

/* ---- The shared transfer */

static Layout without_lists(Layout layout) {
    for (int d = 0; d < layout.mesh->n_dims; d++)
        if (layout.splits[d].kind == SPLIT_LISTED) layout.splits[d] = (Split){SPLIT_WHOLE};
    layout.star = false;
    return layout;
}

static bool splits_alike(const Layout *a, const Layout *b, const Type *type, int dim) {
    const MeshDim *along = &a->mesh->dims[dim];
    return split_equal(split_normalise(a->splits[dim], type, along),
                       split_normalise(b->splits[dim], type, along));
}

static bool covers(const PartRanges *own, const PartRanges *needed) {
    for (int part = 0; part < own->n_parts; part++)
        if (!range_contains(part_ranges_hull(own, part), part_ranges_hull(needed, part)))
            return false;
    return true;
}

static Split joined_split(Arena *a, int axis, const PartRanges *x, const PartRanges *y) {
    RangeVec *lists = NEW_ARRAY(&a->cx->scratch, RangeVec, x->n_parts);
    const PartRanges *both[] = {x, y};
    for (int k = 0; k < COUNT_OF(both); k++)
        for (int part = 0; part < x->n_parts; part++)
            for (int i = both[k]->first[part]; i < both[k]->first[part + 1]; i++)
                PUSH(&a->cx->scratch, &lists[part], both[k]->ranges[i]);
    return split_listed(axis, part_ranges_new(a, lists, x->n_parts));
}

/* A device uses its own tile where it lies, so that counts as needed in full. Where it needs no
 * more than that, the source's split will do. */
static Layout around_own_tile(Partitioner *p, const Value *source, Layout needed) {
    const Layout *from = source->layout;
    if (from->mesh != needed.mesh) return needed;
    int n_halos = 0, n_others = 0;
    for (int d = 0; d < needed.mesh->n_dims; d++) {
        Split *s = &needed.splits[d];
        bool listed = s->kind == SPLIT_LISTED;
        const PartRanges *own = listed && from->splits[d].axis == s->axis
                                    ? split_ranges(p->scratch, from, &source->type, d)
                                    : NULL;
        bool has_all =
            listed && from->splits[d].kind == SPLIT_WHOLE && !layout_splits_axis(from, s->axis);
        if (own ? covers(own, s->parts) : has_all)
            *s = from->splits[d];
        else if (own)
            *s = joined_split(p->module->arena, s->axis, own, s->parts), n_halos++;
        else
            n_others += !splits_alike(from, &needed, &source->type, d);
    }
    needed.star = n_halos == 1 && n_others == 0;
    return needed;
}

/* Lets the exchange cover `needed` too, unless the two differ in more than ranges. */
static bool widen(Partitioner *p, Exchange *e, const Layout *needed, unsigned axes) {
    const Type *type = &e->value->type;
    Layout both = *e->value->layout;
    if (both.mesh != needed->mesh) return false;
    for (int d = 0; d < both.mesh->n_dims; d++) {
        if (splits_alike(&both, needed, type, d)) continue;
        int axis = needed->splits[d].axis;
        if (both.splits[d].axis != axis || !(e->axes & axes & 1U << axis)) return false;
        const PartRanges *old = split_ranges(p->scratch, &both, type, d);
        const PartRanges *more = split_ranges(p->scratch, needed, type, d);
        if (!old || !more) return false;
        both.splits[d] = joined_split(p->module->arena, axis, old, more);
    }
    both.star &= needed->star;
    e->value->layout = layout_keep(p->module, both);
    e->axes &= axes;
    return true;
}

static Value *exchange(Partitioner *p, Value *v, const Layout *needed, unsigned axes) {
    Layout plain = without_lists(*needed);
    if (!layout_is_listed(needed) || is_floating(p, v)) return require(p, v, &plain);
    Value *source = source_for(p, v, &plain);
    Layout wanted = around_own_tile(p, source, *needed);
    if (!layout_is_listed(&wanted)) return require(p, v, &wanted);
    void **slot = map_slot(p->scratch, &p->halos->exchanges, &source->id, sizeof source->id);
    Exchanges *known = *slot = *slot ? *slot : NEW(p->scratch, Exchanges);
    for (int i = 0; i < known->n; i++)
        if (widen(p, &known->at[i], &wanted, axes)) return known->at[i].value;
    const char *kind = source->layout->mesh == wanted.mesh ? "halo" : NULL;
    Value *moved = move_directly(p, site_for(p, source), source, &wanted, kind);
    PUSH(p->scratch, known, (Exchange){moved, axes});
    return moved;
}

/* ---- Passing a need back */

static void give_operands(Partitioner *p, const Facts *f, const Needs *needs, Node *n);

static bool differs_beyond_lists(const Layout *made, const Layout *needed, const Type *type) {
    for (int d = 0; d < made->mesh->n_dims; d++)
        if (needed->splits[d].kind != SPLIT_LISTED && !splits_alike(made, needed, type, d))
            return true;
    return false;
}

static Value *add_clone(Partitioner *p, const Facts *f, const Value *v, const Needs *needs) {
    Node *copy = clone_node(&(Cloner){.module = p->module, .arena = p->scratch}, f->node);
    give_operands(p, f, needs, copy);
    copy->out[0]->layout = layout_keep(p->module, needs->made);
    Site site = site_for(p, v);
    copy->fork = site.fork;
    node_insert(site.region, site.before, copy);
    return copy->out[0];
}

/* `v`, in a layout that has at least the ranges that `needed` lists, and otherwise is that. */
static Value *covering(Partitioner *p, const Node *user, Value *v, const Layout *needed,
                       unsigned axes) {
    const Facts *f = passes_through(p, user, v) ? facts_of(p, v) : NULL;
    bool exists = !f || !is_left_to_users(p, f->node);
    if (!f || (exists && !layout_is_listed(needed)))
        return exchange(p, value_resolve(v), needed, axes);
    Needs needs = needs_for(p->module, f->node, f->in, needed);
    if (!differs_beyond_lists(&needs.made, needed, &v->type) && needs.followed_all)
        return add_clone(p, f, v, &needs);
    if (exists) return exchange(p, value_resolve(v), needed, axes);
    Layout own = f->windowed ? f->natural : without_partial(*v->layout);
    needs = needs_for(p->module, f->node, f->in, &own);
    return exchange(p, add_clone(p, f, v, &needs), needed, axes);
}

/* A slice of everything, which leaves each device just the ranges that `layout` lists. */
static Value *crop(Partitioner *p, Site site, Value *v, const Layout *layout) {
    int64_t starts[MAX_RANK] = {0}, steps[MAX_RANK];
    for (int axis = 0; axis < MAX_RANK; axis++) steps[axis] = 1;
    return add_value(
        p->module, site, &op_slice, VALUES(v),
        ATTRS(INTS_ATTR("starts", starts, v->type.rank), INTS_ATTR("steps", steps, v->type.rank)),
        &v->type, layout_keep(p->module, *layout));
}

/* `n` is the op of `f`, or a clone of it. */
static void give_operands(Partitioner *p, const Facts *f, const Needs *needs, Node *n) {
    for (int i = 0; i < n->n_in; i++) {
        if (!f->in[i]) continue;
        const Layout *needed = &needs->inputs[i];
        bool exact = !n->op->window && layout_is_listed(needed);
        unsigned axes = exact ? contiguous_axes(needed, &f->in[i]->type)
                              : window_axes(f->node, i, &needs->made);
        n->in[i] = covering(p, f->node, f->in[i], needed, axes);
        if (exact) n->in[i] = crop(p, site_for(p, n->in[i]), n->in[i], needed);
    }
}

/* Slices that overlap move less if they share a transfer. */
static bool is_panel(Partitioner *p, const Facts *f) {
    const Series *series = node_is(f->node, &op_slice) ? series_of(p, f) : NULL;
    return series && series->count > 1 && !layout_has_partial(f->node->out[0]->layout) &&
           series->elements <= type_elements(&f->in[0]->type);
}

/* Along a dimension where all devices want the panel, each first has the part in its own tile. */
static Layout where_it_lies(Partitioner *p, const Facts *f) {
    Layout layout = f->natural;
    const Value *whole = f->in[0];
    for (int d = 0; whole->layout && whole->layout->mesh == layout.mesh && d < layout.mesh->n_dims;
         d++) {
        int axis = whole->layout->splits[d].axis;
        const PartRanges *tiles = split_ranges(p->scratch, whole->layout, &whole->type, d);
        AxisWindow w;
        if (!tiles || tiles->n_parts == 1 || layout.splits[d].kind != SPLIT_WHOLE ||
            layout_splits_axis(&layout, axis) || !node_window(f->node, 0, axis, &w))
            continue;
        Range all = {0, f->node->out[0]->type.dims[axis]};
        RangeVec *lists = NEW_ARRAY(p->scratch, RangeVec, tiles->n_parts);
        for (int part = 0; part < tiles->n_parts; part++)
            PUSH(p->scratch, &lists[part],
                 range_overlap(window_inside(&w, part_ranges_hull(tiles, part)), all));
        layout.splits[d] =
            split_listed(axis, part_ranges_new(p->module->arena, lists, tiles->n_parts));
    }
    return layout;
}

bool partition_windows(Partitioner *p, Node *n, Layout *made) {
    const Facts *f = n->n_out ? facts_of(p, n->out[0]) : NULL;
    if (!f || !f->windowed) return false;
    Layout wanted = is_panel(p, f) ? where_it_lies(p, f) : f->natural;
    Needs needs = needs_for(p->module, n, f->in, &wanted);
    give_operands(p, f, &needs, n);
    *made = needs.made;
    return true;
}
