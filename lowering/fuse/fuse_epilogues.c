/* fuse-epilogues: a MatMul or conv takes over the scale, bias, residual and activation that follow
 * it, so that its result is finished while still in registers (ops/math/product.h). It runs on a
 * partitioned graph, and so applies under every split that leaves no partial sum between them.
 * A product of bytes also takes an integer bias and the Cast before those, and to_bytes after. */
#include <math.h>

#include "kernels/integer/integer_gemm.h"
#include "lowering/graph.h"
#include "lowering/passes.h"
#include "ops/math/elementwise.h"
#include "ops/math/product.h"
#include "ops/quant/block_product.h"
#include "ops/quant/bytes.h"

/* The parts of an epilogue, in the order in which they are applied. */
typedef enum {
    PART_NONE,
    PART_SCALE,
    PART_BIAS,
    PART_RESIDUAL,
    PART_CLAMP,
    PART_FUNCTION,
    PART_GATE,
    PART_BYTES
} Part;

typedef struct {
    Module *module;
    const int *n_uses;     /* By value id. */
    const bool *constants; /* By value id. */
    UserIndex index;
    bool *fused; /* By node id. */
    int n_old_values;
} Fuser;

typedef struct {
    Node *product;
    Value *result; /* Of the last op that it covers. */
    Part reached;
    Value *operands[INTEGER_C];
    double low, high;
    const char *function;
} Fusion;

static bool convolves(const Node *product) {
    return NODE_IS_ANY(product, &op_conv, &op_integer_conv);
}

static const OpDef *fused_op(const Node *product) {
    if (is_block_product(product)) return &op_fused_quant_matmul;
    if (is_integer_product(product))
        return convolves(product) ? &op_fused_integer_conv : &op_fused_integer_matmul;
    return convolves(product) ? &op_fused_conv : &op_fused_matmul;
}

static Site site_of(const Node *n) {
    return (Site){.region = n->parent, .before = (Node *)n, .origin = n->origin, .fork = n->fork};
}

/* The only reader of `v`, if it runs where and when the product does. */
static Node *sole_user(const Fuser *f, const Node *product, const Value *v) {
    if (f->n_uses[v->id] != 1 || f->index.first[v->id] == f->index.first[v->id + 1]) return NULL;
    Node *user = f->index.users[f->index.first[v->id]];
    bool beside = !f->fused[user->id] && user->parent == product->parent &&
                  user->mesh == product->mesh && user->fork == product->fork &&
                  user->microbatch == product->microbatch;
    return beside && user->n_out == 1 && user->out[0]->layout ? user : NULL;
}

static bool suits_channels(const Fusion *u, const Value *operand, const Type *result) {
    if (convolves(u->product)) return is_per_channel(&operand->type, result, 1);
    const Type *product = &u->product->out[0]->type;
    return result->dims[result->rank - 1] == product->dims[product->rank - 1] &&
           is_per_channel(&operand->type, result, result->rank - 1);
}

/* Whether what the fusion has taken also suits `result`, which a reshape may have changed. */
static bool can_declare(const Fusion *u, const Type *result) {
    static const int per_channel[] = {GEMM_SCALE, GEMM_BIAS, INTEGER_OFFSET};
    for (int i = 0; i < COUNT_OF(per_channel); i++)
        if (u->operands[per_channel[i]] && !suits_channels(u, u->operands[per_channel[i]], result))
            return false;
    const Value *residual = u->operands[GEMM_RESIDUAL];
    return !residual || same_shape(&residual->type, result);
}

/* A batch normalisation may follow a bias. The bias is then scaled and shifted once, at load.
 * That changes last bits, which a later quantisation would magnify. */
static bool fold_into_bias(const Fuser *f, Fusion *u, const Node *n, Value *operand) {
    if (is_integer_product(u->product)) return false;
    Value *bias = u->operands[GEMM_BIAS];
    bool constant = bias->id >= f->n_old_values || f->constants[bias->id];
    if (!constant || !f->constants[operand->id] || !same_tiles(bias, operand)) return false;
    u->operands[GEMM_BIAS] = add_value(f->module, site_of(n), n->op, VALUES(bias, operand),
                                       NO_ATTRS, &bias->type, bias->layout);
    return true;
}

static bool take_scale(const Fuser *f, Fusion *u, const Node *n, Value *operand) {
    if (u->operands[GEMM_SCALE] || u->reached > PART_BIAS || is_block_product(u->product))
        return false;
    if (!suits_channels(u, operand, &n->out[0]->type)) return false;
    if (u->reached == PART_BIAS && !fold_into_bias(f, u, n, operand)) return false;
    u->operands[GEMM_SCALE] = operand;
    if (u->reached == PART_NONE) u->reached = PART_SCALE;
    return true;
}

static bool take_term(const Fuser *f, Fusion *u, const Node *n, Value *operand) {
    if (u->reached <= PART_BIAS && suits_channels(u, operand, &n->out[0]->type)) {
        if (u->reached == PART_BIAS && fold_into_bias(f, u, n, operand)) return true;
        if (u->reached < PART_BIAS) {
            u->operands[GEMM_BIAS] = operand;
            u->reached = PART_BIAS;
            return true;
        }
    }
    /* On its own, the product can run while a transfer is still on its way. */
    if (u->reached >= PART_RESIDUAL || !same_tiles(operand, n->out[0]) ||
        node_is(operand->def, &op_transfer))
        return false;
    u->operands[GEMM_RESIDUAL] = operand;
    u->reached = PART_RESIDUAL;
    return true;
}

/* The last part, which only products with quantised weights have. It takes the residual's place. */
static bool take_gate(Fusion *u, const Node *n, Value *operand) {
    if (!is_block_product(u->product) || u->operands[GEMM_RESIDUAL] ||
        !same_tiles(operand, n->out[0]) || node_is(operand->def, &op_transfer))
        return false;
    u->operands[GEMM_RESIDUAL] = operand;
    u->reached = PART_GATE;
    return true;
}

/* NaN unless `v` is one number that is known now. */
static double known_number(const Value *v) {
    const Tensor *t = value_constant(v);
    return t && t->data && type_elements(&t->type) == 1 ? tensor_double(t, 0) : NAN;
}

static bool take_clamp(Fusion *u, double low, double high) {
    if (u->reached >= PART_CLAMP || isnan(low) || isnan(high)) return false;
    u->low = low;
    u->high = high;
    u->reached = PART_CLAMP;
    return true;
}

static bool take_on_sums(Fusion *u, const Node *n, const Value *sums) {
    if (node_is(n, &op_Cast)) return n->out[0]->type.dtype == DTYPE_F32;
    if (!node_is(n, &op_Add) || u->operands[INTEGER_OFFSET]) return false;
    Value *other = n->in[n->in[0] == sums];
    if (suits_channels(u, other, &n->out[0]->type)) u->operands[INTEGER_OFFSET] = other;
    return u->operands[INTEGER_OFFSET] != NULL;
}

static bool take_to_bytes(Fusion *u, const Node *n, const Value *v) {
    if (!is_integer_product(u->product) || n->in[0] != v || !is_single(n->in[1]) ||
        !is_single(n->in[2]))
        return false;
    u->operands[INTEGER_C_SCALE] = n->in[1];
    u->operands[INTEGER_C_ZERO] = n->in[2];
    u->reached = PART_BYTES;
    return true;
}

/* Adds `n`, an op that reads `v`, to the fusion if it is one of the parts that can still come. */
static bool take(const Fuser *f, Fusion *u, const Node *n, const Value *v) {
    const char *function = elementwise_function(n);
    if (!function || !same_tiles(v, n->out[0]) || u->reached == PART_BYTES) return false;
    if (v->type.dtype == DTYPE_I32) return take_on_sums(u, n, v);
    if (node_is(n, &op_to_bytes)) return take_to_bytes(u, n, v);
    if (v->type.dtype != n->out[0]->type.dtype) return false;
    if (node_is(n, &op_Mul) && take_gate(u, n, n->in[n->in[0] == v])) return true;
    if (u->reached >= PART_FUNCTION) return false;
    if (node_is(n, &op_Relu)) return take_clamp(u, 0, INFINITY);
    if (n->n_in == 1) {
        u->function = function;
        u->reached = PART_FUNCTION;
        return true;
    }
    if (node_is(n, &op_Clip)) return take_clamp(u, known_number(n->in[1]), known_number(n->in[2]));
    Value *other = n->in[n->in[0] == v];
    if (node_is(n, &op_Max)) return take_clamp(u, known_number(other), INFINITY);
    if (node_is(n, &op_Min)) return take_clamp(u, -INFINITY, known_number(other));
    if (node_is(n, &op_Mul)) return take_scale(f, u, n, other);
    return node_is(n, &op_Add) && take_term(f, u, n, other);
}

/* The fused op stands where the last op that it covers stood, after all that it reads. */
static void replace(Fuser *f, const Fusion *u) {
    Module *m = f->module;
    Values in = {u->operands, INTEGER_C};
    Value *with_parts[N_PRODUCT_INPUTS] = {
        [PRODUCT_BIAS] = u->operands[GEMM_BIAS], [PRODUCT_RESIDUAL] = u->operands[GEMM_RESIDUAL]};
    if (is_block_product(u->product)) {
        for (int i = 0; i < u->product->n_in; i++) with_parts[i] = u->product->in[i];
        in = (Values){with_parts, N_PRODUCT_INPUTS};
    }
    while (!in.at[in.n - 1]) in.n--;
    Site site = site_of(u->result->def);
    site.origin = u->product->origin;
    Value *fused = add_value(m, site, fused_op(u->product), in, node_attrs(u->product),
                             &u->result->type, u->result->layout);
    fused->def->microbatch = u->product->microbatch;
    if (u->low != -INFINITY) node_set_attr(m->arena, fused->def, FLOAT_ATTR("low", u->low));
    if (u->high != INFINITY) node_set_attr(m->arena, fused->def, FLOAT_ATTR("high", u->high));
    if (u->function) node_set_attr(m->arena, fused->def, STRING_ATTR("activation", u->function));
    if (u->reached == PART_GATE) node_set_attr(m->arena, fused->def, INT_ATTR("gates", 1));
    for (Node *n = u->product, *next; n; n = next) {
        next = n->out[0] == u->result ? NULL : sole_user(f, n, n->out[0]);
        f->fused[n->id] = true;
        node_unlink(n);
    }
    value_replace(u->result, fused);
}

static void fuse(Fuser *f, Node *product) {
    Fusion u = {.product = product,
                .operands = {product->in[0], product->in[1]},
                .low = -INFINITY,
                .high = INFINITY};
    for (int i = 0; is_integer_product(product) && i < 2; i++)
        u.operands[INTEGER_A_ZERO + i] = node_input(product, 2 + i);
    Value *v = product->out[0];
    for (Node *n; (n = sole_user(f, product, v)); v = n->out[0]) {
        /* Exporters flatten the rows for a Gemm, and restore them before the rest. */
        if (node_is(n, &op_reshape) && !convolves(product) && n->out[0]->type.rank > 0) continue;
        if (!can_declare(&u, &v->type) || !take(f, &u, n, v)) break;
        u.result = n->out[0];
    }
    if (u.result) replace(f, &u);
}

/* A constant product is computed once, which fusing a computed residual would undo. */
static bool is_fusible_product(const Fuser *f, const Node *n) {
    if (!node_has(n, OP_PRODUCT) || n->in[1]->type.rank < 2) return false;
    if (is_block_product(n) && node_input(n, PRODUCT_CHOSEN)) return false;
    const Value *v = n->out[0];
    DType dtype = n->in[0]->type.dtype;
    return !node_is(n, &op_GroupedMatMul) &&
           (dtype == DTYPE_F32 || dtype == DTYPE_F64 || is_integer_product(n)) && v->layout &&
           !layout_has_partial(v->layout) && !f->constants[v->id];
}

Status pass_fuse_epilogues(Lowering *l) {
    Module *m = l->module;
    Arena *scratch = &l->cx->scratch;
    Fuser f = {.module = m,
               .n_uses = module_count_uses(m),
               .constants = find_constants(m, ALL_CONSTANTS),
               .index = index_users(m),
               .fused = NEW_ARRAY(scratch, bool, m->n_nodes),
               .n_old_values = m->n_values};
    NodeVec products = {0};
    EACH_NESTED_NODE(n, main_body(m))
        if (is_fusible_product(&f, n)) PUSH(scratch, &products, n);
    for (int i = 0; i < products.n; i++) fuse(&f, products.at[i]);
    return STATUS_OK;
}
