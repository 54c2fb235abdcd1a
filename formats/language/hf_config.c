#include "formats/language/hf_config.h"

#include <math.h>

/* clang-format off */
static const char *const harmless[] = {
    /* Remarks on where the files came from, and on how to load them. */
    "_*", "*_version", "architectures", "attn_implementation", "auto_map", "cache_implementation",
    "dtype", "is_llama_config", "name_or_path", "torch_dtype", "transformers.js_config", "unsloth_*",
    "use_bfloat16", "use_cache", "return_dict", "torchscript", "chunk_size_feed_forward",
    "output_attentions", "output_hidden_states", "output_router_logits", "output_scores",
    "id2label", "label2id", "pruned_heads", "tf_legacy_loss", "tie_encoder_decoder", "is_decoder",
    /* Training. */
    "*_dropout", "*_pdrop", "gradient_checkpointing", "initializer_range", "pretraining_tp",
    "router_aux_loss_coef", "router_jitter_noise", "finetuning_task", "problem_type",
    "task_specific_params",
    /* The tokenizer, and sampling. */
    "*_token_id", "*_token_index", "tokenizer_class", "*_penalty", "do_sample",
    "max_length", "min_length", "max_sequence_length", "model_max_length", "seq_length",
    "early_stopping", "*no_repeat_ngram_size", "num_beam*", "num_return_sequences",
    "remove_invalid_values", "return_dict_in_generate", "temperature", "top_k", "top_p", "typical_p",
    "min_p", "*_cutoff", "*_new_tokens", "bad_words_ids", "*suppress_tokens", "prefix",
    NULL};
/* clang-format on */

Status hf_config_finish(Settings *config) { return settings_finish(config, harmless); }

typedef struct {
    Settings *s;
    const Family *family;
    int64_t context;
    Decoder *d;
} Describer;

static void read_sizes(const Describer *c) {
    Settings *s = c->s;
    const Family *f = c->family;
    Decoder *d = c->d;
    d->vocabulary = setting_int(s, "vocab_size", f->vocabulary, 1, MAX_WIDTH);
    d->n_layers = (int)setting_int(s, "num_hidden_layers", REQUIRED, 1, MAX_LAYERS);
    d->width = setting_int(s, "hidden_size", REQUIRED, 1, MAX_WIDTH);
    d->ffn_width = setting_int(s, "intermediate_size", REQUIRED, 1, MAX_WIDTH);
    d->heads = setting_int(s, "num_attention_heads", f->heads, 1, MAX_HEADS);
    bool all_own = !f->kv_heads || setting_is_null(s, "num_key_value_heads");
    d->kv_heads =
        setting_int(s, "num_key_value_heads", all_own ? d->heads : f->kv_heads, 1, MAX_HEADS);
    int64_t usual = f->head_size ? f->head_size : min_i64(d->width / d->heads, MAX_HEAD_SIZE);
    d->head_size = setting_int(s, "head_dim", usual, 1, MAX_HEAD_SIZE);
    d->language.context_length =
        setting_int(s, "max_position_embeddings", f->context_length, 1, MAX_CONTEXT);
}

static void set_switch(Decoder *d, unsigned which, bool on) {
    d->switches = on ? d->switches | which : d->switches & ~which;
}

static void check_activation(const Describer *c) {
    const bool gelu = c->family->switches & FAMILY_GELU;
    const char *key = gelu ? "hidden_activation" : "hidden_act";
    const char *usual = gelu ? "gelu_pytorch_tanh" : "silu",
               *given = setting_text(c->s, key, usual);
    if (!same_text(given, usual) && !same_text(given, gelu ? "gelu_new" : "swish"))
        setting_refuse(c->s, key, "is \"%s\", but only \"%s\" is supported", given, usual);
    setting(c->s, "hidden_act"); /* Where the other key counts, transformers passes over this. */
}

static void read_arithmetic(const Describer *c) {
    Settings *s = c->s;
    Decoder *d = c->d;
    d->switches = c->family->switches & ~FAMILY_ADJACENT_PAIRS;
    set_switch(d, FAMILY_TIED, setting_flag(s, "tie_word_embeddings", d->switches & FAMILY_TIED));
    check_activation(c);
    d->epsilon = setting_positive(
        s, "rms_norm_eps", setting_is_null(s, "rms_norm_eps") ? REQUIRED : c->family->epsilon);
    double scaled_by = (double)d->head_size;
    if (c->family->windows == WINDOWS_PERIODIC) {
        scaled_by = setting_positive(s, "query_pre_attn_scalar", (double)c->family->head_size);
        d->logit_cap = setting_positive(s, "final_logit_softcapping", 0);
    }
    d->score_scale = 1 / sqrt(scaled_by);

    if (d->switches & FAMILY_FUSED) settings_require_off(s, "attention_bias mlp_bias lm_head_bias");
    const bool always = d->switches & FAMILY_QKV_BIAS;
    const bool in_attention = setting_flag(s, "attention_bias", false);
    const bool in_ffn = setting_flag(s, "mlp_bias", false);
    for (int part = PART_QUERY; part <= PART_VALUE; part++)
        d->has_bias[part] = always || in_attention;
    d->has_bias[PART_ATTENTION_OUTPUT] = in_attention && !always;
    d->has_bias[PART_GATE] = d->has_bias[PART_UP] = d->has_bias[PART_DOWN] = in_ffn;
}

/* Published files state these, though transformers has no such choices. */
static void check_fixed_settings(const Describer *c) {
    Settings *s = c->s;
    const unsigned switches = c->family->switches;
    setting_int(s, "full_attn_mod", 1, 1, 1);
    setting_int(s, "interpolate_factor", 1, 1, 1);
    if (!(switches & FAMILY_QKV_BIAS)) settings_require_off(s, "qkv_bias");
    if ((switches & FAMILY_HEAD_NORMS) && !setting_flag(s, "use_qk_norm", true))
        setting_refuse(s, "use_qk_norm", "is false, which is not supported");
    settings_require_off(s, "shared_expert_intermediate_size");
    settings_require_off(s, "add_cross_attention attn_logit_softcapping is_encoder_decoder "
                            "rope_interleaved use_bidirectional_attention use_mrope");
}

/* ---- Rotary embeddings */

static void scale_by_yarn(const Describer *c, Settings *rope, int64_t original, double base,
                          Rotary *r) {
    int64_t *length = &c->d->language.context_length;
    Stretch stretch = {.original_context = (double)original};
    stretch.factor = setting_positive(rope, "factor", (double)*length / (double)original);
    stretch.low = setting_positive(rope, "beta_slow", 1);
    stretch.high = setting_positive(rope, "beta_fast", 32);
    rotary_scale_yarn(r, stretch, base, setting_flag(rope, "truncate", true));
    double above = setting_positive(rope, "mscale", 0);
    double below = setting_positive(rope, "mscale_all_dim", 0);
    double gain = above > 0 && below > 0
                      ? yarn_gain(stretch.factor, above) / yarn_gain(stretch.factor, below)
                      : yarn_gain(stretch.factor, 1);
    gain *= setting_positive(rope, "attn_factor", 1);
    r->gain = setting_positive(rope, "attention_factor", gain);
    *length = max_i64(*length, (int64_t)fmin(stretch.factor * (double)original, MAX_CONTEXT));
}

/* A token's angles cannot depend on how long its sequence will become, so the context decides. */
static void scale_by_longrope(const Describer *c, Settings *rope, int64_t original, Rotary *r) {
    int64_t *length = &c->d->language.context_length;
    const double factor = setting_positive(rope, "factor", (double)*length / (double)original);
    r->gain = setting_positive(rope, "attention_factor", longrope_gain(factor, (double)original));
    const double *short_factors = setting_numbers(rope, "short_factor", r->pairs);
    const double *long_factors = setting_numbers(rope, "long_factor", r->pairs);
    rotary_scale_each(r, c->context > original ? long_factors : short_factors);
    if (c->context <= original) *length = min_i64(*length, original);
}

static void scale_by_llama3(Settings *rope, int64_t original, Rotary *r) {
    Stretch stretch = {.original_context = (double)original};
    stretch.factor = setting_positive(rope, "factor", REQUIRED);
    stretch.low = setting_positive(rope, "low_freq_factor", REQUIRED);
    stretch.high = setting_positive(rope, "high_freq_factor", REQUIRED);
    if (stretch.high < stretch.low)
        setting_refuse(rope, "high_freq_factor", "must not be below low_freq_factor");
    rotary_scale_llama3(r, stretch);
}

/* `rope` holds the scaling, and perhaps a base in place of the given one. */
static const Rotary *read_rotary(const Describer *c, Settings *rope, double base) {
    const char *original_key = "original_max_position_embeddings";
    const bool is_phi = c->family->switches & FAMILY_PARTIAL_ROTATION;
    base = setting_positive(rope, "rope_theta", base);
    double share = setting_positive(c->s, "partial_rotary_factor", 1);
    share = setting_positive(rope, "partial_rotary_factor", share);
    if (share > 1 || (share < 1 && !is_phi))
        setting_refuse(c->s, "partial_rotary_factor", "is %g, which this family cannot have",
                       share);
    const int64_t rotated = (int64_t)((double)c->d->head_size * fmin(share, 1));
    if (rotated % 2) setting_refuse(c->s, "head_dim", "leaves an odd number of elements to rotate");
    int64_t original =
        setting_int(rope, original_key, c->d->language.context_length, 1, MAX_CONTEXT);
    original = setting_int(c->s, original_key, is_phi ? c->family->context_length : original, 1,
                           MAX_CONTEXT);

    Rotary *r = NEW(rope->arena, Rotary);
    *r = rotary_new(rope->arena, rotated / 2, base);
    const char *type = setting_text(rope, "rope_type", setting_text(rope, "type", "default"));
    if (same_text(type, "longrope") || (is_phi && has_word("su yarn", type)))
        scale_by_longrope(c, rope, original, r);
    else if (same_text(type, "yarn"))
        scale_by_yarn(c, rope, original, base, r);
    else if (same_text(type, "llama3"))
        scale_by_llama3(rope, original, r);
    else if (same_text(type, "linear"))
        rotary_scale_linear(r, setting_positive(rope, "factor", REQUIRED));
    else if (same_text(type, "dynamic")) /* It changes nothing within the context length. */
        setting(rope, "factor");
    else if (!same_text(type, "default"))
        setting_refuse(rope, "rope_type",
                       "is \"%s\"; meshc knows linear, dynamic, llama3, yarn and longrope", type);
    settings_finish(rope, (const char *const[]){"finetuned", NULL});
    return r;
}

/* Older files have `rope_scaling`, and bases of their own. Newer ones have `rope_parameters`, whose
 * base and share still count if a `rope_scaling` has been added, as model cards advise. */
static const Rotary *read_either_rotary(const Describer *c, Settings *older, Settings *newer,
                                        double base) {
    if (!json_object_size(older->values)) return read_rotary(c, newer, base);
    static const char *const kept[] = {"rope_theta", "partial_rotary_factor"};
    for (int i = 0; i < COUNT_OF(kept); i++) {
        json_t *value = setting(older, kept[i]) ? NULL : setting(newer, kept[i]);
        if (value && json_object_set(older->values, kept[i], value) != 0)
            *older->status = FAIL(older->arena->cx, STATUS_FAILED, NO_LOC, "out of memory");
    }
    return read_rotary(c, older, base);
}

static void read_rotaries(const Describer *c) {
    Settings *s = c->s;
    const double base = setting_is_null(s, "rope_theta")
                            ? REQUIRED
                            : setting_positive(s, "rope_theta", c->family->rope_base);
    Settings older = settings_inside(s, "rope_scaling");
    Settings newer = settings_inside(s, "rope_parameters");
    const Rotary *full = NULL, *sliding = NULL;
    if (c->family->windows == WINDOWS_PERIODIC) {
        Settings of_full = settings_inside(&newer, "full_attention");
        Settings of_sliding = settings_inside(&newer, "sliding_attention");
        settings_finish(&newer, NULL);
        full = read_either_rotary(c, &older, &of_full, base);
        sliding = read_rotary(c, &of_sliding,
                              setting_positive(s, "rope_local_base_freq", WINDOWED_ROPE_BASE));
    } else {
        full = sliding = read_either_rotary(c, &older, &newer, base);
    }
    for (int i = 0; i < c->d->n_layers; i++)
        c->d->layers[i].rotary = c->d->layers[i].window ? sliding : full;
}

/* ---- Layers */

/* What `layer_types` says of a layer, if it is given. */
static bool is_listed_as_sliding(const Describer *c, int layer, bool otherwise) {
    const json_t *types = setting(c->s, "layer_types");
    if (!types) return otherwise;
    const char *type = json_string_value(json_array_get(types, (size_t)layer));
    if (!type || (int)json_array_size(types) != c->d->n_layers)
        setting_refuse(c->s, "layer_types", "must have a string for each layer");
    else if (!has_word("full_attention sliding_attention", type))
        setting_refuse(c->s, "layer_types", "has \"%s\", which is not supported", type);
    return type && same_text(type, "sliding_attention");
}

static void read_windows(const Describer *c) {
    Settings *s = c->s;
    const Family *f = c->family;
    if (f->windows == WINDOWS_NONE) settings_require_off(s, "sliding_window");
    int64_t window = setting_int(s, "sliding_window", f->window, 0, INT32_MAX);
    int64_t first = 0, period = 0;
    if (setting_is_null(s, "sliding_window")) window = 0;
    if (f->windows_are_optional) {
        if (!setting_flag(s, "use_sliding_window", false)) window = 0;
        first = setting_int(s, "max_window_layers", 28, 0, INT32_MAX);
    }
    if (f->windows == WINDOWS_PERIODIC)
        period = setting_int(s, "sliding_window_pattern", WINDOW_PERIOD, 1, MAX_LAYERS);
    for (int i = 0; i < c->d->n_layers; i++) {
        bool usual =
            period ? (i + 1) % period != 0 : window && (f->windows == WINDOWS_ALL || i >= first);
        bool slides = is_listed_as_sliding(c, i, usual);
        if ((slides && !window) || (slides != usual && f->windows == WINDOWS_ALL))
            setting_refuse(s, "sliding_window", "does not suit the type of layer %d", i);
        c->d->layers[i].window = slides ? window : 0;
    }
}

static void read_experts(const Describer *c) {
    Settings *s = c->s;
    Decoder *d = c->d;
    const bool is_mixtral = d->switches & FAMILY_RENORMALISES;
    d->experts = setting_int(s, "num_experts", is_mixtral ? 8 : 128, 1, MAX_EXPERTS);
    d->experts = setting_int(s, "num_local_experts", d->experts, 1, MAX_EXPERTS);
    d->chosen_experts = setting_int(s, "num_experts_per_tok", REQUIRED, 1, d->experts);
    d->expert_width = d->ffn_width;
    int64_t step = 1;
    IntVec dense = {0};
    if (!is_mixtral) {
        d->expert_width = setting_int(s, "moe_intermediate_size", 768, 1, MAX_WIDTH);
        set_switch(d, FAMILY_RENORMALISES, setting_flag(s, "norm_topk_prob", false));
        step = setting_int(s, "decoder_sparse_step", 1, 1, MAX_LAYERS);
        setting_indices(s, "mlp_only_layers", &dense);
    }
    for (int i = 0; i < d->n_layers; i++) d->layers[i].has_experts = (i + 1) % step == 0;
    for (int i = 0; i < dense.n; i++)
        if (dense.at[i] < d->n_layers) d->layers[dense.at[i]].has_experts = false;
}

Status hf_config_describe(Settings *config, int64_t context, Decoder *d) {
    const char *type = setting_text(config, "model_type", NULL);
    Describer c = {.s = config, .family = family_named(type, false), .context = context, .d = d};
    if (!c.family) {
        setting_refuse(config, "model_type", "is \"%s\", which is not supported; meshc knows %s",
                       type, family_list(config->arena, false));
        return STATUS_REFUSED;
    }
    d->names = family_names(c.family, false);
    read_sizes(&c);
    read_arithmetic(&c);
    check_fixed_settings(&c);
    d->layers = NEW_ARRAY(config->arena, DecoderLayer, d->n_layers);
    read_windows(&c);
    read_rotaries(&c);
    if (d->switches & FAMILY_EXPERTS) read_experts(&c);
    return hf_config_finish(config);
}
