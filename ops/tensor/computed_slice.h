/* A Slice whose starts are computed during the run, and whose ends lie a fixed way from them. It
 * becomes a Gather at the indices that the core op slice_indices works out.
 *
 * That op fails the run if ONNX would clamp the slice to another size. Where the graph can be cut,
 * or rank 0 can work out the bounds, the session then runs it again with a lowering for those. */
#pragma once

#include "ops/shape.h"

/* One entry of a Slice's starts and ends. */
typedef struct {
    bool constant; /* Then `start` and `end` are set, else `span`: the end less the start. */
    int64_t start, end, span;
} SliceBounds;

/* Whether the Slice is one of those. If so, fills one of `out` for each entry of its starts.
 * Otherwise its starts and ends decide a shape. */
bool computed_slice_bounds(Builder *b, const Node *slice, SliceBounds *out);

/* What Slice takes of one axis, with its rules for bounds that are negative or out of range. */
Value *build_range_of(Builder *b, Value *x, int axis, int64_t start, int64_t end, int64_t step);

/* Cuts `*x` along `axis` at that entry of the starts and ends, which are `span` apart. */
Status build_computed_slice(Builder *b, const Node *slice, int entry, int axis, int64_t span,
                            int64_t step, Value **x);

/* Whether the loop holds a slice whose start would be constant if loops were written out. */
bool slices_at_counter(const Node *loop);
