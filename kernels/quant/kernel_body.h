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
/* clang-format on */

SPECIALISED void expand_quad(const QuantLayout *l, Ints quad, const Scaling *s, float *to,
                             int64_t stride) {
    UNROLLED
    for (int i = 0; i < 4; i++) {
        const Ints levels = quad >> 8 * i & 255;
        Vec x = vec_of_ints(levels) - s->zero;
        if (l->coding.values)
            for (int lane = 0; lane < LANES; lane++) x[lane] = l->coding.values[levels[lane]];
        vec_store(to + i * stride, vec_fma(x, s->scale, s->offset));
    }
}

static void expand(const QuantLayout *layout, const uint8_t *panel, QuantCursor at, int64_t n_steps,
                   float *to, int64_t stride) {
    const QuantLayout l = *layout;
    for (int64_t s = 0; s < n_steps; s++, quant_advance(&l, &at), to += QUANT_STEP * stride) {
        prefetch_step(&l, panel, at, QUANT_PREFETCH_BYTES);
#pragma GCC unroll 1
        for (int lane = 0; lane < QUANT_PANEL; lane += LANES) {
            Ints quads[QUANT_QUADS];
            unpack_levels(&l, panel + at.step, lane, quads);
            Scaling scaling = unpack_scaling(&l, l.coding.offset, panel, at, 0, lane);
#pragma GCC unroll 1
            for (ptrdiff_t q = 0; q < QUANT_QUADS; q++) {
                if (q == QUANT_QUADS / 2 && l.groups == 2)
                    scaling = unpack_scaling(&l, l.coding.offset, panel, at, 1, lane);
                expand_quad(&l, quads[q], &scaling, to + 4 * q * stride + lane, stride);
            }
        }
    }
}

static void finish(int64_t n, float *restrict sums, const float *bias, const float *residual,
                   const Activation *f, float *c) {
    for (int64_t i = 0; bias && i < n; i++) sums[i] += bias[i];
    for (int64_t i = 0; residual && i < n; i++) sums[i] += residual[i];
    const float low = f->clamp ? (float)f->low : -INFINITY,
                high = f->clamp ? (float)f->high : INFINITY;
    for (int64_t i = 0; i < n; i++) {
        const float x = sums[i] < low ? low : sums[i];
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
                 .row_cycles = 8},                                                                 \
        .expand = expand, .finish = finish                                                         \
    }
