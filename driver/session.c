#include "driver/session.h"

#include "driver/inputs.h"
#include "driver/parcel.h"

/* One lowering, and all that is loaded for it. */
typedef struct {
    Compiled compiled;         /* On other ranks than 0, only `lowered` is set. */
    NamedTensors shape_values; /* Copies of the inputs that decided shapes. */
    Parcel parcel;
    RankProgram *program;
    Executor *executor; /* NULL until everything is loaded. */
    Tensor *arguments, *results;
    NamedTensors outputs;
    Arena *recording;
    Record *record; /* Set for the run that is to be recorded. */
} Loaded;

struct Session {
    Ctx *caller;
    const World *world;
    ExecutorOptions options;
    Model model; /* A copy, in which the first lowering pins the split. */
    const NamedTensors *inputs;
    Status (*step)(Ctx *, void *); /* The collective one under way. */

    /* A lowering has a context of its own, so that the next one frees it. */
    Ctx own;
    Loaded loaded;
};

static void unload(void *session) {
    Session *s = session;
    ctx_destroy(&s->own);
    s->loaded = (Loaded){0};
}

Session *session_new(Arena *a, const World *w, const Model *model, const ExecutorOptions *options) {
    Session *s = NEW(a, Session);
    *s = (Session){.caller = a->cx, .world = w, .options = *options};
    if (model) s->model = *model;
    s->model.options.n_ranks = w->size;
    ctx_init(&s->own);
    s->own.on_notice = a->cx->on_notice;
    s->own.on_progress = a->cx->on_progress;
    s->own.user = a->cx->user;
    arena_defer(a, unload, s);
    return s;
}

/* Runs `body` in the session's own context, as if that were the caller's. The model's files
 * report to the caller's context directly. */
static Status inside(Session *s, Status (*body)(Ctx *, void *)) {
    s->own.message[0] = '\0';
    s->own.allocations_left = s->caller->allocations_left;
    Status status = ctx_guard(&s->own, body, s);
    s->caller->allocations_left = s->own.allocations_left;
    if (status != STATUS_OK && s->own.message[0])
        memcpy(s->caller->message, s->own.message, MESSAGE_BYTES);
    return status;
}

static Status take_collective_step(Ctx *cx, void *session) {
    Session *s = session;
    Status status = s->step(cx, s);
    s->step = NULL;
    return status;
}

/* For a body that is itself collective: a jump out of it leaves the other ranks waiting. */
static Status inside_collective(Session *s, Status (*body)(Ctx *, void *)) {
    s->step = body;
    Status status = inside(s, take_collective_step);
    if (s->step || (s->loaded.executor && executor_lost_peer(s->loaded.executor)))
        world_lose(s->world);
    return status;
}

/* For a body that each rank runs by itself. */
static Status inside_together(Session *s, Status (*body)(Ctx *, void *)) {
    return world_agree(s->caller, s->world, inside(s, body));
}

static bool still_fits(const Session *s) {
    const Loaded *l = &s->loaded;
    if (!l->executor || !inputs_fit(l->compiled.lowered, s->inputs)) return false;
    for (int i = 0; i < l->shape_values.n; i++) {
        const Tensor *old = &l->shape_values.at[i].tensor;
        const Tensor *now = &named_tensor_find(s->inputs, l->shape_values.at[i].name)->tensor;
        if (memcmp(old->data, now->data, (size_t)type_bytes(&old->type)) != 0) return false;
    }
    return true;
}

static void remember_shape_values(Arena *a, const NamedTensors *inputs, Loaded *l) {
    for (int i = 0; i < l->compiled.shape_inputs.n; i++) {
        const NamedTensor *input = named_tensor_find(inputs, l->compiled.shape_inputs.at[i]);
        if (!input) continue; /* Its default decided. */
        NamedTensor copy = {arena_strdup(a, input->name), input->tensor};
        copy.tensor.data = COPY_ARRAY(a, char, copy.tensor.data, type_bytes(&copy.tensor.type));
        PUSH(a, &l->shape_values, copy);
    }
}

static void make_room_for_results(Arena *a, Loaded *l) {
    const Func *entry = module_main(l->compiled.lowered);
    l->arguments = NEW_ARRAY(a, Tensor, entry->body.args.n);
    l->results = NEW_ARRAY(a, Tensor, entry->result_names.n);
    for (int i = 0; i < entry->result_names.n; i++)
        PUSH(a, &l->outputs, (NamedTensor){.name = entry->result_names.at[i]});
}

/* Other hosts read their own copies, and a stale one must not give a wrong answer. */
static Status checksum_files(const Module *m) {
    for (int f = 0; f < m->funcs.n; f++)
        EACH_NESTED_NODE(n, &m->funcs.at[f]->body)
            for (int i = 0; i < n->n_attrs; i++)
                if (n->attrs[i].kind == ATTR_TENSOR && n->attrs[i].tensor->file)
                    TRY(data_file_add_checksums(n->attrs[i].tensor->file));
    return STATUS_OK;
}

static Status lower_on_rank_0(Ctx *cx, void *session) {
    Session *s = session;
    if (s->world->rank != 0) return STATUS_OK;
    Loaded *l = &s->loaded;
    TRY(inputs_require_all(&cx->arena, s->model.source, s->inputs));
    TRY(model_lower(cx, &s->model, s->inputs, &l->compiled));
    s->model.options.split = l->compiled.strategy;
    remember_shape_values(&cx->arena, s->inputs, l);
    make_room_for_results(&cx->arena, l);
    if (s->world->several_hosts) TRY(checksum_files(l->compiled.lowered));
    if (s->world->size > 1) l->parcel = parcel_pack(&cx->arena, l->compiled.lowered);
    return STATUS_OK;
}

static Status send_parcel(Ctx *cx, void *session) {
    Session *s = session;
    return world_broadcast(&cx->arena, s->world, &s->loaded.parcel.data, &s->loaded.parcel.bytes);
}

/* Rank 0 unpacks too, so that all ranks bind the very same module. */
static Status bind_own_part(Ctx *cx, void *session) {
    Session *s = session;
    Loaded *l = &s->loaded;
    if (s->world->size > 1) TRY(parcel_unpack(cx, l->parcel, &l->compiled.lowered));
    Target *target = NEW(&cx->arena, Target);
    target->threads = s->options.threads;
    target->tuning = s->options.tuning;
    return bind_rank(&cx->arena, l->compiled.lowered, s->world->rank, target, &l->program);
}

static Status load_own_part(Ctx *cx, void *session) {
    Session *s = session;
    Executor *executor;
    TRY(executor_load(&cx->arena, s->world, s->loaded.program, &s->options, &executor));
    s->loaded.executor = executor;
    return STATUS_OK;
}

static Status reload(Session *s) {
    unload(s);
    TRY(inside_together(s, lower_on_rank_0));
    TRY(inside_collective(s, send_parcel));
    TRY(inside_together(s, bind_own_part));
    return inside_collective(s, load_own_part);
}

Status session_prepare(Session *s, const NamedTensors *inputs) {
    s->inputs = inputs;
    bool ready = s->world->rank == 0 && still_fits(s);
    TRY(world_share(s->caller, s->world, &ready, sizeof ready));
    if (!ready) TRY(reload(s));
    if (s->world->rank != 0) return STATUS_OK;
    const ValueVec *args = &module_main(s->loaded.compiled.lowered)->body.args;
    for (int i = 0; i < args->n; i++)
        s->loaded.arguments[i] = named_tensor_find(inputs, args->at[i]->name)->tensor;
    return STATUS_OK;
}

static Status run(Ctx *cx, void *session) {
    Loaded *l = &((Session *)session)->loaded;
    Record *record = l->record;
    l->record = NULL;
    if (record && !l->recording) l->recording = arena_child(&cx->arena);
    if (record) arena_reset(l->recording);
    TRY(record ? executor_run_recorded(l->executor, l->arguments, l->results, l->recording, record)
               : executor_run(l->executor, l->arguments, l->results));
    for (int i = 0; i < l->outputs.n; i++) l->outputs.at[i].tensor = l->results[i];
    return STATUS_OK;
}

Status session_run(Session *s) { return inside_collective(s, run); }

Status session_run_recorded(Session *s, Record *record) {
    s->loaded.record = record;
    return session_run(s);
}

Status session_stream(Session *s, const Feed *feed) {
    for (bool leads = s->world->rank == 0;;) {
        Request request = {0};
        Offer offer = OFFER_NOTHING_YET;
        while (leads && offer == OFFER_NOTHING_YET) offer = feed->next(feed->user, true, &request);
        TRY(world_share(s->caller, s->world, &offer, sizeof offer));
        if (offer == OFFER_END) return STATUS_OK;
        Status status = session_prepare(s, &request.inputs);
        if (status == STATUS_OK) status = session_run(s);
        if (world_is_lost(s->world)) return status;
        const NamedTensors *outputs = status == STATUS_OK ? session_outputs(s) : NULL;
        status = leads ? feed->done(feed->user, &request, status, outputs) : STATUS_OK;
        TRY(world_agree(s->caller, s->world, status));
    }
}

const NamedTensors *session_outputs(const Session *s) { return &s->loaded.outputs; }

const Compiled *session_compiled(const Session *s) { return &s->loaded.compiled; }

Executor *session_executor(const Session *s) { return s->loaded.executor; }
