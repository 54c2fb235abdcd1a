/* The ways in which ONNX and ONNX Runtime write a block-quantised weight, as ops/quant/blocks.h. */
#pragma once

#include "ops/quant/blocks.h"

/* Weights as MatMulNBits has them. The parts may have any shapes of the right sizes. */
typedef struct {
    Value *codes, *scales, *zero_points; /* The last may be NULL. */
    Ints rows;                           /* The leading axes. */
    int64_t depth, bits, block;
    bool int8; /* Products may round their other operand. */
} NBits;

/* Gives f32[rows..., depth], or refuses in the name of `n`. */
Status build_nbits_weight(Builder *b, const Node *n, const NBits *from, Value **out);

/* The f32 result of a DequantizeLinear whose inputs have been checked, if it is a weight that
 * products can read as it is; else NULL. */
Value *build_linear_weight(Builder *b, const Node *n);
