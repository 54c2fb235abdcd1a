/* Rank 0's part in carrying state: it works out each run's inputs, how each carried tensor starts,
 * and whether to put its growing caches on pages. */
#pragma once

#include "driver/model/model.h"
#include "driver/session/state.h"

typedef struct {
    CarryPairs pairs;
    Arena *arenas[2]; /* Runs use them in turn, so that a run can be given the last one's inputs. */
    int turn;

    /* Of the run that is being prepared: */
    NamedTensors inputs; /* All of them. The carried ones have a type but no data. */
    NamedTensors others; /* Those that are not carried. */
    StateStart *starts;  /* By pair. */
    StringVec growing;   /* The carried inputs that the last run has made longer. */
    bool restarts;       /* Some start is not START_AS_KEPT. */

    /* Tracing a decoder is wasted on a model that changes at
     * every length. So after a few misses in a row, it is not tried until the state has doubled. */
    Type step;        /* The type of the first other input. Another type starts the count anew. */
    int n_misses;     /* Runs in a row that no lowering suited. The caller zeroes it on a hit. */
    int64_t retry_at; /* The length of the state at which to try again; 0 if it never gave up. */
} Carry;

Carry carry_new(Arena *a, const Model *m);

/* Sets the fields of the next run. `given` may be `&c->others`; `state` is NULL before the first
 * run. */
Status carry_prepare(Carry *c, const Model *m, const State *state, const NamedTensors *given);

/* For a run that no lowering suits: whether the new one should be a carried decoder. */
bool carry_wants_pages(Carry *c, const State *state);
