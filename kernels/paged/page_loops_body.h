/* The PageLoops, written once for every instruction set. Follows a kernels/simd/math_*.h, and:
 *   MOST_VECTORS             2 or 4: how many of them in each of TILE_ROWS rows fit in registers
 *   vec_store_f16(p, x) */
#pragma once

#include <math.h>

#include "kernels/paged/page_loops.h"
#include "mesh/half.h"

enum {
    CACHE_LINE = 64,
    /* A row's sums are rescaled only when a weight would pass 2 to this power, which is seldom. */
    HEADROOM = 8,
    /* From so many queries on, it pays to widen a page once for all their tiles. */
    ROWS_TO_WIDEN = 3 * TILE_ROWS,
};

SPECIALISED int element_bytes(DType dtype) { return dtype == DTYPE_F32 ? 4 : 2; }

SPECIALISED Vec load_as(DType dtype, const char *row, int64_t column) {
    if (dtype == DTYPE_F32) return vec_load((const float *)row + column);
    const uint16_t *halves = (const uint16_t *)row + column;
    return dtype == DTYPE_F16 ? vec_load_f16(halves) : vec_load_bf16(halves);
}

/* What a product prefetches: `step` bytes for each row of b. The tiles of queries take a part of
 * the next page each, so that memory is busy all the time. */
typedef struct {
    const char *first;
    int64_t step;
} Ahead;

/* c += a b, or c = a b. The rows of b and c have `columns` elements. */
typedef struct {
    const float *a;
    int64_t a_stride, depth, columns;
    const char *b;
    Ahead ahead;
    float *c;
    bool adds;
} Product;

SPECIALISED void multiply_tile(const Product *p, int64_t column, DType dtype, int rows,
                               int vectors) {
    const int size = element_bytes(dtype);
    const int64_t columns = p->columns, a_stride = p->a_stride, depth = p->depth;
    const char *b = p->b + column * size, *next = p->ahead.first + column * size;
    const int64_t step = p->ahead.step;
    const float *a = p->a;
    float *c = p->c + column;
    Vec sums[TILE_ROWS][MOST_VECTORS];
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++)
#pragma GCC unroll 4
        for (int64_t v = 0; v < vectors; v++)
            sums[r][v] = p->adds ? vec_load(c + r * columns + v * LANES) : vec_splat(0);
    for (int64_t k = 0; k < depth; k++, b += columns * size, next += step) {
        Vec row[MOST_VECTORS];
#pragma GCC unroll 4
        for (int64_t v = 0; v < vectors; v++) {
            if (v * LANES * size % CACHE_LINE == 0)
                __builtin_prefetch(next + v * LANES * size, 0, 3);
            row[v] = load_as(dtype, b, v * LANES);
        }
#pragma GCC unroll 8
        for (int r = 0; r < rows; r++) {
            Vec factor = vec_splat(a[r * a_stride + k]);
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++) sums[r][v] = vec_mul_add(factor, row[v], sums[r][v]);
        }
    }
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++)
#pragma GCC unroll 4
        for (int64_t v = 0; v < vectors; v++) vec_store(c + r * columns + v * LANES, sums[r][v]);
}

SPECIALISED void multiply_rows(const Product *p, DType dtype, int rows) {
    enum { WIDEST = MOST_VECTORS * LANES, PAIR = 2 * LANES };
    int64_t column = 0;
    for (; (int)WIDEST > PAIR && column + WIDEST <= p->columns; column += WIDEST)
        multiply_tile(p, column, dtype, rows, MOST_VECTORS);
    for (; column + PAIR <= p->columns; column += PAIR) multiply_tile(p, column, dtype, rows, 2);
    if ((int)PAIR > COLUMN_UNIT && column < p->columns) multiply_tile(p, column, dtype, rows, 1);
}

SPECIALISED void multiply_as(const Product *p, DType dtype, int rows) {
    switch (rows) {
    case 1: multiply_rows(p, dtype, 1); break;
    case 2: multiply_rows(p, dtype, 2); break;
    case 3: multiply_rows(p, dtype, 3); break;
    case 4: multiply_rows(p, dtype, 4); break;
    case 5: multiply_rows(p, dtype, 5); break;
    default: multiply_rows(p, dtype, TILE_ROWS);
    }
}

static void multiply(const Product *p, DType dtype, int rows) {
    if (dtype == DTYPE_F32)
        multiply_as(p, DTYPE_F32, rows);
    else if (dtype == DTYPE_F16)
        multiply_as(p, DTYPE_F16, rows);
    else
        multiply_as(p, DTYPE_BF16, rows);
}

/* The tokens of the page, from `begin` up to `end`, that a query sees. */
typedef struct {
    int64_t begin, end;
} Seen;

static inline Seen seen_by(const Queries *q, int row, int64_t page_position) {
    int64_t end = q->positions[row] + 1 - page_position;
    return (Seen){.begin = min_i64(max_i64(end - q->window, 0), PAGE_TOKENS),
                  .end = max_i64(min_i64(end, PAGE_TOKENS), 0)};
}

static void raise_top(const Queries *q, int row, const float *scores) {
    Vec largest = vec_splat(q->tops[row]);
    for (int j = 0; j < PAGE_TOKENS; j += LANES) largest = vec_max(vec_load(scores + j), largest);
    float top = vec_largest(largest);
    Vec factor = vec_exp2_negative(vec_splat(q->tops[row] - top));
    float *sums = q->sums + row * q->width, *totals = q->totals + (int64_t)row * COLUMN_UNIT;
    for (int64_t i = 0; i < q->width; i += LANES) vec_store(sums + i, vec_load(sums + i) * factor);
    vec_store(totals, vec_load(totals) * factor);
    q->tops[row] = top;
}

/* Turns the scores of the queries from `first` on into weights. */
static void weigh(const Queries *q, int first, int rows, float (*scores)[PAGE_TOKENS]) {
    Vec excess = vec_splat(0);
    for (int r = 0; r < rows; r++)
        for (int j = 0; j < PAGE_TOKENS; j += LANES)
            excess = vec_max(vec_load(scores[r] + j) - q->tops[first + r], excess);
    if (vec_largest(excess) > HEADROOM)
        for (int r = 0; r < rows; r++) raise_top(q, first + r, scores[r]);
    for (int r = 0; r < rows; r++) {
        float *totals = q->totals + (int64_t)(first + r) * COLUMN_UNIT, top = q->tops[first + r];
        Vec total = vec_load(totals);
        for (int j = 0; j < PAGE_TOKENS; j += LANES) {
            Vec weights = vec_exp2_negative(vec_load(scores[r] + j) - top);
            vec_store(scores[r] + j, weights);
            total += weights;
        }
        vec_store(totals, total);
    }
}

static void add_bias(const Queries *q, int row, int64_t page_position, float *scores) {
    const Seen seen = seen_by(q, row, page_position);
    const int64_t first = q->bias_by_key ? page_position : q->positions[row] - page_position;
    const int64_t step = q->bias_by_key ? 1 : -1;
    for (int64_t j = seen.begin; j < seen.end; j++)
        scores[j] += q->biases[row][first + step * j] * (float)M_LOG2E;
}

/* Slots that no query sees hold what another sequence left, perhaps NaN. So their scores are
 * overwritten, and their values are never read. */
static void attend_tile(const Queries *q, int first, int rows, const PageHead *page,
                        Ahead keys_ahead, Ahead values_ahead) {
    const Seen earliest = seen_by(q, first, page->position);
    const Seen latest = seen_by(q, first + rows - 1, page->position);
    if (earliest.begin >= latest.end) return;
    _Alignas(CACHE_LINE) float scores[TILE_ROWS][PAGE_TOKENS];
    multiply(&(Product){.a = q->scaled + first * q->depth,
                        .a_stride = q->depth,
                        .depth = q->depth,
                        .columns = PAGE_TOKENS,
                        .b = page->data,
                        .ahead = keys_ahead,
                        .c = (float *)scores},
             page->dtype, rows);
    for (int r = 0; q->softcap > 0 && r < rows; r++)
        for (int j = 0; j < PAGE_TOKENS; j += LANES)
            vec_store(scores[r] + j, vec_tanh(vec_load(scores[r] + j) / q->softcap) * q->softcap);
    for (int r = 0; q->biases && r < rows; r++) add_bias(q, first + r, page->position, scores[r]);
    for (int r = 0; (latest.begin > 0 || earliest.end < PAGE_TOKENS) && r < rows; r++) {
        Seen seen = seen_by(q, first + r, page->position);
        for (int64_t j = 0; j < seen.begin; j++) scores[r][j] = -INFINITY;
        for (int64_t j = seen.end; j < PAGE_TOKENS; j++) scores[r][j] = -INFINITY;
    }
    for (uint32_t bits = page->hidden; bits; bits &= bits - 1)
        for (int r = 0; r < rows; r++) scores[r][__builtin_ctz(bits)] = -INFINITY;
    weigh(q, first, rows, scores);
    int64_t values =
        (q->depth * PAGE_TOKENS + earliest.begin * q->width) * element_bytes(page->dtype);
    multiply(&(Product){.a = (float *)scores + earliest.begin,
                        .a_stride = PAGE_TOKENS,
                        .depth = latest.end - earliest.begin,
                        .columns = q->width,
                        .b = page->data + values,
                        .ahead = values_ahead,
                        .c = q->sums + first * q->width,
                        .adds = true},
             page->dtype, rows);
}

static void attend(const Queries *q, PageHead page) {
    if (q->n >= ROWS_TO_WIDEN && page.dtype != DTYPE_F32) {
        for (int64_t i = 0; i < (q->depth + q->width) * PAGE_TOKENS; i += LANES) {
            __builtin_prefetch(page.next + 2 * i, 0, 3);
            vec_store(q->widened + i, load_as(page.dtype, page.data, i));
        }
        page.data = page.next = (const char *)q->widened;
        page.dtype = DTYPE_F32;
    }
    const int tiles = (int)ceil_div(q->n, TILE_ROWS), size = element_bytes(page.dtype);
    Ahead keys = {.first = page.next, .step = PAGE_TOKENS * size / tiles};
    Ahead values = {.first = page.next + q->depth * PAGE_TOKENS * size,
                    .step = q->width * size / tiles};
    for (int first = 0, left = tiles; left > 0; left--) {
        int rows = left == 1 ? q->n - first : (q->n - first + left - 1) / left;
        attend_tile(q, first, rows, &page, keys, values);
        first += rows;
        keys.first += keys.step * q->depth;
        values.first += values.step * PAGE_TOKENS;
    }
}

static void narrow(const float *x, int64_t n, DType dtype, void *y) {
    uint16_t *halves = y;
    if (dtype == DTYPE_F32) memcpy(y, x, (size_t)n * sizeof *x);
    for (int64_t i = 0; dtype == DTYPE_BF16 && i < n; i++) halves[i] = f32_to_bf16(x[i]);
    for (int64_t i = 0; dtype == DTYPE_F16 && i < n; i += LANES)
        vec_store_f16(halves + i, vec_load_first(x + i, (int)min_i64(n - i, LANES)));
}

static const PageLoops loops = {.attend = attend, .narrow = narrow};
