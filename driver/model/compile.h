/* From a source module to a lowered and checked one. Needs no MPI job. */
#pragma once

#include "lowering/search/search.h"

typedef struct {
    Module *lowered; /* Its assignment has one entry per rank. */
    Placement placement;
    StringVec shape_inputs; /* Inputs whose values decided a shape. */
    Rest *rest;             /* If the graph is cut: what follows this part. */
    bool assumes_unclamped; /* A run that fails may succeed with `cuts_at_slices`. */
    double predicted_ms;
    Candidates compared; /* To choose the split, if that was left to this compilation. */
} Compiled;

/* Binds the ranks of a lowered module, to find the one that needs most memory. */
MemoryMeter measure_ranks;

/* Chooses the split if the request leaves it open, and keeps to its memory limit. `kept` is NULL,
 * or the placement for other shapes, whose split, shares and cuts then hold. Leaves `source` as it
 * is. The result lives in `cx`, and shares tensors with `source`. */
Status compile(Ctx *cx, const Module *source, const LowerOptions *options, Shapes shapes,
               const Placement *kept, Compiled *out);

/* A copy with `cuts_at_slices`. */
const LowerOptions *with_cuts_at_slices(Arena *a, const LowerOptions *options);

/* As `compile`, for what follows a cut, which must outlive the result. */
Status compile_rest(Ctx *cx, const Rest *rest, const LowerOptions *options,
                    const NamedTensors *inputs, const Placement *kept, Compiled *out);

/* The same from STAGE_DISTRIBUTION on. It may change `l` and its module. */
Status compile_typed(Lowering *l, const Placement *kept, Compiled *out);
