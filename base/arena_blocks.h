/* What an arena and its children have allocated. */
#pragma once

#include "base/arena.h"

int64_t arena_bytes(const Arena *a);

typedef struct {
    uintptr_t start;
    size_t bytes;
} BlockSpan;

typedef VEC(BlockSpan) BlockList;

/* Appends to a list that grows in `to`. */
void arena_list_blocks(Arena *to, const Arena *a, BlockList *list);

static inline bool blocks_hold(BlockList list, const void *address) {
    for (int i = 0; i < list.n; i++)
        if ((uintptr_t)address - list.at[i].start < list.at[i].bytes) return true;
    return false;
}
