/* Moves a carried cache, [batch, heads, length, size], between its tiles and the pages of a carried
 * decoder (lowering/decoder/carried.h). Nothing here is collective. */
#pragma once

#include "kernels/paged/attention.h"
#include "launcher/run/distributed.h"
#include "launcher/run/executor.h"

/* Where one attention op keeps its keys, or its values. It outlives the op's program. */
typedef struct {
    Layout layout;       /* Of the cache, as the ranks' pages want it. */
    PageShare *share;    /* NULL if this rank has none. */
    PagedAttention tile; /* Only the types of this rank's keys and values are set. */
    bool is_values;
} CachePages;

/* For an attention of a loaded program, whose mesh has those `ranks`. `a` is for temporary use. */
CachePages cache_pages_find(Arena *a, const Node *attention, bool is_values, const Mesh *ranks,
                            const Executor *executor, int rank);

/* Ranks that share keys divide the queries, and some of them may get none, and so no pages.
 * This is the layout's mesh with just one of each such group: that with the largest share. */
Status cache_pages_sources(Arena *a, const CachePages *p, const char *name, Mesh **out);

/* `cache` has that layout; to be read, on the mesh of the sources. */
void cache_pages_write(const CachePages *p, const DistTensor *cache, int rank);
void cache_pages_read(const CachePages *p, const DistTensor *cache, int rank);

/* Chains the pages of each row of the batch, and says which of their slots are hidden. */
void cache_pages_link(const CachePages *p, int64_t batch, const uint32_t *hidden, int64_t n_pages);
