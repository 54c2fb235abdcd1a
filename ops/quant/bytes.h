/* Building with tensors that are quantised to bytes.
 *
 * to_bytes(x, scale, zero) and from_bytes(codes, scale, zero) are core elementwise ops between f32
 * and the zero point's type, u8 or i8.
 *
 * integer_matmul(a, b, a_zero, b_zero) and integer_conv(x, w, x_zero, w_zero) give the i32 sums of
 * (a - a_zero) (b - b_zero), and are otherwise like MatMul of matrices and like conv. The zero
 * points are optional. The first is a scalar; the second may also be one for each output channel.
 */
#pragma once

#include "ops/compose.h"

enum { BYTE_TYPES = DTYPE_BIT(DTYPE_I8) | DTYPE_BIT(DTYPE_U8) };

static inline bool has_bytes(const Value *v) { return BYTE_TYPES & DTYPE_BIT(v->type.dtype); }
static inline bool is_single(const Value *v) { return type_elements(&v->type) == 1; }

static inline bool is_integer_product(const Node *n) {
    return NODE_IS_ANY(n, &op_integer_matmul, &op_integer_conv, &op_fused_integer_matmul,
                       &op_fused_integer_conv);
}

/* A tensor of one element, without axes. */
static inline Value *build_single(Builder *b, Value *v) { return build_reshape(b, v, NO_DIMS); }

/* In both, the zero point may be NULL. */
static inline Value *build_to_bytes(Builder *b, Value *x, Value *scale, Value *zero, DType to) {
    return build(b, &op_to_bytes, VALUES(x, scale, zero ? zero : build_scalar(b, to, 0)), NO_ATTRS);
}

static inline Value *build_from_bytes(Builder *b, Value *codes, Value *scale, Value *zero) {
    return build(b, &op_from_bytes, VALUES(codes, scale, zero ? zero : build_like(b, codes, 0)),
                 NO_ATTRS);
}

/* The scale is f32, and the zero point has the type of the codes. Each is NULL, has no axes, or has
 * those of the codes and broadcasts to them. */
typedef struct {
    Value *codes, *scale, *zero;
} Quantised;

/* An i32 product, and what one step of it is worth if its factors have scales. */
typedef struct {
    Value *sums, *scale;
} ScaledSums;

static inline Value *build_scaled_sums(Builder *b, ScaledSums s) {
    return build2(b, &op_Mul, build_cast(b, s.sums, DTYPE_F32), s.scale);
}

/* As MatMul. No scale or zero point may vary along the axis that is summed. */
ScaledSums build_integer_matmul(Builder *b, Quantised x, Quantised y);

/* With the attributes of `conv`. Those of the image are scalars; the weights' vary along axis 0. */
ScaledSums build_integer_conv(Builder *b, Quantised x, Quantised w, Attrs attrs);
