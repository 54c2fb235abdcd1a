#include "ops/factors.h"

int factor_new(Factors *f, int64_t size, FactorKind kind) {
    f->sizes[f->n] = size;
    f->kinds[f->n] = kind;
    return f->n++;
}

static void add_use(Factors *f, bool result, int operand, int axis, int factor) {
    IntVec *last = &f->last_uses[result];
    while (last->n <= operand) PUSH(f->arena, last, -1);
    PUSH(f->arena, &f->uses, (FactorUse){result, operand, axis, factor, last->at[operand]});
    last->at[operand] = f->uses.n - 1;
}

void factor_input(Factors *f, int operand, int axis, int factor) {
    add_use(f, false, operand, axis, factor);
}

void factor_result(Factors *f, int operand, int axis, int factor) {
    add_use(f, true, operand, axis, factor);
}

void factor_broadcast_axis(const Node *n, Factors *f, int axis) {
    const Type *out = &n->out[0]->type;
    int factor = factor_new(f, out->dims[axis], FACTOR_FREE);
    for (int i = 0; i < n->n_out; i++) factor_result(f, i, axis, factor);
    for (int i = 0; i < n->n_in; i++) {
        if (!n->in[i]) continue;
        const Type *in = &n->in[i]->type;
        int own = axis - (out->rank - in->rank);
        if (own >= 0 && in->dims[own] == out->dims[axis]) factor_input(f, i, own, factor);
    }
}

void factors_elementwise(const Node *n, Factors *f) {
    for (int axis = 0; axis < n->out[0]->type.rank; axis++) factor_broadcast_axis(n, f, axis);
}

void factors_before_axis(const Node *n, Factors *f) {
    for (int axis = 0; axis < node_int(n, "axis", 0); axis++) factor_broadcast_axis(n, f, axis);
}
