#include "driver/session/warm_up.h"

#include "driver/inputs.h"
#include "driver/model/model_signature.h"
#include "lowering/canonical/guess.h"
#include "lowering/search/search.h"

/* One row comes first: a split that is chosen for it serves every batch, while one that is chosen
 * for many rows leaves ranks idle on small requests. */
static const ShapeGuess guesses[] = {{USUAL_ROWS, USUAL_LENGTH}, {1, 8}, {8, 8}, {1, 1}};

typedef struct {
    const Model *model;
    const NamedTensors *samples;
    bool may_guess;
    ShapeGuess guess;
    NamedTensors inputs;
    bool guessed;             /* Some size was made up. */
    const Compiled *compiled; /* NULL if nothing is loaded. */
} Trial;

/* Gives what the samples leave out a type, and no data. */
static void make_up_inputs(Arena *a, Trial *t) {
    const Module *source = t->model->source;
    Shapes shapes = model_shapes(a, t->model, t->samples);
    int64_t *sizes = COPY_ARRAY(a, int64_t, symbol_sizes(a, source, shapes), source->symbols.n);
    t->inputs = (NamedTensors){0};
    for (int i = 0; i < t->samples->n; i++) PUSH(a, &t->inputs, t->samples->at[i]);
    Text guessed = {.arena = a};
    const ValueVec *args = &module_main(source)->body.args;
    const bool *missing = inputs_missing(a, source, t->samples);
    for (int i = 0; i < args->n; i++) {
        if (!missing[i]) continue;
        Type type = guess_shape(source, args->at[i], t->guess, sizes, &guessed);
        PUSH(a, &t->inputs, (NamedTensor){args->at[i]->name, {type}});
    }
    t->guessed = guessed.length > 0;
}

static Status infer_shapes(Ctx *cx, void *trial) {
    const Trial *t = trial;
    Shapes shapes = model_shapes(&cx->arena, t->model, &t->inputs);
    return lower_until_split(cx, t->model->source, t->model->options, shapes, &(Lowering){0});
}

/* The inputs have no data yet, so a model whose shapes depend on their values does not suit. */
static bool model_suits(Ctx *cx, Trial *t) {
    for (int i = 0; i < t->inputs.n; i++)
        if (!type_is_static(&t->inputs.at[i].tensor.type)) {
            ctx_fail(cx, STATUS_REFUSED, NO_LOC, "the shape of \"%s\" is open",
                     t->inputs.at[i].name);
            return false;
        }
    Ctx probe;
    ctx_init(&probe);
    Status status = ctx_guard(&probe, infer_shapes, t);
    if (status != STATUS_OK && probe.message[0]) memcpy(cx->message, probe.message, MESSAGE_BYTES);
    ctx_destroy(&probe);
    return status == STATUS_OK;
}

/* Tiled inputs get no data, since no rank has the whole of one. */
static Status give_zeros(Arena *a, const Model *m, NamedTensors *inputs) {
    for (int i = 0; i < inputs->n; i++) {
        Tensor *t = &inputs->at[i].tensor;
        if (t->data || tile_spec_find(m->options->resident.tiled, inputs->at[i].name)) continue;
        const Type type = t->type;
        TRY(tensor_allocate(a, NO_LOC, &type, t));
        memset(t->data, 0, (size_t)type_bytes(&type));
    }
    return STATUS_OK;
}

/* If the refusal is the same for all made-up sizes, with values and without, then no request could
 * succeed either. */
static Status depends_on_requests(Ctx *cx, Trial *t, const char *refusal, bool *out) {
    *out = false;
    for (int i = 0; i < t->inputs.n; i++) *out |= !type_is_static(&t->inputs.at[i].tensor.type);
    for (int i = 0; i < 2 * COUNT_OF(guesses) && !*out; i++) {
        t->guess = guesses[i / 2];
        make_up_inputs(&cx->arena, t);
        if (i % 2) TRY(give_zeros(&cx->arena, t->model, &t->inputs));
        *out = model_suits(cx, t) || !same_text(cx->message, refusal);
    }
    return STATUS_OK;
}

static Status lower_for_guess(Ctx *probe, void *trial) {
    Trial *t = trial;
    make_up_inputs(&probe->arena, t);
    if (!model_suits(probe, t)) return STATUS_REFUSED;
    Compiled *compiled = NEW(&probe->arena, Compiled);
    TRY(model_lower(probe, t->model, &t->inputs, NULL, compiled));
    t->compiled = compiled;
    return STATUS_OK;
}

static void destroy_context(void *cx) { ctx_destroy(cx); }

/* If the outputs' types are not declared, it lowers for a guess to learn them, but loads nothing.
 */
static Status describe(Ctx *cx, Trial *t, Signature *out) {
    Arena *brief = arena_child(&cx->arena);
    Ctx *probe = NEW(brief, Ctx);
    ctx_init(probe);
    arena_defer(brief, destroy_context, probe);
    bool must_lower = !t->may_guess && !outputs_are_stated(t->model);
    for (int i = 0; must_lower && !t->compiled && i < COUNT_OF(guesses); i++) {
        t->guess = guesses[i];
        ctx_guard(probe, lower_for_guess, t);
    }
    Status status = model_signature(cx, t->model, t->compiled, out);
    arena_reset(brief);
    return status;
}

/* For a model that took none of the guesses, with the last refusal in the context. */
static Status defer_load(Ctx *cx, Trial *t) {
    if (t->guessed && !t->may_guess) return STATUS_OK;
    const char *refusal = arena_strdup(&cx->arena, cx->message);
    bool is_open = false;
    TRY(depends_on_requests(cx, t, refusal, &is_open));
    if (!is_open) return STATUS_REFUSED;
    ctx_notice(cx,
               "the first request will load the model, since made-up inputs do not suit it (%s); "
               "to load it now, give typical inputs with --input or --inputs",
               refusal);
    return STATUS_OK;
}

Status warm_up(Ctx *cx, Session *s, const Model *model, const NamedTensors *samples, bool may_guess,
               Signature *out) {
    Trial t = {.model = model, .samples = samples, .may_guess = may_guess};
    const char *refusal = NULL;
    for (int i = 0; i < COUNT_OF(guesses) && !t.compiled && (i == 0 || t.guessed); i++) {
        t.guess = guesses[i];
        make_up_inputs(&cx->arena, &t);
        if ((t.guessed && !may_guess) || !model_suits(cx, &t)) continue;
        TRY(give_zeros(&cx->arena, model, &t.inputs));
        Status status = session_load(s, &t.inputs);
        if (status != STATUS_OK && status != STATUS_REFUSED) return status;
        if (status == STATUS_OK) t.compiled = session_compiled(s);
        refusal = arena_strdup(&cx->arena, cx->message);
    }
    if (!t.compiled && refusal) return REFUSE(cx, NO_LOC, "%s", refusal);
    if (!t.compiled) TRY(defer_load(cx, &t));
    return describe(cx, &t, out);
}
