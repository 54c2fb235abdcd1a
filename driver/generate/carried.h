/* Decoders with the inputs and outputs of Hugging Face's ONNX exports. One that cannot be rewritten
 * onto pages runs as it is: one sequence at a time, with its cache as carried state. */
#pragma once

#include "driver/generate/choices.h"

/* The model as a canonical decoder (lowering/state/paged.h). Else NULL, with the reason in the
 * context's message, and the model's request carries its cache. `given` are further inputs. */
Status find_canonical_decoder(Arena *a, Model *model, const NamedTensors *given, Module **out);

typedef struct CarriedDecoder CarriedDecoder;

/* After that has found none. Leaves the model with its cache and the next token for outputs. */
Status carried_adapt(Arena *a, Model *model, const NamedTensors *given, CarriedDecoder **out);

/* Runs the model once, for the oldest sequence. */
Status carried_step(CarriedDecoder *d, Session *session, Sequences *all);
