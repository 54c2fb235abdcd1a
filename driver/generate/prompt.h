/* What is asked of one sequence: its prompt, and how to go on from it. */
#pragma once

#include "formats/language/generation_config.h"
#include "formats/tensors/token_ids.h"
#include "ir/tensor.h"

enum { LEFT_OUT = -1, MAX_TOP_K = 1024, MAX_ALTERNATIVES = 20 };

typedef struct {
    int64_t token;
    double bias;
} LogitBias;

typedef struct {
    Loc loc;
    TokenIds ids, end_tokens;
    VEC(LogitBias) biases;
    SuppressedTokens suppressed; /* The generator sets them, and owns them. */
    NamedTensors encoder_inputs; /* If there are none, it takes the generator's. */
    /* It is taken even if `max_tokens` would outgrow the model's positions, and fails there. */
    bool may_outgrow;

    /* The settings: */
    int64_t max_tokens, top_k, logprobs, seed, ignore_end_tokens;
    double temperature, top_p, min_p;
    double repetition_penalty, presence_penalty, frequency_penalty;
} Prompt;

#define DEFAULT_PROMPT                                                                             \
    ((Prompt){.max_tokens = LEFT_OUT,                                                              \
              .top_k = LEFT_OUT,                                                                   \
              .logprobs = LEFT_OUT,                                                                \
              .temperature = LEFT_OUT,                                                             \
              .top_p = LEFT_OUT,                                                                   \
              .min_p = LEFT_OUT,                                                                   \
              .repetition_penalty = 1})

/* Under one name in a prompts file and in Python, and with dashes on the command line. */
typedef struct {
    const char *name;
    size_t field;
    bool is_whole; /* An int64_t; else a double. */
    long double least, most;
    const char *expected;
} PromptSetting;

/* Ends with a row that has no name. */
extern const PromptSetting prompt_settings[];

/* False, and sets nothing, unless the value is as `expected`. */
bool prompt_set(Prompt *p, const PromptSetting *s, long double value);
long double prompt_get(const Prompt *p, const PromptSetting *s);

/* If it is left out, 1 with a filter and else 0. */
double prompt_temperature(const Prompt *p);

Prompt prompt_copy(Arena *a, const Prompt *p);

typedef VEC(Prompt) Prompts;

/* JSON lines, each an object with "ids" and any settings. What a line leaves out is as in
 * `defaults`. Blank lines are skipped. */
Status prompts_read(Arena *a, const char *path, const Prompt *defaults, Prompts *out);
