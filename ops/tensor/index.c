/* The core gathers and scatters, which index one axis. */
#include "ops/tensor/index.h"

#include "kernels/index.h"
#include "ops/call.h"
#include "ops/factors.h"
#include "ops/grad/grad.h"
#include "ops/math/product.h"
#include "ops/registry.h"
#include "ops/tensor/ranges.h"

/* Builds the node again if its axis is left out or negative. */
static Status expand_axis(Builder *b, const Node *n, Value **out) {
    int axis;
    TRY(node_axis(b->cx, n, 0, n->in[0]->type.rank, &axis));
    if (axis == node_int(n, "axis", -1)) return STATUS_OK;
    const Attr *reduction = node_attr(n, "reduction");
    Attr explicit = INT_ATTR("axis", axis);
    out[0] =
        build(b, n->op, node_inputs(n), reduction ? ATTRS(explicit, *reduction) : ATTRS(explicit));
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

/* ---- tile_gather: a Gather from each device's own tile */

Status infer_tile_lookup(Ctx *cx, const Node *n, Type *out) {
    int axis = 0;
    TRY(check_dtype(cx, n, 1, DTYPE_BIT(DTYPE_I64)));
    TRY(declared_shape(cx, n, n->in[0]->type.dtype, out));
    return core_axis(cx, n, (int)max_i64(n->in[0]->type.rank, out->rank), &axis);
}

static Status prepare_tile_gather(Call *c) {
    GatherRows rows = rows_to_gather(c, (int)node_int(c->node, "axis", 0));
    rows.first = 0;
    if (rows.table.outer * rows.n_indices * rows.table.inner !=
        type_elements(&c->out[0]->view.type))
        return REFUSE_NODE(c->cx, c->node,
                           "the tiles of its operands do not fit that of its result");
    call_job(c, gather_rows_job(c->arena, &rows), OPERANDS(c->in[0], c->in[1]),
             OPERANDS(c->out[0]));
    return STATUS_OK;
}

/* ---- gather_packed: a Gather from the panels that a product makes of the table's transpose */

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

static Value *build_added(Builder *b, const Node *n, Value *x, Value *updates) {
    return build(b, &op_ScatterElements, VALUES(x, n->in[1], updates),
                 ATTRS(INT_ATTR("axis", node_int(n, "axis", 0)), STRING_ATTR("reduction", "add")));
}

/* Rounds down. Quotients and remainders are summed apart, so that nothing overflows. */
static Value *build_integer_mean(Builder *b, const Node *n, Value *const *terms, Value *count) {
    Value *counts[] = {count, build(b, &op_GatherElements, VALUES(count, n->in[1]),
                                    ATTRS(INT_ATTR("axis", node_int(n, "axis", 0))))};
    Value *whole[2], *left[2];
    for (int i = 0; i < 2; i++) {
        whole[i] = build2(b, &op_Div, terms[i], counts[i]);
        left[i] = build2(b, &op_Sub, terms[i], build2(b, &op_Mul, whole[i], counts[i]));
    }
    Value *rest = build_added(b, n, left[0], left[1]);
    rest = build2(b, &op_Sub, rest, build2(b, &op_Mod, rest, count));
    return build2(b, &op_Add, build_added(b, n, whole[0], whole[1]),
                  build2(b, &op_Div, rest, count));
}

/* A mean, which counts the element that was there, is a scatter of sums and one of counts. */
static Status expand_scatter_elements(Builder *b, const Node *n, Value **out) {
    if (!same_text(node_string(n, "reduction", ""), "mean")) return expand_axis(b, n, out);
    TRY(check_dtype(b->cx, n, 0, NUMBER_TYPES));
    TRY(check_same_dtype(b->cx, n, 2, 0));
    const DType dtype = n->in[0]->type.dtype;
    const DType wide = dtype_is_float(dtype) ? DTYPE_F64 : dtype == DTYPE_U64 ? dtype : DTYPE_I64;
    Value *terms[] = {build_cast(b, n->in[0], wide), build_cast(b, n->in[2], wide)};
    Value *count = build_added(b, n, build_full(b, wide, DIMS_OF(&terms[0]->type), 1),
                               build_full(b, wide, DIMS_OF(&terms[1]->type), 1));
    Value *mean = wide == DTYPE_F64
                      ? build2(b, &op_Div, build_added(b, n, terms[0], terms[1]), count)
                      : build_integer_mean(b, n, terms, count);
    out[0] = build_cast(b, mean, dtype);
    return STATUS_OK;
}

static Status read_reduction(Ctx *cx, const Node *n, int *how) {
    return node_choice(cx, n, "reduction", CHOICES("none", "add", "mul", "max", "min"), how);
}

Status check_updates(Ctx *cx, const Node *n, int input, Ints dims) {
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

DEFINE_OP(Gather, .min_in = 2, .max_in = 2, .attrs = "axis:i", .flags = OP_PLAIN_SUM | OP_MOVES,
          .expand = expand_gather, .infer = infer_gather, .factors = factors_gather,
          .grad = grad_gather, .prepare = prepare_gather, .strided = 1);
DEFINE_OP(tile_gather, .min_in = 2, .max_in = 2, .attrs = "axis:i!",
          .flags = OP_LOWERED | OP_ON_TILES, .infer = infer_tile_lookup,
          .prepare = prepare_tile_gather);
DEFINE_OP(gather_packed, .min_in = 2, .max_in = 2, .attrs = "axis:i!", .flags = OP_LOWERED,
          .infer = infer_gather_packed, .prepare = prepare_gather_packed, .strided = 1);
DEFINE_OP(GatherElements, .since = 11, .min_in = 2, .max_in = 2, .attrs = "axis:i",
          .flags = OP_MOVES, .expand = expand_axis, .infer = infer_gather_elements,
          .factors = factors_gather_elements, .grad = grad_gather_elements,
          .prepare = prepare_gather_elements, .strided = ALL_STRIDED);
DEFINE_OP(ScatterElements, .since = 11, .min_in = 3, .max_in = 3, .attrs = "axis:i reduction:s",
          .flags = OP_MOVES, .expand = expand_scatter_elements, .infer = infer_scatter_elements,
          .factors = factors_other_axes, .grad = grad_scatter_elements,
          .prepare = prepare_scatter_elements, .strided = ALL_STRIDED);
