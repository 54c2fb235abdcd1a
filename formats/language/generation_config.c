/* An ONNX file states no end tokens, but exporters write them into JSON files near it. */
#include <unistd.h>

#include "formats/language/language.h"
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

Status optimum_read_end_tokens(const char *path, Module *m) {
    static const char *const names[] = {"generation_config.json", "config.json",
                                        "../generation_config.json", "../config.json"};
    for (int i = 0; i < COUNT_OF(names) && !m->language.end_tokens.n; i++) {
        const char *near = path_beside(m->arena, path, names[i]);
        if (access(near, F_OK) != 0) continue;
        Settings config;
        TRY(settings_read(m->arena, near, MAX_CONFIG_BYTES, &config));
        setting_indices(&config, "eos_token_id", &m->language.end_tokens);
        TRY(*config.status);
    }
    return STATUS_OK;
}
