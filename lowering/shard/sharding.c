#include "lowering/shard/sharding.h"

void load_rule(Factors *f, const Node *n) {
    f->n = f->uses.n = f->last_uses[0].n = f->last_uses[1].n = 0;
    f->combiner = COMBINER_SUM;
    if (n->op->factors) n->op->factors(n, f);
}

FactorPlace factor_place(const Factors *f, NodePort port, int factor) {
    FactorPlace place = {.axis = -1, .before = 1, .after = 1, .beside_whole = false};
    int last = factor_last_use(f, port.result, port.index), own = last;
    while (own >= 0 && f->uses.at[own].factor != factor) own = f->uses.at[own].previous;
    if (own < 0) return place;
    place.axis = f->uses.at[own].axis;
    for (int i = last; i >= 0; i = f->uses.at[i].previous) {
        const FactorUse *use = &f->uses.at[i];
        if (i == own || use->axis != place.axis) continue;
        *(i < own ? &place.before : &place.after) *= f->sizes[use->factor];
        place.beside_whole |= f->kinds[use->factor] == FACTOR_WHOLE;
    }
    return place;
}

FactorSplit split_of_work(const Factors *f, const Node *n, NodePort port, Split s) {
    _Static_assert(MAX_FACTORS <= 64, "a word has a bit for each factor");
    uint64_t on_axis = 0;
    for (int i = factor_last_use(f, port.result, port.index); s.kind == SPLIT_AXIS && i >= 0;
         i = f->uses.at[i].previous)
        if (f->uses.at[i].axis == s.axis) on_axis |= UINT64_C(1) << f->uses.at[i].factor;
    for (; on_axis; on_axis &= on_axis - 1) {
        const int factor = __builtin_ctzll(on_axis);
        FactorPlace place = factor_place(f, port, factor);
        if (place.axis != s.axis || f->kinds[factor] == FACTOR_WHOLE) continue;
        if (place.before * place.after * f->sizes[factor] == 0) break;
        if (s.outer % place.before != 0 || s.inner % place.after != 0) continue;
        FactorSplit work = {
            .factor = factor, .outer = s.outer / place.before, .inner = s.inner / place.after};
        if (f->sizes[factor] % (work.outer * work.inner) != 0) continue;
        bool needs_plain = f->kinds[factor] == FACTOR_SUM && (n->op->flags & OP_PLAIN_SUM);
        if (!needs_plain || work.outer == 1) return work;
    }
    return UNSPLIT;
}

Split split_of_port(const Factors *f, NodePort port, FactorSplit work) {
    if (work.factor < 0) return (Split){SPLIT_WHOLE};
    if (port.result && f->kinds[work.factor] == FACTOR_SUM)
        return (Split){.kind = SPLIT_PARTIAL, .combiner = f->combiner};
    FactorPlace place = factor_place(f, port, work.factor);
    if (place.axis < 0) return (Split){SPLIT_WHOLE};
    return (Split){.kind = SPLIT_AXIS,
                   .axis = place.axis,
                   .outer = place.before * work.outer,
                   .inner = work.inner * place.after};
}

/* Whether `work` avoids what the earlier mesh dimensions have split. */
static bool is_available(const Factors *f, const Sharding *s, int dim, FactorSplit work) {
    for (int d = 0; work.factor >= 0 && d < dim; d++) {
        FactorSplit other = s->dims[d];
        if (other.factor != work.factor) continue;
        int64_t size = f->sizes[work.factor];
        if (work.outer % (size / other.inner) != 0 && other.outer % (size / work.inner) != 0)
            return false;
    }
    return work.factor >= 0;
}

static FactorSplit follow(const Factors *f, const Node *n, const Sharding *s, int dim,
                          NodePort port, const Layout *layout) {
    if (!layout || layout->mesh != s->mesh) return UNSPLIT;
    Split split = layout->splits[dim];
    for (int factor = 0; split.kind == SPLIT_PARTIAL && port.result && factor < f->n; factor++) {
        FactorSplit work = {.factor = factor, .outer = 1, .inner = 1};
        if (f->kinds[factor] == FACTOR_SUM && f->sizes[factor] && is_available(f, s, dim, work))
            return work;
    }
    FactorSplit work = split_of_work(f, n, port, split);
    if (is_available(f, s, dim, work)) return work;
    /* The normal form is the coarsest, and so passes through the most reshapes. */
    split = split_normalise(split, &port_value(n, port)->type, &s->mesh->dims[dim]);
    work = split_of_work(f, n, port, split);
    return is_available(f, s, dim, work) ? work : UNSPLIT;
}

/* Where tiles end inside a group, such as a head, the split into whole groups is next to theirs. So
 * only the elements between the two boundaries move, and nothing is gathered. */
static FactorSplit nearest_split(const Factors *f, const Node *n, const Sharding *s, int dim) {
    const Layout *layout = n->n_in && n->in[0] ? n->in[0]->layout : NULL;
    if (!layout || layout->mesh != s->mesh) return UNSPLIT;
    const Split split = layout->splits[dim];
    for (int factor = 0; split.kind == SPLIT_AXIS && split.outer == 1 && factor < f->n; factor++) {
        FactorPlace place = factor_place(f, INPUT_PORT(0), factor);
        FactorSplit work = {.factor = factor, .outer = 1, .inner = 1};
        if (place.axis == split.axis && place.before == 1 && f->kinds[factor] == FACTOR_FREE &&
            f->sizes[factor] >= s->mesh->dims[dim].size && is_available(f, s, dim, work))
            return work;
    }
    return UNSPLIT;
}

static FactorSplit follow_ports(const Factors *f, const Node *n, const Sharding *s, int dim) {
    FactorSplit best = UNSPLIT;
    int64_t largest = -1;
    for (int i = 0; i < n->n_in + n->n_out && (i < n->n_in || best.factor < 0); i++) {
        const Value *v = port_value(n, port_at(n, i));
        if (!v || type_bytes(&v->type) <= largest) continue;
        FactorSplit work = follow(f, n, s, dim, port_at(n, i), v->layout);
        if (work.factor >= 0) best = work, largest = type_bytes(&v->type);
    }
    return best.factor >= 0 ? best : nearest_split(f, n, s, dim);
}

Sharding choose_sharding(const Factors *f, const Node *n, const Mesh *mesh, const Layout *wanted,
                         int wanted_index) {
    Sharding s = {mesh};
    for (int d = 0; d < mesh->n_dims; d++)
        s.dims[d] = mesh->dims[d].size == 1 ? UNSPLIT
                    : wanted                ? follow(f, n, &s, d, RESULT_PORT(wanted_index), wanted)
                                            : follow_ports(f, n, &s, d);
    return s;
}

Layout layout_of_port(const Factors *f, const Sharding *s, NodePort port) {
    Layout layout = {.mesh = s->mesh};
    for (int d = 0; d < s->mesh->n_dims; d++) layout.splits[d] = split_of_port(f, port, s->dims[d]);
    return layout;
}
