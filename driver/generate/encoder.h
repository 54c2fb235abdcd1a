/* The encoder of an encoder-decoder model. It runs once for each sequence, in the decoder's
 * session, and leaves the keys and values of the cross-attention in pages (lowering/state/paged.h).
 */
#pragma once

#include "driver/generate/sequences.h"

typedef struct Encoder Encoder;

/* Uses the encoder's source up, and gives the decoder's canonical form. `given` are the inputs of
 * prompts that have none of their own. */
Status encoder_new(Arena *a, const Model *encoder, const Module *decoder, const NamedTensors *given,
                   Module **canonical, Encoder **out);

/* The arguments of this module are the encoder's inputs. */
const Module *encoder_source(const Encoder *e);

/* The prompt's own inputs, or else the given ones. */
NamedTensors encoder_inputs(const Encoder *e, const Prompt *p);

/* Checks and completes those. `out` is in `a`, and refers to their data. */
Status encoder_prepare(Encoder *e, Arena *a, const Prompt *p, Encoding *out);

/* For an idle session that has loaded a step program. Loads the weights, with the program for the
 * longest of the `expected` prompts, which may be NULL, or else for the shortest inputs. */
Status encoder_load(Encoder *e, Session *s, const Prompts *expected);

/* The run that writes to those pages. It is in `a`. */
Request encoder_request(const Encoder *e, Arena *a, const Encoding *encoding,
                        const PageChain *pages);
