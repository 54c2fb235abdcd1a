/* Determinants, by elimination with partial pivoting. */
#pragma once

#include "kernels/job.h"

/* Operands: dense f64 [count, size, size], result f64 [count]. */
Job determinant_job(Arena *a, int64_t count, int64_t size);
