/* Random numbers from a counter-based generator: each is a function of a key and of its index, so
 * it does not matter which device or thread makes it. */
#pragma once

#include "kernels/job.h"
#include "mesh/type.h"

typedef struct {
    DType dtype; /* f32 or f64. */
    int64_t rows, columns;
    uint64_t stream; /* Sets this op apart from others with the same key. */
    bool is_normal;  /* Else uniform from 0 up to, and without, 1. */
} RandomFill;

/* Operands: the i64 key; an i64 for each row and one for each column, whose sum is an element's
 * index; the result [rows, columns]. */
Job random_job(Arena *a, RandomFill fill);
