/* Folding one element into another, for kernels that go element by element in any type. */
#pragma once

#include "mesh/type.h"

/* In the order of ONNX's `reduction` attribute. */
typedef enum { COMBINE_REPLACE, COMBINE_ADD, COMBINE_MUL, COMBINE_MAX, COMBINE_MIN } Combine;

void combine_any(Combine how, DType dtype, void *into, const void *x);

/* *into = *into `how` *x. Integers wrap; the maximum and minimum keep a NaN. */
static inline void combine(Combine how, DType dtype, void *into, const void *x) {
    if (how == COMBINE_ADD && dtype == DTYPE_F32)
        *(float *)into += *(const float *)x;
    else
        combine_any(how, dtype, into, x);
}

/* A number that orders elements as their values do. Zeros are equal, and NaN is the largest. */
uint64_t element_order(DType dtype, const void *data, int64_t index);
