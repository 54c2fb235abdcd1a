/* Reads the header of a GGUF file, or those of a split set. */
#pragma once

#include "formats/json.h"
#include "formats/language/weights.h"

/* Adds the tensors to `weights`, in whose arena `metadata` lives too. Further files of a set are
 * opened in the arena of `first`.
 *
 * In `metadata`, a list of strings or of very many numbers is only a remark on its length. But
 * the vocabulary is an object, from the texts of its short <bracketed> tokens to their ids. */
Status gguf_read(DataFile *first, Weights *weights, json_t **metadata);

/* With every list and text in full, as a tokenizer needs them. */
Status gguf_read_whole_metadata(Arena *a, DataFile *first, json_t **metadata);

#define GGUF_VOCABULARY "tokenizer.ggml.tokens"
