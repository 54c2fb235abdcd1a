#include "launcher/run/executor.h"

#include "launcher/run/engine.h"
#include "launcher/run/page_pool.h"
#include "launcher/run/store.h"

typedef struct {
    Messenger *messenger; /* NULL until the slot is first needed. */
    Arena *holder;
    char *block; /* Each thread's scratch, then the values. */
    int64_t bytes;
} RunSlot;

struct Workspace {
    Arena *arena;
    const World *world;
    ExecutorOptions options;
    Store store;
    PagePool *pages; /* NULL until a step program is loaded. */
    RunSlot slots[MAX_RUN_SLOTS];
};

/* A program on one slot. */
typedef struct {
    Memory memory;
    Messages *messages;
    Devices *devices;
    Engine *engine;
    bool engine_ended;
    Vote vote; /* On the next run. */
} ExecutionContext;

struct Executor {
    Arena *arena;
    Workspace *workspace;
    const RankProgram *program;
    WeightRefs *weights;
    VEC(const Buffer *) inputs;
    ExecutionContext *contexts;
    int n_contexts;
};

Workspace *workspace_new(Arena *a, const World *w, const ExecutorOptions *options) {
    Workspace *ws = NEW(a, Workspace);
    *ws = (Workspace){.arena = arena_child(a), .world = w, .options = *options};
    for (int i = 0; i < MAX_RUN_SLOTS; i++) ws->slots[i].holder = arena_child(a);
    return ws;
}

static void empty_slot(RunSlot *slot) {
    arena_reset(slot->holder);
    slot->block = NULL;
    slot->bytes = 0;
}

void workspace_shrink(Workspace *ws) {
    for (int i = 0; i < MAX_RUN_SLOTS; i++) empty_slot(&ws->slots[i]);
}

Executor *executor_new(Arena *a, Workspace *ws, const RankProgram *program) {
    Executor *e = NEW(a, Executor);
    *e = (Executor){.arena = a,
                    .workspace = ws,
                    .program = program,
                    .weights = weight_refs_new(a, &ws->store, program),
                    .contexts = NEW_ARRAY(a, ExecutionContext, MAX_RUN_SLOTS)};
    for (int id = 0; id < program->buffers.n; id++)
        if (program->buffers.at[id]->kind == BUFFER_INPUT)
            PUSH(a, &e->inputs, program->buffers.at[id]);
    return e;
}

static int64_t all_scratch_bytes(const Executor *e) {
    return e->program->scratch_bytes * e->workspace->options.threads;
}

static int64_t slot_bytes(const Executor *e) {
    return all_scratch_bytes(e) + e->program->work_bytes;
}

int64_t executor_held_bytes(const Executor *e) {
    int64_t held = e->workspace->store.bytes;
    for (int i = 0; i < MAX_RUN_SLOTS; i++) held += e->workspace->slots[i].bytes;
    return held;
}

int64_t executor_missing_bytes(const Executor *e) { return weight_refs_missing_bytes(e->weights); }

int executor_slots_that_fit(const Executor *e, int wanted, int64_t limit) {
    const Workspace *ws = e->workspace;
    int64_t held = executor_held_bytes(e) + executor_missing_bytes(e);
    for (int n = 0; n < wanted; n++) {
        held += max_i64(slot_bytes(e) - ws->slots[n].bytes, 0);
        for (int i = 0; i < e->inputs.n; i++) held += e->inputs.at[i]->bytes;
        if (held > limit) return n;
    }
    return wanted;
}

/* A run slot's block moves when a larger program is loaded. */
static void follow_block(const Executor *e, int slot) {
    Memory *m = &e->contexts[slot].memory;
    char *block = e->workspace->slots[slot].block;
    if (m->scratch == block) return;
    m->scratch = block;
    for (int id = 0; id < e->program->buffers.n; id++) {
        const Buffer *b = e->program->buffers.at[id];
        if (b->kind == BUFFER_WORK) m->addresses[id] = block + all_scratch_bytes(e) + b->offset;
    }
}

/* The old block stays if there is no memory for a new one, since other programs run in it. */
static Status widen_slot(const Executor *e, RunSlot *slot) {
    if (slot->block && slot->bytes >= slot_bytes(e)) return STATUS_OK;
    Arena larger = {.cx = slot->holder->cx};
    char *block = NULL;
    TRY(memory_allocate(&larger, e->program->rank, slot_bytes(e), "its values", &block));
    empty_slot(slot);
    *slot->holder = larger;
    slot->block = block;
    slot->bytes = slot_bytes(e);
    return STATUS_OK;
}

Status executor_open(Executor *e, int n_slots) {
    Workspace *ws = e->workspace;
    bool synchronous = ws->options.synchronous_sends;
    e->n_contexts = n_slots;
    for (int i = 0; i < n_slots; i++) {
        Messenger **messenger = &ws->slots[i].messenger;
        if (!*messenger) TRY(messenger_open(ws->arena, ws->world, synchronous, messenger));
        TRY(devices_open(e->arena, ws->world, e->program, &e->contexts[i].memory, *messenger,
                         synchronous, &e->contexts[i].devices));
    }
    return STATUS_OK;
}

Status executor_load(Executor *e, int *n_slots) {
    Workspace *ws = e->workspace;
    const RankProgram *p = e->program;
    TRY(widen_slot(e, &ws->slots[0]));
    TRY(weight_refs_fill(e->weights, ws->options.threads));
    for (int i = 0; i < e->n_contexts && widen_slot(e, &ws->slots[i]) == STATUS_OK; i++) {
        ExecutionContext *t = &e->contexts[i];
        *n_slots = i + 1;
        t->memory = (Memory){.addresses = NEW_ARRAY(e->arena, char *, p->buffers.n),
                             .scratch = NULL,
                             .scratch_bytes = p->scratch_bytes};
        for (int id = 0; id < p->buffers.n; id++)
            if (p->buffers.at[id]->stored)
                t->memory.addresses[id] = weight_refs_address(e->weights, p->buffers.at[id]);
        follow_block(e, i);
        TRY(messages_prepare(e->arena, ws->slots[i].messenger, p, &t->memory, &t->messages));
        t->engine = engine_new(e->arena, ws->world, p, &t->memory, ws->slots[i].messenger,
                               t->devices, ws->options.threads);
    }
    return STATUS_OK;
}

Status executor_attach_pages(Executor *e, int64_t limit, double share, int *n_pages) {
    Workspace *ws = e->workspace;
    const RankProgram *p = e->program;
    const int64_t left = limit - executor_held_bytes(e);
    if (!ws->pages) TRY(page_pool_new(ws->arena, p, (int64_t)((double)left * share), &ws->pages));
    *n_pages = page_pool_size(ws->pages);
    for (int id = 0; id < p->buffers.n; id++) {
        const Buffer *b = p->buffers.at[id];
        if (b->kind != BUFFER_PAGES) continue;
        PageShare *own = page_pool_share(ws->pages, b);
        if (!own)
            return REFUSE(ws->arena->cx, NO_LOC,
                          "rank %d would need the keys and values of %s, which steps of another "
                          "size keep elsewhere; use another split",
                          p->rank, b->share);
        for (int i = 0; i < e->n_contexts && e->contexts[i].engine; i++)
            e->contexts[i].memory.addresses[id] = (char *)own;
    }
    return STATUS_OK;
}

int64_t executor_page_bytes(const Executor *e) { return page_pool_stride(e->workspace->pages); }

PageShare *executor_page_share(const Executor *e, const char *name) {
    return page_pool_find(e->workspace->pages, name);
}

bool executor_met_data_error(const Executor *e) { return weight_refs_met_data_error(e->weights); }

void executor_start(Executor *e, int slot, const Tensor *inputs, bool alone, Record *record) {
    ExecutionContext *t = &e->contexts[slot];
    follow_block(e, slot);
    for (int i = 0; i < e->inputs.n; i++)
        t->memory.addresses[e->inputs.at[i]->id] = inputs[e->inputs.at[i]->input].data;
    t->engine_ended = false;
    messenger_begin_run(e->workspace->slots[slot].messenger, t->messages);
    messenger_vote(e->workspace->slots[slot].messenger, t->vote);
    t->vote = (Vote){0};
    engine_start(t->engine, alone, record);
}

void executor_vote(Executor *e, int slot, Vote vote) { e->contexts[slot].vote = vote; }

RunState executor_advance(Executor *e, int slot) {
    ExecutionContext *t = &e->contexts[slot];
    Messenger *messenger = e->workspace->slots[slot].messenger;
    if (t->engine_ended) return messenger_run_has_ended(messenger) ? RUN_ENDED : RUN_ENDING;
    bool moved = engine_exchange(t->engine), had_turn = engine_advance(t->engine);
    t->engine_ended = engine_has_ended(t->engine);
    if (t->engine_ended) messenger_end_run(messenger);
    return had_turn ? RUN_HAD_TURN : moved || t->engine_ended ? RUN_MOVED : RUN_BLOCKED;
}

void executor_exchange(Executor *e, int slot) {
    if (!e->contexts[slot].engine_ended) engine_exchange(e->contexts[slot].engine);
}

bool executor_is_past_pages(const Executor *e, int slot) {
    return engine_is_past_pages(e->contexts[slot].engine);
}

Status executor_finish(Executor *e, int slot, Tensor *outputs) {
    const Workspace *ws = e->workspace;
    Ctx *cx = ws->arena->cx;
    const RankProgram *p = e->program;
    const ExecutionContext *t = &e->contexts[slot];
    const Failure *failure = engine_failure(t->engine);
    /* A failure may cause others downstream, so the earliest in the program is the one to tell. */
    int precedence = failure->node ? failure->node->order + (failure->secondary << 30) : 0;
    const RunVerdict verdict = messenger_agree(ws->slots[slot].messenger, precedence);
    if (world_is_lost(ws->world)) return world_loss(cx, ws->world);
    if (verdict.is_void) return STATUS_DIFFERS;
    const int culprit = verdict.culprit;
    if (culprit == p->rank && failure->node)
        ctx_fail(cx, STATUS_FAILED, node_loc(failure->node), "on rank %d: %s", p->rank,
                 failure->cause);
    if (culprit >= 0)
        return world_agree(cx, ws->world, culprit == p->rank ? STATUS_FAILED : STATUS_OK);
    for (int i = 0; outputs && i < p->outputs.n; i++)
        outputs[i] = (Tensor){p->outputs.at[i].type, memory_at(&t->memory, p->outputs.at[i].at)};
    return STATUS_OK;
}

const RankProgram *executor_program(const Executor *e) { return e->program; }

void *executor_file_tile(const Executor *e, int slot, const Node *tile) {
    follow_block(e, slot);
    for (int i = 0; i < e->program->file_buffers.n; i++)
        if (e->program->file_buffers.at[i].node == tile)
            return memory_at(&e->contexts[slot].memory, e->program->file_buffers.at[i].at);
    return NULL;
}

void *executor_address(const Executor *e, Ref ref) {
    return memory_at(&e->contexts[0].memory, ref);
}
