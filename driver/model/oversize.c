#include "driver/model/oversize.h"

#include <inttypes.h>

#include "base/text.h"
#include "ir/by_name.h"
#include "lowering/search/search.h"
#include "ops/evaluate.h"

enum {
    SMALLEST_LIMIT = 3,    /* Below it, a size may suit just because it broadcasts. */
    MAX_TRIALS = 64,       /* For one refusal. */
    MAX_INDICES = 1 << 22, /* That are computed here, ahead of the load. */
};

/* A free axis of an input. */
typedef struct {
    const char *input, *symbol; /* The symbol may be NULL. */
    int axis;
    int64_t size;
} Dimension;

typedef struct {
    const Module *source;
    const LowerOptions *options;
    Shapes shapes;
    Lowering *typed;
    VEC(Dimension) dimensions;

    Dimension varied;
    int64_t size; /* What it is tried at. */
    int trials_left;
} Search;

static void list_dimensions(Arena *a, Search *s) {
    const ValueVec *args = &module_main(s->source)->body.args;
    const Map inputs = tensors_by_name(a, &s->shapes.inputs);
    for (int i = 0; i < args->n; i++) {
        const Value *arg = args->at[i];
        const NamedTensor *given = map_get_name(&inputs, arg->name);
        if (given && !type_fits(&given->tensor.type, &arg->type)) continue;
        for (int d = 0; d < (given ? given->tensor.type.rank : arg->type.rank); d++) {
            int64_t declared = d < arg->type.rank ? arg->type.dims[d] : DIM_UNKNOWN;
            int symbol = symbol_of_dim(declared);
            Dimension dim = {.input = arg->name,
                             .symbol = symbol >= 0 ? s->source->symbols.at[symbol] : NULL,
                             .axis = d,
                             .size = given ? given->tensor.type.dims[d] : 0};
            for (int k = 0; !given && dim.symbol && k < s->shapes.dims.n; k++)
                if (same_text(s->shapes.dims.at[k].name, dim.symbol))
                    dim.size = s->shapes.dims.at[k].size;
            if (declared < 0 && dim.size > SMALLEST_LIMIT) PUSH(a, &s->dimensions, dim);
        }
    }
}

/* Exporters often give the same length other names in other inputs, or none. */
static bool vary_together(const Dimension *a, const Dimension *b) {
    return a->size == b->size &&
           (a->axis == b->axis || (a->symbol && b->symbol && same_text(a->symbol, b->symbol)));
}

/* Positions that follow from a shape are constants, so their look-up would fail at the load. */
static Status check_constant_indices(Ctx *cx, void *lowering) {
    Module *m = ((Lowering *)lowering)->module;
    Evaluator *e = evaluator_new(m);
    EACH_NODE(n, &module_main(m)->body) {
        if (!node_is(n, &op_Gather) || type_elements(&n->in[1]->type) > MAX_INDICES ||
            evaluator_dependence(e, n->in[1]) != DEPENDS_ON_CONSTANTS)
            continue;
        const Tensor *indices = NULL;
        TRY(evaluate(e, n->in[1], &indices));
        int64_t length = n->in[0]->type.dims[node_int(n, "axis", 0)];
        for (int64_t i = 0, count = type_elements(&indices->type); i < count; i++) {
            int64_t index = tensor_int(indices, i);
            if (index < -length || index >= length)
                return REFUSE(cx, node_loc(n),
                              "index %" PRId64 " is out of range for an axis of length %" PRId64,
                              index, length);
        }
    }
    return STATUS_OK;
}

/* A smaller input reads the start of the given one's data. */
static Status type_resized(Ctx *cx, void *search) {
    const Search *s = search;
    Shapes o = s->shapes;
    o.inputs.at = COPY_ARRAY(&cx->arena, NamedTensor, o.inputs.at, o.inputs.n);
    o.dims.at = COPY_ARRAY(&cx->arena, DimBinding, o.dims.at, o.dims.n);
    for (int i = 0; i < s->dimensions.n; i++) {
        const Dimension *d = &s->dimensions.at[i];
        if (!vary_together(d, &s->varied)) continue;
        for (int k = 0; k < o.inputs.n; k++)
            if (same_text(o.inputs.at[k].name, d->input))
                o.inputs.at[k].tensor.type.dims[d->axis] = s->size;
        for (int k = 0; d->symbol && k < o.dims.n; k++)
            if (same_text(o.dims.at[k].name, d->symbol)) o.dims.at[k].size = s->size;
    }
    Lowering l;
    TRY(lower_until_split(cx, s->source, s->options, o, &l));
    return check_constant_indices(cx, &l);
}

static bool takes(Search *s, int64_t size) {
    if (s->trials_left-- <= 0) return false;
    Ctx trial;
    ctx_init(&trial);
    s->size = size;
    Status status = ctx_guard(&trial, type_resized, s);
    ctx_destroy(&trial);
    return status == STATUS_OK;
}

/* The size up to which the model takes the varied dimension, or 0 if that is not how it fails. */
static int64_t find_limit(Search *s) {
    int64_t refused = s->varied.size, taken = refused / 2;
    for (; taken > 1 && !takes(s, taken); taken /= 2) refused = taken;
    while (taken > 1 && refused - taken > 1) {
        int64_t middle = taken + (refused - taken) / 2;
        *(takes(s, middle) ? &taken : &refused) = middle;
    }
    /* A model that wants an even size, or one certain size, takes some smaller ones too. */
    return taken >= SMALLEST_LIMIT && takes(s, taken - 1) ? taken : 0;
}

/* Returns whether it has found one, and added it to cx->message. */
static bool name_culprit(Ctx *cx, Search *s) {
    const char *refusal = arena_strdup(&cx->arena, cx->message);
    for (int i = s->dimensions.n - 1; i >= 0; i--) {
        s->varied = s->dimensions.at[i];
        bool is_first = true;
        for (int k = 0; k < i; k++) is_first &= !vary_together(&s->dimensions.at[k], &s->varied);
        int64_t limit = is_first ? find_limit(s) : 0;
        if (!limit) continue;
        const Dimension *d = &s->varied;
        ctx_fail(cx, STATUS_REFUSED, NO_LOC,
                 "%s; the input \"%s\" is too large: its axis %d%s is %" PRId64
                 ", but the model takes at most %" PRId64,
                 refusal, d->input, d->axis,
                 d->symbol ? arena_printf(&cx->arena, " (%s)", d->symbol) : "", d->size, limit);
        return true;
    }
    ctx_fail(cx, STATUS_REFUSED, NO_LOC, "%s", refusal);
    return false;
}

static Status type_as_given(Ctx *cx, void *search) {
    const Search *s = search;
    return lower_until_split(cx, s->source, s->options, s->shapes, s->typed);
}

Status lower_checking_sizes(Ctx *cx, const Module *source, const LowerOptions *options,
                            Shapes shapes, Lowering *out) {
    Search s = {.source = source,
                .options = options,
                .shapes = shapes,
                .typed = out,
                .trials_left = MAX_TRIALS};
    if (source->form == FORM_SOURCE) list_dimensions(&cx->arena, &s);
    Status status = ctx_guard(cx, type_as_given, &s);
    if (!s.dimensions.n) return status;
    if (status == STATUS_REFUSED) name_culprit(cx, &s);
    TRY(status);
    /* A bad index that no size explains is for the load to report. */
    status = ctx_guard(cx, check_constant_indices, out);
    if (status == STATUS_REFUSED && name_culprit(cx, &s)) return status;
    if (status == STATUS_REFUSED) cx->message[0] = '\0';
    return status == STATUS_REFUSED ? STATUS_OK : status;
}
