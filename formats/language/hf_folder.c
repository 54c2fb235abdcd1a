/* A Hugging Face folder: config.json, perhaps generation_config.json, and model.safetensors or the
 * files that model.safetensors.index.json lists. */
#include <unistd.h>

#include "base/names.h"
#include "formats/language/hf_config.h"
#include "formats/language/language.h"
#include "formats/tensors/tensor_file.h"

enum { MAX_INDEX_BYTES = 32 << 20 };

/* Older checkpoints store the rotary frequencies, which follow from the settings. */
static const char *const derived[] = {"*.rotary_emb.inv_freq", NULL};
static const char *const for_images[] = {"*vision_tower.*", "*multi_modal_projector.*", NULL};

typedef struct {
    Ctx *cx;
    Arena *arena;
    const char *folder;
    Weights weights;
    Decoder d;
} Importer;

static const char *path_of(const Importer *im, const char *name) {
    const size_t length = strlen(im->folder);
    return arena_printf(im->arena, "%s%s%s", im->folder,
                        length && im->folder[length - 1] == '/' ? "" : "/", name);
}

static bool holds(const Importer *im, const char *name) {
    return access(path_of(im, name), F_OK) == 0;
}

static Status read_json(const Importer *im, const char *name, int64_t limit, Settings *out) {
    return settings_read(im->arena, path_of(im, name), limit, out);
}

/* ---- Tensors */

static Status read_shard(Importer *im, const char *name) {
    DataFile *file = NULL;
    NamedTensors tensors;
    TRY(weights_open_file(&im->weights, &im->cx->arena, path_of(im, name), &file));
    TRY(safetensors_refer(im->arena, file, &tensors));
    for (int i = 0; i < tensors.n; i++) {
        const NamedTensor *t = &tensors.at[i];
        TRY(weights_add(&im->weights,
                        (Weight){.name = t->name, .shape = t->tensor.type, .stored = t->tensor}));
    }
    return STATUS_OK;
}

static Status read_shards(Importer *im, const char *index_name) {
    Settings index;
    TRY(read_json(im, index_name, MAX_INDEX_BYTES, &index));
    json_t *files = settings_inside(&index, "weight_map").values;
    if (!files) setting_refuse(&index, "weight_map", "is missing");
    TRY(*index.status);
    Map seen = {0};
    for (void *at = json_object_iter(files); at; at = json_object_iter_next(files, at)) {
        const char *tensor = json_object_iter_key(at);
        const char *name = json_string_value(json_object_iter_value(at));
        if (!name || strchr(name, '/'))
            return REFUSE(im->cx, FILE_LOC(index.path),
                          "must give \"%s\" the name of a file in the same folder", tensor);
        if (!map_get_name(&seen, name)) TRY(read_shard(im, name));
        *map_slot_name(im->arena, &seen, name) = im;
        if (!weights_find(&im->weights, tensor))
            return REFUSE(im->cx, FILE_LOC(path_of(im, name)),
                          "lacks the tensor \"%s\", which the index lists in it", tensor);
    }
    return STATUS_OK;
}

static Status read_tensors(Importer *im) {
    const char *single = "model.safetensors", *index = "model.safetensors.index.json";
    if (holds(im, single)) return read_shard(im, single);
    if (holds(im, index)) return read_shards(im, index);
    bool is_pickled = holds(im, "pytorch_model.bin") || holds(im, "pytorch_model.bin.index.json");
    return REFUSE(im->cx, FILE_LOC(im->folder), "has neither %s nor %s%s", single, index,
                  is_pickled ? "; convert its PyTorch files with transformers' save_pretrained"
                             : "");
}

static void pass_over(const Importer *im, const char *const *globs) {
    for (int i = 0; i < im->weights.all.n; i++)
        for (int g = 0; globs[g]; g++)
            im->weights.all.at[i]->is_used |= glob_matches(globs[g], im->weights.all.at[i]->name);
}

/* ---- The folder */

/* Gemma 3 as a whole also reads images. Its text model has settings of its own. */
static Status describe_text_model(Importer *im, Settings *config, int64_t context) {
    Settings text = settings_inside(config, "text_config");
    TRY(hf_config_describe(&text, context, &im->d));
    setting_indices(&text, "eos_token_id", &im->d.language.end_tokens);
    setting(config, "vision_config");
    setting(config, "mm_tokens_per_image");
    if (!setting_flag(config, "tie_word_embeddings", true)) im->d.switches &= ~FAMILY_TIED;
    return hf_config_finish(config);
}

/* Its tensors have the published names, or those of transformers' modules, as some trainers save.
 */
static void name_text_model(Importer *im) {
    const bool by_modules = weights_find(&im->weights, "model.language_model.norm.weight");
    for (int part = 0; part <= PART_LAYER; part++) {
        const char **name = &im->d.names.of[part], *inner = after_prefix(*name, "model.");
        if (!by_modules)
            *name = arena_printf(im->arena, "language_model.%s", *name);
        else if (inner)
            *name = arena_printf(im->arena, "model.language_model.%s", inner);
    }
    pass_over(im, for_images);
}

static Status read_end_tokens(Importer *im, Settings *config) {
    const char *name = "generation_config.json";
    setting_indices(config, "eos_token_id", &im->d.language.end_tokens);
    TRY(*config->status);
    if (!holds(im, name)) return STATUS_OK;
    Settings generation;
    TRY(read_json(im, name, MAX_CONFIG_BYTES, &generation));
    if (setting(&generation, "eos_token_id")) im->d.language.end_tokens.n = 0;
    setting_indices(&generation, "eos_token_id", &im->d.language.end_tokens);
    return *generation.status;
}

Status hf_folder_import(Ctx *cx, const char *folder, int64_t context, Module **out) {
    Arena *brief = arena_child(&cx->scratch);
    Importer im = {.cx = cx,
                   .arena = brief,
                   .folder = folder,
                   .weights = {.arena = brief},
                   .d = {.path = folder}};
    if (!holds(&im, "config.json"))
        return REFUSE(cx, FILE_LOC(folder),
                      "is a folder without config.json; name a Hugging Face model's folder, or "
                      "the model's file");
    Settings config;
    TRY(read_json(&im, "config.json", MAX_CONFIG_BYTES, &config));
    if (setting(&config, "quantization_config") || setting(&config, "quantization"))
        return REFUSE(cx, FILE_LOC(config.path),
                      "has a \"quantization_config\", which is not supported; take the model's "
                      "GGUF file, or the original with --quantize");
    const bool reads_images = same_text(setting_text(&config, "model_type", NULL), "gemma3");
    TRY(reads_images ? describe_text_model(&im, &config, context)
                     : hf_config_describe(&config, context, &im.d));
    TRY(read_end_tokens(&im, &config));
    TRY(read_tensors(&im));
    pass_over(&im, derived);
    if (reads_images) name_text_model(&im);
    /* As in transformers, an output matrix that the files hold is the one that counts. */
    if (weights_find(&im.weights, arena_printf(brief, "%s.weight", im.d.names.of[PART_OUTPUT])))
        im.d.switches &= ~FAMILY_TIED;
    TRY(decoder_build(cx, &im.d, &im.weights, out));
    arena_reset(brief);
    return STATUS_OK;
}
