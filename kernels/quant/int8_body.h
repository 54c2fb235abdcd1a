/* Products with A in int8: a part of kernels/quant/kernel_body.h.
 *
 * A step of the weights is unpacked into registers, and stays there while all rows pass by. So one
 * loop streams the weights for a single row, and is a GEMM for many. */
#pragma once

#include <math.h>

#include "mesh/half.h"

/* 32 elements of a row of A, which are codes * scale. A tile is [steps][rows] of them. */
typedef struct {
    int8_t codes[QUANT_STEP]; /* From -127 to 127. */
    float scale;
    /* By group of the weights: the sum of the codes times the level that stands for zero, negated;
     * and that sum itself. */
    uint32_t starts[2];
    float sums[2];
} RowStep;

/* Levels of 8 bits are lowered by this, where the instructions take signed bytes. */
static inline int level_shift(const QuantLayout *l) {
    return SIGNED_LEVELS && l->highest_level > INT8_MAX ? 128 : 0;
}

static inline void quantise_step(const float *restrict x, bool halves, int zero,
                                 RowStep *restrict to) {
    /* In the order of these bits, infinity and NaN follow all numbers. */
    int32_t greatest = 0;
    for (int i = 0; i < QUANT_STEP; i++) {
        const int32_t bits = (int32_t)(f32_to_bits(x[i]) & INT32_MAX);
        greatest = bits > greatest ? bits : greatest;
    }
    const float magnitude = f32_from_bits((uint32_t)greatest);
    if (!(magnitude >= 0x1p-120F && magnitude < INFINITY)) {
        *to = (RowStep){.scale = magnitude < INFINITY ? 0 : NAN};
        return;
    }
    /* Beside this number a float's last place is 1, so the addition does the rounding. */
    const float rounder = 0x1.8p23F, inverse = 127 / magnitude;
    int32_t codes[QUANT_STEP];
    for (int i = 0; i < QUANT_STEP; i++)
        codes[i] = (int32_t)f32_to_bits(x[i] * inverse + rounder) - (int32_t)f32_to_bits(rounder);
    for (int i = 0; i < QUANT_STEP; i++) to->codes[i] = (int8_t)codes[i];
    /* Both halves' sums fit in one integer. */
    int32_t both = 0;
#pragma GCC unroll 1
    for (int i = 0; i < QUANT_STEP / 2; i++) both += codes[i] + codes[i + QUANT_STEP / 2] * 65536;
    const int32_t low = (int16_t)both, high = (both - low) / 65536;
    const int32_t sums[2] = {halves ? low : low + high, high};
    to->scale = magnitude * (1.0F / 127);
    for (int g = 0; g < 2; g++) {
        to->starts[g] = (uint32_t)(-zero * sums[g]);
        to->sums[g] = (float)sums[g];
    }
}

static void prepare_int8(const QuantLayout *l, const float *row, int64_t i, int64_t m, void *to) {
    const int zero = l->centre - level_shift(l);
    for (int64_t s = 0; s < l->steps; s++) {
        const float *x = row + s * QUANT_STEP;
        float padded[QUANT_STEP];
        if (l->k - s * QUANT_STEP < QUANT_STEP) {
            memset(padded, 0, sizeof padded);
            x = memcpy(padded, x, (size_t)(l->k % QUANT_STEP) * sizeof *x);
        }
        quantise_step(x, l->groups == 2, zero, (RowStep *)to + s * m + i);
    }
}

/* What a loop is specialised for. */
typedef struct {
    int groups;
    bool offsets;
    /* With PAIRED_DOTS: the quads whose products 16 bits can sum, or 0 if even one is too many. The
     * two nibbles of each level are then multiplied apart. */
    int run;
} Variant;

/* A step of VECS vectors of lanes. */
typedef struct {
    Ints quads[VECS][QUANT_QUADS], high_nibbles[VECS][QUANT_QUADS];
    Vec scales[VECS][2], offsets[VECS][2];
} Unpacked;

static inline Ints splat_quad(const RowStep *a, ptrdiff_t q) {
    uint32_t quad;
    memcpy(&quad, a->codes + 4 * q, sizeof quad);
    return (Ints){0} + quad;
}

#if PAIRED_DOTS
typedef uint16_t Shorts __attribute__((vector_size(sizeof(Ints))));

SPECIALISED Ints sum_run(const Ints *quads, const RowStep *a, int first, int n, int16_t weight) {
    Shorts sum = {0};
    UNROLLED
    for (int q = first; q < first + n; q++)
        sum += (Shorts)ints_multiply_pairs(quads[q], splat_quad(a, q));
    return ints_add_pairs((Ints)sum, weight);
}

/* Adds the products of group `g` to the sums of `rows` rows. */
SPECIALISED void sum_group(Variant x, int rows, const Unpacked *w, const RowStep *a, int g,
                           Ints sums[ROWS][VECS]) {
    const int n = QUANT_QUADS / x.groups, run = x.run && x.run < n ? x.run : n;
    UNROLLED
    for (int i = 0; i < rows * VECS; i++) {
        const int r = i / VECS, v = i % VECS;
        UNROLLED
        for (int q = g * n; q < (g + 1) * n; q += run)
            sums[r][v] += sum_run(w->quads[v], a + r, q, run, 1);
        if (!x.run) sums[r][v] += sum_run(w->high_nibbles[v], a + r, g * n, n, 16);
    }
}
#else
SPECIALISED void sum_group(Variant x, int rows, const Unpacked *w, const RowStep *a, int g,
                           Ints sums[ROWS][VECS]) {
    const int n = QUANT_QUADS / x.groups;
    UNROLLED
    for (int q = g * n; q < (g + 1) * n; q++) {
        UNROLLED
        for (int i = 0; i < rows * VECS; i++) {
            const int r = i / VECS, v = i % VECS;
            sums[r][v] = ints_dot(sums[r][v], w->quads[v][q], splat_quad(a + r, q));
        }
    }
}
#endif

/* The vectors' sums lie `apart`, which is 0 if they are one and the same. */
SPECIALISED void add_rows(Variant x, int rows, const Unpacked *w, const RowStep *a, float *sums,
                          int64_t sums_row, int64_t apart) {
    Vec totals[ROWS][VECS] = {0};
    UNROLLED
    for (int g = 0; g < x.groups; g++) {
        Ints dots[ROWS][VECS];
        UNROLLED
        for (int i = 0; i < rows * VECS; i++)
            dots[i / VECS][i % VECS] = (Ints){0} + a[i / VECS].starts[g];
        sum_group(x, rows, w, a, g, dots);
        UNROLLED
        for (int i = 0; i < rows * VECS; i++) {
            const int r = i / VECS, v = i % VECS;
            const Vec dot = vec_of_ints(dots[r][v]);
            if (g == 0)
                totals[r][v] = dot * w->scales[v][g];
            else
                totals[r][v] = vec_fma(dot, w->scales[v][g], totals[r][v]);
            if (x.offsets)
                totals[r][v] = vec_fma(vec_splat(a[r].sums[g]), w->offsets[v][g], totals[r][v]);
        }
    }
    UNROLLED
    for (int r = 0; r < rows; r++, sums += sums_row) {
        UNROLLED
        for (int v = 0; v < VECS; v++)
            totals[r][v] = vec_fma(totals[r][v], vec_splat(a[r].scale), vec_load(sums + v * apart));
        UNROLLED
        for (int v = 0; v < VECS; v++) vec_store(sums + v * apart, totals[r][v]);
    }
}

SPECIALISED void unpack_vector(Variant x, const QuantLayout *l, const uint8_t *panel,
                               QuantCursor at, ptrdiff_t lane, int v, Unpacked *w) {
    unpack_levels(l, panel + at.step, lane, w->quads[v]);
    UNROLLED
    for (int q = 0; q < QUANT_QUADS; q++) {
        if (level_shift(l)) w->quads[v][q] ^= 0x80808080U;
        if (!PAIRED_DOTS || x.run) continue;
        w->high_nibbles[v][q] = w->quads[v][q] >> 4 & 0x0f0f0f0fU;
        w->quads[v][q] &= 0x0f0f0f0fU;
    }
    UNROLLED
    for (int g = 0; g < x.groups; g++) {
        const Scaling s = unpack_scaling(l, x.offsets, panel, at, g, lane);
        w->scales[v][g] = s.scale;
        w->offsets[v][g] = s.offset;
        if (l->coding.zero_point) w->offsets[v][g] = -s.zero * s.scale;
    }
}

/* One step of the VECS panels that start at `panel` and lie `apart` panels apart. */
SPECIALISED void add_step(Variant x, const QuantLayout *l, const QuantTile *t, QuantCursor at,
                          const RowStep *a, int64_t panel, int64_t apart) {
    const int together = ROWS > 1 ? ROWS / x.groups : 1;
    const uint8_t *from = t->panels + panel * l->panel_bytes;
    UNROLLED
    for (int v = 0; v < VECS; v++)
        prefetch_step(l, from + v * apart * l->panel_bytes, at, QUANT_PREFETCH_BYTES);
#pragma GCC unroll 1
    for (int lane = 0; lane < QUANT_PANEL; lane += LANES) {
        Unpacked w;
        UNROLLED
        for (int v = 0; v < VECS; v++)
            unpack_vector(x, l, from + v * apart * l->panel_bytes, at, lane, v, &w);
        float *sums = t->sums + panel * QUANT_PANEL + lane;
        int64_t i = 0;
        for (; together > 1 && i + together <= t->m; i += together)
            add_rows(x, together, &w, a + i, sums + i * t->sums_row, t->sums_row,
                     apart * QUANT_PANEL);
#pragma GCC unroll 1
        for (; i < t->m; i++)
            add_rows(x, 1, &w, a + i, sums + i * t->sums_row, t->sums_row, apart * QUANT_PANEL);
    }
}

/* `t` and `l` are the caller's own copies, of which the compiler knows that no store changes them.
 */
SPECIALISED void add_tile(Variant x, const QuantTile *t, const QuantLayout *l) {
    const int64_t rounds = quant_rounds(t);
    const QuantCursor start = quant_seek(l, 0);
    for (int64_t round = 0; round < rounds; round++) {
        QuantCursor at = start;
        for (int64_t s = 0; s < l->steps; s++, quant_advance(l, &at))
            for (int64_t panel = round; panel < t->n_panels; panel += VECS * rounds)
                add_step(x, l, t, at, (const RowStep *)t->a + s * t->m, panel,
                         panel + rounds < t->n_panels ? rounds : 0);
    }
}

/* Each quad adds two products to a sum of 16 bits. Three lengths of runs keep the loops few. */
SPECIALISED int run_of(const QuantLayout *l) {
    if (!PAIRED_DOTS) return QUANT_QUADS;
    const int most = INT16_MAX / (2 * INT8_MAX * l->highest_level);
    return most >= QUANT_QUADS / l->groups ? QUANT_QUADS : most >= 2 ? 2 : 0;
}

SPECIALISED bool add_usual_row(const QuantTile *tile, QuantCoding usual) {
    QuantTile t = *tile;
    QuantLayout l = *t.layout;
    if (t.m != 1 || !assume_coding(&l, usual)) return false;
    t.m = 1;
    add_tile((Variant){.groups = l.groups, .offsets = usual.offset, .run = run_of(&l)}, &t, &l);
    return true;
}

SPECIALISED void add_tile_in_runs(int run, const QuantTile *tile) {
    const QuantTile t = *tile;
    const QuantLayout l = *t.layout;
    if (l.groups == 1 && !l.coding.offset)
        add_tile((Variant){.groups = 1, .run = run}, &t, &l);
    else if (l.groups == 1)
        add_tile((Variant){.groups = 1, .offsets = true, .run = run}, &t, &l);
    else if (!l.coding.offset)
        add_tile((Variant){.groups = 2, .run = run}, &t, &l);
    else
        add_tile((Variant){.groups = 2, .offsets = true, .run = run}, &t, &l);
}

OUT_OF_LINE bool multiply_usual_row(const QuantTile *t) {
    return WITH_USUAL_CODING(add_usual_row, t);
}

static void multiply_int8(const QuantTile *t) {
    clear_sums(t);
    if (multiply_usual_row(t)) return;
    if (run_of(t->layout) == QUANT_QUADS)
        add_tile_in_runs(QUANT_QUADS, t);
    else if (run_of(t->layout) == 2)
        add_tile_in_runs(2, t);
    else
        add_tile_in_runs(0, t);
}
