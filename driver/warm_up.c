#include "driver/warm_up.h"

#include "driver/inputs.h"
#include "driver/search.h"

typedef struct {
    int64_t rows, length; /* For an input's first axis, and for its others. */
} Guess;

/* One row comes first: a split that is chosen for it serves every batch, while one that is chosen
 * for many rows leaves ranks idle on small requests. */
static const Guess guesses[] = {{1, 128}, {1, 8}, {8, 8}, {1, 1}};

typedef struct {
    const Model *model;
    const NamedTensors *samples;
    bool may_guess;
    Guess guess;
    NamedTensors inputs;
    bool guessed, suits; /* Some size was made up; the model takes these shapes. */
    Signature *signature;
    const Compiled *compiled; /* NULL if nothing is loaded. */
} Trial;

/* Gives what the samples leave out a type, and no data. */
static void make_up_inputs(Arena *a, Trial *t) {
    const Module *source = t->model->source;
    LowerOptions options = model_options(a, t->model, t->samples);
    int64_t *sizes = COPY_ARRAY(a, int64_t, symbol_sizes(a, source, &options), source->symbols.n);
    t->inputs = (NamedTensors){0};
    for (int i = 0; i < t->samples->n; i++) PUSH(a, &t->inputs, t->samples->at[i]);
    const ValueVec *args = &module_main(source)->body.args;
    for (int i = 0; i < args->n; i++) {
        if (!input_is_missing(source, args->at[i], t->samples)) continue;
        Type type = args->at[i]->type;
        for (int d = 0; d < type.rank; d++) {
            int symbol = symbol_of_dim(type.dims[d]);
            int64_t *size = symbol >= 0 ? &sizes[symbol] : &type.dims[d];
            t->guessed |= *size < 0;
            if (*size < 0) *size = d == 0 ? t->guess.rows : t->guess.length;
            type.dims[d] = *size;
        }
        PUSH(a, &t->inputs, (NamedTensor){args->at[i]->name, {type}});
    }
}

static Status infer_shapes(Ctx *cx, void *trial) {
    const Trial *t = trial;
    LowerOptions options = model_options(&cx->arena, t->model, &t->inputs);
    return lower_until_split(cx, t->model->source, &options, &(Lowering){0});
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

static Status give_zeros(Arena *a, NamedTensors *inputs) {
    for (int i = 0; i < inputs->n; i++) {
        Tensor *t = &inputs->at[i].tensor;
        if (t->data) continue;
        const Type type = t->type;
        TRY(tensor_allocate(a, NO_LOC, &type, t));
        memset(t->data, 0, (size_t)type_bytes(&type));
    }
    return STATUS_OK;
}

static Status try_guess(Ctx *cx, void *trial) {
    Trial *t = trial;
    if (!t->model) return STATUS_OK;
    make_up_inputs(&cx->arena, t);
    t->suits = (t->may_guess || !t->guessed) && model_suits(cx, t);
    return t->suits ? give_zeros(&cx->arena, &t->inputs) : STATUS_OK;
}

/* A refusal that is the same for all made-up sizes, with values and without, is the model's own. */
static Status depends_on_requests(Ctx *cx, Trial *t, const char *refusal, bool *out) {
    *out = false;
    for (int i = 0; i < t->inputs.n; i++) *out |= !type_is_static(&t->inputs.at[i].tensor.type);
    for (int i = 0; i < 2 * COUNT_OF(guesses) && !*out; i++) {
        t->guess = guesses[i / 2];
        make_up_inputs(&cx->arena, t);
        if (i % 2) TRY(give_zeros(&cx->arena, &t->inputs));
        *out = model_suits(cx, t) || !same_text(cx->message, refusal);
    }
    return STATUS_OK;
}

/* With the sizes that the options fix. */
static Type declared_type(Type type, const int64_t *sizes) {
    for (int d = 0; d < type.rank; d++) {
        int symbol = symbol_of_dim(type.dims[d]);
        if (symbol >= 0 && sizes[symbol] >= 0) type.dims[d] = sizes[symbol];
    }
    return type;
}

/* A lowering tells an output's element type and rank, and its sizes if no request can differ. */
static void complete_outputs(Arena *a, const Compiled *compiled, Signature *s) {
    bool fixed = compiled->shape_inputs.n == 0;
    for (int i = 0; i < s->inputs.n; i++) fixed &= type_is_static(&s->inputs.at[i].type);
    const Func *entry = module_main(compiled->lowered);
    Ports outputs = {0};
    for (int i = 0; i < entry->result_names.n; i++) {
        Port port = {arena_strdup(a, entry->result_names.at[i]), entry->body.results.at[i]->type};
        const Port *declared = port_find(&s->outputs, port.name);
        bool has_dims = declared && declared->type.rank == port.type.rank;
        for (int d = 0; !fixed && d < port.type.rank; d++)
            port.type.dims[d] = has_dims ? declared->type.dims[d] : DIM_UNKNOWN;
        PUSH(a, &outputs, port);
    }
    s->outputs = outputs;
}

static Status describe(Ctx *cx, void *trial) {
    const Trial *t = trial;
    if (!t->model) return STATUS_OK;
    Arena *a = &cx->arena;
    const Module *source = t->model->source;
    const int64_t *sizes = symbol_sizes(a, source, &t->model->options);
    Signature *s = t->signature;
    *s = (Signature){.symbols = source->symbols};
    const ValueVec *args = &module_main(source)->body.args;
    for (int i = 0; i < args->n; i++)
        PUSH(a, &s->inputs,
             (Port){args->at[i]->name, declared_type(args->at[i]->type, sizes),
                    named_tensor_find(&source->defaults, args->at[i]->name) != NULL});

    Lowering l = {cx, module_clone(a, source), &t->model->options};
    TRY(lower_before(&l, "bind-shapes"));
    const Func *entry = module_main(l.module);
    for (int i = 0; i < entry->result_names.n; i++) {
        const char *name = entry->result_names.at[i];
        const NamedTensor *stated = named_tensor_find(&source->stated_outputs, name);
        bool holds = stated && t->model->options.then.n == 0;
        Type type = holds ? stated->tensor.type : entry->body.results.at[i]->type;
        PUSH(a, &s->outputs, (Port){name, declared_type(type, sizes)});
    }
    if (t->compiled) complete_outputs(a, t->compiled, s);
    return STATUS_OK;
}

/* Rank 0's verdict on a model that took none of the guesses. */
static Status excuse(Ctx *cx, void *trial) {
    Trial *t = trial;
    if (!t->model || (t->guessed && !t->may_guess)) return STATUS_OK;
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

Status warm_up(Ctx *cx, const World *w, Session *s, const Model *model, const NamedTensors *samples,
               bool may_guess, Signature *out, bool *loaded) {
    Trial *t = NEW(&cx->arena, Trial); /* The session borrows its inputs. */
    *t = (Trial){w->rank == 0 ? model : NULL, samples, may_guess, .signature = out};
    Status status = STATUS_OK;
    char refusal[MESSAGE_BYTES];
    *loaded = false;
    for (int i = 0; i < COUNT_OF(guesses) && !*loaded && (i == 0 || t->guessed); i++) {
        t->guess = guesses[i];
        TRY(world_together(cx, w, try_guess, t));
        bool facts[] = {t->suits, t->guessed};
        TRY(world_share(cx, w, facts, sizeof facts));
        t->guessed = facts[1];
        if (!facts[0]) continue;
        status = session_prepare(s, w->rank == 0 ? &t->inputs : NULL);
        if (world_is_lost(w) || (status != STATUS_OK && status != STATUS_REFUSED)) return status;
        memcpy(refusal, cx->message, sizeof refusal);
        *loaded = status == STATUS_OK;
    }
    if (status != STATUS_OK) return FAIL(cx, status, NO_LOC, "%s", refusal);
    if (*loaded)
        t->compiled = session_compiled(s);
    else
        TRY(world_together(cx, w, excuse, t));
    return world_together(cx, w, describe, t);
}
