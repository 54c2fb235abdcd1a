#include "launcher/memory.h"

#include <sys/mman.h>

enum { HUGE_PAGE_BYTES = 2 << 20 };

Status memory_allocate(Arena *a, int rank, int64_t bytes, const char *what, char **out) {
    bool huge = bytes >= 4 * HUGE_PAGE_BYTES;
    *out = arena_try_bulk(a, (size_t)bytes + (huge ? HUGE_PAGE_BYTES : 0));
    if (!*out)
        return FAIL(a->cx, STATUS_FAILED, NO_LOC,
                    "rank %d cannot allocate %s for %s; use more ranks or a smaller batch", rank,
                    bytes_text(&a->cx->scratch, (double)bytes), what);
    if (!huge) return STATUS_OK;
    *out += -(uintptr_t)*out & (HUGE_PAGE_BYTES - 1);
    madvise(*out, (size_t)bytes, MADV_HUGEPAGE); /* Only a hint. */
    return STATUS_OK;
}
