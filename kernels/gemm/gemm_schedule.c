#include "kernels/gemm/gemm_schedule.h"

#include "kernels/cpu.h"

#define MNK                                                                                        \
    { GEMM_M, GEMM_N, GEMM_K }
#define MKN                                                                                        \
    { GEMM_M, GEMM_K, GEMM_N }
#define NKM                                                                                        \
    { GEMM_N, GEMM_K, GEMM_M }
#define KNM                                                                                        \
    { GEMM_K, GEMM_N, GEMM_M }

static const struct {
    const char *name;
    bool pack_a, pack_b, pad;
    bool transposes; /* Tiles of A are transposed in registers, so that each step is adjacent. */
    int n_levels;
    GemmLevel levels[2];
    int hoist[2];
} strategies[GEMM_STRATEGIES] = {
    {.name = "SingleTiling2DPeel", .n_levels = 1, .levels = {{{6, 32, 1}, MNK}}},
    {.name = "SingleTiling3DPeel", .n_levels = 1, .levels = {{{12, 32, 16}, MNK}}},
    {.name = "SingleTiling3DPad",
     .pack_a = true,
     .pack_b = true,
     .pad = true,
     .n_levels = 1,
     .levels = {{{12, 32, 16}, MNK}},
     .hoist = {2, 3}},
    {.name = "SingleTiling3DPeelTranspose",
     .transposes = true,
     .n_levels = 1,
     .levels = {{{6, 32, 16}, KNM}}},
    {.name = "DoubleTile2DPadAndHoist",
     .pack_a = true,
     .pack_b = true,
     .pad = true,
     .n_levels = 2,
     .levels = {{{288, 128, 512}, MKN}, {{12, 32, 1}, MNK}},
     .hoist = {5, 6}},
    {.name = "Blocked", .pack_b = true, .n_levels = 1, .levels = {{{0}, NKM}}, .hoist = {0, 1}},
    {.name = "Direct", .n_levels = 1, .levels = {{{0}, NKM}}, .hoist = {0, 1}},
    {.name = "Dots", .n_levels = 1, .levels = {{{0}, MNK}}},
};

const char *gemm_strategy_name(GemmStrategy strategy) { return strategies[strategy].name; }

static bool suits_dots(const GemmShape *shape) {
    return shape->a_along_k && shape->b_along_k && !shape->b_packed && !shape->run;
}

static bool suits_streams(const GemmShape *shape) {
    return shape->b_packed && !shape->run && shape->sizes[GEMM_M] <= GEMM_THIN_ROWS;
}

/* The size of the fewest equal parts of at most about `limit`. */
static int64_t even_part(int64_t size, int64_t limit, int64_t unit) {
    int64_t units = max_i64(1, ceil_div(size, unit));
    return ceil_div(units, ceil_div(units, max_i64(1, limit / unit))) * unit;
}

enum {
    THIN_ROWS = 2 * GEMM_MR, /* Up to here, packing B costs more than it saves. */
    FEW_ROWS = 16 * GEMM_MR, /* Up to here too if B is narrow, so that it is nearly in panels. */
    NARROW_COLUMNS = 64,
    MANY_ROWS = 256,
    LARGEST_BLOCK_BYTES = 512 << 10, /* That is packed. Its source takes as much again. */
};

/* A strip of A stays in L1, while a block of B passes by from L2. The rest of L2 is for the next
 * block, and for the lines of A and C. Deep blocks add to C less often. */
static void size_for_caches(const GemmKernel *kernel, const GemmShape *shape, int64_t *sizes) {
    const int64_t m = shape->sizes[GEMM_M];
    int64_t depth = cpu()->l1_bytes / gemm_format_bytes(kernel->format) / 10;
    int64_t block = cpu()->l2_bytes / gemm_format_bytes(kernel->format) / 4;
    /* Where packing is much of the time, the source is read in fewer and longer rows. Where it is
     * little, blocks of rows are tall, and a wider block of B reads their A less often. */
    if (!shape->b_packed && m <= MANY_ROWS) depth /= 3;
    if (!shape->b_packed && m > MANY_ROWS)
        block = min_i64(2 * block, LARGEST_BLOCK_BYTES / gemm_format_bytes(kernel->format));
    sizes[GEMM_K] = even_part(shape->sizes[GEMM_K], depth, shape->run ? shape->run : 4);
    sizes[GEMM_N] = even_part(shape->sizes[GEMM_N], block / sizes[GEMM_K], kernel->nr);
}

/* A wide B is read a few rows at a time, which the hardware prefetches. */
static void size_for_rows(const GemmShape *shape, int64_t *sizes) {
    bool narrow = shape->sizes[GEMM_N] <= NARROW_COLUMNS;
    sizes[GEMM_K] = narrow ? 512 : shape->sizes[GEMM_M] < 4 ? 16 : 32;
    sizes[GEMM_N] = 1024;
    /* Rows that lie whole pages apart share their cache sets, which have eight ways. */
    if (shape->b_format == GEMM_F64 && shape->sizes[GEMM_N] % 512 == 0) {
        sizes[GEMM_K] = 8;
        sizes[GEMM_N] = 2048;
    }
}

/* Panels are read in long stretches. But a tile must not hold up a rank's messages, and the error
 * of a sum grows with the terms that are added one after another. */
static void size_for_streams(const GemmShape *shape, int64_t *sizes) {
    enum { DEPTH = 4096, TILE_ELEMENTS = 4 << 20, UNIT_COLUMNS = 4 * GEMM_MAX_NR };
    sizes[GEMM_K] = even_part(shape->sizes[GEMM_K], DEPTH, 4);
    int64_t columns = TILE_ELEMENTS / max_i64(shape->sizes[GEMM_K], DEPTH / 4);
    sizes[GEMM_N] = max_i64(1, columns / UNIT_COLUMNS) * UNIT_COLUMNS;
}

GemmConfig gemm_strategy_settings(GemmStrategy strategy) {
    return (GemmConfig){.strategy = strategy,
                        .n_levels = strategies[strategy].n_levels,
                        .levels = {strategies[strategy].levels[0], strategies[strategy].levels[1]},
                        .hoist = {strategies[strategy].hoist[0], strategies[strategy].hoist[1]}};
}

GemmConfig gemm_config(const GemmKernel *kernel, GemmStrategy strategy, const GemmShape *shape) {
    GemmConfig config = gemm_strategy_settings(strategy);
    int64_t *sizes = config.levels[0].sizes;
    if (strategy == GEMM_BLOCKED) size_for_caches(kernel, shape, sizes);
    if (strategy == GEMM_DIRECT)
        (suits_streams(shape) ? size_for_streams : size_for_rows)(shape, sizes);
    /* Few enough rows of the matrix that they are still in cache for the next vector. */
    if (strategy == GEMM_DOTS) sizes[GEMM_M] = sizes[GEMM_N] = GEMM_MAX_NR * 3 / 4;
    return config;
}

static GemmStrategy default_strategy(const GemmKernel *kernel, const GemmShape *shape) {
    const int64_t m = shape->sizes[GEMM_M], n = shape->sizes[GEMM_N], k = shape->sizes[GEMM_K];
    if (suits_dots(shape) && min_i64(m, n) <= GEMM_FEW_VECTORS && k >= kernel->nr) return GEMM_DOTS;
    if (suits_streams(shape)) return GEMM_DIRECT;
    if (shape->b_packed || !shape->b_along_n) return GEMM_BLOCKED;
    return m <= (n <= NARROW_COLUMNS ? FEW_ROWS : THIN_ROWS) ? GEMM_DIRECT : GEMM_BLOCKED;
}

GemmConfig gemm_default_config(const GemmKernel *kernel, const GemmShape *shape) {
    return gemm_config(kernel, default_strategy(kernel, shape), shape);
}

static void add_level(GemmSchedule *s, const GemmLevel *level, bool last, const int64_t *units) {
    for (int i = 0; i < GEMM_AXES; i++) {
        GemmAxis axis = level->order[i];
        int64_t size = level->sizes[axis];
        bool whole = size == 0 || (axis == GEMM_K && (s->dots || (last && size == 1)));
        s->loops[s->n_loops++] = (GemmLoop){axis, whole ? INT64_MAX : round_up(size, units[axis])};
    }
}

/* Where an operand is packed if it is hoisted out of `hoist` loops, and then out of those along
 * `unused`, which would only repeat the work. */
static int packing_depth(const GemmSchedule *s, int hoist, GemmAxis unused) {
    int depth = (int)max_i64(0, s->n_loops - hoist);
    while (depth > 0 && s->loops[depth - 1].axis == unused) depth--;
    return depth;
}

GemmSchedule gemm_schedule(const GemmKernel *kernel, const GemmConfig *config,
                           const GemmShape *shape) {
    GemmStrategy strategy = config->strategy;
    GemmSchedule s = {.dots = strategy == GEMM_DOTS && suits_dots(shape),
                      .streams = strategy == GEMM_DIRECT && suits_streams(shape)};
    const int64_t units[GEMM_AXES] = {GEMM_MR, kernel->nr, max_i64(1, shape->run)};
    for (int i = 0; i < config->n_levels; i++)
        add_level(&s, &config->levels[i], i == config->n_levels - 1, units);

    bool pack_a = strategies[strategy].pack_a;
    pack_a |= strategies[strategy].transposes && shape->a_along_k;
    pack_a &= !shape->run;
    bool pack_b = strategies[strategy].pack_b || (!shape->b_along_n && !s.dots);
    if (shape->b_packed) pack_b = gemm_is_half(shape->b_format) && !s.streams;
    s.pack_a = pack_a ? packing_depth(&s, config->hoist[0], GEMM_N) : GEMM_IN_PLACE;
    s.pack_b = pack_b ? packing_depth(&s, config->hoist[1], GEMM_M) : GEMM_IN_PLACE;
    s.pad = strategies[strategy].pad && pack_a;
    return s;
}
