/* The matrix micro-kernels on AVX2, FMA and F16C. Of 16 registers, 12 hold sums. */
#include "kernels/gemm/gemm_tile.h"

#if defined(__x86_64__)
#include "kernels/simd/vec_avx2.h"

enum { VECS = 2 };

#define FMA_INTO_SUM "vfmadd231ps"

/* With the intrinsic, compilers move sums between registers, and there is none to spare. */
static inline Vec vec_fma(Vec a, Vec b, Vec c) {
    __asm__(FMA_INTO_SUM " %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

/* Given a NaN, these instructions return their second operand. */
static inline Vec vec_clamp(Vec x, Vec low, Vec high) {
    return _mm256_min_ps(high, _mm256_max_ps(low, x));
}

static inline __attribute__((always_inline)) void vec_transpose(Vec v[LANES]) {
    Vec quads[LANES];
    for (int i = 0; i < LANES; i += 4) {
        Vec low01 = _mm256_unpacklo_ps(v[i], v[i + 1]), high01 = _mm256_unpackhi_ps(v[i], v[i + 1]);
        Vec low23 = _mm256_unpacklo_ps(v[i + 2], v[i + 3]);
        Vec high23 = _mm256_unpackhi_ps(v[i + 2], v[i + 3]);
        quads[i] = _mm256_shuffle_ps(low01, low23, 0x44);
        quads[i + 1] = _mm256_shuffle_ps(low01, low23, 0xee);
        quads[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
        quads[i + 3] = _mm256_shuffle_ps(high01, high23, 0xee);
    }
    for (int i = 0; i < 4; i++) {
        v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

#include "kernels/gemm/gemm_body.h"

const GemmKernel *gemm_kernel_avx2(void) {
    static const GemmKernel kernel = KERNEL_NAMED("6x16_avx2");
    return &kernel;
}
#endif
