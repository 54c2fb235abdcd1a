#include "driver/model/model.h"

#include <inttypes.h>
#include <sys/stat.h>

#include "bind/bind.h"
#include "driver/inputs.h"
#include "driver/model/planned.h"
#include "formats/language/generation_config.h"
#include "formats/language/language.h"
#include "formats/mesh_config.h"
#include "formats/meshir.h"
#include "formats/onnx/onnx.h"
#include "formats/sniff.h"
#include "ir/append.h"
#include "ir/by_name.h"
#include "ops/tensor/random.h"

static bool has_extension(const char *path, const char *extension) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, extension) == 0;
}

static Status read_mesh_file(Ctx *cx, const char *path, Model *m, LowerOptions *o) {
    MeshConfig *config;
    TRY(read_whole_file(&cx->arena, path, MAX_MESH_CONFIG_BYTES, &m->mesh_file,
                        &m->mesh_file_bytes));
    TRY(mesh_config_parse(cx, path, m->mesh_file, m->mesh_file_bytes, &config));
    o->config = config;
    return STATUS_OK;
}

/* A known extension picks the reader, so that a damaged file gets that reader's message. Otherwise
 * the contents decide. Only a mesh program may come through a pipe. */
static Status read_program(Ctx *cx, const char *path, const LowerOptions *o, Model *m) {
    struct stat info;
    const mode_t mode = stat(path, &info) == 0 ? info.st_mode : 0;
    if (S_ISFIFO(mode)) return meshir_load(cx, path, &m->source);
    if (S_ISDIR(mode)) return hf_folder_import(cx, path, o->context, &m->source);
    DataFile *file;
    TRY(data_file_open(&cx->arena, path, &file));
    if (file_is_plan(file) || has_extension(path, ".plan")) {
        TRY(plan_open(file, &m->plan));
        return plan_read_module(cx, &m->plan, m->plan.description->source, &m->source);
    }
    FileKind kind;
    TRY(sniff_file(file, &kind));
    if (kind == FILE_GGUF || has_extension(path, ".gguf"))
        return gguf_import(cx, file, o->context, &m->source);
    if (kind == FILE_SAFETENSORS && has_extension(path, ".safetensors"))
        return REFUSE(cx, FILE_LOC(path),
                      "is a safetensors file, which holds only weights; name the folder that has "
                      "it and its config.json");
    if (has_extension(path, ".meshir") || (kind == FILE_TEXT && !has_extension(path, ".onnx")))
        return meshir_load(cx, path, &m->source);
    TRY(onnx_import(cx, path, o->n_ranks, &m->source, &m->onnx));
    return genai_read_end_tokens(path, m->source);
}

static Status append_graph(Ctx *cx, const char *path, const LowerOptions *o, Model *m,
                           Joined *joined) {
    Model next = {0};
    TRY(read_program(cx, path, o, &next));
    if (next.plan.description)
        return REFUSE(cx, FILE_LOC(path),
                      "is a plan; --then takes an ONNX model or a mesh program");
    if (next.onnx.model) PUSH(&cx->arena, &m->appended, next.onnx);
    return module_append(joined, next.source);
}

static Status append_graphs(Ctx *cx, const LowerOptions *o, Model *m) {
    const PlanDescription *d = m->plan.description;
    if (d && (d->n_outputs || d->n_grad))
        return REFUSE(cx, FILE_LOC(m->plan.file->path),
                      "was compiled with %s, so nothing can be appended to it; give --then when "
                      "you compile",
                      d->n_outputs ? "--output" : "--grad");
    m->is_edited = true;
    Joined joined = {m->source};
    for (int i = 0; i < o->then.n; i++) TRY(append_graph(cx, o->then.at[i], o, m, &joined));
    return STATUS_OK;
}

static Status limit_context(Ctx *cx, const char *path, int context, LanguageModel *language) {
    if (!language->context_length)
        return FAIL(cx, STATUS_USAGE, FILE_LOC(path),
                    "states no context length, so --context has nothing to change");
    if (context > language->context_length)
        return REFUSE(cx, FILE_LOC(path),
                      "has a context of %" PRId64 " tokens, so --context cannot be %d",
                      language->context_length, context);
    language->context_length = context;
    return STATUS_OK;
}

Status model_open(Ctx *cx, const char *path, const char *mesh_path, const LowerOptions *requested,
                  Model *out) {
    LowerOptions options = *requested;
    *out = (Model){0};
    if (mesh_path) TRY(read_mesh_file(cx, mesh_path, out, &options));
    TRY(read_program(cx, path, &options, out));
    if (options.context) TRY(limit_context(cx, path, options.context, &out->source->language));
    if (out->plan.description) TRY(adopt_plan(cx, out, &options));
    if (options.then.n) TRY(append_graphs(cx, &options, out));
    const int n_listed = options.config ? options.config->sites.n : 0;
    if (rank_count_is_open(out->source, &options) && n_listed % strategy_ranks(options.split) == 0)
        options.n_ranks = n_listed;
    return model_set_request(&cx->arena, out, options);
}

Status model_set_request(Arena *a, Model *m, LowerOptions options) {
    options.resident.carried = (CarryPairs){0};
    TRY(carry_pairs_from_rules(a, m->source, options.carry, &options.resident.carried));
    m->options = COPY_ARRAY(a, LowerOptions, &options, 1);
    return STATUS_OK;
}

Shapes model_shapes(Arena *a, const Model *m, const NamedTensors *inputs) {
    Shapes shapes = {*inputs, m->options->dims};
    if (!m->plan.description) return shapes;
    shapes.dims.at = COPY_ARRAY(a, DimBinding, shapes.dims.at, shapes.dims.n);
    shapes.dims.capacity = shapes.dims.n;
    const int64_t *sizes = symbol_sizes(a, m->source, shapes);
    for (int i = 0; i < m->source->symbols.n; i++) {
        DimBinding dim = {m->source->symbols.at[i], planned_dim(m, m->source->symbols.at[i])};
        if (sizes[i] < 0 && dim.size >= 0) PUSH(a, &shapes.dims, dim);
    }
    return shapes;
}

bool inputs_fit(const Module *lowered, const NamedTensors *inputs) {
    const ValueVec *args = &module_main(lowered)->body.args;
    int n_taken = 0;
    for (int i = 0, next = 0; i < args->n; i++) {
        if (is_random_key(args->at[i])) continue;
        n_taken++;
        const NamedTensor *input = tensor_find_next(inputs, args->at[i]->name, &next);
        if (!input || !same_type(&input->tensor.type, &args->at[i]->type)) return false;
    }
    return n_taken == inputs->n;
}

Status model_lower(Ctx *cx, const Model *m, const NamedTensors *inputs, const Placement *kept,
                   Compiled *out) {
    const LowerOptions *options = m->options;
    const Shapes shapes = model_shapes(&cx->arena, m, inputs);
    if (plan_is_usable(m)) {
        TRY(read_planned_lowering(cx, m, out));
        if ((inputs->n == 0 || inputs_fit(out->lowered, inputs)) &&
            !(options->files.mode == TILING_ON && wants_file_tiles(out->lowered, &options->files)))
            return check_communication(cx, out->lowered);
    }
    const Placement *planned = planned_placement(&cx->arena, m, shapes);
    if (!planned) return compile(cx, m->source, options, shapes, kept, out);
    LowerOptions *pinned = COPY_ARRAY(&cx->arena, LowerOptions, options, 1);
    pinned->microbatches = planned->microbatches;
    return compile(cx, m->source, pinned, shapes, planned, out);
}
