#include "kernels/optimiser.h"

#include <float.h>
#include <tgmath.h>

static const double BETA_1 = 0.9, BETA_2 = 0.999, EPSILON = 1e-8, WEIGHT_DECAY = 0.01;

/* The moments of a row that no batch looks up decay towards subnormal numbers, on which processors
 * are many times slower. So they are flushed to zero. */
#define DEFINE_OPTIMISERS(T, SMALLEST)                                                             \
    static void sgd_##T(const Update *u, T *restrict w, const T *restrict g, int64_t n) {          \
        const T rate = (T)(u->rate * u->gradient_scale);                                           \
        for (int64_t i = 0; i < n; i++) w[i] -= rate * g[i];                                       \
    }                                                                                              \
                                                                                                   \
    static void adamw_##T(const Update *u, T *restrict w, T *restrict m, T *restrict v,            \
                          const T *restrict g, int64_t n) {                                        \
        const T scale = (T)u->gradient_scale, kept = (T)(1 - u->rate * WEIGHT_DECAY);              \
        const T rate = (T)(u->rate / (1 - pow(BETA_1, (double)u->step)));                          \
        const T unbias = (T)(1 / sqrt(1 - pow(BETA_2, (double)u->step)));                          \
        for (int64_t i = 0; i < n; i++) {                                                          \
            T slope = g[i] * scale;                                                                \
            T mean = (T)BETA_1 * m[i] + (T)(1 - BETA_1) * slope;                                   \
            T square = (T)BETA_2 * v[i] + (T)(1 - BETA_2) * slope * slope;                         \
            w[i] = w[i] * kept - rate * mean / (sqrt(square) * unbias + (T)EPSILON);               \
            m[i] = fabs(mean) < (SMALLEST) ? 0 : mean;                                             \
            v[i] = square < (SMALLEST) ? 0 : square;                                               \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    static void apply_##T(const Update *u, void *const *state, const T *g, int64_t at,             \
                          int64_t n) {                                                             \
        if (u->optimiser == OPTIMISER_SGD)                                                         \
            sgd_##T(u, (T *)state[0] + at, g + at, n);                                             \
        else                                                                                       \
            adamw_##T(u, (T *)state[0] + at, (T *)state[1] + at, (T *)state[2] + at, g + at, n);   \
    }

DEFINE_OPTIMISERS(float, FLT_MIN / FLT_EPSILON)  /* NOLINT(bugprone-macro-parentheses) */
DEFINE_OPTIMISERS(double, DBL_MIN / DBL_EPSILON) /* NOLINT(bugprone-macro-parentheses) */

void optimiser_apply(const Update *u, DType dtype, void *const *state, const void *gradient,
                     int64_t begin, int64_t end) {
    if (dtype == DTYPE_F32)
        apply_float(u, state, gradient, begin, end - begin);
    else
        apply_double(u, state, gradient, begin, end - begin);
}

double sum_of_squares(DType dtype, const void *values, int64_t begin, int64_t end) {
    enum { LANES = 8 }; /* Sums that do not wait for each other. */
    double sums[LANES] = {0}, total = 0;
    for (int64_t i = begin; i < end; i++) {
        double x = dtype == DTYPE_F32 ? ((const float *)values)[i] : ((const double *)values)[i];
        sums[(uint64_t)i % LANES] += x * x;
    }
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    return total;
}
