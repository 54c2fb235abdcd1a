/* Finds the buffers of a manual region that no device reads or yields before they are written. They
 * need no clearing. */
#pragma once

#include "bind/manual.h"

typedef struct Coverage Coverage;

Coverage *coverage_new(Arena *a, const Mesh *mesh);

/* An access to the device at `position`. Those that touch the same elements must be reported in the
 * order in which they are certain to happen, unless both are reads. */
void coverage_access(Coverage *c, int position, const Place *place, int64_t offset, bool writes);

/* After the last access: those buffers, numbered in the order in which `body` declares them. The
 * list lives in `a`. It may leave out some that are written in very many scattered parts. */
Overwritten coverage_overwritten(Arena *a, Coverage *c, const Region *body);
