#include "launcher/run/page_pool.h"

#include <sys/mman.h>

#include "base/text.h"

/* Pages lie an odd number of these apart, so that one head's parts spread over the caches' sets. */
enum { STRIDE_UNIT = 4096 };

typedef struct {
    PageShare share;
    int64_t bytes;
} Entry;

struct PagePool {
    Map entries; /* By name. */
    char *memory;
    size_t bytes;
    int64_t stride;
    int n_pages;
};

static void unmap(void *page_pool) {
    const PagePool *pool = page_pool;
    if (pool->memory) munmap(pool->memory, pool->bytes);
}

/* Settles for fewer pages where address space is limited. */
static void map_pages(PagePool *pool, int64_t stride) {
    for (; pool->n_pages > 0; pool->n_pages /= 2) {
        pool->bytes = (size_t)(pool->n_pages * stride);
        void *memory = mmap(NULL, pool->bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (memory == MAP_FAILED) continue;
        madvise(memory, pool->bytes, MADV_HUGEPAGE); /* Only a hint. */
        pool->memory = memory;
        return;
    }
}

Status page_pool_new(Arena *a, const RankProgram *program, int64_t bytes, PagePool **out) {
    PagePool *pool = NEW(a, PagePool);
    pool->n_pages = MAX_PAGES;
    arena_defer(a, unmap, pool);
    const int64_t stride = (ceil_div(program->page_bytes, STRIDE_UNIT) | 1) * STRIDE_UNIT;
    if (program->page_bytes) {
        pool->stride = stride;
        pool->n_pages = (int)min_i64(bytes / stride, MAX_PAGES);
        if (pool->n_pages < 1)
            return REFUSE(a->cx, NO_LOC,
                          "the memory limit leaves rank %d no room for keys and values, of which "
                          "%d tokens take %s; use more ranks, or give a higher --memory-limit",
                          program->rank, PAGE_TOKENS, bytes_text(a, (double)stride));
        map_pages(pool, stride);
        if (!pool->memory)
            return FAIL(a->cx, STATUS_FAILED, NO_LOC, "rank %d has no memory for keys and values",
                        program->rank);
    }
    PageLink *links = program->page_bytes ? NEW_ARRAY(a, PageLink, pool->n_pages) : NULL;
    for (int id = 0; id < program->buffers.n; id++) {
        const Buffer *b = program->buffers.at[id];
        if (b->kind != BUFFER_PAGES) continue;
        Entry *entry = NEW(a, Entry);
        *entry = (Entry){.share = {.first = pool->memory + b->page_offset,
                                   .stride = stride,
                                   .n_pages = pool->n_pages,
                                   .links = links},
                         .bytes = b->bytes};
        *map_slot_name(a, &pool->entries, arena_strdup(a, b->share)) = entry;
    }
    *out = pool;
    return STATUS_OK;
}

int page_pool_size(const PagePool *pool) { return pool->n_pages; }

int64_t page_pool_stride(const PagePool *pool) { return pool->stride; }

PageShare *page_pool_find(const PagePool *pool, const char *name) {
    Entry *entry = map_get_name(&pool->entries, name);
    return entry ? &entry->share : NULL;
}

PageShare *page_pool_share(const PagePool *pool, const Buffer *buffer) {
    Entry *entry = map_get_name(&pool->entries, buffer->share);
    return entry && entry->bytes == buffer->bytes ? &entry->share : NULL;
}
