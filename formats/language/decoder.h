/* The description of a decoder, whatever files it came from, and the builder of its graph. */
#pragma once

#include "formats/language/families.h"
#include "formats/language/rotary.h"
#include "formats/language/weights.h"
#include "ir/ir.h"

/* For the readers of settings. No product of these overflows. */
enum {
    MAX_LAYERS = 1 << 10,
    MAX_HEADS = 1 << 12,
    MAX_HEAD_SIZE = 1 << 12,
    MAX_EXPERTS = 1 << 12,
    MAX_WIDTH = 1 << 24, /* Also of the vocabulary. */
    MAX_CONTEXT = 1 << 24,
};

typedef struct {
    int64_t window; /* How many tokens one sees, itself included; 0 for all. */
    const Rotary *rotary;
    bool has_experts;
} DecoderLayer;

typedef struct {
    const char *path;  /* For messages. */
    unsigned switches; /* FamilySwitches, as they hold for these files. */
    PartNames names;
    int64_t vocabulary, width, heads, kv_heads, head_size, ffn_width;
    int64_t experts, chosen_experts, expert_width;
    bool has_bias[N_PARTS];
    double epsilon, score_scale;
    double logit_cap; /* 0 for none. */
    int n_layers;
    DecoderLayer *layers;
    LanguageModel language;
} Decoder;

/* Refuses a weight that is missing, has the wrong shape, or is neither used nor marked as used. */
Status decoder_build(Ctx *cx, const Decoder *d, const Weights *weights, Module **out);
