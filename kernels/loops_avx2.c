#include "kernels/loops_avx2.h"

#ifdef __AVX2__

#include "base/text.h"
#include "kernels/math_avx2.h"

/* The tail goes through the same code as the body, so that an element's result does not depend on
 * where a split puts it. */
static inline __attribute__((always_inline)) bool
map8(int64_t n, float *out, const void *const *in, int arity, __m256 (*f)(__m256, __m256, __m256)) {
    const float *a = in[0], *b = in[arity > 1], *c = in[arity - 1];
    int64_t i = 0;
#pragma GCC unroll 2
    for (; i + 8 <= n; i += 8)
        _mm256_storeu_ps(out + i,
                         f(_mm256_loadu_ps(a + i), _mm256_loadu_ps(b + i), _mm256_loadu_ps(c + i)));
    if (i == n) return true;
    n -= i;
    store_first8(out + i,
                 f(load_first8(a + i, n, 1), load_first8(b + i, n, 1), load_first8(c + i, n, 1)),
                 n);
    return true;
}

/* Unlike the instructions, these give NaN whichever operand is NaN. */
static inline __m256 max8(__m256 a, __m256 b) {
    return _mm256_blendv_ps(_mm256_max_ps(a, b), a, _mm256_cmp_ps(a, a, _CMP_UNORD_Q));
}

static inline __m256 min8(__m256 a, __m256 b) {
    return _mm256_blendv_ps(_mm256_min_ps(a, b), a, _mm256_cmp_ps(a, a, _CMP_UNORD_Q));
}

#define FLOAT_FUNCTIONS(F)                                                                         \
    F(Add, 2, a + b)                                                                               \
    F(Sub, 2, a - b)                                                                               \
    F(Mul, 2, (a) * (b))                                                                           \
    F(Div, 2, a / b)                                                                               \
    F(Max, 2, max8(a, b))                                                                          \
    F(Min, 2, min8(a, b))                                                                          \
    F(Clip, 3, min8(max8(a, b), c))                                                                \
    F(Floor, 1, _mm256_floor_ps(a))                                                                \
    F(Ceil, 1, _mm256_ceil_ps(a))                                                                  \
    F(Round, 1, _mm256_round_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC))                 \
    F(Sqrt, 1, _mm256_sqrt_ps(a))                                                                  \
    F(Exp, 1, exp8(a))                                                                             \
    F(Erf, 1, erf8(a))                                                                             \
    F(Tanh, 1, tanh8(a))                                                                           \
    F(Sigmoid, 1, sigmoid8(a))                                                                     \
    F(Relu, 1, relu8(a))                                                                           \
    F(Swish, 1, silu8(a))                                                                          \
    F(GeluTanh, 1, gelu_tanh8(a))

#define DEFINE_LOOP(name, arity, expression)                                                       \
    static inline __m256 apply_##name(__m256 a, __m256 b, __m256 c) {                              \
        return (void)b, (void)c, expression;                                                       \
    }                                                                                              \
    static bool loop_##name(int64_t n, void *out, const void *const *in) {                         \
        return map8(n, out, in, arity, apply_##name);                                              \
    }
FLOAT_FUNCTIONS(DEFINE_LOOP)

static inline __m256 apply_tail(__m256 a, __m256 b, __m256 c) {
    return (void)b, (void)c, log2_normal_tail8(a);
}

static inline __m256 apply_from_tail(__m256 a, __m256 b, __m256 c) {
    return (void)c, gelu_from_tail8(a, b);
}

/* In two passes: as one, the chain of dependent operations is longer than a core looks ahead. */
static bool loop_gelu(int64_t n, void *out, const void *const *in) {
    _Alignas(32) float tails[512];
    for (int64_t i = 0; i < n; i += COUNT_OF(tails)) {
        const void *operands[] = {(const float *)in[0] + i, tails};
        int64_t count = min_i64(COUNT_OF(tails), n - i);
        map8(count, tails, operands, 1, apply_tail);
        map8(count, (float *)out + i, operands, 2, apply_from_tail);
    }
    return true;
}

Loop float_loop_avx2(const char *function) {
#define TABLE_ROW(name, arity, expression) {#name, loop_##name},
    static const struct {
        const char *name;
        Loop loop;
    } loops[] = {{"Gelu", loop_gelu}, FLOAT_FUNCTIONS(TABLE_ROW)};
    for (int i = 0; i < COUNT_OF(loops); i++)
        if (same_text(loops[i].name, function)) return loops[i].loop;
    return NULL;
}

/* Eight elements of each type, read as floats and written from them. */
static inline __m256 load_F32(const void *p) { return _mm256_loadu_ps(p); }
static inline __m256 load_F16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
static inline __m256 load_I32(const void *p) { return _mm256_cvtepi32_ps(_mm256_loadu_si256(p)); }

static inline __m256 load_I8(const void *p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(p)));
}

static inline __m256 load_U8(const void *p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(p)));
}

/* The instruction gives INT32_MIN for NaN, and for overflow in either direction. */
static inline __m256i saturated_i32(__m256 x) {
    __m256 too_large = _mm256_cmp_ps(x, splat8(0x1p31F), _CMP_GE_OQ);
    __m256i truncated = _mm256_cvttps_epi32(_mm256_and_ps(x, _mm256_cmp_ps(x, x, _CMP_ORD_Q)));
    return _mm256_xor_si256(truncated, _mm256_castps_si256(too_large));
}

static inline __m128i saturated_i16(__m256 x) {
    __m256i wide = saturated_i32(x);
    return _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}

static inline void store_F32(void *p, __m256 x) { _mm256_storeu_ps(p, x); }
static inline void store_I32(void *p, __m256 x) { _mm256_storeu_si256(p, saturated_i32(x)); }

static inline void store_F16(void *p, __m256 x) {
    _mm_storeu_si128(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

static inline void store_I8(void *p, __m256 x) {
    _mm_storeu_si64(p, _mm_packs_epi16(saturated_i16(x), _mm_setzero_si128()));
}

static inline void store_U8(void *p, __m256 x) {
    _mm_storeu_si64(p, _mm_packus_epi16(saturated_i16(x), _mm_setzero_si128()));
}

static inline __attribute__((always_inline)) bool convert8(int64_t n, char *to, int to_size,
                                                           const char *from, int from_size,
                                                           __m256 (*load)(const void *),
                                                           void (*store)(void *, __m256)) {
    for (; n >= 8; n -= 8, from += 8 * from_size, to += 8 * to_size) store(to, load(from));
    if (n == 0) return true;
    char rest[32] = {0};
    memcpy(rest, from, (size_t)(n * from_size));
    store(rest, load(rest));
    memcpy(to, rest, (size_t)(n * to_size));
    return true;
}

/* Those that 16-bit and quantised models spend their time in. */
#define CONVERSIONS(F)                                                                             \
    F(F16, 2, F32, 4)                                                                              \
    F(I32, 4, F32, 4)                                                                              \
    F(I8, 1, F32, 4)                                                                               \
    F(U8, 1, F32, 4) F(F32, 4, F16, 2) F(F32, 4, I32, 4) F(F32, 4, I8, 1) F(F32, 4, U8, 1)

#define DEFINE_CONVERSION(from, from_size, to, to_size)                                            \
    static bool from##_to_##to(int64_t n, void *out, const void *const *in) {                      \
        return convert8(n, out, to_size, in[0], from_size, load_##from, store_##to);               \
    }
CONVERSIONS(DEFINE_CONVERSION)

Loop conversion_loop_avx2(DType from, DType to) {
#define TABLE_ENTRY(from, from_size, to, to_size) [DTYPE_##from][DTYPE_##to] = from##_to_##to,
    static const Loop loops[DTYPE_END][DTYPE_END] = {CONVERSIONS(TABLE_ENTRY)};
    return loops[from][to];
}

#else

Loop float_loop_avx2(const char *function) { return (void)function, NULL; }
Loop conversion_loop_avx2(DType from, DType to) { return (void)from, (void)to, NULL; }

#endif
