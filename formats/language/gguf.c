/* Describes a decoder from a GGUF file's metadata. Only the keys under the architecture's name can
 * change what it computes; the others are about the file and its tokenizer. */
#include <inttypes.h>
#include <math.h>

#include "formats/language/decoder.h"
#include "formats/language/gguf_file.h"
#include "formats/language/language.h"
#include "formats/language/settings.h"

/* GGUF has room for few end tokens, so its readers also know these by their text. */
static const char *const end_markers[] = {"<|im_end|>",    "<|eot_id|>",    "<|eom_id|>",
                                          "<|end|>",       "<|endoftext|>", "<|end_of_text|>",
                                          "<end_of_turn>", "<eos>"};

/* Gemma 3's largest model scales its scores by width / heads, which its file does not state. */
enum { GEMMA_27B_LAYERS = 62 };

typedef struct {
    Arena *arena;
    const Family *family;
    Weights weights;
    Settings file, model;
    Decoder d;
} Describer;

static Settings settings_under(const Settings *all, const char *architecture) {
    Settings s = *all;
    s.known = (Map){0};
    s.prefix = arena_printf(s.arena, "%s.", architecture);
    s.values = json_keep(s.arena, json_object());
    for (void *at = json_object_iter(all->values); at;
         at = json_object_iter_next(all->values, at)) {
        const char *key = after_prefix(json_object_iter_key(at), s.prefix);
        if (key && json_object_set_nocheck(s.values, key, json_object_iter_value(at)) != 0)
            *s.status = FAIL(s.arena->cx, STATUS_FAILED, NO_LOC, "out of memory");
    }
    return s;
}

static Weight *find_part(const Describer *g, Part part, const char *suffix) {
    return weights_find(&g->weights,
                        arena_printf(g->arena, "%s%s.%s", part > PART_LAYER ? "blk.0." : "",
                                     g->d.names.of[part], suffix));
}

static void read_sizes(Describer *g) {
    Settings *s = &g->model;
    Decoder *d = &g->d;
    const Weight *table = find_part(g, PART_EMBEDDING, "weight");
    d->vocabulary = table ? max_i64(1, table->shape.dims[0]) : 1;
    d->vocabulary = setting_int(s, "vocab_size", d->vocabulary, 1, MAX_WIDTH);
    d->n_layers = (int)setting_int(s, "block_count", REQUIRED, 1, MAX_LAYERS);
    d->width = setting_int(s, "embedding_length", REQUIRED, 1, MAX_WIDTH);
    d->heads = setting_int(s, "attention.head_count", REQUIRED, 1, MAX_HEADS);
    d->kv_heads = setting_int(s, "attention.head_count_kv", d->heads, 1, MAX_HEADS);
    d->head_size = setting_int(s, "attention.key_length",
                               min_i64(d->width / d->heads, MAX_HEAD_SIZE), 1, MAX_HEAD_SIZE);
    setting_int(s, "attention.value_length", 0, d->head_size, d->head_size);
    d->language.context_length = setting_int(s, "context_length", REQUIRED, 1, MAX_CONTEXT);

    d->experts = setting_int(s, "expert_count", 0, 0, MAX_EXPERTS);
    d->chosen_experts =
        setting_int(s, "expert_used_count", d->experts ? REQUIRED : 0, d->experts > 0, d->experts);
    d->ffn_width = setting_int(s, "feed_forward_length", REQUIRED, 1, MAX_WIDTH);
    d->expert_width = setting_int(s, "expert_feed_forward_length", d->ffn_width, 1, MAX_WIDTH);
}

static void read_arithmetic(Describer *g) {
    Settings *s = &g->model;
    Decoder *d = &g->d;
    d->switches = (g->family->switches & ~(FAMILY_NORMS_ADD_ONE | FAMILY_TIED)) |
                  FAMILY_RENORMALISES | (find_part(g, PART_OUTPUT, "weight") ? 0 : FAMILY_TIED);
    for (int part = 0; part < N_PARTS; part++) d->has_bias[part] = find_part(g, (Part)part, "bias");
    d->epsilon = setting_positive(s, "attention.layer_norm_rms_epsilon", REQUIRED);
    d->logit_cap = setting_positive(s, "final_logit_softcapping", 0);
    bool by_width = g->family->windows == WINDOWS_PERIODIC && d->n_layers == GEMMA_27B_LAYERS;
    d->score_scale =
        1 / sqrt(by_width ? (double)d->width / (double)d->heads : (double)d->head_size);
    /* Qwen1.5's files state this, though its blocks follow each other as in any Qwen2. */
    if (d->switches & FAMILY_QKV_BIAS) setting(s, "use_parallel_residual");
    if (!setting_flag(s, "attention.causal", true))
        setting_refuse(s, "attention.causal", "is false, but only decoders are supported");
    settings_require_off(s, "attn_logit_softcapping attention.max_alibi_bias attention.clamp_kqv "
                            "expert_shared_count expert_group_count expert_group_used_count "
                            "expert_shared_feed_forward_length");
}

/* Slows the pairs down by the factors in that tensor, if the file has it and they are `wanted`. */
static Status apply_factors(Describer *g, const char *name, bool wanted, Rotary *r) {
    Weight *w = weights_find(&g->weights, name);
    if (!w) return STATUS_OK;
    w->is_used = true;
    if (w->format || w->shape.rank != 1 || w->shape.dims[0] != r->pairs)
        return REFUSE(g->arena->cx, FILE_LOC(w->stored.file->path),
                      "the tensor \"%s\" must hold %" PRId64 " floats", name, r->pairs);
    Tensor stored;
    TRY(tensor_load(g->arena, &w->stored, &stored));
    double *factors = NEW_ARRAY(g->arena, double, r->pairs);
    for (int64_t i = 0; i < r->pairs; i++) factors[i] = tensor_double(&stored, i);
    if (wanted) rotary_scale_each(r, factors);
    return STATUS_OK;
}

static Status read_rotary(Describer *g, int64_t context, Rotary *r) {
    Settings *s = &g->model;
    int64_t *length = &g->d.language.context_length;
    const int64_t rotated =
        setting_int(s, "rope.dimension_count", g->d.head_size, 2, MAX_HEAD_SIZE);
    const double base = setting_positive(s, "rope.freq_base", 1e4);
    if (rotated % 2) setting_refuse(s, "rope.dimension_count", "must be even");
    *r = rotary_new(g->arena, rotated / 2, base);

    const char *type = setting_text(s, "rope.scaling.type", "linear");
    double factor = setting_positive(s, "rope.scaling.factor", 0);
    if (factor == 0) factor = setting_positive(s, "rope.scale_linear", 1);
    int64_t original = setting_int(s, "rope.scaling.original_context_length", 0, 0, MAX_CONTEXT);
    if (original == 0) original = *length;
    r->gain = setting_positive(s, "rope.scaling.attn_factor", 1);
    if (same_text(type, "linear")) {
        rotary_scale_linear(r, factor);
    } else if (same_text(type, "yarn")) {
        Stretch stretch = {.factor = factor, .original_context = (double)original};
        stretch.low = setting_positive(s, "rope.scaling.yarn_beta_slow", 1);
        stretch.high = setting_positive(s, "rope.scaling.yarn_beta_fast", 32);
        rotary_scale_yarn(r, stretch, base, true);
        /* Converters store two settings under this key: a gain, which no model sets below 1, and
         * `attn_factor`, which damps the usual gain. */
        const double usual = yarn_gain(factor, 1);
        const double stated = setting_positive(s, "rope.scaling.yarn_attn_factor", usual);
        r->gain *= stated < 1 ? stated * usual : stated;
        *length = max_i64(*length, (int64_t)fmin(factor * (double)original, MAX_CONTEXT));
    } else if (!same_text(type, "none") && !same_text(type, "longrope")) {
        setting_refuse(s, "rope.scaling.type", "is \"%s\"; meshc knows linear, yarn and longrope",
                       type);
    }
    TRY(*s->status);

    const bool is_long = context > original;
    if (weights_find(&g->weights, "rope_factors_short.weight") && !is_long)
        *length = min_i64(*length, original);
    TRY(apply_factors(g, "rope_factors_short.weight", !is_long, r));
    TRY(apply_factors(g, "rope_factors_long.weight", is_long, r));
    return apply_factors(g, "rope_freqs.weight", true, r);
}

/* A period, whose last layer sees everything; or a flag for each layer. */
static void read_window_pattern(Describer *g, int64_t window, const Rotary *own) {
    Settings *s = &g->model;
    const char *key = "attention.sliding_window_pattern";
    const json_t *flags = setting(s, key);
    const int64_t period =
        json_is_array(flags) ? 1 : setting_int(s, key, WINDOW_PERIOD, 1, MAX_LAYERS);
    for (int i = 0; i < g->d.n_layers; i++) {
        const json_t *flag = json_array_get(flags, (size_t)i);
        if (json_is_array(flags) && !json_is_boolean(flag))
            setting_refuse(s, key, "must have true or false for each layer");
        bool slides = window && (flag ? json_is_true(flag) : (i + 1) % period != 0);
        g->d.layers[i].window = slides ? window : 0;
        if (slides) g->d.layers[i].rotary = own;
    }
}

static Status read_layers(Describer *g, int64_t context) {
    Decoder *d = &g->d;
    Rotary *rotaries = NEW_ARRAY(g->arena, Rotary, 2);
    TRY(read_rotary(g, context, &rotaries[0]));
    const int64_t window = setting_int(&g->model, "attention.sliding_window", 0, 0, INT32_MAX);
    d->layers = NEW_ARRAY(g->arena, DecoderLayer, d->n_layers);
    for (int i = 0; i < d->n_layers; i++)
        d->layers[i] =
            (DecoderLayer){.window = window, .rotary = &rotaries[0], .has_experts = d->experts > 0};
    if (g->family->windows != WINDOWS_PERIODIC) return STATUS_OK;
    rotaries[1] = rotary_new(g->arena, rotaries[0].pairs,
                             setting_positive(&g->model, "rope.freq_base_swa", WINDOWED_ROPE_BASE));
    read_window_pattern(g, window, &rotaries[1]);
    return STATUS_OK;
}

static void read_end_tokens(Describer *g) {
    IntVec *ids = &g->d.language.end_tokens;
    setting_indices(&g->file, "tokenizer.ggml.eos_token_id", ids);
    setting_indices(&g->file, "tokenizer.ggml.eot_token_id", ids);
    setting_indices(&g->file, "tokenizer.ggml.eom_token_id", ids);
    Settings markers = settings_inside(&g->file, GGUF_VOCABULARY);
    for (int i = 0; i < COUNT_OF(end_markers); i++) setting_indices(&markers, end_markers[i], ids);
}

Status gguf_import(Ctx *cx, DataFile *file, int64_t context, Module **out) {
    Arena *brief = arena_child(&cx->scratch);
    Describer g = {.arena = brief, .weights = {.arena = brief}, .d = {.path = file->path}};
    json_t *metadata = NULL;
    TRY(gguf_read(file, &g.weights, &metadata));
    g.file = settings_of(brief, file->path, metadata, "");
    const char *type = setting_text(&g.file, "general.type", "model");
    if (!same_text(type, "model"))
        setting_refuse(&g.file, "general.type", "is \"%s\", so this is no whole model", type);
    const char *architecture = setting_text(&g.file, "general.architecture", NULL);
    TRY(*g.file.status);
    g.family = family_named(architecture, true);
    if (!g.family)
        return REFUSE(cx, FILE_LOC(file->path),
                      "has the architecture \"%s\", which is not supported; meshc knows %s",
                      architecture, family_list(brief, true));

    g.model = settings_under(&g.file, architecture);
    g.d.names = family_names(g.family, true);
    read_sizes(&g);
    read_arithmetic(&g);
    read_end_tokens(&g);
    TRY(read_layers(&g, context));
    TRY(settings_finish(
        &g.model, (const char *const[]){"rope.scaling.finetuned", "tensor_data_layout", NULL}));
    TRY(decoder_build(cx, &g.d, &g.weights, out));
    arena_reset(brief);
    return STATUS_OK;
}
