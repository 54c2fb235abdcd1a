#include "kernels/attention.h"

#include <math.h>
#include <string.h>

#include "kernels/cpu.h"
#include "kernels/formula.h"
#include "kernels/gemm/gemm_tile.h"
#include "kernels/simd/one_query.h"
#include "kernels/simd/rows.h"

enum {
    BAND = 4 * GEMM_MR,     /* Query rows whose scores exist at once. */
    SHARE = 10 * BAND,      /* Query rows that are worth packing k and v for. */
    FEW_QUERIES = 2,        /* Up to so many read k and v without packing. */
    KEYS_PER_PRODUCT = 256, /* A panel of v this long stays in the L1 cache. */
    LINE = 16,              /* Floats. */
};

typedef struct {
    Attention a;
    const GemmKernel *gemm;
    const RowPasses *passes;
    int result_operand, n_leading;
    int64_t queries, keys, depth, width;
    bool packs;
    const OneQuery *one_query; /* May be NULL. */
    Loop widen_k, widen_v;     /* NULL where they are read as they are. */
    Loop round, widen_rounded; /* To and from the type of `rounding`. */
    int64_t share, n_shares;
    /* In the scratch memory, after the formula's; in floats: */
    size_t k_at, v_at, wide_k_at, wide_v_at, scores_at;
    Blocks blocks;
} Plan;

/* One head's operands. */
typedef struct {
    int64_t index, keys;
    const float *q, *mask;
    float *out, *scores;
    HeadRows k, v;
} Head;

static int64_t row_stride(const View *v) { return v->strides[v->type.rank - 2]; }
static int64_t column_stride(const View *v) { return v->strides[v->type.rank - 1]; }

static int64_t head_offset(const Plan *p, const View *v, int64_t head) {
    int64_t offset = 0;
    for (int i = p->n_leading - 1; i >= 0; i--) {
        int64_t length = p->a.out.type.dims[i];
        offset += head % length / (length / v->type.dims[i]) * v->strides[i];
        head /= length;
    }
    return offset;
}

/* A head's first `n` keys or values, in `buffer` if they must be widened. */
static HeadRows open_rows(const Plan *p, const View *v, const char *data, int64_t head, int64_t n,
                          Loop widen, float *buffer) {
    int64_t size = dtype_size(v->type.dtype), width = v->type.dims[v->type.rank - 1];
    const void *first = data + head_offset(p, v, head) * size;
    if (!widen)
        return (HeadRows){
            .at = first, .row = row_stride(v), .column = column_stride(v), .length = width};
    int64_t together = row_stride(v) == width ? n : 1;
    for (int64_t i = 0; i < n; i += together)
        loop_unary(widen, together * width, buffer + i * width,
                   (const char *)first + i * row_stride(v) * size);
    return (HeadRows){.at = buffer, .row = width, .column = 1, .length = width};
}

/* The operand of a block's count. Its top and total follow. */
static int count_operand(const Plan *p) { return p->result_operand - (p->a.rounding ? 3 : 1); }

static int64_t count_keys(const Plan *p, const Work *w, int64_t head) {
    if (!p->a.block) return p->keys;
    const int64_t *counts = w->data[count_operand(p)];
    return max_i64(0, min_i64(counts[head_offset(p, &p->a.block->count, head)], p->keys));
}

static Head open_head(const Plan *p, const Work *w, int64_t index) {
    const Attention *a = &p->a;
    float *scratch = w->scratch;
    int64_t keys = count_keys(p, w, index);
    Head h = {.index = index,
              .keys = keys,
              .q = (const float *)w->data[0] + head_offset(p, &a->q, index),
              .mask = a->mask ? (const float *)w->data[3] + head_offset(p, a->mask, index) : NULL,
              .out = (float *)w->data[p->result_operand] + head_offset(p, &a->out, index),
              .scores = scratch + p->scores_at,
              .k = open_rows(p, &a->k, w->data[1], index, keys, p->widen_k, scratch + p->wide_k_at),
              .v =
                  open_rows(p, &a->v, w->data[2], index, keys, p->widen_v, scratch + p->wide_v_at)};
    if (!p->packs || keys == 0) return h;
    p->gemm->pack(h.k.at, h.k.column, h.k.row, p->depth, keys, p->gemm->nr, scratch + p->k_at);
    if (p->width)
        p->gemm->pack(h.v.at, h.v.row, h.v.column, keys, p->width, p->gemm->nr, scratch + p->v_at);
    /* There are fewer keys to scale than scores. */
    p->passes->affine(scratch + p->k_at, round_up(keys, p->gemm->nr) * p->depth, 0, a->scale, NULL,
                      NULL, scratch + p->k_at);
    h.k.at = scratch + p->k_at;
    h.v.at = scratch + p->v_at;
    return h;
}

static void score(const Plan *p, const Head *h, int64_t first, int64_t n) {
    const float *q = h->q + first * row_stride(&p->a.q);
    int64_t mask_row = h->mask ? row_stride(p->a.mask) : 0;
    const float *mask = h->mask ? h->mask + first * mask_row : NULL;
    if (p->packs) {
        p->gemm->multiply(&(GemmTile){.m = n,
                                      .n = h->keys,
                                      .k = p->depth,
                                      .a = q,
                                      .a_row = row_stride(&p->a.q),
                                      .a_step = column_stride(&p->a.q),
                                      .b = h->k.at,
                                      .b_step = p->gemm->nr,
                                      .b_panel = p->depth * p->gemm->nr,
                                      .c = h->scores,
                                      .c_row = h->keys,
                                      .epilogue = {.residual = mask, .residual_row = mask_row}});
        return;
    }
    for (int64_t i = 0; i < n; i++) {
        float *row = h->scores + i * h->keys;
        const float *query = q + i * row_stride(&p->a.q);
        if (p->one_query)
            p->one_query->score(query, &h->k, &h->v, h->keys, row);
        else
            p->gemm->dots(h->k.at, h->k.row, query, h->keys, p->depth, row, 1);
        p->passes->affine(row, h->keys, 0, p->a.scale, NULL, mask ? mask + i * mask_row : NULL,
                          row);
    }
}

static void round_weights(const Plan *p, float *row, int64_t length) {
    uint16_t rounded[KEYS_PER_PRODUCT];
    for (int64_t at = 0; at < length; at += KEYS_PER_PRODUCT) {
        int64_t n = min_i64(KEYS_PER_PRODUCT, length - at);
        loop_unary(p->round, n, rounded, row + at);
        loop_unary(p->widen_rounded, n, row + at, rounded);
    }
}

/* Leaves the weights undivided, unless they are rounded: the result has fewer columns to divide. */
static void weigh(const Plan *p, const Head *h, int64_t n, float *totals) {
    float *scores = h->scores;
    float tops[BAND];
    for (int64_t i = 0; i < n; i++) tops[i] = p->passes->largest(scores + i * h->keys, h->keys);
    for (int64_t i = 0; i < n; i++) {
        float *row = scores + i * h->keys;
        totals[i] = p->passes->exponentials(row, h->keys, tops[i], row);
        if (p->a.zero_nan && isnan(totals[i])) {
            memset(row, 0, (size_t)h->keys * sizeof *row);
            totals[i] = 1;
        } else if (p->a.rounding) {
            p->passes->affine(row, h->keys, 0, 1 / totals[i], NULL, NULL, row);
            round_weights(p, row, h->keys);
            totals[i] = 1;
        }
    }
}

static float known_of_row(const Plan *p, const View *v, const float *data, const Head *h,
                          int64_t query) {
    return data[head_offset(p, v, h->index) + query * row_stride(v)];
}

static void weigh_block_row(const Plan *p, const Work *w, const Head *h, int64_t query,
                            float *row) {
    const AttentionBlock *block = p->a.block;
    float *top = (float *)w->data[p->result_operand + 1] + h->index * p->queries + query;
    float *total = (float *)w->data[p->result_operand + 2] + h->index * p->queries + query;
    void *const *known = w->data + count_operand(p) + 1;
    *top = p->a.rounding ? known_of_row(p, &block->top, known[0], h, query)
                         : p->passes->largest(row, h->keys);
    *total = p->passes->exponentials(row, h->keys, *top == -INFINITY ? 0 : *top, row);
    if (p->a.rounding) *total = known_of_row(p, &block->total, known[1], h, query);
    if (!(*total > 0)) {
        memset(row, 0, (size_t)h->keys * sizeof *row);
        *top = -INFINITY;
    } else if (p->a.rounding) {
        p->passes->affine(row, h->keys, 0, 1 / *total, NULL, NULL, row);
        round_weights(p, row, h->keys);
    }
    if (p->a.rounding) *top = 0;
}

/* `totals` may be NULL, for no division. */
static void mix(const Plan *p, const Head *h, int64_t first, int64_t n, const float *totals) {
    int64_t nr = p->gemm->nr, out_row = row_stride(&p->a.out);
    int64_t step = p->packs ? nr : h->v.row;
    float *out = h->out + first * out_row;
    for (int64_t i = 0; h->keys == 0 && i < n; i++)
        memset(out + i * out_row, 0, (size_t)p->width * sizeof *out);
    for (int64_t i = 0; p->one_query && h->keys && i < n; i++)
        p->one_query->mix(h->scores + i * h->keys, &h->v, h->keys, out + i * out_row);
    for (int64_t key = 0; !p->one_query && key < h->keys; key += KEYS_PER_PRODUCT)
        p->gemm->multiply(&(GemmTile){.m = n,
                                      .n = p->width,
                                      .k = min_i64(KEYS_PER_PRODUCT, h->keys - key),
                                      .a = h->scores + key,
                                      .a_row = h->keys,
                                      .a_step = 1,
                                      .b = (const float *)h->v.at + key * step,
                                      .b_step = step,
                                      .b_panel = p->packs ? h->keys * nr : nr,
                                      .c = out,
                                      .c_row = out_row,
                                      .accumulate = key > 0});
    for (int64_t i = 0; totals && i < n; i++, out += out_row)
        p->passes->affine(out, p->width, 0, 1 / totals[i], NULL, NULL, out);
}

static bool adjust(const Plan *p, const Work *w, const Head *h, int64_t first, int64_t n) {
    Work formula = *w;
    formula.data += 2; /* The scores take the place of v. */
    /* Shortened rows have gaps between them. */
    int64_t together = h->keys == p->keys ? n : 1;
    for (int64_t i = 0; i < n; i += together)
        if (!formula_update(p->a.adjust, &formula, (h->index * p->queries + first + i) * p->keys,
                            together * h->keys, h->scores + i * h->keys))
            return false;
    return true;
}

static bool run_band(const Plan *p, const Work *w, const Head *h, int64_t first, int64_t n) {
    if (h->keys) score(p, h, first, n);
    if (h->keys && p->a.adjust && !adjust(p, w, h, first, n)) return false;
    float totals[BAND];
    for (int64_t i = 0; p->a.block && i < n; i++)
        weigh_block_row(p, w, h, first + i, h->scores + i * h->keys);
    if (!p->a.block) weigh(p, h, n, totals);
    if (p->width) mix(p, h, first, n, p->a.block ? NULL : totals);
    return true;
}

static bool run_attention(const void *params, const Work *w) {
    const Plan *p = params;
    for (int64_t i = block_begin(p->blocks, w); i < block_end(p->blocks, w); i++) {
        Head head = open_head(p, w, i / p->n_shares);
        int64_t first = i % p->n_shares * p->share, end = min_i64(first + p->share, p->queries);
        for (; first < end; first += BAND)
            if (!run_band(p, w, &head, first, min_i64(BAND, end - first))) return false;
    }
    return true;
}

/* Returns the size of the scratch memory. */
static size_t place_scratch(Plan *p) {
    int64_t nr = p->gemm->nr, formula_bytes = p->a.adjust ? (int64_t)p->a.adjust->scratch_bytes : 0;
    p->k_at = (size_t)round_up(ceil_div(formula_bytes, sizeof(float)), LINE);
    p->v_at = p->k_at + (size_t)(p->packs ? round_up(round_up(p->keys, nr) * p->depth, LINE) : 0);
    p->wide_k_at =
        p->v_at + (size_t)(p->packs ? round_up(round_up(p->width, nr) * p->keys, LINE) : 0);
    p->wide_v_at = p->wide_k_at + (size_t)(p->widen_k ? round_up(p->keys * p->depth, LINE) : 0);
    p->scores_at = p->wide_v_at + (size_t)(p->widen_v ? round_up(p->keys * p->width, LINE) : 0);
    return (p->scores_at + (size_t)(min_i64(BAND, p->queries) * p->keys)) * sizeof(float);
}

static void choose_readers(Plan *p) {
    DType k = p->a.k.type.dtype, v = p->a.v.type.dtype;
    if (!p->packs && k == v && p->depth % ONE_QUERY_COLUMNS == 0 && p->width &&
        p->width % ONE_QUERY_COLUMNS == 0 && cpu_has(ISA_AVX2))
        p->one_query = one_query_avx2(k);
    if (!p->one_query && k != DTYPE_F32) p->widen_k = conversion_loop(k, DTYPE_F32);
    if (!p->one_query && p->width && v != DTYPE_F32) p->widen_v = conversion_loop(v, DTYPE_F32);
}

Job attention_job(Arena *a, const Target *target, const Attention *attention, int n_inputs) {
    int rows = attention->out.type.rank - 2;
    const int64_t *out = attention->out.type.dims, *k = attention->k.type.dims;
    Plan *p = NEW(a, Plan);
    *p = (Plan){.a = *attention,
                .gemm = gemm_kernel(),
                .passes = row_passes(),
                .result_operand = n_inputs,
                .n_leading = rows,
                .queries = out[rows],
                .keys = k[rows],
                .depth = k[rows + 1],
                .width = out[rows + 1]};
    if (p->a.mask) p->a.mask = COPY_ARRAY(a, View, p->a.mask, 1);
    if (p->a.adjust) p->a.adjust = COPY_ARRAY(a, Job, p->a.adjust, 1);
    if (p->a.block) p->a.block = COPY_ARRAY(a, AttentionBlock, p->a.block, 1);
    p->packs = p->queries > FEW_QUERIES || column_stride(&p->a.q) != 1 ||
               column_stride(&p->a.k) != 1 || column_stride(&p->a.v) != 1;
    choose_readers(p);
    if (p->a.rounding) {
        p->round = conversion_loop(DTYPE_F32, p->a.rounding);
        p->widen_rounded = conversion_loop(p->a.rounding, DTYPE_F32);
    }

    int64_t heads = dims_product(out, 0, rows);
    int64_t shares = max_i64(ceil_div(p->queries, SHARE), ceil_div(target->threads, heads));
    p->share = round_up(ceil_div(p->queries, shares), BAND);
    p->n_shares = ceil_div(p->queries, p->share);
    int64_t cost = (min_i64(p->share, p->queries) + p->depth) * p->keys;
    Blocks blocks = p->blocks = blocks_of(heads * p->n_shares, 2 * cost);
    return job_in_blocks(run_attention, p, blocks, place_scratch(p));
}
