/* Random block-quantised weights with their values, and checks of kernels against plain sums. */
#pragma once

#include <malloc.h>
#include <math.h>
#include <string.h>

#include "kernels/quant/kernel.h"
#include "mesh/half.h"
#include "tests/unit/unit.h"

typedef struct {
    const char *name;
    QuantWeights weights;
    uint8_t *packed;
    float *values; /* [matrices][n][k] */
} Sample;

typedef enum { RANDOM, ALL_ONES, ALL_ZEROS, N_FILLINGS } Filling;

/* Of exactly that size, so that a sanitizer sees any overrun, and full of NaNs. */
static inline void *garbage(Arena *a, int64_t bytes) {
    void *p = memalign(64, (size_t)max_i64(bytes, 1));
    if (!p) abort();
    arena_defer(a, free, p);
    return memset(p, 0xff, (size_t)bytes);
}

static inline bool try_job(Arena *a, Job job, void *const *operands, char *error) {
    void *scratch = garbage(a, (int64_t)job.scratch_bytes);
    return job_run(&job, (Work){.data = operands, .scratch = scratch, .error = error});
}

static inline void run_job(Arena *a, Job job, void *const *operands) {
    char error[JOB_ERROR_BYTES];
    if (!try_job(a, job, operands, error)) fail_msg("%s", error);
}

static inline uint8_t *filled_bytes(Arena *a, uint64_t *seed, Filling filling, int64_t n) {
    uint8_t *bytes = garbage(a, n);
    for (int64_t i = 0; i < n; i++)
        bytes[i] = (uint8_t)(filling == RANDOM     ? random_below(seed, 256)
                             : filling == ALL_ONES ? 255
                                                   : 0);
    return bytes;
}

/* Gives a block a factor and an offset of a sensible size, wherever its format keeps them. */
static inline void tame_block(const QuantFormat *f, uint64_t *seed, uint8_t *block) {
    if (f->coding.factor == QUANT_POWER) {
        block[0] = (uint8_t)(124 + random_below(seed, 8));
        return;
    }
    const int n = f->coding.offset ? 2 : 1;
    uint8_t *to = f->coding.group == 16 ? block + f->bytes - 2 * n : block;
    for (ptrdiff_t i = 0; i < n; i++)
        memcpy(to + 2 * i, &(uint16_t){f32_to_f16(random_float(seed))}, 2);
}

/* A tile that starts anywhere in its first block, of a tensor with longer rows. */
static inline Sample sample_of_blocks(Arena *a, uint64_t *seed, const QuantFormat *f,
                                      Filling filling, int64_t matrices, int64_t n, int64_t k) {
    const int64_t skip = 32 * random_below(seed, f->elements / 32);
    const int64_t per_row = ceil_div(skip + k, f->elements) + random_below(seed, 2);
    const int64_t n_blocks = matrices * n * per_row;
    uint8_t *blocks = filled_bytes(a, seed, filling, n_blocks * f->bytes);
    for (int64_t i = 0; i < n_blocks; i++) tame_block(f, seed, blocks + i * f->bytes);
    float *whole = garbage(a, n_blocks * f->elements * 4);
    run_job(a, dequantise_job(a, f, n_blocks), (void *[]){blocks, whole});

    Sample s = {.name = f->name, .values = garbage(a, matrices * n * k * 4)};
    for (int64_t row = 0; row < matrices * n; row++)
        memcpy(s.values + row * k, whole + row * per_row * f->elements + skip, (size_t)k * 4);
    const QuantBlocks tile = {.format = f,
                              .matrices = matrices,
                              .n = n,
                              .k = k,
                              .skip = skip,
                              .matrix_stride = n * per_row * f->bytes,
                              .row_stride = per_row * f->bytes};
    const Job job = quant_pack_blocks_job(a, &tile, &s.weights);
    s.packed = garbage(a, quant_packed_bytes(&s.weights));
    run_job(a, job, (void *[]){blocks, s.packed});
    return s;
}

typedef struct {
    QuantArray array;
    uint8_t *data;
    float *items; /* As numbers, in the order of `data`. */
} RandomArray;

/* [matrices][n][length], or with the last two axes swapped, behind a few other items. */
static inline RandomArray random_array(Arena *a, uint64_t *seed, DType dtype, int bits,
                                       Filling filling, int64_t n, int64_t length) {
    const bool swapped = random_below(seed, 3) == 0, integers = dtype_size(dtype) == 1;
    const int64_t first = random_below(seed, 2) * random_below(seed, 5), count = first + n * length;
    RandomArray r = {
        .array = {.dtype = dtype,
                  .first = first,
                  .strides = {0, swapped ? 1 : length, swapped ? n : 1}},
        .data = filled_bytes(a, seed, filling,
                             integers ? ceil_div(count * bits, 8) : count * dtype_size(dtype)),
        .items = NEW_ARRAY(a, float, count)};
    for (int64_t i = 0; i < count; i++) {
        /* Eight bits, which all types hold. */
        float x = (float)(random_below(seed, 255) - 127) / 16;
        if (integers) {
            const int code = r.data[i * bits / 8] >> i * bits % 8 & ((1 << bits) - 1);
            x = (float)(dtype == DTYPE_I8 && code >> (bits - 1) ? code - (1 << bits) : code);
        } else if (dtype == DTYPE_F32) {
            ((float *)r.data)[i] = x;
        } else {
            ((uint16_t *)r.data)[i] = dtype == DTYPE_F16 ? f32_to_f16(x) : f32_to_bf16(x);
        }
        r.items[i] = x;
    }
    return r;
}

static inline float item_at(const RandomArray *r, int64_t row, int64_t i) {
    return r->items[r->array.first + row * r->array.strides[1] + i * r->array.strides[2]];
}

/* One matrix in any of ONNX's forms. */
static inline Sample sample_of_parts(Arena *a, uint64_t *seed, Filling filling, int64_t n,
                                     int64_t k) {
    static const DType floats[] = {DTYPE_F32, DTYPE_F16, DTYPE_BF16};
    static const int64_t blocks[] = {16, 32, 48, 64, 128, 256};
    enum { PLAIN, INTEGER_ZEROS, FLOAT_ZEROS, VALUES } form = random_below(seed, 4);
    QuantParts p = {.matrices = 1, .n = n, .k = k, .bits = 2 << random_below(seed, 3)};
    p.block = blocks[random_below(seed, COUNT_OF(blocks))];
    p.skip = 16 * random_below(seed, p.block / 16);
    if (random_below(seed, 8) == 0) p.skip = 3, p.block = k + 3;
    const int64_t n_blocks = ceil_div(p.skip + k, p.block);
    const DType integer = form <= INTEGER_ZEROS && random_below(seed, 2) ? DTYPE_I8 : DTYPE_U8;
    RandomArray codes = random_array(a, seed, integer, p.bits, filling, n, k), zeros = {0};
    RandomArray scales =
        random_array(a, seed, floats[random_below(seed, 3)], 0, RANDOM, n, n_blocks);
    if (form == INTEGER_ZEROS || form == FLOAT_ZEROS)
        zeros = random_array(a, seed, form == FLOAT_ZEROS ? floats[random_below(seed, 3)] : integer,
                             p.bits, RANDOM, n, n_blocks);
    if (form == PLAIN && integer == DTYPE_U8) p.zero = (int)random_below(seed, 2) << (p.bits - 1);
    float *values = NEW_ARRAY(a, float, 256);
    for (int i = 0; i < 256; i++) values[i] = random_float(seed);
    if (form == VALUES) p.values = values;
    p.codes = codes.array, p.scales = scales.array, p.zero_points = zeros.array;

    Sample s = {
        .name = arena_printf(a, "form %d, %d bits, blocks of %d", (int)form, p.bits, (int)p.block),
        .values = garbage(a, n * k * 4)};
    for (int64_t row = 0; row < n; row++)
        for (int64_t i = 0; i < k; i++) {
            const int64_t block = (p.skip + i) / p.block;
            const float code = item_at(&codes, row, i);
            const float zero = zeros.data ? item_at(&zeros, row, block) : (float)p.zero;
            s.values[row * k + i] =
                (p.values ? values[(int)code] : code - zero) * item_at(&scales, row, block);
        }
    const Job job = quant_pack_parts_job(a, &p, &s.weights);
    s.packed = garbage(a, quant_packed_bytes(&s.weights));
    run_job(a, job, (void *[]){codes.data, scales.data, zeros.data, s.packed});
    return s;
}

/* Rows that int8 holds exactly, with another scale for each 32 elements, and bf16 too. Some
 * are as large as can be. */
static inline float *exact_rows(Arena *a, uint64_t *seed, int64_t m, int64_t k) {
    float *x = garbage(a, m * k * 4);
    for (int64_t row = 0; row < m; row++)
        for (int64_t first = 0; first < k; first += 32) {
            const int64_t n = min_i64(32, k - first), peak = random_below(seed, n);
            const float scale = ldexpf(row % 2 ? -1 : 1, (int)random_below(seed, 4) - 8);
            for (int64_t i = 0; i < n; i++)
                x[row * k + first + i] =
                    scale * (float)(row < min_i64(2, m / 2 + k / 32 % 2) || i == peak
                                        ? 127
                                        : random_below(seed, 255) - 127);
        }
    return x;
}

/* What a product may be off by, as a share of the sum of its terms' magnitudes, where each weight
 * counts as much as the greatest of its step. Only bf16 rounds the weights, by less than a last
 * place. */
#define F32_ERROR 2e-5
#define BF16_ERROR 0x1p-7

typedef struct {
    double sum, magnitude;
} Dot;

static inline Dot plain_dot(const float *a, const float *w, int64_t k) {
    Dot dot = {0};
    for (int64_t first = 0; first < k; first += 32) {
        double greatest = 0, sum = 0;
        for (int64_t i = first; i < min_i64(k, first + 32); i++) {
            dot.sum += (double)a[i] * w[i];
            greatest = fabsf(w[i]) > greatest ? fabsf(w[i]) : greatest;
            sum += fabsf(a[i]);
        }
        dot.magnitude += greatest * sum;
    }
    return dot;
}

static inline float *method_product(Arena *a, const QuantMethod *method, const Sample *s,
                                    const float *x, int64_t m) {
    const QuantLayout l = quant_layout(&s->weights);
    void *prepared = garbage(a, m * l.steps * method->step_bytes + QUANT_SLACK_BYTES);
    for (int64_t i = 0; i < m; i++) method->prepare(&l, x + i * l.k, i, m, prepared);
    const QuantTile t = {.layout = &l,
                         .panels = s->packed,
                         .n_panels = l.panels,
                         .a = prepared,
                         .m = m,
                         .sums = garbage(a, round_up(m, method->row_unit) * l.panels * 64),
                         .sums_row = l.panels * QUANT_PANEL,
                         .scratch = garbage(a, method->scratch_bytes)};
    method->multiply(&t);
    return t.sums;
}

static inline void check_method(Arena *a, uint64_t *seed, const QuantMethod *method,
                                const Sample *s, int64_t m, double error) {
    const int64_t n = s->weights.n, k = s->weights.k;
    float *x = exact_rows(a, seed, m, k);
    /* What is not finite must spoil its own row, and no other. */
    const int64_t spoilt = m > 3 ? 2 + random_below(seed, m - 2) : -1;
    if (spoilt >= 0) x[spoilt * k + random_below(seed, k)] = m % 2 ? NAN : -INFINITY;
    const float *sums = method_product(a, method, s, x, m);
    for (int64_t i = 0; i < m; i++)
        for (int64_t j = 0; j < n; j++) {
            const float got = sums[i * round_up(n, QUANT_PANEL) + j];
            const Dot dot = plain_dot(x + i * k, s->values + j * k, k);
            if (i == spoilt ? isfinite(got) : !(fabs(got - dot.sum) <= error * dot.magnitude))
                fail_msg("%s, %d x %d x %d: (%d, %d) is %.9g, not %.9g", s->name, (int)m, (int)n,
                         (int)k, (int)i, (int)j, got, dot.sum);
        }
}

static inline void check_expansion(Arena *a, uint64_t *seed, const QuantKernel *kernel,
                                   const Sample *s) {
    const QuantLayout l = quant_layout(&s->weights);
    const int64_t panel = random_below(seed, l.panels), step = random_below(seed, l.steps);
    float *got = garbage(a, (l.steps - step) * QUANT_STEP * QUANT_PANEL * 4);
    kernel->expand(&l, s->packed + panel * l.panel_bytes, quant_seek(&l, step), l.steps - step, got,
                   QUANT_PANEL);
    for (int64_t j = panel * QUANT_PANEL; j < min_i64(s->weights.n, (panel + 1) * QUANT_PANEL); j++)
        for (int64_t i = step * QUANT_STEP; i < l.k; i++)
            if (got[(i - step * QUANT_STEP) * QUANT_PANEL + j % QUANT_PANEL] !=
                s->values[j * l.k + i])
                fail_msg("%s: element (%d, %d) is wrong", s->name, (int)j, (int)i);
}

enum { N_SAMPLES = N_FILLINGS * (N_QUANT_FORMATS + 30) };

/* Every format with every filling, and many of ONNX's forms. */
static inline Sample numbered_sample(Arena *a, uint64_t *seed, int number, int64_t most_n,
                                     int64_t most_k) {
    const int64_t n = 1 + random_below(seed, most_n), k = 1 + random_below(seed, most_k);
    const int format = number / N_FILLINGS;
    const Filling filling = number % N_FILLINGS;
    if (format >= N_QUANT_FORMATS) return sample_of_parts(a, seed, filling, n, k);
    return sample_of_blocks(a, seed, &quant_formats[format], filling, 1, n, round_up(k, 32));
}

static inline void check_kernel(Arena *parent, const QuantKernel *kernel) {
    Arena *a = arena_child(parent);
    uint64_t seed = 1;
    for (int i = 0; i < N_SAMPLES; i++, arena_reset(a)) {
        const Sample s = numbered_sample(a, &seed, i, 160, 320);
        check_expansion(a, &seed, kernel, &s);
        if (s.weights.coding.values) continue;
        check_method(a, &seed, &kernel->int8, &s, 1, F32_ERROR);
        check_method(a, &seed, &kernel->int8, &s, 2 + random_below(&seed, 6), F32_ERROR);
        const QuantLayout l = quant_layout(&s.weights);
        QuantMethod row = *quant_method(&l, 1, false);
        row.multiply = kernel->multiply_row;
        check_method(a, &seed, &row, &s, 1, F32_ERROR);
    }
}
