#include "driver/session/state.h"

#include "driver/session/cache_pages.h"

enum { CACHE_BATCH = 0, CACHE_LENGTH = 2 }; /* Axes. */

typedef struct {
    CarryPair names;
    DistTensor kept;  /* What the last successful run left. Just its type, if it `is_paged`. */
    DistTensor fresh; /* What the next run reads instead, unless its start is START_AS_KEPT. */
    /* What the next run writes. After a run it holds what that run read, which must stay for now,
     * since the run's outputs may point into it. */
    DistTensor next;
    bool has_grown, is_paged;
    CachePages pages; /* Once it has been paged. */

    /* Of the next run: */
    StateStart start;
    bool is_written;
    int64_t added; /* The rows that it adds to the pages. */
} Entry;

struct State {
    Arena *arena, *scratch;
    Router router;
    VEC(Entry) entries;
    Map by_input, by_output;
    Map meshes; /* By name, over ranks. All of a session's lowerings have the same. */
    int64_t grown_to;
    VEC(uint32_t)
    hidden; /* On rank 0: what the ranks were last told of each page, in the last run. */
};

void state_forget(State *s) {
    EACH_ITEM(Entry, e, &s->entries) {
        dist_free(&e->kept);
        dist_free(&e->fresh);
        dist_free(&e->next);
        e->is_paged = false;
    }
    s->grown_to = 0;
    s->hidden.n = 0;
}

static void close_state(void *state) { state_forget(state); }

Status state_open(Arena *a, const World *w, CarryPairs pairs, State **out) {
    StringVec names = {0};
    for (int i = 0; i < pairs.n; i++) {
        PUSH(a, &names, pairs.at[i].input);
        PUSH(a, &names, pairs.at[i].output);
    }
    TRY(world_share_texts(a, w, &names));
    if (names.n % 2) return world_refuse_damaged(a->cx, w, "list of the state");
    State *s = NEW(a, State);
    *s = (State){.arena = a, .scratch = arena_child(a)};
    TRY(router_open(a, w, &s->router));
    for (int i = 0; i < names.n; i += 2)
        PUSH(a, &s->entries, (Entry){.names = {names.at[i], names.at[i + 1]}});
    EACH_ITEM(Entry, e, &s->entries) {
        *map_slot_name(a, &s->by_input, e->names.input) = e;
        *map_slot_name(a, &s->by_output, e->names.output) = e;
    }
    arena_defer(a, close_state, s);
    *out = s;
    return STATUS_OK;
}

const Type *state_type(const State *s, int index) {
    const Type *type = &s->entries.at[index].kept.type;
    return type->dtype != DTYPE_UNKNOWN ? type : NULL;
}

int64_t state_grown_to(const State *s) { return s->grown_to; }

bool state_has_grown(const State *s, int index) { return s->entries.at[index].has_grown; }

/* As dist_like, but each mesh is made only once, so that layouts can be compared. */
static Status describe(State *s, const Module *lowered, const Value *v, DistTensor *out) {
    *out = (DistTensor){.type = v->type, .layout = *v->layout};
    out->layout.mesh = map_get_name(&s->meshes, v->layout->mesh->name);
    if (out->layout.mesh) return STATUS_OK;
    TRY(dist_like(s->arena, lowered, v, out));
    *map_slot_name(s->arena, &s->meshes, out->layout.mesh->name) = (void *)out->layout.mesh;
    return STATUS_OK;
}

static bool lies_as(const DistTensor *t, const DistTensor *wanted) {
    return same_type(&t->type, &wanted->type) &&
           layout_equal(&t->layout, &wanted->layout, &t->type);
}

static void swap(DistTensor *a, DistTensor *b) {
    DistTensor first = *a;
    *a = *b;
    *b = first;
}

/* Collective. Replaces `t` with a new tensor like `wanted`, or with none. */
static Status allocate(const State *s, const DistTensor *wanted, bool zeroed, DistTensor *t) {
    Ctx *cx = s->arena->cx;
    dist_free(t);
    *t = *wanted;
    Status status = world_agree(cx, s->router.world, dist_allocate(cx, s->router.world, zeroed, t));
    if (status != STATUS_OK) dist_free(t);
    return status;
}

/* Collective. Copies what is kept, unless it lies as wanted already. */
static Status move_kept(State *s, Entry *e, const DistTensor *wanted) {
    if (lies_as(&e->kept, wanted)) return STATUS_OK;
    TRY(allocate(s, wanted, false, &e->fresh));
    TRY(dist_redistribute(&s->router, &e->kept, &e->fresh));
    swap(&e->kept, &e->fresh);
    dist_free(&e->fresh);
    return STATUS_OK;
}

/* ---- Caches in pages */

static Status leave_pages(State *s, Entry *e) {
    if (!e->is_paged) return STATUS_OK;
    DistTensor wanted = {.type = e->kept.type, .layout = e->pages.layout}, dense = {0};
    const char *name = arena_printf(s->scratch, "sources in %s", wanted.layout.mesh->name);
    for (int d = 0; d < wanted.layout.mesh->n_dims; d++)
        name = arena_printf(s->scratch, "%s %d", name, wanted.layout.splits[d].kind);
    Mesh **sources = (Mesh **)map_slot_name(s->arena, &s->meshes, name);
    if (!*sources) TRY(cache_pages_sources(s->arena, &e->pages, name, sources));
    wanted.layout.mesh = *sources;
    TRY(allocate(s, &wanted, false, &dense));
    e->kept = dense;
    cache_pages_read(&e->pages, &e->kept, s->router.world->rank);
    e->is_paged = false;
    return STATUS_OK;
}

static Entry *cache_of(const State *s, const Node *attention, bool is_values) {
    const Attr *names = node_attr(attention, "carries");
    return names && names->n == 2 ? map_get_name(&s->by_input, names->strings[is_values]) : NULL;
}

static Status find_pages(State *s, const LoadedProgram *program, const Node *attention,
                         bool is_values, CachePages *out) {
    DistTensor operand;
    TRY(describe(s, program->compiled.lowered, attention->in[1], &operand));
    *out = cache_pages_find(s->scratch, attention, is_values, operand.layout.mesh,
                            program->executor, s->router.world->rank);
    return STATUS_OK;
}

static Status write_pages(State *s, const LoadedProgram *program, const Node *attention,
                          bool is_values) {
    Entry *e = cache_of(s, attention, is_values);
    TRY(find_pages(s, program, attention, is_values, &e->pages));
    TRY(move_kept(s, e, &(DistTensor){.type = e->kept.type, .layout = e->pages.layout}));
    cache_pages_write(&e->pages, &e->kept, s->router.world->rank);
    return STATUS_OK;
}

bool state_needs_links(const State *s, const CarriedRun *run) {
    const size_t bytes = (size_t)run->n_full * sizeof *run->hidden;
    return bytes && (s->hidden.n < run->n_full || memcmp(s->hidden.at, run->hidden, bytes) != 0);
}

/* A run links the pages that it writes, so only the full ones matter. Attentions that share a
 * cache each have pages for it, perhaps on other ranks. */
static Status link_pages(State *s, const LoadedProgram *program, const Type *cache,
                         const CarriedRun *run) {
    const int64_t batch = cache->dims[CACHE_BATCH];
    const int64_t n_full = cache->dims[CACHE_LENGTH] / PAGE_TOKENS * batch;
    uint32_t *hidden = run ? run->hidden : NEW_ARRAY(s->scratch, uint32_t, n_full);
    TRY(world_share(s->arena->cx, s->router.world, hidden, (size_t)n_full * sizeof *hidden));
    for (int i = 0; i < program->paged.n; i++) {
        CachePages pages;
        TRY(find_pages(s, program, program->paged.at[i], false, &pages));
        cache_pages_link(&pages, batch, hidden, n_full);
    }
    return STATUS_OK;
}

static Status arrange_pages(State *s, const LoadedProgram *program, StateRun run) {
    const Type *cache = NULL;
    for (int i = 0; i < 2 * program->paged.n; i++) {
        const Node *attention = program->paged.at[i / 2];
        Entry *e = cache_of(s, attention, i % 2);
        if (!e) return world_refuse_damaged(s->arena->cx, s->router.world, "list of the state");
        cache = &e->kept.type;
        e->added = attention->in[1]->type.dims[1] / cache->dims[CACHE_BATCH];
        if (!e->is_paged) TRY(write_pages(s, program, attention, i % 2));
    }
    EACH_ITEM(Entry, e, &s->entries) {
        if (!e->added || e->is_paged) continue;
        const Type type = e->kept.type;
        dist_free(&e->kept);
        e->kept.type = type;
        e->is_paged = true;
    }
    for (int64_t i = 0; run.paged && i < run.paged->n_pages; i++)
        PUSH(s->arena, &s->hidden, run.paged->hidden[i]);
    return cache && run.relinks ? link_pages(s, program, cache, run.paged) : STATUS_OK;
}

/* ---- Runs */

static Status arrange_input(State *s, Entry *e, const DistTensor *wanted, Tensor *argument) {
    if (e->start.kind == START_AS_KEPT) {
        TRY(leave_pages(s, e));
        TRY(move_kept(s, e, wanted));
        argument->data = e->kept.data;
        return STATUS_OK;
    }
    TRY(allocate(s, wanted, e->start.kind == START_AS_ZEROS, &e->fresh));
    argument->data = e->fresh.data;
    if (e->start.kind == START_AS_ZEROS) return STATUS_OK;
    return dist_write(&s->router, &e->fresh, e->start.data);
}

static Status arrange_output(State *s, Entry *e, const DistTensor *wanted, Tensor *argument) {
    if (!lies_as(&e->next, wanted)) TRY(allocate(s, wanted, false, &e->next));
    e->is_written = true;
    argument->data = e->next.data;
    return STATUS_OK;
}

Status state_arrange(State *s, LoadedProgram *program, StateRun run) {
    const Module *lowered = program->compiled.lowered;
    const TileArguments tiles = program->tiles;
    const World *w = s->router.world;
    arena_reset(s->scratch);
    StateStart *shared = run.restarts ? NEW_ARRAY(s->scratch, StateStart, s->entries.n) : NULL;
    for (int i = 0; shared && w->rank == 0 && i < s->entries.n; i++) {
        shared[i] = run.starts[i];
        shared[i].data = NULL; /* No address crosses ranks. */
    }
    if (shared) TRY(world_share(s->arena->cx, w, shared, (size_t)s->entries.n * sizeof *shared));
    for (int i = 0; i < s->entries.n; i++) {
        Entry *e = &s->entries.at[i];
        e->start = shared ? (w->rank == 0 ? run.starts : shared)[i] : (StateStart){START_AS_KEPT};
        if ((unsigned)e->start.type.rank > MAX_RANK)
            return world_refuse_damaged(s->arena->cx, w, "list of the state");
        dist_free(&e->fresh);
        e->fresh.type = e->start.type;
        e->is_written = false;
        e->added = 0;
    }
    EACH_ITEM(const TileArgument, tile, &tiles) {
        Entry *e = map_get_name(tile->is_output ? &s->by_output : &s->by_input, tile->name);
        if (!e) continue;
        DistTensor wanted;
        TRY(describe(s, lowered, tile->value, &wanted));
        Tensor *argument = &program->arguments[tile->index];
        TRY(tile->is_output ? arrange_output(s, e, &wanted, argument)
                            : arrange_input(s, e, &wanted, argument));
    }
    s->hidden.n = 0;
    if (program->paged.n) TRY(arrange_pages(s, program, run));
    EACH_ITEM(Entry, e, &s->entries) {
        if (!e->is_written) dist_free(&e->next);
        if (e->start.must_change && !(e->is_written && type_elements(&e->next.type)))
            return REFUSE(s->arena->cx, FILE_LOC(lowered->path),
                          "the model adds nothing to the carried input \"%s\", so it cannot start "
                          "%s; give it in the first run, or give it and do not carry it",
                          e->names.input, type_elements(&e->start.type) ? "as zeros" : "empty");
    }
    return STATUS_OK;
}

bool state_is_steady(State *s, const LoadedProgram *program) {
    const TileArguments tiles = program->tiles;
    EACH_ITEM(const TileArgument, tile, &tiles) {
        const Entry *e = map_get_name(tile->is_output ? &s->by_output : &s->by_input, tile->name);
        DistTensor wanted;
        if (e && (e->is_paged || describe(s, program->compiled.lowered, tile->value, &wanted) ||
                  !lies_as(tile->is_output ? &e->next : &e->kept, &wanted)))
            return false;
    }
    return program->paged.n == 0;
}

void state_advance(State *s) {
    s->grown_to = 0;
    EACH_ITEM(Entry, e, &s->entries) {
        if (e->start.kind != START_AS_KEPT) swap(&e->kept, &e->fresh), e->is_paged = false;
        dist_free(&e->fresh);
        Type before = e->kept.type, *after = &e->kept.type;
        if (e->is_written) swap(&e->kept, &e->next), e->is_paged = false;
        after->dims[CACHE_LENGTH] += e->added;
        e->has_grown = false;
        for (int d = 0; before.rank == after->rank && d < after->rank; d++)
            if (after->dims[d] > before.dims[d]) s->grown_to = after->dims[d], e->has_grown = true;
    }
}

Status state_gather(State *s, Arena *a, NamedTensors *out) {
    const World *w = s->router.world;
    *out = (NamedTensors){0};
    EACH_ITEM(Entry, e, &s->entries) {
        TRY(leave_pages(s, e));
        if (!e->kept.layout.mesh) continue;
        NamedTensor whole = {e->names.output};
        Status status =
            w->rank == 0 ? tensor_allocate(a, NO_LOC, &e->kept.type, &whole.tensor) : STATUS_OK;
        TRY(world_agree(a->cx, w, status));
        TRY(dist_read(&s->router, &e->kept, whole.tensor.data));
        if (w->rank == 0) PUSH(a, out, whole);
    }
    return STATUS_OK;
}
