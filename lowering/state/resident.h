/* Resident inputs and outputs stay on the ranks, in tiles, instead of passing through rank 0. A
 * value is resident because it is carried from run to run, or because the caller tiles it. */
#pragma once

#include "ir/ir.h"

/* State: what one run gives as `output`, the next takes as `input`. */
typedef struct {
    const char *input, *output;
} CarryPair;

typedef VEC(CarryPair) CarryPairs;

/* Adds the pairs that `rules` name. A rule is OUT=IN, with as many `*` on each side: each output
 * that matches OUT feeds the input whose name is IN with the same text for each `*`. */
Status carry_pairs_from_rules(Arena *a, const Module *source, StringVec rules, CarryPairs *out);

/* NULL if there is none. */
const CarryPair *carried_input(CarryPairs pairs, const char *name);
const CarryPair *carried_output(CarryPairs pairs, const char *name);

/* Each rank's caller has its own tile of the input, the output, or both, of this name. */
typedef struct {
    const char *name;
    /* Into how many parts each of its first axes is cut. Rank r has the tile that is number r,
     * modulo their count, in row-major order. That count divides the number of ranks. */
    IntVec parts;
    bool from_end; /* They are those of its last axes instead. */
} TileSpec;

typedef VEC(TileSpec) TileSpecs;

/* NULL if there is none. */
const TileSpec *tile_spec_find(TileSpecs specs, const char *name);

#define TILE_MESH_PREFIX OWN_MESH_PREFIX "ranks"

/* Its layout on a new mesh, in `a`, whose position r is rank r. `assignment` has the rank of each
 * device, or is NULL if devices are ranks. */
Status tile_spec_layout(Arena *a, Loc loc, const TileSpec *spec, const Type *type,
                        const int *assignment, int n_ranks, Layout *out);

/* No name is in both lists. */
typedef struct {
    CarryPairs carried;
    TileSpecs tiled;
} Resident;

static inline bool any_resident(Resident r) { return r.carried.n || r.tiled.n; }

static inline bool is_resident_input(Resident r, const char *name) {
    return carried_input(r.carried, name) || tile_spec_find(r.tiled, name);
}

/* The argument of a run that points to one rank's dense tile of a resident value. */
typedef struct {
    const char *name;
    bool is_output;
    const Value *value; /* Has the whole type, and the layout. */
    int index;          /* An input's is its place in @main, and the outputs' come after those. */
} TileArgument;

typedef VEC(TileArgument) TileArguments;

/* Those of a lowered program. An input whose values are not needed has none. Neither has an output
 * that is state which a run leaves as it is. */
TileArguments tile_arguments(Arena *a, const Module *lowered);
