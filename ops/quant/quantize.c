/* Linear quantisation, to and from floats. */
#include "ops/half.h"
#include "ops/quant/block_onnx.h"
#include "ops/quant/bytes.h"
#include "ops/quant/codes.h"
#include "ops/registry.h"

enum {
    QUANTIZED_TYPES = BYTE_TYPES | DTYPE_BIT(DTYPE_I16) | DTYPE_BIT(DTYPE_U16) | CODED_INT_TYPES |
                      SMALL_FLOAT_TYPES,
    SCALE_TYPES = FLOAT_TYPES | DTYPE_BIT(DTYPE_F8E8M0)
};

/* Shapes a scale or zero point, for a tensor, an axis or blocks, to broadcast against input 0. */
static Status spread_parameter(Builder *b, const Node *n, int input, DType dtype, Value **out) {
    const Type *x = &n->in[0]->type;
    int64_t block;
    int axis;
    TRY(node_bounded(b->cx, n, "block_size", 0, 0, MAX_ELEMENTS, &block));
    *out = node_input(n, input);
    if (!*out) return STATUS_OK;
    *out = build_cast(b, build_decoded(b, *out), dtype);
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
    if (dtype_is_coded(node_int(n, attr, 0)))
        *out = (DType)node_int(n, attr, 0);
    else
        TRY(node_dtype(cx, n, attr, otherwise, out));
    REQUIRE(cx, n, allowed & DTYPE_BIT(*out), "%s cannot be %s", attr, dtype_name(*out));
    return STATUS_OK;
}

/* A number of steps, rounded, plus the optional zero point, saturated to `to`. It rounds first,
 * since an odd zero point would turn the ties the other way. */
static Value *build_quantized(Builder *b, Value *steps, Value *zero, DType to) {
    if (zero) steps = build2(b, &op_Add, build1(b, &op_Round, steps), zero);
    return dtype_is_coded(to) ? build_encoded(b, steps, to, true) : build_round_to(b, steps, to);
}

/* The type in which a scale is applied, unless an attribute names another. */
static DType scale_dtype(const Node *n) {
    const DType given = n->in[1]->type.dtype;
    return given == DTYPE_I32 ? DTYPE_F64 : given == DTYPE_F8E8M0 ? DTYPE_F32 : given;
}

static Status expand_quantize(Builder *b, const Node *n, Value **out) {
    Ctx *cx = b->cx;
    const Value *given_zero = node_input(n, 2);
    DType to, precision;
    TRY(check_dtype(cx, n, 0, FLOAT_TYPES | DTYPE_BIT(DTYPE_I32)));
    TRY(check_dtype(cx, n, 1, SCALE_TYPES | DTYPE_BIT(DTYPE_I32)));
    TRY(check_dtype(cx, n, 2, QUANTIZED_TYPES));
    TRY(chosen_dtype(cx, n, "output_dtype", QUANTIZED_TYPES,
                     given_zero ? given_zero->type.dtype : DTYPE_U8, &to));
    REQUIRE(cx, n, !given_zero || given_zero->type.dtype == to,
            "output_dtype is %s, but the zero point is %s", dtype_name(to),
            dtype_name(given_zero->type.dtype));
    TRY(chosen_dtype(cx, n, "precision", FLOAT_TYPES, scale_dtype(n), &precision));
    Value *scale, *zero;
    TRY(spread_parameter(b, n, 1, precision, &scale));
    if (precision == DTYPE_F32 && (BYTE_TYPES & DTYPE_BIT(to))) {
        TRY(spread_parameter(b, n, 2, to, &zero));
        out[0] = build_to_bytes(b, build_cast(b, n->in[0], DTYPE_F32), scale, zero, to);
        return STATUS_OK;
    }
    TRY(spread_parameter(b, n, 2, working_dtype(precision), &zero));
    Value *(*const convert)(Builder *, Value *, DType) =
        node_int(n, "precision", 0) ? build_rounded : build_cast;
    Value *steps =
        build2(b, &op_Div, convert(b, n->in[0], precision), convert(b, scale, precision));
    steps = build_cast(b, convert(b, steps, precision), working_dtype(precision));
    out[0] = dtype_is_small_float(to) ? build_encoded(b, build_either(b, &op_Add, steps, zero), to,
                                                      node_int(n, "saturate", 1))
                                      : build_quantized(b, steps, zero, to);
    return STATUS_OK;
}

static Status expand_dequantize(Builder *b, const Node *n, Value **out) {
    DType to;
    TRY(check_dtype(b->cx, n, 0, QUANTIZED_TYPES | DTYPE_BIT(DTYPE_I32)));
    TRY(check_dtype(b->cx, n, 1, SCALE_TYPES));
    TRY(check_same_dtype(b->cx, n, 0, 2));
    TRY(chosen_dtype(b->cx, n, "output_dtype", FLOAT_TYPES, scale_dtype(n), &to));
    Value *scale, *zero;
    TRY(spread_parameter(b, n, 1, working_dtype(to), &scale));
    const bool from_bytes = has_bytes(n->in[0]) && to != DTYPE_F64;
    TRY(spread_parameter(b, n, 2, from_bytes ? n->in[0]->type.dtype : working_dtype(to), &zero));
    Value *weight = to == DTYPE_F64 ? NULL : build_linear_weight(b, n);
    if (weight) {
        out[0] = build_cast(b, weight, to);
        return STATUS_OK;
    }
    if (from_bytes) {
        out[0] = build_rounded(b, build_from_bytes(b, n->in[0], scale, zero), to);
        return STATUS_OK;
    }
    Value *steps = build_either(b, &op_Sub,
                                build_cast(b, build_decoded(b, n->in[0]), working_dtype(to)), zero);
    out[0] = build_rounded(b, build2(b, &op_Mul, steps, scale), to); /* It is a stored weight. */
    return STATUS_OK;
}

static Status expand_dynamic_quantize(Builder *b, const Node *n, Value **out) {
    TRY(check_dtype(b->cx, n, 0, DTYPE_BIT(DTYPE_F32)));
    Value *x = n->in[0];
    unsigned all = axes_range(0, x->type.rank).mask;
    Value *low = build_with(b, &op_Min, build_reduce(b, "min", x, all, false), 0);
    Value *high = build_with(b, &op_Max, build_reduce(b, "max", x, all, false), 0);
    Value *scale = build_with(b, &op_Div, build2(b, &op_Sub, high, low), UINT8_MAX);
    scale = build_overwrite(b, scale, build2(b, &op_Equal, high, low), 1);
    Value *zero = build_round_to(b, build1(b, &op_Neg, build2(b, &op_Div, low, scale)), DTYPE_U8);
    out[0] = build_to_bytes(b, x, scale, zero, DTYPE_U8);
    if (n->n_out > 1) out[1] = scale;
    if (n->n_out > 2) out[2] = zero;
    return STATUS_OK;
}

DEFINE_OP(QuantizeLinear, .since = 10, .min_in = 2, .max_in = 3,
          .attrs = "axis:i block_size:i output_dtype:i precision:i saturate:i",
          .limits = "No 6-bit floats", .expand = expand_quantize);
DEFINE_OP(DequantizeLinear, .since = 10, .min_in = 2, .max_in = 3,
          .attrs = "axis:i block_size:i output_dtype:i", .limits = "No 6-bit floats",
          .expand = expand_dequantize);
DEFINE_OP(DynamicQuantizeLinear, .since = 11, .min_in = 1, .max_in = 1, .max_out = 3,
          .expand = expand_dynamic_quantize);
