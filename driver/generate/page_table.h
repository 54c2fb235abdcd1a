/* Rank 0's book of the pool's pages: who uses them, and which prefixes they hold.
 *
 * A sequence has a chain of pages. A full page is published under a hash of all the tokens up to
 * its end. It outlives its users as a cached page, until its room is needed, the least recently
 * used first. A page is never used later than its predecessor, so chains shrink from their ends. */
#pragma once

#include "base/arena.h"
#include "kernels/paged/pages.h"

typedef struct PageTable PageTable;

typedef struct {
    IntVec pages;
    int n_published; /* The first ones. Nothing may be written to them again. */
} PageChain;

static inline TokenPlace chain_place(const PageChain *c, int position) {
    const int index = position / PAGE_TOKENS;
    return (TokenPlace){.position = position,
                        .page = c->pages.at[index],
                        .previous = index ? c->pages.at[index - 1] : NO_PAGE};
}

typedef struct {
    int total, in_use, cached;
} PageCounts;

PageTable *page_table_new(Arena *a, int n_pages);
PageCounts page_counts(const PageTable *t);

/* Gives an empty chain the published pages that hold the longest prefix of these tokens. */
void chain_adopt(PageTable *t, Arena *a, PageChain *c, const int *tokens, int n_tokens);

/* Gives it room for that many tokens, if `spare` further pages are then left. */
bool chain_extend(PageTable *t, Arena *a, PageChain *c, int n_tokens, int spare);

/* Publishes the pages that these tokens fill. */
void chain_publish(PageTable *t, PageChain *c, const int *tokens, int n_tokens);

void chain_release(PageTable *t, PageChain *c);

/* When no page is in use. */
void page_table_forget(PageTable *t);
