/* The products of 8-bit tensors, of ONNX and of ONNX Runtime, in terms of ops/quant/bytes.h. */
#include "ops/contrib/attention.h"
#include "ops/image/conv.h"
#include "ops/quant/bytes.h"

enum { ONLY_ONE = -1 }; /* As the axis of a scale or zero point. */

/* Which inputs are the scale and the zero point of a tensor; NO_INPUT if the op has none. */
typedef struct {
    int scale, zero;
} Parameters;

/* One for the whole of `data`, or one per entry of `axis`. It must be the same all along `summed`,
 * the axis that the product sums over. */
static Status read_parameter(Builder *b, const Node *n, int input, const Type *data, int axis,
                             int summed, Value **out) {
    *out = node_input(n, input);
    if (!*out) return STATUS_OK;
    if (dtype_is_float((*out)->type.dtype)) *out = build_cast(b, *out, DTYPE_F32);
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

/* `codes` is input `input`, perhaps transposed. */
static Status read_factor(Builder *b, const Node *n, int input, Value *codes, Parameters p,
                          int axis, int summed, Quantised *out) {
    TRY(check_dtype(b->cx, n, input, BYTE_TYPES));
    TRY(check_same_dtype(b->cx, n, input, p.zero));
    TRY(check_dtype(b->cx, n, p.scale, FLOAT_TYPES));
    out->codes = codes;
    TRY(read_parameter(b, n, p.zero, &codes->type, axis, summed, &out->zero));
    return read_parameter(b, n, p.scale, &codes->type, axis, summed, &out->scale);
}

static Status read_left(Builder *b, const Node *n, Value *codes, Parameters p, Quantised *out) {
    TRY(check_rank(b->cx, n, 0, 1, MAX_RANK));
    return read_factor(b, n, 0, codes, p, codes->type.rank - 2, codes->type.rank - 1, out);
}

static Status read_right(Builder *b, const Node *n, int input, Value *codes, Parameters p,
                         Quantised *out) {
    const int rank = codes->type.rank;
    TRY(check_rank(b->cx, n, input, 1, MAX_RANK));
    return read_factor(b, n, input, codes, p, rank > 1 ? rank - 1 : ONLY_ONE, rank - 2, out);
}

/* Of input 0 and input `right`. */
static Status multiply_matrices(Builder *b, const Node *n, Parameters px, int right, Parameters py,
                                ScaledSums *out) {
    Quantised x, y;
    TRY(read_left(b, n, n->in[0], px, &x));
    TRY(read_right(b, n, right, n->in[right], py, &y));
    *out = build_integer_matmul(b, x, y);
    return STATUS_OK;
}

static Status convolve(Builder *b, const Node *n, Parameters px, int weights, Parameters pw,
                       ScaledSums *out) {
    ConvShape shape;
    Quantised x, w;
    TRY(conv_shape(b->cx, n, 0, weights, &shape));
    TRY(check_rank(b->cx, n, pw.zero, 0, 1));
    TRY(check_rank(b->cx, n, pw.scale, 0, 1));
    TRY(read_factor(b, n, 0, n->in[0], px, ONLY_ONE, 1, &x));
    TRY(read_factor(b, n, weights, n->in[weights], pw, 0, 1, &w));
    *out = build_integer_conv(b, x, w, conv_attrs(&b->cx->scratch, &shape.window));
    return STATUS_OK;
}

/* Without a zero point the result stays f32. */
static Status requantise(Builder *b, const Node *n, ScaledSums product, Parameters p, Value **out) {
    Value *scale, *zero;
    TRY(check_dtype(b->cx, n, p.scale, FLOAT_TYPES));
    TRY(check_dtype(b->cx, n, p.zero, BYTE_TYPES));
    TRY(read_parameter(b, n, p.scale, &product.sums->type, ONLY_ONE, 0, &scale));
    TRY(read_parameter(b, n, p.zero, &product.sums->type, ONLY_ONE, 0, &zero));
    product.scale = build_either(b, &op_Div, product.scale, scale);
    *out = build_scaled_sums(b, product);
    if (zero) *out = build_to_bytes(b, *out, build_like(b, *out, 1), zero, zero->type.dtype);
    return STATUS_OK;
}

/* ---- ONNX */

static Status expand_integer_product(Builder *b, const Node *n, Value **out) {
    ScaledSums product;
    TRY((node_is(n, &op_ConvInteger) ? convolve : multiply_matrices)(
        b, n, (Parameters){.scale = NO_INPUT, .zero = 2}, 1,
        (Parameters){.scale = NO_INPUT, .zero = 3}, &product));
    out[0] = product.sums;
    return STATUS_OK;
}

static Status expand_qlinear_product(Builder *b, const Node *n, Value **out) {
    enum { BIAS = 8 };
    ScaledSums product;
    TRY((node_is(n, &op_QLinearConv) ? convolve : multiply_matrices)(
        b, n, (Parameters){.scale = 1, .zero = 2}, 3, (Parameters){.scale = 4, .zero = 5},
        &product));
    if (node_input(n, BIAS)) {
        const Type *sums = &product.sums->type;
        TRY(check_dtype(b->cx, n, BIAS, DTYPE_BIT(DTYPE_I32)));
        TRY(check_dims(b->cx, n, BIAS, INTS(sums->dims[1])));
        product.sums = build2(b, &op_Add, product.sums, build_along(b, n->in[BIAS], 1, sums->rank));
    }
    return requantise(b, n, product, (Parameters){.scale = 6, .zero = 7}, out);
}

/* ---- ONNX Runtime */

static Status expand_qgemm(Builder *b, const Node *n, Value **out) {
    enum { RIGHT = 3, BIAS = 6 };
    Value *sides[] = {n->in[0], n->in[RIGHT]}, *bias = node_input(n, BIAS);
    for (int i = 0; i < 2; i++) {
        TRY(check_rank(b->cx, n, i * RIGHT, 2, 2));
        if (node_int(n, i ? "transB" : "transA", 0))
            sides[i] = build_transpose(b, sides[i], INTS(1, 0));
    }
    Quantised x, y;
    TRY(read_factor(b, n, 0, sides[0], (Parameters){.scale = 1, .zero = 2}, ONLY_ONE, 1, &x));
    TRY(read_right(b, n, RIGHT, sides[1], (Parameters){.scale = 4, .zero = 5}, &y));
    x.scale = build_with(b, &op_Mul, x.scale, node_float(n, "alpha", 1));
    ScaledSums product = build_integer_matmul(b, x, y);
    TRY(check_dtype(b->cx, n, BIAS, DTYPE_BIT(DTYPE_I32)));
    REQUIRE(b->cx, n, !bias || broadcasts_to(&bias->type, &product.sums->type),
            "C is %s, which does not broadcast to the product, %s",
            type_text(&b->cx->scratch, &bias->type),
            type_text(&b->cx->scratch, &product.sums->type));
    product.sums = build_either(b, &op_Add, product.sums, bias);
    return requantise(b, n, product, (Parameters){.scale = 7, .zero = 8}, out);
}

/* The result has the element type of the input `scale`. */
static Status add_float_bias(Builder *b, const Node *n, ScaledSums product, int scale, int bias,
                             Value **out) {
    const Type *sums = &product.sums->type;
    TRY(check_same_dtype(b->cx, n, scale, bias));
    TRY(check_dims(b->cx, n, bias, INTS(sums->rank ? sums->dims[sums->rank - 1] : 1)));
    Value *y = build_scaled_sums(b, product);
    if (node_input(n, bias)) y = build2(b, &op_Add, y, build_cast(b, n->in[bias], DTYPE_F32));
    *out = build_cast(b, y, n->in[scale]->type.dtype);
    return STATUS_OK;
}

static Status expand_integer_to_float(Builder *b, const Node *n, Value **out) {
    ScaledSums product;
    TRY(multiply_matrices(b, n, (Parameters){.scale = 2, .zero = 4}, 1,
                          (Parameters){.scale = 3, .zero = 5}, &product));
    return add_float_bias(b, n, product, 2, 6, out);
}

static Status expand_dynamic_product(Builder *b, const Node *n, Value **out) {
    Value *found[3];
    Quantised y;
    TRY(check_rank(b->cx, n, 0, 1, MAX_RANK));
    TRY(read_right(b, n, 1, n->in[1], (Parameters){.scale = 2, .zero = 3}, &y));
    build_many(b, &op_DynamicQuantizeLinear, VALUES(n->in[0]), NO_ATTRS, NULL, 3, found);
    const Quantised x = {.codes = found[0], .scale = found[1], .zero = found[2]};
    return add_float_bias(b, n, build_integer_matmul(b, x, y), 2, 4, out);
}

static Value *build_columns(Builder *b, Value *v, int64_t first, int64_t count) {
    return v && v->type.rank ? build_slice(b, v, v->type.rank - 1, first, count) : v;
}

/* Queries, keys and values get a product each, so that it splits by heads. */
static Status expand_qattention(Builder *b, const Node *n, Value **out) {
    enum { INPUT, WEIGHTS, BIAS, SCALE, WEIGHTS_SCALE, MASK, ZERO, WEIGHTS_ZERO, PAST };
    Quantised x, w;
    TRY(check_rank(b->cx, n, INPUT, 3, 3));
    TRY(check_dims(b->cx, n, WEIGHTS, INTS(n->in[INPUT]->type.dims[2], ANY_LENGTH)));
    TRY(check_floats(b->cx, n, INTS(BIAS, SCALE, WEIGHTS_SCALE)));
    const int64_t columns = n->in[WEIGHTS]->type.dims[1], width = columns / 3;
    TRY(check_dims(b->cx, n, BIAS, INTS(columns)));
    REQUIRE(b->cx, n, columns % 3 == 0,
            "the weights have %" PRId64 " columns, which are not three equal parts", columns);
    TRY(read_factor(b, n, INPUT, n->in[INPUT], (Parameters){.scale = SCALE, .zero = ZERO}, ONLY_ONE,
                    2, &x));
    TRY(read_right(b, n, WEIGHTS, n->in[WEIGHTS],
                   (Parameters){.scale = WEIGHTS_SCALE, .zero = WEIGHTS_ZERO}, &w));
    Value *parts[3], *bias = build_cast(b, n->in[BIAS], DTYPE_F32);
    for (int i = 0; i < 3; i++) {
        Quantised part;
        part.codes = build_columns(b, w.codes, i * width, width);
        part.scale = build_columns(b, w.scale, i * width, width);
        part.zero = build_columns(b, w.zero, i * width, width);
        Value *y = build_scaled_sums(b, build_integer_matmul(b, x, part));
        y = build2(b, &op_Add, y, build_columns(b, bias, i * width, width));
        parts[i] = build_cast(b, y, n->in[BIAS]->type.dtype);
    }
    const Projected projected = {
        .q = parts[0], .k = parts[1], .v = parts[2], .mask = MASK, .past = PAST, .bias = NO_INPUT};
    return expand_projected_attention(b, n, projected, out);
}

DEFINE_OP(MatMulInteger, .since = 10, .min_in = 2, .max_in = 4, .expand = expand_integer_product);
DEFINE_OP(ConvInteger, .since = 10, .min_in = 2, .max_in = 4, .attrs = ONNX_CONV_ATTRS,
          .expand = expand_integer_product);
DEFINE_OP(QLinearMatMul, .since = 10, .min_in = 8, .max_in = 8,
          .limits = "No float8 types. One scale for the whole result",
          .expand = expand_qlinear_product);
DEFINE_OP(QLinearConv, .since = 10, .min_in = 8, .max_in = 9, .attrs = ONNX_CONV_ATTRS,
          .expand = expand_qlinear_product);
DEFINE_CONTRIB_OP(QGemm, .min_in = 6, .max_in = 9, .attrs = "alpha:f transA:i transB:i",
                  .expand = expand_qgemm);
DEFINE_CONTRIB_OP(MatMulIntegerToFloat, .min_in = 4, .max_in = 7,
                  .expand = expand_integer_to_float);
DEFINE_CONTRIB_OP(DynamicQuantizeMatMul, .min_in = 3, .max_in = 5,
                  .expand = expand_dynamic_product);
DEFINE_CONTRIB_OP(QAttention, .min_in = 5, .max_in = 9, .max_out = 2,
                  .attrs = "do_rotary:i mask_filter_value:f num_heads:i! "
                           "past_present_share_buffer:i scale:f unidirectional:i",
                  .limits = "no rotation, shared buffer, 4-D mask, or mask of 3 × batch + 2",
                  .expand = expand_qattention);
