/* An IntegerKernel, written once for every instruction set. The file that includes this defines:
 *
 *   LANES, VECTORS, GROUP, SIGNED_CODES   as in IntegerKernel; a panel has VECTORS vectors
 *   FUSED_MULTIPLY_ADD                    whether vec_mul_add rounds only once
 *   Vec, Words, Ints                      the compiler's vectors of floats, uint32_t and int32_t
 *   vec_splat, vec_load, vec_mul_add
 *   vec_max(a, b), vec_min(a, b)          b if either is NaN
 *   load_bytes(p), store_bytes(p, words)  LANES bytes, as the low ones of lanes whose rest is zero
 *   load_codes(p)                         the same for LANES elements of A
 *   Weights, load_weights(p)              one step of LANES columns of B
 *   dot(sums, a, weights)                 adds to each lane the products of its step */
#pragma once

#include <string.h>

#include "base/arena.h"
#include "kernels/integer/integer_kernel.h"

enum { ROWS = 6 };

#define INLINE static inline __attribute__((always_inline))

INLINE Words words_load(const void *p) {
    Words words;
    memcpy(&words, p, sizeof words);
    return words;
}

INLINE void words_store(void *p, Words words) { memcpy(p, &words, sizeof words); }

INLINE Words words_splat(const void *p) {
    uint32_t word;
    memcpy(&word, p, sizeof word);
    return (Words){0} + word;
}

#include "kernels/integer/integer_convert_body.h"

/* The sizes are constants, so that the loops unroll and the sums stay in registers. */
INLINE void multiply_sized(const IntegerTile *t, const int m, const int vectors,
                           const bool depthwise) {
    Words sums[ROWS][VECTORS];
    int64_t rows[ROWS];
#pragma GCC unroll 8
    for (int i = 0; i < m; i++) {
        rows[i] = t->rows[i];
#pragma GCC unroll 8
        for (int v = 0; v < vectors; v++)
            sums[i][v] =
                t->accumulate ? words_load(t->sums + (i * vectors + v) * LANES) : (Words){0};
    }
    const int8_t *b = t->b, *prefetch = t->prefetch;
    for (const Stretch *s = t->stretches; s < t->stretches + t->n_stretches; s++) {
        const char *a = t->a + s->offset, *end = a + s->steps * STEP_BYTES;
        for (; a != end; a += STEP_BYTES) {
            Weights weights[VECTORS];
#pragma GCC unroll 8
            for (int v = 0; v < vectors; v++, b += LANES * GROUP) weights[v] = load_weights(b);
            __builtin_prefetch(prefetch, 0, 2);
            prefetch += t->prefetch_step;
#pragma GCC unroll 8
            for (int i = 0; i < m; i++) {
#pragma GCC unroll 8
                for (int v = 0; v < vectors; v++) {
                    Words codes = depthwise
                                      ? load_codes(a + rows[i] + v * LANES * STEP_BYTES / GROUP)
                                      : words_splat(a + rows[i]);
                    sums[i][v] = dot(sums[i][v], codes, weights[v]);
                }
            }
        }
    }
    int32_t *out = t->sums;
#pragma GCC unroll 8
    for (int i = 0; i < m; i++) {
#pragma GCC unroll 8
        for (int v = 0; v < vectors; v++) words_store(out + (i * vectors + v) * LANES, sums[i][v]);
    }
}

/* Fewer rows than a whole tile go in twos and ones. */
INLINE void multiply_rows(const IntegerTile *t, const int vectors, const bool depthwise) {
    if (t->m == ROWS) {
        multiply_sized(t, ROWS, vectors, depthwise);
        return;
    }
    IntegerTile rest = *t;
    for (; rest.m >= 2; rest.m -= 2, rest.rows += 2, rest.sums += 2 * vectors * LANES)
        multiply_sized(&rest, 2, vectors, depthwise);
    if (rest.m) multiply_sized(&rest, 1, vectors, depthwise);
}

INLINE void multiply_vectors(const IntegerTile *t, const bool depthwise) {
    if (t->vectors == VECTORS)
        multiply_rows(t, VECTORS, depthwise);
    else if (VECTORS > 3 && t->vectors == 3)
        multiply_rows(t, VECTORS - 1, depthwise);
    else if (VECTORS > 2 && t->vectors == 2)
        multiply_rows(t, 2, depthwise);
    else
        multiply_rows(t, 1, depthwise);
}

/* Among the other sizes, the usual one would run short of registers. */
static __attribute__((noinline)) void multiply_whole(const IntegerTile *t) {
    multiply_sized(t, ROWS, VECTORS, false);
}

static void multiply(const IntegerTile *t) {
    if (!t->depthwise && t->m == ROWS && t->vectors == VECTORS)
        multiply_whole(t);
    else if (t->depthwise)
        multiply_vectors(t, true);
    else
        multiply_vectors(t, false);
}

static const IntegerKernel this_kernel = {.mr = ROWS,
                                          .steps_at_once = 1,
                                          .lanes = LANES,
                                          .nr = LANES * VECTORS,
                                          .group = GROUP,
                                          .signed_codes = SIGNED_CODES,
                                          .multiply = multiply,
                                          .finish = finish,
                                          .quantise = {quantise_unsigned, quantise_signed},
                                          .dequantise = {dequantise_unsigned, dequantise_signed}};
