/* The kernels on packed weights, of which each instruction set has its own. */
#pragma once

#include "kernels/quant/layout.h"

/* sums[m][16 * n_panels] = a * those panels. */
typedef struct {
    const QuantLayout *layout;
    const uint8_t *panels;
    int64_t n_panels;
    const void *a; /* As the method's `prepare` left it. */
    int64_t m;
    float *sums; /* 64-byte aligned rows. There is room for whole `row_unit`s of them. */
    int64_t sums_row;
    void *scratch;
    /* Where the sums go next, and what is added to them there: worth fetching meanwhile. */
    struct {
        const float *first; /* May be NULL. */
        int64_t row;
    } later[2];
} QuantTile;

/* One kind of arithmetic. */
typedef struct {
    /* Converts row `i` of a tile's `m` rows of A. The tile takes `step_bytes` for each step of each
     * row, and `multiply` may read QUANT_SLACK_BYTES beyond it. */
    void (*prepare)(const QuantLayout *l, const float *row, int64_t i, int64_t m, void *to);
    void (*multiply)(const QuantTile *t);
    int step_bytes, scratch_bytes;
    int row_unit, most_rows, most_sums; /* Of a tile. */
    int prepare_cycles;                 /* Roughly, for each step of a row. */
    int row_cycles; /* Roughly what one more row costs in each step of a panel. */
} QuantMethod;

enum { QUANT_SLACK_BYTES = 2048 };

typedef struct {
    QuantMethod int8;
    /* For one row of f32, padded with zeros to whole steps, and a coding without `values`. */
    void (*multiply_row)(const QuantTile *t);
    /* Writes to[k * stride + lane] for the 32 * n_steps elements of a panel from `at` on. */
    void (*expand)(const QuantLayout *l, const uint8_t *panel, QuantCursor at, int64_t n_steps,
                   float *to, int64_t stride);
    /* c = sums + bias + residual, clamped if `f` says so. The bias and residual may be NULL. */
    void (*finish)(int64_t n, const float *sums, const float *bias, const float *residual,
                   const Activation *f, float *c);
} QuantKernel;

/* The best for this processor. */
const QuantKernel *quant_kernel(void);

/* Each is defined only on its own architecture. */
const QuantKernel *quant_kernel_portable(void);
const QuantKernel *quant_kernel_neon(void);
const QuantKernel *quant_kernel_neondot(void);
const QuantKernel *quant_kernel_avx2(void);
const QuantKernel *quant_kernel_avx512bw(void);
const QuantKernel *quant_kernel_avx512vnni(void);
const QuantMethod *quant_method_amx(void);

/* The fastest for tiles of about `m` rows. Only with `int8` may it round A. */
const QuantMethod *quant_method(const QuantLayout *l, int64_t m, bool int8);

/* A tile's panels are read in several streams that lie far apart, since one core gets more from
 * memory that way. Round `i` takes the panels i, i + rounds, i + 2 * rounds and so on. */
enum { QUANT_STREAMS = 4, QUANT_FEW_ROWS = 4, QUANT_PREFETCH_BYTES = 2048 };

static inline int64_t quant_rounds(const QuantTile *t) {
    return ceil_div(t->n_panels, t->m <= QUANT_FEW_ROWS ? 2 * QUANT_STREAMS : QUANT_STREAMS);
}
