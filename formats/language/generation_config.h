/* An ONNX file does not say how to generate, but exporters write that into JSON files near it. */
#pragma once

#include "ir/ir.h"

/* Gives the ONNX model from `path` the end tokens of a genai_config.json beside it, if that names
 * it as the decoder and the model has ONNX Runtime's own ops. */
Status genai_read_end_tokens(const char *path, Module *m);

/* Tokens that are never to be chosen. */
typedef struct {
    IntVec always, as_first; /* The latter only right after the prompt. */
} SuppressedTokens;

typedef struct {
    const char *path;
    SuppressedTokens suppressed;
    /* How many tokens transformers puts before the first that is generated, such as Whisper's
     * language and task. Some of those are among the suppressed. */
    int n_start_tokens;
} GenerationConfig;

/* For the decoder from `path`. Reads the first generation_config.json or config.json: beside it, or
 * else one folder up, as on Hugging Face's hub. A setting that would change the tokens, but is not
 * applied, gets a notice. If `m` has no end tokens, it gets those of the first that states any. */
Status optimum_read_generation_config(const char *path, Module *m, GenerationConfig *out);
