/* Rotary embeddings, in f32. */
#pragma once

#include "kernels/job.h"

typedef struct {
    int64_t tokens, heads, size;
    int64_t pairs;    /* The elements after the first 2 * pairs are copied. */
    bool interleaved; /* A pair is two neighbours; else elements i and pairs + i. */
} Rotation;

/* Operands, all dense: x[tokens][heads][size], cosines and sines [tokens][pairs], and the result.
 */
Job rotate_job(Arena *a, Rotation r);
