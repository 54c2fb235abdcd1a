/* A hash map from byte strings to pointers. It cannot be iterated, so no result can depend on
 * hash order. Zero is an empty map; keys are copied. */
#pragma once

#include "base/arena.h"

typedef struct {
    struct MapEntry *entries;
    size_t n, capacity;
} Map;

/* NULL if the key is absent. */
void *map_get(const Map *m, const void *key, size_t length);

/* The key's value, NULL if the key is new. The slot is valid until the next insertion. */
void **map_slot(Arena *a, Map *m, const void *key, size_t length);

void *map_get_name(const Map *m, const char *name);
void **map_slot_name(Arena *a, Map *m, const char *name);
