#include "ir/verify.h"

#include "base/names.h"

typedef struct {
    const Module *module;
    Ctx *cx;
    Arena *scratch;
    const Value **visible; /* By value id: the value, while it is in scope. */
    int depth;
} Verifier;

static const char *range_text(Arena *a, int lowest, int highest, const char *noun) {
    if (highest >= VARIADIC)
        return arena_printf(a, "at least %d %s%s", lowest, noun, plural(lowest));
    if (highest == 0) return arena_printf(a, "no %s", noun);
    if (lowest == highest) return arena_printf(a, "%d %s%s", lowest, noun, plural(lowest));
    return arena_printf(a, "%d to %d %ss", lowest, highest, noun);
}

static Status verify_counts(Ctx *cx, const Node *n) {
    const OpDef *op = n->op;
    if (n->n_in < op->min_in || n->n_in > op->max_in)
        return REFUSE_NODE(cx, n, "%s takes %s, but has %d", op->name,
                           range_text(&cx->scratch, op->min_in, op->max_in, "input"), n->n_in);
    for (int i = 0; i < n->n_in; i++)
        if (!n->in[i] && (i < op->min_in || (op->max_in == VARIADIC && !(op->flags & OP_MAY_OMIT))))
            return REFUSE_NODE(cx, n, "input %d of %s cannot be omitted", i + 1, op->name);
    int min_out = !op->resultless, max_out = op->max_out ? op->max_out : min_out;
    if (n->n_out < min_out || n->n_out > max_out)
        return REFUSE_NODE(cx, n, "%s gives %s, but %d %s named", op->name,
                           range_text(&cx->scratch, min_out, max_out, "result"), n->n_out,
                           n->n_out == 1 ? "is" : "are");
    return STATUS_OK;
}

static const char *kind_text(int kind) {
    switch (kind) {
    case ATTR_INT: return "an integer";
    case ATTR_FLOAT: return "a float";
    case ATTR_STRING: return "a string";
    case ATTR_INTS: return "a list of integers";
    case ATTR_FLOATS: return "a list of floats";
    case ATTR_STRINGS: return "a list of strings";
    case ATTR_TENSOR: return "a tensor";
    default: return "a layout";
    }
}

static Status refuse_unknown_attr(Ctx *cx, const Node *n, const char *name) {
    Nearest nearest = {.typed = name};
    Text known = {.arena = &cx->scratch};
    AttrEntry entry;
    for (const char *list = n->op->attrs; next_attr_entry(&list, &entry);) {
        const char *candidate = arena_strndup(&cx->scratch, entry.name, entry.length);
        nearest_offer(&nearest, candidate);
        text_printf(&known, "%s%s", known.length ? ", " : "; it has ", candidate);
    }
    return REFUSE_NODE(cx, n, "%s has no attribute \"%s\"%s", n->op->name, name,
                       nearest.best ? nearest_hint(&cx->scratch, &nearest) : text_string(&known));
}

static bool has_attr(const Node *n, const AttrEntry *entry) {
    for (int i = 0; i < n->n_attrs; i++)
        if (strncmp(n->attrs[i].name, entry->name, entry->length) == 0 &&
            !n->attrs[i].name[entry->length])
            return true;
    return false;
}

static Status verify_attrs(Ctx *cx, const Node *n) {
    for (int i = 0; i < n->n_attrs; i++) {
        const Attr *a = &n->attrs[i];
        int kind = op_attr_kind(n->op, a->name);
        if (!kind) return refuse_unknown_attr(cx, n, a->name);
        if (kind != (int)a->kind)
            return REFUSE_NODE(cx, n, "attribute \"%s\" must be %s, but is %s", a->name,
                               kind_text(kind), kind_text((int)a->kind));
        if (node_attr(n, a->name) != a)
            return REFUSE_NODE(cx, n, "attribute \"%s\" is given twice", a->name);
    }
    if (!n->op->attrs || !strchr(n->op->attrs, '!')) return STATUS_OK;
    AttrEntry entry;
    for (const char *list = n->op->attrs; next_attr_entry(&list, &entry);)
        if (entry.required && !has_attr(n, &entry))
            return REFUSE_NODE(cx, n, "%s needs the attribute \"%.*s\"", n->op->name,
                               (int)entry.length, entry.name);
    return STATUS_OK;
}

Status verify_signature(Ctx *cx, const Node *n) {
    TRY(verify_counts(cx, n));
    return verify_attrs(cx, n);
}

static const char *value_text(const Verifier *v, const Value *value) {
    return value->name ? arena_printf(v->scratch, "%%%s", value->name) : "an unnamed value";
}

static Status define(Verifier *v, Loc loc, const Value *value) {
    if (value->id < 0 || value->id >= v->module->n_values || v->visible[value->id])
        return REFUSE(v->cx, loc, "%s is defined twice", value_text(v, value));
    v->visible[value->id] = value;
    bool is_static = type_is_static(&value->type);
    if (!is_static && v->module->form >= FORM_TYPED)
        return REFUSE(v->cx, loc, "%s has the type %s, but must have a static one by now",
                      value_text(v, value), type_text(v->scratch, &value->type));
    if (value->layout && !value->layout->mesh)
        return REFUSE(v->cx, loc, "the layout of %s has no mesh", value_text(v, value));
    return value->layout && is_static ? layout_check(v->cx, loc, value->layout, &value->type)
                                      : STATUS_OK;
}

static Status define_results(Verifier *v, const Node *n) {
    for (int i = 0; i < n->n_out; i++) {
        if (n->out[i]->def != n || n->out[i]->index != i)
            return REFUSE_NODE(v->cx, n, "result %d belongs to another op", i + 1);
        TRY(define(v, node_loc(n), n->out[i]));
    }
    return STATUS_OK;
}

static Status verify_use(const Verifier *v, Loc loc, const Value *value) {
    if (value->id >= 0 && value->id < v->module->n_values && v->visible[value->id] == value)
        return STATUS_OK;
    return REFUSE(v->cx, loc, "%s is used %s", value_text(v, value),
                  value->forward         ? "after it was replaced"
                  : !value_region(value) ? "after its op was removed"
                                         : "before its definition, or outside its region");
}

static Status verify_call(const Verifier *v, const Node *n) {
    const Module *m = v->module;
    const char *name = node_string(n, "callee", "");
    const Func *f = module_find_func(m, name);
    if (!f) {
        Nearest nearest = {.typed = name};
        for (int i = 0; i < m->funcs.n; i++) nearest_offer(&nearest, m->funcs.at[i]->name);
        return REFUSE_NODE(v->cx, n, "there is no function @%s%s", name,
                           nearest_hint(v->scratch, &nearest));
    }
    int n_args = f->body.args.n, n_results = f->body.results.n;
    if (n->n_in != n_args)
        return REFUSE_NODE(v->cx, n, "@%s takes %d argument%s, but is given %d", name, n_args,
                           plural(n_args), n->n_in);
    if (n->n_out != n_results)
        return REFUSE_NODE(v->cx, n, "@%s returns %d value%s, but the call names %d", name,
                           n_results, plural(n_results), n->n_out);
    return STATUS_OK;
}

static Status verify_yields(const Verifier *v, const Node *n, int n_args) {
    for (int i = 0; i < n->n_regions; i++) {
        const Region *r = n->regions[i];
        const char *which = n->n_regions == 1 ? "region" : i ? "else branch" : "first branch";
        if (r->args.n != n_args)
            return REFUSE_NODE(v->cx, n, "its %s has %d argument%s, but must have %d", which,
                               r->args.n, plural(r->args.n), n_args);
        if (r->results.n != n->n_out)
            return REFUSE_NODE(v->cx, n, "it has %d result%s, but its %s yields %d", n->n_out,
                               plural(n->n_out), which, r->results.n);
    }
    return STATUS_OK;
}

static Status verify_conditions(const Verifier *v, const Node *n, int n_conditions) {
    if (n_conditions == 1 || (n_conditions > 1 && v->module->form >= FORM_LOCAL)) return STATUS_OK;
    return REFUSE_NODE(v->cx, n, "it takes one condition, but has %d", n_conditions);
}

static Status verify_while(const Verifier *v, const Node *n) {
    const Region *body = n->regions[0];
    if (body->args.n != n->n_out)
        return REFUSE_NODE(v->cx, n,
                           "it carries %d value%s, but has %d result%s; name one for each",
                           body->args.n, plural(body->args.n), n->n_out, plural(n->n_out));
    TRY(verify_conditions(v, n, n->n_in - n->n_out));
    if (body->results.n != n->n_in)
        return REFUSE_NODE(v->cx, n,
                           "its body yields %d value%s, but must yield %d: the next condition, "
                           "then each carried value",
                           body->results.n, plural(body->results.n), n->n_in);
    return STATUS_OK;
}

static Status verify_syntax(const Verifier *v, const Node *n) {
    switch (n->op->syntax) {
    case SYNTAX_CLUSTER:
        if (!n->mesh) return REFUSE_NODE(v->cx, n, "this %s has no mesh", n->op->name);
        return verify_yields(v, n, n->n_in);
    case SYNTAX_BLOCK: return verify_yields(v, n, 0);
    case SYNTAX_IF: TRY(verify_conditions(v, n, n->n_in)); return verify_yields(v, n, 0);
    case SYNTAX_WHILE: return verify_while(v, n);
    case SYNTAX_CALL: return verify_call(v, n);
    default: return STATUS_OK;
    }
}

/* Kernels rely on what `infer` checks, so it is run again on a lowered text. */
static Status verify_types(const Verifier *v, const Node *n) {
    if (!n->op->infer)
        return n->op->expand && !n->op->prepare && n->op->syntax == SYNTAX_PLAIN
                   ? REFUSE_NODE(v->cx, n, "%s must have become core ops by now", n->op->name)
                   : STATUS_OK;
    Type few[4];
    Type *types = n->n_out <= COUNT_OF(few) ? few : NEW_ARRAY(v->scratch, Type, n->n_out);
    for (int i = 0; i < n->n_out; i++) types[i] = n->out[i]->type;
    TRY(n->op->infer(v->cx, n, types));
    for (int i = 0; i < n->n_out; i++)
        if (!same_type(&types[i], &n->out[i]->type))
            return REFUSE_NODE(v->cx, n, "%s is declared as %s, but is %s",
                               value_text(v, n->out[i]), type_text(v->scratch, &n->out[i]->type),
                               type_text(v->scratch, &types[i]));
    return STATUS_OK;
}

static bool touches_layouts(const Node *n) {
    for (int i = 0; i < n->n_in; i++)
        if (n->in[i] && n->in[i]->layout) return true;
    for (int i = 0; i < n->n_out; i++)
        if (n->out[i]->layout) return true;
    return false;
}

static bool has_mesh(const Node *n) {
    while (n && !n->mesh) n = n->parent->owner;
    return n != NULL;
}

static Status verify_form(const Verifier *v, const Node *n) {
    Form form = v->module->form;
    if (form == FORM_SOURCE && n->op->flags & OP_LOWERED)
        return REFUSE_NODE(v->cx, n, "%s is made by the compiler, and cannot stand in a program",
                           n->op->name);
    if (form < FORM_TYPED && n->opset < n->op->since)
        return REFUSE_NODE(v->cx, n, "%s needs opset %d or later, but this is opset %d",
                           n->op->name, n->op->since, n->opset);
    if (form >= FORM_LOCAL && !n->n_regions && touches_layouts(n) && !has_mesh(n))
        return REFUSE_NODE(v->cx, n, "%s works on tiles, but has no mesh", n->op->name);
    return form >= FORM_TYPED ? verify_types(v, n) : STATUS_OK;
}

static Status verify_region(Verifier *v, Loc loc, const Region *r);

static Status verify_node(Verifier *v, const Node *n) {
    for (int i = 0; i < n->n_in; i++)
        if (n->in[i]) TRY(verify_use(v, node_loc(n), n->in[i]));
    TRY(verify_signature(v->cx, n));
    TRY(verify_syntax(v, n));
    if (n->n_regions && v->depth == MAX_NESTING)
        return REFUSE_NODE(v->cx, n, "regions nest deeper than the limit of %d", MAX_NESTING);
    v->depth++;
    for (int i = 0; i < n->n_regions; i++) TRY(verify_region(v, node_loc(n), n->regions[i]));
    v->depth--;
    if (v->module->form >= FORM_SORTED) TRY(define_results(v, n));
    return verify_form(v, n);
}

static Status verify_region(Verifier *v, Loc loc, const Region *r) {
    for (int i = 0; i < r->args.n; i++) TRY(define(v, loc, r->args.at[i]));
    EACH_NODE(n, r) {
        if (n->parent != r) return REFUSE_NODE(v->cx, n, "it is linked into another region");
        if (v->module->form < FORM_SORTED) TRY(define_results(v, n));
    }
    EACH_NODE(n, r) TRY(verify_node(v, n));
    for (int i = 0; i < r->results.n; i++) {
        if (!r->results.at[i]) return REFUSE(v->cx, loc, "result %d is missing", i + 1);
        TRY(verify_use(v, loc, r->results.at[i]));
    }
    for (int i = 0; i < r->args.n; i++) v->visible[r->args.at[i]->id] = NULL;
    EACH_NODE(n, r)
        for (int i = 0; i < n->n_out; i++) v->visible[n->out[i]->id] = NULL;
    return STATUS_OK;
}

static Status verify_main(const Verifier *v) {
    const Func *f = module_main(v->module);
    if (!f)
        return REFUSE(v->cx, FILE_LOC(v->module->path),
                      "there is no function @main, which is where a program starts");
    if (f->result_names.n != f->body.results.n)
        return REFUSE(v->cx, f->loc, "@main has %d results, but %d names for them",
                      f->body.results.n, f->result_names.n);
    Map inputs = {0};
    for (int i = 0; i < f->body.args.n; i++) {
        Value *input = f->body.args.at[i];
        if (!input->name && v->module->form >= FORM_LOCAL) continue;
        if (!input->name) return REFUSE(v->cx, f->loc, "input %d has no name", i + 1);
        void **slot = map_slot_name(v->scratch, &inputs, input->name);
        if (*slot) return REFUSE(v->cx, f->loc, "two inputs are named \"%s\"", input->name);
        *slot = input;
    }
    return STATUS_OK;
}

static Status verify_assignment(const Verifier *v) {
    const Module *m = v->module;
    if (m->assignment.n == 0) return STATUS_OK;
    bool *taken = NEW_ARRAY(v->scratch, bool, MAX_DEVICES);
    for (int device = 0; device < m->assignment.n; device++) {
        int rank = m->assignment.at[device];
        if (rank < 0 || rank >= MAX_DEVICES || taken[rank])
            return REFUSE(v->cx, FILE_LOC(m->path),
                          "the assignment puts device %d on rank %d; each needs a rank of its own",
                          device, rank);
        taken[rank] = true;
    }
    for (int i = 0; i < m->meshes.n; i++)
        if (m->meshes.at[i]->highest >= m->assignment.n)
            return REFUSE(v->cx, m->meshes.at[i]->loc,
                          "mesh @%s has device %d, but the assignment ends at device %d",
                          m->meshes.at[i]->name, m->meshes.at[i]->highest, m->assignment.n - 1);
    return STATUS_OK;
}

static Status verify_all(Verifier *v) {
    TRY(verify_main(v));
    TRY(verify_assignment(v));
    for (int i = 0; i < v->module->funcs.n; i++) {
        const Func *f = v->module->funcs.at[i];
        TRY(verify_region(v, f->loc, &f->body));
    }
    return STATUS_OK;
}

Status verify_module(const Module *m) {
    Verifier v = {m, m->cx, arena_child(&m->cx->scratch)};
    v.visible = NEW_ARRAY(v.scratch, const Value *, m->n_values);
    Status status = verify_all(&v);
    arena_reset(v.scratch);
    return status;
}
