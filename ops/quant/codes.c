#include "ops/quant/codes.h"

#include <math.h>

enum { NO_CODE = -1, F32_MANTISSA = 23, F32_BIAS = 127 };

/* Codes are given without their sign bit, but for the NaN that takes the place of -0. */
typedef struct {
    int mantissa, bias;
    int largest, infinity, nan;
} SmallFloat;

static const SmallFloat small_floats[DTYPE_END] = {
    [DTYPE_F8E4M3FN] =
        {.mantissa = 3, .bias = 7, .largest = 0x7e, .infinity = NO_CODE, .nan = 0x7f},
    [DTYPE_F8E4M3FNUZ] =
        {.mantissa = 3, .bias = 8, .largest = 0x7f, .infinity = NO_CODE, .nan = 0x80},
    [DTYPE_F8E5M2] = {.mantissa = 2, .bias = 15, .largest = 0x7b, .infinity = 0x7c, .nan = 0x7e},
    [DTYPE_F8E5M2FNUZ] =
        {.mantissa = 2, .bias = 16, .largest = 0x7f, .infinity = NO_CODE, .nan = 0x80},
    [DTYPE_F4E2M1] = {.mantissa = 1, .bias = 1, .largest = 7, .infinity = NO_CODE, .nan = NO_CODE},
};

static int sign_bit(DType t) { return 1 << (dtype_bits(t) - 1); }
static bool is_signed_code(DType t) { return t == DTYPE_I4 || t == DTYPE_I2; }

static float code_value(DType t, int code) {
    if (t == DTYPE_F8E8M0) return code == UINT8_MAX ? NAN : ldexpf(1, code - F32_BIAS);
    const int sign = sign_bit(t), rest = code & (sign - 1);
    if (!dtype_is_small_float(t)) return (float)(is_signed_code(t) ? rest - (code & sign) : code);
    const SmallFloat *f = &small_floats[t];
    if (code == f->nan || (rest > f->largest && rest != f->infinity)) return NAN;
    const int one = 1 << f->mantissa, exponent = (int)max_i64(rest / one, 1);
    float size = rest == f->infinity ? INFINITY
                                     : ldexpf((float)(rest - (exponent - 1) * one),
                                              exponent - f->bias - f->mantissa);
    return code & sign ? -size : size;
}

float *code_values(Arena *a, DType coded) {
    float *values = NEW_ARRAY(a, float, 1 << dtype_bits(coded));
    for (int code = 0; code < 1 << dtype_bits(coded); code++)
        values[code] = code_value(coded, code);
    return values;
}

Value *value_codes(Value *v) { return v && node_is(v->def, &op_coded) ? v->def->in[0] : v; }

Value *build_code_bytes(Builder *b, Value *x) {
    x = value_codes(x);
    return x->type.dtype == DTYPE_I8
               ? build(b, &op_BitCast, VALUES(x), ATTRS(INT_ATTR("to", DTYPE_U8)))
               : x;
}

static Value *build_coded(Builder *b, Value *codes, DType to) {
    return build(b, &op_coded, VALUES(build_cast(b, codes, DTYPE_U8)), ATTRS(INT_ATTR("to", to)));
}

static Value *build_shifted(Builder *b, Value *x, Value *places, const char *direction) {
    return build(b, &op_BitShift, VALUES(x, places), ATTRS(STRING_ATTR("direction", direction)));
}

Value *build_unpacked(Builder *b, Value *bytes, int bits) {
    if (bits == 8) return bytes;
    const int rank = bytes->type.rank;
    Value *codes[4];
    for (int i = 0; i < 8 / bits; i++) {
        Value *shifted = build_shifted(b, bytes, build_like(b, bytes, i * bits), "RIGHT");
        codes[i] = build_with(b, &op_BitwiseAnd, shifted, (1 << bits) - 1);
    }
    return build_merge_axes(b, build_stack(b, (Values){codes, 8 / bits}, rank), rank - 1, rank + 1);
}

Value *build_decoded(Builder *b, Value *x) {
    if (!x || !node_is(x->def, &op_coded)) return x;
    const DType t = x->type.dtype;
    const Tensor table = {.type = {.dtype = DTYPE_F32, .rank = 1, .dims = {1 << dtype_bits(t)}},
                          .data = code_values(b->module->arena, t)};
    return build_gather(b, build_tensor(b, &table), build_cast(b, value_codes(x), DTYPE_I32), 0);
}

/* Keeps the low bits of whole numbers. */
static Value *build_wrapped(Builder *b, Value *x, DType to) {
    x = build_cast(b, x, DTYPE_I64);
    return build_coded(b, build_with(b, &op_BitwiseAnd, x, 2 * sign_bit(to) - 1), to);
}

static Value *build_bit_cast(Builder *b, Value *x, DType to) {
    return build(b, &op_BitCast, VALUES(x), ATTRS(INT_ATTR("to", to)));
}

/* The code of |x|, as an f32; above the largest if it is out of range. Codes count the steps from
 * zero: so many for each power of two below, and then those of the number's own power. */
static Value *build_size_code(Builder *b, Value *x, const SmallFloat *f) {
    const int lowest = F32_BIAS + 1 - f->bias;
    Value *size = build_with(b, &op_Min, build1(b, &op_Abs, x), 0x1p20);
    Value *bits = build_bit_cast(b, size, DTYPE_U32), *places = build_like(b, bits, F32_MANTISSA);
    Value *exponent = build_with(b, &op_Max, build_shifted(b, bits, places, "RIGHT"), lowest);
    Value *step = build_shifted(b, build_with(b, &op_Sub, exponent, f->mantissa), places, "LEFT");
    Value *own = build1(b, &op_Round, build2(b, &op_Div, size, build_bit_cast(b, step, DTYPE_F32)));
    Value *powers = build_cast(b, build_with(b, &op_Sub, exponent, lowest), DTYPE_F32);
    return build2(b, &op_Add, build_with(b, &op_Mul, powers, 1 << f->mantissa), own);
}

static Value *build_float_codes(Builder *b, Value *x, DType to, bool saturate) {
    const SmallFloat *f = &small_floats[to];
    const int sign = sign_bit(to);
    const int beyond = saturate || f->nan == NO_CODE ? f->largest : f->largest + 1;
    Value *code = build_with(b, &op_Min, build_size_code(b, x, f), beyond);
    Value *negative = build_with(b, &op_Less, build_bit_cast(b, x, DTYPE_I32), 0);
    if (f->nan == sign) { /* Neither zero nor NaN has a sign. */
        Value *is_signed = build_with(
            b, &op_Greater,
            build(b, &op_Mod, VALUES(code, build_like(b, code, sign)), ATTRS(INT_ATTR("fmod", 1))),
            0);
        negative = build2(b, &op_And, negative, is_signed);
    }
    code = build_where(b, negative, build_with(b, &op_Add, code, sign), code);
    return build_overwrite(b, code, build1(b, &op_IsNaN, x), f->nan == NO_CODE ? sign : f->nan);
}

Value *build_encoded(Builder *b, Value *x, DType to, bool saturate) {
    if (dtype_is_small_float(to))
        return build_coded(b, build_float_codes(b, build_cast(b, x, DTYPE_F32), to, saturate), to);
    const int least = is_signed_code(to) ? -sign_bit(to) : 0;
    x = build_clamp(b, build1(b, &op_Round, x), least, least + 2 * sign_bit(to) - 1);
    return build_wrapped(b, x, to);
}

Status expand_coded_cast(Builder *b, const Node *n, Value **out) {
    const int64_t to = node_int(n, "to", 0);
    Value *x = to == n->in[0]->type.dtype ? n->in[0] : build_decoded(b, n->in[0]);
    REQUIRE(b->cx, n, to != DTYPE_F8E8M0 || x->type.dtype == to,
            "to is float8e8m0, which can only be read");
    if (to == x->type.dtype)
        *out = x;
    else if (!dtype_is_coded(to))
        *out = build(b, &op_Cast, VALUES(x), ATTRS(INT_ATTR("to", to)));
    else if (dtype_is_small_float((DType)to))
        *out = build_encoded(b, x, (DType)to, node_int(n, "saturate", 1));
    else
        *out = build_wrapped(b, x, (DType)to);
    return STATUS_OK;
}

Value *check_not_coded(Builder *b, Value *v) {
    if (!v || !dtype_is_coded(v->type.dtype)) return v;
    ctx_escape(b->cx, REFUSE(b->cx, b->origin->loc,
                             "cannot take %s: that element type can only be moved, or converted "
                             "with Cast or DequantizeLinear",
                             type_text(&b->cx->scratch, &v->type)));
}

bool build_on_codes(Builder *b, const Node *n, Value **out) {
    const DType type = n->n_in && n->in[0] ? n->in[0]->type.dtype : DTYPE_UNKNOWN;
    const bool moves = node_has(n, OP_VIEW)
                           ? !node_is(n, &op_BitCast)
                           : NODE_IS_ANY(n, &op_Concat, &op_Gather, &op_GatherElements);
    if (!dtype_is_coded(type) || !moves) {
        for (int i = 0; i < n->n_in; i++) check_not_coded(b, n->in[i]);
        return false;
    }
    Value **in = COPY_ARRAY(&b->cx->scratch, Value *, n->in, n->n_in);
    for (int i = 0; i < (node_is(n, &op_Concat) ? n->n_in : 1); i++) {
        if (check_same_dtype(b->cx, n, 0, i) != STATUS_OK) ctx_escape(b->cx, STATUS_REFUSED);
        in[i] = value_codes(in[i]);
    }
    Type declared = n->out[0]->type;
    declared.dtype = DTYPE_U8;
    *out = build_coded(b, build_typed(b, n->op, (Values){in, n->n_in}, node_attrs(n), &declared),
                       type);
    return true;
}

static Status read_coded_type(Ctx *cx, const Node *n, DType *out) {
    TRY(check_dtype(cx, n, 0, DTYPE_BIT(DTYPE_U8)));
    REQUIRE(cx, n, dtype_is_coded(node_int(n, "to", 0)),
            "to must be a type of 2 or 4 bits, or an 8-bit float");
    *out = (DType)node_int(n, "to", 0);
    return STATUS_OK;
}

static Status infer_coded(Ctx *cx, const Node *n, Type *out) {
    *out = n->in[0]->type;
    return read_coded_type(cx, n, &out->dtype);
}

/* Rows of whole bytes are unpacked one by one, so that each device reads only its own. */
static Status expand_unpack_codes(Builder *b, const Node *n, Value **out) {
    DType to;
    Type type;
    TRY(read_coded_type(b->cx, n, &to));
    TRY(make_type(b->cx, n, DTYPE_U8, node_ints(n, "shape"), &type));
    const int per_byte = 8 / dtype_bits(to);
    const int64_t count = type_elements(&type);
    TRY(check_dims(b->cx, n, 0, INTS(ceil_div(count, per_byte))));
    Value *bytes = n->in[0];
    bool by_rows = type.rank > 0 && type.dims[type.rank - 1] % per_byte == 0;
    if (by_rows) {
        Type rows = type;
        rows.dims[rows.rank - 1] /= per_byte;
        bytes = build_reshape(b, bytes, DIMS_OF(&rows));
    }
    Value *codes = build_unpacked(b, bytes, dtype_bits(to));
    if (!by_rows) codes = build_reshape(b, build_slice(b, codes, 0, 0, count), DIMS_OF(&type));
    *out = build_coded(b, codes, to);
    return STATUS_OK;
}

DEFINE_OP(coded, .min_in = 1, .max_in = 1, .attrs = "to:i!", .flags = OP_LOWERED,
          .infer = infer_coded);
DEFINE_OP(unpack_codes, .min_in = 1, .max_in = 1, .attrs = "shape:I! to:i!",
          .expand = expand_unpack_codes);
