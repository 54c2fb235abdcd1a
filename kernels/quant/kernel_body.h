/* The kernels of kernels/quant/kernel.h, written once for every instruction set.
 *
 * The including file defines what unpack_body.h lists, and:
 *   VECS, ROWS           the vectors (1 or 2) and rows (1, 2 or 4) that are multiplied together
 *   SIGNED_LEVELS        whether its instructions take the weights' bytes as signed
 *   PAIRED_DOTS          as a macro. If 0, it has
 *     ints_dot(sum, w, a)          adds the four products of each lane's bytes; a's are signed
 *   and if 1,
 *     ints_multiply_pairs(w, a)    sums the products of adjacent bytes in 16 bits
 *     ints_add_pairs(x, weight)    sums adjacent 16-bit integers in 32 bits, times `weight`
 * It gets QUANT_KERNEL, which fills a QuantKernel. */
#pragma once

/* Each part may use those before it. */
/* clang-format off */
#include "kernels/quant/unpack_body.h"
#include "kernels/quant/int8_body.h"
#include "kernels/quant/f32_body.h"
/* clang-format on */

static void finish(int64_t n, const float *restrict sums, const float *bias, const float *residual,
                   const Activation *f, float *c) {
    const float low = f->clamp ? (float)f->low : -INFINITY,
                high = f->clamp ? (float)f->high : INFINITY;
    for (int64_t i = 0; i < n; i++) {
        float x = sums[i];
        if (bias) x += bias[i];
        if (residual) x += residual[i];
        x = x < low ? low : x;
        c[i] = x > high ? high : x;
    }
}

#define QUANT_KERNEL                                                                               \
    {                                                                                              \
        .int8 = {.prepare = prepare_int8,                                                          \
                 .multiply = multiply_int8,                                                        \
                 .step_bytes = sizeof(RowStep),                                                    \
                 .row_unit = ROWS,                                                                 \
                 .most_rows = 64,                                                                  \
                 .most_sums = 32 << 10,                                                            \
                 .prepare_cycles = 25,                                                             \
                 .row_cycles = 8},                                                                 \
        .multiply_row = multiply_row, .expand = expand, .finish = finish                           \
    }
