/* Gathers and scatters. The core ones index one axis; the others flatten their axes into one. */
#include "kernels/index.h"
#include "ops/call.h"
#include "ops/factors.h"
#include "ops/grad.h"
#include "ops/product.h"
#include "ops/ranges.h"
#include "ops/registry.h"

/* Builds the node again if its axis is left out or negative. */
static Status expand_axis(Builder *b, const Node *n, Value **out) {
    int axis;
    TRY(node_axis(b->cx, n, 0, n->in[0]->type.rank, &axis));
    if (axis == node_int(n, "axis", -1)) return STATUS_OK;
    const Attr *reduction = node_attr(n, "reduction");
    Attr explicit = INT_ATTR("axis", axis);
    out[0] = build(b, n->op->name, node_inputs(n),
                   reduction ? ATTRS(explicit, *reduction) : ATTRS(explicit));
    return STATUS_OK;
}

/* ---- Gather */

static Status infer_gather(Ctx *cx, const Node *n, Type *out) {
    const Type *table = &n->in[0]->type, *indices = &n->in[1]->type;
    int axis, rank = 0;
    TRY(core_axis(cx, n, table->rank, &axis));
    TRY(check_dtype(cx, n, 1, INDEX_TYPES));
    int64_t dims[2 * MAX_RANK];
    for (int i = 0; i < axis; i++) dims[rank++] = table->dims[i];
    for (int i = 0; i < indices->rank; i++) dims[rank++] = indices->dims[i];
    for (int i = axis + 1; i < table->rank; i++) dims[rank++] = table->dims[i];
    return make_type(cx, n, table->dtype, (Ints){dims, rank}, out);
}

static Status expand_gather(Builder *b, const Node *n, Value **out) {
    if (node_int(n, "axis", -1) < 0) return expand_axis(b, n, out);
    Type checked;
    TRY(infer_gather(b->cx, n, &checked));
    out[0] = build_gather_as_view(b, n->in[0], n->in[1], (int)node_int(n, "axis", 0));
    return STATUS_OK;
}

static void factors_gather(const Node *n, Factors *f) {
    const Type *table = &n->in[0]->type, *out = &n->out[0]->type;
    int axis = (int)node_int(n, "axis", 0), added = n->in[1]->type.rank;
    for (int i = 0; i < out->rank; i++) {
        int factor = factor_new(f, out->dims[i], FACTOR_FREE);
        factor_result(f, 0, i, factor);
        if (i >= axis && i < axis + added)
            factor_input(f, 1, i - axis, factor);
        else
            factor_input(f, 0, i < axis ? i : i - added + 1, factor);
    }
    if (table->dtype != DTYPE_BOOL)
        factor_input(f, 0, axis, factor_new(f, table->dims[axis], FACTOR_SUM));
}

/* Reads a strided table where it lies. A loop that takes one row per step must not copy it. */
static Job gather_strided_job(Arena *a, const View *table, const Type *indices, int axis) {
    Type shape = table->type;
    shape.dims[axis] = type_elements(indices);
    Elements e = {*table, {shape}, view_dense(&shape), axis};
    e.indices.type.dtype = indices->dtype;
    e.indices.strides[axis] = 1;
    return gather_elements_job(a, &e);
}

static GatherRows rows_to_gather(const Call *c, int axis) {
    const Operand *table = c->in[0];
    const Type *indices = &c->in[1]->view.type;
    return (GatherRows){lines_of(&table->view.type, axis), table->origin[axis],
                        c->node->in[0]->type.dims[axis], indices->dtype, type_elements(indices)};
}

static Status prepare_gather(Call *c) {
    int axis = (int)node_int(c->node, "axis", 0);
    const Operand *table = c->in[0];
    const Type *indices = &c->in[1]->view.type;
    GatherRows rows = rows_to_gather(c, axis);
    bool in_place = !view_is_dense(&table->view) && rows.table.length == rows.whole &&
                    rows.n_indices < rows.whole;
    Job job = in_place ? gather_strided_job(c->arena, &table->view, indices, axis)
                       : gather_rows_job(c->arena, &rows);
    if (!in_place) table = call_dense(c, table);
    call_job(c, job, OPERANDS(table, c->in[1]), OPERANDS(c->out[0]));
    return STATUS_OK;
}

/* ---- gather_packed: a Gather of rows that reads the panels of a product by the table's transpose
 */

static Status infer_gather_packed(Ctx *cx, const Node *n, Type *out) {
    TRY(check_dtype(cx, n, 0, FLOAT_TYPES & ~DTYPE_BIT(DTYPE_F64)));
    TRY(check_rank(cx, n, 0, 2, 2));
    if (node_int(n, "axis", 0) != 0) return REFUSE_NODE(cx, n, "its axis must be 0");
    return infer_gather(cx, n, out);
}

static Status prepare_gather_packed(Call *c) {
    GatherRows rows = rows_to_gather(c, 0);
    rows.panel_rows = gemm_kernel()->nr;
    View transposed = view_move_axis(&c->in[0]->view, 0, 1);
    const Operand *panels = call_packed(c, call_view(c, c->in[0], &transposed), 0);
    call_job(c, gather_rows_job(c->arena, &rows), OPERANDS(panels, c->in[1]), OPERANDS(c->out[0]));
    return STATUS_OK;
}

/* ---- GatherElements and ScatterElements */

static Status check_element_indices(Ctx *cx, const Node *n) {
    const Type *table = &n->in[0]->type, *indices = &n->in[1]->type;
    int axis;
    TRY(core_axis(cx, n, table->rank, &axis));
    TRY(check_dtype(cx, n, 1, INDEX_TYPES));
    TRY(check_rank(cx, n, 1, table->rank, table->rank));
    for (int i = 0; i < table->rank; i++)
        if (i != axis && indices->dims[i] > table->dims[i])
            return REFUSE_NODE(cx, n, "the indices %s are longer than the data %s along axis %d",
                               type_text(&cx->scratch, indices), type_text(&cx->scratch, table), i);
    return STATUS_OK;
}

static void factors_other_axes(const Node *n, Factors *f) {
    const Type *table = &n->in[0]->type, *indices = &n->in[1]->type;
    for (int i = 0; i < table->rank; i++)
        if (i != node_int(n, "axis", 0) && indices->dims[i] == table->dims[i])
            factor_broadcast_axis(n, f, i);
}

static Status infer_gather_elements(Ctx *cx, const Node *n, Type *out) {
    *out = n->in[1]->type;
    out->dtype = n->in[0]->type.dtype;
    return check_element_indices(cx, n);
}

static void factors_gather_elements(const Node *n, Factors *f) {
    factors_other_axes(n, f);
    int axis = (int)node_int(n, "axis", 0);
    int factor = factor_new(f, n->out[0]->type.dims[axis], FACTOR_FREE);
    factor_input(f, 1, axis, factor);
    factor_result(f, 0, axis, factor);
}

static Status prepare_gather_elements(Call *c) {
    Elements e = {c->in[0]->view, c->in[1]->view, c->out[0]->view,
                  (int)node_int(c->node, "axis", 0)};
    call_job(c, gather_elements_job(c->arena, &e), OPERANDS(c->in[0], c->in[1]),
             OPERANDS(c->out[0]));
    return STATUS_OK;
}

static Status read_reduction(Ctx *cx, const Node *n, int *how) {
    return node_choice(cx, n, "reduction", CHOICES("none", "add", "mul", "max", "min"), how);
}

static Status check_updates(Ctx *cx, const Node *n, int input, Ints dims) {
    Type expected;
    TRY(make_type(cx, n, n->in[0]->type.dtype, dims, &expected));
    if (same_type(&n->in[input]->type, &expected)) return STATUS_OK;
    return REFUSE_NODE(cx, n, "the updates are %s, but must be %s",
                       type_text(&cx->scratch, &n->in[input]->type),
                       type_text(&cx->scratch, &expected));
}

static Status infer_scatter_elements(Ctx *cx, const Node *n, Type *out) {
    int how;
    *out = n->in[0]->type;
    TRY(read_reduction(cx, n, &how));
    TRY(check_element_indices(cx, n));
    return check_updates(cx, n, 2, DIMS_OF(&n->in[1]->type));
}

static Status prepare_scatter_elements(Call *c) {
    int how;
    TRY(read_reduction(c->cx, c->node, &how));
    call_copy(c, c->in[0], c->out[0]);
    if (type_elements(&c->in[1]->view.type) == 0) return STATUS_OK;
    Elements e = {c->out[0]->view, c->in[1]->view, c->in[2]->view,
                  (int)node_int(c->node, "axis", 0)};
    call_job(c, scatter_elements_job(c->arena, &e, (Combine)how), OPERANDS(c->in[2], c->in[1]),
             OPERANDS(c->out[0]));
    return STATUS_OK;
}

static Status expand_scatter(Builder *b, const Node *n, Value **out) {
    out[0] = build(b, "ScatterElements", node_inputs(n), node_attrs(n));
    return STATUS_OK;
}

/* `indices` has the shape of `updates` once broadcast. */
static Value *build_scatter(Builder *b, const Node *n, Value *x, Value *indices, Value *updates,
                            int axis) {
    indices = build_expand(b, indices, DIMS_OF(&updates->type));
    return build(b, "ScatterElements", VALUES(x, indices, updates),
                 ATTRS(INT_ATTR("axis", axis),
                       STRING_ATTR("reduction", node_string(n, "reduction", "none"))));
}

/* ---- flat_index: tuples of indices along the last axis become places in a tensor of `shape` */

static Status infer_flat_index(Ctx *cx, const Node *n, Type *out) {
    Type shape;
    TRY(make_type(cx, n, DTYPE_I64, node_ints(n, "shape"), &shape));
    TRY(check_dtype(cx, n, 0, INDEX_TYPES));
    TRY(check_rank(cx, n, 0, 1, MAX_RANK));
    *out = n->in[0]->type;
    out->dtype = DTYPE_I64;
    if (out->dims[--out->rank] == shape.rank) return STATUS_OK;
    return REFUSE_NODE(cx, n, "the last axis of the indices must have length %d", shape.rank);
}

static void factors_flat_index(const Node *n, Factors *f) {
    for (int axis = 0; axis < n->out[0]->type.rank; axis++) {
        int factor = factor_new(f, n->out[0]->type.dims[axis], FACTOR_FREE);
        factor_input(f, 0, axis, factor);
        factor_result(f, 0, axis, factor);
    }
}

static Status prepare_flat_index(Call *c) {
    Type shape;
    TRY(make_type(c->cx, c->node, DTYPE_I64, node_ints(c->node, "shape"), &shape));
    Job job = flat_index_job(c->arena, c->in[0]->view.type.dtype,
                             type_elements(&c->out[0]->view.type), &shape);
    call_job(c, job, OPERANDS(c->in[0]), OPERANDS(c->out[0]));
    return STATUS_OK;
}

static Value *build_flat_index(Builder *b, Value *tuples, Ints shape) {
    return build(b, "flat_index", VALUES(tuples), ATTRS(INTS_ATTR("shape", shape.at, shape.n)));
}

/* ---- GatherND and ScatterND */

/* Their operands with the indexed axes merged into one. */
typedef struct {
    Value *table;   /* [batch..., indexed, rest...] */
    Value *indices; /* [batch..., tuples...] */
    Type taken;     /* [batch..., tuples..., rest...] */
} Flattened;

static Status flatten_tuples(Builder *b, const Node *n, int64_t batch, Flattened *out) {
    const Type *data = &n->in[0]->type, *tuples = &n->in[1]->type;
    TRY(check_rank(b->cx, n, 1, 1, MAX_RANK));
    int64_t arity = tuples->dims[tuples->rank - 1];
    bool fits = batch >= 0 && batch < tuples->rank && batch + arity <= data->rank;
    for (int i = 0; fits && i < batch; i++) fits = data->dims[i] == tuples->dims[i];
    if (!fits)
        return REFUSE_NODE(
            b->cx, n, "the indices %s do not fit the data %s with %" PRId64 " batch axes",
            type_text(&b->cx->scratch, tuples), type_text(&b->cx->scratch, data), batch);
    int first = (int)batch, rest = (int)(batch + arity), n_table = first,
        n_taken = tuples->rank - 1;
    int64_t table[MAX_RANK + 1], taken[2 * MAX_RANK];
    memcpy(table, data->dims, sizeof data->dims);
    memcpy(taken, tuples->dims, sizeof tuples->dims);
    table[n_table++] = dims_product(data->dims, first, rest);
    for (int i = rest; i < data->rank; i++) table[n_table++] = taken[n_taken++] = data->dims[i];
    out->table = build_reshape(b, n->in[0], (Ints){table, n_table});
    out->indices = build_flat_index(b, n->in[1], (Ints){data->dims + first, rest - first});
    return make_type(b->cx, n, data->dtype, (Ints){taken, n_taken}, &out->taken);
}

/* The indices in one list along `axis`, broadcast over the table's later axes. */
static Value *build_listed_indices(Builder *b, const Flattened *f, int axis) {
    Type shape = f->table->type, list = shape;
    shape.dims[axis] = dims_product(f->indices->type.dims, axis, f->indices->type.rank);
    for (int i = axis; i < list.rank; i++) list.dims[i] = i == axis ? shape.dims[i] : 1;
    return build_expand(b, build_reshape(b, f->indices, DIMS_OF(&list)), DIMS_OF(&shape));
}

static Value *build_gather_elements(Builder *b, Value *x, Value *indices, int axis) {
    return build(b, "GatherElements", VALUES(x, indices), ATTRS(INT_ATTR("axis", axis)));
}

static Status expand_gather_nd(Builder *b, const Node *n, Value **out) {
    Flattened f;
    TRY(flatten_tuples(b, n, node_int(n, "batch_dims", 0), &f));
    int axis = (int)node_int(n, "batch_dims", 0);
    Value *taken = axis == 0
                       ? build_gather(b, f.table, f.indices, 0)
                       : build_gather_elements(b, f.table, build_listed_indices(b, &f, axis), axis);
    out[0] = build_reshape(b, taken, DIMS_OF(&f.taken));
    return STATUS_OK;
}

static Status expand_scatter_nd(Builder *b, const Node *n, Value **out) {
    Flattened f;
    TRY(flatten_tuples(b, n, 0, &f));
    TRY(check_updates(b->cx, n, 2, DIMS_OF(&f.taken)));
    Value *indices = build_listed_indices(b, &f, 0);
    Value *updates = build_reshape(b, n->in[2], DIMS_OF(&indices->type));
    out[0] = build_reshape(b, build_scatter(b, n, f.table, indices, updates, 0),
                           DIMS_OF(&n->in[0]->type));
    return STATUS_OK;
}

/* ---- Ops with one offset or length per row */

/* Input `input`, with one number per entry of `axis`, shaped to broadcast against input 0. */
static Status per_row(Builder *b, const Node *n, int input, int axis, Value **out) {
    Type shape = n->in[0]->type;
    const Type *given = &n->in[input]->type;
    TRY(check_dtype(b->cx, n, input, INDEX_TYPES));
    if (given->rank != 1 || given->dims[0] != shape.dims[axis])
        return REFUSE_NODE(b->cx, n,
                           "input %d is %s, but must have one entry for each of %" PRId64 " rows",
                           input, type_text(&b->cx->scratch, given), shape.dims[axis]);
    for (int i = 0; i < shape.rank; i++)
        if (i != axis) shape.dims[i] = 1;
    *out = build_reshape(b, build_cast(b, n->in[input], DTYPE_I64), DIMS_OF(&shape));
    return STATUS_OK;
}

static Status expand_tensor_scatter(Builder *b, const Node *n, Value **out) {
    Value *cache = n->in[0], *update = n->in[1];
    Type expected = cache->type;
    int axis, circular;
    TRY(node_axis(b->cx, n, -2, expected.rank, &axis));
    TRY(node_choice(b->cx, n, "mode", CHOICES("linear", "circular"), &circular));
    if (axis == 0) return REFUSE_NODE(b->cx, n, "axis must not be 0, which is the batch");
    TRY(check_rank(b->cx, n, 1, expected.rank, expected.rank));
    expected.dims[axis] = min_i64(update->type.dims[axis], expected.dims[axis]);
    TRY(check_updates(b->cx, n, 1, DIMS_OF(&expected)));
    Value *place = build_iota(b, DTYPE_I64, expected.dims[axis], axis, expected.rank);
    if (node_input(n, 2)) {
        Value *start;
        TRY(per_row(b, n, 2, 0, &start));
        place = build2(b, "Add", start, place);
    }
    if (circular)
        place = build2(b, "Mod", place, build_int_scalar(b, DTYPE_I64, cache->type.dims[axis]));
    out[0] = build_scatter(b, n, cache, place, update, axis);
    return STATUS_OK;
}

static Status expand_reverse_sequence(Builder *b, const Node *n, Value **out) {
    Value *x = n->in[0], *length;
    int64_t batch = node_int(n, "batch_axis", 1), time = node_int(n, "time_axis", 0);
    TRY(check_rank(b->cx, n, 0, 2, MAX_RANK));
    if ((batch != 0 && batch != 1) || time != 1 - batch)
        return REFUSE_NODE(b->cx, n, "of batch_axis and time_axis, one must be 0 and the other 1");
    TRY(per_row(b, n, 1, (int)batch, &length));
    Value *step = build_iota(b, DTYPE_I64, x->type.dims[time], (int)time, x->type.rank);
    Value *last = build2(b, "Sub", length, build_int_scalar(b, DTYPE_I64, 1));
    Value *inside = build2(b, "Less", step, length), *mirrored = build2(b, "Sub", last, step);
    Value *source = build(b, "Where", VALUES(inside, mirrored, step), NO_ATTRS);
    out[0] = build_gather_elements(b, x, build_expand(b, source, DIMS_OF(&x->type)), (int)time);
    return STATUS_OK;
}

const OpDef index_ops[] = {
    {"Gather", 0, 2, 2, .attrs = "axis:i", .flags = OP_PLAIN_SUM, .expand = expand_gather,
     .infer = infer_gather, .factors = factors_gather, .grad = grad_gather,
     .prepare = prepare_gather, .strided = 1},
    {"gather_packed", 0, 2, 2, .attrs = "axis:i!", .flags = OP_LOWERED,
     .infer = infer_gather_packed, .prepare = prepare_gather_packed, .strided = 1},
    {"GatherElements", 11, 2, 2, .attrs = "axis:i", .expand = expand_axis,
     .infer = infer_gather_elements, .factors = factors_gather_elements,
     .grad = grad_gather_elements, .prepare = prepare_gather_elements, .strided = ALL_STRIDED},
    {"ScatterElements", 11, 3, 3, .attrs = "axis:i reduction:s", .expand = expand_axis,
     .infer = infer_scatter_elements, .factors = factors_other_axes, .grad = grad_scatter_elements,
     .prepare = prepare_scatter_elements, .strided = ALL_STRIDED},
    {"flat_index", 0, 1, 1, .attrs = "shape:I!", .infer = infer_flat_index,
     .factors = factors_flat_index, .prepare = prepare_flat_index},
    {"Scatter", 9, 3, 3, .attrs = "axis:i", .expand = expand_scatter},
    {"GatherND", 11, 2, 2, .attrs = "batch_dims:i", .expand = expand_gather_nd},
    {"ScatterND", 11, 3, 3, .attrs = "reduction:s", .expand = expand_scatter_nd},
    {"TensorScatter", 24, 2, 3, .attrs = "axis:i mode:s", .expand = expand_tensor_scatter},
    {"ReverseSequence", 10, 2, 2, .attrs = "batch_axis:i time_axis:i",
     .expand = expand_reverse_sequence},
    {0},
};
