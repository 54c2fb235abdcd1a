#include "base/hash.h"

#include <xxhash.h>

/* The plain entry point uses only SSE2 on x86-64. Not every build of the library has this one. */
__attribute__((weak)) XXH64_hash_t XXH3_64bits_withSeed_dispatch(const void *data, size_t bytes,
                                                                 XXH64_hash_t seed);

uint64_t hash_long(const void *data, size_t bytes, uint64_t seed) {
    return XXH3_64bits_withSeed_dispatch ? XXH3_64bits_withSeed_dispatch(data, bytes, seed)
                                         : XXH3_64bits_withSeed(data, bytes, seed);
}
