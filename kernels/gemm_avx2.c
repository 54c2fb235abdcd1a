/* The matrix micro-kernels on AVX2, FMA and F16C. Of 16 registers, 12 hold sums. */
#include "kernels/gemm_tile.h"

#if defined(__x86_64__)
#include <immintrin.h>

typedef __m256 Vec;
enum { LANES = 8, VECS = 2 };

static inline Vec vec_splat(float x) { return _mm256_set1_ps(x); }
static inline Vec vec_load(const float *p) { return _mm256_loadu_ps(p); }
static inline void vec_store(float *p, Vec x) { _mm256_storeu_ps(p, x); }

/* With the intrinsic, compilers move sums between registers, and there is none to spare. */
static inline Vec vec_fma(Vec a, Vec b, Vec c) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

static inline Vec vec_load_f16(const uint16_t *p) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p));
}

/* One shuffle, where extending and shifting would take two. */
static inline Vec vec_load_bf16(const uint16_t *p) {
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)p));
    __m256i to_tops = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908, -1,
                                        0xb0a, -1, 0xd0c, -1, 0xf0e);
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(twice, to_tops));
}

static inline Vec vec_load_first(const float *p, int n) {
    __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm256_maskload_ps(p, _mm256_cmpgt_epi32(_mm256_set1_epi32(n), lanes));
}

/* In pieces, since a masked store takes dozens of cycles on AMD's cores. */
static inline void vec_store_first(float *p, Vec x, int n) {
    if (n == LANES) {
        vec_store(p, x);
        return;
    }
    __m128 part = _mm256_castps256_ps128(x);
    if (n & 4) {
        _mm_storeu_ps(p, part);
        part = _mm256_extractf128_ps(x, 1);
    }
    if (n & 2) {
        _mm_storeu_si64(p + (n & 4), _mm_castps_si128(part));
        part = _mm_movehl_ps(part, part);
    }
    if (n & 1) _mm_store_ss(p + (n & 6), part);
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

#include "kernels/gemm_body.h"

const GemmKernel *gemm_kernel_avx2(void) {
    static const GemmKernel kernel = KERNEL_NAMED("6x16_avx2");
    return &kernel;
}
#endif
