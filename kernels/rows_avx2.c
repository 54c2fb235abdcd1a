#include "kernels/rows.h"

#ifdef __AVX2__

#include <math.h>

#include "kernels/math_avx2.h"

#define SPECIALISED static inline __attribute__((always_inline))

/* Four running results hide the latency of `step`. Lanes past the end hold `neutral`. */
SPECIALISED __m256 fold(const float *x, int64_t n, float start, float neutral, __m256 centre,
                        __m256 (*step)(__m256, __m256), __m256 (*join)(__m256, __m256)) {
    __m256 a = splat8(start), b = a, c = a, d = a;
    int64_t i = 0;
    for (; i + 32 <= n; i += 32) {
        a = step(a, _mm256_loadu_ps(x + i) - centre);
        b = step(b, _mm256_loadu_ps(x + i + 8) - centre);
        c = step(c, _mm256_loadu_ps(x + i + 16) - centre);
        d = step(d, _mm256_loadu_ps(x + i + 24) - centre);
    }
    for (; i + 8 <= n; i += 8) a = step(a, _mm256_loadu_ps(x + i) - centre);
    if (i < n) b = step(b, load_first8(x + i, n - i, neutral) - centre);
    return join(join(a, b), join(c, d));
}

static inline __m256 add(__m256 a, __m256 b) { return a + b; }
static inline __m256 add_square(__m256 a, __m256 b) { return _mm256_fmadd_ps(b, b, a); }
static inline __m256 larger(__m256 a, __m256 b) { return _mm256_max_ps(b, a); }

static float largest(const float *x, int64_t n) {
    return max_of8(fold(x, n, -INFINITY, -INFINITY, splat8(0), larger, larger));
}

static float sum(const float *x, int64_t n) {
    return sum_of8(fold(x, n, 0, 0, splat8(0), add, add));
}

static float squares(const float *x, int64_t n, float centre) {
    return sum_of8(fold(x, n, 0, centre, splat8(centre), add_square, add));
}

static float exponentials(const float *x, int64_t n, float shift, float *y) {
    __m256 total = splat8(0);
    int64_t i = 0;
    for (; i + 8 <= n; i += 8) {
        __m256 e = exp_negative8(_mm256_loadu_ps(x + i) - shift);
        _mm256_storeu_ps(y + i, e);
        total += e;
    }
    if (i < n) {
        __m256 e = exp_negative8(load_first8(x + i, n - i, -INFINITY) - shift);
        store_first8(y + i, e, n - i);
        total += e;
    }
    return sum_of8(total);
}

static void affine(const float *x, int64_t n, float centre, float factor, const float *scale,
                   const float *bias, float *y) {
    int64_t i = 0;
    for (; i + 8 <= n; i += 8) {
        __m256 value = (_mm256_loadu_ps(x + i) - centre) * factor;
        if (scale) value *= _mm256_loadu_ps(scale + i);
        if (bias) value += _mm256_loadu_ps(bias + i);
        _mm256_storeu_ps(y + i, value);
    }
    for (; i < n; i++)
        y[i] = (x[i] - centre) * factor * (scale ? scale[i] : 1) + (bias ? bias[i] : 0);
}

const RowPasses *row_passes_avx2(void) {
    static const RowPasses passes = {largest, exponentials, sum, squares, affine};
    return &passes;
}

#else

const RowPasses *row_passes_avx2(void) { return NULL; }

#endif
