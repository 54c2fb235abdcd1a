/* The matrix micro-kernels on AVX-512F. Of 32 registers, 24 hold sums. */
#include "kernels/gemm/gemm_tile.h"

#if defined(__x86_64__) || defined(EMULATED_INTRINSICS)
#include "kernels/simd/vec_avx512.h"

enum { VECS = 4 };

#define FMA_INTO_SUM "vfmadd231ps"

static inline Vec vec_fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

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

#include "kernels/gemm/gemm_body.h"

const GemmKernel *gemm_kernel_avx512(void) {
    static const GemmKernel kernel = KERNEL_NAMED("6x64_avx512");
    return &kernel;
}
#endif
