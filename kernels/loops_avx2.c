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

static bool widen_f16(int64_t n, void *out, const void *const *in) {
    const uint16_t *from = in[0];
    float *to = out;
    int64_t i = 0;
    for (; i + 8 <= n; i += 8)
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from + i))));
    for (; i < n; i++) to[i] = _cvtsh_ss(from[i]);
    return true;
}

static bool narrow_f16(int64_t n, void *out, const void *const *in) {
    const float *from = in[0];
    uint16_t *to = out;
    int64_t i = 0;
    for (; i + 8 <= n; i += 8)
        _mm_storeu_si128((void *)(to + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
    for (; i < n; i++) to[i] = _cvtss_sh(from[i], _MM_FROUND_TO_NEAREST_INT);
    return true;
}

Loop conversion_loop_avx2(DType from, DType to) {
    if (from == DTYPE_F16 && to == DTYPE_F32) return widen_f16;
    return from == DTYPE_F32 && to == DTYPE_F16 ? narrow_f16 : NULL;
}

#else

Loop float_loop_avx2(const char *function) { return (void)function, NULL; }
Loop conversion_loop_avx2(DType from, DType to) { return (void)from, (void)to, NULL; }

#endif
