/* Slice, where its input or its bounds follow the lengths. */
#include "kernels/index.h"
#include "lowering/decoder/trace.h"

/* Beyond every length, and far from overflowing. */
#define FAR_BOUND (INT64_C(1) << 50)

/* A model whose table has too few rows fails, so the table sets how long a sequence may be. */
static void keep_within_table(Tracer *t, Affine bound, Affine rows) {
    const Affine longest =
        affine_add(affine_add(affine_minus(rows, bound), 1, t->past), 1, t->added);
    if (!t->present_past && affine_is_constant(longest) && longest.constant > 1)
        limit_length(t, longest.constant);
}

static Affine clamp_bound(Tracer *t, Affine bound, Affine length, bool is_table) {
    if (affine_is_constant(bound))
        bound.constant = min_i64(max_i64(bound.constant, -FAR_BOUND), FAR_BOUND);
    if (!decide(t, bound)) bound = affine_add(bound, 1, length);
    if (!decide(t, bound)) return affine_constant(0);
    if (is_table) keep_within_table(t, bound, length);
    if (always_holds(&t->lengths, affine_minus(bound, length))) return length;
    return decide(t, affine_minus(length, bound)) ? bound : length;
}

typedef struct {
    Extent extent;
    Affine starts[MAX_FIELD_RANK];
    int64_t steps[MAX_FIELD_RANK];
} Cut;

static Cut read_cut(Tracer *t, const Extent *from, bool is_table) {
    const Sizes starts = sizes_of(t, "starts", 1), ends = sizes_of(t, "ends", 2);
    const Sizes axes = sizes_of(t, "axes", 3), steps = sizes_of(t, NULL, 4);
    const int n = starts.n;
    trace_require(t, ends.n == n && (axes.n < 0 || axes.n == n) && (steps.n < 0 || steps.n == n),
                  "its lists differ in length");
    axes_mask(t, &axes, from->rank);
    Cut cut = {.extent = *from};
    for (int axis = 0; axis < from->rank; axis++) cut.steps[axis] = 1;
    for (int i = 0; i < n; i++) {
        const int axis = axis_of(t, axes.n < 0 ? affine_constant(i) : axes.at[i], from->rank);
        Affine *start = &cut.starts[axis], *length = &cut.extent.dims[axis];
        if (steps.n < 0 || affine_is(steps.at[i], 1)) {
            const Affine end = clamp_bound(t, ends.at[i], *length, is_table);
            *start = clamp_bound(t, starts.at[i], *length, false);
            *length = affine_minus(end, *start);
            if (!decide(t, *length)) *length = affine_constant(0);
            continue;
        }
        const int64_t whole = length->constant, step = steps.at[i].constant;
        trace_require(t,
                      affine_is_constant(*length) && affine_is_constant(starts.at[i]) &&
                          affine_is_constant(ends.at[i]) && affine_is_constant(steps.at[i]) &&
                          step != 0 && step >= -whole && step <= whole,
                      FOLLOWS_LENGTH);
        *start = starts.at[i];
        length->constant = slice_length(whole, &start->constant, ends.at[i].constant, step);
        cut.steps[axis] = step;
    }
    return cut;
}

/* The rows that follow the lengths are looked up, or else are the table's first. */
static Traced *slice_table(Tracer *t, Value *table, const Cut *cut) {
    Builder *b = &t->builder;
    int moving = -1;
    for (int axis = 0; axis < cut->extent.rank; axis++) {
        const Affine start = cut->starts[axis], length = cut->extent.dims[axis];
        if (affine_is_constant(start) && affine_is_constant(length)) {
            table =
                build_slice_step(b, table, axis, start.constant, length.constant, cut->steps[axis]);
            continue;
        }
        trace_require(t, moving < 0, FOLLOWS_LENGTH);
        moving = axis;
    }
    if (moving < 0) return traced_plain(t, table);
    if (affine_is(cut->starts[moving], 0)) {
        const Traced prefix = {.kind = TRACED_PREFIX,
                               .dtype = table->type.dtype,
                               .extent = COPY_ARRAY(t->arena, Extent, &cut->extent, 1),
                               .value = table};
        return COPY_ARRAY(t->arena, Traced, &prefix, 1);
    }
    return traced_plain(
        t, build_table_rows(t, table, moving, cut->starts[moving], cut->extent.dims[moving]));
}

/* Weights are not read to see if they are a field. A mask's table is square. */
static bool may_be_mask(const Traced *x, const Extent *e) {
    return x->kind == TRACED_FIELD || !dtype_is_float(x->dtype) || e->rank < 2 ||
           affine_equal(e->dims[e->rank - 1], e->dims[e->rank - 2]);
}

Traced *trace_slice(Tracer *t) {
    Traced *x = operand_at(t, 0);
    const Extent from = extent_of(t, x);
    const bool is_table =
        x->kind == TRACED_PLAIN && affine_is_constant(extent_product(&from, 0, from.rank));
    const Cut cut = read_cut(t, &from, is_table);
    const Field *f = may_be_mask(x, &from) ? field_behind(t, x) : NULL;
    if (f) {
        Affine indices[MAX_FIELD_RANK];
        for (int axis = 0; axis < from.rank; axis++)
            indices[axis] =
                affine_add(cut.starts[axis], cut.steps[axis], extent_index(&cut.extent, axis));
        f = field_from(&t->lengths, &cut.extent, f, indices);
    }
    if (f && (x->kind == TRACED_FIELD || from.rank > 1 || !dtype_is_float(f->dtype)))
        return traced_field(t, f);
    if (is_table) return slice_table(t, x->value, &cut);
    Value *v = value_of(t, x);
    for (int axis = 0; axis < from.rank; axis++)
        v = build_slice_step(&t->builder, v, axis, typed_length(t, cut.starts[axis]),
                             typed_length(t, cut.extent.dims[axis]), cut.steps[axis]);
    return traced_plain(t, v);
}
