/* Products with packed weights on AMX, in bf16.
 *
 * Tiles of int8 would have to leave their registers after each step, to be scaled. So the weights
 * are scaled first, and rounded to bf16, while the tiles work on those before them. */
#include "kernels/quant/kernel.h"

#if defined(__x86_64__)
#include "kernels/quant/bytes_avx512.h"
#include "kernels/quant/unpack_body.h"
#include "kernels/simd/tiles.h"

enum { TILE_ROWS = 16, TILE_BYTES = TILE_ROWS * QUANT_LINE };

/* A tile of A is [steps][rows][32]. */
static void prepare_bf16(const QuantLayout *l, const float *row, int64_t i, int64_t m, void *to) {
    for (int64_t s = 0; s < l->steps; s++, row += QUANT_STEP) {
        const int64_t n = min_i64(QUANT_STEP, l->k - s * QUANT_STEP);
        const Vec low = vec_load_first(row, (int)min_i64(n, LANES));
        const Vec high = n > LANES ? vec_load_first(row + LANES, (int)n - LANES) : vec_splat(0);
        _mm512_store_si512((char *)to + (s * m + i) * QUANT_LINE,
                           (__m512i)_mm512_cvtne2ps_pbh(high, low));
    }
}

/* Rounding here is cutting off, which this makes up for on average. It is less than a last place,
 * so that what bf16 holds exactly stays as it is. */
#define ROUNDING_FACTOR (1 + 0x1.7p-9F)

/* Replaces the bytes of `into` that `mask` names by bytes of the same lane of `from`. Each byte of
 * `places` says by which. The constants are hidden, or clang would choose slower instructions. */
static inline __m512i move_bytes(__m512i into, __mmask64 mask, __m512i from, uint32_t places) {
    const Ints lanes = {0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
    Ints indices = lanes * 0x01010101 + places;
#if defined(__clang__)
    __asm__("" : "+v"(indices));
    __asm__("" : "+k"(mask));
#endif
    return _mm512_mask_shuffle_epi8(into, mask, from, (__m512i)indices);
}

/* A level of 7 bits, put into the third byte of this float, is added to it. */
#define NARROW_BASE 128.0F

/* Elements are (raised level - zero) * scale + offset, where a narrow level is raised by
 * NARROW_BASE, and a wide one, in the second byte, by 256 times that. */
SPECIALISED Scaling raised_scaling(bool wide, Scaling s) {
    /* With 16 bits in the scale, the offset of narrow levels takes in their zero exactly. */
    s.scale = (Vec)((Ints)(s.scale * ROUNDING_FACTOR) & ~255U);
    s.offset *= ROUNDING_FACTOR;
    s.zero += wide ? 256 * NARROW_BASE : NARROW_BASE;
    if (!wide) s.offset = vec_fma(-s.zero, s.scale, s.offset);
    return s;
}

SPECIALISED __m512i scale_byte(bool wide, Ints quad, uint32_t byte, const Scaling *s) {
    Vec x = (Vec)move_bytes((__m512i)vec_splat(wide ? 256 * NARROW_BASE : NARROW_BASE),
                            wide ? 0x2222222222222222 : 0x4444444444444444, (__m512i)quad,
                            byte * 0x01010101);
    if (wide) x -= s->zero;
    return (__m512i)vec_fma(x, s->scale, s->offset);
}

SPECIALISED void expand_levels(bool wide, const QuantLayout *l, const uint8_t *panel,
                               QuantCursor at, char *to) {
    Ints quads[QUANT_QUADS];
    unpack_levels(l, panel + at.step, 0, quads);
    Scaling s = {0};
    UNROLLED
    for (int q = 0; q < QUANT_QUADS; q++) {
        if (q == 0 || (q == QUANT_QUADS / 2 && l->groups == 2))
            s = raised_scaling(wide, unpack_scaling(l, l->coding.offset, panel, at, q > 0, 0));
        UNROLLED
        for (uint32_t byte = 0; byte < 4; byte += 2, to += QUANT_LINE) {
            const __m512i even = scale_byte(wide, quads[q], byte, &s),
                          odd = scale_byte(wide, quads[q], byte + 1, &s);
            _mm512_store_si512(to, move_bytes(odd, 0x3333333333333333, even, 0x0302));
        }
    }
}

/* A step of a panel as a tile of B, which is [16][lanes][2]. */
SPECIALISED void expand_step(const QuantLayout *l, const uint8_t *panel, QuantCursor at, char *to) {
    if (l->highest_level > INT8_MAX)
        expand_levels(true, l, panel, at, to);
    else
        expand_levels(false, l, panel, at, to);
}

/* gcc does not know that loading a tile reads memory. */
static inline void finish_stores(void) { __asm__ volatile("" ::: "memory"); }

/* Tiles 0 to 3 are sums, 4 and 5 are of A, and 6 and 7 of B. */
static inline void clear_tiles(void) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
}

/* Multiplies by the tile at `b`, which is of stream `i`. */
SPECIALISED void multiply_stream(bool tall, int64_t i, const char *b) {
    _tile_loadd(6, b, QUANT_LINE);
    if (i == 0) _tile_dpbf16ps(0, 4, 6);
    if (i == 1) _tile_dpbf16ps(1, 4, 6);
    if (i == 2) _tile_dpbf16ps(2, 4, 6);
    if (i == 3) _tile_dpbf16ps(3, 4, 6);
    if (tall && i == 0) _tile_dpbf16ps(2, 5, 6);
    if (tall && i == 1) _tile_dpbf16ps(3, 5, 6);
}

/* With few rows the sums stay in their tiles: 16 rows by four streams of panels, or if `tall`, 32
 * by two. A step is multiplied a little after it is expanded, so that no load waits for a store. */
SPECIALISED void multiply_few(const QuantTile t, const QuantLayout l) {
    enum { LAG = 2, RING = 4, SUM_TILES = 4, STEP_BYTES = SUM_TILES * TILE_BYTES };
    const bool tall = t.m > TILE_ROWS;
    const int64_t rounds = ceil_div(t.n_panels, tall ? SUM_TILES / 2 : SUM_TILES);
    for (int64_t round = 0; round < rounds; round++) {
        const int64_t streams = ceil_div(t.n_panels - round, rounds);
        clear_tiles();
        QuantCursor at = quant_seek(&l, 0);
        for (int64_t s = -LAG; s < l.steps; s++, quant_advance(&l, &at)) {
            const char *a = (const char *)t.a + max_i64(s, 0) * t.m * QUANT_LINE;
            _tile_loadd(4, a, QUANT_LINE);
            if (tall) _tile_loadd(5, a + TILE_BYTES, QUANT_LINE);
#pragma GCC unroll 1
            for (int64_t i = 0; i < streams; i++) {
                const uint8_t *panel = t.panels + (round + i * rounds) * l.panel_bytes;
                char *ring = (char *)t.scratch + i * TILE_BYTES;
                if (s + LAG < l.steps) {
                    prefetch_step(&l, panel, at, QUANT_PREFETCH_BYTES);
                    expand_step(&l, panel, at, ring + (s + LAG) % RING * STEP_BYTES);
                    finish_stores();
                }
                if (s >= 0) multiply_stream(tall, i, ring + s % RING * STEP_BYTES);
            }
        }
        const int64_t stride = t.sums_row * (int64_t)sizeof(float), apart = rounds * QUANT_PANEL;
        const int64_t third = tall ? TILE_ROWS * t.sums_row : 2 * apart;
        float *sums = t.sums + round * QUANT_PANEL;
        _tile_stored(0, sums, stride);
        if (streams > 1) _tile_stored(1, sums + apart, stride);
        if (streams > (tall ? 0 : 2)) _tile_stored(2, sums + third, stride);
        if (streams > (tall ? 1 : 3)) _tile_stored(3, sums + third + apart, stride);
    }
}

SPECIALISED bool multiply_few_usual(const QuantTile *t, QuantCoding usual) {
    QuantLayout l = *t->layout;
    if (!assume_coding(&l, usual)) return false;
    multiply_few(*t, l);
    return true;
}

enum { PIECE_STEPS = 16, PIECE_BYTES = 2 * PIECE_STEPS * TILE_BYTES };

/* Some steps of two panels. Expanded, they are [steps][2] tiles. */
typedef struct {
    int64_t panel, step, n_steps;
    bool wide; /* There is a second panel. */
} Piece;

static Piece piece_at(const QuantTile *t, int64_t panel, int64_t step) {
    if (panel >= t->n_panels) panel = 0, step += PIECE_STEPS;
    return (Piece){.panel = panel,
                   .step = step,
                   .n_steps = max_i64(0, min_i64(PIECE_STEPS, t->layout->steps - step)),
                   .wide = panel + 1 < t->n_panels};
}

/* A piece that is being expanded. */
typedef struct {
    const uint8_t *from;
    char *to;
    QuantCursor at;
    int64_t done, tiles;
    int64_t ahead; /* How far on lies the piece after it. */
    bool wide;
} Expansion;

static Expansion begin_expansion(const QuantTile *t, Piece p, char *to) {
    const QuantLayout *l = t->layout;
    const Piece next = piece_at(t, p.panel + 2, p.step);
    const QuantCursor at = quant_seek(l, p.step);
    return (Expansion){.from = t->panels + p.panel * l->panel_bytes,
                       .to = to,
                       .at = at,
                       .tiles = 2 * p.n_steps,
                       .ahead = (next.panel - p.panel) * l->panel_bytes +
                                quant_seek(l, next.step).step - at.step,
                       .wide = p.wide};
}

OUT_OF_LINE void expand_tile(const QuantLayout *l, Expansion *e) {
    const int64_t second = e->done % 2;
    if (!second || e->wide) {
        const uint8_t *panel = e->from + second * l->panel_bytes;
        prefetch_step(l, panel, e->at, e->ahead);
        expand_step(l, panel, e->at, e->to + e->done * TILE_BYTES);
    }
    if (second) quant_advance(l, &e->at);
    e->done++;
}

/* Lines that are fetched into the second cache, a few in each turn of the tiles. */
typedef struct {
    uintptr_t row; /* Its last line may lie beyond the array. */
    int64_t at, row_bytes, stride, rows, per_turn;
} Fetch;

static Fetch fetch_of(const void *first, int64_t rows, int64_t row_bytes, int64_t stride,
                      int64_t turns) {
    return (Fetch){.row = (uintptr_t)first,
                   .row_bytes = row_bytes,
                   .stride = stride,
                   .rows = first ? rows : 0,
                   .per_turn = ceil_div(rows * row_bytes / QUANT_LINE, turns)};
}

static inline void fetch_some(Fetch *f) {
    for (int64_t i = 0; f->rows && i < f->per_turn; i++) {
        _mm_prefetch((const char *)(f->row + (uintptr_t)f->at), _MM_HINT_T1);
        f->at += QUANT_LINE;
        if (f->at == f->row_bytes) f->at = 0, f->row += (uintptr_t)f->stride, f->rows--;
    }
}

enum { FETCHES = 3 };

/* While all panels take the steps from `step` on, the next steps of A are fetched: after the last,
 * the first, for the next tile. What finishes the tile is fetched all along. */
static void plan_fetches(const QuantTile *t, int64_t step, Fetch fetches[FETCHES]) {
    enum { STAYS_CACHED_BYTES = 256 << 10 };
    const int64_t steps = t->layout->steps, step_bytes = t->m * QUANT_LINE;
    const int64_t next = step + PIECE_STEPS < steps ? step + PIECE_STEPS : 0;
    const int64_t turns = ceil_div(t->n_panels, 2) * ceil_div(t->m, 2 * TILE_ROWS); /* A step. */
    fetches[0] = (Fetch){0};
    if (steps * step_bytes > STAYS_CACHED_BYTES)
        fetches[0] =
            fetch_of((const char *)t->a + next * step_bytes, min_i64(PIECE_STEPS, steps - next),
                     step_bytes, step_bytes, turns * min_i64(PIECE_STEPS, steps - step));
    for (int i = 0; step == 0 && i < 2; i++)
        fetches[1 + i] = fetch_of(t->later[i].first, t->m, t->n_panels * QUANT_LINE,
                                  t->later[i].row * (int64_t)sizeof(float), turns * steps);
}

/* All rows times the piece `p`, which lies expanded at `b`. Meanwhile `next` is expanded. */
static void multiply_piece(const QuantTile *t, Piece p, const char *b, Expansion *next,
                           Fetch fetches[FETCHES]) {
    const int64_t m = t->m, stride = t->sums_row * (int64_t)sizeof(float);
    const int64_t turns = ceil_div(m, 2 * TILE_ROWS) * p.n_steps;
    int64_t owed = 0;
    for (int64_t row = 0; row < m; row += 2 * TILE_ROWS) {
        const bool tall = row + TILE_ROWS < m;
        float *top = t->sums + row * t->sums_row + p.panel * QUANT_PANEL;
        float *bottom = top + (tall ? TILE_ROWS * t->sums_row : 0);
        if (p.step == 0) {
            clear_tiles();
        } else {
            _tile_stream_loadd(0, top, stride);
            if (p.wide) _tile_stream_loadd(1, top + QUANT_PANEL, stride);
            if (tall) _tile_stream_loadd(2, bottom, stride);
            if (tall && p.wide) _tile_stream_loadd(3, bottom + QUANT_PANEL, stride);
        }
        for (int64_t s = 0; s < p.n_steps; s++) {
            const char *a = (const char *)t->a + ((p.step + s) * m + row) * QUANT_LINE;
            _tile_stream_loadd(4, a, QUANT_LINE);
            _tile_loadd(6, b + 2 * s * TILE_BYTES, QUANT_LINE);
            _tile_dpbf16ps(0, 4, 6);
            _tile_loadd(7, b + (2 * s + 1) * TILE_BYTES, QUANT_LINE);
            _tile_dpbf16ps(1, 4, 7);
            if (tall) {
                _tile_stream_loadd(5, a + TILE_BYTES, QUANT_LINE);
                _tile_dpbf16ps(2, 5, 6);
                _tile_dpbf16ps(3, 5, 7);
            }
            for (int i = 0; i < FETCHES; i++) fetch_some(&fetches[i]);
            for (owed += next->tiles; owed >= turns; owed -= turns) expand_tile(t->layout, next);
        }
        _tile_stored(0, top, stride);
        if (p.wide) _tile_stored(1, top + QUANT_PANEL, stride);
        if (tall) _tile_stored(2, bottom, stride);
        if (tall && p.wide) _tile_stored(3, bottom + QUANT_PANEL, stride);
    }
}

static void multiply_many(const QuantTile *t) {
    char *current = t->scratch, *other = current + PIECE_BYTES;
    Piece p = piece_at(t, 0, 0);
    Expansion e = begin_expansion(t, p, current);
    while (e.done < e.tiles) expand_tile(t->layout, &e);
    Fetch fetches[FETCHES] = {0};
    while (p.n_steps) {
        if (p.panel == 0) plan_fetches(t, p.step, fetches);
        const Piece next = piece_at(t, p.panel + 2, p.step);
        e = begin_expansion(t, next, other);
        finish_stores();
        multiply_piece(t, p, current, &e, fetches);
        other = current, current = e.to, p = next;
    }
}

static void multiply_bf16(const QuantTile *t) {
    TileShapes before;
    tiles_enter(&before);
    if (t->m > 2 * TILE_ROWS)
        multiply_many(t);
    else if (!WITH_USUAL_CODING(multiply_few_usual, t))
        multiply_few(*t, *t->layout);
    tiles_leave(&before);
}

const QuantMethod *quant_method_amx(void) {
    static const QuantMethod method = {.prepare = prepare_bf16,
                                       .multiply = multiply_bf16,
                                       .step_bytes = QUANT_LINE,
                                       .scratch_bytes = 2 * PIECE_BYTES,
                                       .row_unit = TILE_ROWS,
                                       .most_rows = 256,
                                       .most_sums = 64 << 10,
                                       .prepare_cycles = 8,
                                       .row_cycles = 1};
    return &method;
}
#endif
