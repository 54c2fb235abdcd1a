/* recognise: finds GELU, SiLU, layer and RMS normalisation, 8-bit products and attention where
 * exporters have spelt them out, and puts one op in their place. Leaves the bypassed nodes for dce.
 *
 * Nodes are visited in order, so a pattern sees what the ones before it have made. */
#include "lowering/fuse/recognise.h"

#include <math.h>

#include "lowering/fuse/chain.h"
#include "lowering/passes.h"
#include "ops/math/reduce.h"

int match_uses(const Matcher *m, const Value *v) {
    return v->id < m->uses.n ? m->uses.at[v->id] : 0;
}

Node *match_node(const Matcher *m, const Value *v, const OpDef *op) {
    if (!v || !v->def || v->layout || !same_place(v->def, m->root)) return NULL;
    return !op || node_is(v->def, op) ? v->def : NULL;
}

Node *match_sole(const Matcher *m, const Value *v, const OpDef *op) {
    return v && match_uses(m, v) == 1 ? match_node(m, v, op) : NULL;
}

bool match_scalar(const Value *v, double *scalar) {
    const Tensor *t = v ? value_constant(v) : NULL;
    uint64_t element = 0;
    if (!t || type_elements(&t->type) != 1 ||
        tensor_read(t, 0, type_bytes(&t->type), &element) != STATUS_OK)
        return false;
    *scalar = element_as_double(t->type.dtype, &element, 0);
    return true;
}

/* For a commutative `n`: the operand beside a scalar one. */
static Value *beside_scalar(const Node *n, double *scalar) {
    for (int i = 0; n && i < 2; i++)
        if (match_scalar(n->in[1 - i], scalar) && same_type(&n->in[i]->type, &n->out[0]->type))
            return n->in[i];
    return NULL;
}

Value *match_scaled(const Node *n, double *factor) {
    double scalar = 0;
    bool divides = node_is(n, &op_Div);
    Value *x = divides || node_is(n, &op_Mul) ? beside_scalar(n, &scalar) : NULL;
    if (!x || !dtype_is_float(x->type.dtype) || !isnormal(scalar) || (divides && x != n->in[0]))
        return NULL;
    *factor *= divides ? 1 / scalar : scalar;
    return x;
}

/* ---- Activations */

enum { MAX_PRODUCT = 3, MAX_PRODUCT_DEPTH = 6 };

/* A tree of multiplications, however it was bracketed. */
typedef struct {
    double coefficient;
    Value *factors[MAX_PRODUCT];
    int n; /* May exceed MAX_PRODUCT; such a product matches nothing. */
} Product;

static void multiply_by(const Matcher *m, Product *p, Value *v, int depth) {
    const Node *n = v->def == m->root ? m->root : match_sole(m, v, NULL);
    if (depth == MAX_PRODUCT_DEPTH) n = NULL;
    Value *scaled = match_scaled(n, &p->coefficient);
    if (scaled) {
        multiply_by(m, p, scaled, depth + 1);
    } else if (n && node_is(n, &op_Mul)) {
        multiply_by(m, p, n->in[0], depth + 1);
        multiply_by(m, p, n->in[1], depth + 1);
    } else if (p->n++ < MAX_PRODUCT) {
        p->factors[p->n - 1] = v;
    }
}

static Product product_of(const Matcher *m, Value *v) {
    Product p = {1};
    if (v) multiply_by(m, &p, v, 0);
    return p;
}

/* A constant is as near as its type allows, after a rounding or two. */
static bool is_near(double found, double exact, const Value *x) {
    double precision = x->type.dtype == DTYPE_F64 ? 1e-15 : 3e-7;
    return fabs(found - exact) <= precision * fabs(exact);
}

static bool is_monomial(const Matcher *m, Value *v, double coefficient, const Value *x, int power) {
    Product p = product_of(m, v);
    if (p.n != power) return false;
    for (int i = 0; i < power; i++)
        if (p.factors[i] != x) return false;
    return is_near(p.coefficient, coefficient, x);
}

/* For `1 + y`: y. */
static Value *after_one_plus(const Matcher *m, const Value *v) {
    double scalar = 0;
    Value *y = beside_scalar(match_sole(m, v, &op_Add), &scalar);
    return scalar == 1 ? y : NULL;
}

/* sqrt(2 / pi) (x + 0.044715 x^3), or the same with x taken out of the bracket. */
static bool is_gelu_cubic(const Matcher *m, Value *v, const Value *x) {
    const double cubic = 0.044715;
    Product p = product_of(m, v);
    if (!is_near(p.coefficient, M_2_SQRTPI * M_SQRT1_2, x)) return false;
    const Node *sum = p.n == 1 ? match_sole(m, p.factors[0], &op_Add) : NULL;
    for (int i = 0; i < 2; i++) {
        if (sum && sum->in[i] == x && is_monomial(m, sum->in[1 - i], cubic, x, 3)) return true;
        if (p.n == 2 && p.factors[i] == x &&
            is_monomial(m, after_one_plus(m, p.factors[1 - i]), cubic, x, 2))
            return true;
    }
    return false;
}

/* coefficient * x * gate */
static Value *gated_activation(Matcher *m, double coefficient, Value *x, const Value *gate) {
    if (!same_type(&x->type, &m->root->out[0]->type)) return NULL;
    const Node *sigmoid = match_sole(m, gate, &op_Sigmoid);
    if (sigmoid && sigmoid->in[0] == x && coefficient == 1)
        return build1(&m->builder, &op_Swish, x);
    const Node *curve = match_sole(m, after_one_plus(m, gate), NULL);
    bool exact = node_is(curve, &op_Erf) && is_monomial(m, curve->in[0], M_SQRT1_2, x, 1);
    bool approximate = node_is(curve, &op_Tanh) && is_gelu_cubic(m, curve->in[0], x);
    if (coefficient != 0.5 || !(exact || approximate)) return NULL;
    return build(&m->builder, &op_Gelu, VALUES(x),
                 ATTRS(STRING_ATTR("approximate", exact ? "none" : "tanh")));
}

static Value *recognise_activation(Matcher *m) {
    if (!node_is(m->root, &op_Mul) && !node_is(m->root, &op_Div)) return NULL;
    Product p = product_of(m, m->root->out[0]);
    Value *found = NULL;
    for (int i = 0; i < 2 && p.n == 2 && !found; i++)
        found = gated_activation(m, p.coefficient, p.factors[i], p.factors[1 - i]);
    return found;
}

/* ---- Normalisation */

/* If `v` is a value's mean over its axes from some `axis` on, which it keeps: that value. */
static Value *match_mean(const Matcher *m, const Value *v, int *axis) {
    double factor = 1;
    const Node *sum = match_sole(m, match_scaled(match_sole(m, v, NULL), &factor), &op_reduce);
    if (!sum || !same_text(node_string(sum, "kind", ""), "sum") || !node_int(sum, "keepdims", 1))
        return NULL;
    const Type *type = &sum->in[0]->type;
    *axis = type->rank - node_ints(sum, "axes").n;
    bool trailing = *axis < type->rank && reduced_axes(sum) == axes_range(*axis, type->rank).mask;
    double count = (double)dims_product(type->dims, *axis, type->rank);
    return trailing && is_near(factor * count, 1, v) ? sum->in[0] : NULL;
}

static Value *under_root(const Matcher *m, const Value *v) {
    const Node *root = match_sole(m, v, &op_Sqrt);
    return root ? root->in[0] : NULL;
}

/* For 1 / sqrt(y), however it is written: y. */
static Value *under_inverse_root(const Matcher *m, const Value *v) {
    const Node *n = match_sole(m, v, NULL);
    double scalar = 0;
    if (node_is(n, &op_Reciprocal)) return under_root(m, n->in[0]);
    if (node_is(n, &op_Div) && match_scalar(n->in[0], &scalar) && scalar == 1)
        return under_root(m, n->in[1]);
    return node_is(n, &op_Pow) && match_scalar(n->in[1], &scalar) && scalar == -0.5 ? n->in[0]
                                                                                    : NULL;
}

/* x / sqrt(radicand), where that is mean(x * x) + epsilon, and x may be y - mean(y). */
static Value *normalisation(Matcher *m, Value *x, const Value *radicand) {
    double epsilon = 0;
    int axis = 0, centred_axis = 0;
    const Value *variance = beside_scalar(match_sole(m, radicand, &op_Add), &epsilon);
    const Node *square = match_sole(m, match_mean(m, variance, &axis), &op_Mul);
    if (!square || square->in[0] != x || square->in[1] != x || x->type.dtype == DTYPE_F64 ||
        !same_type(&x->type, &m->root->out[0]->type))
        return NULL;
    const Node *difference = match_uses(m, x) == 3 ? match_node(m, x, &op_Sub) : NULL;
    bool centred = difference &&
                   match_mean(m, difference->in[1], &centred_axis) == difference->in[0] &&
                   centred_axis == axis;
    return build(
        &m->builder, &op_layer_norm, VALUES(centred ? difference->in[0] : x),
        ATTRS(INT_ATTR("axis", axis), FLOAT_ATTR("epsilon", epsilon), INT_ATTR("rms", !centred)));
}

static Value *recognise_norm(Matcher *m) {
    Value *const *in = m->root->in, *found = NULL;
    if (node_is(m->root, &op_Div)) return normalisation(m, in[0], under_root(m, in[1]));
    for (int i = 0; i < 2 && node_is(m->root, &op_Mul) && !found; i++)
        found = normalisation(m, in[i], under_inverse_root(m, in[1 - i]));
    return found;
}

/* A layer_norm takes in the scale, and then the bias, that follow it. */
static Value *recognise_norm_weights(Matcher *m) {
    bool scales = node_is(m->root, &op_Mul);
    for (int i = 0; i < 2 && (scales || node_is(m->root, &op_Add)); i++) {
        const Node *norm = match_sole(m, m->root->in[i], &op_layer_norm);
        if (!norm || node_input(norm, 2) || (scales && node_input(norm, 1))) continue;
        Value *x = norm->in[0], *weight = m->root->in[1 - i];
        View whole = view_dense(&x->type);
        View normalised = view_axes(&whole, (int)node_int(norm, "axis", 0), x->type.rank);
        if (!same_type(&weight->type, &normalised.type)) continue;
        return build(&m->builder, &op_layer_norm,
                     scales ? VALUES(x, weight) : VALUES(x, node_input(norm, 1), weight),
                     node_attrs(norm));
    }
    return NULL;
}

/* ---- The pass */

static void replace_root(Matcher *m, Value *replacement) {
    Value *old = m->root->out[0];
    while (m->uses.n <= replacement->id) PUSH(&m->module->cx->scratch, &m->uses, 0);
    m->uses.at[replacement->id] = match_uses(m, old);
    replacement->layout = old->layout;
    value_replace(old, replacement);
}

Status pass_recognise(Lowering *l) {
    static Value *(*const patterns[])(Matcher *) = {recognise_activation,   recognise_norm,
                                                    recognise_norm_weights, recognise_rows,
                                                    recognise_integer,      recognise_attention};
    /* Attention, the last, stays spelt out for gradients, which need its probabilities. */
    int n_patterns = COUNT_OF(patterns) - (l->module->wrt.n > 0);
    Module *module = l->module;
    Matcher m = {module, {module_count_uses(module), module->n_values, module->n_values}};
    EACH_NESTED_NODE(n, &module_main(module)->body) {
        node_resolve(n);
        m.root = n;
        m.builder = builder_before(module, n);
        Value *found = NULL;
        for (int i = 0; i < n_patterns && !found; i++) found = patterns[i](&m);
        if (found) replace_root(&m, found);
    }
    module_resolve(module);
    return STATUS_OK;
}
