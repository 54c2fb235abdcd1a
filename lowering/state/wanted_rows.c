/* wanted-rows: computes what follows a step program's last attention for the wanted tokens alone.
 *
 * The choice of rows moves from the logits towards the inputs, through each op whose rule has the
 * tokens as a free factor, and becomes a Gather where it can go no further. Leaves the ops on all
 * tokens for dce. */
#include "lowering/graph.h"
#include "lowering/passes.h"
#include "lowering/shard/sharding.h"
#include "ops/compose.h"

enum { MAX_DEPTH = 256 };

typedef struct {
    Module *module;
    Builder builder;
    Value *rows;
    int64_t n_tokens, n_rows;
    const bool *constants; /* By value id. */
    bool *needed_whole;    /* By node id: an attention depends on it. */
    Map chosen;
} Chooser;

static void mark_needed_whole(Chooser *c) {
    Arena *scratch = &c->module->cx->scratch;
    ValueVec uses = {0};
    c->needed_whole = NEW_ARRAY(scratch, bool, c->module->n_nodes);
    for (Node *n = main_body(c->module)->last; n; n = n->prev) {
        c->needed_whole[n->id] |= node_has(n, OP_PAGED);
        if (!c->needed_whole[n->id]) continue;
        node_dependencies(scratch, n, &uses);
        for (int i = 0; i < uses.n; i++)
            if (uses.at[i]->def) c->needed_whole[uses.at[i]->def->id] = true;
    }
}

/* `tokens` says where they lie in a value: its axis is outer x tokens x inner. */
static Type with_rows(const Chooser *c, Type type, Split tokens) {
    type.dims[tokens.axis] = tokens.outer * c->n_rows * tokens.inner;
    return type;
}

static Value *gather_rows(Chooser *c, Value *v, Split tokens) {
    Builder *b = &c->builder;
    const Type type = with_rows(c, v->type, tokens);
    if (tokens.outer * tokens.inner == 1) return build_gather(b, v, c->rows, tokens.axis);
    v = build_regroup(b, v, tokens.axis, tokens.axis + 1,
                      INTS(tokens.outer, c->n_tokens, tokens.inner));
    return build_reshape(b, build_gather(b, v, c->rows, tokens.axis + 1), DIMS_OF(&type));
}

static bool can_shrink(const Node *n, const Factors *rule, FactorSplit work) {
    bool can = work.factor >= 0 && rule->kinds[work.factor] == FACTOR_FREE;
    for (int i = 0; can && i < n->n_in + n->n_out; i++) {
        const Value *v = port_value(n, port_at(n, i));
        can = !(v && v->layout) && !factor_place(rule, port_at(n, i), work.factor).beside_whole;
    }
    return can;
}

static Value **slot_of(Chooser *c, const Value *v, Split tokens) {
    const int64_t key[] = {v->id, tokens.axis, tokens.outer, tokens.inner};
    return (Value **)map_slot(&c->module->cx->scratch, &c->chosen, key, sizeof key);
}

static Value *choose_rows(Chooser *c, Value *v, Split tokens, int depth) {
    Value *known = *slot_of(c, v, tokens);
    if (known) return known;
    Arena *scratch = &c->module->cx->scratch;
    const Node *n = v->def;
    Factors *rule = COPY_ARRAY(scratch, Factors, &(Factors){.arena = scratch}, 1);
    FactorSplit work = UNSPLIT;
    if (n && !c->needed_whole[n->id] && !c->constants[v->id] && depth < MAX_DEPTH) {
        load_rule(rule, n);
        work = split_of_work(rule, n, RESULT_PORT(v->index), tokens);
    }
    if (!n || !can_shrink(n, rule, work)) {
        Value *gathered = gather_rows(c, v, tokens);
        return *slot_of(c, v, tokens) = gathered;
    }
    Node *copy = clone_node(&(Cloner){.module = c->module, .arena = scratch}, n);
    for (int i = 0; i < n->n_in; i++) {
        Split own = split_of_port(rule, INPUT_PORT(i), work);
        if (own.kind == SPLIT_AXIS) copy->in[i] = choose_rows(c, n->in[i], own, depth + 1);
    }
    for (int i = 0; i < n->n_out; i++) {
        Split own = split_of_port(rule, RESULT_PORT(i), work);
        copy->out[i]->type = with_rows(c, n->out[i]->type, own);
        *slot_of(c, n->out[i], own) = copy->out[i];
    }
    node_insert(c->builder.region, c->builder.before, copy);
    return copy->out[v->index];
}

Status pass_wanted_rows(Lowering *l) {
    Module *m = l->module;
    Node *n = main_body(m)->last;
    while (n && !node_is(n, &op_wanted_rows)) n = n->prev;
    l->unchanged = !n;
    if (!n) return STATUS_OK;
    Chooser c = {.module = m,
                 .builder = builder_before(m, n),
                 .rows = n->in[1],
                 .n_tokens = n->in[0]->type.dims[1],
                 .n_rows = n->out[0]->type.dims[0],
                 .constants = find_constants(m, ALL_CONSTANTS)};
    mark_needed_whole(&c);
    const Split tokens = {.kind = SPLIT_AXIS, .axis = 1, .outer = 1, .inner = 1};
    Value *chosen = c.n_tokens > 1 ? choose_rows(&c, n->in[0], tokens, 0)
                    : c.n_rows > 1 ? gather_rows(&c, n->in[0], tokens)
                                   : n->in[0];
    value_replace(n->out[0], build_squeeze(&c.builder, chosen, 0));
    return STATUS_OK;
}
