#include "formats/language/families.h"

#include "base/text.h"

/* clang-format off */
static const struct { const char *folder, *gguf; } usual_names[N_PARTS] = {
    [PART_EMBEDDING]           = {"model.embed_tokens",       "token_embd"},
    [PART_FINAL_NORM]          = {"model.norm",               "output_norm"},
    [PART_OUTPUT]              = {"lm_head",                  "output"},
    [PART_LAYER]               = {"model.layers",             "blk"},
    [PART_ATTENTION_NORM]      = {"input_layernorm",          "attn_norm"},
    [PART_QUERY]               = {"self_attn.q_proj",         "attn_q"},
    [PART_KEY]                 = {"self_attn.k_proj",         "attn_k"},
    [PART_VALUE]               = {"self_attn.v_proj",         "attn_v"},
    [PART_QKV]                 = {"self_attn.qkv_proj",       "attn_qkv"},
    [PART_QUERY_NORM]          = {"self_attn.q_norm",         "attn_q_norm"},
    [PART_KEY_NORM]            = {"self_attn.k_norm",         "attn_k_norm"},
    [PART_ATTENTION_OUTPUT]    = {"self_attn.o_proj",         "attn_output"},
    [PART_POST_ATTENTION_NORM] = {"post_attention_layernorm", "post_attention_norm"},
    [PART_FFN_NORM]            = {"post_attention_layernorm", "ffn_norm"},
    [PART_GATE]                = {"mlp.gate_proj",            "ffn_gate"},
    [PART_UP]                  = {"mlp.up_proj",              "ffn_up"},
    [PART_GATE_UP]             = {"mlp.gate_up_proj",         "ffn_up"},
    [PART_DOWN]                = {"mlp.down_proj",            "ffn_down"},
    [PART_POST_FFN_NORM]       = {"post_feedforward_layernorm", "post_ffw_norm"},
    [PART_ROUTER]              = {"mlp.gate",                 "ffn_gate_inp"},
    [PART_EXPERT_GATE]         = {"mlp.experts.#.gate_proj",  "ffn_gate.#"},
    [PART_EXPERT_UP]           = {"mlp.experts.#.up_proj",    "ffn_up.#"},
    [PART_EXPERT_DOWN]         = {"mlp.experts.#.down_proj",  "ffn_down.#"},
    [PART_EXPERTS_GATE]        = {"mlp.experts.gate_proj",    "ffn_gate_exps"},
    [PART_EXPERTS_UP]          = {"mlp.experts.up_proj",      "ffn_up_exps"},
    [PART_EXPERTS_DOWN]        = {"mlp.experts.down_proj",    "ffn_down_exps"},
};

static const Family families[] = {
    {.model_type = "llama", .architecture = "llama", .switches = FAMILY_ADJACENT_PAIRS,
     .vocabulary = 32000, .heads = 32, .context_length = 2048, .epsilon = 1e-6, .rope_base = 1e4},

    {.model_type = "mistral", .windows = WINDOWS_ALL,
     .vocabulary = 32000, .heads = 32, .kv_heads = 8, .context_length = 131072, .window = 4096,
     .epsilon = 1e-6, .rope_base = 1e4},

    {.model_type = "mixtral", .switches = FAMILY_EXPERTS | FAMILY_RENORMALISES,
     .windows = WINDOWS_ALL,
     .vocabulary = 32000, .heads = 32, .kv_heads = 8, .context_length = 131072,
     .epsilon = 1e-5, .rope_base = 1e6,
     .renamed = {{[PART_ROUTER] = "block_sparse_moe.gate",
                  [PART_EXPERT_GATE] = "block_sparse_moe.experts.#.w1",
                  [PART_EXPERT_UP] = "block_sparse_moe.experts.#.w3",
                  [PART_EXPERT_DOWN] = "block_sparse_moe.experts.#.w2"}}},

    {.model_type = "qwen2", .architecture = "qwen2", .switches = FAMILY_QKV_BIAS,
     .windows = WINDOWS_LATE, .windows_are_optional = true,
     .vocabulary = 151936, .heads = 32, .kv_heads = 32, .context_length = 32768, .window = 4096,
     .epsilon = 1e-6, .rope_base = 1e4},

    {.model_type = "qwen3", .architecture = "qwen3", .switches = FAMILY_HEAD_NORMS,
     .windows = WINDOWS_LATE, .windows_are_optional = true,
     .vocabulary = 151936, .heads = 32, .kv_heads = 32, .head_size = 128, .context_length = 32768,
     .window = 4096, .epsilon = 1e-6, .rope_base = 1e4},

    {.model_type = "qwen3_moe", .architecture = "qwen3moe",
     .switches = FAMILY_HEAD_NORMS | FAMILY_EXPERTS,
     .windows = WINDOWS_ALL, .windows_are_optional = true,
     .vocabulary = 151936, .heads = 32, .kv_heads = 4, .context_length = 32768, .window = 4096,
     .epsilon = 1e-6, .rope_base = 1e4},

    {.model_type = "gemma3_text", .architecture = "gemma3",
     .switches = FAMILY_HEAD_NORMS | FAMILY_POST_NORMS | FAMILY_GELU | FAMILY_SCALED_EMBEDDING |
                 FAMILY_NORMS_ADD_ONE | FAMILY_TIED,
     .windows = WINDOWS_PERIODIC,
     .vocabulary = 262208, .heads = 8, .kv_heads = 4, .head_size = 256, .context_length = 131072,
     .window = 4096, .epsilon = 1e-6, .rope_base = 1e6,
     .renamed = {{[PART_FFN_NORM] = "pre_feedforward_layernorm"}}},

    {.model_type = "phi3", .architecture = "phi3",
     .switches = FAMILY_FUSED | FAMILY_PARTIAL_ROTATION, .windows = WINDOWS_ALL,
     .vocabulary = 32064, .heads = 32, .context_length = 4096, .epsilon = 1e-5, .rope_base = 1e4},
};
/* clang-format on */

static const char *name_of(const Family *family, bool in_gguf) {
    return in_gguf ? family->architecture : family->model_type;
}

const Family *family_named(const char *name, bool in_gguf) {
    for (int i = 0; i < COUNT_OF(families); i++) {
        const char *own = name_of(&families[i], in_gguf);
        if (own && same_text(own, name)) return &families[i];
    }
    return NULL;
}

const char *family_list(Arena *a, bool in_gguf) {
    Text list = {.arena = a};
    for (int i = 0; i < COUNT_OF(families); i++) {
        const char *own = name_of(&families[i], in_gguf);
        if (own) text_printf(&list, "%s%s", list.length ? ", " : "", own);
    }
    return text_string(&list);
}

PartNames family_names(const Family *family, bool in_gguf) {
    PartNames names = family->renamed;
    for (int part = 0; part < N_PARTS; part++)
        if (in_gguf || !names.of[part])
            names.of[part] = in_gguf ? usual_names[part].gguf : usual_names[part].folder;
    return names;
}
