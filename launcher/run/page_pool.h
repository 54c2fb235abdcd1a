/* A rank's pool of pages, which all the step programs of a session share.
 *
 * A page holds the share of each of the rank's attention ops, one after another; those of the two
 * kinds overlap. The pool is only address space until a page is first written. */
#pragma once

#include "bind/program.h"
#include "kernels/paged/pages.h"

/* Two million tokens. */
enum { MAX_PAGES = 1 << 16 };

typedef struct PagePool PagePool;

/* With as many pages for the program's BUFFER_PAGES as fit in `bytes`. Refuses if none does. It
 * ends with `a`. */
Status page_pool_new(Arena *a, const RankProgram *program, int64_t bytes, PagePool **out);

/* MAX_PAGES if the rank has no share. */
int page_pool_size(const PagePool *pool);

/* The bytes that a page takes; 0 if the rank has no share. */
int64_t page_pool_stride(const PagePool *pool);

/* NULL unless the pool's first program had a buffer of that name. */
PageShare *page_pool_find(const PagePool *pool, const char *name);

/* NULL unless the pool's first program had a buffer of that name and size. */
PageShare *page_pool_share(const PagePool *pool, const Buffer *buffer);
