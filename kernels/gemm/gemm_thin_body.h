/* Part of kernels/gemm/gemm_body.h: products of so few rows that reading B from memory bounds them.
 */
#pragma once

/* ---- Packed panels
 *
 * A core fetches fastest from several places at once. So the panels are taken as STREAMS stretches,
 * and one panel of each advances in turn by a short burst. */

enum { STREAMS = 4, BURST_BYTES = 1024, MOST_STRIPS = GEMM_THIN_ROWS / GEMM_MR };

/* Some steps along k, in the current panel of each stream. */
typedef struct {
    const char *b[STREAMS]; /* At step 0. A stream that has ended repeats the one before. */
    int n_live;
    int64_t from, to, a_step;
} Burst;

/* One step of one stream. With more than two rows the hardware falls behind in fetching. */
SPECIALISED void add_step(Vec (*sums)[VECS], const Strip *s, int64_t at, const char *b, int rows,
                          GemmFormat format) {
    Vec right[VECS];
    UNROLLED for (int line = 0; line < NR * gemm_format_bytes(format); line += LINE_BYTES) {
        if (rows > 2) __builtin_prefetch(b + line + BURST_BYTES);
    }
    UNROLLED for (int64_t v = 0; v < VECS; v++) right[v] = vec_load_as(format, b, v * LANES);
    UNROLLED for (int i = 0; i < rows; i++) {
        Vec left = vec_splat(s->a[i][at]);
        UNROLLED for (int v = 0; v < VECS; v++) sums[i][v] = vec_fma(left, right[v], sums[i][v]);
    }
}

/* Adds a burst to the sums of each stream. Where rows are few, several streams go together, so that
 * no FMA waits for the one before. */
SPECIALISED void add_burst(Sums *sums, const Strip *s, const Burst *burst, int each,
                           GemmFormat format) {
    const int together = each == 1 ? STREAMS : each <= GEMM_MR / 2 ? 2 : 1;
    const int rows = together * each, vecs = VECS;
    const int64_t step_bytes = NR * gemm_format_bytes(format);
    for (int first = 0; first < burst->n_live; first += together) {
        Sums kept;
        EACH_SUM(i, v) kept[i][v] = vec_load((Real *)&sums[first + i / each][i % each][v]);
        for (int64_t p = burst->from; p < burst->to; p++) {
            UNROLLED for (int64_t g = 0; g < together; g++) {
                int64_t at = p * burst->a_step;
                /* Else the compiler keeps A for the next stream, and there is no register left. */
                if (rows == GEMM_MR && together > 1) __asm__ volatile("" : "+r"(at));
                add_step(kept + g * each, s, at, burst->b[first + g] + p * step_bytes, each,
                         format);
            }
        }
        EACH_SUM(i, v) vec_store((Real *)&sums[first + i / each][i % each][v], kept[i][v]);
    }
}

SPECIALISED void add_burst_as(GemmFormat format, Sums *sums, const Strip *s, const Burst *burst) {
    switch (s->n_rows) {
    case 1: add_burst(sums, s, burst, 1, format); break;
    case 2: add_burst(sums, s, burst, 2, format); break;
    case 3: add_burst(sums, s, burst, 3, format); break;
    case 4: add_burst(sums, s, burst, 4, format); break;
    case 5: add_burst(sums, s, burst, 5, format); break;
    default: add_burst(sums, s, burst, GEMM_MR, format);
    }
}

OUT_OF_LINE void add_any_burst(GemmFormat format, Sums *sums, const Strip *s, const Burst *burst) {
    WITH_FORMAT(format, add_burst_as, sums, s, burst);
}

/* A bias comes from memory too, and waiting for it at the end would stall every stream. */
SPECIALISED void fetch_epilogue(const GemmTile *t, int64_t column) {
    const GemmEpilogue *f = &t->epilogue;
    for (int64_t j = column; j < min_i64(t->n, column + NR); j += LINE_REALS) {
        if (f->scale) __builtin_prefetch((const Real *)f->scale + j);
        if (f->bias) __builtin_prefetch((const Real *)f->bias + j);
        for (int64_t i = 0; i < t->m; i++) {
            if (f->residual)
                __builtin_prefetch((const Real *)f->residual + i * f->residual_row + j);
            __builtin_prefetch((const Real *)t->c + i * t->c_row + j, 1);
        }
    }
}

/* Panels `first`, `first + apart`, and so on. */
static void stream_panels(const GemmTile *t, const Strip *strips, int n_strips, int64_t first,
                          int64_t apart) {
    Burst burst = {.n_live = (int)ceil_div(ceil_div(t->n, NR) - first, apart), .a_step = t->a_step};
    Sums sums[MOST_STRIPS][STREAMS];
    for (int g = 0; g < STREAMS; g++) {
        burst.b[g] = gemm_b_at(t, (first + min_i64(g, burst.n_live - 1) * apart) * t->b_panel);
        fetch_epilogue(t, (first + min_i64(g, burst.n_live - 1) * apart) * NR);
        for (int s = 0; s < n_strips; s++)
            memset(sums[s][g], 0, (size_t)strips[s].n_rows * sizeof(Vec[VECS]));
    }
    /* One row takes all streams together, so they need not take turns. */
    const int64_t steps = t->m == 1 ? t->k : BURST_BYTES / NR / gemm_format_bytes(t->b_format);
    for (; burst.from < t->k; burst.from = burst.to) {
        burst.to = min_i64(t->k, burst.from + steps);
        for (int s = 0; s < n_strips; s++) add_any_burst(t->b_format, sums[s], &strips[s], &burst);
    }
    for (int g = 0; g < burst.n_live; g++)
        for (int s = 0; s < n_strips; s++)
            store_part(sums[s][g], t, &strips[s], (first + g * apart) * NR);
}

static void stream(const GemmTile *t) {
    Strip strips[MOST_STRIPS];
    int n_strips = 0;
    for (int64_t row = 0; row < t->m; row += strips[n_strips++].n_rows) {
        strips[n_strips] = (Strip){.first = row, .n_rows = strip_rows(t, t->m - row)};
        find_rows(t, &strips[n_strips]);
    }
    const int64_t apart = ceil_div(ceil_div(t->n, NR), STREAMS);
    for (int64_t first = 0; first < apart; first++)
        stream_panels(t, strips, n_strips, first, apart);
}

/* ---- Dot products */

/* LANES rows at a time: one transpose then adds up all their lanes. */
static void dots(const void *matrix, int64_t a_row, const void *vector, int64_t m, int64_t k,
                 void *result, int64_t y_stride) {
    const Real *a = matrix, *x = vector;
    Real *y = result;
    for (int64_t first = 0; first < m; first += LANES) {
        const Real *row[LANES];
        Vec sums[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) {
            row[i] = a + min_i64(first + i, m - 1) * a_row;
            sums[i] = vec_splat(0);
        }
        int64_t p = 0;
        for (; p + LANES <= k; p += LANES) {
            UNROLLED for (int i = 0; i < LANES; i++) {
                sums[i] = vec_fma(vec_load(row[i] + p), vec_load(x + p), sums[i]);
            }
        }
        if (p < k) {
            Vec rest = vec_load_first(x + p, (int)(k - p));
            UNROLLED for (int i = 0; i < LANES; i++) {
                sums[i] = vec_fma(vec_load_first(row[i] + p, (int)(k - p)), rest, sums[i]);
            }
        }
        vec_transpose(sums);
        UNROLLED for (int i = 1; i < LANES; i++) sums[0] += sums[i];
        Real totals[LANES];
        vec_store(totals, sums[0]);
        for (int i = 0; i < LANES && first + i < m; i++) y[(first + i) * y_stride] = totals[i];
    }
}
