/* The first op that differs is run again on one rank, on the operands that it had in the
 * distributed run: first as they were, then with their last bits shaken. That measures how much
 * of the difference rounding can explain, for this op and these numbers. */
#include "driver/check/diagnose.h"

#include <math.h>

#include "base/random.h"
#include "driver/model/serialise.h"
#include "ops/registry.h"

/* A long sum rounds at every step, so its terms are shaken by more than one rounding. Those of
 * 16-bit floats are kept in f32, and round once. */
enum { SHAKES = 8, SHAKEN_ULPS = 32, SHAKEN_HALF_ULPS = 2 };

static const World lone = {.size = 1};

/* What such a region computes depends on how many devices run it. */
static Status refuse_manual_regions(const Module *m) {
    bool spread = false;
    for (int i = 0; i < m->meshes.n; i++) spread |= m->meshes.at[i]->n_devices > 1;
    for (int f = 0; spread && f < m->funcs.n; f++)
        EACH_NESTED_NODE(n, &m->funcs.at[f]->body)
            if (node_is(n, &op_manual))
                return REFUSE_NODE(m->cx, n,
                                   "is written for its devices, so one rank cannot stand in for "
                                   "them; give the right outputs with --expect FILE");
    return STATUS_OK;
}

Status model_on_one_rank(Ctx *cx, const Model *m, Model *out) {
    *out = (Model){0};
    LowerOptions options = {.threads = rank_threads(m->options, 0),
                            .outputs = m->options->outputs,
                            .grad = m->options->grad,
                            .loss = m->options->loss,
                            .dims = m->options->dims,
                            .quantize = m->options->quantize,
                            .activations = m->options->activations,
                            .microbatches = 1,
                            .no_auto_fork = true};
    SerialisedModule copy;
    TRY(module_serialise(&cx->arena, &lone, m->source, &copy));
    TRY(module_deserialise(cx, &lone, copy, &out->source));
    TRY(refuse_manual_regions(out->source));
    out->source->assignment.n = 0;
    for (int i = 0; i < out->source->meshes.n; i++) {
        Mesh *mesh = out->source->meshes.at[i], *single;
        for (int d = 0; d < mesh->n_dims; d++) mesh->dims[d].size = 1;
        TRY(mesh_new(&cx->arena, mesh->loc, mesh->name, mesh->dims, mesh->n_dims, (int64_t[]){0}, 1,
                     &single));
        single->index = mesh->index;
        *mesh = *single;
    }
    return model_set_request(&cx->arena, out, options);
}

typedef struct {
    Ctx *cx;
    const ExecutorOptions *options;
    const NamedTensors *inputs, *values;
    Tolerance tolerance;
    Model alone;
    Progress progress;
} Inquiry;

static bool is_repeated(const NamedTensors *values, const char *name) {
    int count = 0;
    for (int i = 0; name && i < values->n; i++) count += same_text(values->at[i].name, name);
    return count > 1;
}

static Node *definition(const Module *m, const char *name) {
    EACH_NESTED_NODE(n, &module_main(m)->body)
        for (int i = 0; i < n->n_out; i++)
            if (n->out[i]->name && same_text(n->out[i]->name, name)) return n;
    return NULL;
}

/* Turns the node's float operands into new inputs of the model, with their distributed values. */
static void cut_off_operands(Inquiry *q, Node *n, NamedTensors *inputs) {
    Module *m = q->alone.source;
    for (int i = 0; i < n->n_in; i++) {
        const char *name = n->in[i] ? n->in[i]->name : NULL;
        const NamedTensor *had = name ? named_tensor_find(q->values, name) : NULL;
        if (name && !had) had = named_tensor_find(q->inputs, name);
        if (!had || !dtype_is_float(had->tensor.type.dtype)) continue;
        NamedTensor input = {arena_printf(m->arena, "operand %d under check", i), had->tensor};
        n->in[i] = region_add_arg(m, &module_main(m)->body, &input.tensor.type, input.name);
        PUSH(m->arena, inputs, input);
    }
}

static Status shake(Arena *a, Tensor *t, uint64_t *seed) {
    TRY(copy_tensor(a, t, t));
    int ulps = dtype_size(t->type.dtype) == 2 ? SHAKEN_HALF_ULPS : SHAKEN_ULPS;
    double amplitude = ulps * dtype_epsilon(t->type.dtype);
    for (int64_t i = 0, n = type_elements(&t->type); i < n; i++) {
        double step = (double)(random_next(seed) % 3) - 1;
        element_set_double(t->type.dtype, t->data, i, tensor_double(t, i) * (1 + step * amplitude));
    }
    return STATUS_OK;
}

static Status evaluate(Inquiry *q, Session *s, const NamedTensors *inputs, const char *name,
                       Tensor *out) {
    NamedTensors outputs;
    TRY(session_run(s, inputs, &outputs));
    *out = named_tensor_find(&outputs, name)->tensor;
    ctx_advance(q->cx, &q->progress, 1);
    return STATUS_OK;
}

/* The most that shaking the inputs from `first_operand` on moves the value from `calm`. */
static Status measure_noise(Inquiry *q, Session *s, const NamedTensors *inputs, int first_operand,
                            const NamedTensor *calm, double *noise) {
    Arena *trial = arena_child(&q->cx->arena);
    uint64_t seed = 0;
    *noise = 0;
    for (int round = 0; round < SHAKES; round++) {
        NamedTensors shaken = {COPY_ARRAY(trial, NamedTensor, inputs->at, inputs->n), inputs->n};
        for (int i = first_operand; i < shaken.n; i++)
            TRY(shake(trial, &shaken.at[i].tensor, &seed));
        Tensor result;
        TRY(evaluate(q, s, &shaken, calm->name, &result));
        *noise = fmax(*noise, compare_tensors(&result, &calm->tensor, q->tolerance).largest);
        arena_reset(trial);
    }
    return STATUS_OK;
}

/* One that gives just the values that match `glob`, and no gradients. */
static Status session_for(Arena *a, const Inquiry *q, const char *glob, Session **out) {
    Model model = q->alone;
    LowerOptions o = *model.options;
    o.loss = NULL;
    o.outputs = o.grad = (StringVec){0};
    PUSH(a, &o.outputs, glob);
    TRY(model_set_request(a, &model, o));
    *out = session_new(a, &lone, &model, q->options);
    return STATUS_OK;
}

static Status find_cause(Inquiry *q, Node *n, const NamedTensor *value, Cause *cause) {
    Arena *a = &q->cx->arena;
    NamedTensors inputs = {0};
    for (int i = 0; i < q->inputs->n; i++) PUSH(a, &inputs, q->inputs->at[i]);
    *cause = CAUSE_UNKNOWN;
    if (n->n_regions || node_is(n, &op_call)) return STATUS_OK;
    for (int i = 0; i < n->n_in; i++)
        if (n->in[i] && is_repeated(q->values, n->in[i]->name)) return STATUS_OK;
    cut_off_operands(q, n, &inputs);
    if (inputs.n == q->inputs->n && n->n_in == 0) return STATUS_OK;

    Session *s = NULL;
    TRY(session_for(a, q, value->name, &s));
    NamedTensor calm = {.name = value->name};
    TRY(evaluate(q, s, &inputs, calm.name, &calm.tensor));
    TRY(copy_tensor(a, &calm.tensor, &calm.tensor));
    Difference rest = compare_tensors(&value->tensor, &calm.tensor, q->tolerance);
    if (!differs(rest)) {
        *cause = CAUSE_INHERITED;
        return STATUS_OK;
    }
    double noise;
    TRY(measure_noise(q, s, &inputs, q->inputs->n, &calm, &noise));
    bool explained = !rest.other_shape && rest.largest <= 2 * noise;
    *cause = explained ? CAUSE_ROUNDING : CAUSE_FAULT;
    return STATUS_OK;
}

/* Sets `first` unless no value differs. */
static Status find_first(Inquiry *q, const NamedTensor **first, Diagnosis *out) {
    Arena *work = arena_child(&q->cx->arena);
    Session *s = NULL;
    TRY(session_for(work, q, "*", &s));
    NamedTensors *expected = NEW(work, NamedTensors);
    TRY(session_run(s, q->inputs, expected));
    ctx_advance(q->cx, &q->progress, 1);
    /* Names may repeat, but both runs list their values in the program's order. */
    Map by_name = {0};
    for (int i = expected->n - 1; i >= 0; i--) {
        void **slot = map_slot_name(work, &by_name, expected->at[i].name);
        if (!*slot) *slot = NEW(work, IntVec);
        PUSH(work, (IntVec *)*slot, i);
    }
    for (int i = 0; i < q->values->n && !*first; i++) {
        const NamedTensor *value = &q->values->at[i];
        IntVec *namesakes = map_get_name(&by_name, value->name);
        if (!namesakes || !namesakes->n) continue;
        const Tensor *wanted = &expected->at[namesakes->at[--namesakes->n]].tensor;
        Difference d = compare_tensors(&value->tensor, wanted, q->tolerance);
        if (!differs(d)) continue;
        *first = value;
        out->difference = difference_text(&q->cx->arena, &value->tensor, wanted, d);
    }
    arena_reset(work);
    return STATUS_OK;
}

static Status inquire(Inquiry *q, Diagnosis *out) {
    const NamedTensor *first = NULL;
    TRY(find_first(q, &first, out));
    if (!first) return STATUS_OK;
    out->value = arena_strdup(&q->cx->arena, first->name);
    Node *n = definition(q->alone.source, first->name);
    if (!n || is_repeated(q->values, first->name)) return STATUS_OK;
    out->loc = node_loc(n);
    if (!out->loc.op) out->loc.op = n->op->name;
    return find_cause(q, n, first, &out->cause);
}

Status diagnose(Ctx *cx, const Model *m, const ExecutorOptions *options, const NamedTensors *inputs,
                const NamedTensors *values, Tolerance tolerance, Diagnosis *out) {
    *out = (Diagnosis){.loc = FILE_LOC(m->source->path), .cause = CAUSE_UNKNOWN};
    Inquiry q = {.cx = cx,
                 .options = options,
                 .inputs = inputs,
                 .values = values,
                 .tolerance = tolerance,
                 .progress = {"Tracing the difference", "runs", 0, 2 + SHAKES}};
    TRY(model_on_one_rank(cx, m, &q.alone));
    ctx_progress(cx, q.progress);
    TRY(inquire(&q, out));
    ctx_finish(cx, q.progress);
    return STATUS_OK;
}
