/* Matrix products. */
#include "ops/math/matmul.h"

#include "kernels/gemm/matmul_plain.h"
#include "ops/factors.h"
#include "ops/grad/grad.h"
#include "ops/math/elementwise.h"
#include "ops/registry.h"
#include "ops/shape.h"

static Type batch_of(const Type *t) {
    Type batch = *t;
    batch.rank = t->rank > 2 ? t->rank - 2 : 0;
    return batch;
}

/* Only lowering makes such a product, of a weight that it keeps in 16 bits. */
static bool is_mixed(const Node *n) {
    DType a = n->in[0]->type.dtype, b = n->in[1]->type.dtype;
    return (a == DTYPE_F32 && dtype_is_half(b)) || (b == DTYPE_F32 && dtype_is_half(a));
}

Status matmul_shape(Ctx *cx, const Node *n, Type *out) {
    TRY(check_rank(cx, n, 0, 1, MAX_RANK));
    TRY(check_rank(cx, n, 1, 1, MAX_RANK));
    const Type *a = &n->in[0]->type, *b = &n->in[1]->type;
    int64_t a_depth = a->dims[a->rank - 1], b_depth = b->dims[b->rank > 1 ? b->rank - 2 : 0];
    if (a_depth != b_depth)
        return REFUSE_NODE(
            cx, n, "cannot multiply %s by %s: the inner sizes differ, %" PRId64 " and %" PRId64,
            type_text(&cx->scratch, a), type_text(&cx->scratch, b), a_depth, b_depth);
    Type a_batch = batch_of(a), b_batch = batch_of(b);
    TRY(broadcast_types(cx, n, &a_batch, &b_batch, out));
    if (a->rank > 1) out->dims[out->rank++] = a->dims[a->rank - 2];
    if (b->rank > 1) out->dims[out->rank++] = b->dims[b->rank - 1];
    return STATUS_OK;
}

static Status infer_matmul(Ctx *cx, const Node *n, Type *out) {
    TRY(check_dtype(cx, n, 0, NUMBER_TYPES));
    if (!is_mixed(n)) TRY(check_same_dtype(cx, n, 1, 0));
    TRY(matmul_shape(cx, n, out));
    if (is_mixed(n)) out->dtype = DTYPE_F32;
    return STATUS_OK;
}

static Status expand_matmul(Builder *b, const Node *n, Value **out) {
    (void)out;
    return check_same_dtype(b->cx, n, 1, 0);
}

static void factors_matmul(const Node *n, Factors *f) {
    const Type *a = &n->in[0]->type, *b = &n->in[1]->type, *out = &n->out[0]->type;
    int n_batch = out->rank - (a->rank > 1) - (b->rank > 1);
    for (int axis = 0; axis < out->rank; axis++) {
        int factor = factor_new(f, out->dims[axis], FACTOR_FREE);
        factor_result(f, 0, axis, factor);
        for (int i = 0; i < 2 && axis < n_batch; i++) {
            Type batch = batch_of(&n->in[i]->type);
            int own = axis - (n_batch - batch.rank);
            if (own >= 0 && batch.dims[own] == out->dims[axis]) factor_input(f, i, own, factor);
        }
        if (axis == n_batch && a->rank > 1)
            factor_input(f, 0, a->rank - 2, factor);
        else if (axis >= n_batch)
            factor_input(f, 1, b->rank - 1, factor);
    }
    int depth = factor_new(f, a->dims[a->rank - 1], FACTOR_SUM);
    factor_input(f, 0, a->rank - 1, depth);
    factor_input(f, 1, b->rank > 1 ? b->rank - 2 : 0, depth);
}

static double flops_matmul(const Node *n) {
    const Type *a = &n->in[0]->type;
    return 2 * (double)type_elements(&n->out[0]->type) * (double)a->dims[a->rank - 1];
}

/* A vector as a matrix whose `unit_axis` has length 1. */
static const Operand *as_matrix(Call *c, const Operand *operand, int unit_axis) {
    const View *v = &operand->view;
    if (v->type.rank > 1) return operand;
    View matrix = {.type = {v->type.dtype, 2, {1, v->type.dims[0]}},
                   .strides = {0, v->strides[0]},
                   .offset = v->offset};
    matrix = view_move_axis(&matrix, 0, unit_axis);
    return call_view(c, operand, &matrix);
}

static const Operand *transposed(Call *c, const Operand *matrix) {
    int rank = matrix->view.type.rank;
    View view = view_move_axis(&matrix->view, rank - 1, rank - 2);
    return call_view(c, matrix, &view);
}

/* The matrices of `v`, broadcast to the batch that they have in common with those of `other`. */
static View over_batch(const View *v, const View *other) {
    Type shape = v->type.rank >= other->type.rank ? v->type : other->type;
    for (int back = 1; back <= v->type.rank && back <= other->type.rank; back++) {
        int64_t own = v->type.dims[v->type.rank - back];
        shape.dims[shape.rank - back] =
            back <= 2 || own != 1 ? own : other->type.dims[other->type.rank - back];
    }
    return view_broadcast(v, &shape);
}

const Operand *call_distinct_matrices(Call *c, const Product *p, int *n_batch_axes) {
    const Operand *b = p->operands[GEMM_B];
    *n_batch_axes = (int)max_i64(0, b->view.type.rank - 1 - p->gemm.a_rows.type.rank);
    View distinct = b->view;
    for (int axis = 0; axis < distinct.type.rank - 2; axis++)
        if (distinct.strides[axis] == 0) distinct.type.dims[axis] = 1;
    return call_view(c, b, &distinct);
}

Product product_of_matrices(const Operand *a, const Operand *b) {
    View left = over_batch(&a->view, &b->view), right = over_batch(&b->view, &a->view);
    int last = left.type.rank - 1;
    Type product = left.type;
    product.dims[last] = right.type.dims[last];
    View result = view_dense(&product);
    /* The innermost axes of the batch along which B stays the same are only more rows. */
    int n_batch = last - 1;
    while (n_batch > 0 && right.strides[n_batch - 1] == 0) n_batch--;

    Product p = {{view_axes(&result, 0, n_batch).type, .a_rows = view_axes(&left, n_batch, last),
                  .a_depth = view_axes(&left, last, last + 1), .n = product.dims[last],
                  .b_step = right.strides[last - 1], .b_column = right.strides[last],
                  .b_format = gemm_format_of(right.type.dtype), .c_row = product.dims[last]},
                 {a, b}};
    memcpy(p.gemm.batch_strides[GEMM_A], left.strides, sizeof left.strides);
    memcpy(p.gemm.batch_strides[GEMM_B], right.strides, sizeof right.strides);
    memcpy(p.gemm.batch_strides[GEMM_C], result.strides, sizeof result.strides);
    return p;
}

static void multiply(Call *c, const Operand *a, const Operand *b, bool packs) {
    Product p = product_of_matrices(a, b);
    if (packs) {
        int n_batch_axes;
        const Operand *distinct = call_distinct_matrices(c, &p, &n_batch_axes);
        product_use_packed(&p, call_packed(c, distinct, n_batch_axes));
    }
    product_add_epilogue(c, &p, c->out[0]->view.type.rank - 1);
    product_call(c, &p, gemm_job(c->arena, c->target, &p.gemm, NULL));
}

/* The micro-kernel reads A in place. Stored by columns, as in a weight's gradient, each step of it
 * is in a cache line of its own, and long strides crowd those into a few of the cache's sets. */
static bool is_worth_transposing(const View *a, const View *b) {
    enum { LONG_STRIDE = 256, MANY = 128 };
    int last = a->type.rank - 1;
    for (int axis = 0; axis < last; axis++)
        if (a->strides[axis] == 0 && a->type.dims[axis] > 1) return false;
    return a->strides[last] >= LONG_STRIDE && a->type.dims[last] >= MANY &&
           b->type.dims[b->type.rank - 1] >= MANY;
}

/* A copy whose rows are a cache line longer than they need be, and so fall in different sets. */
static const Operand *stored_by_rows(Call *c, const Operand *matrices) {
    enum { LINE_BYTES = 64 };
    Type padded = matrices->view.type;
    padded.dims[padded.rank - 1] += LINE_BYTES / dtype_size(padded.dtype);
    const Operand *room = call_temporary(c, &padded);
    View view = room->view;
    view.type = matrices->view.type;
    const Operand *copy = call_view(c, room, &view);
    call_copy(c, matrices, copy);
    return copy;
}

/* Whether `b` is packed must not depend on `a`, or a model that runs on several numbers of rows
 * would hold its weights in two forms. A few columns would be mostly padding in a panel. */
static void multiply_floats(Call *c, const Operand *a, const Operand *b) {
    bool half = dtype_is_half(b->view.type.dtype);
    bool packs = (half || b->storage->constant) &&
                 b->view.type.dims[b->view.type.rank - 1] > GEMM_FEW_VECTORS;
    if (half && !packs) b = call_converted(c, b, DTYPE_F32);
    multiply(c, is_worth_transposing(&a->view, &b->view) ? stored_by_rows(c, a) : a, b, packs);
}

/* Only the right side can have 16 bits, so this computes the transposed product. */
static void multiply_by_half_on_left(Call *c, const Operand *a, const Operand *b) {
    if (c->in[0]->view.type.rank > 1 && c->in[1]->view.type.rank > 1)
        operand_lay_out_last(c->out[0], c->out[0]->view.type.rank - 2);
    multiply_floats(c, transposed(c, b), transposed(c, a));
}

static Status prepare_matmul(Call *c) {
    const Operand *a = as_matrix(c, c->in[0], 0), *b = as_matrix(c, c->in[1], 1);
    /* A matrix stored by columns, times a vector: as a row, the same result fills the lanes. */
    bool by_columns = b->view.type.dims[b->view.type.rank - 1] == 1 &&
                      a->view.strides[a->view.type.rank - 2] == 1;
    if (!dtype_is_float(c->out[0]->view.type.dtype)) {
        View left = over_batch(&a->view, &b->view), right = over_batch(&b->view, &a->view);
        call_job(c, plain_matmul_job(c->arena, &left, &right), OPERANDS(a, b), OPERANDS(c->out[0]));
    } else if (dtype_is_half(a->view.type.dtype)) {
        multiply_by_half_on_left(c, a, b);
    } else if (by_columns && node_is(c->node, &op_MatMul) && !is_mixed(c->node)) {
        multiply(c, transposed(c, b), transposed(c, a), false);
    } else {
        multiply_floats(c, a, b);
    }
    return STATUS_OK;
}

Status check_reshaped_product(Ctx *cx, const Node *n, const Type *product, bool per_channel,
                              const Type *declared) {
    TRY(check_rank(cx, n, 1, 2, MAX_RANK));
    if (!type_is_static(declared) || !type_is_static(product) ||
        declared->dtype != product->dtype || declared->rank == 0 ||
        type_elements(declared) != type_elements(product) ||
        (per_channel && declared->dims[declared->rank - 1] != product->dims[product->rank - 1]))
        return REFUSE_NODE(cx, n, "its result must be declared as a reshape of %s",
                           type_text(&cx->scratch, product));
    return STATUS_OK;
}

static Status infer_fused_matmul(Ctx *cx, const Node *n, Type *out) {
    Type product;
    TRY(infer_matmul(cx, n, &product));
    bool per_channel = node_input(n, GEMM_SCALE) || node_input(n, GEMM_BIAS);
    TRY(check_reshaped_product(cx, n, &product, per_channel, out));
    return check_epilogue(cx, n, out, out->rank - 1);
}

static Value *build_scaled(Builder *b, Value *x, double factor) {
    return factor == 1 ? x : build2(b, &op_Mul, x, build_scalar(b, x->type.dtype, factor));
}

/* The bias is an Add of its own, so that it is added once however the sum is split. */
static Status expand_gemm(Builder *b, const Node *n, Value **out) {
    TRY(check_dtype(b->cx, n, 0, NUMBER_TYPES));
    TRY(check_same_dtype(b->cx, n, 1, 0));
    TRY(check_same_dtype(b->cx, n, 2, 0));
    DType dtype = n->in[0]->type.dtype, wide = dtype;
    Value *sides[2];
    for (int i = 0; i < 2; i++) {
        const bool has_any_rank = i == 0 && n->opset >= 29;
        TRY(check_rank(b->cx, n, i, has_any_rank ? 1 : 2, has_any_rank ? MAX_RANK : 2));
        sides[i] = n->in[i];
        const int last = sides[i]->type.rank - 1;
        if (last > 0 && node_int(n, i ? "transB" : "transA", 0))
            sides[i] = build_move_axis(b, sides[i], last, last - 1);
    }
    Value *y = build2(b, &op_MatMul, sides[0], sides[1]), *bias = node_input(n, 2);
    if (bias && !broadcasts_to(&bias->type, &y->type))
        return REFUSE_NODE(b->cx, n, "C is %s, which does not broadcast to the product, %s",
                           type_text(&b->cx->scratch, &bias->type),
                           type_text(&b->cx->scratch, &y->type));
    double alpha = node_float(n, "alpha", 1), beta = bias ? node_float(n, "beta", 1) : 0;
    if (dtype_is_int(dtype) && (alpha != 1 || (beta != 0 && beta != 1))) wide = DTYPE_F64;
    y = build_scaled(b, build_cast(b, y, wide), alpha);
    if (bias && beta != 0)
        y = build2(b, &op_Add, y, build_scaled(b, build_cast(b, bias, wide), beta));
    out[0] = build_cast(b, y, dtype);
    return STATUS_OK;
}

DEFINE_OP(MatMul, .min_in = 2, .max_in = 2, .expand = expand_matmul, .infer = infer_matmul,
          .factors = factors_matmul, .flops = flops_matmul, .grad = grad_matmul,
          .prepare = prepare_matmul, .strided = ALL_STRIDED, .flags = OP_PRODUCT);
DEFINE_OP(Gemm, .min_in = 2, .max_in = 3, .attrs = "alpha:f beta:f transA:i transB:i",
          .expand = expand_gemm, .flags = OP_PRODUCT);
DEFINE_OP(fused_matmul, .min_in = 2, .max_in = 5, .attrs = EPILOGUE_ATTRS, .flags = OP_LOWERED,
          .infer = infer_fused_matmul, .flops = flops_matmul, .prepare = prepare_matmul,
          .strided = ALL_STRIDED);
