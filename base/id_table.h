/* A side table for ids that lie close together, whose largest is not known. It is a Map of pages,
 * so that it is as quick as an array, and costs little if few ids are used. */
#pragma once

#include "base/map.h"

enum { IDS_PER_PAGE = 32 };

/* The id's entry of `size` bytes, zeroed if it is new. It never moves. */
static inline void *id_table_entry(Arena *a, Map *pages, int id, size_t size) {
    const int number = id / IDS_PER_PAGE;
    void **page = map_slot(a, pages, &number, sizeof number);
    if (!*page) *page = arena_alloc(a, IDS_PER_PAGE, size);
    return (char *)*page + (size_t)(id % IDS_PER_PAGE) * size;
}

/* The same, or NULL if it would be new and has no page. */
static inline void *id_table_find(const Map *pages, int id, size_t size) {
    const int number = id / IDS_PER_PAGE;
    char *page = map_get(pages, &number, sizeof number);
    return page ? page + (size_t)(id % IDS_PER_PAGE) * size : NULL;
}
