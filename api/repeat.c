#include "api/repeat.h"

#include "api/session.h"
#include "ir/by_name.h"
#include "lowering/graph.h"

/* After so many void repeats in a row, none is due until two runs in a row have had one program. */
enum { MAX_VOID_REPEATS = 3 };

static bool data_ends_a_loop(const Module *lowered) {
    for (int f = 0; f < lowered->funcs.n; f++)
        EACH_NESTED_NODE(n, &lowered->funcs.at[f]->body)
            if (node_is(n, &op_while) && !node_is(n->in[0]->def, &op_counted)) return true;
    return false;
}

static NamedTensors without_data(Arena *a, const NamedTensors *tensors) {
    NamedTensors types = {0};
    for (int i = 0; i < tensors->n; i++)
        PUSH(a, &types, (NamedTensor){tensors->at[i].name, {.type = tensors->at[i].tensor.type}});
    return types;
}

typedef struct {
    meshc_session *session;
    const GivenInputs *given;
    const NamedTensors *whole;
} Precedent;

static Status remember_run(Ctx *cx, void *precedent) {
    (void)cx;
    const Precedent *p = precedent;
    meshc_session *s = p->session;
    Arena *a = s->repeat.arena;
    arena_reset(a);
    s->repeat = (Repeat){.compares_first = p->given->has_copies &&
                                           data_ends_a_loop(session_compiled(s->session)->lowered),
                         .n_void = s->repeat.n_void,
                         .program = s->repeat.program,
                         .arena = a,
                         .own = without_data(a, p->given->own),
                         .terms = copy_terms(a, p->given),
                         .whole = without_data(a, p->whole)};
    return results_make_twin(&s->latest, &s->spare);
}

bool repeat_prepare(meshc_session *s, const GivenInputs *given, const NamedTensors *whole) {
    Repeat *r = &s->repeat;
    const Compiled *program = session_compiled(s->session);
    if (r->n_void == MAX_VOID_REPEATS && r->program == program) r->n_void = 0;
    r->program = program;
    return s->world.size > 1 && r->n_void < MAX_VOID_REPEATS && session_may_repeat(s->session) &&
           ctx_guard(&s->cx, remember_run, &(Precedent){s, given, whole}) == STATUS_OK;
}

static Vote vote_with(meshc_session *s, const NamedTensors *own) {
    Repeat *r = &s->repeat;
    const Vote against = {.declines = true};
    if (!own || own->n != r->own.n) return against;
    Vote vote = {0};
    for (int i = 0, next = 0; i < own->n; i++) {
        const Tensor *now = &own->at[i].tensor;
        const NamedTensor *before = tensor_find_next(&r->own, own->at[i].name, &next);
        if (!before || !same_type(&before->tensor.type, &now->type)) return against;
        vote.checksum += copy_checksum(r->terms[before - r->own.at], now);
    }
    for (int i = 0, next = 0; i < r->whole.n; i++) {
        NamedTensor *input = &r->whole.at[i];
        if (!tile_spec_find(s->settings.tiles, input->name))
            input->tensor = tensor_find_next(own, input->name, &next)->tensor;
    }
    return session_prepare_repeat(s->session, &r->whole) ? vote : against;
}

static Status try_repeat(meshc_session *s, const NamedTensors *own) {
    Vote vote = vote_with(s, own);
    if (s->repeat.compares_first) {
        TRY(world_sum(&s->cx, &s->world, &vote.checksum));
        if (vote.checksum) return STATUS_DIFFERS;
    }
    tiles_attach(s->settings.tiles, s->session, vote.declines ? &s->repeat.own : own,
                 &s->spare.tensors);
    NamedTensors whole;
    TRY(session_repeat(s->session, vote, &whole));
    results_refresh(&s->spare, &whole);
    swap_results(s);
    return STATUS_OK;
}

Status repeat_run(meshc_session *s, const NamedTensors *own) {
    Repeat *r = &s->repeat;
    if (!r->is_due) return STATUS_DIFFERS;
    const Status status = try_repeat(s, own);
    r->is_due = status != STATUS_DIFFERS;
    r->n_void = r->is_due ? 0 : r->n_void + 1;
    return status;
}
