/* GroupedMatMul: y[m, s] = x[m] * weights[chosen[m, s]].
 *
 * As a core op it has just those three inputs, with weights of [groups, k, n] and i64 choices.
 * A split cuts every group's matrix alike, so ranks stay equally busy whatever is chosen. */
#include "kernels/gemm/grouped.h"
#include "ops/factors.h"
#include "ops/grad/grad.h"
#include "ops/math/product.h"
#include "ops/registry.h"

enum { INPUT, WEIGHTS, CHOSEN, BIAS };

static bool is_core(const Node *n) {
    return n->n_in == BIAS && !node_int(n, "transB", 0) && n->in[CHOSEN]->type.dtype == DTYPE_I64;
}

static Status expand(Builder *b, const Node *n, Value **out) {
    Ctx *cx = b->cx;
    TRY(check_floats(cx, n, INTS(INPUT, WEIGHTS, BIAS)));
    TRY(check_rank(cx, n, WEIGHTS, 3, 3));
    TRY(check_dtype(cx, n, CHOSEN, INDEX_TYPES));
    if (is_core(n)) return STATUS_OK;
    Value *weights = n->in[WEIGHTS], *chosen = build_cast(b, n->in[CHOSEN], DTYPE_I64);
    if (node_int(n, "transB", 0)) weights = build_move_axis(b, weights, 1, 2);
    TRY(check_dims(cx, n, BIAS, INTS(weights->type.dims[0], weights->type.dims[2])));
    *out = build(b, &op_GroupedMatMul, VALUES(n->in[INPUT], weights, chosen), NO_ATTRS);
    if (node_input(n, BIAS))
        *out = build2(b, &op_Add, *out, build_gather(b, n->in[BIAS], chosen, 0));
    return STATUS_OK;
}

/* Lowering may leave either factor in 16 bits beside one in f32. */
static Status infer(Ctx *cx, const Node *n, Type *out) {
    const Type *x = &n->in[INPUT]->type, *w = &n->in[WEIGHTS]->type;
    REQUIRE(cx, n, is_core(n), "must have no bias and no transB here, and i64 choices");
    TRY(check_dtype(cx, n, INPUT, FLOAT_TYPES));
    const bool is_mixed = (x->dtype == DTYPE_F32 && dtype_is_half(w->dtype)) ||
                          (w->dtype == DTYPE_F32 && dtype_is_half(x->dtype));
    if (!is_mixed) TRY(check_same_dtype(cx, n, WEIGHTS, INPUT));
    TRY(check_rank(cx, n, WEIGHTS, 3, 3));
    TRY(check_dims(cx, n, INPUT, INTS(ANY_LENGTH, w->dims[1])));
    TRY(check_dims(cx, n, CHOSEN, INTS(x->dims[0], ANY_LENGTH)));
    return make_type(cx, n, is_mixed ? DTYPE_F32 : x->dtype,
                     INTS(x->dims[0], n->in[CHOSEN]->type.dims[1], w->dims[2]), out);
}

static void factors(const Node *n, Factors *f) {
    factor_input(f, CHOSEN, 0, factor_pair(n, f, 0, INPUT, 0));
    factor_pair(n, f, 1, CHOSEN, 1);
    factor_pair(n, f, 2, WEIGHTS, 2);
    int depth = factor_new(f, n->in[INPUT]->type.dims[1], FACTOR_SUM);
    factor_input(f, INPUT, 1, depth);
    factor_input(f, WEIGHTS, 1, depth);
}

static double flops(const Node *n) {
    return 2 * (double)type_elements(&n->out[0]->type) * (double)n->in[INPUT]->type.dims[1];
}

static Status prepare(Call *c) {
    const Operand *w = c->in[WEIGHTS], *chosen = c->in[CHOSEN];
    const Operand *x = call_converted(c, c->in[INPUT], working_dtype(w->view.type.dtype));
    const Choices choices = {.rows = chosen->view.type.dims[0],
                             .per_row = chosen->view.type.dims[1],
                             .groups = w->view.type.dims[0]};
    const Type sorted_type = sorted_choices_type(choices);
    const Operand *sorted = call_temporary(c, &sorted_type);
    call_job(c, sort_choices_job(c->arena, choices), OPERANDS(chosen), OPERANDS(sorted));
    const bool packs = w->storage->constant || dtype_is_half(w->view.type.dtype);
    const Operand *y = call_result_as(c, c->out[0], x->view.type.dtype);
    const Operand *matrices = packs ? call_packed(c, w, 1) : w;
    call_job(c, grouped_gemm_job(c->arena, c->target, choices, &w->view, packs),
             OPERANDS(x, matrices, sorted), OPERANDS(y));
    call_convert_result(c, y, c->out[0]);
    return STATUS_OK;
}

static Value *grad(Builder *b, const Node *n, int input, Value *dy) {
    Value *chosen = n->in[CHOSEN], *weights = n->in[WEIGHTS];
    const int64_t *dims = dy->type.dims;
    if (input == INPUT) {
        Value *terms =
            build(b, &op_GroupedMatMul,
                  VALUES(build_merge_axes(b, dy, 0, 2), build_move_axis(b, weights, 1, 2),
                         build_reshape(b, chosen, INTS(dims[0] * dims[1], 1))),
                  NO_ATTRS);
        return build_sum_along(
            b, build_reshape(b, terms, INTS(dims[0], dims[1], weights->type.dims[1])), 1);
    }
    Value *groups = build_iota(b, DTYPE_I64, weights->type.dims[0], 1, 3);
    Value *hits = build2(b, &op_Equal, build_unsqueeze(b, chosen, 1), groups);
    Value *by_group = build2(b, &op_MatMul, build_cast(b, hits, dy->type.dtype), dy);
    return build2(b, &op_MatMul, build_move_axis(b, n->in[INPUT], 0, 1),
                  build_move_axis(b, by_group, 1, 0));
}

DEFINE_OP(GroupedMatMul, .since = 29, .min_in = 3, .max_in = 4, .attrs = "transB:i",
          .expand = expand, .infer = infer, .factors = factors, .flops = flops, .grad = grad,
          .prepare = prepare, .strided = 1U << WEIGHTS, .flags = OP_PRODUCT);
