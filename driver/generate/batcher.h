/* Continuous batching: decides which tokens go into each step, and who gets pages.
 *
 * A step takes the next token of each sequence that is ready, then chunks of prompts, all in the
 * order of arrival. When pages run out, the youngest sequence gives up its own, so the oldest
 * always ends. The ranks run steps in order, so a page counts as written once its step is made.
 *
 * With an encoder, a sequence begins with a run of that, in place of a step. Its pages are never
 * published, since they depend on more than its tokens. */
#pragma once

#include "driver/generate/draft.h"
#include "driver/generate/encoder.h"

/* Start one with its first five members. */
typedef struct {
    Sequences *all;
    Decoder *decoder;
    Draft *draft;     /* Optional. */
    Encoder *encoder; /* Optional. */
    int n_stages;

    bool has_news; /* Since the last attempt at a step. Whoever adds or ends a sequence sets it. */
    TokenStep steps[MAX_RUNS_IN_FLIGHT]; /* One with spans is in flight. */
    int n_in_flight;
} Batcher;

/* Starts a step if it can, and does some of the work or waits briefly. */
Status batcher_poll(Batcher *b);
