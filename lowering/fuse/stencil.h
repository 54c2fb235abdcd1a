/* Reads what a loop does to a grid as one sweep of a stencil (kernels/image/sweeps.h). */
#pragma once

#include "ir/ir.h"
#include "kernels/image/sweeps.h"

typedef struct {
    Sweeps sweeps; /* Without a count. */
    ValueVec fields;
    StringVec steps;
    int n_lean;
    bool may_fuse;
} FoundStencil;

/* `grid` is an argument of the loop's body, and `varies` tells by id which of the body's values
 * differ from trip to trip. The grid's next value must come from slices of the grid with constant
 * padding, convolutions of one channel with constant weights, and elementwise ops. The result is in
 * the scratch arena. A convolution's weights and the fields are reshaped before the loop, by ops
 * that are dead if this returns false. */
bool find_stencil(Module *m, Value *grid, const bool *varies, FoundStencil *out);
