/* How far one tensor is from another. */
#pragma once

#include "ir/tensor.h"

/* A float may be off by atol + rtol * |expected|; all other elements must be equal. A negative
 * part stands for the default: 1e-4, or four units in the last place of a coarser type. */
typedef struct {
    double rtol, atol;
} Tolerance;

typedef struct {
    bool other_shape;
    int64_t n_beyond; /* Elements beyond the tolerance. */
    double largest;   /* Absolute. Infinite where only one side is NaN. */
    /* The largest difference of those beyond the tolerance. */
    int64_t worst_index;
    double worst_actual, worst_expected;
} Difference;

/* The distance from 1 to the next float; 0 for other types. */
double dtype_epsilon(DType t);

/* Both are in memory. Their element types may differ. NaN equals NaN. */
Difference compare_tensors(const Tensor *actual, const Tensor *expected, Tolerance tolerance);

static inline bool differs(Difference d) { return d.other_shape || d.n_beyond > 0; }

/* "3 of 8 elements differ, the worst at [0,2]: 1.5 instead of 2". */
const char *difference_text(Arena *a, const Tensor *actual, const Tensor *expected, Difference d);

/* The root of the mean square, or infinity if the shapes differ. NULL stands for zeros. */
double rms_distance(const Tensor *actual, const Tensor *expected);

/* `to` may be `from`. */
Status copy_tensor(Arena *a, const Tensor *from, Tensor *to);
