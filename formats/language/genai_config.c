/* The genai_config.json that onnxruntime-genai's builder writes beside a model. */
#include <unistd.h>

#include "formats/language/language.h"
#include "formats/language/settings.h"
#include "ops/registry.h"

static bool has_contrib_op(const Module *m) {
    EACH_NODE(n, &module_main(m)->body)
        if (strncmp(n->op->name, CONTRIB_DOMAIN, strlen(CONTRIB_DOMAIN)) == 0) return true;
    return false;
}

Status genai_read_end_tokens(const char *path, Module *m) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    const char *beside = arena_printf(m->arena, "%.*sgenai_config.json", (int)(name - path), path);
    if (!has_contrib_op(m) || access(beside, F_OK) != 0) return STATUS_OK;
    Settings config;
    TRY(settings_read(m->arena, beside, MAX_CONFIG_BYTES, &config));
    Settings model = settings_inside(&config, "model");
    Settings decoder = settings_inside(&model, "decoder");
    if (same_text(setting_text(&decoder, "filename", ""), name))
        setting_indices(&model, "eos_token_id", &m->language.end_tokens);
    return *config.status;
}
