/* select-outputs: makes @main return the values whose names match the options' globs, in the
 * program's order. A wildcard leaves out constants, which would gather the whole model. */
#include "base/names.h"
#include "lowering/graph.h"
#include "lowering/passes.h"

typedef struct {
    Module *module;
    StringVec globs;
    GlobSearch *searches; /* By glob. */
    bool *selected;       /* By value id. */
    ValueVec values;
    StringVec names;
} Selection;

static void consider(Selection *s, Value *v, const char *name, bool exact_only) {
    bool wanted = false;
    for (int g = 0; name && g < s->globs.n; g++)
        wanted |= glob_search_offer(&s->module->cx->scratch, &s->searches[g], name, exact_only);
    bool own_name = wanted && v->name && same_text(v->name, name);
    if (!wanted || (own_name && s->selected[v->id])) return;
    s->selected[v->id] |= own_name;
    PUSH(s->module->arena, &s->values, v);
    PUSH(s->module->arena, &s->names, name);
}

/* A Constant, or a quantised one on its way to a product. */
static bool is_weight(const Node *n) {
    enum { MAX_STEPS = 8 };
    bool quantised = false;
    for (int i = 0; n && n->n_in && n->in[0] && i < MAX_STEPS; i++, n = n->in[0]->def) {
        bool widens = NODE_IS_ANY(n, &op_DequantizePacked, &op_DequantizeLinear, &op_unpack_codes);
        if (!widens &&
            !NODE_IS_ANY(n, &op_Transpose, &op_Reshape, &op_Slice, &op_Split, &op_Concat))
            return false;
        quantised |= widens;
        if (node_is(n->in[0]->def, &op_Constant)) return quantised;
    }
    return node_is(n, &op_Constant);
}

static Status refuse_unmatched(const Selection *s, int g) {
    Module *m = s->module;
    const char *glob = s->globs.at[g];
    EACH_NESTED_NODE(n, main_body(m))
        for (int i = 0; n->parent->owner && i < n->n_out; i++)
            if (n->out[i]->name && glob_matches(glob, n->out[i]->name))
                return REFUSE_NODE(m->cx, n,
                                   "--output %s matches only values inside a branch or loop; "
                                   "yield one to see it",
                                   glob);
    return REFUSE(m->cx, FILE_LOC(m->path), "--output %s matches no value%s", glob,
                  glob_search_hint(&m->cx->scratch, &s->searches[g]));
}

/* The next run needs it, whatever is selected. */
static void keep_state(Selection *s, CarryPairs pairs) {
    const Func *entry = module_main(s->module);
    for (int i = 0; i < entry->body.results.n; i++) {
        const char *name = entry->result_names.at[i];
        bool missing = carried_output(pairs, name) != NULL;
        for (int k = 0; missing && k < s->names.n; k++) missing = !same_text(s->names.at[k], name);
        if (!missing) continue;
        PUSH(s->module->arena, &s->values, entry->body.results.at[i]);
        PUSH(s->module->arena, &s->names, name);
    }
}

Status pass_select_outputs(Lowering *l) {
    Arena *scratch = &l->cx->scratch;
    Func *entry = module_main(l->module);
    Selection s = {.module = l->module, .globs = l->options->outputs};
    if (entry->body.results.n) l->first_output = entry->body.results.at[0];
    l->unchanged = s.globs.n == 0;
    if (l->unchanged) return STATUS_OK;
    s.searches = glob_searches(scratch, s.globs);
    s.selected = NEW_ARRAY(scratch, bool, l->module->n_values);

    Region *body = &entry->body;
    for (int i = 0; i < body->args.n; i++)
        consider(&s, body->args.at[i], body->args.at[i]->name, false);
    EACH_NODE(n, body)
        for (int i = 0; i < n->n_out; i++) consider(&s, n->out[i], n->out[i]->name, is_weight(n));
    for (int i = 0; i < body->results.n; i++)
        consider(&s, body->results.at[i], entry->result_names.at[i], false);
    for (int g = 0; g < s.globs.n; g++)
        if (!s.searches[g].matched) return refuse_unmatched(&s, g);
    keep_state(&s, l->options->resident.carried);
    body->results = s.values;
    entry->result_names = s.names;
    return STATUS_OK;
}
