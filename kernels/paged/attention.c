/* A step's tokens fall into pieces: neighbours in one sequence, whose queries go through its pages
 * together. They follow the chain backwards, so nothing here depends on a sequence's length. */
#include "kernels/paged/attention.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "kernels/cpu.h"
#include "kernels/paged/page_loops.h"

enum {
    PIECE_QUERIES = 16 * TILE_ROWS, /* They and their sums stay in the nearest caches. */
    FEW_TOKENS = 8,                 /* Perhaps all one piece. */
    BLOCKS_PER_THREAD = 8,
    MOST_PARTS = 16,
};

typedef struct {
    PagedAttention op;
    const PageLoops *loops;
    int64_t tokens, heads, kv_heads, group, depth, width, padded_width;
    int64_t element_bytes, head_bytes;
    int64_t piece_tokens;
    int64_t slices; /* Blocks that share a head's pieces, or in writing, some tokens' heads. */
    int parts;
} Plan;

static Plan plan_of(const PagedAttention *op) {
    Plan p = {.op = *op,
              .loops = cpu_has(ISA_AVX512) ? page_loops_avx512()
                       : cpu_has(ISA_AVX2) ? page_loops_avx2()
                                           : page_loops_portable(),
              .tokens = op->q.type.dims[0],
              .heads = op->q.type.dims[1],
              .kv_heads = op->k.type.dims[1],
              .depth = op->k.type.dims[2],
              .width = op->v.type.dims[2],
              .element_bytes = dtype_size(op->cache)};
    p.group = p.heads / p.kv_heads;
    p.padded_width = round_up(p.width, COLUMN_UNIT);
    p.head_bytes = (p.depth + p.padded_width) * PAGE_TOKENS * p.element_bytes;
    p.piece_tokens = min_i64(min_i64(ceil_div(PIECE_QUERIES, p.group), PAGE_TOKENS), p.tokens);
    return p;
}

int64_t page_share_bytes(const PagedAttention *op) {
    Plan p = plan_of(op);
    return p.kv_heads * p.head_bytes;
}

static char *head_in_page(const Plan *p, const PageShare *share, int64_t page, int64_t head) {
    return share->first + page * share->stride + head * p->head_bytes;
}

static const float *head_of_token(const View *v, const float *data, int64_t token, int64_t head) {
    return data + token * v->strides[0] + head * v->strides[1];
}

/* ---- Writing keys and values */

static bool is_page(const PageShare *share, int64_t page) {
    return page >= 0 && page < share->n_pages;
}

static bool is_sound(const PageShare *share, TokenPlace place) {
    return is_page(share, place.page) && place.position >= 0 &&
           place.position / PAGE_TOKENS < share->n_pages &&
           (place.position < PAGE_TOKENS || is_page(share, place.previous));
}

static void write_column(const Plan *p, const void *key, char *keys, int64_t slot) {
    if (p->element_bytes == sizeof(float))
        for (int64_t i = 0; i < p->depth; i++)
            ((float *)keys)[i * PAGE_TOKENS + slot] = ((const float *)key)[i];
    else
        for (int64_t i = 0; i < p->depth; i++)
            ((uint16_t *)keys)[i * PAGE_TOKENS + slot] = ((const uint16_t *)key)[i];
}

static bool run_write(const void *params, const Work *w) {
    const Plan *p = params;
    const TokenPlace *places = w->data[2];
    const PageShare *share = w->data[3];
    const int64_t begin = w->block / p->slices * PAGE_TOKENS, slice = w->block % p->slices;
    const int64_t end = min_i64(begin + PAGE_TOKENS, p->tokens);
    for (int64_t t = begin; t < end; t++) {
        TokenPlace place = places[t];
        if (place.page == NO_PAGE) continue;
        if (!is_sound(share, place))
            return job_fail(w,
                            "token %" PRId64 ", at position %d in page %d after page %d, lies "
                            "outside the pool of %" PRId64 " pages",
                            t, place.position, place.page, place.previous, share->n_pages);
        if (slice == 0 && (t + 1 == p->tokens || places[t + 1].page != place.page))
            share->links[place.page] = (PageLink){place.previous, place.hidden};
    }
    for (int64_t head = slice; head < p->kv_heads; head += p->slices)
        for (int64_t t = begin; t < end; t++) {
            if (places[t].page == NO_PAGE) continue;
            char *keys = head_in_page(p, share, places[t].page, head);
            int64_t slot = places[t].position % PAGE_TOKENS;
            int64_t value = p->depth * PAGE_TOKENS + slot * p->padded_width;
            p->loops->narrow(head_of_token(&p->op.k, w->data[0], t, head), p->depth, p->op.cache,
                             w->scratch);
            write_column(p, w->scratch, keys, slot);
            p->loops->narrow(head_of_token(&p->op.v, w->data[1], t, head), p->width, p->op.cache,
                             keys + value * p->element_bytes);
        }
    return true;
}

Job page_write_job(Arena *a, const PagedAttention *op) {
    Plan p = plan_of(op);
    p.slices = p.tokens >= FEW_TOKENS && p.tokens <= PAGE_TOKENS ? p.kv_heads : 1;
    return (Job){.run = run_write,
                 .params = COPY_ARRAY(a, Plan, &p, 1),
                 .n_blocks = ceil_div(p.tokens, PAGE_TOKENS) * p.slices,
                 .scratch_bytes = (size_t)round_up(p.depth, COLUMN_UNIT) * sizeof(float)};
}

void page_copy_rows(const PagedAttention *op, const PageShare *share, PageRows rows, void *dense) {
    const Plan p = plan_of(op);
    const int64_t bytes = p.element_bytes, size = rows.are_values ? p.width : p.depth;
    const int64_t together = rows.are_values ? size : 1;
    char *head = head_in_page(&p, share, rows.page, rows.head);
    for (int64_t slot = 0; slot < rows.count; slot++)
        for (int64_t i = 0; i < size; i += together) {
            const int64_t at = rows.are_values ? p.depth * PAGE_TOKENS + slot * p.padded_width
                                               : i * PAGE_TOKENS + slot;
            char *paged = head + at * bytes, *own = (char *)dense + (slot * size + i) * bytes;
            memcpy(rows.go_to_page ? paged : own, rows.go_to_page ? own : paged,
                   (size_t)(together * bytes));
        }
}

/* ---- Attending */

enum { QUERIES, PLACES, SHARE, BIAS, RESULT };

typedef struct {
    int64_t first, count; /* Tokens. */
    int64_t head, part;
} Piece;

/* Lays the arrays out in `memory`, unless that is NULL. Returns their bytes. */
static size_t lay_out_queries(const Plan *p, char *memory, Queries *q) {
    const int64_t n = round_up(p->piece_tokens * p->group, COLUMN_UNIT);
    const int64_t tops = n * p->depth, totals = tops + n, sums = totals + n * COLUMN_UNIT;
    const int64_t widened = sums + n * p->padded_width;
    const int64_t positions = widened + (p->depth + p->padded_width) * PAGE_TOKENS;
    const int64_t biases = positions + n;
    float *floats = (float *)memory;
    if (memory)
        *q = (Queries){.depth = p->depth,
                       .width = p->padded_width,
                       .softcap = p->op.softcap * (float)M_LOG2E,
                       .window = p->op.window ? p->op.window : INT32_MAX,
                       .scaled = floats,
                       .tops = floats + tops,
                       .totals = floats + totals,
                       .sums = floats + sums,
                       .widened = floats + widened,
                       .positions = (int32_t *)(floats + positions),
                       .biases = p->op.bias_length ? (const float **)(floats + biases) : NULL,
                       .bias_by_key = p->op.bias_by_key};
    return (size_t)biases * sizeof(float) + (size_t)n * sizeof(float *);
}

static void start_queries(const Plan *p, const Work *w, Piece piece, Queries *q) {
    const TokenPlace *places = w->data[PLACES];
    const float scale = p->op.scale * (float)M_LOG2E;
    q->n = 0;
    for (int64_t t = piece.first; t < piece.first + piece.count; t++)
        for (int64_t g = 0; g < p->group; g++, q->n++) {
            const int64_t head = piece.head * p->group + g;
            const float *query = head_of_token(&p->op.q, w->data[QUERIES], t, head);
            if (q->biases)
                q->biases[q->n] = (const float *)w->data[BIAS] + head * p->op.bias_length;
            float *scaled = q->scaled + q->n * p->depth;
            for (int64_t i = 0; i < p->depth; i++) scaled[i] = query[i] * scale;
            q->positions[q->n] = places[t].position;
            q->tops[q->n] = -FLT_MAX;
        }
    memset(q->totals, 0, (size_t)q->n * COLUMN_UNIT * sizeof(float));
    memset(q->sums, 0, (size_t)(q->n * q->width) * sizeof(float));
}

static bool follow_chain(const Plan *p, const Work *w, Piece piece, const Queries *q) {
    const TokenPlace *places = w->data[PLACES], last = places[piece.first + piece.count - 1];
    const PageShare *share = w->data[SHARE];
    if (last.page == NO_PAGE) return true;
    if (!is_sound(share, last))
        return job_fail(w, "page %d lies outside the pool of %" PRId64 " pages", last.page,
                        share->n_pages);
    if (q->biases && last.position >= p->op.bias_length)
        return job_fail(w, "position %d lies beyond the %" PRId64 " for which attention has a bias",
                        last.position, p->op.bias_length);
    const int64_t oldest = max_i64(q->positions[0] + 1 - q->window, 0) / PAGE_TOKENS;
    const int64_t newest = last.position / PAGE_TOKENS, n = newest + 1 - oldest;
    const int64_t begin = oldest + n * piece.part / p->parts;
    const int64_t end = oldest + n * (piece.part + 1) / p->parts;
    for (int64_t index = newest, page = last.page; index >= begin; index--) {
        int64_t next = index > begin ? share->links[page].previous : page;
        if (!is_page(share, next))
            return job_fail(w, "page %" PRId64 " has no predecessor, but holds position %" PRId64,
                            page, index * PAGE_TOKENS);
        if (index < end)
            p->loops->attend(q, (PageHead){.data = head_in_page(p, share, page, piece.head),
                                           .next = head_in_page(p, share, next, piece.head),
                                           .dtype = p->op.cache,
                                           .position = index * PAGE_TOKENS,
                                           .hidden = share->links[page].hidden});
        page = next;
    }
    return true;
}

/* Padding has no weights, and gets zeros. */
static float reciprocal(float total) { return total == 0 ? 0 : 1 / total; }

static void finish_queries(const Plan *p, const Work *w, Piece piece, const Queries *q) {
    const int64_t stride = p->width + (p->parts > 1 ? PART_EXTRAS : 0);
    for (int64_t row = 0; row < q->n; row++) {
        int64_t token = piece.part * p->tokens + piece.first + row / p->group;
        float *out = (float *)w->data[RESULT] +
                     (token * p->heads + piece.head * p->group + row % p->group) * stride;
        float total = 0;
        for (int i = 0; i < COLUMN_UNIT; i++) total += q->totals[row * COLUMN_UNIT + i];
        const float factor = reciprocal(total), *sums = q->sums + row * q->width;
        for (int64_t i = 0; i < p->width; i++) out[i] = sums[i] * factor;
        if (p->parts == 1) continue;
        out[p->width + PART_TOP] = q->tops[row];
        out[p->width + PART_TOTAL] = total;
    }
}

static bool continues(TokenPlace before, TokenPlace place) {
    if (before.page == NO_PAGE || place.page == NO_PAGE) return before.page == place.page;
    if (place.position == before.position) return place.page == before.page;
    return place.position - 1 == before.position &&
           (place.position % PAGE_TOKENS ? place.page : place.previous) == before.page;
}

static bool run_attend(const void *params, const Work *w) {
    const Plan *p = params;
    const TokenPlace *places = w->data[PLACES];
    const int64_t slice = w->block % p->slices, rest = w->block / p->slices;
    Piece piece = {.head = rest / p->parts, .part = rest % p->parts};
    Queries q;
    lay_out_queries(p, w->scratch, &q);
    for (int64_t number = 0; piece.first < p->tokens; number++, piece.first += piece.count) {
        const TokenPlace *own = places + piece.first;
        const int64_t most = min_i64(p->piece_tokens, p->tokens - piece.first);
        piece.count = 1;
        while (piece.count < most && continues(own[piece.count - 1], own[piece.count]))
            piece.count++;
        if (number % p->slices != slice) continue;
        start_queries(p, w, piece, &q);
        if (!follow_chain(p, w, piece, &q)) return false;
        finish_queries(p, w, piece, &q);
    }
    return true;
}

int key_parts(const Target *target, const PagedAttention *op) {
    const Plan p = plan_of(op);
    int parts = 1;
    while (p.tokens <= FEW_TOKENS && parts < MOST_PARTS && p.kv_heads * parts % target->threads &&
           p.kv_heads * parts < (int64_t)BLOCKS_PER_THREAD * target->threads)
        parts++;
    return parts;
}

Job page_attend_job(Arena *a, const Target *target, const PagedAttention *op, int parts) {
    Plan p = plan_of(op);
    p.parts = parts;
    /* A prompt's blocks must also be short, since messages move only between them. */
    int64_t wanted = ceil_div((int64_t)BLOCKS_PER_THREAD * target->threads, p.kv_heads * parts);
    p.slices = min_i64(max_i64(wanted, p.tokens / (2 * p.piece_tokens)), p.tokens);
    return (Job){.run = run_attend,
                 .params = COPY_ARRAY(a, Plan, &p, 1),
                 .n_blocks = p.kv_heads * parts * p.slices,
                 .scratch_bytes = lay_out_queries(&p, NULL, NULL)};
}

static bool run_merge(const void *params, const Work *w) {
    const Plan *p = params;
    const int64_t rows = p->tokens * p->heads, stride = p->width + PART_EXTRAS;
    for (int64_t row = 0; row < rows; row++) {
        const float *parts[MOST_PARTS];
        float weights[MOST_PARTS], top = -FLT_MAX, total = 0;
        for (int k = 0; k < p->parts; k++) {
            parts[k] = (const float *)w->data[0] + (k * rows + row) * stride;
            if (parts[k][p->width + PART_TOP] > top) top = parts[k][p->width + PART_TOP];
        }
        for (int k = 0; k < p->parts; k++) {
            const float *extras = parts[k] + p->width;
            total += weights[k] = extras[PART_TOTAL] * exp2f(extras[PART_TOP] - top);
        }
        float *out = (float *)w->data[1] + row * p->width;
        memset(out, 0, (size_t)p->width * sizeof *out);
        for (int k = 0; k < p->parts; k++) {
            const float share = weights[k] * reciprocal(total);
            for (int64_t i = 0; i < p->width; i++) out[i] += parts[k][i] * share;
        }
    }
    return true;
}

Job merge_parts_job(Arena *a, const PagedAttention *op, int parts) {
    Plan p = plan_of(op);
    p.parts = parts;
    return (Job){.run = run_merge, .params = COPY_ARRAY(a, Plan, &p, 1), .n_blocks = 1};
}
