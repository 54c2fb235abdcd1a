#include "base/pages.h"

#include <sys/mman.h>

enum { HUGE_PAGE_BYTES = 2 << 20, LEAST_HUGE_BYTES = 4 * HUGE_PAGE_BYTES };

void *arena_try_pages(Arena *a, size_t bytes) {
    if (bytes < LEAST_HUGE_BYTES || bytes > PTRDIFF_MAX) return arena_try_bulk(a, bytes);
    char *memory = arena_try_bulk(a, bytes + HUGE_PAGE_BYTES);
    if (!memory) return NULL;
    memory += -(uintptr_t)memory & (HUGE_PAGE_BYTES - 1);
    madvise(memory, bytes, MADV_HUGEPAGE); /* Only a hint. */
    return memory;
}
