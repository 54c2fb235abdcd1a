/* What kernels/quant/unpack_body.h needs, with AVX-512BW. */
#pragma once

#include "kernels/simd/vec_avx512.h"

typedef uint32_t Ints __attribute__((vector_size(64)));

static inline Vec vec_fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

static inline Vec vec_look_up(const float *table, Ints x) {
    return _mm512_i32gather_ps((__m512i)x, table, 4);
}

static inline Ints ints_load_u8(const uint8_t *p) {
    return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)p));
}

static inline Ints ints_load_i8(const uint8_t *p) {
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)p));
}

static inline Ints ints_look_up(const uint8_t table[16], Ints x) {
    const __m512i tables = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table));
    return (Ints)_mm512_shuffle_epi8(tables, (__m512i)x);
}
