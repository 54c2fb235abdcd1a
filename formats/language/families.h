/* The families of decoders. Each is a few switches, defaults, and names for its tensors. */
#pragma once

#include "base/arena.h"

/* What a tensor is for. */
typedef enum {
    PART_EMBEDDING,
    PART_FINAL_NORM,
    PART_OUTPUT,
    PART_LAYER, /* No tensor: what the names below start with, before the layer's number. */
    PART_ATTENTION_NORM,
    PART_QUERY,
    PART_KEY,
    PART_VALUE,
    PART_QKV,
    PART_QUERY_NORM,
    PART_KEY_NORM,
    PART_ATTENTION_OUTPUT,
    PART_POST_ATTENTION_NORM,
    PART_FFN_NORM,
    PART_GATE,
    PART_UP,
    PART_GATE_UP,
    PART_DOWN,
    PART_POST_FFN_NORM,
    PART_ROUTER,
    /* One expert's matrix, with "#" for its number. */
    PART_EXPERT_GATE,
    PART_EXPERT_UP,
    PART_EXPERT_DOWN,
    /* Those of all experts in one tensor. */
    PART_EXPERTS_GATE,
    PART_EXPERTS_UP,
    PART_EXPERTS_DOWN,
    N_PARTS
} Part;

/* Without ".weight" or ".bias". */
typedef struct {
    const char *of[N_PARTS];
} PartNames;

typedef enum {
    FAMILY_QKV_BIAS = 1 << 0,
    FAMILY_HEAD_NORMS = 1 << 1, /* Of each head's query and key, before rotation. */
    FAMILY_POST_NORMS = 1 << 2, /* Of each block's result, before it is added. */
    FAMILY_FUSED = 1 << 3,      /* One matrix holds Q, K and V, and one the gate and up. */
    FAMILY_GELU = 1 << 4,       /* Its tanh form, in place of SiLU. */
    FAMILY_SCALED_EMBEDDING = 1 << 5,
    FAMILY_NORMS_ADD_ONE = 1 << 6, /* To their weights; in GGUF that is done already. */
    FAMILY_TIED = 1 << 7,          /* Unless config.json says otherwise. */
    FAMILY_EXPERTS = 1 << 8,
    FAMILY_RENORMALISES = 1 << 9, /* The chosen experts' shares always add up to 1. */
    FAMILY_ADJACENT_PAIRS =
        1 << 10, /* GGUF reorders Q and K, so that neighbours rotate together. */
    FAMILY_PARTIAL_ROTATION = 1 << 11,
} FamilySwitches;

/* Which layers have a sliding window. */
typedef enum {
    WINDOWS_NONE,
    WINDOWS_ALL,
    WINDOWS_LATE,     /* Those from `max_window_layers` on. */
    WINDOWS_PERIODIC, /* All but each sixth. They rotate by frequencies of their own. */
} WindowRule;

typedef struct {
    const char *model_type;   /* In config.json. */
    const char *architecture; /* In GGUF; NULL if it is stored as another family. */
    unsigned switches;
    WindowRule windows;
    bool windows_are_optional; /* They need `use_sliding_window`. */

    /* What config.json means by leaving a setting out. Zero is what the other settings imply. */
    int64_t vocabulary, heads, kv_heads, head_size, context_length, window;
    double epsilon, rope_base;

    PartNames renamed; /* In a folder, where they differ from Llama's. */
} Family;

/* NULL if there is none. */
const Family *family_named(const char *name, bool in_gguf);

/* "llama, mistral, ..." */
const char *family_list(Arena *a, bool in_gguf);

PartNames family_names(const Family *family, bool in_gguf);

enum { WINDOW_PERIOD = 6, WINDOWED_ROPE_BASE = 10000 }; /* The defaults for WINDOWS_PERIODIC. */
