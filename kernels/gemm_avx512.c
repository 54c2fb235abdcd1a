/* The matrix micro-kernels on AVX-512F. Of 32 registers, 24 hold sums. */
#include "kernels/gemm_tile.h"

#if defined(__x86_64__) || defined(EMULATED_INTRINSICS)
#ifndef EMULATED_INTRINSICS
#include <immintrin.h>
#endif

typedef __m512 Vec;
enum { LANES = 16, VECS = 4 };

static inline Vec vec_splat(float x) { return _mm512_set1_ps(x); }
static inline Vec vec_load(const float *p) { return _mm512_loadu_ps(p); }
static inline void vec_store(float *p, Vec x) { _mm512_storeu_ps(p, x); }
static inline Vec vec_fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

static inline Vec vec_load_f16(const uint16_t *p) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)p));
}

static inline Vec vec_load_bf16(const uint16_t *p) {
    __m512i wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)p));
    return _mm512_castsi512_ps(_mm512_slli_epi32(wide, 16));
}

static inline Vec vec_load_first(const float *p, int n) {
    return _mm512_maskz_loadu_ps((uint16_t)((1U << n) - 1), p);
}

static inline void vec_store_first(float *p, Vec x, int n) {
    _mm512_mask_storeu_ps(p, (uint16_t)((1U << n) - 1), x);
}

/* Given a NaN, these instructions return their second operand. */
static inline Vec vec_clamp(Vec x, Vec low, Vec high) {
    return _mm512_min_ps(high, _mm512_max_ps(low, x));
}

/* Interleaving the two halves of the rows rotates the bits of an element's index by one place.
 * Four rounds swap those of the row with those of the column. */
static inline void vec_transpose(Vec v[LANES]) {
    __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(LANES / 2));
    for (int round = 0; round < 4; round++) {
        Vec mixed[LANES];
        for (int i = 0; i < LANES; i += 2) {
            mixed[i] = _mm512_permutex2var_ps(v[i / 2], low, v[(i + LANES) / 2]);
            mixed[i + 1] = _mm512_permutex2var_ps(v[i / 2], high, v[(i + LANES) / 2]);
        }
        for (int i = 0; i < LANES; i++) v[i] = mixed[i];
    }
}

#include "kernels/gemm_body.h"

const GemmKernel *gemm_kernel_avx512(void) {
    static const GemmKernel kernel = KERNEL_NAMED("6x64_avx512");
    return &kernel;
}
#endif
