/* 3x3 convolutions by Winograd's F(2x2, 3x3), as Lavin and Gray apply it: a square of 2x2 pixels
 * takes 16 products per pair of channels instead of 36, on the same micro-kernels. Its factors are
 * 1 and 1/2, so it rounds no worse than the direct sum; larger squares would. */
#pragma once

#include "kernels/gemm.h"
#include "kernels/window.h"

/* Whether it applies to a convolution of one group, and is faster. */
bool winograd_suits(const Window *w, int64_t inputs, int64_t outputs);

/* Operands: the weights [outputs, inputs, 3, 3], and a dense result of type `packed`. */
Job winograd_weights_job(Arena *a, const View *weights, Type *packed);

/* The operands are those of gemm_job. A is `image`, [batch, rows, columns, channels] with adjacent
 * channels and no padding; B is from winograd_weights_job; C and the residual are dense. */
Job winograd_job(Arena *a, const Target *target, const Window *w, const View *image,
                 int64_t outputs, Activation activation);
