/* Random ops. Their numbers depend on a key, which is a further argument of @main. A session gives
 * it a new value for each run. */
#pragma once

#include "ops/build.h"

#define RANDOM_KEY_INPUT "meshc.random_key"

static inline bool is_random_key(const Value *argument) {
    return same_text(argument->name, RANDOM_KEY_INPUT);
}

/* Shared by the builders of one program. */
struct Randomness {
    Value *key; /* Made on first use. */
    int64_t n_streams;
};
