#include "lowering/shard/split_propagation.h"

enum { FEW_OPERANDS = 16 };

SplitPropagation *split_propagation_new(Module *m, bool backwards) {
    Arena *scratch = &m->cx->scratch;
    SplitPropagation *f = NEW(scratch, SplitPropagation);
    *f = (SplitPropagation){.module = m,
                            .constants = find_constants(m, ALL_CONSTANTS),
                            .users = index_users(m),
                            .backwards = backwards,
                            .marks = NEW_ARRAY(scratch, Split, m->n_values),
                            .works = NEW_ARRAY(scratch, FactorSplit, m->n_nodes),
                            .rule = {.arena = scratch}};
    for (int id = 0; id < m->n_nodes; id++) f->works[id] = UNSPLIT;
    return f;
}

PropagationPoint split_propagation_begin(SplitPropagation *f) {
    f->stopped_bytes = 0;
    f->blocker = NULL;
    f->n_refinements = 0;
    return (PropagationPoint){f->marked.n, f->entered.n};
}

void split_propagation_undo(SplitPropagation *f, PropagationPoint point) {
    while (f->marked.n > point.n_marked) f->marks[f->marked.at[--f->marked.n]->id] = (Split){0};
    while (f->entered.n > point.n_entered) f->works[f->entered.at[--f->entered.n]->id] = UNSPLIT;
    f->next = f->marked.n;
}

void split_propagation_mark(SplitPropagation *f, Value *v, Split s) {
    if (s.kind == SPLIT_WHOLE || f->constants[v->id] || f->marks[v->id].kind != SPLIT_WHOLE) return;
    f->marks[v->id] = s;
    PUSH(f->rule.arena, &f->marked, v);
}

static void stop_at(SplitPropagation *f, const Node *n, const Value *v) {
    f->stopped_bytes += (double)type_bytes(&v->type);
    f->n_stops++;
    if (!f->blocker) f->blocker = n;
}

/* Valid until the next call. Each operand asks for the rule, so an op with many has it cached. */
static const Factors *rule_of(SplitPropagation *f, const Node *n) {
    Arena *a = f->rule.arena;
    Factors *rule = &f->rule;
    if (n->n_in > FEW_OPERANDS) {
        void **kept = map_slot(a, &f->wide_rules, &n->id, sizeof n->id);
        if (*kept) return *kept;
        *kept = rule = COPY_ARRAY(a, Factors, &(Factors){a}, 1);
    }
    load_rule(rule, n);
    return rule;
}

void split_propagation_enter(SplitPropagation *f, Node *n, FactorSplit work) {
    const Factors *rule = rule_of(f, n);
    f->works[n->id] = work;
    PUSH(f->rule.arena, &f->entered, n);
    for (int i = f->backwards ? 0 : n->n_in; i < n->n_in + n->n_out; i++) {
        Value *v = port_value(n, port_at(n, i));
        if (v) split_propagation_mark(f, v, split_of_port(rule, port_at(n, i), work));
    }
    if (rule->kinds[work.factor] == FACTOR_SUM) stop_at(f, n, n->out[0]);
}

/* Each factor that covers only a part of the units suggests that part as a refinement. */
static void find_refinements(SplitPropagation *f, const Node *n, NodePort port) {
    const Factors *rule = rule_of(f, n);
    const Value *v = port_value(n, port);
    Split s = f->marks[v->id];
    int64_t start = s.outer, end = v->type.dims[s.axis] / s.inner;
    for (int factor = 0; factor < rule->n && f->n_refinements < MAX_REFINEMENTS; factor++) {
        FactorPlace place = factor_place(rule, port, factor);
        if (place.axis != s.axis || rule->kinds[factor] == FACTOR_WHOLE) continue;
        int64_t factor_end = place.before * rule->sizes[factor];
        int64_t low = max_i64(start, place.before), high = min_i64(end, factor_end);
        if (high <= low || (low == start && high == end)) continue;
        if (low % start || low % place.before || high % low || end % high || factor_end % high)
            continue;
        f->refinements[f->n_refinements++] = (Refinement){low / start, end / high};
    }
}

static bool same_work(FactorSplit a, FactorSplit b) {
    return a.factor == b.factor && a.outer == b.outer && a.inner == b.inner;
}

static FactorSplit work_for(SplitPropagation *f, const Node *n, NodePort port) {
    return split_of_work(rule_of(f, n), n, port, f->marks[port_value(n, port)->id]);
}

/* Whether the op's `distribute` takes the split axis in, as a search for the largest element does,
 * and exchanges only what it has found. */
static bool absorbs_split(const SplitPropagation *f, const Node *n, NodePort port) {
    if (!f->backwards || port.result || !n->op->distribute) return false;
    Factors rule = {.arena = f->rule.arena, .coupled = true};
    load_rule(&rule, n);
    const int factor = split_of_work(&rule, n, port, f->marks[port_value(n, port)->id]).factor;
    return factor >= 0 && rule.kinds[factor] == FACTOR_COUPLED &&
           factor_place(&rule, RESULT_PORT(0), factor).axis < 0;
}

static void visit(SplitPropagation *f, Node *n, NodePort port) {
    const Value *v = port_value(n, port);
    FactorSplit work = work_for(f, n, port);
    if (work.factor >= 0 && f->works[n->id].factor < 0) {
        split_propagation_enter(f, n, work);
        return;
    }
    if (work.factor >= 0 && same_work(work, f->works[n->id])) return;
    if (work.factor < 0 && absorbs_split(f, n, port)) return;
    if (work.factor < 0 && f->n_refinements == 0) find_refinements(f, n, port);
    /* Cutting a whole result down to a tile moves nothing, but repeats the op on every device. */
    if (!port.result || n->op->factors) stop_at(f, n, v);
}

static void visit_users(SplitPropagation *f, Value *v, bool only_blockers) {
    for (int u = f->users.first[v->id]; u < f->users.first[v->id + 1]; u++) {
        Node *user = f->users.users[u];
        NodePort port = INPUT_PORT(f->users.operands[u]);
        if (!only_blockers || work_for(f, user, port).factor < 0) visit(f, user, port);
    }
}

/* Whether the op that makes `v` is split only because `v` is. */
static bool is_seed(const SplitPropagation *f, const Value *v) {
    bool follows = !v->def || f->works[v->def->id].factor < 0;
    for (int i = 0; !follows && i < v->def->n_in; i++)
        follows = v->def->in[i] && f->marks[v->def->in[i]->id].kind == SPLIT_AXIS;
    return !follows;
}

/* What one user needs whole stays whole for all of them. Otherwise a split would run down a
 * residual stream, to be gathered again at every normalisation. */
static bool stays_whole(SplitPropagation *f, Value *v) {
    if (is_seed(f, v)) return false;
    int stops = f->n_stops;
    visit_users(f, v, true);
    if (f->n_stops > stops) f->marks[v->id] = (Split){SPLIT_WHOLE};
    return f->n_stops > stops;
}

void split_propagation_run(SplitPropagation *f) {
    while (f->next < f->marked.n) {
        Value *v = f->marked.at[f->next++];
        if (f->marks[v->id].kind != SPLIT_AXIS || (f->backwards && stays_whole(f, v))) continue;
        if (f->backwards && v->def) visit(f, v->def, RESULT_PORT(v->index));
        visit_users(f, v, false);
    }
}
