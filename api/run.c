/* One run of a session. */
#include "api/agreement.h"
#include "api/private.h"
#include "api/session.h"

typedef struct {
    meshc_session *session;
    const meshc_tensor *given;
    size_t n_given;
    const char *refusal; /* The caller's own. */
    NamedTensors own;    /* This rank's tiles, and the whole inputs that it gives. */
    GivenInputs copies;

    /* On rank 0: */
    const Type *tile_types;
    NamedTensors whole, outputs;
} Run;

static Status take_inputs(Ctx *cx, void *run) {
    Run *r = run;
    meshc_session *s = r->session;
    Arena *a = s->per_call;
    if (r->refusal) return REFUSE(cx, NO_LOC, "%s", r->refusal);
    TRY(require_names(cx, r->given, r->n_given));
    InputTally tally = input_tally_new(a, &s->signature);
    for (size_t i = 0; i < r->n_given; i++) {
        bool is_needed = s->world.rank == 0 || tile_spec_find(s->settings.tiles, r->given[i].name);
        if (!is_needed && !r->given[i].data) continue;
        TRY(admit_input(&tally, &r->given[i], &r->own));
        TRY(results_release_input(a, &s->latest, &r->own.at[r->own.n - 1].tensor));
    }
    return STATUS_OK;
}

/* Rank 0 works out what the whole inputs are, and submits them. */
static Status lead_run(Ctx *cx, void *run) {
    Run *r = run;
    meshc_session *s = r->session;
    TRY(tiles_join(s->per_call, &s->world, s->settings.tiles, r->tile_types, &r->own, &r->whole));
    TRY(signature_check(s->per_call, &s->signature, &r->whole));
    TRY(compare_digests(cx, &r->copies));
    const Reply *reply;
    session_submit(
        s->session,
        (Request){.inputs = r->whole, .runs = 1, .call = s->settings.tiles.n ? "" : NULL});
    TRY(session_wait(s->session, &reply));
    r->outputs = reply->outputs;
    return STATUS_OK;
}

static Status place_tiles(Ctx *cx, void *run) {
    (void)cx;
    Run *r = run;
    meshc_session *s = r->session;
    Results *results = &s->latest;
    TRY(tiles_allocate(results->arena, &s->world, s->settings.tiles, s->session,
                       &results->tensors));
    tiles_attach(s->settings.tiles, s->session, &r->own, &results->tensors);
    return STATUS_OK;
}

static Status place_all_tiles(Ctx *cx, void *run, const void *call) {
    (void)call;
    return world_together(cx, &((Run *)run)->session->world, place_tiles, run);
}

static Status complete_results(Ctx *cx, void *run) {
    (void)cx;
    Run *r = run;
    return results_complete(&r->session->latest, &r->outputs, &r->own);
}

/* One collective tells whether all ranks have their results, and whether all can repeat the run. */
static Status conclude_run(Ctx *cx, Run *r) {
    enum { HAS_FAILED, HAS_RESULTS, CAN_REPEAT };
    meshc_session *s = r->session;
    const Status status = ctx_guard(cx, complete_results, r);
    int outcome = HAS_FAILED;
    if (status == STATUS_OK)
        outcome = repeat_prepare(s, &r->copies, &r->whole) ? CAN_REPEAT : HAS_RESULTS;
    TRY(world_least(cx, &s->world, &outcome));
    s->repeat.is_due = outcome == CAN_REPEAT;
    return outcome == HAS_FAILED ? world_agree(cx, &s->world, status) : STATUS_OK;
}

/* Rank 0 checks what all ranks give, and commands the run. */
static Status run_anew(Ctx *cx, Run *r, Status taken) {
    meshc_session *s = r->session;
    r->copies = (GivenInputs){.world = &s->world,
                              .ports = &s->signature.inputs,
                              .tiles = s->settings.tiles,
                              .own = &r->own};
    CallKind call = gives_copies(&r->copies) ? CALL_RUN_WITH_COPIES : CALL_RUN;
    TRY(vote_on_call(s, taken == STATUS_OK ? call : CALL_RUN_REFUSED, &call));
    if (call == CALL_RUN_REFUSED) return world_agree(cx, &s->world, taken);
    if (call == CALL_RUN_WITH_COPIES) TRY(gather_digests(s->per_call, &r->copies));
    TRY(tiles_gather(s->per_call, &s->world, s->settings.tiles, &r->own, &r->tile_types));
    swap_results(s);
    results_clear(&s->latest);
    TRY(session_lead(s->session, &(Leader){lead_run, place_all_tiles, .user = r}));
    return conclude_run(cx, r);
}

static Status run_once(Ctx *cx, void *run) {
    Run *r = run;
    meshc_session *s = r->session;
    Status taken = ctx_guard(cx, take_inputs, r);
    if (taken != STATUS_OK && s->world.rank != 0)
        ctx_fail(cx, taken, NO_LOC, "on rank %d: %s", s->world.rank, cx->message);
    s->has_results = false;
    Status status = repeat_run(s, taken == STATUS_OK ? &r->own : NULL);
    if (status == STATUS_DIFFERS) status = run_anew(cx, r, taken);
    s->has_results = status == STATUS_OK;
    return status;
}

meshc_status meshc_run(meshc_session *session, const meshc_tensor *inputs, size_t n_inputs) {
    return call_together(session, run_once, &(Run){session, inputs, n_inputs});
}

meshc_status meshc_private_refuse(meshc_session *session, const char *why) {
    return call_together(session, run_once, &(Run){session, .refusal = why});
}

const meshc_tensor *meshc_result(const meshc_session *session, const char *name) {
    return session && session->has_results ? public_tensor_find(&session->latest.published, name)
                                           : NULL;
}

typedef struct {
    meshc_session *session;
    NamedTensors saved;
} Reset;

static Status save_outputs(Ctx *cx, void *reset) {
    (void)cx;
    Reset *r = reset;
    const meshc_session *s = r->session;
    if (!s->repeat.is_due || !s->has_results) return STATUS_OK;
    return results_save(s->per_call, &s->latest, &r->saved);
}

/* The results outlast a reset, so they are put back after the repeat that it declines. */
static Status forget_state(Ctx *cx, void *reset) {
    Reset *r = reset;
    meshc_session *s = r->session;
    const Status saved = ctx_guard(cx, save_outputs, r);
    s->has_results &= saved == STATUS_OK;
    const Status declined = repeat_run(s, NULL);
    results_restore(&s->latest, &r->saved);
    if (declined != STATUS_DIFFERS) return declined;
    TRY(vote_on_call(s, CALL_RESET, &(CallKind){0}));
    TRY(world_agree(cx, &s->world, saved == STATUS_OK ? saved : STATUS_FAILED));
    if (s->world.rank == 0) session_forget_state(s->session);
    return STATUS_OK;
}

meshc_status meshc_reset(meshc_session *session) {
    return call_together(session, forget_state, &(Reset){session});
}
