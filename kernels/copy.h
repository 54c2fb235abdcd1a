/* Copies between strided views: the kernel behind transposes, slices, concatenation and tiles. */
#pragma once

#include "kernels/job.h"
#include "mesh/view.h"

/* Operands: from, to. The views have one type, and do not overlap. Their offsets are ignored. */
Job copy_job(Arena *a, const View *from, const View *to);

/* For other kernels: `n` elements of `size` bytes, with n > 0. The steps count elements. */
void copy_run(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t n, int size);
