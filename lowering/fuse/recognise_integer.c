/* Patterns for models that spell 8-bit arithmetic as float ops between DequantizeLinear and
 * QuantizeLinear. A from_bytes moves behind the ops that only pick or reorder elements, until it
 * meets a product of two of them, which then runs on the bytes, or the to_bytes that undoes it. */
#include "lowering/fuse/recognise.h"
#include "ops/math/product.h"
#include "ops/quant/bytes.h"

/* No deeper sum of products of two 8-bit differences is sure to fit 32 bits. */
enum { DEEPEST_SUM = INT32_MAX / (UINT8_MAX * UINT8_MAX) };

static bool match_from_bytes(const Matcher *m, const Value *v, Quantised *out) {
    const Node *n = match_node(m, v, &op_from_bytes);
    if (!n || !same_shape(&n->in[0]->type, &v->type)) return false;
    *out = (Quantised){.codes = n->in[0], .scale = n->in[1], .zero = n->in[2]};
    return true;
}

static bool is_per_tensor(const Quantised *q) { return is_single(q->scale) && is_single(q->zero); }

static bool varies_only_along(const Quantised *q, int axis) {
    return is_per_channel(&q->scale->type, &q->codes->type, axis) &&
           is_per_channel(&q->zero->type, &q->codes->type, axis);
}

/* Gives the scale and the zero point the shapes that Quantised promises. */
static Quantised build_aligned(Builder *b, Quantised q) {
    Value **parameters[] = {&q.scale, &q.zero};
    for (int i = 0; i < COUNT_OF(parameters); i++) {
        Value *v = *parameters[i];
        while (!is_single(v) && v->type.rank < q.codes->type.rank) v = build_unsqueeze(b, v, 0);
        *parameters[i] = is_single(v) ? build_single(b, v) : v;
    }
    return q;
}

/* What `n` does, on the bytes. */
static Value *build_on_codes(Matcher *m, const Node *n, Value *codes) {
    Type type = n->out[0]->type;
    type.dtype = codes->type.dtype;
    Values in = {VALUES(codes, node_input(n, 1)).at, n->n_in};
    return build_typed(&m->builder, n->op, in, node_attrs(n), &type);
}

static Value *sink_from_bytes(Matcher *m) {
    const Node *n = m->root;
    Builder *b = &m->builder;
    Quantised q;
    if (n->n_in > 2 || !match_from_bytes(m, n->in[0], &q) ||
        !(is_per_tensor(&q) || node_is(n, &op_Transpose)))
        return NULL;
    q = build_aligned(b, q);
    if (q.scale->type.rank) q.scale = build(b, &op_Transpose, VALUES(q.scale), node_attrs(n));
    if (q.zero->type.rank) q.zero = build(b, &op_Transpose, VALUES(q.zero), node_attrs(n));
    return build_from_bytes(b, build_on_codes(m, n, q.codes), q.scale, q.zero);
}

static Value *multiply_bytes(Matcher *m) {
    const Node *n = m->root;
    Builder *b = &m->builder;
    Quantised x, w;
    if (!match_from_bytes(m, n->in[0], &x) || !match_from_bytes(m, n->in[1], &w)) return NULL;
    const Type *left = &x.codes->type, *right = &w.codes->type;
    const bool convolves = node_is(n, &op_conv);
    int64_t depth =
        convolves ? dims_product(right->dims, 1, right->rank) : left->dims[left->rank - 1];
    if (depth > DEEPEST_SUM || !varies_only_along(&x, convolves ? -1 : left->rank - 2) ||
        !varies_only_along(&w, convolves         ? 0
                               : right->rank > 1 ? right->rank - 1
                                                 : -1))
        return NULL;
    x = build_aligned(b, x);
    w = build_aligned(b, w);
    return build_scaled_sums(b, convolves ? build_integer_conv(b, x, w, node_attrs(n))
                                          : build_integer_matmul(b, x, w));
}

static bool is_same_number(const Value *a, const Value *b, double *number) {
    double other = 0;
    return a->type.dtype == b->type.dtype && match_scalar(a, number) && match_scalar(b, &other) &&
           *number == other;
}

/* A maximum keeps to the values that it is given, and a positive scale keeps their order. */
static Value *undo_from_bytes(Matcher *m) {
    const Node *n = m->root, *pool = match_node(m, n->in[0], &op_MaxPool);
    Quantised q;
    double scale = 0, zero = 0;
    if (!match_from_bytes(m, pool ? pool->in[0] : n->in[0], &q) || q.codes->layout ||
        n->out[0]->layout || !same_shape(&n->in[0]->type, &n->out[0]->type) ||
        !is_same_number(q.scale, n->in[1], &scale) || !is_same_number(q.zero, n->in[2], &zero) ||
        !(scale > 0x1p-100 && scale < 0x1p100))
        return NULL;
    return pool ? build_on_codes(m, pool, q.codes) : q.codes;
}

Value *recognise_integer(Matcher *m) {
    if (NODE_IS_ANY(m->root, &op_reshape, &op_Transpose, &op_slice, &op_Gather))
        return sink_from_bytes(m);
    if (NODE_IS_ANY(m->root, &op_MatMul, &op_conv)) return multiply_bytes(m);
    return node_is(m->root, &op_to_bytes) ? undo_from_bytes(m) : NULL;
}
