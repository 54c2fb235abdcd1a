/* Linear quantisation, and exact products of 8-bit integers. */
#include "ops/compose.h"
#include "ops/conv.h"
#include "ops/registry.h"

enum {
    BYTE_TYPES = DTYPE_BIT(DTYPE_I8) | DTYPE_BIT(DTYPE_U8),
    QUANTIZED_TYPES = BYTE_TYPES | DTYPE_BIT(DTYPE_I16) | DTYPE_BIT(DTYPE_U16),
};

static bool is_single(const Value *v) { return type_elements(&v->type) == 1; }

static Value *build_single(Builder *b, Value *v) {
    return build_regroup(b, v, 0, v->type.rank, (Ints){0});
}

/* ---- To and from floats */

/* Shapes a scale or zero point, for a tensor, an axis or blocks, to broadcast against input 0. */
static Status spread_parameter(Builder *b, const Node *n, int input, DType dtype, Value **out) {
    const Type *x = &n->in[0]->type;
    int64_t block;
    int axis;
    TRY(node_bounded(b->cx, n, "block_size", 0, 0, MAX_ELEMENTS, &block));
    *out = node_input(n, input);
    if (!*out) return STATUS_OK;
    *out = build_cast(b, *out, dtype);
    if (is_single(*out) && (block == 0 || (*out)->type.rank == 0)) {
        *out = build_single(b, *out);
        return STATUS_OK;
    }
    TRY(node_axis(b->cx, n, 1, x->rank, &axis));
    if (block == 0) {
        TRY(check_dims(b->cx, n, input, INTS(x->dims[axis])));
        *out = build_along(b, *out, axis, x->rank);
        return STATUS_OK;
    }
    Type blocks = *x;
    blocks.dims[axis] = ceil_div(x->dims[axis], block);
    TRY(check_dims(b->cx, n, input, DIMS_OF(&blocks)));
    if (blocks.dims[axis] != 1)
        *out = build_slice(b, build_repeat(b, *out, axis, block), axis, 0, x->dims[axis]);
    return STATUS_OK;
}

/* An attribute that names a type, where 0 stands for `otherwise`. */
static Status chosen_dtype(Ctx *cx, const Node *n, const char *attr, DTypeSet allowed,
                           DType otherwise, DType *out) {
    *out = otherwise;
    if (node_int(n, attr, 0) == 0) return STATUS_OK;
    TRY(node_dtype(cx, n, attr, otherwise, out));
    REQUIRE(cx, n, allowed & DTYPE_BIT(*out), "%s cannot be %s", attr, dtype_name(*out));
    return STATUS_OK;
}

/* Rounds before the zero point is added: an odd one would turn the ties the other way. */
static Value *build_quantized(Builder *b, Value *steps, Value *zero, DType to) {
    if (zero) steps = build2(b, "Add", build1(b, "Round", steps), zero);
    return build_round_to(b, steps, to);
}

static Status expand_quantize(Builder *b, const Node *n, Value **out) {
    Ctx *cx = b->cx;
    const Value *given_zero = node_input(n, 2);
    DType to, precision = n->in[1]->type.dtype;
    for (int i = 0; i < 2; i++) TRY(check_dtype(cx, n, i, FLOAT_TYPES | DTYPE_BIT(DTYPE_I32)));
    TRY(check_dtype(cx, n, 2, QUANTIZED_TYPES));
    TRY(chosen_dtype(cx, n, "output_dtype", QUANTIZED_TYPES,
                     given_zero ? given_zero->type.dtype : DTYPE_U8, &to));
    REQUIRE(cx, n, !given_zero || given_zero->type.dtype == to,
            "output_dtype is %s, but the zero point is %s", dtype_name(to),
            dtype_name(given_zero->type.dtype));
    TRY(chosen_dtype(cx, n, "precision", FLOAT_TYPES,
                     precision == DTYPE_I32 ? DTYPE_F64 : precision, &precision));
    Value *scale, *zero;
    TRY(spread_parameter(b, n, 1, precision, &scale));
    TRY(spread_parameter(b, n, 2, working_dtype(precision), &zero));
    Value *steps = build2(b, "Div", build_cast(b, n->in[0], precision), scale);
    out[0] = build_quantized(b, build_cast(b, steps, working_dtype(precision)), zero, to);
    return STATUS_OK;
}

static Status expand_dequantize(Builder *b, const Node *n, Value **out) {
    DType to;
    TRY(check_dtype(b->cx, n, 0, QUANTIZED_TYPES | DTYPE_BIT(DTYPE_I32)));
    TRY(check_dtype(b->cx, n, 1, FLOAT_TYPES));
    TRY(check_same_dtype(b->cx, n, 0, 2));
    TRY(chosen_dtype(b->cx, n, "output_dtype", FLOAT_TYPES, n->in[1]->type.dtype, &to));
    Value *scale, *zero;
    TRY(spread_parameter(b, n, 1, working_dtype(to), &scale));
    TRY(spread_parameter(b, n, 2, working_dtype(to), &zero));
    Value *steps = build_either(b, "Sub", build_cast(b, n->in[0], working_dtype(to)), zero);
    out[0] = build_cast(b, build2(b, "Mul", steps, scale), to);
    return STATUS_OK;
}

static Status expand_dynamic_quantize(Builder *b, const Node *n, Value **out) {
    TRY(check_dtype(b->cx, n, 0, DTYPE_BIT(DTYPE_F32)));
    Value *x = n->in[0];
    unsigned all = axes_range(0, x->type.rank).mask;
    Value *low = build_with(b, "Min", build_reduce(b, "min", x, all, false), 0);
    Value *high = build_with(b, "Max", build_reduce(b, "max", x, all, false), 0);
    Value *scale = build_with(b, "Div", build2(b, "Sub", high, low), UINT8_MAX);
    scale = build_overwrite(b, scale, build2(b, "Equal", high, low), 1);
    Value *zero = build_round_to(b, build1(b, "Neg", build2(b, "Div", low, scale)), DTYPE_U8);
    Value *steps = build2(b, "Div", x, scale);
    out[0] = build_quantized(b, steps, build_cast(b, zero, DTYPE_F32), DTYPE_U8);
    if (n->n_out > 1) out[1] = scale;
    if (n->n_out > 2) out[2] = zero;
    return STATUS_OK;
}

/* ---- Integer products
 *
 * They run on the f32 kernels. Every partial sum is an integer, and so exact in any order,
 * for as long as it stays within 2^24: deeper products are cut into pieces that add up in i32.
 * What would take too many pieces runs in f64. */

enum { EXACT_IN_F32 = 1 << 24, MAX_PIECES = 256 };

/* Integers held as floats: two matrices, or with `conv` an image and its weights. */
typedef struct {
    Value *x, *y;
    const ConvShape *conv;
} Pair;

/* The axis of `y` that is summed over, and can be cut. */
static int depth_axis(const Pair *f) {
    if (f->conv) return 1;
    return f->y->type.rank > 1 ? f->y->type.rank - 2 : 0;
}

static Value *build_piece(Builder *b, const Pair *f, int64_t start, int64_t length) {
    int64_t depth = f->y->type.dims[depth_axis(f)];
    Value *x = f->x, *y = build_slice(b, f->y, depth_axis(f), start, length);
    if (!f->conv) return build2(b, "MatMul", build_slice(b, x, x->type.rank - 1, start, length), y);
    if (length < depth) {
        Value *groups = build_regroup(b, x, 1, 2, INTS(f->conv->groups, depth));
        x = build_merge_axes(b, build_slice(b, groups, 2, start, length), 1, 3);
    }
    return build_conv(b, f->conv, x, y, true);
}

/* As i32. No product of two elements is larger than `largest`. */
static Value *build_exact_product(Builder *b, Pair f, int64_t largest) {
    const Type *y = &f.y->type;
    int64_t depth = y->dims[depth_axis(&f)], taps = f.conv ? dims_product(y->dims, 2, y->rank) : 1;
    int64_t per_piece = EXACT_IN_F32 / largest / taps;
    if (per_piece == 0 || depth > MAX_PIECES * per_piece) {
        f.x = build_cast(b, f.x, DTYPE_F64);
        f.y = build_cast(b, f.y, DTYPE_F64);
        return build_cast(b, build_cast(b, build_piece(b, &f, 0, depth), DTYPE_I64), DTYPE_I32);
    }
    int64_t pieces = max_i64(1, ceil_div(depth, per_piece));
    Value *sum = NULL;
    for (int64_t i = 0; i < pieces; i++) {
        int64_t start = depth * i / pieces;
        Value *piece = build_piece(b, &f, start, depth * (i + 1) / pieces - start);
        sum = build_either(b, "Add", sum, build_cast(b, piece, DTYPE_I32));
    }
    return sum;
}

/* Which inputs are one factor of a product, its zero point, and its scale if it has one. */
typedef struct {
    int data, zero, scale;
} Quantized;

/* How far the factor's values can lie from its zero point. */
static int64_t largest_step(Builder *b, const Node *n, Quantized q) {
    int64_t lowest = n->in[q.data]->type.dtype == DTYPE_I8 ? INT8_MIN : 0;
    if (!node_input(n, q.zero)) return lowest ? -lowest : UINT8_MAX;
    const Tensor *zeros = build_peek(b, n->in[q.zero]);
    if (!zeros) return UINT8_MAX;
    int64_t largest = 1;
    for (int64_t i = 0; i < type_elements(&zeros->type); i++) {
        int64_t below = tensor_int(zeros, i) - lowest;
        largest = max_i64(largest, max_i64(below, UINT8_MAX - below));
    }
    return largest;
}

/* A scale or zero point as f32: one for the whole of `data`, or one per entry of `axis`. It must
 * be the same all along `summed`, the axis that the product sums over. */
static Status factor_parameter(Builder *b, const Node *n, int input, const Type *data, int axis,
                               int summed, Value **out) {
    *out = node_input(n, input);
    if (!*out) return STATUS_OK;
    *out = build_cast(b, *out, DTYPE_F32);
    if (is_single(*out)) {
        *out = build_single(b, *out);
        return STATUS_OK;
    }
    if ((*out)->type.rank == 1 && axis >= 0) *out = build_along(b, *out, axis, data->rank);
    const Type *t = &(*out)->type;
    REQUIRE(b->cx, n,
            axis >= 0 && t->rank == data->rank && broadcasts_to(t, data) && t->dims[summed] == 1,
            "input %d is %s, which does not fit %s as a scale or zero point", input,
            type_text(&b->cx->scratch, &n->in[input]->type), type_text(&b->cx->scratch, data));
    return STATUS_OK;
}

/* A factor less its zero point, and its scale; `axis` is negative if there may only be one. */
typedef struct {
    Value *steps, *scale;
} Centred;

static Status centre(Builder *b, const Node *n, Quantized q, int axis, int summed, Centred *out) {
    Value *data = n->in[q.data], *zero;
    TRY(check_dtype(b->cx, n, q.data, BYTE_TYPES));
    TRY(check_same_dtype(b->cx, n, q.data, q.zero));
    TRY(factor_parameter(b, n, q.zero, &data->type, axis, summed, &zero));
    *out = (Centred){build_either(b, "Sub", build_cast(b, data, DTYPE_F32), zero)};
    if (!q.scale) return STATUS_OK;
    TRY(check_dtype(b->cx, n, q.scale, FLOAT_TYPES));
    return factor_parameter(b, n, q.scale, &data->type, axis, summed, &out->scale);
}

/* An i32 product, and what one step of it is worth if its factors have scales. */
typedef struct {
    Value *sums, *scale;
} Product;

static Status multiply_matrices(Builder *b, const Node *n, Quantized qx, Quantized qy,
                                Product *out) {
    const Type *xt = &n->in[qx.data]->type, *yt = &n->in[qy.data]->type;
    TRY(check_rank(b->cx, n, qx.data, 1, MAX_RANK));
    TRY(check_rank(b->cx, n, qy.data, 1, MAX_RANK));
    REQUIRE(b->cx, n, xt->dims[xt->rank - 1] == yt->dims[yt->rank > 1 ? yt->rank - 2 : 0],
            "the inner sizes of %s and %s differ", type_text(&b->cx->scratch, xt),
            type_text(&b->cx->scratch, yt));
    Centred x, y;
    TRY(centre(b, n, qx, xt->rank - 2, xt->rank - 1, &x));
    TRY(centre(b, n, qy, yt->rank > 1 ? yt->rank - 1 : -1, yt->rank - 2, &y));
    int64_t largest = largest_step(b, n, qx) * largest_step(b, n, qy);
    out->sums = build_exact_product(b, (Pair){x.steps, y.steps}, largest);
    out->scale = build_either(b, "Mul", x.scale, y.scale);
    /* A vector's axis is not in the result. */
    if (out->scale && out->scale->type.rank > 0 && (xt->rank == 1 || yt->rank == 1))
        out->scale = build_squeeze(b, out->scale, xt->rank == 1 ? yt->rank - 2 : xt->rank - 1);
    return STATUS_OK;
}

static Status convolve(Builder *b, const Node *n, Quantized qx, Quantized qw, Product *out) {
    ConvShape shape;
    Centred x, w;
    TRY(conv_shape(b->cx, n, qx.data, qw.data, &shape));
    TRY(check_rank(b->cx, n, qw.zero, 0, 1));
    if (qw.scale) TRY(check_rank(b->cx, n, qw.scale, 0, 1));
    TRY(centre(b, n, qx, -1, 1, &x));
    TRY(centre(b, n, qw, 0, 1, &w));
    int64_t largest = largest_step(b, n, qx) * largest_step(b, n, qw);
    out->sums = build_exact_product(b, (Pair){x.steps, w.steps, &shape}, largest);
    out->scale = build_either(b, "Mul", x.scale, w.scale);
    if (out->scale) out->scale = build_along(b, out->scale, 1, shape.result.rank);
    return STATUS_OK;
}

static Status expand_integer_product(Builder *b, const Node *n, Value **out) {
    Product product;
    TRY((node_is(n, "ConvInteger") ? convolve : multiply_matrices)(b, n, (Quantized){0, 2},
                                                                   (Quantized){1, 3}, &product));
    out[0] = product.sums;
    return STATUS_OK;
}

static Status expand_qlinear_product(Builder *b, const Node *n, Value **out) {
    enum { SCALE = 6, ZERO, BIAS };
    Product product;
    TRY((node_is(n, "QLinearConv") ? convolve : multiply_matrices)(b, n, (Quantized){0, 2, 1},
                                                                   (Quantized){3, 5, 4}, &product));
    Value *sums = product.sums, *scale, *zero;
    if (node_input(n, BIAS)) {
        TRY(check_dtype(b->cx, n, BIAS, DTYPE_BIT(DTYPE_I32)));
        TRY(check_dims(b->cx, n, BIAS, INTS(sums->type.dims[1])));
        sums = build2(b, "Add", sums, build_along(b, n->in[BIAS], 1, sums->type.rank));
    }
    TRY(check_dtype(b->cx, n, SCALE, FLOAT_TYPES));
    TRY(check_dtype(b->cx, n, ZERO, BYTE_TYPES));
    TRY(factor_parameter(b, n, SCALE, &sums->type, -1, 0, &scale));
    TRY(factor_parameter(b, n, ZERO, &sums->type, -1, 0, &zero));
    Value *ratio = build2(b, "Div", product.scale, scale);
    Value *steps = build2(b, "Mul", build_cast(b, sums, DTYPE_F32), ratio);
    out[0] = build_quantized(b, steps, zero, n->in[ZERO]->type.dtype);
    return STATUS_OK;
}

#define CONV_ATTRS WINDOW_ATTRS "group:i kernel_shape:I"

const OpDef quantize_ops[] = {
    {"QuantizeLinear", 10, 2, 3,
     .attrs = "axis:i block_size:i output_dtype:i precision:i saturate:i",
     .limits = "Only 8- and 16-bit integers; no float8, 4-bit or 2-bit types",
     .expand = expand_quantize},
    {"DequantizeLinear", 10, 2, 3, .attrs = "axis:i block_size:i output_dtype:i",
     .limits = "Only 8- to 32-bit integers; no float8, 4-bit or 2-bit types",
     .expand = expand_dequantize},
    {"DynamicQuantizeLinear", 11, 1, 1, 3, .expand = expand_dynamic_quantize},
    {"MatMulInteger", 10, 2, 4, .expand = expand_integer_product},
    {"ConvInteger", 10, 2, 4, .attrs = CONV_ATTRS, .expand = expand_integer_product},
    {"QLinearMatMul", 10, 8, 8, .limits = "No float8 types. One scale for the whole result",
     .expand = expand_qlinear_product},
    {"QLinearConv", 10, 8, 9, .attrs = CONV_ATTRS, .expand = expand_qlinear_product},
    {0},
};
