/* Products and lookups with block-quantised weights, on each instruction set that the CPU has. */
#include "kernels/cpu.h"
#include "tests/unit/quant_checks.h"

static Arena *arena_of(void **state) { return &((Ctx *)*state)->arena; }

static void test_kernels(void **state) {
    Arena *a = arena_of(state);
    check_kernel(a, quant_kernel_portable());
#if defined(__x86_64__)
    if (cpu_has(ISA_AVX2)) check_kernel(a, quant_kernel_avx2());
    if (cpu_has(ISA_AVX512BW)) check_kernel(a, quant_kernel_avx512bw());
    if (cpu_has(ISA_AVX512VNNI)) check_kernel(a, quant_kernel_avx512vnni());
#elif defined(__aarch64__)
    if (cpu_has(ISA_NEON)) check_kernel(a, quant_kernel_neon());
    if (cpu_has(ISA_NEONDOT)) check_kernel(a, quant_kernel_neondot());
#endif
}

/* With AMX, these are its products. */
static void test_many_rows(void **state) {
    Arena *a = arena_child(arena_of(state));
    uint64_t seed = 2;
    for (int i = 0; i < N_SAMPLES; i++, arena_reset(a)) {
        const Sample s = numbered_sample(a, &seed, i, 90, i % 4 ? 200 : 1200);
        const QuantLayout l = quant_layout(&s.weights);
        check_method(a, &seed, quant_method(&l, 100, true), &s,
                     1 + random_below(&seed, i % 2 ? 32 : 100),
                     cpu_has(ISA_AMX) ? BF16_ERROR : F32_ERROR);
    }
}

/* Those that another library has set for the thread. */
static void test_shapes_of_tiles_are_kept(void **state) {
    Arena *a = arena_of(state);
    uint64_t seed = 3;
    const Sample s = sample_of_blocks(a, &seed, quant_formats, RANDOM, 1, 16, 64);
    const QuantLayout l = quant_layout(&s.weights);
    const QuantMethod *method = quant_method(&l, 100, true);
    if (method == &quant_kernel()->int8) skip();
#if defined(__x86_64__)
    const uint8_t theirs[64] = {[0] = 1, [16] = 32, [48] = 5};
    uint8_t after[64];
    __asm__ volatile("ldtilecfg %0" : : "m"(theirs) : "memory");
    check_method(a, &seed, method, &s, 20, BF16_ERROR);
    __asm__ volatile("sttilecfg %0; tilerelease" : "=m"(after) : : "memory");
    assert_memory_equal(after, theirs, sizeof theirs);
#endif
}

/* Rounding to 8 bits errs evenly to both sides, by about a quarter of a last place. */
static void test_rounding_is_small_and_fair(void **state) {
    enum { N = 64, K = 1024 };
    Arena *a = arena_of(state);
    uint64_t seed = 3;
    const Sample s = sample_of_blocks(a, &seed, quant_format_named("q8_0"), RANDOM, 1, N, K);
    const QuantLayout l = quant_layout(&s.weights);
    for (int64_t m = 8; m <= 64; m *= 8) {
        float *x = garbage(a, m * K * 4);
        for (int64_t i = 0; i < m * K; i++) x[i] = random_float(&seed);
        const float *sums = method_product(a, quant_method(&l, m, true), &s, x, m);
        double squares = 0, errors = 0, along = 0;
        for (int64_t i = 0; i < m * N; i++) {
            const double right = plain_dot(x + i / N * K, s.values + i % N * K, K).sum;
            squares += right * right;
            errors += (sums[i] - right) * (sums[i] - right);
            along += (sums[i] - right) * right;
        }
        /* Uniform elements, in 254 steps: the error is 1 / 254 of them. */
        assert_true(sqrt(errors / squares) < 1.1 / 254);
        assert_true(fabs(along / squares) < 5e-4);
    }
}

static void test_tiny_and_huge_rows(void **state) {
    Arena *a = arena_of(state);
    uint64_t seed = 4;
    const Sample s = sample_of_blocks(a, &seed, quant_format_named("q4_1"), RANDOM, 1, 16, 32);
    const float sizes[] = {0, 0x1p-149F, 0x1p-125F, 0x1p-100F, 0x1p110F};
    float x[COUNT_OF(sizes)][32];
    for (int i = 0; i < COUNT_OF(sizes) * 32; i++) x[i / 32][i % 32] = sizes[i / 32];
    const float *sums = method_product(a, &quant_kernel()->int8, &s, (float *)x, COUNT_OF(sizes));
    for (int i = 0; i < COUNT_OF(sizes) * 16; i++) {
        const Dot dot = plain_dot(x[i / 16], s.values + i % 16 * 32, 32);
        assert_true(fabs(sums[i] - dot.sum) <= F32_ERROR * dot.magnitude + 0x1p-110);
    }
}

static bool negate(int64_t n, void *out, const void *const *in) {
    for (int64_t i = 0; i < n; i++) ((float *)out)[i] = -((const float *)in[0])[i];
    return true;
}

static float *random_floats(Arena *a, uint64_t *seed, int64_t n) {
    float *x = garbage(a, n * 4);
    for (int64_t i = 0; i < n; i++) x[i] = random_float(seed);
    return x;
}

static void check_product(Arena *a, uint64_t *seed, const Sample *s, int64_t a_rows,
                          int64_t choices) {
    const int64_t n = s->weights.n, k = s->weights.k, matrices = s->weights.matrices;
    const int64_t m = a_rows * max_i64(1, choices);
    const QuantProduct p = {.weights = s->weights,
                            .m = m,
                            .a_row = k,
                            .residual_row = n + 1,
                            .c_row = n + 2,
                            .int8 = random_below(seed, 3),
                            .choices = choices,
                            .gates = random_below(seed, 3) == 0,
                            .activation = {.clamp = random_below(seed, 4) == 0,
                                           .low = -5,
                                           .high = 20,
                                           .function = random_below(seed, 2) ? negate : NULL}};
    const QuantJobs jobs =
        quant_product_jobs(a, &(Target){.threads = 1 + (int)random_below(seed, 5)}, &p);
    float *x = exact_rows(a, seed, a_rows, k), *c = garbage(a, m * p.c_row * 4);
    float *bias = random_below(seed, 2) ? random_floats(a, seed, matrices * n) : NULL;
    float *residual =
        p.gates || random_below(seed, 2) ? random_floats(a, seed, m * p.residual_row) : NULL;
    int64_t *chosen = NEW_ARRAY(a, int64_t, m);
    const int64_t range = 1 + random_below(seed, 2 * matrices);
    for (int64_t i = 0; choices && i < m; i++) chosen[i] = random_below(seed, range) - matrices;
    void *operands[QUANT_OPERANDS] = {[QUANT_A] = x,
                                      [QUANT_WEIGHTS] = s->packed,
                                      [QUANT_BIAS] = bias,
                                      [QUANT_RESIDUAL] = residual,
                                      [QUANT_CHOICES] = choices ? chosen : NULL,
                                      [QUANT_WORK] = garbage(a, jobs.work_bytes),
                                      [QUANT_C] = c};
    for (int i = 0; i < jobs.n; i++) run_job(a, jobs.at[i], operands);

    const double error = p.int8 && cpu_has(ISA_AMX) ? BF16_ERROR : F32_ERROR;
    for (int64_t i = 0; i < m; i++) {
        assert_true(isnan(c[i * p.c_row + n]));
        for (int64_t j = 0; j < n; j++) {
            const int64_t row = (chosen[i] + matrices) % matrices * n + j;
            const Dot dot = plain_dot(x + i / max_i64(1, choices) * k, s->values + row * k, k);
            const double other = residual ? residual[i * p.residual_row + j] : 0;
            double right = dot.sum + (bias ? bias[row] : 0) + (p.gates ? 0 : other);
            if (p.activation.clamp) right = fmin(fmax(right, -5), 20);
            if (p.activation.function) right = -right;
            if (p.gates) right *= other;
            if (!(fabs(c[i * p.c_row + j] - right) <= error * dot.magnitude + 1e-6))
                fail_msg("%s, %d x %d x %d: (%d, %d) is %.9g, not %.9g", s->name, (int)m, (int)n,
                         (int)k, (int)i, (int)j, c[i * p.c_row + j], right);
        }
    }
}

static void test_products(void **state) {
    Arena *a = arena_child(arena_of(state));
    uint64_t seed = 5;
    for (int i = 0; i < N_SAMPLES; i += N_FILLINGS, arena_reset(a)) {
        const Sample s = numbered_sample(a, &seed, i, 300, 400);
        check_product(a, &seed, &s, 1 + random_below(&seed, 3), 0);
        check_product(a, &seed, &s, random_below(&seed, 24), 0);
    }
    const int64_t shapes[][3] = {
        {600, 40, 64}, {70, 1100, 32}, {5, 20, 0}, {30, 20, 0}, {5, 0, 32}};
    for (int i = 0; i < 3 * COUNT_OF(shapes); i++, arena_reset(a)) {
        const int64_t *shape = shapes[i / 3];
        const Sample s = sample_of_blocks(a, &seed, &quant_formats[i % N_QUANT_FORMATS], RANDOM, 1,
                                          shape[1], shape[2]);
        check_product(a, &seed, &s, shape[0], 0);
    }
}

static void test_experts(void **state) {
    Arena *a = arena_child(arena_of(state));
    uint64_t seed = 6;
    for (int i = 0; i < 3 * N_QUANT_FORMATS; i++, arena_reset(a)) {
        const Sample s =
            sample_of_blocks(a, &seed, &quant_formats[i / 3], RANDOM, 1 + random_below(&seed, 9),
                             1 + random_below(&seed, 50), 32 * random_below(&seed, 5));
        const int64_t most_rows[] = {2, 20, 200};
        check_product(a, &seed, &s, 1 + random_below(&seed, most_rows[i % 3]),
                      1 + random_below(&seed, 3));
    }
    const Sample s = sample_of_blocks(a, &seed, quant_formats, RANDOM, 3, 16, 32);
    const QuantJobs jobs = quant_product_jobs(
        a, &(Target){.threads = 1}, &(QuantProduct){.weights = s.weights, .m = 2, .choices = 2});
    void *operands[QUANT_OPERANDS] = {
        [QUANT_CHOICES] = (int64_t[]){0, 3}, [QUANT_WORK] = garbage(a, jobs.work_bytes)};
    char error[JOB_ERROR_BYTES];
    assert_false(try_job(a, jobs.at[0], operands, error));
    assert_string_equal(error, "choice 3 is out of range for 3 matrices");
}

static void test_lookups(void **state) {
    enum { COUNT = 12, BEFORE = 5 };
    Arena *a = arena_child(arena_of(state));
    uint64_t seed = 7;
    for (int i = 0; i < N_SAMPLES; i += N_FILLINGS, arena_reset(a)) {
        const Sample s = numbered_sample(a, &seed, i, 40, 400);
        const int64_t n = s.weights.n, k = s.weights.k, rows = BEFORE + n + 2;
        int64_t wide[COUNT] = {rows};
        int32_t narrow[COUNT] = {(int32_t)rows};
        for (int j = 1; j < COUNT; j++)
            wide[j] = narrow[j] = (int32_t)(random_below(&seed, 2 * rows) - rows);
        QuantLookup lookup = {.weights = s.weights,
                              .n_indices = COUNT,
                              .index_type = i % 2 ? DTYPE_I32 : DTYPE_I64,
                              .rows = rows,
                              .first_row = BEFORE};
        float *got = garbage(a, COUNT * k * 4);
        void *operands[] = {s.packed, i % 2 ? (void *)narrow : wide, got};
        char error[JOB_ERROR_BYTES];
        assert_false(try_job(a, quant_lookup_job(a, &lookup), operands, error));
        assert_non_null(strstr(error, "is out of range"));
        lookup.forgiving = true;
        run_job(a, quant_lookup_job(a, &lookup), operands);
        for (int64_t j = 0; j < COUNT * k; j++) {
            const int64_t row = (wide[j / k] < 0 ? rows : 0) + wide[j / k] - BEFORE;
            assert_true(got[j] == (row >= 0 && row < n ? s.values[row * k + j % k] : 0));
        }
    }
}

static void test_packed_weights_stay_small(void **state) {
    for (const QuantFormat *f = quant_formats; f < quant_formats + N_QUANT_FORMATS; f++) {
        QuantWeights w;
        quant_pack_blocks_job(arena_of(state),
                              &(QuantBlocks){.format = f, .matrices = 1, .n = 64, .k = 512}, &w);
        assert_true(quant_packed_bytes(&w) * 100 <= 104 * 64 * 512 / f->elements * f->bytes);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {CONTEXT_TEST(test_kernels),
                                       CONTEXT_TEST(test_many_rows),
                                       CONTEXT_TEST(test_shapes_of_tiles_are_kept),
                                       CONTEXT_TEST(test_rounding_is_small_and_fair),
                                       CONTEXT_TEST(test_tiny_and_huge_rows),
                                       CONTEXT_TEST(test_products),
                                       CONTEXT_TEST(test_experts),
                                       CONTEXT_TEST(test_lookups),
                                       CONTEXT_TEST(test_packed_weights_stay_small)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
