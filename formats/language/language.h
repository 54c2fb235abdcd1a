/* Reads a language model as it is published into the IR. Weights stay in their files.
 *
 * The module's only function is the canonical decoder, @main(%input_ids: i64[batch,seq]), whose
 * result is logits: f32[batch,seq,vocabulary]. It has no cache: only `positions` and
 * `causal_attention` know that the tokens form a sequence. */
#pragma once

#include "ir/ir.h"

/* Each gives a verified FORM_SOURCE module in cx->arena. Call them under a ctx_guard.
 *
 * `context` is the most tokens that a sequence is to have, or 0. A model with LongRoPE has two sets
 * of frequencies, and takes the long ones only if `context` needs them.
 * `file` is a whole model, or the first file of a set. */
Status gguf_import(Ctx *cx, DataFile *file, int64_t context, Module **out);
Status hf_folder_import(Ctx *cx, const char *folder, int64_t context, Module **out);
