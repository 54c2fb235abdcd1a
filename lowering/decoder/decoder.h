/* An exported decoder, with a past among its inputs and a present among its outputs, as a canonical
 * decoder (lowering/state/paged.h). */
#pragma once

#include "lowering/state/resident.h"

/* The inputs of Hugging Face's exports. */
#define IDS_INPUT "input_ids"
#define MASK_INPUT "attention_mask"
#define POSITIONS_INPUT "position_ids"
#define CACHE_POSITIONS_INPUT "cache_position"
#define BRANCH_INPUT "use_cache_branch"
#define STATES_INPUT "encoder_hidden_states"
#define STATES_MASK_INPUT "encoder_attention_mask"
#define PAST_PREFIX "past_key_values"
#define PRESENT_PREFIX "present"

/* Leaves @main with the outputs of its cache, and "logits" or else the first other one, whose index
 * it sets. */
Status keep_logits(Module *m, CarryPairs cache, int *index);

/* Gives a new source module in `a`. Refuses, with the reason, unless it is proved to give the
 * logits that `source` gives when it is fed a sequence in any pieces, with a mask of ones,
 * positions from 0 and its `cache` carried. `given` are further inputs, which become constants.
 * Resets the scratch arena. */
Status make_canonical_decoder(Arena *a, const Module *source, CarryPairs cache,
                              const NamedTensors *given, Module **out);

/* The same for the decoder of an encoder, as it is without a past. It is taken apart: `keys` goes
 * from STATES_INPUT, with a batch of 1, to the keys and values of each cross-attention in turn. If
 * it takes STATES_MASK_INPUT, each of those is proved to ignore just the rows where that is 0. */
Status make_decoder_of_encoder(Arena *a, const Module *source, Module **out, Module **keys);
