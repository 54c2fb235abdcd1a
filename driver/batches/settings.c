/* Journals keep these keys and values, so neither may change. A new setting is listed only when it
 * is not at its default. */
#include "driver/batches/settings.h"

#include <inttypes.h>
#include <xxhash.h>

#include "ir/text.h"
#include "kernels/gemm/gemm_tuning.h"

static const char version_setting[] = "meshc", any_ranks_setting[] = "--min-ranks";
static const char threads_setting[] = "the number of threads of a rank",
                  shares_setting[] = "the share of a rank";

typedef struct {
    Ctx *cx;
    Progress progress;
    Status status;
} Digester;

static bool print_as_hash(void *digester, const Tensor *t, const char **path, int64_t *offset) {
    Digester *d = digester;
    uint64_t hash = 0;
    if (d->status == STATUS_OK) d->status = tensor_hash(d->cx, t, &d->progress, &hash);
    *path = "";
    *offset = (int64_t)(hash >> 1);
    return true;
}

/* Of the program and its weights, wherever and in whatever form those are stored. */
static Status digest_model(Arena *a, const Module *source, uint64_t *out) {
    Arena *brief = arena_child(a);
    Digester d = {a->cx, {"Reading the model", NULL, 0, -1}};
    Text text = {.arena = brief};
    ctx_progress(a->cx, d.progress);
    ir_print(source, &(PrintOptions){.relocate = print_as_hash, .user = &d}, &text);
    ctx_finish(a->cx, d.progress);
    *out = XXH3_64bits(text.data, text.length);
    arena_reset(brief);
    return d.status;
}

static uint64_t hash_text(const char *text, uint64_t seed) {
    return XXH3_64bits_withSeed(text, strlen(text), seed);
}

static uint64_t digest_types(Arena *a, const NamedTensors *tensors) {
    uint64_t hash = 0;
    for (int i = 0; i < tensors->n; i++)
        hash = hash_text(type_text(a, &tensors->at[i].tensor.type),
                         hash_text(tensors->at[i].name, hash));
    return hash;
}

static uint64_t digest_cut_inputs(Arena *a, const Batching *b) {
    NamedTensors types = {0};
    for (const CutInput *input = b->cut.at; input && input < b->cut.at + b->cut.n; input++)
        PUSH(a, &types, ((NamedTensor){input->stored.name, {batch_input_type(input, b->size)}}));
    return digest_types(a, &types);
}

static uint64_t digest_whole_inputs(Arena *a, const NamedTensors *whole) {
    uint64_t hash = digest_types(a, whole);
    for (int i = 0; i < whole->n; i++) {
        const Tensor *t = &whole->at[i].tensor;
        hash = XXH3_64bits_withSeed(t->data, (size_t)type_bytes(&t->type), hash);
    }
    return hash;
}

static uint64_t digest_tuning(const GemmTuning *tuning) {
    uint64_t hash = 0;
    for (const TunedGemm *t = tuning->configs.at; t && t < tuning->configs.at + tuning->configs.n;
         t++) {
        hash = XXH3_64bits_withSeed(t->problem.sizes, sizeof t->problem.sizes,
                                    hash + t->config.strategy);
        for (const GemmLevel *l = t->config.levels; l < t->config.levels + t->config.n_levels; l++)
            hash = XXH3_64bits_withSeed(l->sizes, sizeof l->sizes, hash);
    }
    return hash;
}

static void add_text(Arena *a, Settings *list, const char *name, const char *value) {
    PUSH(a, list, ((Setting){name, value}));
}

static void add_number(Arena *a, Settings *list, const char *name, int64_t value) {
    add_text(a, list, name, arena_printf(a, "%" PRId64, value));
}

static void add_digest(Arena *a, Settings *list, const char *name, uint64_t digest) {
    add_text(a, list, name, arena_printf(a, "#%016" PRIx64, digest));
}

static void add_by_rank(Arena *a, Settings *list, const char *name, IntVec by_rank) {
    bool differ = false;
    for (int rank = 1; rank < by_rank.n; rank++) differ |= by_rank.at[rank] != by_rank.at[0];
    if (differ)
        add_digest(a, list, name, XXH3_64bits(by_rank.at, (size_t)by_rank.n * sizeof(int)));
    else
        add_text(a, list, name, "equal");
}

Status list_settings(Arena *a, const Model *m, const Compiled *compiled, const MeshConfig *found,
                     const ExecutorOptions *options, const Batching *batching, Settings *out) {
    const Batching *b = batching;
    uint64_t model = 0;
    TRY(digest_model(a, m->source, &model));
    *out = (Settings){0};
    add_text(a, out, version_setting, MESHC_VERSION);
    add_digest(a, out, "the model", model);
    add_text(a, out, "the range of rows",
             arena_printf(a, "%" PRId64 ":%" PRId64, b->first, b->first + b->rows));
    add_number(a, out, "--batch-size", b->size);
    add_digest(a, out, "the shape of the inputs", digest_cut_inputs(a, b));
    if (b->whole.n) add_digest(a, out, "an input without rows", digest_whole_inputs(a, &b->whole));
    add_digest(a, out, "the choice of outputs", digest_types(a, &b->outputs));
    add_number(a, out, "-n", compiled->lowered->assignment.n);
    add_number(a, out, "--threads", options->threads);
    if (m->mesh_file) add_digest(a, out, "--mesh", XXH3_64bits(m->mesh_file, m->mesh_file_bytes));
    IntVec threads = {0};
    for (int rank = 0; rank < found->sites.n; rank++)
        PUSH(a, &threads, found->sites.at[rank].threads);
    add_by_rank(a, out, threads_setting, threads);
    add_text(a, out, "--split", strategy_text(a, compiled->placement.split));
    add_by_rank(a, out, shares_setting, compiled->placement.shares);
    /* Left to itself, the compiler chooses anew for a short batch. */
    if (m->options->microbatches) add_number(a, out, "--microbatches", m->options->microbatches);
    add_number(a, out, "the number of micro-batches", compiled->placement.microbatches);
    if (b->padded) add_text(a, out, "padding", "on");
    if (m->options->no_auto_fork) add_text(a, out, "--fork", "off");
    if (m->options->quantize) add_text(a, out, "--quantize", m->options->quantize);
    if (m->options->activations) add_text(a, out, "--activations", m->options->activations);
    if (m->options->seed) add_number(a, out, "--seed", m->options->seed);
    if (options->tuning) add_digest(a, out, "--tuning", digest_tuning(options->tuning));
    return STATUS_OK;
}

void allow_other_ranks(Arena *a, Settings *settings) {
    add_text(a, settings, any_ranks_setting, "on");
}

/* The journals of meshc 0.2.1 lack these. */
static bool is_by_rank(const char *name) {
    return same_text(name, threads_setting) || same_text(name, shares_setting);
}

static bool may_differ(const char *name, const Settings *now) {
    if (same_text(name, version_setting) || same_text(name, any_ranks_setting)) return true;
    return setting_value(now, any_ranks_setting) &&
           (has_word("-n --threads --split", name) || is_by_rank(name) ||
            same_text(name, "the number of micro-batches"));
}

Status refuse_to_resume(Ctx *cx, const char *folder, const char *cause) {
    return REFUSE(cx, FILE_LOC(folder),
                  "cannot resume the run there: %s; undo that, or use --restart to start again",
                  cause);
}

static Status check_setting(Arena *a, const char *folder, const char *name, const char *then,
                            const char *now) {
    if (then && now && same_text(then, now)) return STATUS_OK;
    bool is_digest = (then && *then == '#') || (now && *now == '#');
    const char *change = is_digest ? arena_printf(a, "%s has changed", name)
                                   : arena_printf(a, "%s was %s, but is now %s", name,
                                                  then ? then : "not set", now ? now : "not set");
    return refuse_to_resume(a->cx, folder, change);
}

const char *other_version(const Settings *then) {
    const char *version = setting_value(then, version_setting);
    return !version ? "of an unknown version" : same_text(version, MESHC_VERSION) ? NULL : version;
}

Status check_settings(Arena *a, const char *folder, const Settings *then, const Settings *now) {
    for (int i = 0; i < now->n; i++) {
        const Setting *s = &now->at[i];
        const char *earlier = setting_value(then, s->key);
        if (!may_differ(s->key, now) && (earlier || !is_by_rank(s->key)))
            TRY(check_setting(a, folder, s->key, earlier, s->value));
    }
    for (int i = 0; i < then->n; i++)
        if (!setting_value(now, then->at[i].key) && !may_differ(then->at[i].key, now))
            TRY(check_setting(a, folder, then->at[i].key, then->at[i].value, NULL));
    return STATUS_OK;
}
