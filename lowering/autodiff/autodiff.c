/* autodiff: reverse mode. Turns @main into its VJP, which gives the loss and a pullback closure,
 * and applies that to ones.
 *
 * Each op on the path gets a pullback function, built by its rule, and a closure that captures the
 * forward values that the rule used. A region's pullback captures those closures and applies them
 * in reverse. An `if` is an op whose pullback runs the VJP of the branch that was taken.
 *
 * The forward pass is already placed, split and cut into micro-batches. A backward op stays on
 * its forward op's mesh, and a gradient takes the layout of its value, so all data flows back the
 * way that it came. */
#include "lowering/autodiff/activity.h"
#include "lowering/autodiff/closures.h"
#include "lowering/autodiff/variables.h"
#include "lowering/passes.h"
#include "lowering/shard/windows.h"
#include "ops/grad/grad.h"

/* The pullback of one region, while it is built. */
typedef struct {
    Module *module;
    Arena *scratch;
    Activity activity;
    Func *func;
    ValueVec closures; /* What it captures. */
} Pullback;

static Func *new_function(Module *m, const char *of, Loc loc) {
    Func *f = NULL;
    const char *name = arena_printf(&m->cx->scratch, "%s.pullback.%d", of, m->funcs.n);
    Status status = module_add_func(m, name, loc, &f);
    if (status != STATUS_OK) ctx_escape(m->cx, status);
    return f;
}

static Builder builder_in(Module *m, Region *r, const Origin *origin, const Mesh *mesh) {
    return (Builder){m->cx, m, r, .origin = origin, .mesh = mesh};
}

static Node *add_apply(Builder *b, Value *closure, Values args, const Func *callee) {
    Site site = {b->region, b->before, b->origin};
    Node *n = add_node(b->module, site, &op_apply, args, NO_ATTRS, callee->body.results.n);
    node_insert_operand(b->module, n, 0, closure);
    for (int i = 0; i < n->n_out; i++) n->out[i]->type = callee->body.results.at[i]->type;
    return n;
}

/* ---- Capturing */

static void capture_values(Cloner *c, Func *f, Value **values, int n, ValueVec *captures) {
    for (int i = 0; i < n; i++) {
        if (!values[i]) continue;
        const Region *home = value_region(values[i]);
        while (home->owner) home = home->owner->parent;
        if (home == &f->body) continue;
        if (cloner_get(c, values[i]) == values[i]) {
            PUSH(c->arena, captures, values[i]);
            cloner_map(c, values[i],
                       region_add_arg(c->module, &f->body, &values[i]->type, values[i]->name));
        }
        values[i] = cloner_get(c, values[i]);
    }
}

static void capture_region(Cloner *c, Func *f, Region *r, ValueVec *captures) {
    EACH_NODE(n, r) {
        capture_values(c, f, n->in, n->n_in, captures);
        for (int k = 0; k < n->n_regions; k++) capture_region(c, f, n->regions[k], captures);
    }
    capture_values(c, f, r->results.at, r->results.n, captures);
}

/* Makes what `f` uses from outside its last arguments, and binds them right after `forward`. */
static Value *close_over(Module *m, Func *f, const Node *forward) {
    ValueVec captures = {0};
    capture_region(&(Cloner){.module = m, .arena = &m->cx->scratch}, f, &f->body, &captures);
    Site after = {forward->parent, forward->next, forward->origin};
    return add_closure(m, after, f, VALUES_OF(captures));
}

/* ---- The pullback of one op */

static void build_vjp(Builder *b, const char *name, Values outputs, Values seeds, Values wrt,
                      Value **gradients);

static ValueVec varying_uses(Pullback *p, const Node *n) {
    ValueVec all = {0}, uses = {0};
    Map seen = {0};
    node_dependencies(p->scratch, n, &all);
    for (int i = 0; i < all.n; i++) {
        void **slot = map_slot(p->scratch, &seen, &all.at[i]->id, sizeof all.at[i]->id);
        if (!*slot && varying(&p->activity, all.at[i])) PUSH(p->scratch, &uses, all.at[i]);
        *slot = all.at[i];
    }
    return uses;
}

/* The backward pass has no forks of its own. */
static void copy_branch(Module *m, const Region *from, Region *to) {
    clone_region(&(Cloner){.module = m, .arena = &m->cx->scratch}, from, to);
    EACH_NESTED_NODE(n, to) {
        n->fork = 0;
        if (node_attr(n, "sender")) node_set_attr(m->arena, n, INT_ATTR("sender", 0));
    }
}

/* A branch's values do not outlive it, so it is run again. `results` are those with a gradient.
 * Returns the values that the pullback gives the gradients of. */
static ValueVec pull_back_if(Pullback *p, Builder *b, const Node *n, ValueVec results) {
    Module *m = p->module;
    ValueVec uses = varying_uses(p, n);
    Node *back =
        add_node(m, (Site){b->region, NULL, n->origin}, &op_if, node_inputs(n), NO_ATTRS, uses.n);
    back->mesh = n->mesh;
    for (int k = 0; k < n->n_regions; k++) {
        Region *branch = back->regions[k];
        copy_branch(m, n->regions[k], branch);
        Value **outputs = NEW_ARRAY(p->scratch, Value *, results.n);
        for (int i = 0; i < results.n; i++) outputs[i] = branch->results.at[results.at[i]->index];
        branch->results = (ValueVec){NEW_ARRAY(m->arena, Value *, uses.n), uses.n, uses.n};
        Builder inside = builder_in(m, branch, n->origin, n->mesh);
        build_vjp(&inside, "branch", (Values){outputs, results.n}, VALUES_OF(b->region->args),
                  VALUES_OF(uses), branch->results.at);
        for (int i = 0; i < uses.n; i++)
            if (!branch->results.at[i])
                branch->results.at[i] = build_zeros(&inside, &uses.at[i]->type);
    }
    for (int i = 0; i < uses.n; i++) {
        back->out[i]->type = uses.at[i]->type;
        PUSH(m->arena, &b->region->results, back->out[i]);
    }
    return uses;
}

static ValueVec pull_back_by_rule(Pullback *p, Builder *b, const Node *n) {
    if (n->op->syntax == SYNTAX_WHILE)
        refuse_gradient(b->cx, n,
                        arena_printf(p->scratch,
                                     "a loop without a constant count of at most %d trips",
                                     MAX_DIFFERENTIATED_TRIPS));
    if (!n->op->grad) refuse_gradient(b->cx, n, node_loc(n).op ? node_loc(n).op : n->op->name);
    ValueVec inputs = {0};
    for (int i = 0; i < n->n_in; i++) {
        if (!varying(&p->activity, n->in[i])) continue;
        Value *dx = n->op->grad(b, n, i, b->region->args.at[0]);
        if (!dx) continue;
        PUSH(p->scratch, &inputs, n->in[i]);
        PUSH(p->module->arena, &b->region->results, dx);
    }
    return inputs;
}

/* ---- The pullback of a region */

static void add_term(Pullback *p, const Value *v, Value *term) {
    Varying *state = varying(&p->activity, v);
    if (state) PUSH(p->scratch, &state->terms, term);
}

/* A slice along a split axis exists only in the ranges that its users read, and likewise its
 * gradient need not be dealt out evenly on its way. */
static bool is_shifted_slice(const Pullback *p, const Value *v) {
    Layout unused;
    return node_has(v->def, OP_VIEW) && v->def->mesh &&
           natural_layout(&(Factors){.arena = p->scratch}, v->def, &unused);
}

/* NULL if it is zero. Terms are added in the order of the forward pass, so that those of one
 * micro-batch need not wait for a later one's. */
static Value *gradient_of(Pullback *p, const Value *v, const Origin *origin) {
    const Varying *state = varying(&p->activity, v);
    if (!state || state->terms.n == 0) return NULL;
    const Mesh *mesh = value_mesh(p->module, v);
    Builder b = builder_in(p->module, &p->func->body, v->def ? v->def->origin : origin, mesh);
    Value *sum = state->terms.at[state->terms.n - 1];
    for (int i = state->terms.n - 2; i >= 0; i--)
        sum = build2(&b, &op_Add, sum, state->terms.at[i]);
    if (mesh->n_devices > 1 && !is_shifted_slice(p, v)) {
        sum = build1(&b, &op_transfer, sum);
        sum->layout = layout_keep(p->module, without_partial(*v->layout));
    }
    if (v->name && sum->def) sum->name = arena_printf(p->module->arena, "%s.grad", v->name);
    return sum;
}

static void pull_back(Pullback *p, const Node *n) {
    Module *m = p->module;
    ValueVec results = {0}, seeds = {0};
    for (int i = 0; i < n->n_out; i++) {
        Value *dy = gradient_of(p, n->out[i], n->origin);
        if (!dy) continue;
        PUSH(p->scratch, &results, n->out[i]);
        PUSH(p->scratch, &seeds, dy);
    }
    if (seeds.n == 0) return;
    Func *f = new_function(m, n->op->name, node_loc(n));
    for (int i = 0; i < seeds.n; i++) region_add_arg(m, &f->body, &seeds.at[i]->type, "seed");
    Builder b = builder_in(m, &f->body, n->origin, n->mesh);
    ValueVec inputs =
        n->op->syntax == SYNTAX_IF ? pull_back_if(p, &b, n, results) : pull_back_by_rule(p, &b, n);
    /* The host collects a micro-batch's rows during a later one, but its seed is due at once. */
    EACH_NODE(inner, &f->body) inner->microbatch = n->mesh == host_mesh(m) ? 0 : n->microbatch;

    Value *closure = close_over(m, f, n);
    PUSH(p->scratch, &p->closures, closure);
    b.region = &p->func->body;
    Node *call =
        add_apply(&b, region_add_arg(m, b.region, &closure->type, "pullback"), VALUES_OF(seeds), f);
    for (int i = 0; i < inputs.n; i++) add_term(p, inputs.at[i], call->out[i]);
}

/* Makes the builder's region a VJP, and applies its pullback to `seeds`, the gradients of
 * `outputs`. Fills one gradient for each of `wrt`; NULL stands for zero. */
static void build_vjp(Builder *b, const char *name, Values outputs, Values seeds, Values wrt,
                      Value **gradients) {
    Module *m = b->module;
    Arena *scratch = &m->cx->scratch;
    Pullback p = {m, scratch, {.arena = scratch}, new_function(m, name, b->origin->loc)};
    Region *body = &p.func->body;
    NodeVec active = {0};
    mark_varying(&p.activity, wrt);
    EACH_NODE(n, b->region)
        if (spread_activity(&p.activity, n)) PUSH(scratch, &active, n);
    for (int i = 0; i < outputs.n; i++)
        add_term(&p, outputs.at[i], region_add_arg(m, body, &seeds.at[i]->type, "seed"));
    while (active.n) pull_back(&p, active.at[--active.n]);

    for (int i = 0; i < wrt.n; i++) {
        gradients[i] = gradient_of(&p, wrt.at[i], b->origin);
        if (gradients[i]) PUSH(m->arena, &body->results, gradients[i]);
    }
    Value *closure =
        add_closure(m, (Site){b->region, NULL, b->origin}, p.func, VALUES_OF(p.closures));
    const Node *call = add_apply(b, closure, seeds, p.func);
    for (int i = 0, next = 0; i < wrt.n; i++)
        if (gradients[i]) gradients[i] = call->out[next++];
}

/* ---- The pass */

static Status check_float(const Module *m, const char *role, const char *name, const Type *type) {
    if (dtype_is_float(type->dtype)) return STATUS_OK;
    return REFUSE(m->cx, FILE_LOC(m->path),
                  "%s \"%s\" is %s, but only floating-point values have gradients", role, name,
                  type_text(&m->cx->scratch, type));
}

static void return_gradient(Builder *b, const char *name, const Type *type, Value *gradient) {
    Module *m = b->module;
    PUSH(m->arena, &main_body(m)->results, gradient ? gradient : build_zeros(b, type));
    PUSH(m->arena, &module_main(m)->result_names, arena_printf(m->arena, "%s.grad", name));
}

static void keep_gradient(Module *m, const char *name, const Value *weight, Value *gradient) {
    add_value(m, (Site){main_body(m), NULL, weight->def->origin}, &op_gradient, VALUES(gradient),
              ATTRS(STRING_ATTR("name", name)), &weight->type, weight->layout);
}

static Status differentiate(Lowering *l, Value *loss) {
    Module *m = l->module;
    Values wrt = find_wrt(l);
    Builder b = builder_in(m, main_body(m), origin_new(m, module_main(m)->loc), host_mesh(m));
    Value **gradients = NEW_ARRAY(&l->cx->scratch, Value *, wrt.n);
    Value *ones = build_full(&b, loss->type.dtype, DIMS_OF(&loss->type), 1);
    build_vjp(&b, "main", VALUES(loss), VALUES(ones), wrt, gradients);
    for (int i = 0; i < wrt.n; i++) {
        const char *name = m->wrt.at[i].name;
        const Type *type = wrt.at[i] ? &wrt.at[i]->type : &m->wrt.at[i].tensor.type;
        TRY(check_float(m, "the tensor", name, type));
        if (l->options->gradient_use == GRADIENTS_RETURNED)
            return_gradient(&b, name, type, gradients[i]);
        else if (wrt.at[i] && gradients[i])
            keep_gradient(m, name, wrt.at[i], gradients[i]);
    }
    l->differentiated = true;
    return STATUS_OK;
}

Status pass_autodiff(Lowering *l) {
    l->unchanged = l->module->wrt.n == 0;
    if (l->unchanged) return STATUS_OK;
    Func *entry = module_main(l->module);
    if (entry->body.results.n == 0)
        return REFUSE(l->cx, entry->loc, "has no output to differentiate");
    make_variables(l->module);
    Value *loss = entry->body.results.at[--entry->body.results.n];
    TRY(check_float(l->module, "the loss", entry->result_names.at[--entry->result_names.n],
                    &loss->type));
    if (l->options->gradient_use != GRADIENTS_SKIPPED) TRY(differentiate(l, loss));
    l->module->wrt.n = 0;
    return STATUS_OK;
}
