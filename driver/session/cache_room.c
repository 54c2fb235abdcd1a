/* How many programs and run slots the cache has memory for, and which program goes first. */
#include "base/arena_blocks.h"
#include "driver/session/cache_entries.h"
#include "lowering/canonical/cut.h"
#include "lowering/graph.h"

/* So much of the programs' steps is left out of the memory limit, as meshc's own code and MPI are.
 */
enum { UNCOUNTED_BYTES = 16 << 20 };

int64_t cache_limit_for(const ProgramCache *cache, const RankProgram *program) {
    const RankMemory *own = &cache->own_memory;
    return program->peak_bytes <= own->limit ? own->limit : own->ceiling;
}

static Status count_slots(Ctx *cx, const ProgramCache *cache, LoadedProgram *l) {
    const int64_t limit = cache_limit_for(cache, executor_program(l->executor));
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

int64_t entry_step_bytes(const Entry *entry) {
    const Rest *rest = entry->loaded.compiled.rest;
    return (int64_t)sizeof *entry + arena_bytes(&entry->own.arena) + arena_bytes(&entry->kept) +
           (rest ? arena_bytes(&rest->arena) : 0);
}

static int64_t counted(int64_t step_bytes) { return max_i64(step_bytes - UNCOUNTED_BYTES, 0); }

/* On this rank, beside the programs that are loaded. */
static bool has_room_for_fresh(const ProgramCache *cache) {
    const Entry *fresh = cache->fresh;
    const int64_t steps = cache->step_bytes + entry_step_bytes(fresh);
    if (cache->n_loaded == MAX_CACHED_PROGRAMS) return false;
    if (cache->n_loaded >= FEW_CACHED_PROGRAMS &&
        steps + cache->constant_bytes + fresh->constant_bytes > MAX_CACHED_BYTES)
        return false;
    const int n_slots = fresh->loaded.n_slots;
    const Executor *e = fresh->loaded.executor;
    const int64_t limit = cache_limit_for(cache, executor_program(e)) - counted(steps);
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
    cache_drop(cache, least);
}

Status cache_make_room(Ctx *cx, ProgramCache *cache) {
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

int64_t cache_limit_beside_programs(const ProgramCache *cache) {
    /* Steps come in nearly so many sizes. */
    const int64_t for_programs = counted(FEW_CACHED_PROGRAMS * entry_step_bytes(cache->fresh));
    return cache_limit_for(cache, executor_program(cache->fresh->loaded.executor)) - for_programs;
}
