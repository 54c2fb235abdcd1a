/* Checks an IntegerKernel, inside its jobs, against plain loops. */
#pragma once

#include "unit.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/integer/integer_gemm.h"

/* Each buffer is allocated alone, so that a sanitiser sees any access beyond it. */
typedef struct {
    void *at[24];
    int n;
} Buffers;

static void *new_buffer(Buffers *all, int64_t bytes) {
    assert_true(all->n < COUNT_OF(all->at));
    return all->at[all->n++] = calloc((size_t)max_i64(bytes, 1), 1);
}

/* A third of the arrays have only the extreme values, which saturate the narrower instructions. */
static uint8_t *random_bytes(Buffers *all, uint64_t *seed, DType dtype, int64_t n) {
    uint8_t *bytes = new_buffer(all, n);
    const bool extreme = random_below(seed, 3) == 0;
    for (int64_t i = 0; i < n; i++)
        bytes[i] = !extreme ? (uint8_t)random_below(seed, 256)
                            : (random_below(seed, 4) ? 0xff : 0) ^ (dtype == DTYPE_I8 ? 0x7f : 0);
    return bytes;
}

static float *random_floats(Buffers *all, uint64_t *seed, int64_t n, float size) {
    float *floats = new_buffer(all, 4 * n);
    for (int64_t i = 0; i < n; i++) floats[i] = size * random_float(seed);
    return floats;
}

static void run_blocks(Job job, void *const *data) {
    void *scratch = aligned_alloc(64, (size_t)round_up((int64_t)job.scratch_bytes + 1, 64));
    for (int64_t block = job.n_blocks - 1; block >= 0; block--)
        assert_true(job.run(job.params, &(Work){.data = data, .block = block, .scratch = scratch}));
    free(scratch);
}

static int32_t plain_quantised(float x, float scale, DType dtype, const void *zero) {
    const double lowest = dtype == DTYPE_I8 ? -128 : 0;
    const float steps = rintf(x / scale);
    return (int32_t)fmin(fmax((double)steps + byte_value(dtype, zero), lowest), lowest + 255);
}

static bool negate(int64_t n, void *out, const void *const *in) {
    for (int64_t i = 0; i < n; i++) ((float *)out)[i] = -((const float *)in[0])[i];
    return true;
}

/* A convolution along one axis, with padding before: a matrix product if it has one tap. */
typedef struct {
    int64_t m, n, taps, channels, before;
    bool depthwise;
    IntegerGemm job;
    Activation activation;
    const uint8_t *a, *b;
    void *data[INTEGER_OPERANDS];
} Trial;

static int32_t plain_sum(const Trial *t, int64_t i, int64_t j) {
    const uint8_t *a_zero = t->data[INTEGER_A_ZERO], *b_zeros = t->data[INTEGER_B_ZERO];
    const int64_t inputs = t->depthwise ? 1 : t->channels;
    int32_t sum = t->data[INTEGER_OFFSET] ? ((int32_t *)t->data[INTEGER_OFFSET])[j] : 0;
    for (int64_t tap = max_i64(0, t->before - i); tap < t->taps; tap++)
        for (int64_t p = 0; p < inputs; p++) {
            const uint8_t *x = t->a + (i + tap - t->before) * t->channels + (t->depthwise ? j : p);
            const uint8_t *w = t->b + (tap * inputs + p) * t->n + j;
            sum +=
                (byte_value(t->job.a_type, x) - (a_zero ? byte_value(t->job.a_type, a_zero) : 0)) *
                (byte_value(t->job.b_type, w) -
                 (b_zeros ? byte_value(t->job.b_type, b_zeros + j) : 0));
        }
    return sum;
}

static void check_element(const Trial *t, int64_t i, int64_t j) {
    const float *scale = t->data[GEMM_SCALE], *bias = t->data[GEMM_BIAS];
    const float *residual = t->data[GEMM_RESIDUAL], *step = t->data[INTEGER_C_SCALE];
    const char *c = (char *)t->data[INTEGER_C] + (i * t->n + j) * dtype_size(t->job.c_type);
    const int32_t sum = plain_sum(t, i, j);
    float x = (float)sum;
    if (scale) x *= scale[j];
    if (bias) x += bias[j];
    if (residual) x += residual[i * t->n + j];
    if (t->activation.clamp) x = fminf(fmaxf(x, -1), 2);
    if (t->activation.function) x = -x;
    if (t->job.c_type == DTYPE_I32)
        assert_int_equal(*(const int32_t *)c, sum);
    else if (t->job.c_type == DTYPE_F32)
        assert_true(*(const float *)c == x);
    else
        assert_int_equal(byte_value(t->job.c_type, c),
                         plain_quantised(x, *step, t->job.c_type, t->data[INTEGER_C_ZERO]));
}

static void choose_operands(Trial *t, Buffers *all, uint64_t *seed) {
    void **data = t->data;
    if (random_below(seed, 4)) data[INTEGER_A_ZERO] = random_bytes(all, seed, t->job.a_type, 1);
    if (random_below(seed, 2)) data[INTEGER_B_ZERO] = random_bytes(all, seed, t->job.b_type, t->n);
    int32_t *offsets = data[INTEGER_OFFSET] =
        random_below(seed, 2) ? new_buffer(all, 4 * t->n) : NULL;
    for (int64_t j = 0; offsets && j < t->n; j++)
        offsets[j] = (int32_t)random_below(seed, 9999) - 5000;
    data[INTEGER_C] = new_buffer(all, t->m * t->n * dtype_size(t->job.c_type));
    if (t->job.c_type == DTYPE_I32) return;
    if (random_below(seed, 4)) data[GEMM_SCALE] = random_floats(all, seed, t->n, 2e-5F);
    if (random_below(seed, 2)) data[GEMM_BIAS] = random_floats(all, seed, t->n, 1);
    if (random_below(seed, 2)) data[GEMM_RESIDUAL] = random_floats(all, seed, t->m * t->n, 1);
    t->activation = (Activation){.clamp = random_below(seed, 2),
                                 .low = -1,
                                 .high = 2,
                                 .function = random_below(seed, 2) ? negate : NULL};
    if (t->job.c_type == DTYPE_F32) return;
    data[INTEGER_C_SCALE] = random_floats(all, seed, 1, 0.05F);
    data[INTEGER_C_ZERO] = random_bytes(all, seed, t->job.c_type, 1);
}

static void run_trial(Arena *arena, Trial *t, Buffers *all, int threads) {
    const int64_t inputs = t->depthwise ? 1 : t->channels, length = t->m + t->taps - 1;
    const Type padded = {t->job.a_type, 2, {length, t->channels}};
    const View a = view_dense(&(Type){t->job.a_type, 2, {length - t->before, t->channels}});
    const View b = view_dense(&(Type){t->job.b_type, 3, {t->taps, inputs, t->n}});
    Type room, packed;
    Job stage =
        integer_stage_job(arena, t->job.kernel, &a, &padded, (int64_t[]){t->before, 0}, &room);
    Job pack = integer_pack_job(arena, t->job.kernel, &b, 0, t->job.run, &packed);
    t->data[GEMM_A] = new_buffer(all, type_bytes(&room));
    t->data[GEMM_B] = new_buffer(all, type_bytes(&packed));
    run_blocks(stage, (void *[]){(void *)t->a, t->data[INTEGER_A_ZERO], t->data[GEMM_A]});
    run_blocks(pack, (void *[]){(void *)t->b, t->data[GEMM_B]});
    const Gemm g = {.a_rows = {{DTYPE_U8, 1, {t->m}}, {t->channels}},
                    .a_depth = {{DTYPE_U8, 2, {t->taps, inputs}}, {t->channels, 1}},
                    .depthwise = t->depthwise,
                    .n = t->n,
                    .c_row = t->n,
                    .activation = t->activation};
    t->job.gemm = &g;
    run_blocks(integer_gemm_job(arena, &(Target){.threads = threads}, &t->job), t->data);
}

static void check_products(Arena *arena, const IntegerKernel *kernel) {
    static const DType types[] = {DTYPE_U8, DTYPE_I8, DTYPE_I32, DTYPE_F32};
    uint64_t seed = 1;
    for (int round = 0; round < 150; round++) {
        Buffers all = {0};
        const bool tall = round % 25 == 1, deep = round % 25 == 2;
        Trial t = {.m = 1 + random_below(&seed, 2 * kernel->mr + 3) + (tall ? 400 : 0),
                   .n = 1 + random_below(&seed, 2 * kernel->nr + 3),
                   .taps = 1 + random_below(&seed, 3),
                   .channels =
                       deep ? 3000 + round : random_below(&seed, 20 + 5 * kernel->steps_at_once),
                   .depthwise = round % 5 == 0,
                   .job = {.kernel = kernel}};
        t.job.a_type = types[random_below(&seed, 2)];
        t.job.b_type = types[random_below(&seed, 2)];
        t.job.c_type = types[random_below(&seed, 4)];
        if (t.depthwise) t.channels = t.n;
        t.before = random_below(&seed, t.taps);
        t.job.run = t.depthwise ? 1 : t.channels * (random_below(&seed, 2) ? t.taps : 1);
        t.a = random_bytes(&all, &seed, t.job.a_type, (t.m + t.taps - 1 - t.before) * t.channels);
        t.b =
            random_bytes(&all, &seed, t.job.b_type, t.taps * (t.depthwise ? 1 : t.channels) * t.n);
        choose_operands(&t, &all, &seed);
        run_trial(arena, &t, &all, 1 + round % 3);
        for (int64_t i = 0; i < t.m * t.n; i++) check_element(&t, i / t.n, i % t.n);
        while (all.n) free(all.at[--all.n]);
    }
}

/* Values at and beside the ties, where a quotient that is one bit off rounds the other way. */
static void check_conversions(const IntegerKernel *kernel) {
    static const float unusual[] = {INFINITY, -INFINITY, NAN, 3e38F, -3e38F, 1e-44F, -0.0F};
    uint64_t seed = 2;
    for (int round = 0; round < 2000; round++) {
        Buffers all = {0};
        const DType dtype = round % 2 ? DTYPE_I8 : DTYPE_U8;
        const int64_t n = 1 + random_below(&seed, 300);
        float *scales = random_floats(&all, &seed, n, ldexpf(1, round % 181 - 90));
        float *x = new_buffer(&all, 4 * n), *back = new_buffer(&all, 4 * n);
        uint8_t *zeros = random_bytes(&all, &seed, dtype, n), *codes = new_buffer(&all, n);
        for (int64_t i = 0; i < n; i++) {
            if (round % 7)
                scales[i] = round % 5 ? fabsf(scales[0]) : scales[0], zeros[i] = zeros[0];
            x[i] = ((float)random_below(&seed, 520) - 260.5F) * scales[i];
            if (i % 3) x[i] = nextafterf(x[i], i % 3 == 1 ? INFINITY : -INFINITY);
            if (i % 50 == 49) x[i] = unusual[random_below(&seed, COUNT_OF(unusual))];
        }
        kernel->quantise[dtype == DTYPE_I8](n, codes, (const void *[]){x, scales, zeros});
        kernel->dequantise[dtype == DTYPE_I8](n, back, (const void *[]){codes, scales, zeros});
        for (int64_t i = 0; i < n; i++) {
            const int32_t code = byte_value(dtype, codes + i);
            assert_int_equal(code, plain_quantised(x[i], scales[i], dtype, zeros + i));
            assert_true(back[i] == (float)(code - byte_value(dtype, zeros + i)) * scales[i]);
        }
        while (all.n) free(all.at[--all.n]);
    }
}

static void check_integer_kernel(void **state, const IntegerKernel *kernel) {
    check_products(&((Ctx *)*state)->arena, kernel);
    check_conversions(kernel);
}
