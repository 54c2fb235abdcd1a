/* Rank 0's work for a program that the cache lacks: it lowers and serialises it. */
#include "driver/inputs.h"
#include "driver/session/cache_entries.h"
#include "driver/tune/tune.h"
#include "lowering/canonical/cut.h"
#include "lowering/canonical/equal_lists.h"

static void remember_shape_values(Arena *a, const NamedTensors *inputs, Entry *entry) {
    const StringVec *names = &entry->loaded.compiled.shape_inputs;
    for (int i = 0; i < names->n; i++) {
        const NamedTensor *input = named_tensor_find(inputs, names->at[i]);
        if (!input || input->tensor.file) continue; /* It was left to its default, or its file. */
        NamedTensor copy = {arena_strdup(a, input->name), input->tensor};
        copy.tensor.data = COPY_ARRAY(a, char, copy.tensor.data, type_bytes(&copy.tensor.type));
        PUSH(a, &entry->shape_values, copy);
    }
}

void program_cache_explain_slow_growth(ProgramCache *cache, const char *reason) {
    if (cache->told_of_growth) return;
    cache->told_of_growth = true;
    ctx_notice(cache->arena->cx, "each run is lowered anew and copies the state, which is slow: %s",
               reason);
}

static Placement *kept_placement(ProgramCache *cache) {
    return &cache->kept[min_i64(cache->n_parts_before, MAX_LASTING_PARTS)];
}

/* Leaves the entry without a decoder if the model, or this run, does not allow one. */
static Status try_decoder(Ctx *cx, ProgramCache *cache, const char **refusal) {
    Entry *entry = cache->fresh;
    const Model *m = &cache->model;
    Lowering l = lowering_start(cx, m->source, m->options, (Shapes){.inputs = *cache->inputs});
    entry->step = arena_child(&entry->kept);
    Status status = paged_carry_new(&entry->kept, &l, cache->growing, &entry->decoder);
    if (status == STATUS_OK && !entry_decoder_suits(cache, entry, cache->inputs))
        status = REFUSE(cx, FILE_LOC(m->source->path),
                        "pages take no token that sees no key, no other mask than of ones and "
                        "zeros, and no more than the memory limit has room for");
    if (status == STATUS_OK)
        status = compile_typed(&l, kept_placement(cache), &entry->loaded.compiled);
    if (status != STATUS_REFUSED) return status;
    entry->decoder = NULL;
    *refusal = arena_strdup(&cx->arena, cx->message);
    return STATUS_OK;
}

static Placement copy_placement(Arena *a, Placement p) {
    p.cuts.at = COPY_ARRAY(a, int64_t, p.cuts.at, p.cuts.n);
    p.shares.at = COPY_ARRAY(a, int, p.shares.at, p.shares.n);
    return p;
}

/* Only the serialised module is needed now, and the passes have allocated several times its size.
 */
static void free_passes_work(Entry *entry) {
    Arena *a = &entry->kept;
    Compiled *c = &entry->loaded.compiled;
    StringVec names = {0};
    for (int i = 0; i < c->shape_inputs.n; i++)
        PUSH(a, &names, arena_strdup(a, c->shape_inputs.at[i]));
    c->shape_inputs = names;
    c->placement = copy_placement(a, c->placement);
    c->lowered = NULL;
    c->compared = (Candidates){0};
    ctx_destroy(&entry->own);
}

static Status lower_part(Ctx *cx, ProgramCache *cache, const LowerOptions *options) {
    Entry *entry = cache->fresh;
    rest_hold(&entry->kept, cache->part);
    entry->part = cache->part;
    return compile_rest(cx, cache->part, options, cache->inputs, kept_placement(cache),
                        &entry->loaded.compiled);
}

static Status lower_and_pack(Ctx *cx, void *program_cache) {
    ProgramCache *cache = program_cache;
    Entry *entry = cache->fresh;
    Compiled *compiled = &entry->loaded.compiled;
    Model model = cache->encodes ? cache->encoder : cache->model;
    entry->encodes = cache->encodes;
    if (!cache->part) TRY(inputs_require_all(&cx->arena, model.source, cache->inputs));
    const char *refusal = NULL;
    if (cache->growing.n) TRY(try_decoder(cx, cache, &refusal));
    if (cache->lean_source && !cache->encodes) model.source = cache->lean_source;
    entry->cuts_at_slices = cache->cuts_at_slices;
    entry->files_key = file_inputs_key(cache->inputs);
    if (cache->cuts_at_slices) model.options = with_cuts_at_slices(&cx->arena, model.options);
    if (cache->part)
        TRY(lower_part(cx, cache, model.options));
    else if (!entry->decoder)
        TRY(model_lower(cx, &model, cache->inputs, kept_placement(cache), compiled));
    if (compiled->rest) rest_hold(&entry->kept, compiled->rest);
    if (refusal) program_cache_explain_slow_growth(cache, refusal);
    if (cache->options.tuning && !cache->checked_tuning)
        TRY(tune_note_unused(cx, cache->options.tuning, compiled->lowered));
    cache->checked_tuning = true;
    remember_shape_values(&entry->kept, cache->inputs, entry);
    TRY(module_serialise(&entry->kept, cache->world, compiled->lowered, &entry->serialised));
    free_passes_work(entry);
    return STATUS_OK;
}

Status program_cache_compile(ProgramCache *cache, const NamedTensors *inputs, StringVec growing) {
    cache->inputs = inputs;
    cache->growing = growing;
    cache_drop(cache, cache->fresh);
    if (!cache->part && cache->has_loaded[0] && !cache->lean_source)
        cache->lean_source =
            with_lists_merged(cache->arena, cache->model.source, cache->model.options);
    Status status = cache_inside_fresh(cache, lower_and_pack, false);
    cache->blames_host = status == STATUS_FAILED;
    TRY(status);
    const Placement *chosen = &cache->fresh->loaded.compiled.placement;
    Placement *kept = kept_placement(cache);
    if (!kept->cuts.n && (chosen->cuts.n || !kept->shares.n))
        *kept = copy_placement(cache->arena, *chosen);
    kept->split = chosen->split;
    return STATUS_OK;
}

bool program_cache_made_decoder(const ProgramCache *cache) { return cache->fresh->decoder; }
