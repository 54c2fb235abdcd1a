/* One step of an optimiser on a dense run of f32 or f64 weights, in place. */
#pragma once

#include "mesh/type.h"

typedef enum {
    OPTIMISER_SGD,
    OPTIMISER_ADAMW, /* With PyTorch's defaults: betas 0.9 and 0.999, epsilon 1e-8, decay 0.01. */
} Optimiser;

/* A weight's state is its value and then the optimiser's moments, all of one type. */
enum { MAX_STATE_PARTS = 3 };
static inline int state_parts(Optimiser o) { return o == OPTIMISER_ADAMW ? 3 : 1; }

typedef struct {
    Optimiser optimiser;
    double rate;
    int64_t step;          /* From 1. */
    double gradient_scale; /* Turns the gradient of a sum into that of a mean. */
} Update;

/* Updates the elements from `begin` to `end` - 1. */
void optimiser_apply(const Update *u, DType dtype, void *const *state, const void *gradient,
                     int64_t begin, int64_t end);

/* Of those elements, in f64. */
double sum_of_squares(DType dtype, const void *values, int64_t begin, int64_t end);
