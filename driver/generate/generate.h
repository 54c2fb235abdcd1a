/* Continues many prompts at once with a decoder. All of this is for rank 0. */
#pragma once

#include "driver/generate/sequences.h"

typedef struct {
    const char *draft;   /* Optional: a model's path, or "lookup". */
    const char *encoder; /* Optional: the path of the decoder's encoder. */
    int cache_tokens;    /* The most that the pages hold; 0 leaves that to the memory limit. */
} GeneratorOptions;

/* What --encoder adds to a decoder. */
typedef struct {
    Model model;
    GenerationConfig config; /* Of the two together. */
} EncoderModel;

typedef struct Generator Generator;

/* Before the session is made, whose leader `overlaps`. Turns the model into the program of a step.
 * `given` are further inputs, the same for every step; with an `encoder`, which is used up, they
 * are its inputs for prompts that have none. `expected` has all prompts that will come,
 * so that programs are no larger than they need; it is NULL if they are not known. */
Status generator_new(Arena *a, const GeneratorOptions *options, Model *model,
                     const EncoderModel *encoder, const NamedTensors *given,
                     const Prompts *expected, Generator **out);

/* Loads the weights. The executor's options are for a draft model. */
Status generator_load(Generator *g, Session *s, const ExecutorOptions *executor,
                      TokenListener listener);

typedef struct {
    int64_t context_length; /* The least of the model's and of the cache's room. */
    int64_t vocabulary;     /* 0 if it is not known. */
    IntVec end_tokens;
} GeneratorLimits;

GeneratorLimits generator_limits(const Generator *g);
GeneratorCounters generator_counters(const Generator *g);

/* Its arguments are the encoder's inputs; NULL without one. */
const Module *generator_encoder(const Generator *g);

/* Refuses a prompt that is empty, has an unknown id, or can never fit. */
Status generator_check(const Generator *g, const Prompt *p);

/* Copies a prompt that has passed that. The sequence lasts until its last event, or is cancelled.
 */
Sequence *generator_add(Generator *g, const Prompt *p, void *tag);
void generator_cancel(Generator *g, Sequence *s);

/* Whether no sequence and no step is left. */
bool generator_is_idle(const Generator *g);

/* Does some of the work, or waits briefly. The listener is called from here. */
Status generator_poll(Generator *g);

/* When it is idle, this loads one more of the programs that steps may need, until it is warm. */
bool generator_is_warm(const Generator *g);
void generator_warm_up(Generator *g);
