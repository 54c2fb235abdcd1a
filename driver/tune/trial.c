#include "driver/tune/trial.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/compare.h"
#include "base/random.h"
#include "base/text.h"
#include "formats/tuning.h"
#include "launcher/run/parallel_job.h"

#define MIN_SAMPLE_SECONDS 1e-4

enum { COLD_BYTES = 64 << 20, MAX_COPIES = 256 };

Gemm problem_gemm(const GemmProblem *p) {
    const int64_t m = p->sizes[GEMM_M], n = p->sizes[GEMM_N], k = p->sizes[GEMM_K];
    bool a_turned = p->spec == SPEC_KM_KN, b_turned = p->spec == SPEC_MK_NK;
    return (Gemm){.batch = {.dtype = DTYPE_F32, .rank = 1, .dims = {p->batch}},
                  .batch_strides = {[GEMM_A] = {m * k}, [GEMM_B] = {k * n}, [GEMM_C] = {m * n}},
                  .a_rows = {{.dtype = DTYPE_F32, .rank = 1, .dims = {m}}, {a_turned ? 1 : k}},
                  .a_depth = {{.dtype = DTYPE_F32, .rank = 1, .dims = {k}}, {a_turned ? m : 1}},
                  .n = n,
                  .b_step = b_turned ? 1 : n,
                  .b_column = b_turned ? k : 1,
                  .c_row = n};
}

static uint64_t scramble(uint64_t x) { return random_next(&x); }

static Status allocate(Arena *a, const GemmProblem *p, int64_t n_floats, float **out) {
    *out = arena_try_bulk(a, (size_t)n_floats * sizeof(float));
    if (*out) return STATUS_OK;
    return FAIL(a->cx, STATUS_FAILED, NO_LOC, "%s: no memory for %s", problem_sizes_text(a, p),
                bytes_text(a, (double)n_floats * sizeof(float)));
}

/* From -3 to 3: a sum of MAX_TUNED_SIZE products stays below 2^24. */
static Status make_operand(Arena *a, const GemmProblem *p, int64_t n, uint64_t seed, float **out) {
    TRY(allocate(a, p, n, out));
    for (int64_t i = 0; i < n; i++) (*out)[i] = (float)(scramble(seed + (uint64_t)i) % 7) - 3;
    return STATUS_OK;
}

static Status pack_weights(Arena *a, Trial *t) {
    Gemm *g = &t->gemm;
    const GemmProblem *p = &t->problem;
    View b = {{.dtype = DTYPE_F32, .rank = 3, .dims = {p->batch, p->sizes[GEMM_K], g->n}},
              {g->batch_strides[GEMM_B][0], g->b_step, g->b_column}};
    Type packed;
    Job job = gemm_pack_job(a, &b, 1, &packed);
    t->packed_floats = type_elements(&packed);
    t->n_copies = min_i64(MAX_COPIES, ceil_div(COLD_BYTES, type_bytes(&packed)));
    TRY(allocate(a, p, t->n_copies * t->packed_floats, &t->packed));
    for (int64_t i = 0; i < t->n_copies; i++)
        job_run(&job, (Work){.data = (void *[]){t->b, t->packed + i * t->packed_floats}});
    g->b_packed = true;
    g->batch_strides[GEMM_B][0] = packed.dims[1];
    return STATUS_OK;
}

Status trial_new(Arena *a, const GemmProblem *p, int threads, Trial *out) {
    *out = (Trial){.problem = *p,
                   .gemm = problem_gemm(p),
                   .target = {.threads = threads},
                   .work = arena_child(a),
                   .call = arena_child(a)};
    const Gemm *g = &out->gemm;
    TRY(make_operand(a, p, p->batch * g->batch_strides[GEMM_A][0], 0, &out->a));
    TRY(make_operand(a, p, p->batch * g->batch_strides[GEMM_B][0], UINT32_MAX, &out->b));
    TRY(allocate(a, p, p->batch * g->batch_strides[GEMM_C][0], &out->c));
    return p->packed ? pack_weights(a, out) : STATUS_OK;
}

Status trial_configure(Trial *t, const GemmConfig *config) {
    arena_reset(t->work);
    t->config = *config;
    t->job = gemm_job(t->work, &t->target, &t->gemm, config);
    t->scratch_stride = (size_t)round_up((int64_t)t->job.scratch_bytes + 1, 4096);
    size_t bytes = t->scratch_stride * (size_t)t->target.threads;
    float *scratch;
    TRY(allocate(t->work, &t->problem, (int64_t)(bytes / sizeof(float)), &scratch));
    t->scratch = scratch;
    return STATUS_OK;
}

void trial_run(Trial *t) {
    float *b = t->packed ? t->packed + t->turn++ % t->n_copies * t->packed_floats : t->b;
    Job job = t->job;
    if (t->problem.mode != MODE_STATIC) {
        arena_reset(t->call);
        job = gemm_job(t->call, &t->target, &t->gemm, &t->config);
    }
    Work work = {.data = (void *[GEMM_OPERANDS]){t->a, b, [GEMM_C] = t->c}, .scratch = t->scratch};
    job_run_parallel(&job, work, t->target.threads, t->scratch_stride);
}

/* The sum over i < n of x[i * stride] * scramble(seed + i), modulo 2^64. */
static uint64_t weighted_sum(const float *x, int64_t stride, int64_t n, uint64_t seed) {
    uint64_t sum = 0;
    for (int64_t i = 0; i < n; i++)
        sum += (uint64_t)(int64_t)x[i * stride] * scramble(seed + (uint64_t)i);
    return sum;
}

/* Freivalds's test, in integers: u C v = (u A) (B v) for pseudo-random vectors u and v. It reads
 * each element once, and a wrong one all but certainly breaks the equality. */
bool trial_is_right(Trial *t, void (*multiply)(Trial *)) {
    const Gemm g = problem_gemm(&t->problem);
    const int64_t m = t->problem.sizes[GEMM_M], n = g.n, k = t->problem.sizes[GEMM_K];
    const int64_t batch = t->problem.batch;
    for (int64_t i = 0; i < batch * m * n; i++) t->c[i] = NAN;
    multiply(t);
    for (int64_t i = 0; i < batch * m * n; i++)
        if (!(fabsf(t->c[i]) < 0x1p24F) || t->c[i] != (float)(int32_t)t->c[i]) return false;
    for (int64_t matrix = 0; matrix < batch; matrix++) {
        const float *a = t->a + matrix * m * k, *b = t->b + matrix * k * n;
        uint64_t difference = 0;
        for (int64_t i = 0; i < m; i++)
            difference +=
                scramble((uint64_t)i) * weighted_sum(t->c + (matrix * m + i) * n, 1, n, UINT32_MAX);
        for (int64_t p = 0; p < k; p++)
            difference -= weighted_sum(a + p * g.a_depth.strides[0], g.a_rows.strides[0], m, 0) *
                          weighted_sum(b + p * g.b_step, g.b_column, n, UINT32_MAX);
        if (difference) return false;
    }
    return true;
}

static double seconds_for(Trial *t, void (*multiply)(Trial *), int64_t n_calls) {
    double start = clock_ms();
    for (int64_t i = 0; i < n_calls; i++) multiply(t);
    return (clock_ms() - start) / 1e3;
}

double trial_gflops(Trial *t, void (*multiply)(Trial *), int n_samples) {
    double samples[MAX_SAMPLES];
    int64_t n_calls = 1;
    while ((samples[0] = seconds_for(t, multiply, n_calls)) < MIN_SAMPLE_SECONDS) n_calls *= 2;
    for (int i = 1; i < n_samples; i++) samples[i] = seconds_for(t, multiply, n_calls);
    qsort(samples, (size_t)n_samples, sizeof *samples, compare_f64);
    double flops =
        2 * (double)t->problem.batch * (double)dims_product(t->problem.sizes, 0, GEMM_AXES);
    return flops * (double)n_calls / samples[n_samples / 2] * 1e-9;
}
