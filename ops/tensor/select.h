/* For ops whose results have as many elements as the data says. A core op gives a list with room
 * for all, and a count, which then decides a shape. These take a builder from builder_deferring. */
#pragma once

#include "ops/compose.h"
#include "ops/defer.h"

/* The first `count` entries of a list. */
Value *build_leading(Builder *b, Value *list, Value *count);

/* The indices along each axis of a shape, for a list of flat ones. They lie along `axis`, 0 or 1,
 * of the result. */
Value *build_unravelled(Builder *b, Value *flat, Ints dims, int axis);

static inline Type list_type(int64_t length) {
    return (Type){.dtype = DTYPE_I64, .rank = 1, .dims = {length}};
}
