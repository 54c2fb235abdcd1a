/* What the AVX-512 files share of the calls of kernels/integer/integer_body.h. */
#pragma once

#include "kernels/simd/math_avx512.h"

enum { VECTORS = 4, SIGNED_CODES = false, FUSED_MULTIPLY_ADD = true };
typedef uint32_t Words __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));
typedef __m512i Weights;

static inline Words load_bytes(const void *p) {
    return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128(p));
}

static inline void store_bytes(void *p, Words x) {
    _mm_storeu_si128(p, _mm512_cvtepi32_epi8((__m512i)x));
}
