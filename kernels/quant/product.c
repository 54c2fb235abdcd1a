/* Products with packed weights as jobs: quant_product_jobs of kernels/quant/quant.h.
 *
 * The rows of the result are cut into bands, each of which meets one matrix. A block multiplies
 * one band by a range of panels. */
#include <inttypes.h>
#include <string.h>

#include "kernels/quant/kernel.h"
#include "kernels/simd/loops.h"

/* `first` counts rows in the order of their matrices. */
typedef struct {
    int64_t matrix, first, m;
} Band;

typedef struct {
    QuantProduct product;
    QuantLayout layout;
    const QuantKernel *kernel;
    const QuantMethod *method;
    Loop gate;
    Parts rows, panels;
    int64_t n_bands, band_rows; /* With choices these are bounds, and the spare bands are empty. */
    int64_t row_bytes;          /* Of A, prepared. */
    bool shares_a;              /* Else each block prepares the rows of its band. */
    int64_t prepared_together;
    /* The work space holds A if it is shared, and with choices, the rows' order and the bands. */
    int64_t order_at, bands_at;
    /* Scratch holds the method's own, the sums, and A if it is not shared. */
    int64_t sums_row, own_a_at;
} Plan;

static void *work_at(const Work *work, int64_t offset) {
    return (char *)work->data[QUANT_WORK] + offset;
}

static Band band_of(const Plan *p, const Work *work, int64_t index) {
    if (p->product.choices) return ((const Band *)work_at(work, p->bands_at))[index];
    const int64_t first = part_begin(p->rows, index);
    return (Band){.first = first, .m = part_begin(p->rows, index + 1) - first};
}

static int64_t result_row(const Plan *p, const Work *work, Band band, int64_t i) {
    if (!p->product.choices) return band.first + i;
    return ((const int64_t *)work_at(work, p->order_at))[band.first + i];
}

/* Orders the rows by their matrices, and lists the bands. */
static bool run_sort(const void *params, const Work *work) {
    const Plan *p = params;
    const int64_t *choices = work->data[QUANT_CHOICES], matrices = p->product.weights.matrices;
    int64_t *places = work->scratch, *order = work_at(work, p->order_at);
    memset(places, 0, (size_t)matrices * sizeof *places);
    for (int64_t i = 0; i < p->product.m; i++) {
        if (choices[i] < -matrices || choices[i] >= matrices)
            return job_fail(work, "choice %" PRId64 " is out of range for %" PRId64 " matrices",
                            choices[i], matrices);
        places[choices[i] + (choices[i] < 0 ? matrices : 0)]++;
    }
    Band *band = work_at(work, p->bands_at);
    memset(band, 0, (size_t)p->n_bands * sizeof *band);
    for (int64_t matrix = 0, first = 0; matrix < matrices; matrix++) {
        const int64_t end = first + places[matrix];
        for (places[matrix] = first; first < end; first += band++->m)
            *band =
                (Band){.matrix = matrix, .first = first, .m = min_i64(p->band_rows, end - first)};
    }
    for (int64_t i = 0; i < p->product.m; i++)
        order[places[choices[i] + (choices[i] < 0 ? matrices : 0)]++] = i;
    return true;
}

static void prepare_rows(const Plan *p, const Work *work, Band band, int64_t from, int64_t end,
                         void *to) {
    for (int64_t i = from; i < min_i64(end, band.m); i++) {
        const int64_t row = result_row(p, work, band, i) / max_i64(1, p->product.choices);
        p->method->prepare(&p->layout, (const float *)work->data[QUANT_A] + row * p->product.a_row,
                           i, band.m, to);
    }
}

static bool run_prepare(const void *params, const Work *work) {
    const Plan *p = params;
    const int64_t per_band = ceil_div(p->band_rows, p->prepared_together);
    const int64_t from = work->block % per_band * p->prepared_together;
    const Band band = band_of(p, work, work->block / per_band);
    prepare_rows(p, work, band, from, from + p->prepared_together,
                 work_at(work, band.first * p->row_bytes));
    return true;
}

static void finish_rows(const Plan *p, const Work *work, Band band, const QuantTile *t,
                        int64_t column) {
    const QuantProduct *g = &p->product;
    const int64_t n = min_i64(t->n_panels * QUANT_PANEL, g->weights.n - column);
    const float *bias = work->data[QUANT_BIAS], *residual = work->data[QUANT_RESIDUAL];
    for (int64_t i = 0; i < band.m; i++) {
        const int64_t row = result_row(p, work, band, i);
        float *c = (float *)work->data[QUANT_C] + row * g->c_row + column;
        const float *other = residual ? residual + row * g->residual_row + column : NULL;
        p->kernel->finish(n, t->sums + i * t->sums_row,
                          bias ? bias + band.matrix * g->weights.n + column : NULL,
                          g->gates ? NULL : other, &g->activation, c);
        if (g->activation.function) loop_unary(g->activation.function, n, c, c);
        if (g->gates) loop_binary(p->gate, n, c, c, other);
    }
}

/* The memory can work while A is prepared. */
static void start_streams(const QuantTile *t) {
    const int64_t bytes = min_i64(t->layout->panel_bytes, QUANT_PREFETCH_BYTES / 2);
    for (int64_t at = 0, apart = quant_rounds(t); at < bytes; at += QUANT_LINE)
        for (int64_t i = 0; i < t->n_panels; i += apart)
            __builtin_prefetch(t->panels + i * t->layout->panel_bytes + at);
}

static bool run_multiply(const void *params, const Work *work) {
    const Plan *p = params;
    const QuantLayout *l = &p->layout;
    const Band band = band_of(p, work, work->block / p->panels.count);
    if (band.m == 0) return true;
    const int64_t part = work->block % p->panels.count, first = part_begin(p->panels, part);
    char *scratch = work->scratch;
    QuantTile t = {.layout = l,
                   .n_panels = part_begin(p->panels, part + 1) - first,
                   .m = band.m,
                   .sums = (float *)(scratch + p->method->scratch_bytes),
                   .sums_row = p->sums_row,
                   .scratch = scratch};
    if (!p->product.choices) {
        const float *c = work->data[QUANT_C], *residual = work->data[QUANT_RESIDUAL];
        t.later[0].row = p->product.c_row;
        t.later[0].first = c + band.first * t.later[0].row + first * QUANT_PANEL;
        t.later[1].row = p->product.residual_row;
        if (residual)
            t.later[1].first = residual + band.first * t.later[1].row + first * QUANT_PANEL;
    }
    if (l->steps) {
        t.panels = (const uint8_t *)work->data[QUANT_WEIGHTS] +
                   (band.matrix * l->panels + first) * l->panel_bytes;
        t.a = p->shares_a ? work_at(work, band.first * p->row_bytes) : scratch + p->own_a_at;
        start_streams(&t);
        if (!p->shares_a) prepare_rows(p, work, band, 0, band.m, scratch + p->own_a_at);
        p->method->multiply(&t);
    } else {
        memset(t.sums, 0, (size_t)(t.m * t.sums_row) * sizeof *t.sums);
    }
    finish_rows(p, work, band, &t, first * QUANT_PANEL);
    return true;
}

/* The least work that is worth a thread, a block that keeps its own costs small, and one that takes
 * a millisecond or two. A step of a panel takes about STEP_CYCLES to come from memory. */
#define MIN_BLOCK_CYCLES 1e4
#define FAIR_BLOCK_CYCLES 2e5
#define MAX_BLOCK_CYCLES 4e6
enum { STEP_CYCLES = 50, WAIT_CYCLES = 4000, BLOCKS_PER_THREAD = 8 };

/* For about `bands` bands of `m` rows. */
static Parts cut_panels(const Plan *p, int64_t bands, int64_t m, int threads) {
    const QuantLayout *l = &p->layout;
    const double band_cycles =
        (double)(l->panels * l->steps) * (double)(STEP_CYCLES + m * p->method->row_cycles);
    const double cycles = band_cycles * (double)bands;
    const int64_t widest = p->method->most_sums / QUANT_PANEL / p->band_rows;
    Parts parts = parts_of(l->panels, QUANT_STREAMS, widest);
    int64_t count = max_i64(parts.count, (int64_t)(band_cycles / MAX_BLOCK_CYCLES));
    if (threads > 1 && cycles >= 2 * MIN_BLOCK_CYCLES) {
        const int64_t each = (int64_t)(cycles / FAIR_BLOCK_CYCLES / threads);
        const int64_t wanted = min_i64(threads * max_i64(1, min_i64(each, BLOCKS_PER_THREAD)),
                                       (int64_t)(cycles / MIN_BLOCK_CYCLES));
        count = max_i64(count, ceil_div(wanted, bands));
        while (wanted >= threads && count * bands % threads) count++;
    }
    /* A few blocks must be equal. */
    if (threads > 1 && l->panels < 4 * count * QUANT_STREAMS) parts.unit = 2;
    parts.count = min_i64(count, ceil_div(l->panels, parts.unit));
    return parts;
}

static void plan_blocks(Plan *p, int threads) {
    const QuantProduct *g = &p->product;
    const int64_t used = g->choices ? max_i64(1, min_i64(g->m, g->weights.matrices)) : 1;
    const int64_t usual_rows = ceil_div(g->m, used);
    p->method = quant_method(&p->layout, usual_rows, g->int8);
    p->rows = parts_of(g->m, p->method->row_unit, p->method->most_rows);
    p->band_rows = part_begin(p->rows, 1);
    p->n_bands = g->choices ? min_i64(g->m, used + g->m / p->band_rows) : p->rows.count;
    p->panels =
        cut_panels(p, max_i64(used, p->rows.count), min_i64(usual_rows, p->band_rows), threads);
    p->prepared_together = min_i64(16, ceil_div(p->band_rows, threads));
    /* Sharing A saves each thread what it would prepare beyond its share, and costs a wait. */
    const int64_t repeats = p->panels.count - 1;
    p->shares_a = repeats * g->m * p->layout.steps * p->method->prepare_cycles >
                  (threads > 1 ? WAIT_CYCLES * threads : 0);
}

QuantJobs quant_product_jobs(Arena *a, const Target *target, const QuantProduct *product) {
    QuantJobs jobs = {0};
    if (product->m == 0 || product->weights.n == 0) return jobs;
    Plan *p = NEW(a, Plan);
    *p = (Plan){
        .product = *product, .layout = quant_layout(&product->weights), .kernel = quant_kernel()};
    if (product->gates) p->gate = function_loop(function_find("Mul"), DTYPE_F32);
    plan_blocks(p, target->threads);

    p->row_bytes = p->layout.steps * p->method->step_bytes;
    const int64_t a_rows = p->shares_a ? product->m : p->band_rows;
    const int64_t a_bytes = round_up(a_rows * p->row_bytes, 64) + QUANT_SLACK_BYTES;
    if (p->shares_a) jobs.work_bytes = a_bytes;
    if (product->choices) {
        p->order_at = jobs.work_bytes;
        p->bands_at = p->order_at + product->m * (int64_t)sizeof(int64_t);
        jobs.work_bytes = p->bands_at + p->n_bands * (int64_t)sizeof(Band);
        jobs.at[jobs.n++] =
            (Job){.run = run_sort,
                  .params = p,
                  .n_blocks = 1,
                  .scratch_bytes = (size_t)(product->weights.matrices + 1) * sizeof(int64_t)};
    }
    if (p->shares_a)
        jobs.at[jobs.n++] =
            (Job){.run = run_prepare,
                  .params = p,
                  .n_blocks = p->n_bands * ceil_div(p->band_rows, p->prepared_together)};

    /* An odd number of cache lines keeps the rows in different sets. */
    p->sums_row = (part_begin(p->panels, 1) | 1) * QUANT_PANEL;
    p->own_a_at = p->method->scratch_bytes + round_up(p->band_rows, p->method->row_unit) *
                                                 p->sums_row * (int64_t)sizeof(float);
    jobs.at[jobs.n++] = (Job){.run = run_multiply,
                              .params = p,
                              .n_blocks = p->n_bands * p->panels.count,
                              .scratch_bytes = (size_t)(p->own_a_at + (p->shares_a ? 0 : a_bytes))};
    return jobs;
}
