/* The discrete Fourier transform, of any length, in O(n log n). */
#pragma once

#include "kernels/job.h"

enum { MAX_FFT_LENGTH = 1 << 22 };

/* Operands: input, result; both dense f64 [rows, length, 2]. */
Job fft_job(Arena *a, int64_t rows, int64_t length);
