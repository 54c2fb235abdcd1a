#include "driver/session/file_runs.h"

#include "lowering/state/file_tiles.h"

typedef struct {
    FileOrder order;
    Status read;
    const char *failure; /* Of that. */
} Slot;

struct FileRuns {
    Arena *lasting, *brief, *of_reply;
    const World *world;
    const FileHooks *hooks;
    Slot slots[MAX_RUN_SLOTS];

    /* Of the call under way: */
    const Module *lowered;
    Executor *executor;
    int slot;
};

FileRuns *file_runs_new(Arena *a, const World *w, const FileHooks *hooks) {
    FileRuns *f = NEW(a, FileRuns);
    *f = (FileRuns){.lasting = a,
                    .brief = arena_child(a),
                    .of_reply = arena_child(a),
                    .world = w,
                    .hooks = hooks};
    return f;
}

static Status describe_run(const FileRuns *f, bool of_outputs, FileRun *out) {
    Arena *a = f->brief;
    *out = (FileRun){.arena = a, .batch = f->slots[f->slot].order.batch};
    const NodeVec nodes = file_tile_nodes(a, f->lowered);
    for (int i = 0; i < nodes.n; i++) {
        const Node *n = nodes.at[i];
        if ((n->n_in > 0) != of_outputs) continue;
        Type whole = n->out[0]->type;
        const size_t bytes = (size_t)whole.rank * sizeof *whole.dims;
        memcpy(whole.dims, node_attr(n, "whole")->ints, bytes);
        FileTile tile = {.name = node_string(n, "name", ""),
                         .output = of_outputs ? (int)node_int(n, "argument", 0) : -1,
                         .window = window_of_all(&whole)};
        memcpy(tile.window.origin, node_attr(n, "origin")->ints, bytes);
        TRY(dist_like(a, f->lowered, n->out[0], &tile.tensor));
        tile.tensor.data = executor_file_tile(f->executor, f->slot, n);
        PUSH(a, &out->tiles, tile);
    }
    return STATUS_OK;
}

static Status read_tiles(Ctx *cx, void *file_runs) {
    (void)cx;
    const FileRuns *f = file_runs;
    FileRun run;
    TRY(describe_run(f, false, &run));
    return f->hooks->read(f->hooks->user, &run);
}

Status file_runs_begin(FileRuns *f, const Module *lowered, Executor *e, int slot, FileOrder order) {
    Ctx *cx = f->lasting->cx;
    f->lowered = lowered, f->executor = e, f->slot = slot;
    f->slots[slot] = (Slot){.order = order};
    const Status status = ctx_guard(cx, read_tiles, f);
    arena_reset(f->brief);
    if (order.is_first) return world_agree(cx, f->world, status);
    if (status == STATUS_OK) return STATUS_OK;
    f->slots[slot].read = status;
    f->slots[slot].failure = arena_strdup(f->lasting, cx->message);
    executor_vote(e, slot, (Vote){.declines = true});
    return STATUS_OK;
}

static NamedTensors with_tiled(Arena *a, const NamedTensors *others, FileTiles tiles) {
    NamedTensor *all = NEW_ARRAY(a, NamedTensor, others->n + tiles.n);
    int n = others->n;
    EACH_ITEM(const FileTile, t, &tiles) {
        n += !all[t->output].name;
        all[t->output] = (NamedTensor){.name = t->name, .tensor.type = t->window.whole};
    }
    for (int i = 0, next = 0; i < n; i++)
        if (!all[i].name) all[i] = others->at[next++];
    return (NamedTensors){.at = all, .n = n, .capacity = n};
}

Status file_runs_end(FileRuns *f, const Module *lowered, Executor *e, int slot, Status status,
                     NamedTensors *outputs) {
    Ctx *cx = f->lasting->cx;
    const Slot *s = &f->slots[slot];
    f->lowered = lowered, f->executor = e, f->slot = slot;
    if (s->failure) ctx_fail(cx, s->read, NO_LOC, "%s", s->failure);
    TRY(world_agree(cx, f->world, s->read));
    if (status != STATUS_OK || !s->order.is_last) return status;
    FileRun run;
    TRY(describe_run(f, true, &run));
    arena_reset(f->of_reply);
    if (f->world->rank == 0) *outputs = with_tiled(f->of_reply, outputs, run.tiles);
    run.outputs = outputs;
    status = f->hooks->write(f->hooks->user, &run);
    arena_reset(f->brief);
    return status;
}
