#include "driver/session/program_cache.h"

#include "base/random.h"
#include "driver/inputs.h"
#include "driver/session/cache_entries.h"
#include "ir/by_name.h"
#include "lowering/canonical/cut.h"
#include "lowering/graph.h"
#include "lowering/state/paged.h"
#include "ops/tensor/random.h"

void cache_drop(ProgramCache *cache, Entry *entry) {
    if (entry->is_loaded) {
        cache->n_loaded--;
        cache->step_bytes -= entry->step_bytes;
        cache->constant_bytes -= entry->constant_bytes;
    }
    ctx_destroy(&entry->own);
    arena_reset(&entry->kept);
    entry->is_loaded = false;
    entry->part = NULL;
    entry->shape_values = (NamedTensors){0};
    entry->decoder = NULL;
    entry->serialised = (SerialisedModule){0};
    entry->loaded = (LoadedProgram){0};
    if (cache->latest == entry) cache->latest = NULL;
}

static void drop_entries(void *program_cache) {
    ProgramCache *cache = program_cache;
    for (int i = 0; i < cache->n_entries; i++) cache_drop(cache, cache->entries[i]);
}

static void add_entry(ProgramCache *cache) {
    const Ctx *caller = cache->arena->cx;
    Entry *entry = cache->fresh = NEW(cache->arena, Entry);
    ctx_init(&entry->own);
    entry->kept.cx = &entry->own;
    entry->own.on_notice = caller->on_notice;
    entry->own.on_progress = caller->on_progress;
    entry->own.user = caller->user;
    cache->entries[cache->n_entries++] = entry;
}

ProgramCache *program_cache_new(Arena *a, const World *w, const Model *model,
                                const ExecutorOptions *options) {
    ProgramCache *cache = NEW(a, ProgramCache);
    *cache = (ProgramCache){a, w, *options, .workspace = workspace_new(a, w, options)};
    if (model) {
        LowerOptions *request = COPY_ARRAY(a, LowerOptions, model->options, 1);
        request->n_ranks = w->size;
        cache->model = *model;
        cache->model.options = request;
        for (int i = 0; i < COUNT_OF(cache->kept); i++) cache->kept[i].split = request->split;
        cache->memory.has_pages = is_step_program(model->source) || request->carry.n;
    }
    add_entry(cache);
    arena_defer(a, drop_entries, cache);
    return cache;
}

const Model *program_cache_model(const ProgramCache *cache) { return &cache->model; }

/* ---- Finding one */

void program_cache_select_part(ProgramCache *cache, const Parts *parts) {
    cache->part = parts->rest;
    cache->n_parts_before = parts->n_done;
    cache->cuts_at_slices = parts->cuts_at_slices;
    cache->memory.is_fleeting = parts->n_done >= MAX_LASTING_PARTS;
    cache->memory.brings_weights = !cache->has_loaded[min_i64(parts->n_done, MAX_LASTING_PARTS)];
}

/* A step program is never cut, so its encoder takes the place of a second part. */
enum { ENCODER_PART = 1 };

/* A configuration's rules name the decoder's ops. The encoder takes its meshes as stages. */
static void adopt_encoder(ProgramCache *cache, const Module *source) {
    LowerOptions *request = COPY_ARRAY(cache->arena, LowerOptions, cache->model.options, 1);
    if (request->config) {
        MeshConfig *config = COPY_ARRAY(cache->arena, MeshConfig, request->config, 1);
        config->place.n = config->shard.n = 0;
        request->config = config;
    }
    cache->encoder = (Model){.source = (Module *)source, .is_edited = true, .options = request};
    cache->kept[ENCODER_PART] = cache->kept[0];
    cache->kept[ENCODER_PART].cuts = (Cuts){0};
}

void program_cache_select_encoder(ProgramCache *cache, const Module *encoder) {
    cache->encodes = encoder != NULL;
    if (!encoder) return;
    if (!cache->encoder.source) adopt_encoder(cache, encoder);
    cache->n_parts_before = ENCODER_PART;
    cache->memory.brings_weights = !cache->has_loaded[ENCODER_PART];
    /* Its many lengths must not drive out all the programs that hold the decoder's weights. */
    cache->memory.is_fleeting = true;
}

bool entry_decoder_suits(const ProgramCache *cache, Entry *entry, const NamedTensors *inputs) {
    arena_reset(entry->step);
    return paged_carry_run(entry->step, entry->decoder, inputs, &entry->run) &&
           (!cache->n_pages || entry->run.n_pages <= cache->n_pages);
}

static bool suits(const ProgramCache *cache, Entry *entry, const NamedTensors *inputs) {
    if (entry->is_loaded && entry->decoder) return entry_decoder_suits(cache, entry, inputs);
    if (entry->cuts_at_slices != cache->cuts_at_slices || entry->encodes != cache->encodes)
        return false;
    if (entry->files_key != file_inputs_key(inputs)) return false;
    const Module *lowered = entry->loaded.compiled.lowered;
    if (!entry->is_loaded || !inputs_fit(lowered, inputs)) return false;
    for (int i = 0; i < entry->shape_values.n; i++) {
        const Tensor *old = &entry->shape_values.at[i].tensor;
        const Tensor *now = &named_tensor_find(inputs, entry->shape_values.at[i].name)->tensor;
        if (memcmp(old->data, now->data, (size_t)type_bytes(&old->type)) != 0) return false;
    }
    return true;
}

/* These are summed, since inputs come in any order. */
static uint64_t key_of_type(const Type *type) {
    uint64_t key = type->dtype;
    for (int i = 0; i < type->rank; i++) key = random_at(key, (uint64_t)type->dims[i]);
    return key;
}

static uint64_t key_of_arguments(const Module *lowered) {
    const ValueVec args = main_body(lowered)->args;
    uint64_t key = 0;
    for (int i = 0; i < args.n; i++)
        if (!is_random_key(args.at[i])) key += key_of_type(&args.at[i]->type);
    return key;
}

int program_cache_find(const ProgramCache *cache, const NamedTensors *inputs, bool continues) {
    uint64_t key = 0;
    for (int i = 0; i < inputs->n; i++) key += key_of_type(&inputs->at[i].tensor.type);
    for (int pass = !continues; pass < 2; pass++)
        for (int i = 0; i < cache->n_entries; i++)
            if ((pass == 0 || cache->keys[i] == key) &&
                (cache->entries[i]->decoder != NULL) == (pass == 0) &&
                same_rest(cache->entries[i]->part, cache->part) &&
                suits(cache, cache->entries[i], inputs))
                return i;
    return -1;
}

bool program_cache_has(const ProgramCache *cache, int index) {
    return index >= 0 && index < cache->n_entries && cache->entries[index]->is_loaded;
}

const LoadedProgram *program_cache_at(const ProgramCache *cache, int index) {
    return &cache->entries[index]->loaded;
}

LoadedProgram *program_cache_use(ProgramCache *cache, int index, const NamedTensors *inputs) {
    cache->latest = cache->entries[index];
    cache->latest->last_used = ++cache->clock;
    LoadedProgram *l = &cache->latest->loaded;
    if (cache->latest->decoder) inputs = &cache->latest->run.inputs;
    const ValueVec *args = &module_main(l->compiled.lowered)->body.args;
    for (int i = 0, next = 0; cache->world->rank == 0 && i < args->n; i++)
        if (is_random_key(args->at[i]))
            l->random_key = &l->arguments[i];
        else
            l->arguments[i] = tensor_find_next(inputs, args->at[i]->name, &next)->tensor;
    return l;
}

void loaded_set_random_key(LoadedProgram *l, int slot, uint64_t key) {
    l->keys[slot] = key;
    if (l->random_key) *l->random_key = (Tensor){.type.dtype = DTYPE_I64, .data = &l->keys[slot]};
}

LoadedProgram *program_cache_latest(const ProgramCache *cache) {
    return cache->latest ? &cache->latest->loaded : NULL;
}

const NamedTensors *loaded_outputs(LoadedProgram *l) {
    for (int i = 0; i < l->outputs.n; i++) l->outputs.at[i].tensor = l->results[i];
    return &l->outputs;
}

/* ---- Adding one */

Status cache_inside_fresh(ProgramCache *cache, Status (*body)(Ctx *, void *), bool collective) {
    Ctx *own = &cache->fresh->own, *caller = cache->arena->cx;
    own->message[0] = '\0';
    own->allocations_left = caller->allocations_left;
    Status status =
        collective ? world_guard(own, cache->world, body, cache) : ctx_guard(own, body, cache);
    caller->allocations_left = min_i64(caller->allocations_left, own->allocations_left);
    if (status != STATUS_OK && own->message[0])
        memcpy(caller->message, own->message, MESSAGE_BYTES);
    return status;
}

static void choose_next_spare(ProgramCache *cache) {
    if (cache->n_loaded == cache->n_entries) add_entry(cache);
    for (int i = 0; cache->fresh->is_loaded; i++) cache->fresh = cache->entries[i];
}

int cache_admit_fresh(ProgramCache *cache) {
    Entry *fresh = cache->fresh;
    fresh->is_loaded = true;
    fresh->is_fleeting = cache->memory.is_fleeting;
    fresh->last_used = ++cache->clock;
    fresh->step_bytes = entry_step_bytes(fresh);
    cache->n_loaded++;
    cache->step_bytes += fresh->step_bytes;
    cache->constant_bytes += fresh->constant_bytes;
    cache->has_loaded[min_i64(cache->n_parts_before, MAX_LASTING_PARTS)] = true;
    int index = 0;
    while (cache->entries[index] != fresh) index++;
    cache->keys[index] = key_of_arguments(fresh->loaded.compiled.lowered);
    choose_next_spare(cache);
    return index;
}
