/* Types the model for some number of rows, and follows the rows through it. Nothing is run. */
#include "driver/batches/chooser.h"
#include "driver/session/carry.h"
#include "lowering/canonical/cut.h"
#include "lowering/pipeline.h"

static InputUse use_of(const Input *in, Doubtful doubtful) {
    if (!in->doubtful || doubtful == DOUBTFUL_CUT) return in->cut ? INPUT_BY_ROW : INPUT_WHOLE;
    return doubtful == DOUBTFUL_WHOLE ? INPUT_WHOLE : INPUT_UNKNOWN;
}

/* The typed graph's arguments are the inputs that were given, in the same order as ours. */
static void follow_rows(const Chooser *c, Module *typed, Doubtful doubtful, Probe *p) {
    Arena *a = &c->cx->arena;
    const Func *entry = module_main(typed);
    for (int i = 0; i < entry->body.results.n; i++) {
        NamedTensor output = {entry->result_names.at[i], {entry->body.results.at[i]->type}};
        if (!carried_output(c->out->carried, output.name)) PUSH(a, &p->outputs, output);
    }
    p->uses = NEW_ARRAY(a, InputUse, c->inputs.n + 1); /* With the key of random ops. */
    for (int i = 0; i < c->inputs.n; i++) p->uses[i] = use_of(&c->inputs.at[i], doubtful);
    if (!c->out->carried.n) p->function = row_function(typed, p->rows, p->uses);
    arena_reset(&c->cx->scratch);
}

/* The inputs that are cut have only their types. */
static NamedTensors batch_inputs(const Chooser *c, int64_t rows, Doubtful doubtful,
                                 const NamedTensors *state) {
    Arena *a = &c->cx->arena;
    NamedTensors inputs = {0};
    for (const Input *in = c->inputs.at; in && in < c->inputs.at + c->inputs.n; in++) {
        if (!in->cut) continue;
        Type type = with_rows(in->stored.type, rows);
        if (use_of(in, doubtful) == INPUT_WHOLE) type = in->stored.type;
        type.dtype = input_dtype(in->arg, &in->stored);
        PUSH(a, &inputs, ((NamedTensor){in->stored.name, {type}}));
    }
    for (int i = 0; i < c->out->whole.n; i++) PUSH(a, &inputs, c->out->whole.at[i]);
    for (int i = 0; i < state->n; i++) PUSH(a, &inputs, state->at[i]);
    return inputs;
}

Status probe_state(Chooser *c) {
    Arena *a = &c->cx->arena;
    Carry carry = carry_new(a, c->model);
    NamedTensors given = batch_inputs(c, c->out->size, DOUBTFUL_CUT, &c->out->starts);
    TRY(carry_prepare(&carry, c->model, NULL, &given));
    for (int i = 0; i < carry.inputs.n; i++)
        if (carried_input(carry.pairs, carry.inputs.at[i].name))
            PUSH(a, &c->state, carry.inputs.at[i]);
    return STATUS_OK;
}

/* Where data decides a shape, the outputs' types are those for rows of zeros. Every batch is
 * checked against them. */
static Status type_for_zeros(Lowering *l) {
    for (int i = 0; i < l->shapes.inputs.n; i++) {
        Tensor *t = &l->shapes.inputs.at[i].tensor;
        if (t->data) continue;
        const Type type = t->type;
        TRY(tensor_allocate(&l->cx->arena, NO_LOC, &type, t));
        memset(t->data, 0, (size_t)type_bytes(&type));
    }
    return lower_until(l, STAGE_RECOGNITION);
}

static bool any_is_cut(const Chooser *c, StringVec names) {
    for (const Input *in = c->inputs.at; in && in < c->inputs.at + c->inputs.n; in++)
        for (int i = 0; in->cut && i < names.n; i++)
            if (same_text(in->stored.name, names.at[i])) return true;
    return false;
}

/* Ops are not yet fused, since which of them are may depend on the number of rows. */
static Status probe_module(const Chooser *c, Module *copy, int64_t rows, Doubtful doubtful,
                           Probe *out) {
    *out = (Probe){rows};
    NamedTensors inputs = batch_inputs(c, rows, doubtful, &c->state);
    LowerOptions options = *c->model->options;
    options.resident = (Resident){0}; /* State is followed like any other input. */
    Lowering l =
        lowering_start(c->cx, copy, &options, model_shapes(&c->cx->arena, c->model, &inputs));
    TRY(lower_until(&l, STAGE_TYPING));
    Lowering uncut = lowering_copy(&c->cx->arena, &l);
    l.may_cut = may_be_cut(copy, c->model->options);
    TRY(lower_until(&l, STAGE_RECOGNITION));
    if (!l.rest) {
        follow_rows(c, copy, doubtful, out);
        return STATUS_OK;
    }
    TRY(type_for_zeros(&uncut));
    follow_rows(c, uncut.module, doubtful, out);
    if (!any_is_cut(c, uncut.shape_inputs)) return STATUS_OK;
    const Origin *waiting = origin_new(copy, l.rest->loc);
    out->function.dependence =
        (RowDependence){.cause = "the batch's data decides a shape",
                        .node = node_new(copy, &op_leading, waiting, NO_VALUES, NO_ATTRS, 0)};
    return STATUS_OK;
}

Status probe_rows(const Chooser *c, int64_t rows, Doubtful doubtful, Probe *out) {
    return probe_module(c, module_clone(&c->cx->arena, c->model->source), rows, doubtful, out);
}

bool probe_unfixed(const Chooser *c, int64_t rows, Doubtful doubtful, Probe *out) {
    Module *copy = module_clone(&c->cx->arena, c->model->source);
    for (const Input *in = c->inputs.at; in && in < c->inputs.at + c->inputs.n; in++)
        if (in->cut && in->declared > 0)
            module_main(copy)->body.args.at[in->arg->index]->type.dims[0] = DIM_UNKNOWN;
    return probe_module(c, copy, rows, doubtful, out) == STATUS_OK;
}

int first_unlike_output(const Probe *full, const Probe *other) {
    for (int i = 0; i < full->outputs.n; i++) {
        Type expected = with_rows(full->outputs.at[i].tensor.type, other->rows);
        if (expected.rank == 0 || !same_type(&expected, &other->outputs.at[i].tensor.type))
            return i;
    }
    return -1;
}
