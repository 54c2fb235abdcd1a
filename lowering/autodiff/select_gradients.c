/* select-gradients: finds the loss, and the inputs and weights that it is to be differentiated by.
 *
 * The loss becomes @main's last result, so that it lives, and is cut into micro-batches, like any
 * output. Each chosen constant becomes a `weight` at the top of @main, which nothing folds. */
#include "base/names.h"
#include "lowering/graph.h"
#include "lowering/names.h"
#include "lowering/passes.h"
#include "ops/build.h"

typedef struct {
    Lowering *lowering;
    Module *module;
    Arena *scratch;
    StringVec globs;
    GlobSearch *searches; /* By glob. */
    StringVec names;
    Node *top;  /* The first op that is no weight. */
    Map listed; /* The globs, as exact names. */
    Map chosen; /* By name: the Value. */
} Selection;

/* Wildcards pass over what can have no gradient, and over an ONNX model's literals. */
static bool is_wanted(Selection *s, const Value *v, DType dtype) {
    const char *op = v->def ? node_loc(v->def).op : NULL;
    bool literal = op && same_text(op, "Constant") && node_loc(v->def).node;
    bool exact_only = literal || (dtype != DTYPE_UNKNOWN && !dtype_is_float(dtype)), wanted = false;
    if (s->lowering->options->gradient_use != GRADIENTS_RETURNED)
        return v->name && !literal && value_region(v) == main_body(s->module) &&
               map_get_name(&s->listed, v->name);
    value_names(s->scratch, v, &s->names);
    for (int g = 0; v->name && g < s->globs.n; g++)
        for (int i = 0; i < s->names.n; i++)
            wanted |= glob_search_offer(s->scratch, &s->searches[g], s->names.at[i], exact_only);
    return wanted;
}

static Value *add_weight(const Selection *s, const Origin *origin, const Value *v,
                         const Tensor *tensor) {
    Module *m = s->module;
    Site top = {.region = main_body(m), .before = s->top, .origin = origin};
    Attrs attrs = ATTRS(STRING_ATTR("name", v->name), TENSOR_ATTR("value", tensor));
    Value *weight = add_value(m, top, &op_weight, NO_VALUES, attrs, &tensor->type, v->layout);
    weight->def->mesh = v->def ? v->def->mesh : NULL;
    weight->name = v->name;
    return weight;
}

/* `tensor` is NULL for an input. A function that is called twice has its constants twice. */
static Status consider(Selection *s, Value *v, const Tensor *tensor, const Origin *origin) {
    Module *m = s->module;
    const Type *type = tensor ? &tensor->type : &v->type;
    if (!is_wanted(s, v, type->dtype)) return STATUS_OK;
    Value **chosen = (Value **)map_slot_name(s->scratch, &s->chosen, v->name);
    if (*chosen && (!(*chosen)->def || node_attr((*chosen)->def, "value")->tensor != tensor))
        return REFUSE(m->cx, origin->loc,
                      "two tensors are named \"%s\", so their gradients cannot be told apart; "
                      "rename one",
                      v->name);
    if (!*chosen) {
        *chosen = tensor ? add_weight(s, origin, v, tensor) : v;
        PUSH(m->arena, &m->wrt, (NamedTensor){v->name, {.type = *type}});
    }
    value_replace(v, *chosen);
    return STATUS_OK;
}

static Status find_loss(const Lowering *l, Value **out) {
    const Module *m = l->module;
    const Func *entry = module_main(m);
    const char *name = l->options->loss;
    *out = name ? NULL : l->first_output;
    if (!name && !*out && entry->body.results.n) *out = entry->body.results.at[0];
    if (!name)
        return *out ? STATUS_OK : REFUSE(l->cx, entry->loc, "has no output to differentiate");
    for (int i = 0; !*out && i < entry->result_names.n; i++)
        if (same_text(entry->result_names.at[i], name)) *out = entry->body.results.at[i];
    Nearest nearest = {.typed = name};
    for (const Node *n = entry->body.last; n && !*out; n = n->prev)
        for (int i = 0; i < n->n_out; i++) {
            if (!n->out[i]->name) continue;
            if (same_text(n->out[i]->name, name)) *out = n->out[i];
            nearest_offer(&nearest, n->out[i]->name);
        }
    if (*out) return STATUS_OK;
    return REFUSE(l->cx, FILE_LOC(m->path), "--loss %s names no value outside branches and loops%s",
                  name, nearest_hint(&l->cx->scratch, &nearest));
}

static Status choose(Selection *s) {
    const Module *m = s->module;
    const Region *body = main_body(m);
    const Origin *start = origin_new(s->module, module_main(m)->loc);
    for (int i = 0; i < body->args.n; i++) {
        Value *arg = body->args.at[i];
        const NamedTensor *fallback = named_tensor_find(&m->defaults, arg->name);
        bool stored = fallback && !named_tensor_find(&s->lowering->shapes.inputs, arg->name);
        TRY(consider(s, arg, stored ? &fallback->tensor : NULL, start));
    }
    EACH_NESTED_NODE(n, body)
        if (n->n_out && value_constant(n->out[0]))
            TRY(consider(s, n->out[0], value_constant(n->out[0]), n->origin));
    for (int g = 0; g < s->globs.n; g++)
        if (!s->searches[g].matched && !map_get_name(&s->chosen, s->globs.at[g]))
            return REFUSE(m->cx, FILE_LOC(m->path),
                          "--grad %s matches no floating-point input or weight%s", s->globs.at[g],
                          glob_search_hint(s->scratch, &s->searches[g]));
    return STATUS_OK;
}

Status pass_select_gradients(Lowering *l) {
    Module *m = l->module;
    Selection s = {
        .lowering = l, .module = m, .scratch = &l->cx->scratch, .globs = l->options->grad};
    if (s.globs.n == 0 && l->options->loss)
        return FAIL(l->cx, STATUS_USAGE, NO_LOC, "--loss needs --grad, to say what to derive by");
    l->unchanged = s.globs.n == 0 || m->wrt.n;
    if (l->unchanged) return STATUS_OK;
    s.searches = glob_searches(s.scratch, s.globs);
    for (int g = 0; g < s.globs.n; g++) *map_slot_name(s.scratch, &s.listed, s.globs.at[g]) = &s;
    s.top = main_body(m)->first;
    Func *entry = module_main(m);
    Value *loss = NULL;
    TRY(find_loss(l, &loss));
    TRY(choose(&s));
    PUSH(m->arena, &entry->body.results, loss);
    PUSH(m->arena, &entry->result_names, loss->name ? loss->name : "loss");
    return STATUS_OK;
}
