/* What the forms of QuantizeLinear share. */
#pragma once

#include "ops/quant/bytes.h"

/* A number of steps, rounded, plus the optional zero point, saturated to `to`. */
Value *build_quantized(Builder *b, Value *steps, Value *zero, DType to);
