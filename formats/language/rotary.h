/* The frequencies of rotary embeddings, and the ways in which models stretch them. */
#pragma once

#include "base/arena.h"

typedef struct {
    int64_t pairs;       /* Of a head's elements, so many pairs are rotated. */
    double *frequencies; /* For each, in radians a position. */
    double gain;         /* Of the cosines and sines. */
} Rotary;

Rotary rotary_new(Arena *a, int64_t pairs, double base);

void rotary_scale_linear(Rotary *r, double factor);
void rotary_scale_each(Rotary *r, const double *factors);

/* Pairs that turn at most `low` times within the original context slow down by the whole factor,
 * and those that turn at least `high` times not at all. */
typedef struct {
    double factor, original_context, low, high;
} Stretch;

void rotary_scale_llama3(Rotary *r, Stretch s);

/* Leaves the gain to the caller. With `truncate`, the ramp starts and ends at whole pairs. */
void rotary_scale_yarn(Rotary *r, Stretch s, double base, bool truncate);
double yarn_gain(double factor, double weight);

double longrope_gain(double factor, double original_context);
