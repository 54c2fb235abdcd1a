/* One run of a session. */
#include "api/session.h"

typedef struct {
    meshc_session *session;
    const meshc_tensor *given;
    size_t n_given;
    Arena *arena;
    NamedTensors *inputs;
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
    r->inputs = NEW(a, NamedTensors);
    TRY(require_names(cx, r->given, r->n_given));
    if (s->world.rank != 0) return STATUS_OK;
    for (size_t i = 0; i < r->n_given; i++) {
        TRY(admit_input(a, &s->signature, &r->given[i], r->inputs));
        TRY(move_out_of_results(a, &s->results, &r->inputs->at[r->inputs->n - 1].tensor));
    }
    return signature_check(a, &s->signature, r->inputs);
}

static Status run_once(Ctx *cx, void *run) {
    Run *r = run;
    meshc_session *s = r->session;
    r->arena = s->per_run[1];
    s->per_run[1] = s->per_run[0];
    s->per_run[0] = r->arena;
    arena_reset(r->arena);

    Status taken = world_together(cx, &s->world, take_inputs, r);
    s->results = (PublicTensors){0};
    TRY(taken);
    TRY(session_prepare(s->session, s->world.rank == 0 ? r->inputs : NULL));
    TRY(session_run(s->session));
    if (s->world.rank == 0) s->results = publish_tensors(r->arena, session_outputs(s->session));
    return STATUS_OK;
}

meshc_status meshc_run(meshc_session *session, const meshc_tensor *inputs, size_t n_inputs) {
    return call_together(session, CALL_RUN, run_once, &(Run){session, inputs, n_inputs});
}

const meshc_tensor *meshc_result(const meshc_session *session, const char *name) {
    return session ? public_tensor_find(&session->results, name) : NULL;
}

static Status forget_state(Ctx *cx, void *session) {
    (void)cx;
    ((meshc_session *)session)->results = (PublicTensors){0};
    return STATUS_OK;
}

meshc_status meshc_reset(meshc_session *session) {
    return call_together(session, CALL_RESET, forget_state, session);
}
