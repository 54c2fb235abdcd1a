#include "driver/generate/page_table.h"

#include <string.h>
#include <xxhash.h>

enum { N_BUCKETS = 1 << 14 };

/* A page takes memory from its first use on. So cached pages give way to new ones once there are
 * twice as many pages as sequences have ever used at once, or this many. */
enum { PAGES_ALWAYS_KEPT = 16384 / PAGE_TOKENS };

typedef struct {
    int users;
    /* While it is published: */
    int previous, next_in_bucket;
    uint64_t hash;
    int tokens[PAGE_TOKENS];
    int older, newer; /* While it is cached. */
} Page;

struct PageTable {
    Arena *arena;
    VEC(Page) pages; /* Those that have ever been used. */
    IntVec free;
    PageCounts counts;
    int most_in_use;
    int oldest, newest;
    int buckets[N_BUCKETS];
};

void page_table_forget(PageTable *t) {
    t->free.n = t->counts.cached = 0;
    for (int page = t->pages.n - 1; page >= 0; page--) PUSH(t->arena, &t->free, page);
    t->oldest = t->newest = NO_PAGE;
    for (int i = 0; i < N_BUCKETS; i++) t->buckets[i] = NO_PAGE;
}

PageTable *page_table_new(Arena *a, int n_pages) {
    PageTable *t = NEW(a, PageTable);
    t->arena = a;
    t->counts.total = n_pages;
    page_table_forget(t);
    return t;
}

PageCounts page_counts(const PageTable *t) { return t->counts; }

/* ---- Cached pages, in the order of their last use */

static void cache(PageTable *t, int page) {
    Page *p = &t->pages.at[page];
    p->older = t->newest, p->newer = NO_PAGE;
    *(t->newest == NO_PAGE ? &t->oldest : &t->pages.at[t->newest].newer) = page;
    t->newest = page;
    t->counts.cached++;
}

static void uncache(PageTable *t, int page) {
    const Page *p = &t->pages.at[page];
    *(p->older == NO_PAGE ? &t->oldest : &t->pages.at[p->older].newer) = p->newer;
    *(p->newer == NO_PAGE ? &t->newest : &t->pages.at[p->newer].older) = p->older;
    t->counts.cached--;
}

static int evict_oldest(PageTable *t) {
    const int page = t->oldest;
    uncache(t, page);
    int *link = &t->buckets[t->pages.at[page].hash % N_BUCKETS];
    while (*link != page) link = &t->pages.at[*link].next_in_bucket;
    *link = t->pages.at[page].next_in_bucket;
    return page;
}

static void use(PageTable *t, int page) {
    t->counts.in_use += t->pages.at[page].users++ == 0;
    if (t->counts.in_use > t->most_in_use) t->most_in_use = t->counts.in_use;
}

static int take_page(PageTable *t) {
    if (t->free.n) return t->free.at[--t->free.n];
    int64_t kept = max_i64(2 * (int64_t)t->most_in_use, PAGES_ALWAYS_KEPT);
    if (t->counts.cached && t->pages.n >= min_i64(kept, t->counts.total)) return evict_oldest(t);
    PUSH(t->arena, &t->pages, (Page){0});
    return t->pages.n - 1;
}

/* ---- Chains */

static const int *tokens_of_page(const int *tokens, int index) {
    return tokens + (ptrdiff_t)index * PAGE_TOKENS;
}

static uint64_t hash_after(uint64_t hash, const int *tokens, int index) {
    return XXH3_64bits_withSeed(tokens_of_page(tokens, index), PAGE_TOKENS * sizeof *tokens, hash);
}

/* Whether the chain that ends with `page` holds just the first `n_pages` pages of the tokens. */
static bool holds(const PageTable *t, int page, const int *tokens, int n_pages) {
    for (; n_pages > 0 && page != NO_PAGE; page = t->pages.at[page].previous) {
        const Page *p = &t->pages.at[page];
        if (memcmp(p->tokens, tokens_of_page(tokens, --n_pages), sizeof p->tokens) != 0)
            return false;
    }
    return n_pages == 0 && page == NO_PAGE;
}

static int first_with_hash(const PageTable *t, uint64_t hash) {
    int page = t->buckets[hash % N_BUCKETS];
    while (page != NO_PAGE && t->pages.at[page].hash != hash)
        page = t->pages.at[page].next_in_bucket;
    return page;
}

/* Two sequences may have computed one prefix side by side, so only the last page is looked up. */
void chain_adopt(PageTable *t, Arena *a, PageChain *c, const int *tokens, int n_tokens) {
    int last = NO_PAGE, n = 0;
    for (uint64_t hash = 0; n < n_tokens / PAGE_TOKENS; n++) {
        int page = first_with_hash(t, hash = hash_after(hash, tokens, n));
        if (page == NO_PAGE) break;
        last = page;
    }
    if (!holds(t, last, tokens, n)) return;
    while (c->pages.n < n) PUSH(a, &c->pages, NO_PAGE);
    c->n_published = n;
    for (int page = last; page != NO_PAGE; page = t->pages.at[page].previous) {
        if (!t->pages.at[page].users) uncache(t, page);
        use(t, c->pages.at[--n] = page);
    }
}

bool chain_extend(PageTable *t, Arena *a, PageChain *c, int n_tokens, int spare) {
    int64_t missing = ceil_div(n_tokens, PAGE_TOKENS) - c->pages.n;
    if (missing + spare > t->counts.total - t->counts.in_use) return false;
    for (; missing > 0; missing--) {
        int page = take_page(t);
        use(t, page);
        PUSH(a, &c->pages, page);
    }
    return true;
}

void chain_publish(PageTable *t, PageChain *c, const int *tokens, int n_tokens) {
    for (; c->n_published < n_tokens / PAGE_TOKENS; c->n_published++) {
        const int i = c->n_published;
        Page *p = &t->pages.at[c->pages.at[i]];
        p->previous = i ? c->pages.at[i - 1] : NO_PAGE;
        p->hash = hash_after(i ? t->pages.at[p->previous].hash : 0, tokens, i);
        memcpy(p->tokens, tokens_of_page(tokens, i), sizeof p->tokens);
        p->next_in_bucket = t->buckets[p->hash % N_BUCKETS];
        t->buckets[p->hash % N_BUCKETS] = c->pages.at[i];
    }
}

void chain_release(PageTable *t, PageChain *c) {
    while (c->pages.n > 0) {
        const int page = c->pages.at[--c->pages.n];
        if (--t->pages.at[page].users) continue;
        t->counts.in_use--;
        if (c->pages.n < c->n_published)
            cache(t, page);
        else
            PUSH(t->arena, &t->free, page);
    }
    c->n_published = 0;
}
