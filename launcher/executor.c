#include "launcher/executor.h"

#include "launcher/backoff.h"
#include "launcher/engine.h"

struct Executor {
    Arena *arena;
    const World *world;
    const RankProgram *program;
    int threads;
    Memory memory;
    Messenger *messenger;
    Devices *devices;
    Engine *engine;
    VEC(const Buffer *) inputs;
};

static Status load(Ctx *cx, void *executor) {
    (void)cx;
    Executor *e = executor;
    const RankProgram *p = e->program;
    for (int id = 0; id < p->buffers.n; id++)
        if (p->buffers.at[id]->kind == BUFFER_INPUT) PUSH(e->arena, &e->inputs, p->buffers.at[id]);
    e->engine = engine_new(e->arena, e->world, p, &e->memory, e->messenger, e->devices, e->threads);
    TRY(messenger_prepare(e->messenger, p, &e->memory));
    return memory_load(e->arena, p, e->threads, &e->memory);
}

Status executor_load(Arena *a, const World *w, const RankProgram *program,
                     const ExecutorOptions *options, Executor **out) {
    Executor *e = *out = NEW(a, Executor);
    *e = (Executor){a, w, program, options->threads};
    TRY(messenger_open(a, w, options->synchronous_sends, &e->messenger));
    TRY(devices_open(a, w, program, &e->memory, e->messenger, options->synchronous_sends,
                     &e->devices));
    return world_agree(a->cx, w, ctx_guard(a->cx, load, e));
}

static Status run(Executor *e, const Tensor *inputs, Tensor *outputs, Record *record) {
    Ctx *cx = e->arena->cx;
    const RankProgram *p = e->program;
    for (int i = 0; i < e->inputs.n; i++)
        e->memory.addresses[e->inputs.at[i]->id] = inputs[e->inputs.at[i]->input].data;
    const Failure *failure = engine_run(e->engine, record);
    /* A failure may cause others downstream, so the earliest in the program is the one to tell. */
    int culprit = -1;
    int precedence = failure->node ? failure->node->order + (failure->secondary << 30) : 0;
    if (!executor_lost_peer(e)) messenger_agree(e->messenger, precedence, &culprit);
    if (executor_lost_peer(e)) return STATUS_FAILED;
    if (culprit == p->rank && failure->node)
        ctx_fail(cx, STATUS_FAILED, node_loc(failure->node), "on rank %d: %s", p->rank,
                 failure->cause);
    if (culprit >= 0)
        return world_agree(cx, e->world, culprit == p->rank ? STATUS_FAILED : STATUS_OK);
    for (int i = 0; outputs && i < p->outputs.n; i++)
        outputs[i] = (Tensor){p->outputs.at[i].type, memory_at(&e->memory, p->outputs.at[i].at)};
    return STATUS_OK;
}

Status executor_run(Executor *e, const Tensor *inputs, Tensor *outputs) {
    return run(e, inputs, outputs, NULL);
}

Status executor_run_recorded(Executor *e, const Tensor *inputs, Tensor *outputs, Arena *a,
                             Record *record) {
    Record own = {arena_try_bulk(a, MAX_EVENTS_PER_RANK * sizeof(Event)),
                  .times = NEW(a, RankTimes)};
    /* Agreeing also starts the ranks' clocks together. */
    TRY(world_agree(a->cx, e->world,
                    own.events ? STATUS_OK : FAIL(a->cx, STATUS_FAILED, NO_LOC, "out of memory")));
    double start = now_seconds();
    TRY(run(e, inputs, outputs, &own));
    own.times->waiting = now_seconds() - start - own.times->compute - own.times->transfer;
    return record_gather(a, e->world, &own, record);
}

bool executor_lost_peer(const Executor *e) { return messenger_is_broken(e->messenger); }

const RankProgram *executor_program(const Executor *e) { return e->program; }

void *executor_address(const Executor *e, Ref ref) { return memory_at(&e->memory, ref); }
