/* ONNX Runtime's GroupQueryAttention, for those who keep its cache in another way. */
#pragma once

#include "ops/contrib/attention.h"

enum {
    GQA_QUERY,
    GQA_KEY,
    GQA_VALUE,
    GQA_PAST_KEY,
    GQA_PAST_VALUE,
    GQA_LAST_POSITIONS, /* seqlens_k: each row's length, the new tokens included, minus one. */
    GQA_TOTAL_LENGTH,
    GQA_COSINES,
    GQA_SINES,
    GQA_POSITIONS,
    GQA_BIAS,
    GQA_HEAD_SINK,
    GQA_KEY_SCALE,
    GQA_VALUE_SCALE,
    GQA_QUERY_NORM,
    GQA_KEY_NORM,
    GQA_QUERY_LENGTHS,
    GQA_INPUTS,
};

/* Refuses what we do not support, and gives the new tokens' heads, normalised and rotated.
 * `positions` are i64[batch or 1, length], and count unless the node has its own. It does not look
 * at the past or the lengths. */
Status gqa_heads(Builder *b, const Node *n, Value *positions, Qkv *out);
