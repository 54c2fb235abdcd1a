/* All ranks' work for a program that rank 0 has compiled: they bind it and load its constants. */
#include "driver/session/cache_entries.h"
#include "lowering/state/paged.h"

static Status broadcast_module(Ctx *cx, void *program_cache) {
    ProgramCache *cache = program_cache;
    SerialisedModule *module = &cache->fresh->serialised;
    TRY(world_share(cx, cache->world, &cache->memory, sizeof cache->memory));
    if (!cache->knows_own_memory)
        TRY(job_deal_memory(&cx->scratch, cache->world, cache->model.options, &cache->own_memory));
    cache->knows_own_memory = true;
    return world_broadcast(&cx->arena, cache->world, &module->data, &module->bytes);
}

/* The compiler keeps to the limit, but a plan may have been compiled for larger hosts. */
static Status check_memory(Ctx *cx, const ProgramCache *cache, const RankProgram *program) {
    const int64_t limit = cache_limit_for(cache, program);
    if (program->peak_bytes <= limit) return STATUS_OK;
    return REFUSE(cx, FILE_LOC(cache->fresh->loaded.compiled.lowered->path),
                  "rank %d would need %s, above the memory limit of %s; compile it for more ranks, "
                  "or give a higher --memory-limit",
                  program->rank, bytes_text(&cx->arena, (double)program->peak_bytes),
                  bytes_text(&cx->arena, (double)limit));
}

static void make_room_for_results(Arena *a, LoadedProgram *l) {
    const Func *function = module_main(l->compiled.lowered);
    l->results = NEW_ARRAY(a, Tensor, function->result_names.n);
    for (int i = 0; i < function->result_names.n; i++)
        PUSH(a, &l->outputs, (NamedTensor){.name = function->result_names.at[i]});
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

static Status open_slots(Ctx *cx, void *program_cache) {
    ProgramCache *cache = program_cache;
    LoadedProgram *l = &cache->fresh->loaded;
    cache->fresh->constant_bytes =
        cache->memory.brings_weights ? 0 : executor_missing_bytes(l->executor);
    TRY(cache_make_room(cx, cache));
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
    const int64_t limit = cache_limit_beside_programs(cache);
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
    TRY(cache_inside_fresh(cache, broadcast_module, true));
    TRY(world_agree(cache->arena->cx, cache->world,
                    cache_inside_fresh(cache, bind_own_part, false)));
    return cache_inside_fresh(cache, open_slots, true);
}

static Status load_fresh(ProgramCache *cache) {
    Ctx *cx = cache->arena->cx;
    Status status = bind_fresh(cache);
    cache->blames_host = status == STATUS_FAILED;
    TRY(status);
    status = world_agree(cx, cache->world, cache_inside_fresh(cache, load_own_part, false));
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

Status program_cache_load(ProgramCache *cache, bool overlaps, int *index) {
    Entry *fresh = cache->fresh;
    cache->overlaps = overlaps;
    Status status = load_fresh(cache);
    if (status != STATUS_OK) {
        cache_drop(cache, fresh);
        return status;
    }
    *index = cache_admit_fresh(cache);
    return STATUS_OK;
}
