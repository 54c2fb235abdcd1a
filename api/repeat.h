/* Runs of unchanged shapes, with one collective.
 *
 * Once a run has succeeded, every rank begins its next call, whichever that is, by repeating that
 * run. A rank that was asked for something else declines: it takes part as one that has failed
 * does. The sum that ends every run then tells all ranks whether the repeat counts. If it is void,
 * they vote on the call and go on as if it had not been made. While the shapes change in every run,
 * no repeat is tried. */
#pragma once

#include "api/agreement.h"
#include "api/meshc.h"
#include "driver/model/compile.h"

typedef struct {
    bool is_due;             /* The same on all ranks, as is `compares_first`. */
    int n_void;              /* Repeats since the last that counted. */
    const Compiled *program; /* Of the last run that succeeded. Only compared: it may be gone. */
    /* Inputs that differ from their copies could keep a loop from ending, so they cannot wait to be
     * compared until the run's end. */
    bool compares_first;
    Arena *arena;
    NamedTensors own;   /* The inputs that this rank gave, without data. */
    CopyTerm *terms;    /* For each of those. */
    NamedTensors whole; /* On rank 0: the request's inputs. */
} Repeat;

/* Not collective. After a run has succeeded with these inputs: false if it is of a kind that needs
 * rank 0's commands, if the shapes keep changing, or if this rank lacks the memory. A repeat is due
 * if it is true on all. */
bool repeat_prepare(meshc_session *s, const GivenInputs *given, const NamedTensors *whole);

/* Collective. `own` are this rank's inputs, or NULL if it declines. Returns STATUS_DIFFERS if no
 * repeat was due or it is void, and none is due after that. Needs no guard. It may overwrite the
 * whole outputs of the run before, even if it is void. */
Status repeat_run(meshc_session *s, const NamedTensors *own);
