/* `forest`, the core op of every tree ensemble. Its operands are those of kernels/trees.h. */
#include "kernels/trees.h"
#include "ops/compose.h"
#include "ops/factors.h"

static Status read_rule(Ctx *cx, const Node *n, int *rule) {
    return node_choice(cx, n, "rule", CHOICES("sum", "min", "max"), rule);
}

static Status infer_forest(Ctx *cx, const Node *n, Type *out) {
    int rule = 0;
    int64_t targets = 0;
    REQUIRE(cx, n, n->n_out == 2, "must have 2 results");
    TRY(read_rule(cx, n, &rule));
    TRY(node_bounded(cx, n, "targets", 1, 1, MAX_TABLE_ELEMENTS, &targets));
    TRY(check_dtype(cx, n, FOREST_FEATURES, DTYPE_BIT(DTYPE_F32) | DTYPE_BIT(DTYPE_F64)));
    for (int i = 0; i < n->n_in; i++) {
        bool is_index = i == FOREST_ROOTS || i == FOREST_NODES || i == FOREST_TARGETS;
        int rank = i == FOREST_FEATURES || i == FOREST_NODES ? 2 : 1;
        TRY(is_index ? check_dtype(cx, n, i, DTYPE_BIT(DTYPE_I32))
                     : check_same_dtype(cx, n, i, FOREST_FEATURES));
        TRY(check_rank(cx, n, i, rank, rank));
    }
    TRY(check_dims(cx, n, FOREST_NODES, INTS(n->in[FOREST_THRESHOLDS]->type.dims[0], 4)));
    TRY(check_dims(cx, n, FOREST_TARGETS, DIMS_OF(&n->in[FOREST_WEIGHTS]->type)));
    const Type *x = &n->in[FOREST_FEATURES]->type;
    TRY(make_type(cx, n, x->dtype, INTS(x->dims[0], targets), &out[0]));
    return make_type(cx, n, DTYPE_BOOL, DIMS_OF(&out[0]), &out[1]);
}

static void factors_forest(const Node *n, Factors *f) {
    factor_result(f, 1, 0, factor_pair(n, f, 0, FOREST_FEATURES, 0));
}

/* A walk down one tree takes about as long as this much arithmetic. */
static const double FLOPS_OF_TREE = 1000;

static double flops_forest(const Node *n) {
    return FLOPS_OF_TREE * (double)n->in[FOREST_FEATURES]->type.dims[0] *
           (double)n->in[FOREST_ROOTS]->type.dims[0];
}

static Status prepare_forest(Call *c) {
    int rule = 0;
    TRY(read_rule(c->cx, c->node, &rule));
    const Type *x = &c->in[FOREST_FEATURES]->view.type;
    Forest forest = {.dtype = x->dtype,
                     .rule = (VoteRule)rule,
                     .rows = x->dims[0],
                     .features = x->dims[1],
                     .targets = c->out[0]->view.type.dims[1],
                     .trees = c->in[FOREST_ROOTS]->view.type.dims[0],
                     .nodes = c->in[FOREST_NODES]->view.type.dims[0],
                     .votes = c->in[FOREST_WEIGHTS]->view.type.dims[0]};
    call_job(c, forest_job(c->arena, &forest), (Operands){c->in, FOREST_SCORES},
             OPERANDS(c->out[0], c->out[1]));
    return STATUS_OK;
}

DEFINE_OP(forest, .min_in = FOREST_SCORES, .max_in = FOREST_SCORES, .max_out = 2,
          .attrs = "rule:s targets:i", .infer = infer_forest, .factors = factors_forest,
          .flops = flops_forest, .prepare = prepare_forest);
