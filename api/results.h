/* The outputs of one run, as a rank's caller gets them. */
#pragma once

#include "api/tensors.h"

typedef struct {
    Arena *arena;
    NamedTensors tensors; /* The rank's tiles, and then on rank 0 the whole outputs. */
    /* By tensor: its data lies in `arena`, and not in the memory that runs work in. */
    bool *is_owned;
    PublicTensors published;
} Results;

void results_clear(Results *r);

/* Copies an input into `a` if it lies in one of the results that the next run will overwrite. */
Status results_release_input(Arena *a, const Results *r, Tensor *input);

/* Copies those results into `a`, and back. */
Status results_save(Arena *a, const Results *r, NamedTensors *saved);
void results_restore(const Results *r, const NamedTensors *saved);

/* After a run that has filled the tiles: adds the `whole` outputs. One that is just an input lies
 * in the caller's memory, so it is copied to outlast the call. */
Status results_complete(Results *r, const NamedTensors *whole, const NamedTensors *inputs);

/* Gives `twin` memory for the results of another run of the same program. */
Status results_make_twin(const Results *r, Results *twin);

/* What results_complete does, for results that have been completed before or are a twin. */
void results_refresh(Results *r, const NamedTensors *whole);
