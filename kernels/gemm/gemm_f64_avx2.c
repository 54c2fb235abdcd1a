/* The f64 matrix micro-kernels on AVX2 and FMA. Of 16 registers, 12 hold sums. */
#include "kernels/gemm/gemm_tile.h"

#if defined(__x86_64__)
#include "kernels/simd/vec_f64_avx2.h"

enum { VECS = 2 };

#define FMA_INTO_SUM "vfmadd231pd"

/* With the intrinsic, compilers move sums between registers, and there is none to spare. */
static inline Vec vec_fma(Vec a, Vec b, Vec c) {
    __asm__(FMA_INTO_SUM " %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

static inline Vec vec_clamp(Vec x, Vec low, Vec high) { return vec_min(high, vec_max(low, x)); }

static inline __attribute__((always_inline)) void vec_transpose(Vec v[LANES]) {
    Vec even01 = _mm256_unpacklo_pd(v[0], v[1]), odd01 = _mm256_unpackhi_pd(v[0], v[1]);
    Vec even23 = _mm256_unpacklo_pd(v[2], v[3]), odd23 = _mm256_unpackhi_pd(v[2], v[3]);
    v[0] = _mm256_permute2f128_pd(even01, even23, 0x20);
    v[1] = _mm256_permute2f128_pd(odd01, odd23, 0x20);
    v[2] = _mm256_permute2f128_pd(even01, even23, 0x31);
    v[3] = _mm256_permute2f128_pd(odd01, odd23, 0x31);
}

#include "kernels/gemm/gemm_body.h"

const GemmKernel *gemm_kernel_f64_avx2(void) {
    static const GemmKernel kernel = KERNEL_NAMED("6x8_f64_avx2");
    return &kernel;
}
#endif
