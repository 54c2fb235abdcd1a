/* Finds a tensor split from the structure of the graph alone.
 *
 * Each product with a weight that no earlier propagation has reached is split by the weight's own
 * axis. In a feed-forward block that propagation ends at the second product, as a partial sum. In
 * attention it meets a reshape into heads that it cannot pass, so it is tried again with whole
 * heads as its units, runs back into the other two projections, and ends at the output projection.
 * Of the splits tried, the one that leaves the fewest bytes to gather or sum for the work that it
 * divides is kept. */
#include <math.h>

#include "lowering/shard/split_propagation.h"

enum { MAX_TRIALS = 24 }; /* Per seed. */

/* Splitting a lookup table or a router costs an exchange, so it must be this share of the model. */
static const double LARGE_TABLE_SHARE = 0.02;

typedef struct {
    SplitPropagation *propagation;
    Node *seed;
    FactorSplit best;
    double least_bytes_per_flop;
    int trials;
} Search;

static void try_split(Search *s, FactorSplit work) {
    if (s->trials++ >= MAX_TRIALS) return;
    SplitPropagation *f = s->propagation;
    PropagationPoint start = split_propagation_begin(f);
    split_propagation_enter(f, s->seed, work);
    split_propagation_run(f);
    double flops = 1;
    for (int i = start.n_entered; i < f->entered.n; i++)
        if (f->entered.at[i]->op->flops) flops += f->entered.at[i]->op->flops(f->entered.at[i]);
    split_propagation_undo(f, start);
    double bytes_per_flop = f->stopped_bytes / flops;
    if (bytes_per_flop < s->least_bytes_per_flop)
        s->best = work, s->least_bytes_per_flop = bytes_per_flop;
    Refinement options[MAX_REFINEMENTS];
    int n_options = f->n_refinements;
    memcpy(options, f->refinements, sizeof options);
    for (int i = 0; i < n_options; i++)
        try_split(s, (FactorSplit){.factor = work.factor,
                                   .outer = work.outer * options[i].outer,
                                   .inner = work.inner * options[i].inner});
}

/* The largest constant operand, or else a last operand that is an input of the model. */
static int weight_operand(const SplitPropagation *f, const Node *n) {
    int weight = -1;
    for (int i = 0; i < n->n_in; i++)
        if (n->in[i] && f->constants[n->in[i]->id] &&
            (weight < 0 || type_bytes(&n->in[i]->type) > type_bytes(&n->in[weight]->type)))
            weight = i;
    if (weight < 0 && n->op->flops && n->n_in > 1 && n->in[1] && !n->in[1]->def) weight = 1;
    return weight;
}

/* The largest factor of that kind which the weight has. Of the computed operands, a grouped
 * convolution's shares it, so one that none of them has comes first. */
static int own_factor(const SplitPropagation *f, const Node *n, int weight, FactorKind kind) {
    int best = -1;
    int64_t best_rank = 0;
    for (int factor = 0; factor < f->rule.n; factor++) {
        if (f->rule.kinds[factor] != kind || f->rule.sizes[factor] < 2) continue;
        bool shared = false;
        for (int i = 0; i < n->n_in; i++)
            shared |= i != weight && n->in[i] && !f->constants[n->in[i]->id] &&
                      factor_place(&f->rule, INPUT_PORT(i), factor).axis >= 0;
        int64_t rank = f->rule.sizes[factor] + (shared ? 0 : MAX_ELEMENTS);
        if (factor_place(&f->rule, INPUT_PORT(weight), factor).axis >= 0 && rank > best_rank)
            best = factor, best_rank = rank;
    }
    return best;
}

/* Whether the product's results are ranked next, perhaps after a softmax, as a router's are. */
static bool is_ranked(const SplitPropagation *f, const Node *n) {
    do {
        const int first = f->users.first[n->out[0]->id];
        n = f->users.first[n->out[0]->id + 1] == first + 1 ? f->users.users[first] : NULL;
    } while (n && node_is(n, &op_softmax));
    return node_is(n, &op_top_k);
}

/* Unequal shares would cut columns anywhere. Whole panels of them suit the kernels better. */
static FactorSplit in_whole_panels(SplitPropagation *f, Node *n, const Search *found) {
    enum { PANEL = 64, LEAST_PANELS_EACH = 16 };
    const FactorSplit best = found->best;
    if (!n->mesh || !mesh_has_shares(n->mesh) || best.inner > 1) return best;
    load_rule(&f->rule, n);
    const int64_t units = f->rule.sizes[best.factor] / best.outer;
    const MeshDim *innermost = &n->mesh->dims[n->mesh->n_dims - 1];
    int64_t panel = PANEL;
    while (panel > 1 && (units % panel || units / panel < LEAST_PANELS_EACH * innermost->size))
        panel /= 2;
    Search coarse = {
        .propagation = f, .seed = n, .least_bytes_per_flop = INFINITY, .trials = MAX_TRIALS - 1};
    try_split(&coarse, (FactorSplit){.factor = best.factor, .outer = best.outer, .inner = panel});
    return coarse.least_bytes_per_flop <= found->least_bytes_per_flop ? coarse.best : best;
}

static void seed_at(SplitPropagation *f, Node *n, double model_bytes) {
    int weight = weight_operand(f, n);
    if (weight < 0) return;
    bool is_table = (double)type_bytes(&n->in[weight]->type) >= LARGE_TABLE_SHARE * model_bytes;
    if (!is_table && (!n->op->flops || is_ranked(f, n))) return;
    load_rule(&f->rule, n);
    int factor = own_factor(f, n, weight, n->op->flops ? FACTOR_FREE : FACTOR_SUM);
    if (factor < 0) return;
    Search search = {
        .propagation = f, .seed = n, .best = UNSPLIT, .least_bytes_per_flop = INFINITY};
    try_split(&search, (FactorSplit){.factor = factor, .outer = 1, .inner = 1});
    split_propagation_enter(f, n, in_whole_panels(f, n, &search));
    split_propagation_run(f);
}

SplitPropagation *propagate_weight_split(Module *m) {
    SplitPropagation *f = split_propagation_new(m, true);
    double model_bytes = 0;
    EACH_NESTED_NODE(n, main_body(m))
        if (node_has(n, OP_STORED)) model_bytes += (double)type_bytes(&n->out[0]->type);
    EACH_NESTED_NODE(n, main_body(m))
        if (n->op->factors && f->works[n->id].factor < 0 && !is_constant_node(f->constants, n))
            seed_at(f, n, model_bytes);
    return f;
}
