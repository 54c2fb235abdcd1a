/* One run of a session. */
#include "api/private.h"
#include "api/session.h"

typedef struct {
    meshc_session *session;
    const meshc_tensor *given;
    size_t n_given;
    const char *refusal; /* The caller's own. */
    Arena *arena;
    NamedTensors own;       /* This rank's tiles, and on rank 0 the whole inputs too. */
    const Type *tile_types; /* On rank 0, as is `whole`. */
    NamedTensors *whole;
    NamedTensors outputs;
} Run;

static bool overlap(const Tensor *t, const meshc_tensor *result) {
    uintptr_t start = (uintptr_t)t->data, other = (uintptr_t)result->data;
    int64_t bytes =
        dims_product(result->shape, 0, result->n_axes) * dtype_size((DType)result->type);
    return start < other + (uintptr_t)bytes && other < start + (uintptr_t)type_bytes(&t->type);
}

/* The run would overwrite an input that lies in a result of the run before. */
static Status move_out_of_results(Arena *a, const PublicTensors *results, Tensor *t) {
    for (int i = 0; i < results->n; i++) {
        if (!overlap(t, &results->at[i])) continue;
        const Tensor old = *t;
        TRY(tensor_allocate(a, NO_LOC, &old.type, t));
        return tensor_read(&old, 0, type_bytes(&old.type), t->data);
    }
    return STATUS_OK;
}

static Status take_inputs(Ctx *cx, void *run) {
    Run *r = run;
    meshc_session *s = r->session;
    Arena *a = r->arena;
    if (r->refusal) return REFUSE(cx, NO_LOC, "%s", r->refusal);
    TRY(require_names(cx, r->given, r->n_given));
    for (size_t i = 0; i < r->n_given; i++) {
        if (s->world.rank != 0 && !tiling_has_input(&s->tiling, r->given[i].name)) continue;
        TRY(admit_input(a, &s->signature, &r->given[i], &r->own));
        TRY(move_out_of_results(a, &s->results, &r->own.at[r->own.n - 1].tensor));
    }
    return STATUS_OK;
}

/* Rank 0 works out what the whole inputs are. */
static Status check_inputs(Ctx *cx, void *run) {
    (void)cx;
    Run *r = run;
    const meshc_session *s = r->session;
    if (s->world.rank != 0) return STATUS_OK;
    r->whole = NEW(r->arena, NamedTensors); /* The session borrows them. */
    TRY(tiling_join(r->arena, &s->tiling, r->tile_types, &r->own, r->whole));
    return signature_check(r->arena, &s->signature, r->whole);
}

static Status place_tiles(Ctx *cx, void *run) {
    (void)cx;
    Run *r = run;
    return tiling_place(r->arena, &r->session->tiling, r->session->session, &r->own, &r->outputs);
}

static Status run_once(Ctx *cx, void *run) {
    Run *r = run;
    meshc_session *s = r->session;
    r->arena = s->per_run[1];
    s->per_run[1] = s->per_run[0];
    s->per_run[0] = r->arena;
    arena_reset(r->arena);

    Status taken = ctx_guard(cx, take_inputs, r);
    if (taken != STATUS_OK && s->world.rank != 0)
        ctx_fail(cx, taken, NO_LOC, "on rank %d: %s", s->world.rank, cx->message);
    s->results = (PublicTensors){0};
    TRY(world_agree(cx, &s->world, taken));
    TRY(tiling_gather(r->arena, &s->tiling, &r->own, &r->tile_types));
    TRY(world_together(cx, &s->world, check_inputs, r));
    TRY(session_prepare(s->session, r->whole));
    if (s->tiling.any) TRY(world_together(cx, &s->world, place_tiles, r));
    TRY(session_run(s->session));
    const NamedTensors *gathered = session_outputs(s->session);
    for (int i = 0; s->world.rank == 0 && i < gathered->n; i++)
        PUSH(r->arena, &r->outputs, gathered->at[i]);
    s->results = publish_tensors(r->arena, &r->outputs);
    return STATUS_OK;
}

meshc_status meshc_run(meshc_session *session, const meshc_tensor *inputs, size_t n_inputs) {
    return call_together(session, CALL_RUN, run_once, &(Run){session, inputs, n_inputs});
}

meshc_status meshc_private_refuse(meshc_session *session, const char *why) {
    return call_together(session, CALL_RUN, run_once, &(Run){session, .refusal = why});
}

const meshc_tensor *meshc_result(const meshc_session *session, const char *name) {
    return session ? public_tensor_find(&session->results, name) : NULL;
}

static Status forget_state(Ctx *cx, void *session) {
    (void)cx;
    session_forget_state(((meshc_session *)session)->session);
    return STATUS_OK;
}

meshc_status meshc_reset(meshc_session *session) {
    return call_together(session, CALL_RESET, forget_state, session);
}
