/* Several sweeps of a stencil in one pass over memory: temporal blocking by overlapped tiles.
 *
 * A block of the grid is copied into the cache, with the halo that all its sweeps read, and is
 * swept there between two buffers. Neighbouring blocks compute their overlap twice. */
#pragma once

#include "kernels/formula.h"

enum { MAX_SWEEPS = 16, MAX_SWEEP_REACH = 16, MAX_SWEEP_INPUTS = 64 /* Fields and taps. */ };

/* The part of a tensor that an operand holds. A field's view is broadcast to the grid's axes. */
typedef struct {
    View view;
    int64_t origin[MAX_RANK];
} Patch;

/* A sweep gives each element the value of a formula. Its inputs are first the `fields`, at that
 * element, and then the taps: the elements of the grid at some offsets, or `fill` outside it. */
typedef struct {
    Type grid; /* The whole of it. */
    int64_t count;
    int n_taps;
    const int64_t *offsets; /* [n_taps][grid.rank] */
    double fill;
    int n_fields;
    const Type *fields; /* Whole. */
} Sweeps;

/* Whether it has one element, or else each axis is the grid's or 1. */
bool is_sweep_field(const Type *field, const Type *grid);

/* How far one sweep reads towards lower indices of an axis, and towards higher ones. */
typedef struct {
    int64_t before, after;
} Reach;

Reach sweeps_reach(const Sweeps *s, int axis);

/* The share of a block's elements that are not its halo, for a tile of the result. */
double sweeps_efficiency(const Sweeps *s, const Type *tile);

/* Operands: the grid, the fields and the result, as `patches` describes them. The first two hold
 * all that `count` times the reach adds to the result. If `lean` is not negative, it is a cheaper
 * term than `result`, which gives the same values unless some element becomes infinite or NaN, and
 * in which such an element stays so. */
Job sweeps_job(const Sweeps *s, const Formula *f, int result, int lean, const Patch *patches);
