/* The ops with which exporters compute shapes, positions and masks, on fields. */
#include "lowering/decoder/trace.h"

static const Field *field_at(Tracer *t, int input) { return field_behind(t, operand_at(t, input)); }

static const Piece *uniform_piece(const Field *f) {
    const Piece *piece = field_single(f);
    if (!piece) return NULL;
    for (int v = 0; v < VAR_TOKENS; v++)
        if (piece->value.of[v]) return NULL;
    return piece;
}

static void own_indices(const Extent *e, Affine *indices) {
    for (int axis = 0; axis < e->rank; axis++) indices[axis] = extent_index(e, axis);
}

static void append_dims(const Tracer *t, Extent *e, const Affine *dims, int count) {
    trace_require(t, count <= MAX_FIELD_RANK - e->rank, "has too many axes to follow");
    for (int i = 0; i < count; i++) e->dims[e->rank++] = dims[i];
}

static Extent extent_from_operand(Tracer *t, int input) {
    const Sizes sizes = sizes_of(t, NULL, input);
    Extent e = {0};
    append_dims(t, &e, sizes.at, sizes.n);
    return e;
}

static int attr_axis(const Tracer *t, int rank) {
    return axis_of(t, affine_constant(node_int(t->node, "axis", 0)), rank);
}

const Field *apply_to_fields(Tracer *t, const OpDef *op, const Field *a, const Field *b) {
    return field_apply(&t->lengths, &t->folder, op, NO_ATTRS, (const Field *[]){a, b}, 2);
}

const Field *field_where(Tracer *t, const Extent *e, Inequalities rows) {
    Field *f = field_begin(&t->lengths, DTYPE_BOOL, e);
    for (int i = 0; i < rows.n; i++)
        field_add(&t->lengths, f, (Piece){.where = {.at = rows.at, .n = i}},
                  INEQUALITIES(affine_opposite(rows.at[i])));
    field_add(&t->lengths, f, (Piece){.value = affine_constant(1)}, rows);
    return field_end(f);
}

const Field *padding_field(Tracer *t, DType dtype, const Extent *e) {
    const Affine is_token = affine_plus(affine_variable(VAR_MASK), -1);
    Field *f = field_begin(&t->lengths, dtype, e);
    field_add(&t->lengths, f, piece_of_one(dtype), INEQUALITIES(is_token));
    field_add(&t->lengths, f, (Piece){0}, INEQUALITIES(affine_opposite(is_token)));
    f->reads_mask = true;
    f->mask_index = extent_flat_index(e);
    return field_end(f);
}

/* ---- Views */

static void squeeze_extent(Tracer *t, const Extent *from, Extent *out) {
    const Sizes axes = sizes_of(t, "axes", 1);
    const unsigned mask = axes_mask(t, &axes, from->rank);
    for (int axis = 0; axis < from->rank; axis++) {
        const Affine dim = from->dims[axis];
        bool goes = mask ? mask >> axis & 1 : !decide(t, affine_plus(dim, -2));
        trace_require(t, !goes || affine_is(dim, 1), "removes an axis whose length may not be 1");
        if (!goes) append_dims(t, out, &dim, 1);
    }
}

static void unsqueeze_extent(Tracer *t, const Extent *from, Extent *out) {
    const Sizes axes = sizes_of(t, "axes", 1);
    const int rank = from->rank + axes.n;
    trace_require(t, axes.n >= 0 && rank <= MAX_FIELD_RANK, "has too many axes to follow");
    const unsigned mask = axes_mask(t, &axes, rank);
    for (int old = 0; out->rank < rank; out->rank++)
        out->dims[out->rank] = mask >> out->rank & 1 ? affine_constant(1) : from->dims[old++];
}

static void reshape_extent(Tracer *t, const Extent *from, Extent *out) {
    *out = extent_from_operand(t, 1);
    for (int axis = 0; axis < out->rank; axis++) {
        Affine *dim = &out->dims[axis];
        if (affine_is(*dim, 0) && !node_int(t->node, "allowzero", 0) && axis < from->rank)
            *dim = from->dims[axis];
        else if (!affine_is(*dim, -1))
            trace_require(t, decide(t, affine_plus(*dim, -1)), "may have no elements");
    }
    trace_require(t, extent_fit_reshape(from, out), "cannot give its input that shape");
}

bool reshaped_extent(Tracer *t, const Extent *from, Extent *out) {
    const Node *n = t->node;
    if (!NODE_IS_ANY(n, &op_Reshape, &op_Flatten, &op_Squeeze, &op_Unsqueeze)) return false;
    *out = (Extent){0};
    if (node_is(n, &op_Reshape)) reshape_extent(t, from, out);
    if (node_is(n, &op_Squeeze)) squeeze_extent(t, from, out);
    if (node_is(n, &op_Unsqueeze)) unsqueeze_extent(t, from, out);
    if (!node_is(n, &op_Flatten)) return true;
    const int64_t stated = node_int(n, "axis", 1);
    int axis = stated == from->rank ? from->rank : axis_of(t, affine_constant(stated), from->rank);
    *out = (Extent){
        .rank = 2, .dims = {extent_product(from, 0, axis), extent_product(from, axis, from->rank)}};
    return true;
}

static Extent stated_extent(Tracer *t, int input) {
    const Extent e = extent_from_operand(t, input);
    for (int axis = 0; axis < e.rank; axis++)
        trace_require(t, decide(t, e.dims[axis]), "has a negative length");
    return e;
}

Extent expanded_extent(Tracer *t, const Extent *from) {
    Extent e = stated_extent(t, 1);
    trace_require(t, extent_broadcast(from, &e, &e), "cannot broadcast its input to that shape");
    return e;
}

void transposed_axes(Tracer *t, int rank, int *axes) {
    const Sizes perm = sizes_of(t, "perm", 1);
    trace_require(t, perm.n < 0 || perm.n == rank, "its perm must name each axis");
    axes_mask(t, &perm, rank);
    for (int i = 0; i < rank; i++)
        axes[i] = perm.n < 0 ? rank - 1 - i : axis_of(t, perm.at[i], rank);
}

static const Field *reshape(Tracer *t) {
    const Field *f = operand_at(t, 0)->field;
    Extent to;
    if (!f || !reshaped_extent(t, &f->extent, &to)) return NULL;
    const Field *result = field_reshape(&t->lengths, f, &to);
    const Affine count = extent_product(&to, 0, to.rank);
    if (result || dtype_is_float(f->dtype) || !affine_is_constant(count)) return result;
    const Sizes sizes = sizes_of(t, NULL, 0);
    Piece elements[MAX_LISTED_ELEMENTS];
    for (int i = 0; i < sizes.n; i++) elements[i] = (Piece){.value = sizes.at[i]};
    return field_of_list(&t->lengths, f->dtype, &to, elements);
}

static const Field *expand(Tracer *t) {
    const Field *f = field_at(t, 0);
    if (!f) return NULL;
    const Extent to = expanded_extent(t, &f->extent);
    return field_expand(&t->lengths, f, &to);
}

static const Field *transpose(Tracer *t) {
    const Field *f = field_at(t, 0);
    Extent to = f->extent;
    int axes[MAX_FIELD_RANK];
    Affine indices[MAX_FIELD_RANK];
    transposed_axes(t, to.rank, axes);
    for (int i = 0; i < to.rank; i++) to.dims[i] = f->extent.dims[axes[i]];
    for (int i = 0; i < to.rank; i++) indices[axes[i]] = extent_index(&to, i);
    return field_from(&t->lengths, &to, f, indices);
}

static const Field *concat(Tracer *t) {
    const int n = t->node->n_in;
    const Field **parts = NEW_ARRAY(t->arena, const Field *, n);
    for (int i = 0; i < n; i++)
        if (!(parts[i] = field_at(t, i))) return NULL;
    Extent e = parts[0]->extent;
    const int axis = attr_axis(t, e.rank);
    for (int i = 1; i < n; i++) {
        Extent own = parts[i]->extent;
        const Affine length = own.dims[axis];
        own.dims[axis] = e.dims[axis];
        if (!extent_equal(&own, &e) || parts[i]->dtype != parts[0]->dtype) return NULL;
        e.dims[axis] = affine_add(e.dims[axis], 1, length);
    }
    Field *f = field_begin(&t->lengths, parts[0]->dtype, &e);
    Affine indices[MAX_FIELD_RANK];
    own_indices(&e, indices);
    for (int i = 0; i < n; i++) {
        const Affine beyond = affine_minus(indices[axis], parts[i]->extent.dims[axis]);
        field_add_from(&t->lengths, f, parts[i], indices,
                       INEQUALITIES(indices[axis], affine_opposite(beyond)));
        indices[axis] = beyond;
    }
    return field_end(f);
}

/* ---- Lookups */

/* An operand whose axes are those of `e` from `first` on, in the indices of `e`. */
static const Field *placed_in(Tracer *t, const Field *f, const Extent *e, int first) {
    Affine indices[MAX_FIELD_RANK];
    own_indices(e, indices);
    return field_from(&t->lengths, e, f, indices + first);
}

static bool may_lie_outside(const Tracer *t, const Field *indices, Affine length) {
    for (int i = 0; i < indices->pieces.n; i++) {
        const Piece *piece = &indices->pieces.at[i];
        const Affine beyond = affine_minus(piece->value, length);
        const Affine before = affine_opposite(affine_add(piece->value, 1, length));
        if (field_may_reach(&t->lengths, indices, piece, INEQUALITIES(beyond)) ||
            field_may_reach(&t->lengths, indices, piece, INEQUALITIES(before)))
            return true;
    }
    return false;
}

static const Field *gather(Tracer *t) {
    const Traced *data = operand_at(t, 0);
    if (data->kind == TRACED_PLAIN && dtype_is_float(data->dtype)) return NULL;
    const Field *from = field_at(t, 0), *rows = field_at(t, 1);
    if (!from || !rows || rows->reads_mask || dtype_is_float(rows->dtype)) return NULL;
    const Extent *whole = &from->extent;
    const int axis = attr_axis(t, whole->rank), n_rows = rows->extent.rank;
    Extent e = {0};
    append_dims(t, &e, whole->dims, axis);
    append_dims(t, &e, rows->extent.dims, n_rows);
    append_dims(t, &e, whole->dims + axis + 1, whole->rank - axis - 1);
    if (affine_is_constant(whole->dims[axis]) && may_lie_outside(t, rows, whole->dims[axis]))
        return NULL;
    if (uniform_piece(from)) return field_of(&t->lengths, from->dtype, &e, *uniform_piece(from));
    if (!(rows = placed_in(t, rows, &e, axis))) return NULL;
    Affine indices[MAX_FIELD_RANK];
    for (int i = 0; i < whole->rank; i++)
        if (i != axis) indices[i] = extent_index(&e, i < axis ? i : i + n_rows - 1);
    Field *f = field_begin(&t->lengths, from->dtype, &e);
    for (int i = 0; i < 2 * rows->pieces.n; i++) {
        const Piece *row = &rows->pieces.at[i / 2];
        const bool from_end = i % 2;
        Inequalities within = {0};
        for (int k = 0; k < row->where.n; k++) PUSH(t->arena, &within, row->where.at[k]);
        PUSH(t->arena, &within, from_end ? affine_opposite(row->value) : row->value);
        indices[axis] = affine_add(row->value, from_end, whole->dims[axis]);
        field_add_from(&t->lengths, f, from, indices, within);
    }
    return f->pieces.n ? field_end(f) : NULL;
}

/* Of indices for GatherND or ScatterND that name single elements: one form for each of `rank`. */
static bool read_tuples(Tracer *t, const Field *tuples, int rank, Extent *e, Affine *components) {
    if (!tuples || !tuples->extent.rank || tuples->reads_mask) return false;
    *e = tuples->extent;
    if (!affine_is(e->dims[--e->rank], rank)) return false;
    Affine indices[MAX_FIELD_RANK];
    own_indices(e, indices);
    for (int k = 0; k < rank; k++) {
        indices[e->rank] = affine_constant(k);
        const Field *component = field_from(&t->lengths, e, tuples, indices);
        const Piece *piece = field_single(component);
        if (!piece || field_may_reach(&t->lengths, component, piece,
                                      INEQUALITIES(affine_opposite(piece->value))))
            return false;
        components[k] = piece->value;
    }
    return true;
}

static const Field *gather_nd(Tracer *t) {
    const Field *from = operand_at(t, 0)->field;
    Extent e;
    Affine indices[MAX_FIELD_RANK];
    if (!from || node_int(t->node, "batch_dims", 0) ||
        !read_tuples(t, field_at(t, 1), from->extent.rank, &e, indices))
        return NULL;
    return field_from(&t->lengths, &e, from, indices);
}

/* PyTorch exports an assignment to a slice so, even if the slice is all of the tensor. */
static const Field *scatter_nd(Tracer *t) {
    const Extent whole = extent_of(t, operand_at(t, 0));
    const Field *updates = operand_at(t, 2)->field;
    Extent e;
    Affine indices[MAX_FIELD_RANK];
    bool replaces_all = updates && same_text(node_string(t->node, "reduction", "none"), "none") &&
                        read_tuples(t, field_at(t, 1), whole.rank, &e, indices) &&
                        extent_equal(&e, &whole) && extent_equal(&updates->extent, &whole);
    for (int axis = 0; replaces_all && axis < whole.rank; axis++)
        replaces_all = affine_equal(indices[axis], extent_index(&whole, axis));
    return replaces_all ? updates : NULL;
}

/* ---- Making and computing */

static const Field *constant_of_shape(Tracer *t) {
    const Extent e = stated_extent(t, 0);
    const Attr *value = node_attr(t->node, "value");
    if (!value) return field_of(&t->lengths, DTYPE_F32, &e, (Piece){0});
    const Tensor *fill = build_peek(&t->folder, build_tensor(&t->folder, value->tensor));
    if (!fill) return NULL;
    const Piece *piece = uniform_piece(field_of_tensor(&t->lengths, fill));
    return piece ? field_of(&t->lengths, fill->type.dtype, &e, *piece) : NULL;
}

static Affine one_size(Tracer *t, int input) {
    const Sizes sizes = sizes_of(t, NULL, input);
    trace_require(t, sizes.n == 1 || sizes.n < 0, "takes one number there");
    return sizes.n < 0 ? affine_constant(0) : sizes.at[0];
}

static const Field *range(Tracer *t) {
    const Affine start = one_size(t, 0), step = one_size(t, 2);
    if (!affine_is(step, 1) && !affine_is(step, -1)) return NULL;
    Extent e = {.rank = 1, .dims = {affine_times(affine_minus(one_size(t, 1), start), step)}};
    if (!decide(t, e.dims[0])) e.dims[0] = affine_constant(0);
    const Piece piece = {.value = affine_add(start, step.constant, extent_index(&e, 0))};
    return field_of(&t->lengths, operand_at(t, 0)->dtype, &e, piece);
}

static const Field *trilu(Tracer *t) {
    const Field *f = field_at(t, 0);
    const int rank = f ? f->extent.rank : 0;
    if (rank < 2) return NULL;
    const Extent *e = &f->extent;
    Affine above = affine_minus(extent_index(e, rank - 1), extent_index(e, rank - 2));
    above = affine_minus(above, one_size(t, 1));
    const Affine kept = node_int(t->node, "upper", 1) ? above : affine_negated(above);
    const Field *is_kept = field_where(t, e, INEQUALITIES(kept));
    const Field *zeros = field_of(&t->lengths, f->dtype, e, (Piece){0});
    const Field *operands[] = {is_kept, f, zeros};
    return field_apply(&t->lengths, &t->folder, &op_Where, NO_ATTRS, operands, COUNT_OF(operands));
}

static const Field *cumulative_sum(Tracer *t) {
    const Field *f = operand_at(t, 0)->field;
    const Piece *piece = uniform_piece(f);
    if (!piece || !(DTYPE_BIT(f->dtype) & INDEX_TYPES) || node_int(t->node, "reverse", 0))
        return NULL;
    const Affine index = extent_index(&f->extent, axis_of(t, one_size(t, 1), f->extent.rank));
    const Affine terms = affine_plus(index, !node_int(t->node, "exclusive", 0));
    return field_of(&t->lengths, f->dtype, &f->extent,
                    (Piece){.value = affine_times(terms, piece->value)});
}

static const Field *reduce(Tracer *t) {
    const Field *f = operand_at(t, 0)->field;
    const Piece *piece = uniform_piece(f);
    if (!piece || !(DTYPE_BIT(f->dtype) & INDEX_TYPES)) return NULL;
    const Sizes axes = sizes_of(t, "axes", 1);
    if (axes.n <= 0 && node_int(t->node, "noop_with_empty_axes", 0)) return f;
    const unsigned mask = axes.n > 0 ? axes_mask(t, &axes, f->extent.rank) : ~0U;
    Extent e = {0};
    Affine value = piece->value;
    for (int axis = 0; axis < f->extent.rank; axis++) {
        const Affine length = f->extent.dims[axis];
        const bool is_reduced = mask >> axis & 1;
        if (is_reduced && node_is(t->node, &op_ReduceSum))
            value = affine_times(value, length);
        else if (is_reduced && !always_holds(&t->lengths, affine_plus(length, -1)))
            return NULL;
        if (!is_reduced || node_int(t->node, "keepdims", 1))
            e.dims[e.rank++] = is_reduced ? affine_constant(1) : length;
    }
    return field_of(&t->lengths, f->dtype, &e, (Piece){.value = value});
}

static const Field *elementwise(Tracer *t) {
    const Node *n = t->node;
    const Field **operands = NEW_ARRAY(t->arena, const Field *, n->n_in);
    for (int i = 0; i < n->n_in; i++)
        if (!n->in[i] || !(operands[i] = field_at(t, i))) return NULL;
    return field_apply(&t->lengths, &t->folder, n->op, node_attrs(n), operands, n->n_in);
}

Traced *trace_on_fields(Tracer *t) {
    static const struct {
        const OpDef *op;
        const Field *(*rule)(Tracer *t);
    } rules[] = {{&op_Concat, concat},         {&op_ConstantOfShape, constant_of_shape},
                 {&op_CumSum, cumulative_sum}, {&op_Expand, expand},
                 {&op_Flatten, reshape},       {&op_Gather, gather},
                 {&op_GatherND, gather_nd},    {&op_Range, range},
                 {&op_ReduceMax, reduce},      {&op_ReduceMin, reduce},
                 {&op_ReduceSum, reduce},      {&op_Reshape, reshape},
                 {&op_ScatterND, scatter_nd},  {&op_Squeeze, reshape},
                 {&op_Transpose, transpose},   {&op_Trilu, trilu},
                 {&op_Unsqueeze, reshape}};
    if (node_is(t->node, &op_Slice)) return trace_slice(t);
    if (node_has(t->node, OP_ELEMENTWISE)) return traced_field(t, elementwise(t));
    for (int i = 0; i < COUNT_OF(rules); i++)
        if (node_is(t->node, rules[i].op)) return traced_field(t, rules[i].rule(t));
    return NULL;
}
