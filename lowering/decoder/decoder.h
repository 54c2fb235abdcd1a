/* An exported decoder, with a past among its inputs and a present among its outputs, as a canonical
 * decoder (lowering/state/paged.h). */
#pragma once

#include "lowering/state/resident.h"

/* Gives a new source module in `a`. Refuses, with the reason, unless it is proved to give the
 * logits that `source` gives when it is fed a sequence in any pieces, with a mask of ones,
 * positions from 0 and its `cache` carried. `given` are further inputs, which become constants.
 * Resets the scratch arena. */
Status make_canonical_decoder(Arena *a, const Module *source, CarryPairs cache,
                              const NamedTensors *given, Module **out);
