/* The vector loops, written once for every instruction set. For f32 it follows a
 * kernels/simd/math_*.h. For f64 it has only the functions that are exact, and needs their calls.
 */
#pragma once

#include "base/text.h"
#include "kernels/simd/loops.h"

/* The tail goes through the same code as the body, so that an element's result does not depend on
 * where a split puts it. */
static inline __attribute__((always_inline)) bool
map_vectors(int64_t n, Real *out, const void *const *in, int arity, Vec (*f)(Vec, Vec, Vec)) {
    const Real *a = in[0], *b = in[arity > 1], *c = in[arity - 1];
    int64_t i = 0;
#pragma GCC unroll 2
    for (; i + LANES <= n; i += LANES)
        vec_store(out + i, f(vec_load(a + i), vec_load(b + i), vec_load(c + i)));
    if (i == n) return true;
    int rest = (int)(n - i);
    Vec last = f(vec_load_filled(a + i, rest, 1), vec_load_filled(b + i, rest, 1),
                 vec_load_filled(c + i, rest, 1));
    vec_store_first(out + i, last, rest);
    return true;
}

/* Unlike the instructions, these give NaN whichever operand is NaN. */
static inline Vec vec_max_or_nan(Vec a, Vec b) { return vec_keep_nan(a, vec_max(a, b)); }

static inline Vec vec_min_or_nan(Vec a, Vec b) { return vec_keep_nan(a, vec_min(a, b)); }

#define EXACT_FUNCTIONS(F)                                                                         \
    F(Add, 2, a + b)                                                                               \
    F(Sub, 2, a - b)                                                                               \
    F(Mul, 2, (a) * (b))                                                                           \
    F(Div, 2, a / b)                                                                               \
    F(Max, 2, vec_max_or_nan(a, b))                                                                \
    F(Min, 2, vec_min_or_nan(a, b))                                                                \
    F(Clip, 3, vec_min_or_nan(vec_max_or_nan(a, b), c))                                            \
    F(Floor, 1, vec_floor(a))                                                                      \
    F(Ceil, 1, vec_ceil(a))                                                                        \
    F(Round, 1, vec_round(a))                                                                      \
    F(Sqrt, 1, vec_sqrt(a))                                                                        \
    F(Neg, 1, -a)                                                                                  \
    F(Reciprocal, 1, vec_splat(1) / a)                                                             \
    F(Relu, 1, vec_max(vec_splat(0), a))

#define CURVES(F)                                                                                  \
    F(Exp, 1, vec_exp(a))                                                                          \
    F(Erf, 1, vec_erf(a))                                                                          \
    F(Tanh, 1, vec_tanh(a))                                                                        \
    F(Sigmoid, 1, vec_sigmoid(a))                                                                  \
    F(Swish, 1, vec_silu(a))                                                                       \
    F(GeluTanh, 1, vec_gelu_tanh(a))

#define DEFINE_LOOP(name, arity, expression)                                                       \
    static inline Vec apply_##name(Vec a, Vec b, Vec c) { return (void)b, (void)c, expression; }   \
    static bool loop_##name(int64_t n, void *out, const void *const *in) {                         \
        return map_vectors(n, out, in, arity, apply_##name);                                       \
    }
EXACT_FUNCTIONS(DEFINE_LOOP)

#define TABLE_ROW(name, arity, expression) {#name, loop_##name},

#ifdef REAL_IS_DOUBLE
#define TABLE_ROWS EXACT_FUNCTIONS(TABLE_ROW)
#else
#define TABLE_ROWS                                                                                 \
    {"Gelu", loop_gelu}, {"Where", loop_where},                                                    \
        COMPARISONS(TABLE_ROW) CURVES(TABLE_ROW) EXACT_FUNCTIONS(TABLE_ROW)

CURVES(DEFINE_LOOP)

/* The compiler vectorises these and the next. */
#define COMPARISONS(F)                                                                             \
    F(Less, 2, a[i] < b[i])                                                                        \
    F(LessOrEqual, 2, a[i] <= b[i])                                                                \
    F(Greater, 2, a[i] > b[i])                                                                     \
    F(GreaterOrEqual, 2, a[i] >= b[i])

#define DEFINE_COMPARISON(name, arity, expression)                                                 \
    static bool loop_##name(int64_t n, void *out, const void *const *in) {                         \
        const float *a = in[0], *b = in[1];                                                        \
        for (int64_t i = 0; i < n; i++) ((uint8_t *)out)[i] = expression;                          \
        return true;                                                                               \
    }
COMPARISONS(DEFINE_COMPARISON)

/* For any elements of four bytes. */
static bool loop_where(int64_t n, void *out, const void *const *in) {
    const uint8_t *condition = in[0];
    const uint32_t *x = in[1], *y = in[2];
    for (int64_t i = 0; i < n; i++) {
        const uint32_t a = x[i], b = y[i];
        ((uint32_t *)out)[i] = condition[i] ? a : b;
    }
    return true;
}

static inline Vec apply_tail(Vec a, Vec b, Vec c) {
    return (void)b, (void)c, vec_log2_normal_tail(a);
}

static inline Vec apply_from_tail(Vec a, Vec b, Vec c) { return (void)c, vec_gelu_from_tail(a, b); }

/* In two passes: as one, the chain of dependent operations is longer than a core looks ahead. */
static bool loop_gelu(int64_t n, void *out, const void *const *in) {
    _Alignas(Vec) float tails[512];
    for (int64_t i = 0; i < n; i += COUNT_OF(tails)) {
        const void *operands[] = {(const float *)in[0] + i, tails};
        int64_t count = min_i64(COUNT_OF(tails), n - i);
        map_vectors(count, tails, operands, 1, apply_tail);
        map_vectors(count, (float *)out + i, operands, 2, apply_from_tail);
    }
    return true;
}
#endif

static Loop find_loop(const char *function) {
    static const struct {
        const char *name;
        Loop loop;
    } loops[] = {TABLE_ROWS};
    for (int i = 0; i < COUNT_OF(loops); i++)
        if (same_text(loops[i].name, function)) return loops[i].loop;
    return NULL;
}
