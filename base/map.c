#include "base/map.h"

#include <string.h>
#include <xxhash.h>

struct MapEntry {
    uint64_t hash;
    const void *key; /* NULL in a free entry. */
    size_t length;
    void *value;
};

/* The hashes of such keys differ if the keys do, so they are neither copied nor compared. */
static bool is_number(size_t length) {
    return length == sizeof(uint32_t) || length == sizeof(uint64_t);
}

static inline uint64_t hash_of(const void *key, size_t length) {
    if (!is_number(length)) return XXH3_64bits(key, length);
    uint32_t halves[2] = {0};
    memcpy(&halves[0], key, sizeof *halves);
    if (length > sizeof *halves) memcpy(&halves[1], (const char *)key + 4, sizeof *halves);
    const uint64_t golden_ratio = UINT64_C(0x9e3779b97f4a7c15);
    uint64_t hash = ((uint64_t)halves[1] << 32 | halves[0]) * golden_ratio;
    hash = (hash ^ hash >> 32) * golden_ratio;
    return hash ^ hash >> 32;
}

static inline struct MapEntry *probe(const Map *m, uint64_t hash, const void *key, size_t length) {
    for (size_t i = hash;; i++) {
        struct MapEntry *e = &m->entries[i & (m->capacity - 1)];
        if (!e->key) return e;
        if (e->hash != hash || e->length != length) continue;
        if (is_number(length) || memcmp(e->key, key, length) == 0) return e;
    }
}

static void grow(Arena *a, Map *m) {
    Map larger = {.n = m->n, .capacity = m->capacity ? m->capacity * 2 : 8};
    larger.entries = NEW_ARRAY(a, struct MapEntry, larger.capacity);
    for (size_t i = 0; i < m->capacity; i++) {
        const struct MapEntry *e = &m->entries[i];
        if (e->key) *probe(&larger, e->hash, e->key, e->length) = *e;
    }
    *m = larger;
}

void *map_get(const Map *m, const void *key, size_t length) {
    return m->n ? probe(m, hash_of(key, length), key, length)->value : NULL;
}

void **map_slot(Arena *a, Map *m, const void *key, size_t length) {
    if (m->n * 4 >= m->capacity * 3) grow(a, m);
    uint64_t hash = hash_of(key, length);
    struct MapEntry *e = probe(m, hash, key, length);
    if (!e->key) {
        const void *kept = is_number(length) ? "" : arena_copy(a, key, length, 1);
        *e = (struct MapEntry){.hash = hash, .key = kept, .length = length, .value = NULL};
        m->n++;
    }
    return &e->value;
}

void *map_get_name(const Map *m, const char *name) { return map_get(m, name, strlen(name)); }

void **map_slot_name(Arena *a, Map *m, const char *name) {
    return map_slot(a, m, name, strlen(name));
}
