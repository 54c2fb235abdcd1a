/* A worker pool for the Python module. */
#include <stdlib.h>

#include "api/modes.h"
#include "api/private.h"
#include "api/session.h"
#include "api/status.h"
#include "driver/workers/pool.h"

struct meshc_request {
    Ctx cx;
    meshc_session *owner;
    const meshc_tensor *inputs;
    size_t n_inputs;
    bool afresh;
    Ticket *ticket;
    PublicTensors results;
};

typedef struct {
    meshc_session *session;
    const char *program, *const *words;
} Start;

static Status start(Ctx *cx, void *argument) {
    const Start *how = argument;
    meshc_session *s = how->session;
    s->notices = notices_new(&cx->arena);
    PoolOptions options = {.program = how->program, .on_notice = notices_add, .user = s->notices};
    PUSH(&cx->arena, &options.words, "--no-guess"); /* The first run chooses the split. */
    for (const char *const *word = how->words; *word; word++)
        PUSH(&cx->arena, &options.words, *word);
    s->pool = pool_new(&cx->arena, &options);
    return pool_start(cx, s->pool);
}

meshc_status meshc_private_start(const char *program, const char *const *words,
                                 meshc_session **out) {
    meshc_session *s = *out = calloc(1, sizeof *s);
    if (!s) return fail_early(MESHC_FAILED, "out of memory");
    ctx_init(&s->cx);
    s->world.size = 1;
    return conclude(&s->cx, ctx_guard(&s->cx, start, &(Start){s, program, words}), false);
}

static bool ranks_are_lost(const meshc_session *s, Status status) {
    return status == STATUS_FAILED && pool_wait(s->pool, 0) == POOL_DOWN;
}

static Status read_signature(Ctx *cx, void *session) {
    meshc_session *s = session;
    TRY(pool_check(cx, s->pool));
    TRY(pool_signature(&cx->arena, s->pool, &s->signature));
    publish_signature(s);
    return STATUS_OK;
}

meshc_status meshc_private_await_start(meshc_session *session, int timeout_ms, int *done) {
    Ctx *cx = &session->cx;
    *done = pool_wait(session->pool, timeout_ms) != POOL_STARTING;
    Status status = *done ? ctx_guard(cx, read_signature, session) : STATUS_OK;
    /* The caller gets no session to ask for notices, and they may tell why it did not start. */
    bool lost = ranks_are_lost(session, status);
    for (size_t i = 0; status != STATUS_OK && meshc_notice(session, i); i++)
        ctx_fail(cx, status, NO_LOC, "%s\n%s", cx->message, meshc_notice(session, i));
    return conclude(cx, status, lost);
}

static Status submit(Ctx *cx, void *request) {
    meshc_request *r = request;
    const Signature *signature = &r->owner->signature;
    NamedTensors inputs = {0};
    TRY(require_names(cx, r->inputs, r->n_inputs));
    InputTally tally = input_tally_new(&cx->scratch, signature);
    for (size_t i = 0; i < r->n_inputs; i++) TRY(admit_input(&tally, &r->inputs[i], &inputs));
    TRY(signature_check(&cx->scratch, signature, &inputs));
    TRY(pool_submit(&cx->arena, r->owner->pool, &inputs, r->afresh, &r->ticket));
    arena_reset(&cx->scratch);
    return STATUS_OK;
}

meshc_status meshc_private_submit(meshc_session *session, const meshc_tensor *inputs,
                                  size_t n_inputs, int afresh, meshc_request **out) {
    meshc_request *r = malloc(sizeof *r);
    if (!r) return fail_early(MESHC_FAILED, "out of memory");
    *r =
        (meshc_request){.owner = session, .inputs = inputs, .n_inputs = n_inputs, .afresh = afresh};
    ctx_init(&r->cx);
    r->cx.on_notice = notices_add;
    r->cx.user = session->notices;
    ThreadModes callers = modes_set_aside();
    Status status = ctx_guard(&r->cx, submit, r);
    modes_restore(&callers);
    meshc_status result = conclude(&r->cx, status, ranks_are_lost(session, status));
    if (result == MESHC_OK)
        *out = r;
    else
        meshc_private_release(r);
    return result;
}

static Status collect(Ctx *cx, void *request) {
    meshc_request *r = request;
    NamedTensors outputs;
    TRY(pool_collect(r->owner->pool, r->ticket, &outputs));
    r->results = publish_tensors(&cx->arena, &outputs);
    return STATUS_OK;
}

meshc_status meshc_private_await_run(meshc_request *request, int timeout_ms, int *done) {
    *done = pool_poll(request->owner->pool, request->ticket, timeout_ms);
    if (!*done) return MESHC_OK;
    Status status = ctx_guard(&request->cx, collect, request);
    return conclude(&request->cx, status, ticket_fault(request->ticket) == FAULT_RANKS_LOST);
}

meshc_status meshc_private_read(meshc_request *request, void *to, size_t size, int timeout_ms,
                                int64_t *n_read) {
    if (pool_read(request->owner->pool, request->ticket, to, size, timeout_ms, n_read))
        return MESHC_OK;
    int done;
    return meshc_private_await_run(request, 0, &done);
}

void meshc_private_await_end(meshc_request *request, int timeout_ms) {
    pool_poll(request->owner->pool, request->ticket, timeout_ms);
}

void meshc_private_cancel(meshc_request *request) {
    pool_cancel(request->owner->pool, request->ticket);
}

int meshc_private_is_up(meshc_session *session) { return pool_wait(session->pool, 0) == POOL_UP; }

void meshc_private_standing(meshc_session *session, int *n_ranks, int *n_restarts) {
    const PoolStanding standing = pool_standing(session->pool);
    *n_ranks = standing.n_ranks;
    *n_restarts = standing.n_restarts;
}

const meshc_tensor *meshc_private_result(const meshc_request *request, const char *name) {
    return public_tensor_find(&request->results, name);
}

void meshc_private_release(meshc_request *request) {
    ctx_destroy(&request->cx);
    free(request);
}

void meshc_private_stop(meshc_session *session) {
    if (session->pool) pool_stop(session->pool);
}
