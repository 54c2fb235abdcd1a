/* One run of a step program (lowering/state/paged.h), padded to one of a few sizes. */
#pragma once

#include "driver/generate/choices.h"

/* Some adjacent positions of a sequence. The token after each of the last `n_rows` is wanted. */
typedef struct {
    Sequence *sequence;
    int first, end, n_rows;
} Span;

typedef struct {
    int tokens, rows;
} StepSize;

enum { MAX_STEP_TOKENS = 256, MAX_STEP_ROWS = 64 };

typedef struct {
    Arena *arena; /* For this step alone. */
    VEC(Span) spans;
    StepSize size; /* Without padding. */
    bool encodes;  /* It is a run of the encoder, for the sequence of its one empty span. */
    bool decodes;  /* It has more than chunks of prompts. */
} TokenStep;

void step_add(TokenStep *step, Span span);
void step_clear(TokenStep *step);

/* The nearest sizes that programs have, for up to MAX_STEP_TOKENS. */
int bucket_above(int n_tokens);
int bucket_below(int n_tokens);

/* A step program with sampling, in a session. */
typedef struct {
    Session *session;
    StepSize largest;
    SamplingRoom room;
    bool has_encoder;
    int64_t vocabulary; /* From the first load on. */
} Decoder;

/* Makes a canonical decoder that. */
Status decoder_adapt(Arena *a, const Module *canonical, Model *model);

/* Where the request leaves the split open, fixes the best for steps of that many sequences; and
 * likewise the shares of unequal ranks. Else the first program to be loaded decides. */
Status decoder_choose_split(Arena *a, const Decoder *d, int n_sequences, Model *model);

/* For an idle session: loads the program that runs steps of this size. */
Status decoder_load(Arena *a, Decoder *d, StepSize size);

/* Moves `size`, from zero on, to the next that has a program of its own. False after the last. */
bool decoder_next_size(const Decoder *d, StepSize *size);

/* In the step's arena. */
NamedTensors step_inputs(Decoder *d, const TokenStep *step);
