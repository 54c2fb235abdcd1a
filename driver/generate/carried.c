#include "driver/generate/carried.h"

#include <inttypes.h>

#include "driver/inputs.h"
#include "lowering/decoder/decoder.h"
#include "lowering/graph.h"
#include "lowering/state/paged.h"

#define DEFAULT_CARRY PRESENT_PREFIX "*=" PAST_PREFIX "*"

typedef enum { IDS, MASK, POSITIONS, CACHE_POSITIONS, USE_CACHE, N_MADE_INPUTS } MadeInput;

static const char *const made_names[] = {IDS_INPUT, MASK_INPUT, POSITIONS_INPUT,
                                         CACHE_POSITIONS_INPUT, BRANCH_INPUT};

struct CarriedDecoder {
    Arena *step;
    const Module *source;
    const Value *made[N_MADE_INPUTS]; /* NULL where the model has no such input. */
    NamedTensors given, inputs;
    bool has_cache;
    SamplingRoom room;
};

/* ---- The model */

static Status check_inputs(Ctx *cx, const Module *source, CarryPairs cache,
                           const NamedTensors *given) {
    for (int i = 0; i < N_MADE_INPUTS; i++)
        if (named_tensor_find(given, made_names[i]))
            return FAIL(cx, STATUS_USAGE, NO_LOC, "generate makes \"%s\" itself; leave it out",
                        made_names[i]);
    if (!model_input(source, made_names[IDS]))
        return REFUSE(cx, FILE_LOC(source->path),
                      "has no input \"input_ids\", so it is no decoder that generate knows");
    if (model_input(source, STATES_INPUT) && !named_tensor_find(given, STATES_INPUT) &&
        !named_tensor_find(&source->defaults, STATES_INPUT))
        return FAIL(cx, STATUS_USAGE, FILE_LOC(source->path),
                    "takes \"" STATES_INPUT "\"; give its encoder's file with --encoder");
    for (int i = 0; i < cache.n; i++)
        if (named_tensor_find(given, cache.at[i].input))
            return FAIL(cx, STATUS_USAGE, NO_LOC, "generate starts \"%s\" empty; leave it out",
                        cache.at[i].input);
    return STATUS_OK;
}

static Value *add_index(Module *m, Site site, int64_t value) {
    return add_value(m, site, &op_Constant, NO_VALUES, ATTRS(INTS_ATTR("value_ints", &value, 1)),
                     &UNKNOWN_TYPE, NULL);
}

static Value *add_last_position(Module *m, Value *logits) {
    Site site = {.region = main_body(m),
                 .before = NULL,
                 .origin = logits->def ? logits->def->origin : origin_new(m, module_main(m)->loc)};
    const Node *before = site.region->last;
    Value *start = add_index(m, site, -1), *end = add_index(m, site, INT64_MAX);
    Value *last = add_value(m, site, &op_Slice, VALUES(logits, start, end, add_index(m, site, -2)),
                            NO_ATTRS, &UNKNOWN_TYPE, NULL);
    for (Node *n = last->def; n != before; n = n->prev) n->opset = OPSET_NEWEST;
    return last;
}

static Status trim_outputs(Module *m, CarryPairs cache) {
    int logits = 0;
    TRY(keep_logits(m, cache, &logits));
    Value **result = &main_body(m)->results.at[logits];
    *result = add_last_position(m, *result);
    append_sampling(m, logits);
    return STATUS_OK;
}

static bool takes_usual_cache(const Module *source) {
    const ValueVec args = main_body(source)->args;
    for (int i = 0; i < args.n; i++)
        if (after_prefix(args.at[i]->name, PAST_PREFIX)) return true;
    return false;
}

Status find_canonical_decoder(Arena *a, Model *model, const NamedTensors *given, Module **out) {
    LowerOptions request = *model->options;
    request.outputs.n = 0;
    if (!request.carry.n && takes_usual_cache(model->source))
        PUSH(a, &request.carry, DEFAULT_CARRY);
    TRY(model_set_request(a, model, request));
    const CarryPairs cache = model->options->resident.carried;
    TRY(check_inputs(a->cx, model->source, cache, given));
    *out = model->source;
    if (is_canonical_decoder(model->source)) return STATUS_OK;
    Status status = make_canonical_decoder(a, model->source, cache, given, out);
    return status == STATUS_REFUSED ? STATUS_OK : status;
}

Status carried_adapt(Arena *a, Model *model, const NamedTensors *given, CarriedDecoder **out) {
    const CarryPairs cache = model->options->resident.carried;
    CarriedDecoder *d = *out = NEW(a, CarriedDecoder);
    *d = (CarriedDecoder){
        .step = arena_child(a), .source = model->source, .given = *given, .has_cache = cache.n > 0};
    for (int i = 0; i < N_MADE_INPUTS; i++) d->made[i] = model_input(d->source, made_names[i]);
    if (!d->has_cache)
        ctx_notice(a->cx,
                   "the model takes no %s, so each token runs the whole text again; an "
                   "export with a cache is much faster",
                   PAST_PREFIX);
    model->is_edited = true;
    return trim_outputs(model->source, cache);
}

/* ---- The steps */

static int64_t made_element(const Sequence *s, MadeInput input, int64_t index) {
    if (input == IDS) return s->tokens.at[s->n_computed + index];
    if (input == MASK) return 1;
    return input == USE_CACHE ? s->n_computed > 0 : s->n_computed + index;
}

/* One row, with as many axes as the model declares. */
static Status make_input(CarriedDecoder *d, const Sequence *s, int n_fed, MadeInput input) {
    const Value *arg = d->made[input];
    int64_t length = input == USE_CACHE ? 1 : n_fed + (input == MASK ? s->n_computed : 0);
    int usual_rank = input < CACHE_POSITIONS ? 2 : 1;
    Type type = {arg->type.dtype ? arg->type.dtype : DTYPE_I64,
                 arg->type.rank == RANK_UNKNOWN ? usual_rank : arg->type.rank};
    for (int i = 0; i < type.rank; i++) type.dims[i] = i == type.rank - 1 ? length : 1;
    NamedTensor made = {arg->name};
    TRY(tensor_allocate(d->step, NO_LOC, &type, &made.tensor));
    for (int64_t i = 0; i < type_elements(&type); i++) {
        int64_t value = made_element(s, input, i);
        element_set_int(type.dtype, made.tensor.data, i, value);
        if (tensor_int(&made.tensor, i) != value)
            return REFUSE(d->step->cx, FILE_LOC(d->source->path),
                          "the input \"%s\" is %s, which cannot hold %" PRId64, arg->name,
                          dtype_name(type.dtype), value);
    }
    PUSH(d->step, &d->inputs, made);
    return STATUS_OK;
}

static Status run(CarriedDecoder *d, Session *session, Sequence *s, int n_fed,
                  NamedTensors *outputs) {
    arena_reset(d->step);
    d->inputs = (NamedTensors){0};
    for (int i = 0; i < N_MADE_INPUTS; i++)
        if (d->made[i]) TRY(make_input(d, s, n_fed, (MadeInput)i));
    for (int i = 0; i < d->given.n; i++) PUSH(d->step, &d->inputs, d->given.at[i]);
    Questions questions = {.at = &(Question){s, s->tokens.n}, .n = 1};
    add_sampling_inputs(d->step, &d->room, questions, 1, &d->inputs);
    if (s->n_computed == 0) session_forget_state(session);
    return session_run(session, &d->inputs, outputs);
}

/* An export that takes just one token at a time gets the prompt that way too. */
Status carried_step(CarriedDecoder *d, Session *session, Sequences *all) {
    Sequence *s = all->running.n ? all->running.at[0] : sequence_admit(all);
    const Type *ids = &d->made[IDS]->type;
    const bool singly =
        d->has_cache && (ids->rank == 0 || (ids->rank > 0 && ids->dims[ids->rank - 1] == 1));
    const int n_left = s->tokens.n - s->n_computed, n_fed = singly ? 1 : n_left;
    NamedTensors outputs;
    Status status = run(d, session, s, n_fed, &outputs);
    if (status != STATUS_OK) return sequence_fail(all, s, status);
    all->counters.steps++;
    all->counters.computed_tokens += n_fed;
    if (d->has_cache) s->n_computed += n_fed;
    return n_fed == n_left ? sequence_append(all, s, choice_at(&outputs, 0)) : STATUS_OK;
}
