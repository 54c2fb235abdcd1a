/* Copies between strided views: the kernel behind transposes, slices, concatenation and tiles. */
#pragma once

#include "kernels/job.h"
#include "mesh/view.h"

/* Operands: from, to. The views have one type, and do not overlap. Their offsets are ignored. */
Job copy_job(Arena *a, const View *from, const View *to);
