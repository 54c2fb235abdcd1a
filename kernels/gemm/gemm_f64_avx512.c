/* The f64 matrix micro-kernels on AVX-512F. Of 32 registers, 24 hold sums. */
#include "kernels/gemm/gemm_tile.h"

#if defined(__x86_64__) || defined(EMULATED_INTRINSICS)
#include "kernels/simd/vec_f64_avx512.h"

enum { VECS = 4 };

#define FMA_INTO_SUM "vfmadd231pd"

static inline Vec vec_fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_pd(a, b, c); }
static inline Vec vec_clamp(Vec x, Vec low, Vec high) { return vec_min(high, vec_max(low, x)); }

/* As for f32, in three rounds. */
static inline void vec_transpose(Vec v[LANES]) {
    __m512i low = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
    __m512i high = _mm512_add_epi64(low, _mm512_set1_epi64(LANES / 2));
    for (int round = 0; round < 3; round++) {
        Vec mixed[LANES];
        for (int i = 0; i < LANES; i += 2) {
            mixed[i] = _mm512_permutex2var_pd(v[i / 2], low, v[(i + LANES) / 2]);
            mixed[i + 1] = _mm512_permutex2var_pd(v[i / 2], high, v[(i + LANES) / 2]);
        }
        for (int i = 0; i < LANES; i++) v[i] = mixed[i];
    }
}

#include "kernels/gemm/gemm_body.h"

const GemmKernel *gemm_kernel_f64_avx512(void) {
    static const GemmKernel kernel = KERNEL_NAMED("6x32_f64_avx512");
    return &kernel;
}
#endif
