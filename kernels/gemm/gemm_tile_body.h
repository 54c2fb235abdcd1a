/* Part of kernels/gemm/gemm_body.h: `multiply`, for products that arithmetic bounds. */
#pragma once

/* ---- One register tile */

enum { STEPS_PER_FETCH = 4, PANEL_LINES = (NR + LINE_REALS - 1) / LINE_REALS };
enum { LINES_PER_FETCH = PANEL_LINES > 1 ? 2 : 1 };

/* What is fetched into the L2 cache while a strip runs: adjacent lines, every STEPS_PER_FETCH
 * steps. Addresses are integers, since they may pass the end of their operand. */
typedef struct {
    uintptr_t start, per_panel, pace;
} Fetch;

/* Up to GEMM_MR rows of a tile. */
typedef struct {
    const Real *a[GEMM_MR];
    int64_t first, n_rows;
    Fetch fetch;
} Strip;

typedef Vec Sums[GEMM_MR][VECS];

/* What a specialised loop is compiled for. */
typedef struct {
    int rows, vecs;
    bool masked; /* The last vector has only `last` columns, which is not known when compiling. */
    int last;
    bool copies;       /* It fills b_copy. */
    GemmFormat format; /* Of B, if it copies. */
} Variant;

SPECIALISED bool is_partial(Variant is, int64_t v) { return is.masked && v == is.vecs - 1; }

/* Vector `v` of a register tile's row. */
SPECIALISED Vec load_columns(const Real *row, int64_t v, Variant is) {
    return is_partial(is, v) ? vec_load_first(row + v * LANES, is.last) : vec_load(row + v * LANES);
}

/* sum + a * b. Left to itself, gcc moves the sums between registers, and spills some. */
SPECIALISED Vec add_product(Vec sum, Vec a, Vec b) {
#if defined(FMA_INTO_SUM) && !defined(EMULATED_INTRINSICS)
    __asm__(FMA_INTO_SUM " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return vec_fma(a, b, sum);
#endif
}

// NOLINTBEGIN(performance-no-int-to-ptr)
SPECIALISED void fetch_into_l1(uintptr_t start, uintptr_t lines) {
    UNROLLED for (uintptr_t i = 0; i < lines; i++)
        __builtin_prefetch((const void *)(start + i * LINE_BYTES), 0, 3);
}

SPECIALISED void fetch_into_l2(uintptr_t start, uintptr_t lines) {
    UNROLLED for (uintptr_t i = 0; i < lines; i++)
        __builtin_prefetch((const void *)(start + i * LINE_BYTES), 0, 2);
}
// NOLINTEND(performance-no-int-to-ptr)

/* One step along k. */
SPECIALISED void add_outer_product(Sums sums, const Real *const *a, int64_t at, const char *b,
                                   Real **copy, Variant is) {
    const int rows = is.rows, vecs = is.vecs;
    Vec right[VECS];
    UNROLLED for (int v = 0; v < vecs; v++) {
        right[v] = is.masked ? load_columns((const Real *)b, v, is)
                             : vec_load_as(is.format, b, (int64_t)v * LANES);
        if (is.copies) vec_store(*copy + (int64_t)v * LANES, right[v]);
    }
    if (is.copies) *copy += NR;
    UNROLLED for (int i = 0; i < rows; i++) {
        Vec left = vec_splat(a[i][at]);
        UNROLLED for (int v = 0; v < vecs; v++) sums[i][v] =
            add_product(sums[i][v], left, right[v]);
    }
}

SPECIALISED void sum_panel(Sums sums, const GemmTile *t, const Strip *s, int64_t panel,
                           Variant is) {
    static const int64_t one_run = 0;
    const int rows = is.rows, vecs = is.vecs;
    Real *copy = is.copies ? (Real *)t->packing.b_copy + panel * NR * t->k : NULL;
    const int64_t size = is.copies ? gemm_format_bytes(is.format) : (int64_t)sizeof(Real);
    const Real *a[GEMM_MR];
    const char *b = (const char *)t->b + panel * t->b_panel * size;
    uintptr_t fetch = s->fetch.start + (uintptr_t)panel * s->fetch.per_panel;
    const int64_t *run = t->conv.runs ? t->conv.runs : &one_run,
                  length = t->conv.runs ? t->conv.run : t->k;
    const int64_t a_step = t->a_step, b_step = t->b_step * size;
    const uintptr_t lines = (uintptr_t)(size * vecs * LANES + LINE_BYTES - 1) / LINE_BYTES;
    UNROLLED for (int i = 0; i < rows; i++) {
        a[i] = s->a[i];
        UNROLLED for (int v = 0; v < vecs; v++) sums[i][v] = vec_splat(0);
    }
    for (int64_t k = t->k; k > 0; k -= length) {
        int64_t at = *run++, left = length;
        for (; left >= STEPS_PER_FETCH; left -= STEPS_PER_FETCH) {
            fetch_into_l2(fetch, LINES_PER_FETCH);
            fetch += s->fetch.pace;
            UNROLLED for (int p = 0; p < STEPS_PER_FETCH; p++, at += a_step, b += b_step) {
                PIN(at);
                PIN(b);
                /* The hardware does not follow the rows of a wide matrix. */
                if (is.copies)
                    fetch_into_l1((uintptr_t)b + STEPS_PER_FETCH * (uintptr_t)b_step, lines);
                add_outer_product(sums, a, at, b, &copy, is);
            }
        }
        for (; left > 0; left--, at += a_step, b += b_step)
            add_outer_product(sums, a, at, b, &copy, is);
    }
}

#define EACH_SUM(i, v)                                                                             \
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int64_t v = 0; v < vecs; v++)

SPECIALISED void store_sums(Sums sums, const GemmTile *t, int64_t row, int64_t column, Variant is) {
    const int rows = is.rows, vecs = is.vecs;
    const GemmEpilogue *f = &t->epilogue;
    const int64_t c_row = t->c_row;
    Real *c = (Real *)t->c + row * c_row + column;
    if (t->accumulate) {
        EACH_SUM(i, v) sums[i][v] += load_columns(c + i * c_row, v, is);
    }
    if (f->scale) {
        EACH_SUM(i, v) sums[i][v] *= load_columns((const Real *)f->scale + column, v, is);
    }
    if (f->bias) {
        EACH_SUM(i, v) sums[i][v] += load_columns((const Real *)f->bias + column, v, is);
    }
    if (f->residual) {
        const Real *residual = (const Real *)f->residual + row * f->residual_row + column;
        EACH_SUM(i, v) sums[i][v] += load_columns(residual + i * f->residual_row, v, is);
    }
    if (f->clamp) {
        EACH_SUM(i, v)
        sums[i][v] = vec_clamp(sums[i][v], vec_splat((Real)f->low), vec_splat((Real)f->high));
    }
    EACH_SUM(i, v) {
        if (is_partial(is, v))
            vec_store_first(c + i * c_row + v * LANES, sums[i][v], is.last);
        else
            vec_store(c + i * c_row + v * LANES, sums[i][v]);
    }
}

/* The same for an edge, of whose sums only those inside the result are stored. */
OUT_OF_LINE void store_part(Sums sums, const GemmTile *t, const Strip *s, int64_t column) {
    const GemmEpilogue *f = &t->epilogue;
    for (int64_t j = column, v = 0; j < t->n && v < VECS; j += LANES, v++) {
        int n = (int)min_i64(LANES, t->n - j);
        for (int64_t i = s->first; i < s->first + s->n_rows; i++) {
            Real *c = (Real *)t->c + i * t->c_row + j;
            Vec x = sums[i - s->first][v];
            if (t->accumulate) x += vec_load_first(c, n);
            if (f->scale) x *= vec_load_first((const Real *)f->scale + j, n);
            if (f->bias) x += vec_load_first((const Real *)f->bias + j, n);
            if (f->residual)
                x += vec_load_first((const Real *)f->residual + i * f->residual_row + j, n);
            if (f->clamp) x = vec_clamp(x, vec_splat((Real)f->low), vec_splat((Real)f->high));
            vec_store_first(c, x, n);
        }
    }
}

SPECIALISED void multiply_edge(const GemmTile *t, const Strip *s, int64_t panel, Variant is) {
    const int rows = is.rows, vecs = is.vecs;
    Sums sums, spilled;
    sum_panel(sums, t, s, panel, is);
    if (s->n_rows == rows && !t->packing.padded) {
        store_sums(sums, t, s->first, panel * NR, is);
        return;
    }
    EACH_SUM(i, v) spilled[i][v] = sums[i][v];
    store_part(spilled, t, s, panel * NR);
}

OUT_OF_LINE void multiply_padded(const GemmTile *t, const Strip *s, int64_t panel) {
    multiply_edge(t, s, panel, (Variant){GEMM_MR, VECS});
}

/* The columns that fill no panel, with no more vectors than they need. */
SPECIALISED void multiply_peeled(const GemmTile *t, const Strip *s, int rows, bool copies) {
    int columns = (int)(t->n % NR), last = (columns + LANES - 1) % LANES + 1;
    UNROLLED for (int vecs = 1; vecs <= VECS; vecs++) {
        if (columns - last != (vecs - 1) * LANES) continue;
        const Variant masked = {.rows = rows,
                                .vecs = vecs,
                                .masked = true,
                                .last = last,
                                .copies = copies,
                                .format = REAL_FORMAT};
        if (last == LANES && vecs < VECS && rows == GEMM_MR && !copies)
            multiply_edge(t, s, t->n / NR, (Variant){rows, vecs});
        else
            multiply_edge(t, s, t->n / NR, masked);
    }
}

/* A strip repeats its last row up to GEMM_MR, so these two serve every count of rows. */
OUT_OF_LINE void multiply_peeled_short(const GemmTile *t, const Strip *s) {
    multiply_peeled(t, s, GEMM_MR / 2, false);
}
OUT_OF_LINE void multiply_peeled_tall(const GemmTile *t, const Strip *s) {
    multiply_peeled(t, s, GEMM_MR, false);
}

OUT_OF_LINE void multiply_peeled_copying(const GemmTile *t, const Strip *s) {
    multiply_peeled(t, s, GEMM_MR, true);
}

/* What a register tile's sums are added to arrives while they are made. */
SPECIALISED void fetch_terms(const Real *terms, int64_t stride, int rows) {
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < NR; j += LINE_REALS)
            __builtin_prefetch(terms + i * stride + j);
    }
}

SPECIALISED void multiply_panels(const GemmTile *t, const Strip *s, Variant is) {
    const int rows = is.rows;
    const GemmEpilogue *f = &t->epilogue;
    for (int64_t panel = 0; panel < t->n / NR; panel++) {
        const int64_t column = panel * NR;
        if (t->accumulate) fetch_terms((Real *)t->c + s->first * t->c_row + column, t->c_row, rows);
        if (f->residual)
            fetch_terms((const Real *)f->residual + s->first * f->residual_row + column,
                        f->residual_row, rows);
        Sums sums;
        sum_panel(sums, t, s, panel, is);
        store_sums(sums, t, s->first, column, is);
    }
}

SPECIALISED void multiply_rows(const GemmTile *t, const Strip *s, int rows) {
    multiply_panels(t, s, (Variant){rows, VECS});
}

OUT_OF_LINE void multiply_1(const GemmTile *t, const Strip *s) { multiply_rows(t, s, 1); }
OUT_OF_LINE void multiply_2(const GemmTile *t, const Strip *s) { multiply_rows(t, s, 2); }
OUT_OF_LINE void multiply_3(const GemmTile *t, const Strip *s) { multiply_rows(t, s, 3); }
OUT_OF_LINE void multiply_4(const GemmTile *t, const Strip *s) { multiply_rows(t, s, 4); }
OUT_OF_LINE void multiply_5(const GemmTile *t, const Strip *s) { multiply_rows(t, s, 5); }
OUT_OF_LINE void multiply_6(const GemmTile *t, const Strip *s) { multiply_rows(t, s, 6); }

/* The same as multiply_6 for a tile with no runs and nothing to add. In a shallow product, asking
 * for those at every register tile takes a tenth of the time. */
OUT_OF_LINE void multiply_bare(const GemmTile *t, const Strip *s) {
    const GemmTile bare = {.n = t->n,
                           .k = t->k,
                           .a_step = t->a_step,
                           .b = t->b,
                           .b_step = t->b_step,
                           .b_panel = t->b_panel,
                           .c = t->c,
                           .c_row = t->c_row};
    multiply_rows(&bare, s, GEMM_MR);
}

SPECIALISED void multiply_copying_as(GemmFormat format, const GemmTile *t, const Strip *s) {
    multiply_panels(t, s,
                    (Variant){.rows = GEMM_MR, .vecs = VECS, .copies = true, .format = format});
}

OUT_OF_LINE void multiply_copying(const GemmTile *t, const Strip *s) {
    WITH_FORMAT(t->b_format, multiply_copying_as, t, s);
}

/* One vector of columns at a time, since no load of A serves more than one. */
SPECIALISED void sum_depthwise(Sums sums, const GemmTile *t, const Strip *s, int64_t panel, int v,
                               int lanes) {
    const int64_t length = t->conv.runs ? t->conv.run : t->k;
    const Real *b = (const Real *)t->b + panel * t->b_panel + (int64_t)v * LANES;
    UNROLLED for (int i = 0; i < GEMM_MR; i++) sums[i][v] = vec_splat(0);
    for (int64_t run = 0; run * length < t->k; run++) {
        int64_t at = (t->conv.runs ? t->conv.runs[run] : 0) + panel * NR + (int64_t)v * LANES;
        for (int64_t p = 0; p < length; p++, at += t->a_step, b += t->b_step) {
            Vec right = lanes == LANES ? vec_load(b) : vec_load_first(b, lanes);
            UNROLLED for (int i = 0; i < GEMM_MR; i++) {
                const Real *a = s->a[i] + at;
                Vec left = lanes == LANES ? vec_load(a) : vec_load_first(a, lanes);
                sums[i][v] = vec_fma(left, right, sums[i][v]);
            }
        }
    }
}

OUT_OF_LINE void multiply_depthwise(const GemmTile *t, const Strip *s) {
    int64_t panel = 0;
    for (; s->n_rows == GEMM_MR && panel < t->n / NR; panel++) {
        Sums sums;
        UNROLLED for (int v = 0; v < VECS; v++) sum_depthwise(sums, t, s, panel, v, LANES);
        store_sums(sums, t, s->first, panel * NR, (Variant){GEMM_MR, VECS});
    }
    for (; panel * NR < t->n; panel++) {
        Sums sums;
        int64_t left = t->n - panel * NR;
        for (int v = 0; v < VECS && left > 0; v++, left -= LANES)
            sum_depthwise(sums, t, s, panel, v, (int)min_i64(left, LANES));
        store_part(sums, t, s, panel * NR);
    }
}

/* ---- Strips of tiles */

static inline void multiply_last_columns(const GemmTile *t, const Strip *s) {
    if (t->n % NR == 0) return;
    if (t->packing.padded)
        multiply_padded(t, s, t->n / NR);
    else if (s->n_rows <= GEMM_MR / 2)
        multiply_peeled_short(t, s);
    else
        multiply_peeled_tall(t, s);
}

static inline void multiply_strip(const GemmTile *t, const Strip *s, bool bare) {
    static void (*const by_rows[GEMM_MR])(const GemmTile *, const Strip *) = {
        multiply_1, multiply_2, multiply_3, multiply_4, multiply_5, multiply_6};
    if (t->conv.depthwise) {
        multiply_depthwise(t, s);
    } else if (t->packing.padded && s->n_rows < GEMM_MR) {
        for (int64_t panel = 0; panel * NR < t->n; panel++) multiply_padded(t, s, panel);
    } else {
        if (t->n >= NR)
            (bare && s->n_rows == GEMM_MR ? multiply_bare : by_rows[s->n_rows - 1])(t, s);
        multiply_last_columns(t, s);
    }
}

/* The first strip of a tile with b_copy. Returns the tile for the others. */
static GemmTile multiply_and_pack(const GemmTile *t, const Strip *s) {
    GemmTile rest = *t;
    rest.b_format = REAL_FORMAT;
    rest.b = t->packing.b_copy;
    rest.b_step = NR;
    rest.b_panel = NR * t->k;
    rest.packing.b_copy = NULL;
    multiply_copying(t, s);
    if (t->n % NR == 0) return rest;
#ifndef REAL_IS_DOUBLE
    if (gemm_is_half(t->b_format)) {
        const int64_t panel = t->n / NR;
        widen(t->b_format, gemm_b_at(t, panel * t->b_panel), rest.b_panel,
              (Real *)t->packing.b_copy + panel * rest.b_panel);
        multiply_last_columns(&rest, s);
        return rest;
    }
#endif
    multiply_peeled_copying(t, s);
    return rest;
}

/* Fewer than four rows leave the FMA units waiting for their own results, so the last two strips
 * share their rows where A's layout allows. */
static int64_t strip_rows(const GemmTile *t, int64_t left) {
    if (left <= GEMM_MR) return left;
    return left < GEMM_MR + 4 && !t->packing.a_panel ? 4 : GEMM_MR;
}

static void find_rows(const GemmTile *t, Strip *s) {
    const int64_t last = t->packing.padded ? GEMM_MR - 1 : s->n_rows - 1;
    if (t->conv.rows) {
        UNROLLED for (int i = 0; i < GEMM_MR; i++) s->a[i] =
            (const Real *)t->a + t->conv.rows[s->first + min_i64(i, last)];
        return;
    }
    const Real *a =
        (const Real *)t->a +
        (t->packing.a_panel ? s->first / GEMM_MR * t->packing.a_panel : s->first * t->a_row);
    UNROLLED for (int i = 0; i < GEMM_MR; i++) {
        s->a[i] = a;
        PIN(a); /* Vectorising these sums would be slower. */
        a += i < last ? t->a_row : 0;
    }
}

static uintptr_t in_bytes(int64_t reals) { return (uintptr_t)reals * sizeof(Real); }

/* One of the parts in which the next piece of B is fetched: some of its steps. Packed panels are
 * gone through in order, in longer paces if the parts are few, and the hardware fetches the lines
 * between. Of other panels a part takes one fetch's worth of columns. */
static Fetch fetch_of_next(const GemmTile *t, int64_t part, int64_t parts) {
    if (t->prefetch.step <= NR) {
        const uintptr_t pace = in_bytes(STEPS_PER_FETCH * t->prefetch.step) / (uintptr_t)parts;
        const uintptr_t paces_before = (uintptr_t)(part * t->k / STEPS_PER_FETCH);
        return (Fetch){.start = (uintptr_t)t->prefetch.b + paces_before * pace,
                       .per_panel = in_bytes(t->prefetch.panel),
                       .pace = pace};
    }
    int64_t step = part % STEPS_PER_FETCH * (t->k / STEPS_PER_FETCH);
    int64_t offset =
        step * t->prefetch.step + part / STEPS_PER_FETCH * LINES_PER_FETCH * LINE_REALS;
    return (Fetch){.start = (uintptr_t)t->prefetch.b + in_bytes(offset),
                   .per_panel = in_bytes(t->prefetch.panel),
                   .pace = in_bytes(t->prefetch.step)};
}

/* The next strip of A, relative to this one's last row: a row in each panel, or where the rows
 * follow one another and the panels are few, several. */
static Fetch fetch_of_rows(const GemmTile *t) {
    /* Rows that lie whole pages apart share their cache sets, which cannot hold two strips. */
    if (t->conv.rows || t->a_step != 1 || t->a_row % PAGE_REALS == 0) return (Fetch){0};
    int64_t rows = t->a_row != t->k || t->n >= (int64_t)GEMM_MR * NR ? 1
                   : t->n >= 3 * (int64_t)NR                         ? 2
                   : t->n >= 2 * (int64_t)NR                         ? 3
                                                                     : GEMM_MR;
    return (Fetch){.start = in_bytes(t->a_row),
                   .per_panel = in_bytes(rows * t->a_row),
                   .pace = in_bytes(rows * STEPS_PER_FETCH)};
}

static void multiply(const GemmTile *t) {
    const bool bare = !t->conv.runs && !t->accumulate && !gemm_has_epilogue(&t->epilogue);
    const Fetch rows = fetch_of_rows(t);
    /* The strips that fetch B are spread out, so that memory is busy all the time. */
    const int64_t most =
        STEPS_PER_FETCH * PANEL_LINES / (t->prefetch.step <= NR ? 1 : LINES_PER_FETCH);
    const int64_t spacing = max_i64(1, t->m / GEMM_MR / most);
    const int64_t offset = t->packing.b_copy ? 1 : 0; /* The strip that packs has enough to read. */
    const int64_t parts = max_i64(1, min_i64(most, ceil_div(t->m, GEMM_MR) - offset));
    int64_t part = t->prefetch.b ? 0 : parts;
    GemmTile rest;
    Strip s;
    s.first = 0;
    for (int64_t strip = 0; s.first < t->m; strip++, s.first += s.n_rows) {
        s.n_rows = strip_rows(t, t->m - s.first);
        find_rows(t, &s);
        if (part < parts && strip == part * spacing + offset)
            s.fetch = fetch_of_next(t, part++, parts);
        else
            s.fetch = (Fetch){.start = (uintptr_t)s.a[GEMM_MR - 1] + rows.start,
                              .per_panel = rows.per_panel,
                              .pace = rows.pace};
        if (t->packing.b_copy) {
            rest = multiply_and_pack(t, &s);
            t = &rest;
        } else {
            multiply_strip(t, &s, bare);
        }
    }
}
