/* The core products of bytes (ops/quant/bytes.h). They split, and describe themselves to the
 * kernel, as MatMul and conv do.
 *
 * A fused one has the inputs of kernels/integer/integer_gemm.h. Its declared result says how far it
 * goes: to the i32 sums plus the offsets, to the f32 of ops/math/product.h, or on to bytes. */
#include "kernels/integer/integer_gemm.h"
#include "ops/image/conv.h"
#include "ops/math/matmul.h"
#include "ops/quant/bytes.h"

static bool is_fused(const Node *n) { return node_has(n, OP_LOWERED); }

/* Where the zero point of a side, 0 or 1, is among the inputs. */
static int zero_input(const Node *n, int side) { return (is_fused(n) ? INTEGER_A_ZERO : 2) + side; }

/* ---- Types */

static Status check_factors(Ctx *cx, const Node *n, int64_t n_channels) {
    for (int side = 0; side < 2; side++) {
        TRY(check_dtype(cx, n, side, BYTE_TYPES));
        TRY(check_same_dtype(cx, n, side, zero_input(n, side)));
        const Value *zero = node_input(n, zero_input(n, side));
        if (zero && zero->type.rank)
            TRY(check_dims(cx, n, zero_input(n, side), side ? INTS(n_channels) : NO_DIMS));
    }
    return STATUS_OK;
}

static Status check_fused(Ctx *cx, const Node *n, const Type *result, int channel_axis) {
    const bool to_bytes = BYTE_TYPES & DTYPE_BIT(result->dtype);
    bool has_floats = node_attr(n, "low") || node_attr(n, "high") || node_attr(n, "activation");
    for (int i = GEMM_SCALE; i <= GEMM_RESIDUAL; i++) {
        TRY(check_dtype(cx, n, i, DTYPE_BIT(DTYPE_F32)));
        has_floats |= node_input(n, i) != NULL;
    }
    REQUIRE(cx, n,
            to_bytes || result->dtype == DTYPE_F32 || (result->dtype == DTYPE_I32 && !has_floats),
            "its result cannot be declared as %s", type_text(&cx->scratch, result));
    const Value *offset = node_input(n, INTEGER_OFFSET);
    TRY(check_dtype(cx, n, INTEGER_OFFSET, DTYPE_BIT(DTYPE_I32)));
    REQUIRE(cx, n, !offset || is_per_channel(&offset->type, result, channel_axis),
            "its offsets must be one for each channel");
    for (int i = INTEGER_C_SCALE; i <= INTEGER_C_ZERO; i++) {
        REQUIRE(cx, n, (node_input(n, i) != NULL) == to_bytes,
                "a result of bytes, and no other, has a scale and a zero point");
        TRY(check_dtype(cx, n, i, DTYPE_BIT(i == INTEGER_C_SCALE ? DTYPE_F32 : result->dtype)));
        TRY(check_scalar(cx, n, i));
    }
    Type floats = *result;
    floats.dtype = DTYPE_F32;
    return check_epilogue_shapes(cx, n, &floats, channel_axis);
}

static Status infer_matmul(Ctx *cx, const Node *n, Type *out) {
    Type product;
    for (int side = 0; side < 2; side++) TRY(check_rank(cx, n, side, 2, MAX_RANK));
    TRY(matmul_shape(cx, n, &product));
    TRY(check_factors(cx, n, product.dims[product.rank - 1]));
    product.dtype = is_fused(n) ? out->dtype : DTYPE_I32;
    if (!is_fused(n)) {
        *out = product;
        return STATUS_OK;
    }
    bool per_channel =
        node_input(n, GEMM_SCALE) || node_input(n, GEMM_BIAS) || node_input(n, INTEGER_OFFSET);
    TRY(check_reshaped_product(cx, n, &product, per_channel, out));
    return check_fused(cx, n, out, out->rank - 1);
}

static Status infer_conv(Ctx *cx, const Node *n, Type *out) {
    const DType dtype = is_fused(n) ? out->dtype : DTYPE_I32;
    TRY(conv_result(cx, n, out));
    TRY(check_factors(cx, n, out->dims[1]));
    out->dtype = dtype;
    return is_fused(n) ? check_fused(cx, n, out, 1) : STATUS_OK;
}

/* ---- Splitting */

/* Zero points by channel are split as that axis of the weights is. */
static void follow_weights(const Node *n, Factors *f, int axis) {
    const int input = zero_input(n, 1);
    if (!node_input(n, input) || n->in[input]->type.rank == 0) return;
    for (int i = 0, n_uses = f->uses.n; i < n_uses; i++) {
        const FactorUse use = f->uses.at[i];
        if (!use.result && use.operand == 1 && use.axis == axis)
            factor_input(f, input, 0, use.factor);
    }
}

static void factors_matmul(const Node *n, Factors *f) {
    op_MatMul.factors(n, f);
    follow_weights(n, f, n->in[1]->type.rank - 1);
}

static void factors_conv(const Node *n, Factors *f) {
    op_conv.factors(n, f);
    follow_weights(n, f, 0);
}

static bool window_conv(const Node *n, int input, int axis, AxisWindow *out) {
    return op_conv.window(n, input, axis, out);
}

static double flops_matmul(const Node *n) { return op_MatMul.flops(n); }
static double flops_conv(const Node *n) { return op_conv.flops(n); }

/* ---- Running */

/* `a` in the kernel's form, inside a dense tensor of the shape `padded`. */
static const Operand *call_staged(Call *c, const Operand *a, const Type *padded,
                                  const int64_t *before) {
    Type room;
    Job job = integer_stage_job(c->arena, integer_kernel(), &a->view, padded, before, &room);
    const Operand *staged = call_temporary(c, &room);
    call_job(c, job, OPERANDS(a, call_input(c, zero_input(c->node, 0))), OPERANDS(staged));
    View view = view_dense(padded);
    view.type.dtype = room.dtype;
    return call_view(c, staged, &view);
}

/* `b` is as for packing, and `run` as in IntegerGemm. */
static void multiply(Call *c, Product *p, const Operand *b, int n_batch_axes, int64_t run,
                     int channel_axis) {
    const IntegerKernel *kernel = integer_kernel();
    const Node *n = c->node;
    Type packed;
    Job pack = integer_pack_job(c->arena, kernel, &b->view, n_batch_axes, run, &packed);
    const char *recipe = arena_printf(c->arena, "byte panels %d %d %d %" PRId64, kernel->nr,
                                      kernel->group, n_batch_axes, run);
    product_use_packed(p, call_derive(c, recipe, pack, b, &packed));
    if (is_fused(n)) product_add_epilogue(c, p, channel_axis);

    const Operand *read[INTEGER_C] = {
        [INTEGER_A_ZERO] = call_input(c, zero_input(n, 0)),
        [INTEGER_B_ZERO] = call_per_channel(c, zero_input(n, 1), p->gemm.c_row),
        [INTEGER_OFFSET] = call_per_channel(c, INTEGER_OFFSET, p->gemm.c_row),
        [INTEGER_C_SCALE] = call_input(c, INTEGER_C_SCALE),
        [INTEGER_C_ZERO] = call_input(c, INTEGER_C_ZERO)};
    for (int i = 0; i < GEMM_C; i++) read[i] = p->operands[i];
    const IntegerGemm g = {.kernel = kernel,
                           .gemm = &p->gemm,
                           .run = run,
                           .a_type = n->in[0]->type.dtype,
                           .b_type = n->in[1]->type.dtype,
                           .c_type = n->out[0]->type.dtype};
    call_job(c, integer_gemm_job(c->arena, c->target, &g), (Operands){read, INTEGER_C},
             OPERANDS(c->out[0]));
}

static Status prepare_matmul(Call *c) {
    const Operand *a = c->in[0];
    const Type *type = &a->view.type;
    const int64_t depth = type->dims[type->rank - 1];
    if (a->view.strides[type->rank - 1] != 1 ||
        !integer_reads_in_place(integer_kernel(), type->dtype, depth))
        a = call_staged(c, a, type, (const int64_t[MAX_RANK]){0});
    Product p = product_of_matrices(a, c->in[1]);
    int n_batch_axes;
    const Operand *b = call_distinct_matrices(c, &p, &n_batch_axes);
    multiply(c, &p, b, n_batch_axes, depth, c->out[0]->view.type.rank - 1);
    return STATUS_OK;
}

static Status prepare_conv(Call *c) {
    const Type *x = &c->in[0]->view.type, *w = &c->in[1]->view.type;
    Window window;
    Type padded;
    TRY(conv_on_tiles(c, &window, &padded));
    /* With one group, neighbouring taps' channels lie end to end. */
    const WindowAxis *last = &window.axes[window.rank - 1];
    int64_t run = w->dims[1] * (w->dims[1] == x->dims[1] && last->dilation == 1 ? last->kernel : 1);
    View view = view_move_axis(&c->in[0]->view, 1, x->rank - 1);
    const Operand *image = call_view(c, c->in[0], &view);
    if (!same_shape(&view.type, &padded) || !view_is_dense(&view) || w->dims[1] == 1 ||
        !integer_reads_in_place(integer_kernel(), x->dtype, run)) {
        int64_t before[MAX_RANK] = {0};
        for (int i = 0; i < window.rank; i++) before[1 + i] = window.axes[i].before;
        image = call_staged(c, image, &padded, before);
    }
    operand_lay_out_last(c->out[0], 1);
    Product p = product_of_windows(c, &window, image);
    multiply(c, &p, call_grouped_weights(c, p.gemm.batch.dims[0]), 1, run, 1);
    return STATUS_OK;
}

#define MATMUL .infer = infer_matmul, .flops = flops_matmul, .prepare = prepare_matmul
#define CONV                                                                                       \
    .infer = infer_conv, .window = window_conv, .flops = flops_conv, .prepare = prepare_conv
#define PLAIN .min_in = 2, .max_in = 4, .strided = ALL_STRIDED, .flags = OP_PRODUCT
#define FUSED .min_in = 2, .max_in = INTEGER_C, .strided = ALL_STRIDED, .flags = OP_LOWERED

DEFINE_OP(integer_matmul, MATMUL, PLAIN, .factors = factors_matmul);
DEFINE_OP(integer_conv, CONV, PLAIN, .factors = factors_conv, .attrs = CONV_ATTRS);
DEFINE_OP(fused_integer_matmul, MATMUL, FUSED, .attrs = EPILOGUE_ATTRS);
DEFINE_OP(fused_integer_conv, CONV, FUSED, .attrs = CONV_ATTRS " " EPILOGUE_ATTRS);
