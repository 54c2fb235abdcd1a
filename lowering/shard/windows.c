#include "lowering/shard/windows.h"

#include "lowering/graph.h"

/* Where a stride skips elements, so many windows at each end of a part get a range each. The others
 * share one, since they mostly lie in the device's own tile. */
enum { EXACT_WINDOWS = 64 };

static bool has_window(const Node *n, int axis) {
    AxisWindow w;
    for (int i = 0; i < n->n_in; i++)
        if (node_window(n, i, axis, &w)) return true;
    return false;
}

bool window_shifts(const Node *n, int axis) {
    AxisWindow w;
    for (int i = 0; i < n->n_in; i++)
        if (node_window(n, i, axis, &w) &&
            (!window_is_identity(&w) || n->in[i]->type.dims[axis] != n->out[0]->type.dims[axis]))
            return true;
    return false;
}

/* The axis that `dim` cuts into ranges, or -1. */
static int contiguous_axis(const Layout *layout, const Type *type, const Mesh *mesh, int dim) {
    if (!layout || layout->mesh != mesh || mesh->dims[dim].size == 1) return -1;
    Split s = layout->splits[dim];
    bool cuts = s.kind == SPLIT_AXIS || s.kind == SPLIT_LISTED;
    return cuts && (contiguous_axes(layout, type) >> s.axis & 1) ? s.axis : -1;
}

static int value_axis(const Value *v, const Mesh *mesh, int dim) {
    return v ? contiguous_axis(v->layout, &v->type, mesh, dim) : -1;
}

int split_window_axis(const Node *n, NodePort port, int dim) {
    int axis = n->op->window ? value_axis(port_value(n, port), n->mesh, dim) : -1;
    AxisWindow w;
    if (axis < 0) return -1;
    return (port.result ? has_window(n, axis) : node_window(n, port.index, axis, &w)) ? axis : -1;
}

unsigned window_axes(const Node *n, int input, const Layout *result) {
    unsigned axes = 0;
    AxisWindow w;
    for (int axis = 0; axis < n->out[0]->type.rank; axis++)
        if (node_window(n, input, axis, &w)) axes |= 1U << axis;
    return axes & contiguous_axes(result, &n->out[0]->type);
}

int taps_axis(const Node *n, Value *const *in, int dim) {
    int axis = n->n_in > 1 ? value_axis(in[1], n->mesh, dim) : -1;
    AxisWindow w;
    return axis >= 0 && node_window(n, 0, axis, &w) && w.weighted ? axis : -1;
}

/* The axis of the largest input that `dim` splits along a window, and that no factor follows. */
static int input_axis(const Factors *rule, const Node *n, const Sharding *s, int dim) {
    int found = -1;
    int64_t largest = -1;
    for (int i = 0; i < n->n_in; i++) {
        const Value *v = n->in[i];
        if (!v || !v->layout || v->layout->mesh != n->mesh || type_bytes(&v->type) <= largest ||
            v->layout->splits[dim].kind != SPLIT_AXIS)
            continue;
        const MeshDim *along = &n->mesh->dims[dim];
        Split followed = split_of_port(rule, INPUT_PORT(i), s->dims[dim]);
        bool follows = split_equal(split_normalise(followed, &v->type, along),
                                   split_normalise(v->layout->splits[dim], &v->type, along));
        found = follows ? -1 : split_window_axis(n, INPUT_PORT(i), dim);
        largest = type_bytes(&v->type);
    }
    return found;
}

static bool comes_from_elsewhere(const Node *n) {
    for (int i = 0; i < n->n_in; i++)
        if (n->in[i] && n->in[i]->layout && n->in[i]->layout->mesh != n->mesh) return true;
    return false;
}

/* False if windows have no say along `dim`. */
static bool natural_split(const Factors *rule, const Node *n, const Sharding *s, int dim,
                          Split *out) {
    const Value *result = n->out[0];
    Split declared = result->layout->mesh == n->mesh ? result->layout->splits[dim] : (Split){0};
    int stated = split_window_axis(n, RESULT_PORT(0), dim), given = input_axis(rule, n, s, dim);
    /* Every device can fetch the elements that such a result shows. */
    bool shown_whole = declared.kind == SPLIT_WHOLE && node_has(n, OP_VIEW | OP_MOVES);
    if (taps_axis(n, n->in, dim) >= 0)
        *out = (Split){SPLIT_PARTIAL};
    else if (given >= 0)
        *out = shown_whole || given == stated ? declared : (Split){SPLIT_AXIS, given, 1, 1};
    else if (stated >= 0 && window_shifts(n, stated) &&
             (s->dims[dim].factor < 0 || comes_from_elsewhere(n)))
        *out = declared;
    else
        return false;
    return true;
}

bool natural_layout(Factors *rule, const Node *n, Layout *out) {
    if (!n->op->window || type_elements(&n->out[0]->type) == 0) return false;
    load_rule(rule, n);
    Sharding s = choose_sharding(rule, n, n->mesh, NULL, 0);
    *out = layout_of_port(rule, &s, RESULT_PORT(0));
    bool any = false;
    for (int d = 0; d < n->mesh->n_dims; d++) {
        Layout tried = *out;
        if (!natural_split(rule, n, &s, d, &tried.splits[d])) continue;
        if (tried.splits[d].kind == SPLIT_AXIS &&
            value_axis(&(Value){n->out[0]->type, &tried}, n->mesh, d) < 0)
            continue;
        *out = tried;
        any = true;
    }
    return any;
}

/* ---- Needs */

typedef struct {
    Module *module;
    Arena *scratch;
    const Node *node;
    Value *const *in;
    Factors rule;
    Needs needs;
} Finder;

static void add_read(Arena *a, const AxisWindow *w, Range results, Range all, RangeVec *out) {
    int64_t step = w->stride < 0 ? -w->stride : w->stride;
    int64_t extent = (w->size - 1) * w->dilation + 1;
    if (range_length(results) == 0 || w->size == 0) return;
    if (step > extent && range_length(results) > 1) {
        Range middle = {results.begin + EXACT_WINDOWS, results.end - EXACT_WINDOWS};
        for (int64_t o = results.begin; o < results.end; o++) {
            Range some = o == middle.begin && range_length(middle) ? middle : (Range){o, o + 1};
            PUSH(a, out, range_overlap(window_reads(w, some), all));
            o = some.end - 1;
        }
    } else if (w->dilation > range_length(results) * step && w->size <= EXACT_WINDOWS) {
        for (AxisWindow tap = window_taps_only(w, (Range){0, 1}); tap.offset < w->offset + extent;
             tap.offset += w->dilation)
            PUSH(a, out, range_overlap(window_reads(&tap, results), all));
    } else {
        PUSH(a, out, range_overlap(window_reads(w, results), all));
    }
}

/* What each part reads of an input. `results` and `taps` are its ranges of those, or NULL for all.
 */
static Split read_by_parts(const Finder *f, int input, int axis, int n_parts,
                           const PartRanges *results, const PartRanges *taps) {
    AxisWindow whole;
    if (!node_window(f->node, input, axis, &whole)) return (Split){SPLIT_WHOLE};
    Range all = {0, f->in[input]->type.dims[axis]};
    RangeVec *lists = NEW_ARRAY(f->scratch, RangeVec, n_parts);
    for (int part = 0; part < n_parts; part++) {
        AxisWindow w = taps ? window_taps_only(&whole, part_ranges_hull(taps, part)) : whole;
        if (!results)
            add_read(f->scratch, &w, (Range){0, f->node->out[0]->type.dims[axis]}, all,
                     &lists[part]);
        for (int i = results ? results->first[part] : 0; results && i < results->first[part + 1];
             i++)
            add_read(f->scratch, &w, results->ranges[i], all, &lists[part]);
    }
    return split_listed(axis, part_ranges_new(f->module->arena, lists, n_parts));
}

/* Each range, from units of `from` indices to units of `to`, rounded outwards. */
static Split rescaled(const Finder *f, int axis, const PartRanges *parts, int64_t from,
                      int64_t to) {
    RangeVec *lists = NEW_ARRAY(f->scratch, RangeVec, parts->n_parts);
    for (int part = 0; part < parts->n_parts; part++)
        for (int i = parts->first[part]; i < parts->first[part + 1]; i++)
            PUSH(f->scratch, &lists[part],
                 (Range){parts->ranges[i].begin / from * to,
                         ceil_div(parts->ranges[i].end, from) * to});
    return split_listed(axis, part_ranges_new(f->module->arena, lists, parts->n_parts));
}

/* Ranges of a view's result are ranges of the axis's outermost factor. */
static bool follow_factor(Finder *f, int dim, Split wanted) {
    Layout *input = &f->needs.inputs[0];
    for (int factor = 0; factor < f->rule.n; factor++) {
        FactorPlace out = factor_place(&f->rule, RESULT_PORT(0), factor);
        FactorPlace in = factor_place(&f->rule, INPUT_PORT(0), factor);
        if (out.axis != wanted.axis || out.before != 1 || f->rule.sizes[factor] < 2) continue;
        if (f->rule.kinds[factor] != FACTOR_FREE ||
            (in.axis >= 0 && (in.before != 1 || layout_splits_axis(input, in.axis))))
            return false;
        f->needs.made.splits[dim] = rescaled(f, out.axis, wanted.parts, out.after, out.after);
        if (in.axis >= 0)
            input->splits[dim] = rescaled(f, in.axis, wanted.parts, out.after, in.after);
        return true;
    }
    return false;
}

/* Where the result is whole, a split input still need not be: a slice reads only some of it. */
static void read_for_all(Finder *f, int dim, const Layout *wanted) {
    for (int i = 0; i < f->node->n_in; i++) {
        int axis = value_axis(f->in[i], wanted->mesh, dim);
        Layout *input = &f->needs.inputs[i];
        if (axis < 0 || layout_splits_axis(wanted, axis) || layout_splits_axis(input, axis))
            continue;
        Split s = read_by_parts(f, i, axis, wanted->mesh->dims[dim].size, NULL, NULL);
        if (s.kind == SPLIT_LISTED && part_ranges_count(s.parts, 0) < f->in[i]->type.dims[axis])
            input->splits[dim] = s;
    }
}

static void follow_windows(Finder *f, int dim, const Layout *wanted) {
    const Node *n = f->node;
    const Type *type = &n->out[0]->type;
    const int n_parts = wanted->mesh->dims[dim].size;
    Split split = wanted->splits[dim];
    int axis = contiguous_axis(wanted, type, wanted->mesh, dim);
    int taps = split.kind == SPLIT_PARTIAL ? taps_axis(n, f->in, dim) : -1;
    if (taps >= 0) {
        if (layout_splits_axis(wanted, taps)) return;
        const PartRanges *parts = split_ranges(f->scratch, f->in[1]->layout, &f->in[1]->type, dim);
        f->needs.made.splits[dim] = split;
        f->needs.inputs[0].splits[dim] = read_by_parts(f, 0, taps, n_parts, NULL, parts);
        f->needs.inputs[1].splits[dim] = f->in[1]->layout->splits[dim];
    } else if (axis >= 0 && has_window(n, axis)) {
        const PartRanges *parts = split_ranges(f->scratch, wanted, type, dim);
        f->needs.made.splits[dim] = split;
        for (int i = 0; i < n->n_in; i++)
            f->needs.inputs[i].splits[dim] = read_by_parts(f, i, axis, n_parts, parts, NULL);
    } else if (split.kind == SPLIT_LISTED) {
        f->needs.followed_all &= !n->op->window && follow_factor(f, dim, split);
    } else if (split.kind == SPLIT_WHOLE && n_parts > 1) {
        read_for_all(f, dim, wanted);
    }
}

/* A slice of one of several equal parts can be split by a factor, if every part is split alike.
 * Where the input is split otherwise, its window moves less. */
static bool suits_inputs(const Finder *f, const Sharding *s, int dim) {
    for (int i = 0; i < f->node->n_in; i++) {
        const Value *v = f->in[i];
        if (!v || !v->layout) continue;
        const MeshDim *along = &s->mesh->dims[dim];
        Split followed = split_of_port(&f->rule, INPUT_PORT(i), s->dims[dim]);
        if (v->layout->mesh != s->mesh ||
            !split_equal(split_normalise(followed, &v->type, along),
                         split_normalise(v->layout->splits[dim], &v->type, along)))
            return false;
    }
    return true;
}

Needs needs_for(Module *m, const Node *n, Value *const *in, const Layout *wanted) {
    Arena *scratch = &m->cx->scratch;
    const Mesh *mesh = wanted->mesh;
    Finder f = {.module = m, .scratch = scratch, .node = n, .in = in, .rule = {.arena = scratch}};
    load_rule(&f.rule, n);
    Sharding s = choose_sharding(&f.rule, n, mesh, wanted, 0);
    for (int d = 0; d < mesh->n_dims; d++) {
        int axis = contiguous_axis(wanted, &n->out[0]->type, mesh, d);
        bool by_taps = wanted->splits[d].kind == SPLIT_PARTIAL && taps_axis(n, in, d) >= 0;
        if (by_taps || (axis >= 0 && window_shifts(n, axis) && !suits_inputs(&f, &s, d)))
            s.dims[d] = UNSPLIT;
    }
    f.needs = (Needs){.made = layout_of_port(&f.rule, &s, RESULT_PORT(0)),
                      .inputs = NEW_ARRAY(scratch, Layout, n->n_in),
                      .followed_all = true};
    for (int i = 0; i < n->n_in; i++)
        f.needs.inputs[i] = layout_of_port(&f.rule, &s, INPUT_PORT(i));
    for (int d = 0; d < mesh->n_dims; d++)
        if (s.dims[d].factor < 0) follow_windows(&f, d, wanted);
    return f.needs;
}
