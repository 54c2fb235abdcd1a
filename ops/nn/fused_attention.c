/* The core op attention(q, k, v, extra...) {scale, steps, zero_nan, rounding}, which `recognise`
 * makes.
 *
 * It is softmax(scores) v over the last axis, where scores = scale * q k^T. Without `steps`, an
 * extra input is added to the scores. With them (ops/math/elementwise.h), they compute the new
 * scores from the old, which are number 0, and the extra inputs. Those broadcast to the scores'
 * shape. `rounding` is a 16-bit float type, to which the softmax's result is rounded.
 *
 * q is f32, and k and v may also be 16-bit floats. They have one rank. Each leading axis of k and
 * v is that of q, or 1; the last of them, the heads, may also be any divisor of it, which groups
 * the query heads.
 *
 * block_attention(q, k, v, extra..., count) is the same for one block of the keys, of which the
 * first `count` are no padding. It gives the weighted values, the largest score and the sum of the
 * weights (kernels/attention.h). With `rounding`, those last two over all blocks are two more
 * inputs. */
#include "kernels/attention.h"
#include "ops/factors.h"
#include "ops/math/elementwise.h"
#include "ops/nn/split_attention.h"
#include "ops/registry.h"

enum { FIRST_EXTRA = 3 };

static bool is_block(const Node *n) { return node_is(n, &op_block_attention); }

static int extras_end(const Node *n) {
    if (is_block(n)) return n->n_in - (node_int(n, "rounding", 0) ? 3 : 1);
    return n->n_in;
}

static Type scores_type(const Type *q, const Type *k) {
    Type scores = *q;
    scores.dims[q->rank - 1] = k->dims[q->rank - 2];
    return scores;
}

static bool shapes_fit(const Type *q, const Type *k, const Type *v) {
    int rows = q->rank - 2;
    if (rows < 0 || k->rank != q->rank || v->rank != q->rank) return false;
    for (int i = 0; i < rows; i++) {
        int64_t shared = k->dims[i];
        bool groups = shared > 0 && q->dims[i] % shared == 0 && (shared == 1 || i == rows - 1);
        if (v->dims[i] != shared || (shared != q->dims[i] && !groups)) return false;
    }
    return k->dims[rows] > 0 && k->dims[rows] == v->dims[rows] && k->dims[rows + 1] > 0 &&
           k->dims[rows + 1] == q->dims[rows + 1];
}

/* Returns the term of the new scores, or -1 if the node is ill-formed. */
static int scores_formula(const Node *n, Formula *f) {
    formula_input(f, DTYPE_F32);
    for (int i = FIRST_EXTRA; i < extras_end(n); i++) formula_input(f, n->in[i]->type.dtype);
    const Attr *steps = node_attr(n, "steps");
    int result = steps ? formula_apply_steps(f, steps)
                       : formula_apply(f, "Add", (const int[]){0, 1}, f->n_inputs);
    return result < 0 ? -1 : formula_convert(f, result, DTYPE_F32);
}

static bool adjusts_scores(const Node *n) {
    return extras_end(n) > FIRST_EXTRA || node_attr(n, "steps");
}

static Status infer(Ctx *cx, const Node *n, Type *out) {
    Arena *a = &cx->scratch;
    TRY(check_dtype(cx, n, 0, DTYPE_BIT(DTYPE_F32)));
    for (int i = 1; i < FIRST_EXTRA; i++)
        TRY(check_dtype(cx, n, i, FLOAT_TYPES & ~DTYPE_BIT(DTYPE_F64)));
    int64_t rounding = node_int(n, "rounding", 0);
    if (rounding && rounding != DTYPE_F16 && rounding != DTYPE_BF16)
        return REFUSE_NODE(cx, n, "rounding must be a 16-bit float type");
    const Type *q = &n->in[0]->type, *k = &n->in[1]->type, *v = &n->in[2]->type;
    if (!shapes_fit(q, k, v))
        return REFUSE_NODE(cx, n, "queries %s, keys %s and values %s do not fit together",
                           type_text(a, q), type_text(a, k), type_text(a, v));
    Type scores = scores_type(q, k);
    TRY(make_type(cx, n, DTYPE_F32, DIMS_OF(&scores), out));
    for (int i = FIRST_EXTRA; i < extras_end(n); i++) {
        if (!n->in[i] || !broadcasts_to(&n->in[i]->type, &scores))
            return REFUSE_NODE(cx, n, "input %d does not broadcast to the scores, %s", i,
                               type_text(a, &scores));
    }
    if (adjusts_scores(n) && scores_formula(n, &(Formula){.arena = a}) < 0)
        return REFUSE_NODE(cx, n, "it takes one f32 mask, or steps that suit its further inputs");
    out->dims[q->rank - 1] = v->dims[q->rank - 1];
    return STATUS_OK;
}

/* One for each query, or with `by_query` false one for each head. */
static Type row_type(DType dtype, Type q, bool by_query) {
    q.dtype = dtype;
    q.dims[q.rank - 1] = 1;
    if (!by_query) q.dims[q.rank - 2] = 1;
    return q;
}

static Status infer_block(Ctx *cx, const Node *n, Type *out) {
    int first = extras_end(n);
    if (first < FIRST_EXTRA || first - FIRST_EXTRA >= MAX_FORMULA_INPUTS || n->n_out != 3)
        return REFUSE_NODE(cx, n, "it has the wrong number of inputs or results");
    TRY(infer(cx, n, out));
    for (int i = first; i < n->n_in; i++) {
        Type wanted = row_type(i == first ? DTYPE_I64 : DTYPE_F32, *out, i > first);
        if (!n->in[i] || n->in[i]->type.dtype != wanted.dtype ||
            !broadcasts_to(&n->in[i]->type, &wanted))
            return REFUSE_NODE(cx, n, "input %d must broadcast to %s", i,
                               type_text(&cx->scratch, &wanted));
    }
    out[1] = out[2] = row_type(DTYPE_F32, *out, true);
    return STATUS_OK;
}

/* A factor of `axis` of the queries, and of the keys and values if `in_keys`. */
static void add_factor(const Node *n, Factors *f, int axis, int64_t size, bool in_keys) {
    const Type *q = &n->in[0]->type;
    int factor = factor_new(f, size, FACTOR_FREE);
    for (int i = 0; i < n->n_out; i++) factor_result(f, i, axis, factor);
    for (int i = 0; i < n->n_in; i++) {
        const Type *in = &n->in[i]->type;
        int own = axis - (q->rank - in->rank);
        bool like_keys = i == 1 || i == 2;
        if (like_keys ? in_keys : own >= 0 && in->dims[own] == q->dims[axis])
            factor_input(f, i, own, factor);
    }
}

static void add_keys_factor(const Node *n, Factors *f) {
    int rows = n->in[1]->type.rank - 2;
    int64_t keys = n->in[1]->type.dims[rows];
    int factor = factor_new(f, keys, FACTOR_COUPLED);
    for (int i = 1; i < n->n_in; i++) {
        int axis = i < FIRST_EXTRA ? rows : n->in[i]->type.rank - 1;
        if (axis >= 0 && n->in[i]->type.dims[axis] == keys) factor_input(f, i, axis, factor);
    }
}

static void factors(const Node *n, Factors *f) {
    const Type *q = &n->in[0]->type, *k = &n->in[1]->type;
    int rows = q->rank - 2;
    for (int axis = 0; axis < rows; axis++) {
        int64_t all = q->dims[axis], shared = k->dims[axis];
        if (shared == all || shared > 1) add_factor(n, f, axis, shared, true);
        if (shared != all) add_factor(n, f, axis, all / shared, false);
    }
    add_factor(n, f, rows, q->dims[rows], false);
    if (f->coupled && n->op->distribute && !attention_keeps_queries(n)) add_keys_factor(n, f);
}

static double flops(const Node *n) {
    const Type *q = &n->in[0]->type, *v = &n->in[2]->type;
    Type scores = scores_type(q, v);
    return 2.0 * (double)type_elements(&scores) *
           (double)(q->dims[q->rank - 1] + v->dims[q->rank - 1]);
}

/* Queries before heads: the transpose and reshape that follow attention are then only views. */
static void lay_out_result(Operand *out) {
    int rank = out->view.type.rank, order[MAX_RANK] = {0};
    if (rank < 4) return;
    for (int i = 1; i < rank; i++) order[i] = i == 1 ? rank - 2 : i - (i < rank - 1);
    operand_lay_out(out, order);
}

static Job adjusting_job(Call *c, const Type *scores) {
    Formula f = {.arena = c->arena};
    int result = scores_formula(c->node, &f);
    View inputs[MAX_FORMULA_INPUTS] = {view_dense(scores)};
    for (int i = FIRST_EXTRA; i < extras_end(c->node); i++)
        inputs[i - FIRST_EXTRA + 1] = c->in[i]->view;
    return formula_job(&f, result, inputs, &inputs[0]);
}

static AttentionBlock block_of(const Call *c) {
    const Operand *const *in = c->in + extras_end(c->node);
    Type heads = row_type(DTYPE_I64, c->out[0]->view.type, false);
    AttentionBlock block = {.count = view_broadcast(&in[0]->view, &heads)};
    if (!node_int(c->node, "rounding", 0)) return block;
    block.top = view_broadcast(&in[1]->view, &c->out[1]->view.type);
    block.total = view_broadcast(&in[2]->view, &c->out[1]->view.type);
    return block;
}

static Status prepare(Call *c) {
    const Node *n = c->node;
    if (!is_block(n)) lay_out_result(c->out[0]);
    for (int i = 1; i < FIRST_EXTRA; i++) {
        const View *v = &c->in[i]->view;
        if (v->type.dtype != DTYPE_F32 && v->strides[v->type.rank - 1] != 1)
            c->in[i] = call_converted(c, c->in[i], DTYPE_F32);
    }
    Attention a = {c->in[0]->view,
                   c->in[1]->view,
                   c->in[2]->view,
                   c->out[0]->view,
                   (float)node_float(n, "scale", 1),
                   .zero_nan = node_int(n, "zero_nan", 0),
                   .rounding = (DType)node_int(n, "rounding", 0)};
    AttentionBlock block;
    if (is_block(n)) block = block_of(c), a.block = &block;
    Type scores = scores_type(&a.q.type, &a.k.type);
    View mask;
    Job adjust;
    if (extras_end(n) > FIRST_EXTRA && !node_attr(n, "steps")) {
        mask = view_broadcast(&c->in[FIRST_EXTRA]->view, &scores);
        if (mask.strides[scores.rank - 1] == 1) a.mask = &mask;
    }
    if (adjusts_scores(n) && !a.mask) {
        adjust = adjusting_job(c, &scores);
        a.adjust = &adjust;
    }
    call_job(c, attention_job(c->arena, c->target, &a, n->n_in), (Operands){c->in, n->n_in},
             (Operands){(const Operand *const *)c->out, n->n_out});
    return STATUS_OK;
}

enum { MOST_INPUTS = FIRST_EXTRA + MAX_FORMULA_INPUTS - 1 };

DEFINE_OP(attention, .min_in = FIRST_EXTRA, .max_in = MOST_INPUTS,
          .attrs = "scale:f steps:S zero_nan:i rounding:i", .infer = infer, .factors = factors,
          .distribute = distribute_attention, .flops = flops, .prepare = prepare,
          .strided = ALL_STRIDED);
DEFINE_OP(block_attention, .min_in = FIRST_EXTRA + 1, .max_in = MOST_INPUTS + 3, .max_out = 3,
          .attrs = "scale:f steps:S zero_nan:i rounding:i", .flags = OP_LOWERED,
          .infer = infer_block, .factors = factors, .flops = flops, .prepare = prepare,
          .strided = ALL_STRIDED);
