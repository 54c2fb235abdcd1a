/* The micro-kernels of kernels/gemm/gemm_tile.h, written once for every type and instruction set.
 *
 * The including file defines `Real` (with REAL_IS_DOUBLE if it is), `Vec` of LANES of them, VECS
 * (the vectors in a row of the register tile, 2 or 4), and on x86 FMA_INTO_SUM (the instruction
 * that adds a product to its destination). It also defines these functions:
 *
 *   vec_splat, vec_load, vec_store   at any alignment
 *   vec_load_first(p, n)             reads only n, 1 <= n <= LANES; the rest are zero
 *   vec_load_f16, vec_load_bf16      widen LANES 16-bit floats, exactly; only for f32
 *   vec_store_first(p, x, n)         writes only n
 *   vec_fma(a, b, c)                 a * b + c
 *   vec_clamp(x, low, high)          keeps NaN
 *   vec_transpose(v)                 of LANES vectors
 *
 * It gets KERNEL_NAMED, which fills a GemmKernel. Functions marked SPECIALISED are called with
 * constant counts, so that their loops unroll and their arrays become registers. */
#pragma once

#include <string.h>

#include "kernels/gemm/gemm_tile.h"
#include "kernels/simd/specialise.h"

/* Hides a counter's history from the compiler, which otherwise gives each unrolled step a counter
 * of its own, until they spill. */
#define PIN(counter) __asm__("" : "+r"(counter))

enum { NR = VECS * LANES, LINE_BYTES = 64 };
enum { LINE_REALS = LINE_BYTES / sizeof(Real), PAGE_REALS = 4096 / sizeof(Real) };

#ifdef REAL_IS_DOUBLE
#define REAL_FORMAT GEMM_F64
#define vec_load_as(format, from, at) ((void)(format), vec_load((const Real *)(from) + (at)))
#define WITH_FORMAT(format, function, ...) ((void)(format), function(GEMM_F64, __VA_ARGS__))
#define FLOAT_ONLY(function) NULL
#else
#define REAL_FORMAT GEMM_F32
#define FLOAT_ONLY(function) function

/* The vector that starts at element `at`. */
SPECIALISED Vec vec_load_as(GemmFormat format, const void *from, int64_t at) {
    if (format == GEMM_F32) return vec_load((const float *)from + at);
    const uint16_t *halves = (const uint16_t *)from + at;
    return format == GEMM_F16 ? vec_load_f16(halves) : vec_load_bf16(halves);
}

/* Calls a SPECIALISED function with a constant for its first argument, `format`. */
#define WITH_FORMAT(format, function, ...)                                                         \
    ((format) == GEMM_F32   ? function(GEMM_F32, __VA_ARGS__)                                      \
     : (format) == GEMM_F16 ? function(GEMM_F16, __VA_ARGS__)                                      \
                            : function(GEMM_BF16, __VA_ARGS__))
#endif

/* Each part may use those before it. */
/* clang-format off */
#include "kernels/gemm/gemm_pack_body.h"
#include "kernels/gemm/gemm_tile_body.h"
#include "kernels/gemm/gemm_thin_body.h"
/* clang-format on */

#define KERNEL_NAMED(name)                                                                         \
    { name, NR, REAL_FORMAT, multiply, stream, dots, pack, FLOAT_ONLY(widen), FLOAT_ONLY(spread) }
