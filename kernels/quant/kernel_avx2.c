/* The kernels on packed weights with AVX2. Of 16 registers, 8 hold weights. */
#include "kernels/quant/kernel.h"

#if defined(__x86_64__)
#include "kernels/simd/vec_avx2.h"

#define PAIRED_DOTS 1
enum { VECS = 1, ROWS = 1, SIGNED_LEVELS = false };

typedef uint32_t Ints __attribute__((vector_size(32)));

static inline Vec vec_fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

static inline Vec vec_look_up(const float *table, Ints x) {
    return _mm256_i32gather_ps(table, (__m256i)x, 4);
}

static inline Ints ints_load_u8(const uint8_t *p) {
    return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)p));
}

static inline Ints ints_load_i8(const uint8_t *p) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p));
}

static inline Ints ints_look_up(const uint8_t table[16], Ints x) {
    const __m256i tables = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    return (Ints)_mm256_shuffle_epi8(tables, (__m256i)x);
}

static inline Ints ints_multiply_pairs(Ints w, Ints a) {
    return (Ints)_mm256_maddubs_epi16((__m256i)w, (__m256i)a);
}

static inline Ints ints_add_pairs(Ints x, int16_t weight) {
    return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(weight));
}

#include "kernels/quant/kernel_body.h"

const QuantKernel *quant_kernel_avx2(void) {
    static const QuantKernel kernel = QUANT_KERNEL;
    return &kernel;
}
#endif
