/* NonZero, Compress and Unique. */
#include "ops/tensor/select.h"

#include "kernels/select.h"
#include "ops/call.h"
#include "ops/half.h"

/* ---- leading(list, count) */

static Status expand_leading(Builder *b, const Node *n, Value **out) {
    TRY(check_rank(b->cx, n, 0, 1, 1));
    TRY(check_dtype(b->cx, n, 1, DTYPE_BIT(DTYPE_I64)));
    TRY(check_scalar(b->cx, n, 1));
    int64_t count = tensor_int(build_require(b, n->in[1], "the number of elements it finds"), 0);
    out[0] = build_slice(b, n->in[0], 0, 0, count);
    return STATUS_OK;
}

Value *build_leading(Builder *b, Value *list, Value *count) {
    return build2(b, &op_leading, list, count);
}

Value *build_unravelled(Builder *b, Value *flat, Ints dims, int axis) {
    Value *x = build2(b, &op_Unsqueeze, flat, build_ints(b, INTS(axis).at, 1));
    if (dims.n == 1) return x;
    int64_t lengths[MAX_RANK], strides[MAX_RANK];
    for (int i = 0; i < dims.n; i++) {
        lengths[i] = max_i64(dims.at[i], 1);
        strides[i] = max_i64(dims_product(dims.at, i + 1, dims.n), 1);
    }
    x = build2(b, &op_Div, x, build_along(b, build_ints(b, strides, dims.n), axis, 2));
    return build2(b, &op_Mod, x, build_along(b, build_ints(b, lengths, dims.n), axis, 2));
}

/* ---- true_indices(list of bools) gives their indices, and the count */

static Status check_two_results(Ctx *cx, const Node *n) {
    REQUIRE(cx, n, n->n_out == 2, "gives a list and a count");
    return STATUS_OK;
}

static Status infer_true_indices(Ctx *cx, const Node *n, Type *out) {
    TRY(check_dtype(cx, n, 0, BOOL_TYPES));
    TRY(check_rank(cx, n, 0, 1, 1));
    TRY(check_two_results(cx, n));
    out[0] = list_type(n->in[0]->type.dims[0]);
    out[1] = (Type){.dtype = DTYPE_I64};
    return STATUS_OK;
}

static Status prepare_true_indices(Call *c) {
    call_job(c, true_indices_job(c->arena, c->in[0]->view.type.dims[0]), OPERANDS(c->in[0]),
             OPERANDS(c->out[0], c->out[1]));
    return STATUS_OK;
}

static Value *build_true_indices(Builder *b, Value *bools) {
    Value *found[2];
    build_many(b, &op_true_indices, VALUES(bools), NO_ATTRS, NULL, 2, found);
    return build_leading(b, found[0], found[1]);
}

static Status expand_non_zero(Builder *b, const Node *n, Value **out) {
    Value *bools = build_cast(b, build_reshape(b, n->in[0], INTS(-1)), DTYPE_BOOL);
    Builder d = builder_deferring(b, n);
    out[0] = build_unravelled(&d, build_true_indices(&d, bools), DIMS_OF(&n->in[0]->type), 0);
    return STATUS_OK;
}

/* Input 0 and the attribute "axis"; without that, input 0 flattened. */
static Status flat_or_axis(Builder *b, const Node *n, Value **x, int *axis) {
    *x = node_attr(n, "axis") ? n->in[0] : build_reshape(b, n->in[0], INTS(-1));
    return node_axis(b->cx, n, 0, (*x)->type.rank, axis);
}

static Status expand_compress(Builder *b, const Node *n, Value **out) {
    Value *x;
    int axis;
    TRY(check_dtype(b->cx, n, 1, BOOL_TYPES));
    TRY(check_rank(b->cx, n, 1, 1, 1));
    TRY(flat_or_axis(b, n, &x, &axis));
    Builder d = builder_deferring(b, n);
    out[0] = build_gather(&d, x, build_true_indices(&d, n->in[1]), axis);
    return STATUS_OK;
}

/* ---- distinct(x) {axis, sorted} gives the results of unique_job */

enum { FIRSTS, GROUPS, SIZES, COUNT, N_DISTINCT_RESULTS };

static Status infer_distinct(Ctx *cx, const Node *n, Type *out) {
    int axis;
    TRY(core_axis(cx, n, n->in[0]->type.rank, &axis));
    REQUIRE(cx, n, n->n_out == N_DISTINCT_RESULTS, "gives three lists and a count");
    for (int i = FIRSTS; i <= SIZES; i++) out[i] = list_type(n->in[0]->type.dims[axis]);
    out[COUNT] = (Type){.dtype = DTYPE_I64};
    return STATUS_OK;
}

static Status prepare_distinct(Call *c) {
    Lines lines = lines_of(&c->in[0]->view.type, (int)node_int(c->node, "axis", 0));
    call_job(c, unique_job(c->arena, lines, node_int(c->node, "sorted", 1)), OPERANDS(c->in[0]),
             OPERANDS(c->out[FIRSTS], c->out[GROUPS], c->out[SIZES], c->out[COUNT]));
    return STATUS_OK;
}

static Status expand_unique(Builder *b, const Node *n, Value **out) {
    Value *x, *found[N_DISTINCT_RESULTS];
    int axis;
    TRY(flat_or_axis(b, n, &x, &axis));
    build_many(b, &op_distinct, VALUES(build_widened(b, x)),
               ATTRS(INT_ATTR("axis", axis), INT_ATTR("sorted", node_int(n, "sorted", 1))), NULL,
               N_DISTINCT_RESULTS, found);
    Builder d = builder_deferring(b, n);
    Value *firsts = build_leading(&d, found[FIRSTS], found[COUNT]);
    out[0] = build_gather(&d, x, firsts, axis);
    if (n->n_out > 1) out[1] = firsts;
    if (n->n_out > 2) out[2] = found[GROUPS];
    if (n->n_out > 3) out[3] = build_leading(&d, found[SIZES], found[COUNT]);
    return STATUS_OK;
}

#define LIMITS "The data decides a shape"

DEFINE_OP(leading, .min_in = 2, .max_in = 2, .flags = OP_LOWERED, .expand = expand_leading);
DEFINE_OP(true_indices, .min_in = 1, .max_in = 1, .max_out = 2, .flags = OP_LOWERED,
          .infer = infer_true_indices, .prepare = prepare_true_indices);
DEFINE_OP(distinct, .min_in = 1, .max_in = 1, .max_out = N_DISTINCT_RESULTS,
          .attrs = "axis:i! sorted:i", .flags = OP_LOWERED, .infer = infer_distinct,
          .prepare = prepare_distinct);
DEFINE_OP(NonZero, .since = 9, .min_in = 1, .max_in = 1, .limits = LIMITS,
          .expand = expand_non_zero);
DEFINE_OP(Compress, .since = 9, .min_in = 2, .max_in = 2, .attrs = "axis:i", .limits = LIMITS,
          .expand = expand_compress);
DEFINE_OP(Unique, .since = 11, .min_in = 1, .max_in = 1, .max_out = 4, .attrs = "axis:i sorted:i",
          .limits = LIMITS, .expand = expand_unique);
