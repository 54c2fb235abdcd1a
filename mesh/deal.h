/* How a mesh dimension deals out the units of a split, such as rows or heads.
 *
 * Each part gets a run of units, in order. How many follows from giving one unit after another to
 * the part that would finish it first, at a speed of its share; of equals, to the first. So no
 * other deal ends earlier. With equal shares, the first u mod p of p parts get one unit more.
 *
 * The exception is a split with exactly one unit for each part: it is even whatever the shares.
 * Terms of a sum and stacks of tiles rest on that. */
#pragma once

#include "mesh/mesh.h"
#include "mesh/ranges.h"

/* The units that `part` gets. There may be none, and then they begin where the next part's do. */
Range dealt_units(const MeshDim *dim, int64_t units, int part);

/* The part that gets `unit`. */
int part_with_unit(const MeshDim *dim, int64_t units, int64_t unit);

/* The fewest units, each of several of these, that are dealt alike. */
int64_t coarsest_units(const MeshDim *dim, int64_t units);

/* The first of the units that `part` of `n_parts` equal ones gets. `part` may be `n_parts`. */
int64_t part_start(int64_t units, int n_parts, int part);
