#include "ops/quant/block_product.h"

#include "ops/math/product.h"

static Status infer_product(Ctx *cx, const Node *n, Type *out) {
    const Value *chosen = node_input(n, PRODUCT_CHOSEN);
    const Type *x = &n->in[0]->type;
    Type weight;
    TRY(check_parts(cx, n, PRODUCT_PARTS, &weight));
    TRY(check_dtype(cx, n, 0, DTYPE_BIT(DTYPE_F32)));
    TRY(check_rank(cx, n, 0, chosen ? 2 : 1, chosen ? 2 : MAX_RANK));
    REQUIRE(cx, n,
            weight.rank == (chosen ? 3 : 2) && weight.dims[weight.rank - 1] == x->dims[x->rank - 1],
            "cannot multiply %s by the transpose of %s", type_text(&cx->scratch, x),
            type_text(&cx->scratch, &weight));
    *out = *x;
    out->dims[x->rank - 1] = weight.dims[weight.rank - 2];
    if (!chosen) return STATUS_OK;
    TRY(check_dtype(cx, n, PRODUCT_CHOSEN, DTYPE_BIT(DTYPE_I64)));
    TRY(check_dims(cx, n, PRODUCT_CHOSEN, INTS(x->dims[0], ANY_LENGTH)));
    return make_type(cx, n, DTYPE_F32, INTS(x->dims[0], chosen->type.dims[1], weight.dims[1]), out);
}

/* The declared result is any reshape of the product; its channels are the last axis. */
static Status infer_fused(Ctx *cx, const Node *n, Type *out) {
    const Value *bias = node_input(n, PRODUCT_BIAS), *residual = node_input(n, PRODUCT_RESIDUAL);
    Type product;
    TRY(infer_product(cx, n, &product));
    TRY(check_omitted(cx, n, PRODUCT_CHOSEN, "chosen"));
    TRY(check_dtype(cx, n, PRODUCT_BIAS, DTYPE_BIT(DTYPE_F32)));
    REQUIRE(cx, n,
            type_is_static(out) && out->dtype == DTYPE_F32 && out->rank > 0 &&
                type_elements(out) == type_elements(&product),
            "its result must be declared as a reshape of %s", type_text(&cx->scratch, &product));
    const int last = out->rank - 1;
    REQUIRE(cx, n,
            (!bias || (out->dims[last] == product.dims[product.rank - 1] &&
                       is_per_channel(&bias->type, out, last))) &&
                (residual ? same_type(&residual->type, out) : !node_int(n, "gates", 0)),
            "its bias or residual does not suit a result of %s", type_text(&cx->scratch, out));
    return check_activation(cx, n, DTYPE_F32);
}

static void factors_product(const Node *n, Factors *f) {
    const Type *out = &n->out[0]->type;
    const int depth_axis = n->in[0]->type.rank - 1, last = out->rank - 1;
    const bool chooses = node_input(n, PRODUCT_CHOSEN);
    for (int axis = 0; axis <= last; axis++) {
        int factor = factor_new(f, out->dims[axis], FACTOR_FREE);
        factor_result(f, 0, axis, factor);
        if (axis < depth_axis) factor_input(f, 0, axis, factor);
        if (axis < last && chooses) factor_input(f, PRODUCT_CHOSEN, axis, factor);
        if (axis == last) factor_parts(n, f, PRODUCT_PARTS, chooses, factor);
    }
    int64_t unit = 0;
    const int depth = factor_depth(n, f, PRODUCT_PARTS, FACTOR_SUM, &unit);
    if (depth < 0) return;
    factor_input(f, 0, depth_axis, depth);
    factor_input(f, 0, depth_axis, factor_new(f, unit, FACTOR_WHOLE));
}

void cover_depth(Arena *a, const Node *n, const Layout *rows, Layout *codes) {
    const QuantFormat *format = block_format(n).gguf;
    const Type *x = &n->in[0]->type;
    for (int d = 0; format && d < rows->mesh->n_dims; d++) {
        if (rows->splits[d].axis != x->rank - 1 || codes->splits[d].kind != SPLIT_WHOLE) continue;
        const PartRanges *tiles = split_ranges(&a->cx->scratch, rows, x, d);
        if (!tiles) continue;
        RangeVec *lists = NEW_ARRAY(&a->cx->scratch, RangeVec, tiles->n_parts);
        for (int part = 0; part < tiles->n_parts; part++)
            PUSH(&a->cx->scratch, &lists[part],
                 covering_bytes(format, part_ranges_hull(tiles, part)));
        codes->splits[d] = split_listed(n->in[PRODUCT_PARTS]->type.rank - 1,
                                        part_ranges_new(a, lists, tiles->n_parts));
    }
}

static double flops_product(const Node *n) {
    return 2 * (double)type_elements(&n->out[0]->type) * (double)node_int(n, "depth", 0);
}

/* As one matrix, whose rows' elements are adjacent. */
static const Operand *as_rows(Call *c, const Operand *x) {
    const Type *t = &x->view.type;
    const Type matrix = {.dtype = t->dtype,
                         .rank = 2,
                         .dims = {dims_product(t->dims, 0, t->rank - 1), t->dims[t->rank - 1]}};
    View view;
    if (!view_reshape(&x->view, &matrix, &view) || view.strides[1] != 1) {
        x = call_dense(c, x);
        view = view_dense(&matrix);
        view.offset = x->view.offset;
    }
    return call_view(c, x, &view);
}

static Status prepare_product(Call *c) {
    const Operand *x = c->in[0], *chosen = call_input(c, PRODUCT_CHOSEN), *packed = NULL;
    const int last = x->view.type.rank - 1;
    const Range depth = {x->origin[last], x->origin[last] + x->view.type.dims[last]};
    QuantProduct p = {.int8 = rounds_activations(c->node),
                      .activation = call_activation(c),
                      .gates = node_int(c->node, "gates", 0)};
    TRY(call_packed_blocks(c, PRODUCT_PARTS, depth, &p.weights, &packed));
    x = as_rows(c, x);
    p.choices = chosen ? chosen->view.type.dims[1] : 0;
    p.m = x->view.type.dims[0] * max_i64(p.choices, 1);
    p.a_row = x->view.strides[0];
    p.residual_row = p.c_row = p.weights.n;
    REQUIRE(c->cx, c->node, p.m * p.weights.n == type_elements(&c->out[0]->view.type),
            "the tiles of its operands do not fit that of its result");
    const QuantJobs jobs = quant_product_jobs(c->arena, c->target, &p);
    const Type work = {.dtype = DTYPE_U8, .rank = 1, .dims = {jobs.work_bytes}};
    const Operand *operands[QUANT_OPERANDS] = {
        [QUANT_A] = x,
        [QUANT_WEIGHTS] = packed,
        [QUANT_BIAS] = call_per_channel(c, PRODUCT_BIAS, p.weights.n),
        [QUANT_RESIDUAL] = call_input(c, PRODUCT_RESIDUAL),
        [QUANT_CHOICES] = chosen,
        [QUANT_WORK] = jobs.work_bytes ? call_temporary(c, &work) : NULL,
        [QUANT_C] = c->out[0]};
    for (int i = 0; i < jobs.n; i++)
        call_job(c, jobs.at[i], (Operands){operands, QUANT_WORK},
                 (Operands){operands + QUANT_WORK, QUANT_OPERANDS - QUANT_WORK});
    return STATUS_OK;
}

/* ---- quant_gather */

static Status infer_gather(Ctx *cx, const Node *n, Type *out) {
    Type table;
    TRY(check_parts(cx, n, PRODUCT_PARTS, &table));
    TRY(check_rank(cx, n, PRODUCT_PARTS, 2, 2));
    TRY(check_dtype(cx, n, 0, INDEX_TYPES));
    TRY(check_rank(cx, n, 0, 0, MAX_RANK - 1));
    *out = n->in[0]->type;
    out->dtype = DTYPE_F32;
    out->dims[out->rank++] = table.dims[1];
    return STATUS_OK;
}

static void factors_gather(const Node *n, Factors *f) {
    for (int axis = 0; axis < n->in[0]->type.rank; axis++) factor_pair(n, f, axis, 0, axis);
    factor_parts(n, f, PRODUCT_PARTS, 0,
                 factor_new(f, n->in[PRODUCT_PARTS]->type.dims[0], FACTOR_SUM));
}

static Status prepare_gather(Call *c) {
    const Type *indices = &c->in[0]->view.type;
    QuantLookup lookup = {.n_indices = type_elements(indices),
                          .index_type = indices->dtype,
                          .rows = c->node->in[PRODUCT_PARTS]->type.dims[0],
                          .first_row = c->in[PRODUCT_PARTS]->origin[0]};
    const Range depth = {0, block_format(c->node).depth};
    const Operand *packed = NULL;
    TRY(call_packed_blocks(c, PRODUCT_PARTS, depth, &lookup.weights, &packed));
    REQUIRE(c->cx, c->node, lookup.n_indices * depth.end == type_elements(&c->out[0]->view.type),
            "the tiles of its operands do not fit that of its result");
    call_job(c, quant_lookup_job(c->arena, &lookup), OPERANDS(packed, c->in[0]),
             OPERANDS(c->out[0]));
    return STATUS_OK;
}

enum { STRIDED_PARTS = ((1 << N_PARTS) - 1) << PRODUCT_PARTS };

DEFINE_OP(quant_matmul, .min_in = 2, .max_in = PRODUCT_BIAS, .attrs = BLOCK_ATTRS,
          .flags = OP_LOWERED | OP_PRODUCT | OP_PLAIN_SUM, .infer = infer_product,
          .factors = factors_product, .flops = flops_product, .prepare = prepare_product,
          .strided = 1 | STRIDED_PARTS);
DEFINE_OP(fused_quant_matmul, .min_in = 2, .max_in = N_PRODUCT_INPUTS,
          .attrs = BLOCK_ATTRS " gates:i " EPILOGUE_ATTRS, .flags = OP_LOWERED,
          .infer = infer_fused, .flops = flops_product, .prepare = prepare_product,
          .strided = 1 | STRIDED_PARTS | 1 << PRODUCT_BIAS);
DEFINE_OP(quant_gather, .min_in = 2, .max_in = PRODUCT_CHOSEN, .attrs = BLOCK_ATTRS,
          .flags = OP_LOWERED | OP_PLAIN_SUM, .infer = infer_gather, .factors = factors_gather,
          .prepare = prepare_gather, .strided = STRIDED_PARTS);
