/* On rank 0: how far a run has come through a model that is cut into parts
 * (lowering/canonical/cut.h). Each part is a run of a program of its own. */
#pragma once

#include "lowering/canonical/cut.h"

typedef struct {
    Rest *rest;          /* What is still to run; NULL at the first part. */
    NamedTensors inputs; /* Those of `rest`. */
    int64_t n_done;
    bool cuts_at_slices; /* This part has failed without. */
    bool is_running;     /* Nothing else may start until that part has ended. */

    Arena *arena;    /* Reset for each run. */
    Arena *current;  /* Holds `rest` and the lists. */
    Arena **holders; /* Of each input's data; NULL if that is the request's. */
} Parts;

static inline const NamedTensors *part_inputs(const Parts *p, const NamedTensors *of_request) {
    return p->rest ? &p->inputs : of_request;
}

static inline bool parts_have_begun(const Parts *p) { return p->rest || p->cuts_at_slices; }

/* Goes on to `next`, with copies of the outputs that it needs. */
Status parts_advance(Parts *p, Rest *next, const NamedTensors *of_request,
                     const NamedTensors *outputs);

/* Back to the first part. The last part's outputs may be its inputs, so those stay for now. */
void parts_rewind(Parts *p);
