#include "formats/language/generation_config.h"

#include <math.h>
#include <unistd.h>

#include "base/text.h"
#include "formats/language/settings.h"
#include "ops/registry.h"

static bool has_contrib_op(const Module *m) {
    EACH_NODE(n, &module_main(m)->body)
        if (strncmp(n->op->name, CONTRIB_DOMAIN, strlen(CONTRIB_DOMAIN)) == 0) return true;
    return false;
}

static const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static const char *path_beside(Arena *a, const char *path, const char *name) {
    return arena_printf(a, "%.*s%s", (int)(file_name(path) - path), path, name);
}

Status genai_read_end_tokens(const char *path, Module *m) {
    const char *beside = path_beside(m->arena, path, "genai_config.json");
    if (!has_contrib_op(m) || access(beside, F_OK) != 0) return STATUS_OK;
    Settings config;
    TRY(settings_read(m->arena, beside, MAX_CONFIG_BYTES, &config));
    Settings model = settings_inside(&config, "model");
    Settings decoder = settings_inside(&model, "decoder");
    if (same_text(setting_text(&decoder, "filename", ""), file_name(path)))
        setting_indices(&model, "eos_token_id", &m->language.end_tokens);
    return *config.status;
}

static int count_start_tokens(Settings *config) {
    /* Whisper's are <|startoftranscript|>, perhaps a language and a task, and <|notimestamps|>. */
    if (setting(config, "no_timestamps_token_id"))
        return setting_flag(config, "is_multilingual", false) ? 4 : 2;
    return 1 + (int)json_array_size(setting(config, "forced_decoder_ids"));
}

static void note_unapplied(Settings *config) {
    static const struct {
        const char *key;
        double off; /* NAN if every value has an effect. */
    } settings[] = {
        {"bad_words_ids", NAN},       {"do_sample", 0},       {"forced_bos_token_id", NAN},
        {"forced_eos_token_id", NAN}, {"min_length", 0},      {"min_new_tokens", 0},
        {"no_repeat_ngram_size", 0},  {"num_beams", 1},       {"repetition_penalty", 1},
        {"return_timestamps", 0},     {"sequence_bias", NAN},
    };
    Text keys = {.arena = config->arena};
    for (int i = 0; i < COUNT_OF(settings); i++) {
        const json_t *value = setting(config, settings[i].key);
        if (value && (json_is_true(value) ? 1 : json_number_value(value)) != settings[i].off)
            text_printf(&keys, "%s%s", keys.length ? ", " : "", settings[i].key);
    }
    if (keys.length)
        ctx_notice(config->arena->cx,
                   "%s: meshc does not apply %s, so transformers may give other tokens",
                   config->path, keys.data);
}

static void read_generation(Settings *config, GenerationConfig *out) {
    *out = (GenerationConfig){.path = config->path, .n_start_tokens = count_start_tokens(config)};
    setting_indices(config, "suppress_tokens", &out->suppressed.always);
    setting_indices(config, "begin_suppress_tokens", &out->suppressed.as_first);
    note_unapplied(config);
}

Status optimum_read_generation_config(const char *path, Module *m, GenerationConfig *out) {
    static const char *const names[] = {"generation_config.json", "config.json",
                                        "../generation_config.json", "../config.json"};
    IntVec *ends = &m->language.end_tokens;
    *out = (GenerationConfig){0};
    for (int i = 0; i < COUNT_OF(names) && !(out->path && ends->n); i++) {
        const char *near = path_beside(m->arena, path, names[i]);
        if (access(near, F_OK) != 0) continue;
        Settings config;
        TRY(settings_read(m->arena, near, MAX_CONFIG_BYTES, &config));
        if (!out->path) read_generation(&config, out);
        if (!ends->n) setting_indices(&config, "eos_token_id", ends);
        TRY(*config.status);
    }
    return STATUS_OK;
}
