#include "driver/session/carry.h"

#include "driver/inputs.h"

enum { MAX_MISSES = 3 };

Carry carry_new(Arena *a, const Model *m) {
    return (Carry){.pairs = m->options->resident.carried,
                   .arenas = {arena_child(a), arena_child(a)}};
}

/* The one dimension that the other inputs leave open is the length, which starts at 0. */
static Status first_type(Arena *a, const Module *source, const Value *arg, const int64_t *sizes,
                         const NamedTensors *others, Type *out) {
    *out = arg->type;
    int n_open = 0;
    for (int d = out->rank - 1; d >= 0; d--) {
        int symbol = symbol_of_dim(out->dims[d]);
        if (symbol >= 0) out->dims[d] = sizes[symbol];
        if (out->dims[d] >= 0) continue;
        bool is_batch = d == 0 && n_open && others->n && others->at[0].tensor.type.rank;
        out->dims[d] = is_batch ? others->at[0].tensor.type.dims[0] : 0;
        n_open += !is_batch;
    }
    if (n_open <= 1 && type_is_static(out)) return STATUS_OK;
    return REFUSE(a->cx, FILE_LOC(source->path),
                  "cannot tell how the carried input \"%s\", %s, starts; give it with --input, or "
                  "all its dimensions but the length with --dim NAME=N",
                  arg->name, type_text(a, &arg->type));
}

static bool any_is_empty(const NamedTensors *tensors) {
    for (int i = 0; i < tensors->n; i++)
        if (!type_elements(&tensors->at[i].tensor.type)) return true;
    return false;
}

static Status start_empty(Carry *c, Arena *a, const Model *m) {
    const int64_t *sizes = NULL;
    const bool *missing = inputs_missing(a, m->source, &c->inputs);
    for (int i = 0; i < c->pairs.n; i++) {
        const Value *arg = c->starts[i].kind == START_AS_ZEROS
                               ? model_input(m->source, c->pairs.at[i].input)
                               : NULL;
        if (!arg || !missing[arg->index]) continue;
        if (!sizes) sizes = symbol_sizes(a, m->source, (Shapes){c->inputs, m->options->dims});
        TRY(first_type(a, m->source, arg, sizes, &c->others, &c->starts[i].type));
        c->starts[i].must_change = !any_is_empty(&c->others);
        PUSH(a, &c->inputs, (NamedTensor){arg->name, {c->starts[i].type}});
    }
    return STATUS_OK;
}

Status carry_prepare(Carry *c, const Model *m, const State *state, const NamedTensors *given) {
    const NamedTensors all = *given;
    Arena *a = c->arenas[c->turn ^= 1];
    arena_reset(a);
    c->inputs = c->others = (NamedTensors){0};
    c->growing = (StringVec){0};
    c->starts = NEW_ARRAY(a, StateStart, c->pairs.n);
    c->restarts = false;
    for (int i = 0; i < all.n; i++) {
        if (carried_input(c->pairs, all.at[i].name)) continue;
        PUSH(a, &c->inputs, all.at[i]);
        PUSH(a, &c->others, all.at[i]);
    }
    for (int i = 0; i < c->pairs.n; i++) {
        const char *name = c->pairs.at[i].input;
        const NamedTensor *fresh = named_tensor_find(&all, name);
        const Type *type = fresh ? &fresh->tensor.type : state ? state_type(state, i) : NULL;
        if (fresh)
            c->starts[i] =
                (StateStart){.kind = START_AS_GIVEN, .type = *type, .data = fresh->tensor.data};
        if (!type) c->starts[i].kind = START_AS_ZEROS;
        if (type) PUSH(a, &c->inputs, (NamedTensor){name, {*type}});
        if (!fresh && type && state_has_grown(state, i)) PUSH(a, &c->growing, name);
        c->restarts |= c->starts[i].kind != START_AS_KEPT;
    }
    Type step = c->others.n ? c->others.at[0].tensor.type : (Type){0};
    if (c->restarts || !same_type(&step, &c->step)) c->n_misses = 0, c->retry_at = 0;
    c->step = step;
    return c->restarts ? start_empty(c, a, m) : STATUS_OK;
}

bool carry_wants_pages(Carry *c, const State *state) {
    int64_t length = c->restarts ? 0 : state_grown_to(state);
    if (length < max_i64(1, c->retry_at)) return false;
    if (++c->n_misses >= MAX_MISSES) c->retry_at = 2 * length;
    return true;
}
