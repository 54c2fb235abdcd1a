#include "driver/model/model_signature.h"

#include "driver/inputs.h"
#include "lowering/pipeline.h"

bool outputs_are_stated(const Model *m) {
    const LowerOptions *o = m->options;
    return m->source->stated_outputs.n && !o->then.n && !o->outputs.n && !o->grad.n;
}

/* With the sizes that the options fix. */
static Type declared_type(Type type, const int64_t *sizes) {
    for (int d = 0; d < type.rank; d++) {
        int symbol = symbol_of_dim(type.dims[d]);
        if (symbol >= 0 && sizes[symbol] >= 0) type.dims[d] = sizes[symbol];
    }
    return type;
}

static Status declare_outputs(Ctx *cx, const Model *m, const int64_t *sizes, Ports *out) {
    Lowering l = lowering_start(cx, module_clone(&cx->arena, m->source), m->options, (Shapes){0});
    TRY(lower_until(&l, STAGE_TYPING));
    const Func *entry = module_main(l.module);
    for (int i = 0; i < entry->result_names.n; i++) {
        const char *name = entry->result_names.at[i];
        const NamedTensor *stated = named_tensor_find(&m->source->stated_outputs, name);
        bool holds = stated && m->options->then.n == 0;
        Type type = holds ? stated->tensor.type : entry->body.results.at[i]->type;
        PUSH(&cx->arena, out, (Port){name, declared_type(type, sizes)});
    }
    return STATUS_OK;
}

/* All outputs: those that go to rank 0, and the resident ones. */
static Ports lowered_outputs(Arena *a, const Module *lowered) {
    Ports all = {0};
    const Func *entry = module_main(lowered);
    for (int i = 0; i < entry->result_names.n; i++)
        PUSH(a, &all, (Port){entry->result_names.at[i], entry->body.results.at[i]->type});
    TileArguments tiles = tile_arguments(a, lowered);
    for (int i = 0; i < tiles.n; i++)
        if (tiles.at[i].is_output) PUSH(a, &all, (Port){tiles.at[i].name, tiles.at[i].value->type});
    return all;
}

/* A lowering adds the gradients. It tells an output's element type and rank, and its sizes if no
 * request can differ. */
static void complete_outputs(Arena *a, const Compiled *compiled, Signature *s) {
    bool fixed = compiled->shape_inputs.n == 0;
    for (int i = 0; i < s->inputs.n; i++) fixed &= type_is_static(&s->inputs.at[i].type);
    Ports lowered = lowered_outputs(a, compiled->lowered);
    for (int i = 0; i < lowered.n; i++)
        if (!port_find(&s->outputs, lowered.at[i].name))
            PUSH(a, &s->outputs, (Port){arena_strdup(a, lowered.at[i].name), UNKNOWN_TYPE});
    for (int i = 0; i < s->outputs.n; i++) {
        Port *port = &s->outputs.at[i];
        const Port *found = port_find(&lowered, port->name);
        Type type = found ? found->type : port->type;
        for (int d = 0; !fixed && d < type.rank; d++)
            type.dims[d] = port->type.rank == type.rank ? port->type.dims[d] : DIM_UNKNOWN;
        port->type = type;
    }
}

Status model_signature(Ctx *cx, const Model *m, const Compiled *compiled, Signature *out) {
    Arena *a = &cx->arena;
    const Module *source = m->source;
    const int64_t *sizes = symbol_sizes(a, source, (Shapes){.dims = m->options->dims});
    const CarryPairs state = m->options->resident.carried;
    *out = (Signature){.symbols = source->symbols};
    const ValueVec *args = &module_main(source)->body.args;
    for (int i = 0; i < args->n; i++) {
        const char *name = args->at[i]->name;
        bool optional = named_tensor_find(&source->defaults, name) || carried_input(state, name);
        PUSH(a, &out->inputs,
             (Port){.name = name,
                    .type = declared_type(args->at[i]->type, sizes),
                    .optional = optional});
    }
    TRY(declare_outputs(cx, m, sizes, &out->outputs));
    if (compiled && !compiled->rest) complete_outputs(a, compiled, out);
    int n_given = 0;
    for (int i = 0; i < out->outputs.n; i++)
        if (!carried_output(state, out->outputs.at[i].name))
            out->outputs.at[n_given++] = out->outputs.at[i];
    out->outputs.n = n_given;
    return STATUS_OK;
}
