/* The weights that a loaded program trains, and the optimiser's moments, as distributed tensors.
 * Each rank updates its own tiles. */
#pragma once

#include "kernels/optimiser.h"
#include "launcher/run/distributed.h"
#include "launcher/run/executor.h"

typedef struct {
    const char *name;
    const Value *value;
    bool has_gradient;   /* Else the loss does not depend on it, and it stays as it is. */
    const Variable *own; /* NULL if this rank is not in its mesh. */
    /* The value, which lies in the executor's store, and then the moments. */
    DistTensor parts[MAX_STATE_PARTS];
} Weight;

/* The elements of a weight that one thread updates at a time. */
typedef struct {
    const Weight *weight;
    int64_t begin, end;
} UpdateBlock;

typedef struct {
    const Router *router;
    const Executor *executor;
    VEC(Weight) all; /* In the same order on every rank. */
    Map by_name;
    VEC(UpdateBlock) blocks;
    double *squares;      /* Room for a sum for each block, and then for each rank. */
    int64_t moment_bytes; /* On this rank. */
} Weights;

/* Not collective. Finds the variables of the executor's program, and zeroes their moments. */
Status weights_new(Arena *a, const Router *router, const Module *lowered, const Executor *executor,
                   Optimiser optimiser, Weights **out);

/* NULL if there is none. */
static inline Weight *weights_find(const Weights *w, const char *name) {
    return map_get_name(&w->by_name, name);
}

/* Collective. The L2 norm of all gradients of the run that has just ended, the same on every rank.
 * No weight's tiles may be listed. */
Status weights_gradient_norm(const Weights *w, int threads, double *out);

/* Not collective. Applies the gradients of the run that has just ended. */
void weights_update(const Weights *w, const Update *update, int threads);

/* Collective. Between two programs of one model, whatever their layouts. */
Status weights_copy(const Weights *from, const Weights *to);
