#include "kernels/rows.h"

#include <math.h>

#include "kernels/cpu.h"

static float largest(const float *x, int64_t n) {
    float top = -INFINITY;
    for (int64_t i = 0; i < n; i++) top = x[i] > top ? x[i] : top;
    return top;
}

static float exponentials(const float *x, int64_t n, float shift, float *y) {
    double total = 0;
    for (int64_t i = 0; i < n; i++) total += y[i] = expf(x[i] - shift);
    return (float)total;
}

static float sum(const float *x, int64_t n) {
    double total = 0;
    for (int64_t i = 0; i < n; i++) total += x[i];
    return (float)total;
}

static float squares(const float *x, int64_t n, float centre) {
    double total = 0;
    for (int64_t i = 0; i < n; i++) total += (x[i] - centre) * (x[i] - centre);
    return (float)total;
}

static void affine(const float *x, int64_t n, float centre, float factor, const float *scale,
                   const float *bias, float *y) {
    for (int64_t i = 0; i < n; i++)
        y[i] = (x[i] - centre) * factor * (scale ? scale[i] : 1) + (bias ? bias[i] : 0);
}

const RowPasses *row_passes(void) {
    static const RowPasses portable = {largest, exponentials, sum, squares, affine};
    return cpu_has(ISA_AVX2) ? row_passes_avx2() : &portable;
}

/* A long row is summed in stretches, and those in double, so that its error stays that of one. */
enum { STRETCH = 2048 };

typedef struct {
    const RowPasses *passes;
    int64_t length;
    bool logarithm, rms;
    float epsilon;
    Blocks blocks;
} Rows;

static bool run_softmax(const void *params, const Work *w) {
    const Rows *p = params;
    int64_t n = p->length;
    for (int64_t row = block_begin(p->blocks, w); row < block_end(p->blocks, w); row++) {
        const float *x = (const float *)w->data[0] + row * n;
        float *y = (float *)w->data[1] + row * n, top = p->passes->largest(x, n);
        double total = 0;
        for (int64_t i = 0; i < n; i += STRETCH)
            total += p->passes->exponentials(x + i, min_i64(STRETCH, n - i), top, y + i);
        if (p->logarithm) {
            float log_total = (float)log(total);
            for (int64_t i = 0; i < n; i++) y[i] = x[i] - top - log_total;
        } else {
            p->passes->affine(y, n, 0, (float)(1 / total), NULL, NULL, y);
        }
    }
    return true;
}

Job softmax_job(Arena *a, int64_t n_rows, int64_t length, bool logarithm) {
    Rows *p = NEW(a, Rows);
    *p = (Rows){row_passes(), length, .logarithm = logarithm, .blocks = blocks_of(n_rows, length)};
    return (Job){run_softmax, p, blocks_count(p->blocks), 0};
}

/* The variance takes a pass of its own, since E[x^2] - E[x]^2 cancels when the mean is large. */
static bool run_layer_norm(const void *params, const Work *w) {
    const Rows *p = params;
    int64_t n = p->length;
    for (int64_t row = block_begin(p->blocks, w); row < block_end(p->blocks, w); row++) {
        const float *x = (const float *)w->data[0] + row * n;
        double total = 0, spread = 0;
        for (int64_t i = 0; i < n && !p->rms; i += STRETCH)
            total += p->passes->sum(x + i, min_i64(STRETCH, n - i));
        float mean = (float)total / (float)n;
        for (int64_t i = 0; i < n; i += STRETCH)
            spread += p->passes->squares(x + i, min_i64(STRETCH, n - i), mean);
        float factor = 1 / sqrtf((float)spread / (float)n + p->epsilon);
        p->passes->affine(x, n, mean, factor, w->data[1], w->data[2],
                          (float *)w->data[3] + row * n);
    }
    return true;
}

Job layer_norm_job(Arena *a, int64_t n_rows, int64_t length, float epsilon, bool rms) {
    Rows *p = NEW(a, Rows);
    *p = (Rows){row_passes(), length, .rms = rms, epsilon, blocks_of(n_rows, length)};
    return (Job){run_layer_norm, p, blocks_count(p->blocks), 0};
}
