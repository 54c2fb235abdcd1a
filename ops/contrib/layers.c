/* ONNX Runtime's fused activations, normalisations and product, taken apart again. */
#include "ops/compose.h"

/* ---- Activations */

static Status expand_gelu(Builder *b, const Node *n, Value **out) {
    TRY(check_floats(b->cx, n, INTS(0, 1)));
    if (node_input(n, 1)) {
        const Type *x = &n->in[0]->type;
        TRY(check_rank(b->cx, n, 0, 1, MAX_RANK));
        TRY(check_dims(b->cx, n, 1, INTS(x->dims[x->rank - 1])));
    }
    const char *form = node_is(n, &op_ms_FastGelu) ? "tanh" : "none";
    *out = build(b, &op_Gelu, VALUES(build_either(b, &op_Add, n->in[0], node_input(n, 1))),
                 ATTRS(STRING_ATTR("approximate", form)));
    return STATUS_OK;
}

static Status expand_quick_gelu(Builder *b, const Node *n, Value **out) {
    *out = build(b, &op_Swish, VALUES(n->in[0]),
                 ATTRS(FLOAT_ATTR("alpha", node_float(n, "alpha", (double)1.702F))));
    return STATUS_OK;
}

/* ---- Normalisations */

#define SKIP_EPSILON ((double)1e-12F)

/* 1 / sqrt(mean(x^2) + epsilon) over the axes from `axis` on. */
static Value *build_inverse_rms(Builder *b, Value *x, int axis, double epsilon) {
    x = build_widened(b, x);
    Value *mean =
        build_mean(b, build2(b, &op_Mul, x, x), axes_range(axis, x->type.rank).mask, true);
    return build1(b, &op_Reciprocal, build1(b, &op_Sqrt, build_with(b, &op_Add, mean, epsilon)));
}

static Status expand_simplified_norm(Builder *b, const Node *n, Value **out) {
    int axis;
    DType stash;
    TRY(node_axis(b->cx, n, -1, n->in[0]->type.rank, &axis));
    TRY(node_dtype(b->cx, n, "stash_type", DTYPE_F32, &stash));
    out[0] = build(b, &op_RMSNormalization, node_inputs(n), node_attrs(n));
    if (n->n_out == 1) return STATUS_OK;
    double epsilon = node_float(n, "epsilon", (double)1e-5F);
    out[1] = build_cast(b, build_inverse_rms(b, n->in[0], axis, epsilon), stash);
    return STATUS_OK;
}

static Status expand_skip_norm(Builder *b, const Node *n, Value **out) {
    enum { INPUT, SKIP, GAMMA, BETA };
    enum { NORMALISED, MEAN, INVERSE_DEVIATION, SUM };
    Ctx *cx = b->cx;
    bool rms = node_is(n, &op_ms_SkipSimplifiedLayerNormalization);
    const Type *x = &n->in[INPUT]->type, *skip = &n->in[SKIP]->type;
    TRY(check_floats(cx, n, INTS(0, 1, 2, 3, 4)));
    TRY(check_rank(cx, n, INPUT, 2, 3));
    REQUIRE(cx, n, broadcasts_to(skip, x), "skip is %s, which does not broadcast to %s",
            type_text(&cx->scratch, skip), type_text(&cx->scratch, x));
    for (int i = GAMMA; i < n->n_in; i++) TRY(check_dims(cx, n, i, INTS(x->dims[x->rank - 1])));

    /* The bias comes first, since a product before it takes in a bias and then a residual. */
    Value *biased = build_either(b, &op_Add, n->in[INPUT], node_input(n, rms ? BETA : BETA + 1));
    Value *sum = build2(b, &op_Add, biased, n->in[SKIP]), *results[SUM + 1] = {[SUM] = sum};
    Attr epsilon = FLOAT_ATTR("epsilon", node_float(n, "epsilon", SKIP_EPSILON));
    if (rms) {
        results[NORMALISED] =
            build(b, &op_RMSNormalization, VALUES(sum, n->in[GAMMA]), ATTRS(epsilon));
        if (n->n_out > 1) {
            Value *inverse = build_inverse_rms(b, sum, x->rank - 1, epsilon.f);
            results[MEAN] = build_full(b, DTYPE_F32, DIMS_OF(&inverse->type), 0);
            results[INVERSE_DEVIATION] = build_cast(b, inverse, DTYPE_F32);
        }
    } else {
        build_many(b, &op_LayerNormalization, VALUES(sum, n->in[GAMMA], node_input(n, BETA)),
                   ATTRS(epsilon), NULL, (int)min_i64(n->n_out, SUM), results);
    }
    for (int i = 0; i < n->n_out; i++) out[i] = results[i];
    return STATUS_OK;
}

static Status expand_embed_norm(Builder *b, const Node *n, Value **out) {
    enum { IDS, SEGMENT_IDS, WORDS, POSITIONS, SEGMENTS, GAMMA, BETA, MASK, POSITION_IDS };
    Ctx *cx = b->cx;
    TRY(check_given(cx, n, INTS(WORDS, POSITIONS, GAMMA, BETA)));
    TRY(check_rank(cx, n, IDS, 2, 2));
    TRY(check_rank(cx, n, WORDS, 2, 2));
    TRY(check_floats(cx, n, INTS(WORDS, POSITIONS, SEGMENTS, GAMMA, BETA)));
    const Type *ids = &n->in[IDS]->type;
    int64_t batch = ids->dims[0], length = ids->dims[1], width = n->in[WORDS]->type.dims[1];
    for (int i = POSITIONS; i <= BETA; i++)
        TRY(check_dims(cx, n, i, i < GAMMA ? INTS(ANY_LENGTH, width) : INTS(width)));
    REQUIRE(cx, n, !n->in[SEGMENT_IDS] == !n->in[SEGMENTS],
            "segment_ids and segment_embedding must be given together");
    TRY(check_dims(cx, n, SEGMENT_IDS, DIMS_OF(ids)));
    TRY(check_dims(cx, n, MASK, DIMS_OF(ids)));

    Value *chosen = node_input(n, POSITION_IDS), *places;
    if (chosen) {
        bool shared = chosen->type.rank == 2 && chosen->type.dims[0] == 1;
        TRY(check_dims(cx, n, POSITION_IDS, INTS(shared ? 1 : batch, length)));
        places = build_gather(b, n->in[POSITIONS], chosen, 0);
    } else {
        int64_t known = n->in[POSITIONS]->type.dims[0];
        REQUIRE(cx, n, length <= known,
                "has %" PRId64 " tokens in a row, but embeddings for only %" PRId64 " positions",
                length, known);
        places = build_slice(b, n->in[POSITIONS], 0, 0, length);
    }
    Value *sum = build2(b, &op_Add, build_gather(b, n->in[WORDS], n->in[IDS], 0), places);
    if (n->in[SEGMENTS])
        sum = build2(b, &op_Add, sum, build_gather(b, n->in[SEGMENTS], n->in[SEGMENT_IDS], 0));
    out[0] = build(b, &op_LayerNormalization, VALUES(sum, n->in[GAMMA], n->in[BETA]),
                   ATTRS(FLOAT_ATTR("epsilon", node_float(n, "epsilon", SKIP_EPSILON))));
    if (n->n_out > 1 && node_input(n, MASK)) {
        Value *kept = build_with(b, &op_Equal, n->in[MASK], 1);
        out[1] = build_sum_along(b, build_cast(b, kept, DTYPE_I32), 1);
    } else if (n->n_out > 1) {
        out[1] = build_full(b, DTYPE_I32, INTS(batch), 0);
    }
    if (n->n_out > 2) out[2] = sum;
    return STATUS_OK;
}

/* ---- FusedMatMul */

static Status product_operand(Builder *b, const Node *n, int input, Value **out) {
    Value *x = n->in[input];
    int rank = x->type.rank;
    if (node_int(n, input ? "transBatchB" : "transBatchA", 0)) {
        REQUIRE(b->cx, n, rank >= 3 && rank == n->in[!input]->type.rank,
                "transBatchA and transBatchB need two inputs of one rank, with at least 3 axes");
        x = build_move_axis(b, x, 0, rank - 2);
    }
    bool swapped = node_int(n, input ? "transB" : "transA", 0) && rank >= 2;
    *out = swapped ? build_move_axis(b, x, rank - 2, rank - 1) : x;
    return STATUS_OK;
}

static Status expand_fused_matmul(Builder *b, const Node *n, Value **out) {
    Value *x, *y;
    TRY(check_floats(b->cx, n, INTS(0, 1)));
    TRY(product_operand(b, n, 0, &x));
    TRY(product_operand(b, n, 1, &y));
    double alpha = node_float(n, "alpha", 1);
    *out = build2(b, &op_MatMul, x, y);
    if (alpha != 1) *out = build_with(b, &op_Mul, *out, alpha);
    return STATUS_OK;
}

/* ONNX Runtime puts this one in the default domain. */
DEFINE_OP(SimplifiedLayerNormalization, .min_in = 2, .max_in = 2, .max_out = 2,
          .attrs = "axis:i epsilon:f stash_type:i", .expand = expand_simplified_norm);
DEFINE_CONTRIB_OP(BiasGelu, .min_in = 2, .max_in = 2, .expand = expand_gelu);
DEFINE_CONTRIB_OP(EmbedLayerNormalization, .min_in = 1, .max_in = 9, .max_out = 3,
                  .attrs = "epsilon:f mask_index_type:i", .expand = expand_embed_norm);
DEFINE_CONTRIB_OP(FastGelu, .min_in = 1, .max_in = 2, .expand = expand_gelu);
DEFINE_CONTRIB_OP(FusedMatMul, .min_in = 2, .max_in = 2,
                  .attrs = "alpha:f transA:i transB:i transBatchA:i transBatchB:i",
                  .expand = expand_fused_matmul);
DEFINE_CONTRIB_OP(Gelu, .min_in = 1, .max_in = 1, .expand = expand_gelu);
DEFINE_CONTRIB_OP(QuickGelu, .min_in = 1, .max_in = 1, .attrs = "alpha:f",
                  .expand = expand_quick_gelu);
DEFINE_CONTRIB_OP(SkipLayerNormalization, .min_in = 3, .max_in = 5, .max_out = 4,
                  .attrs = "epsilon:f", .expand = expand_skip_norm);
DEFINE_CONTRIB_OP(SkipSimplifiedLayerNormalization, .min_in = 3, .max_in = 4, .max_out = 4,
                  .attrs = "epsilon:f", .expand = expand_skip_norm);
