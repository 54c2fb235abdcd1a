/* Picks the next token from a decoder's scores. */
#pragma once

#include "ir/tensor.h"

typedef struct {
    double temperature; /* 0 takes the likeliest, and of equals the first. */
    double top_p;       /* Only the fewest likeliest tokens that together have this probability. */
    uint64_t random;    /* Starts as the seed. */
} Sampler;

/* `logits` are floats, one for each token. -1 if one is NaN, or none is above minus infinity. */
int64_t sampler_pick(Sampler *s, Arena *scratch, const Tensor *logits);
