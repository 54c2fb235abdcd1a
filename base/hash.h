/* XXH3 for long runs of bytes, with the widest vectors that the processor and libxxhash have. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Equals XXH3_64bits_withSeed, and so XXH3_64bits if the seed is 0. */
uint64_t hash_long(const void *data, size_t bytes, uint64_t seed);
