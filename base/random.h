/* Seeded pseudo-random numbers (SplitMix64), the same on every machine. */
#pragma once

#include <stdint.h>

static inline uint64_t random_next(uint64_t *state) {
    uint64_t x = *state += 0x9e3779b97f4a7c15U;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

/* What random_next gives from the state `key`, after `index` others. */
static inline uint64_t random_at(uint64_t key, uint64_t index) {
    uint64_t state = key + index * 0x9e3779b97f4a7c15U;
    return random_next(&state);
}
