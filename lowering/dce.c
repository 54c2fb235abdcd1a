/* dce: removes ops whose results nothing uses. One walk backwards is enough, since uses follow
 * definitions. It resolves the operands of those that stay. */
#include "lowering/passes.h"

static void mark_live(bool *live, Values values) {
    for (int i = 0; i < values.n; i++)
        if (values.at[i]) live[values.at[i]->id] = true;
}

static bool has_effect(const Node *n) {
    for (int r = 0; r < n->n_regions; r++)
        EACH_NODE(inner, n->regions[r])
            if (has_effect(inner)) return true;
    return (n->op->flags & OP_EFFECT) || n->op->syntax == SYNTAX_CALL;
}

static void sweep(bool *live, Region *r) {
    for (int i = 0; i < r->results.n; i++) r->results.at[i] = value_resolve(r->results.at[i]);
    mark_live(live, VALUES_OF(r->results));
    for (Node *n = r->last, *earlier; n; n = earlier) {
        earlier = n->prev;
        bool needed = false;
        for (int i = 0; i < n->n_out; i++) needed |= live[n->out[i]->id];
        if (!needed && !has_effect(n)) {
            node_unlink(n);
            continue;
        }
        node_resolve(n);
        mark_live(live, node_inputs(n));
        for (int k = 0; k < n->n_regions; k++) sweep(live, n->regions[k]);
    }
}

void remove_dead_nodes(const Module *m, Region *r) {
    sweep(NEW_ARRAY(&m->cx->scratch, bool, m->n_values), r);
}

Status pass_dce(Lowering *l) {
    bool *live = NEW_ARRAY(&l->cx->scratch, bool, l->module->n_values);
    for (int f = 0; f < l->module->funcs.n; f++) sweep(live, &l->module->funcs.at[f]->body);
    return STATUS_OK;
}
