#include "ops/defer.h"

#include "ops/evaluate.h"

typedef bool Test(const Builder *b, const Value *v);

static bool lies_in(const Node *owner, const Value *v) {
    for (const Region *r = value_region(v); r && r->owner; r = r->owner->parent)
        if (r->owner == owner) return true;
    return false;
}

static bool any_outer(const Builder *b, const Node *owner, Values values, Test *test) {
    for (int i = 0; i < values.n; i++)
        if (values.at[i] && !lies_in(owner, values.at[i]) &&
            test(b, cloner_get(b->scope, values.at[i])))
            return true;
    return false;
}

static bool any_captured(const Builder *b, const Node *owner, const Region *r, Test *test) {
    EACH_NODE(n, r) {
        if (any_outer(b, owner, node_inputs(n), test)) return true;
        for (int k = 0; k < n->n_regions; k++)
            if (any_captured(b, owner, n->regions[k], test)) return true;
    }
    return any_outer(b, owner, VALUES_OF(r->results), test);
}

/* Of the operands of `n`, and of the values that its regions use from outside. */
static bool any_used(const Builder *b, const Node *n, Test *test) {
    for (int i = 0; i < n->n_in; i++)
        if (n->in[i] && test(b, n->in[i])) return true;
    for (int r = 0; r < n->n_regions; r++)
        if (any_captured(b, n->regions[r]->owner, n->regions[r], test)) return true;
    return false;
}

static bool is_computed(const Builder *b, const Value *v) {
    if (value_is_wrapped(v)) return any_used(b, v->def, is_computed);
    return evaluator_dependence(b->evaluator, v) > DEPENDS_ON_INPUTS;
}

void defer_node(Builder *b, Node *n, Value **out) {
    Deferral *d = b->deferral;
    if (!d->first) d->first = n->origin, d->first_wanted = d->wanted;
    Region **borrowed = n->regions;
    n->regions = NEW_ARRAY(b->module->arena, Region *, n->n_regions);
    for (int r = 0; r < n->n_regions; r++) {
        n->regions[r] = NEW(b->module->arena, Region);
        n->regions[r]->owner = n;
        clone_region(b->scope, borrowed[r], n->regions[r]);
    }
    node_insert(&d->later, NULL, n);
    for (int i = 0; i < n->n_out; i++) out[i] = n->out[i];
}

Status build_guarded(Builder *b, Status (*body)(Ctx *, void *), void *argument) {
    const Node *kept = last_built(b), *kept_later = b->deferral ? b->deferral->later.last : NULL;
    Status status = ctx_guard(b->cx, body, argument);
    if (status != STATUS_REFUSED) return status;
    while (last_built(b) != kept) node_unlink(last_built(b));
    while (b->deferral && b->deferral->later.last != kept_later)
        node_unlink(b->deferral->later.last);
    return status;
}

typedef struct {
    Builder builder;
    Node *node;
    Value **out;
    void (*settle)(Builder *b, Node *n, Value **out);
} Attempt;

static Status attempt(Ctx *cx, void *argument) {
    Attempt *a = argument;
    (void)cx;
    a->settle(&a->builder, a->node, a->out);
    return STATUS_OK;
}

void settle_or_defer(Builder *b, Node *n, Value **out,
                     void (*settle)(Builder *b, Node *n, Value **out)) {
    if (b->deferral->later.first && any_used(b, n, value_is_deferred)) {
        defer_node(b, n, out);
        return;
    }
    Attempt a = {.builder = *b, .node = n, .out = out, .settle = settle};
    a.builder.defers = false;
    a.builder.deferrable = n;
    b->deferral->is_blocked = false;
    Status status = build_guarded(b, attempt, &a);
    if (status == STATUS_OK) return;
    if (status != STATUS_REFUSED || !b->deferral->is_blocked) ctx_escape(b->cx, status);
    b->deferral->is_blocked = false;
    if (any_used(b, n, is_computed)) {
        defer_node(b, n, out);
        return;
    }
    /* What it wants is computed in its own regions, so waiting would not help. */
    a.builder.deferral = NULL;
    a.builder.deferrable = NULL;
    settle(&a.builder, n, out);
}
