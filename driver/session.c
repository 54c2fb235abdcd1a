#include "driver/session.h"

#include "driver/stream.h"

struct Session {
    Ctx *cx;
    const World *world;
    Lowerings *lowerings;
    Orders *orders; /* NULL until the first stream. */
    Arena *lasting, *recording;
};

Session *session_new(Arena *a, const World *w, const Model *model, const ExecutorOptions *options) {
    Session *s = NEW(a, Session);
    *s = (Session){a->cx, w, lowerings_new(a, w, model, options), NULL, a, arena_child(a)};
    return s;
}

Status session_prepare(Session *s, const NamedTensors *inputs) {
    bool leads = s->world->rank == 0;
    int slot = leads ? lowerings_find(s->lowerings, inputs, FOR_ONE_RUN) : -1;
    TRY(world_share(s->cx, s->world, &slot, sizeof slot));
    if (slot < 0) {
        Status compiled = leads ? lowerings_compile(s->lowerings, inputs) : STATUS_OK;
        TRY(world_agree(s->cx, s->world, compiled));
        TRY(lowerings_load(s->lowerings, FOR_ONE_RUN, &slot));
    }
    lowerings_use(s->lowerings, slot, inputs);
    return STATUS_OK;
}

Status session_run(Session *s) {
    Loaded *l = lowerings_latest(s->lowerings);
    return executor_run(l->executor, l->arguments, l->results);
}

Status session_run_recorded(Session *s, Record *record) {
    Loaded *l = lowerings_latest(s->lowerings);
    arena_reset(s->recording);
    return executor_run_recorded(l->executor, l->arguments, l->results, s->recording, record);
}

Status session_stream(Session *s, const Feed *feed) {
    if (!s->orders) TRY(orders_open(s->lasting, s->world, &s->orders));
    return stream_run(s->cx, s->world, s->lowerings, s->orders, feed);
}

const NamedTensors *session_outputs(const Session *s) {
    return loaded_outputs(lowerings_latest(s->lowerings));
}

const Compiled *session_compiled(const Session *s) {
    Loaded *l = lowerings_latest(s->lowerings);
    return l ? &l->compiled : NULL;
}

Executor *session_executor(const Session *s) { return lowerings_latest(s->lowerings)->executor; }
