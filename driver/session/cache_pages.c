#include "driver/session/cache_pages.h"

#include "lowering/decoder/carried.h"
#include "ops/nn/decoder.h"

enum { KEY = 1, VALUE = 2 }; /* The op's operands, which are [1, tokens, heads, size]. */
enum { OPERAND_HEADS = 2, OPERAND_RANK = 4 };
enum { BATCH, HEADS, LENGTH, SIZE }; /* A cache's axes. */

static View heads_of_tile(const Value *operand, int position) {
    const Type tile = layout_tile(operand->layout, &operand->type, position).type;
    const View whole = view_dense(&tile);
    return view_axes(&whole, 1, OPERAND_RANK);
}

CachePages cache_pages_find(Arena *a, const Node *attention, bool is_values, const Mesh *ranks,
                            const Executor *executor, int rank) {
    const Value *keys = attention->in[KEY];
    CachePages p = {.layout = *keys->layout, .is_values = is_values};
    p.layout.mesh = ranks;
    for (int d = 0; d < ranks->n_dims; d++)
        if (p.layout.splits[d].kind == SPLIT_AXIS) p.layout.splits[d].axis = HEADS;
    const int position = mesh_position(ranks, rank);
    if (position >= 0) {
        const Tile own = layout_tile(keys->layout, &keys->type, position);
        const char *name = page_share_name(a, attention, own.origin[OPERAND_HEADS]);
        p.share = type_elements(&own.type) ? executor_page_share(executor, name) : NULL;
        p.tile = (PagedAttention){.k = heads_of_tile(keys, position),
                                  .v = heads_of_tile(attention->in[VALUE], position),
                                  .cache = (DType)node_int(attention, "cache", 0)};
        p.tile.q = p.tile.k;
    }
    return p;
}

Status cache_pages_sources(Arena *a, const CachePages *p, const char *name, Mesh **out) {
    const Mesh *all = p->layout.mesh;
    MeshDim dims[MAX_MESH_DIMS];
    for (int d = 0; d < all->n_dims; d++) {
        dims[d] = all->dims[d];
        if (p->layout.splits[d].kind == SPLIT_WHOLE) dims[d].size = 1;
    }
    int64_t *ranks = NEW_ARRAY(a, int64_t, all->n_devices), n_ranks = 0;
    for (int position = 0; position < all->n_devices; position++) {
        bool is_source = true;
        for (int d = 0; d < all->n_dims; d++)
            is_source &= dims[d].size > 1 ||
                         mesh_coordinate(all, position, d) == mesh_coordinate(all, all->fullest, d);
        if (is_source) ranks[n_ranks++] = all->devices[position];
    }
    return mesh_new(a, NO_LOC, name, dims, all->n_dims, ranks, n_ranks, out);
}

static void copy_pages(const CachePages *p, const DistTensor *cache, int rank, bool writes) {
    const Type tile = dist_tile(cache, rank);
    if (!p->share || !type_elements(&tile)) return;
    const int64_t row_bytes = tile.dims[SIZE] * dtype_size(tile.dtype), length = tile.dims[LENGTH];
    char *rows = cache->data;
    for (int64_t sequence = 0; sequence < tile.dims[BATCH]; sequence++)
        for (int64_t head = 0; head < tile.dims[HEADS]; head++, rows += length * row_bytes)
            for (int64_t first = 0; first < length; first += PAGE_TOKENS)
                page_copy_rows(&p->tile, p->share,
                               (PageRows){.page = carried_page(tile.dims[BATCH], sequence, first),
                                          .head = head,
                                          .count = min_i64(PAGE_TOKENS, length - first),
                                          .are_values = p->is_values,
                                          .go_to_page = writes},
                               rows + first * row_bytes);
}

void cache_pages_write(const CachePages *p, const DistTensor *cache, int rank) {
    copy_pages(p, cache, rank, true);
}

void cache_pages_read(const CachePages *p, const DistTensor *cache, int rank) {
    copy_pages(p, cache, rank, false);
}

void cache_pages_link(const CachePages *p, int64_t batch, const uint32_t *hidden, int64_t n_pages) {
    for (int64_t page = 0; p->share && page < n_pages; page++)
        p->share->links[page] = (PageLink){
            .previous = page < batch ? NO_PAGE : (int32_t)(page - batch), .hidden = hidden[page]};
}
