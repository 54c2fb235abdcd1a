/* bind-shapes: gives the inputs static types, and builds @main anew from them.
 *
 * The builder does the work: it rewrites composite ops into core ones, infers types, and folds
 * shape arithmetic. What is left of the source's Shape, Gather and Concat chains is constants.
 * Where data decides a shape, @main ends there (cut.h). */
#include <inttypes.h>

#include "base/names.h"
#include "ir/by_name.h"
#include "lowering/canonical/cut.h"
#include "lowering/canonical/guess.h"
#include "lowering/graph.h"
#include "lowering/passes.h"
#include "ops/evaluate.h"
#include "ops/quant/codes.h"
#include "ops/tensor/random.h"
#include "ops/tensor/sequences.h"

typedef struct {
    Lowering *lowering;
    int64_t *sizes;           /* By symbol; DIM_UNKNOWN while unbound. */
    const char **bound_by;    /* By symbol: an input's name, or NULL for --dim. */
    bool *is_ambiguous;       /* By symbol: inputs gave it different sizes. */
    const char *disagreement; /* The first such case, in words. */
    Text guesses;
    Map inputs, defaults; /* By name. */
} Binder;

/* Exporters give one name to lengths that differ, such as those of a prompt and of its mask. So
 * inputs may disagree with each other, and the ops decide whether that works. */
static Status bind_symbol(Binder *b, int symbol, int64_t size, const char *input) {
    const Module *m = b->lowering->module;
    Arena *scratch = &m->cx->scratch;
    if (b->sizes[symbol] == DIM_UNKNOWN) b->sizes[symbol] = size, b->bound_by[symbol] = input;
    if (b->sizes[symbol] == size) return STATUS_OK;
    const char *first = b->bound_by[symbol];
    const char *text = arena_printf(
        scratch, "the dimension %s is %" PRId64 " in %s, but %" PRId64 " in the input \"%s\"",
        m->symbols.at[symbol], b->sizes[symbol],
        first ? arena_printf(scratch, "the input \"%s\"", first) : "--dim", size, input);
    if (!first) return REFUSE(m->cx, FILE_LOC(m->path), "%s", text);
    b->is_ambiguous[symbol] = true;
    if (!b->disagreement) b->disagreement = text;
    return STATUS_OK;
}

static Status bind_dim(Binder *b, DimBinding dim) {
    const Module *m = b->lowering->module;
    Nearest nearest = {.typed = dim.name};
    Text all = {.arena = &m->cx->scratch};
    for (int s = 0; s < m->symbols.n; s++) {
        if (same_text(m->symbols.at[s], dim.name)) {
            b->sizes[s] = dim.size;
            return STATUS_OK;
        }
        nearest_offer(&nearest, m->symbols.at[s]);
        text_printf(&all, "%s%s", s ? ", " : "", m->symbols.at[s]);
    }
    return REFUSE(m->cx, FILE_LOC(m->path), "--dim %s: there is no such dimension; it has %s%s",
                  dim.name, all.length ? all.data : "none", nearest_hint(all.arena, &nearest));
}

static const char *declared_text(const Module *m, const Type *t) {
    return symbolic_type_text(&m->cx->scratch, t, m->symbols);
}

static Status bind_input(Binder *b, Value *arg, const Type *given) {
    const Module *m = b->lowering->module;
    Arena *scratch = &m->cx->scratch;
    if (!type_fits(given, &arg->type))
        return REFUSE(m->cx, FILE_LOC(m->path), "the input \"%s\" must be %s, but is %s", arg->name,
                      declared_text(m, &arg->type), type_text(scratch, given));
    for (int i = 0; i < arg->type.rank; i++) {
        int symbol = symbol_of_dim(arg->type.dims[i]);
        if (symbol >= 0) TRY(bind_symbol(b, symbol, given->dims[i], arg->name));
    }
    arg->type = *given;
    return STATUS_OK;
}

static void substitute(const Binder *b, Values values) {
    for (int v = 0; v < values.n; v++) {
        Type *t = &values.at[v]->type;
        for (int i = 0; i < t->rank; i++)
            if (symbol_of_dim(t->dims[i]) >= 0) t->dims[i] = b->sizes[symbol_of_dim(t->dims[i])];
    }
}

/* For an input that was not given. */
static Status complete_type(Binder *b, Value *arg) {
    const Module *m = b->lowering->module;
    const char *declared = declared_text(m, &arg->type);
    const ShapeGuess usual = {USUAL_ROWS, USUAL_LENGTH};
    if (b->lowering->options->guess_dims)
        arg->type = guess_shape(m, arg, usual, b->sizes, &b->guesses);
    substitute(b, VALUES(arg));
    if (type_is_static(&arg->type)) return STATUS_OK;
    return REFUSE(m->cx, FILE_LOC(m->path),
                  "the input \"%s\", %s, has no static shape of at most 2^48 elements; give it "
                  "with --input, or its dimensions with --dim NAME=N",
                  arg->name, declared);
}

static const NamedTensor *default_for(const Binder *b, const Value *arg) {
    if (map_get_name(&b->inputs, arg->name)) return NULL;
    return map_get_name(&b->defaults, arg->name);
}

static Status bind_arguments(Binder *b) {
    const Lowering *l = b->lowering;
    const ValueVec args = main_body(l->module)->args;
    for (int i = 0; i < l->shapes.dims.n; i++) TRY(bind_dim(b, l->shapes.dims.at[i]));
    for (int i = 0; i < args.n; i++) {
        const NamedTensor *given = map_get_name(&b->inputs, args.at[i]->name);
        if (given) TRY(bind_input(b, args.at[i], &given->tensor.type));
    }
    for (int i = 0; i < args.n; i++)
        if (!default_for(b, args.at[i])) TRY(complete_type(b, args.at[i]));
    for (int s = 0; s < l->module->symbols.n; s++)
        if (b->is_ambiguous[s]) b->sizes[s] = DIM_UNKNOWN;
    EACH_NESTED_NODE(n, main_body(l->module)) substitute(b, (Values){n->out, n->n_out});
    if (b->guesses.length)
        ctx_notice(l->cx, "assuming %s; --dim NAME=N sets another size", b->guesses.data);
    return STATUS_OK;
}

/* A flag such as a merged decoder's use_cache_branch picks the graph that state is laid out for.
 * So where there is state, each of its values gets a lowering, and no branch is left. */
static bool is_switch(const Lowering *l, const Tensor *input) {
    return l->options->carry.n && input->data && input->type.dtype == DTYPE_BOOL &&
           type_elements(&input->type) == 1;
}

static Value *build_switch(Lowering *l, Builder *b, const Value *arg, Tensor flag) {
    flag.data = COPY_ARRAY(l->module->arena, char, flag.data, 1);
    PUSH(l->module->arena, &l->shape_inputs, arg->name);
    return build_tensor(b, &flag);
}

/* Sets what the body sees of one argument. */
static Status build_argument(const Binder *binder, Builder *b, const Value *source, Value **out) {
    Lowering *l = binder->lowering;
    if (is_random_key(source))
        return REFUSE(l->cx, b->origin->loc, "an input cannot be named \"%s\"", source->name);
    const NamedTensor *fallback = default_for(binder, source);
    if (fallback) {
        *out = build_tensor(b, &fallback->tensor);
    } else {
        const NamedTensor *given = map_get_name(&binder->inputs, source->name);
        *out = region_add_arg(l->module, b->region, &source->type, source->name);
        const Tensor *offered = given ? &given->tensor : NEW(&l->cx->scratch, Tensor);
        evaluator_offer_input(b->evaluator, *out,
                              is_resident_input(l->options->resident, source->name) ? NULL
                                                                                    : offered);
        (*out)->is_state = carried_input(l->options->resident.carried, source->name) != NULL;
        if (is_switch(l, offered)) *out = build_switch(l, b, source, *offered);
        if (source->layout) *out = build1(b, &op_transfer, *out);
    }
    (*out)->name = source->name;
    (*out)->layout = source->layout;
    if (!source->layout) return STATUS_OK;
    if (layout_check(l->cx, NO_LOC, source->layout, &(*out)->type) == STATUS_OK) return STATUS_OK;
    return REFUSE(l->cx, b->origin->loc, "the input \"%s\": %s", source->name, l->cx->message);
}

/* Marks what the source's carried outputs are put together from. */
static void mark_next_state(const Lowering *l) {
    Arena *scratch = &l->cx->scratch;
    const Func *entry = module_main(l->module);
    ValueVec found = {0};
    for (int i = 0; i < entry->body.results.n; i++)
        if (carried_output(l->options->resident.carried, entry->result_names.at[i]))
            PUSH(scratch, &found, entry->body.results.at[i]);
    for (int i = 0, n_outputs = found.n; i < found.n; i++) {
        Value *v = found.at[i];
        if (!v || !v->def || v->is_state) continue;
        v->is_state = true;
        const Node *n = v->def;
        if (i >= n_outputs && !n->n_regions && !node_has(n, OP_VIEW | OP_MOVES)) continue;
        for (int k = 0; k < n->n_in; k++) PUSH(scratch, &found, n->in[k]);
        for (int r = 0; r < n->n_regions; r++)
            for (int k = 0; k < n->regions[r]->results.n; k++)
                PUSH(scratch, &found, n->regions[r]->results.at[k]);
    }
}

static Status rebuild_main(Ctx *cx, void *binder) {
    Lowering *l = ((Binder *)binder)->lowering;
    Func *entry = module_main(l->module);
    Region source = entry->body;
    entry->body = (Region){0};
    Builder b = {.cx = cx,
                 .module = l->module,
                 .region = &entry->body,
                 .origin = origin_new(l->module, entry->loc),
                 .evaluator = evaluator_new(l->module),
                 .randomness = NEW(&cx->scratch, Randomness),
                 .deferral = l->may_cut ? NEW(&cx->scratch, Deferral) : NULL};
    /* A run with resident values cannot be made again. */
    if (!l->options->cuts_at_slices && !any_resident(l->options->resident))
        b.assumes_unclamped = &l->assumes_unclamped;
    Value **args = NEW_ARRAY(&cx->scratch, Value *, source.args.n);
    for (int i = 0; i < source.args.n; i++)
        TRY(build_argument(binder, &b, source.args.at[i], &args[i]));
    b.defers = l->may_cut;
    build_inline(&b, &source, (Values){args, source.args.n}, source.results.at);
    b.defers = false;
    entry->body.results = source.results;
    for (int i = 0; i < source.results.n; i++)
        if (!value_is_deferred(&b, source.results.at[i]))
            source.results.at[i] = build_decoded(&b, check_tensor(&b, source.results.at[i]));
    StringVec used = evaluator_inputs_used(b.evaluator);
    for (int i = 0; i < used.n; i++) PUSH(l->module->arena, &l->shape_inputs, used.at[i]);
    return b.deferral ? cut_graph(l, b.deferral) : STATUS_OK;
}

/* `declared` are copies of the arguments, from before they were bound. */
static Status check_state(const Lowering *l, const Value *declared, int n_declared) {
    const Module *m = l->module;
    const Func *entry = module_main(m);
    for (int i = 0; i < entry->body.results.n; i++) {
        const CarryPair *pair =
            carried_output(l->options->resident.carried, entry->result_names.at[i]);
        const Type *type = &entry->body.results.at[i]->type;
        for (int k = 0; pair && k < n_declared; k++)
            if (same_text(declared[k].name, pair->input) && !type_fits(type, &declared[k].type))
                return REFUSE(l->cx, FILE_LOC(m->path),
                              "the output \"%s\" is %s, so it cannot feed \"%s\", which is %s",
                              pair->output, type_text(&l->cx->scratch, type), pair->input,
                              declared_text(m, &declared[k].type));
    }
    return STATUS_OK;
}

Status pass_bind_shapes(Lowering *l) {
    Module *m = l->module;
    Arena *scratch = &l->cx->scratch;
    Binder b = {.lowering = l,
                .inputs = tensors_by_name(scratch, &l->shapes.inputs),
                .defaults = tensors_by_name(scratch, &m->defaults),
                .sizes = NEW_ARRAY(scratch, int64_t, m->symbols.n),
                .bound_by = NEW_ARRAY(scratch, const char *, m->symbols.n),
                .is_ambiguous = NEW_ARRAY(scratch, bool, m->symbols.n),
                .guesses = {.arena = scratch}};
    for (int s = 0; s < m->symbols.n; s++) b.sizes[s] = DIM_UNKNOWN;
    const ValueVec args = main_body(m)->args;
    Value *declared = NEW_ARRAY(scratch, Value, args.n);
    for (int i = 0; i < args.n; i++) declared[i] = *args.at[i];
    TRY(bind_arguments(&b));
    mark_next_state(l);
    Status status = ctx_guard(l->cx, rebuild_main, &b);
    if (status == STATUS_REFUSED && b.disagreement)
        return REFUSE(l->cx, NO_LOC, "%s; %s", l->cx->message, b.disagreement);
    TRY(status);
    TRY(check_state(l, declared, args.n));
    m->opset = OPSET_NEWEST;
    m->defaults.n = 0;
    return STATUS_OK;
}
