#include "driver/session/program_cache.h"

#include "base/arena_blocks.h"
#include "base/random.h"
#include "driver/inputs.h"
#include "driver/model/serialise.h"
#include "driver/session/job_config.h"
#include "driver/tune/tune.h"
#include "ir/by_name.h"
#include "lowering/canonical/cut.h"
#include "lowering/canonical/equal_lists.h"
#include "lowering/graph.h"
#include "lowering/state/paged.h"
#include "ops/tensor/random.h"

/* A loop may be cut any number of times. Its later parts make room for each other, so that they do
 * not drive out the programs that hold the model's weights. */
enum { MAX_LASTING_PARTS = FEW_CACHED_PROGRAMS / 2 };

/* So much of the programs' steps is left out of the memory limit, as meshc's own code and MPI are.
 */
enum { UNCOUNTED_BYTES = 16 << 20 };

typedef struct {
    Ctx own;    /* So that a lowering can be freed by itself. */
    Arena kept; /* Holds what is still needed when `own` is freed after the passes. */
    bool is_loaded;
    int64_t last_used;
    int64_t step_bytes, constant_bytes; /* On this rank. The latter leaves out the weights. */
    const Rest *part;                   /* What it was lowered from; NULL for the model itself. */
    bool is_fleeting, cuts_at_slices, encodes;
    uint64_t files_key;        /* Of the inputs. */
    NamedTensors shape_values; /* Copies of the inputs that decided shapes. */
    /* If it is a carried decoder, with its next run: */
    PagedCarry *decoder;
    Arena *step;
    CarriedRun run;
    SerialisedModule serialised;
    LoadedProgram loaded;
} Entry;

struct ProgramCache {
    Arena *arena;
    const World *world;
    ExecutorOptions options;
    Model model;
    Module *lean_source; /* For the lowerings after the first. */
    /* For each part of the model, the split of its first lowering and its first stages. The last
     * stands for all the parts from there on. */
    Placement kept[MAX_LASTING_PARTS + 1];
    bool has_loaded[MAX_LASTING_PARTS + 1];
    Model encoder; /* Zero until one is selected. */
    bool encodes;
    Rest *part;
    int64_t n_parts_before;
    bool cuts_at_slices;
    struct {
        bool has_pages; /* Whether the model has a use for a pool of them. */
        /* Of the load under way: */
        bool is_fleeting;
        bool brings_weights; /* It is the first of its part. */
    } memory;                /* Known to every rank from the first load on. */
    RankMemory own_memory;   /* Likewise. */
    bool knows_own_memory;
    int n_pages;
    Workspace *workspace;
    int64_t clock;
    Entry *latest;
    bool told_of_growth, checked_tuning;
    /* One is always spare, so that a new lowering takes its weights over before an old one ends. */
    Entry *entries[MAX_CACHED_PROGRAMS + 1];
    /* Of their arguments' types, so that a search need not visit them all. */
    uint64_t keys[MAX_CACHED_PROGRAMS + 1];
    int n_entries, n_loaded;
    int64_t step_bytes, constant_bytes; /* Of those that are loaded. */

    /* Of the load under way: */
    Entry *fresh;
    const NamedTensors *inputs;
    StringVec growing;
    bool overlaps, blames_host;
};

static void drop(ProgramCache *cache, Entry *entry) {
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
    for (int i = 0; i < cache->n_entries; i++) drop(cache, cache->entries[i]);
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

static bool decoder_suits(const ProgramCache *cache, Entry *entry, const NamedTensors *inputs) {
    arena_reset(entry->step);
    return paged_carry_run(entry->step, entry->decoder, inputs, &entry->run) &&
           (!cache->n_pages || entry->run.n_pages <= cache->n_pages);
}

static bool suits(const ProgramCache *cache, Entry *entry, const NamedTensors *inputs) {
    if (entry->is_loaded && entry->decoder) return decoder_suits(cache, entry, inputs);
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

/* ---- Making one */

/* Runs `body` in the fresh entry's context, as if that were the caller's. The model's files and the
 * run slots report to the caller's context directly, so the ranks must agree on failures outside.
 */
static Status inside(ProgramCache *cache, Status (*body)(Ctx *, void *), bool collective) {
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

static void make_room_for_results(Arena *a, LoadedProgram *l) {
    const Func *function = module_main(l->compiled.lowered);
    l->results = NEW_ARRAY(a, Tensor, function->result_names.n);
    for (int i = 0; i < function->result_names.n; i++)
        PUSH(a, &l->outputs, (NamedTensor){.name = function->result_names.at[i]});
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
    if (status == STATUS_OK && !decoder_suits(cache, entry, cache->inputs))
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
    drop(cache, cache->fresh);
    if (!cache->part && cache->has_loaded[0] && !cache->lean_source)
        cache->lean_source =
            with_lists_merged(cache->arena, cache->model.source, cache->model.options);
    Status status = inside(cache, lower_and_pack, false);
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

static Status broadcast_module(Ctx *cx, void *program_cache) {
    ProgramCache *cache = program_cache;
    SerialisedModule *module = &cache->fresh->serialised;
    TRY(world_share(cx, cache->world, &cache->memory, sizeof cache->memory));
    if (!cache->knows_own_memory)
        TRY(job_deal_memory(&cx->scratch, cache->world, cache->model.options, &cache->own_memory));
    cache->knows_own_memory = true;
    return world_broadcast(&cx->arena, cache->world, &module->data, &module->bytes);
}

static int64_t limit_for(const ProgramCache *cache, const RankProgram *program) {
    const RankMemory *own = &cache->own_memory;
    return program->peak_bytes <= own->limit ? own->limit : own->ceiling;
}

/* The compiler keeps to the limit, but a plan may have been compiled for larger hosts. */
static Status check_memory(Ctx *cx, const ProgramCache *cache, const RankProgram *program) {
    const int64_t limit = limit_for(cache, program);
    if (program->peak_bytes <= limit) return STATUS_OK;
    return REFUSE(cx, FILE_LOC(cache->fresh->loaded.compiled.lowered->path),
                  "rank %d would need %s, above the memory limit of %s; compile it for more ranks, "
                  "or give a higher --memory-limit",
                  program->rank, bytes_text(&cx->arena, (double)program->peak_bytes),
                  bytes_text(&cx->arena, (double)limit));
}

/* Rank 0 unpacks too, so that all ranks bind the very same module, which is as small as can be. */
static Status bind_own_part(Ctx *cx, void *program_cache) {
    ProgramCache *cache = program_cache;
    LoadedProgram *l = &cache->fresh->loaded;
    TRY(module_deserialise(cx, cache->world, cache->fresh->serialised, &l->compiled.lowered));
    if (cache->world->rank == 0) make_room_for_results(&cx->arena, l);
    l->tiles = tile_arguments(&cx->arena, l->compiled.lowered);
    const Module *lowered = l->compiled.lowered;
    for (int f = 0; f < lowered->funcs.n; f++)
        EACH_NODE(n, &lowered->funcs.at[f]->body)
            if (node_has(n, OP_PAGED)) PUSH(&cx->arena, &l->paged, n);
    if (cache->fresh->decoder) l->carried_run = &cache->fresh->run;
    int64_t n_arguments = module_main(l->compiled.lowered)->body.args.n;
    for (int i = 0; i < l->tiles.n; i++)
        n_arguments = max_i64(n_arguments, l->tiles.at[i].index + 1);
    l->arguments = NEW_ARRAY(&cx->arena, Tensor, n_arguments);
    Target *target = NEW(&cx->arena, Target);
    target->threads = cache->options.threads;
    target->tuning = cache->options.tuning;
    RankProgram *program = NULL;
    TRY(bind_rank(&cx->arena, l->compiled.lowered, cache->world->rank, target, &program));
    TRY(check_memory(cx, cache, program));
    l->executor = executor_new(&cx->arena, cache->workspace, program);
    arena_reset(&cx->scratch);
    return STATUS_OK;
}

static Status count_slots(Ctx *cx, const ProgramCache *cache, LoadedProgram *l) {
    const int64_t limit = limit_for(cache, executor_program(l->executor));
    /* One more than the stages, so that a rank that waits for others has the next run to work on.
     */
    const Module *lowered = l->compiled.lowered;
    bool overlaps = cache->overlaps && lowered->assignment.n > 1;
    /* Steps keep their order on each rank, so only different stages can work on different ones. */
    if (count_stages(lowered) == 1 && l->paged.n) overlaps = false;
    int wanted = overlaps ? (int)min_i64(count_stages(lowered) + 1, MAX_RUN_SLOTS) : 1;
    /* The extra slot gains little, so it is left out unless all fit into half of the limit. */
    bool is_ample = executor_slots_that_fit(l->executor, wanted, limit / 2) == wanted;
    l->n_slots = executor_slots_that_fit(l->executor, wanted - (wanted > 1 && !is_ample), limit);
    return world_least(cx, cache->world, &l->n_slots);
}

static int64_t step_bytes_of(const Entry *entry) {
    const Rest *rest = entry->loaded.compiled.rest;
    return (int64_t)sizeof *entry + arena_bytes(&entry->own.arena) + arena_bytes(&entry->kept) +
           (rest ? arena_bytes(&rest->arena) : 0);
}

static int64_t counted(int64_t step_bytes) { return max_i64(step_bytes - UNCOUNTED_BYTES, 0); }

/* On this rank, beside the programs that are loaded. */
static bool has_room_for_fresh(const ProgramCache *cache) {
    const Entry *fresh = cache->fresh;
    const int64_t steps = cache->step_bytes + step_bytes_of(fresh);
    if (cache->n_loaded == MAX_CACHED_PROGRAMS) return false;
    if (cache->n_loaded >= FEW_CACHED_PROGRAMS &&
        steps + cache->constant_bytes + fresh->constant_bytes > MAX_CACHED_BYTES)
        return false;
    const int n_slots = fresh->loaded.n_slots;
    const Executor *e = fresh->loaded.executor;
    const int64_t limit = limit_for(cache, executor_program(e)) - counted(steps);
    return n_slots > 0 && executor_slots_that_fit(e, n_slots, limit) == n_slots;
}

/* The program with the lowest goes first. */
static int64_t worth(const ProgramCache *cache, const Entry *entry) {
    if (!entry->is_loaded) return INT64_MAX;
    return entry->last_used - (entry->is_fleeting ? cache->clock : 0);
}

static void drop_least_worthy(ProgramCache *cache) {
    Entry *least = cache->entries[0];
    for (int i = 1; i < cache->n_entries; i++)
        if (worth(cache, cache->entries[i]) < worth(cache, least)) least = cache->entries[i];
    drop(cache, least);
}

static Status make_room(Ctx *cx, ProgramCache *cache) {
    LoadedProgram *l = &cache->fresh->loaded;
    for (;; drop_least_worthy(cache)) {
        TRY(count_slots(cx, cache, l));
        if (!cache->n_loaded) break;
        int has_room = has_room_for_fresh(cache);
        TRY(world_least(cx, cache->world, &has_room));
        if (has_room) break;
    }
    if (l->n_slots) return STATUS_OK;
    workspace_shrink(cache->workspace);
    return count_slots(cx, cache, l);
}

static Status open_slots(Ctx *cx, void *program_cache) {
    ProgramCache *cache = program_cache;
    LoadedProgram *l = &cache->fresh->loaded;
    cache->fresh->constant_bytes =
        cache->memory.brings_weights ? 0 : executor_missing_bytes(l->executor);
    TRY(make_room(cx, cache));
    l->n_slots = (int)max_i64(l->n_slots, 1);
    return executor_open(l->executor, l->n_slots);
}

static Status load_own_part(Ctx *cx, void *program_cache) {
    (void)cx;
    ProgramCache *cache = program_cache;
    LoadedProgram *l = &cache->fresh->loaded;
    TRY(executor_load(l->executor, &l->n_slots));
    if (!l->paged.n) return STATUS_OK;
    const double share = cache->own_memory.is_stated ? POOL_SHARE_OF_LIMIT : POOL_SHARE_OF_HOST;
    /* Steps come in nearly so many sizes. */
    const int64_t for_programs = counted(FEW_CACHED_PROGRAMS * step_bytes_of(cache->fresh));
    const int64_t limit = limit_for(cache, executor_program(l->executor)) - for_programs;
    TRY(executor_attach_pages(l->executor, limit, cache->memory.has_pages ? share : 0,
                              &cache->n_pages));
    /* The pool was made before an encoder's weights came. */
    const int64_t page_bytes = executor_page_bytes(l->executor);
    const double left = (double)(limit - executor_held_bytes(l->executor)) * share;
    if (page_bytes && node_is(l->paged.at[0], &op_write_pages))
        cache->n_pages = (int)min_i64(cache->n_pages, max_i64((int64_t)left / page_bytes, 1));
    return STATUS_OK;
}

static Status bind_fresh(ProgramCache *cache) {
    TRY(inside(cache, broadcast_module, true));
    TRY(world_agree(cache->arena->cx, cache->world, inside(cache, bind_own_part, false)));
    return inside(cache, open_slots, true);
}

static Status load_fresh(ProgramCache *cache) {
    Ctx *cx = cache->arena->cx;
    Status status = bind_fresh(cache);
    cache->blames_host = status == STATUS_FAILED;
    TRY(status);
    status = world_agree(cx, cache->world, inside(cache, load_own_part, false));
    LoadedProgram *l = &cache->fresh->loaded;
    if (status == STATUS_OK && l->paged.n) TRY(world_least(cx, cache->world, &cache->n_pages));
    if (status == STATUS_OK) return world_least(cx, cache->world, &l->n_slots);
    if (world_is_lost(cache->world)) return status;
    int data_is_sound = !executor_met_data_error(l->executor);
    TRY(world_least(cx, cache->world, &data_is_sound));
    cache->blames_host = data_is_sound;
    return status;
}

int program_cache_pages(const ProgramCache *cache) { return cache->n_pages; }

bool program_cache_blames_host(const ProgramCache *cache) { return cache->blames_host; }

static void choose_next_spare(ProgramCache *cache) {
    if (cache->n_loaded == cache->n_entries) add_entry(cache);
    for (int i = 0; cache->fresh->is_loaded; i++) cache->fresh = cache->entries[i];
}

Status program_cache_load(ProgramCache *cache, bool overlaps, int *index) {
    Entry *fresh = cache->fresh;
    cache->overlaps = overlaps;
    Status status = load_fresh(cache);
    if (status != STATUS_OK) {
        drop(cache, fresh);
        return status;
    }
    fresh->is_loaded = true;
    fresh->is_fleeting = cache->memory.is_fleeting;
    fresh->last_used = ++cache->clock;
    fresh->step_bytes = step_bytes_of(fresh);
    cache->n_loaded++;
    cache->step_bytes += fresh->step_bytes;
    cache->constant_bytes += fresh->constant_bytes;
    cache->has_loaded[min_i64(cache->n_parts_before, MAX_LASTING_PARTS)] = true;
    for (*index = 0; cache->entries[*index] != fresh;) ++*index;
    cache->keys[*index] = key_of_arguments(fresh->loaded.compiled.lowered);
    choose_next_spare(cache);
    return STATUS_OK;
}
