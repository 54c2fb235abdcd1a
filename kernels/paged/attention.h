/* Attention over pages, for a flat list of tokens from any sequences.
 *
 * One op's share of a page holds, for each key-value head, the keys as [depth][PAGE_TOKENS] and
 * then the values as [PAGE_TOKENS][width, padded]. So both products run along rows of the page. */
#pragma once

#include "kernels/job.h"
#include "kernels/paged/pages.h"
#include "mesh/view.h"

typedef struct {
    /* f32 [tokens, heads, depth], [tokens, kv_heads, depth] and [tokens, kv_heads, width], with
     * adjacent columns. Neighbouring query heads share a key-value head. No axis is empty. */
    View q, k, v;
    DType cache; /* f16, bf16 or f32. */
    float scale;
    float softcap;  /* 0 for none. */
    int64_t window; /* How many positions a token sees, its own among them; 0 for all. */
    /* Added to the scores: f32 [heads, bias_length], dense, by how far the key lies behind the
     * query, or else by the key's position. */
    int64_t bias_length; /* 0 for none. */
    bool bias_by_key;
} PagedAttention;

int64_t page_share_bytes(const PagedAttention *p);

/* Operands: k, v, the places, then the PageShare. It checks the places. */
Job page_write_job(Arena *a, const PagedAttention *p);

/* The keys or values of one head in a page's first slots. */
typedef struct {
    int64_t page, head, count;
    bool are_values;
    bool go_to_page;
} PageRows;

/* Copies them to or from `dense`, which is [count, size] in the cache's element type. */
void page_copy_rows(const PagedAttention *p, const PageShare *share, PageRows rows, void *dense);

/* Into how many parts to cut a token's keys, so that a few tokens keep all threads busy. */
int key_parts(const Target *target, const PagedAttention *p);

/* Operands: q, the places, the PageShare, any bias, then the dense result, f32 [tokens, heads,
 * width]. A token sees its chain up to its place, whoever wrote that. With several parts, that is
 * instead f32 [parts, tokens, heads, width + PART_EXTRAS]. */
Job page_attend_job(Arena *a, const Target *target, const PagedAttention *p, int parts);

enum { PART_TOP, PART_TOTAL, PART_EXTRAS };

/* Operands: those parts, then the result. */
Job merge_parts_job(Arena *a, const PagedAttention *p, int parts);
