/* Guesses the next few tokens of sequences, so that one step can check them all.
 *
 * A guess stands only if it is the very token that the model then chooses. So a draft changes no
 * token, whatever it guesses. A draft model draws with the sequence's own noise, and so agrees
 * with the model about as often as their distributions allow. */
#pragma once

#include "driver/generate/step.h"

typedef struct Draft Draft;

/* `name` is "lookup" or a model's path. A model runs on this rank alone, under `target`'s options.
 */
Status draft_open(Arena *a, const char *name, const Model *target, Draft **out);

/* After the target's first load. Lowers `*n_pages` to what the draft has room for, since it keeps
 * its keys and values under the target's page numbers. */
Status draft_load(Draft *d, const Decoder *target, const ExecutorOptions *options,
                  int64_t *n_pages);

/* NULL for lookup. */
Decoder *draft_decoder(Draft *d);

/* Makes up to `n_guesses` guesses for each sequence, and sets that to how many there are. Each
 * lacks just its last token on the ranks, and has pages for the guesses. */
Status draft_guess(Draft *d, SequenceVec sequences);

/* Lets it read the step's chunks of prompts. */
Status draft_follow(Draft *d, const TokenStep *step);
