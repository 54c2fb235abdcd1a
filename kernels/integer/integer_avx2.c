#include "kernels/integer/integer_kernel.h"

#ifdef __AVX2__

#include "kernels/simd/math_avx2.h"

enum { VECTORS = 2, GROUP = 2, SIGNED_CODES = false, FUSED_MULTIPLY_ADD = true };
typedef uint32_t Words __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef __m256i Weights;

static inline Words load_bytes(const void *p) {
    return (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(p));
}

static inline void store_bytes(void *p, Words x) {
    __m256i lows = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    _mm_storeu_si64(
        p, _mm_unpacklo_epi32(_mm256_castsi256_si128(lows), _mm256_extracti128_si256(lows, 1)));
}

static inline Words load_codes(const void *p) {
    return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(p));
}

static inline Weights load_weights(const void *p) {
    return _mm256_cvtepi8_epi16(_mm_loadu_si128(p));
}

/* The empty statement keeps each addition beside its product; else products wait in memory. */
static inline Words dot(Words sums, Words a, Weights b) {
    sums += (Words)_mm256_madd_epi16((__m256i)a, b);
    __asm__ volatile("" : "+x"(sums));
    return sums;
}

#include "kernels/integer/integer_body.h"

const IntegerKernel *integer_kernel_avx2(void) { return &this_kernel; }

#else

const IntegerKernel *integer_kernel_avx2(void) { return NULL; }

#endif
