/* ONNX Runtime's mixtures of experts, MoE and QMoE, as a router and GroupedMatMuls. */
#include <math.h>

#include "ops/quant/block_onnx.h"
#include "ops/quant/codes.h"

enum { INPUT, LOGITS };
enum { FIRST, LAST, BESIDE_FIRST, N_LAYERS }; /* The schema's fc1, fc2 and fc3. */

typedef struct {
    Value *weights; /* [experts, outputs, inputs]; NULL if the layer is omitted. */
    Value *bias;    /* [experts, outputs]; may be NULL. */
} Layer;

/* Checks `weights`, which may be NULL, and the input `bias` against each other and the router. */
static Status read_layer(Builder *b, const Node *n, Value *weights, int bias, Layer *out) {
    *out = (Layer){0};
    if (!weights) return check_omitted(b->cx, n, bias, "fc3_experts_bias without its weights");
    const Type *w = &weights->type;
    int64_t experts = n->in[LOGITS]->type.dims[1];
    REQUIRE(b->cx, n, w->rank == 3 && w->dims[0] == experts,
            "has weights of %s, where it needs [%" PRId64 " experts, outputs, inputs]",
            type_text(&b->cx->scratch, w), experts);
    TRY(check_same_dtype(b->cx, n, INPUT, bias));
    TRY(check_dims(b->cx, n, bias, INTS(experts, w->dims[1])));
    *out = (Layer){.weights = weights, .bias = build_working_input(b, n, bias)};
    return STATUS_OK;
}

/* x[rows, inputs] through the experts that choices[rows, k] name. */
static Status apply_layer(Builder *b, const Node *n, Layer layer, Value *x, Value *choices,
                          Value **out) {
    REQUIRE(b->cx, n, layer.weights->type.dims[2] == x->type.dims[1],
            "has weights of %s, where it needs [experts, outputs, %" PRId64 " inputs]",
            type_text(&b->cx->scratch, &layer.weights->type), x->type.dims[1]);
    *out = build(b, &op_GroupedMatMul,
                 VALUES(x, build_cast(b, layer.weights, x->type.dtype), choices, layer.bias),
                 ATTRS(INT_ATTR("transB", 1)));
    return STATUS_OK;
}

/* Half of a layer's outputs. */
static Layer build_half(Builder *b, Layer whole, int64_t first, int64_t step) {
    int64_t count = whole.weights->type.dims[1] / 2;
    return (Layer){.weights = build_slice_step(b, whole.weights, 1, first, count, step),
                   .bias =
                       whole.bias ? build_slice_step(b, whole.bias, 1, first, count, step) : NULL};
}

/* Parts a fused fc1 into the gate and the layer beside it, so that a split keeps each output of
 * one with that of the other. */
static Status unfuse_swiglu(Builder *b, const Node *n, Layer *layers) {
    enum { UNFUSED, INTERLEAVED, HALVES };
    int64_t fusion, outputs = layers[FIRST].weights->type.dims[1];
    TRY(node_bounded(b->cx, n, "swiglu_fusion", UNFUSED, UNFUSED, HALVES, &fusion));
    if (layers[BESIDE_FIRST].weights) {
        REQUIRE(b->cx, n, fusion == UNFUSED, "fc3 needs swiglu_fusion = 0");
        return STATUS_OK;
    }
    REQUIRE(b->cx, n, outputs % 2 == 0, "a fused fc1 needs an even number of outputs");
    int64_t step = fusion == HALVES ? 1 : 2; /* Files that do not say are interleaved. */
    layers[BESIDE_FIRST] = build_half(b, layers[FIRST], fusion == HALVES ? outputs / 2 : 1, step);
    layers[FIRST] = build_half(b, layers[FIRST], 0, step);
    return STATUS_OK;
}

static Value *build_swiglu(Builder *b, const Node *n, Value *gate, Value *up) {
    double limit = node_float(n, "swiglu_limit", INFINITY),
           beta = node_float(n, "activation_beta", 0);
    bool limited = limit < INFINITY, late = node_int(n, "swiglu_limit_after_activation", 0);
    if (limited && !late) gate = build_with(b, &op_Min, gate, limit);
    gate = build(b, &op_Swish, VALUES(gate),
                 ATTRS(FLOAT_ATTR("alpha", node_float(n, "activation_alpha", 1))));
    if (limited && late) gate = build_with(b, &op_Min, gate, limit);
    if (limited) up = build_clamp(b, up, -limit, limit);
    return build2(b, &op_Mul, gate, beta == 0 ? up : build_with(b, &op_Add, up, beta));
}

/* The activated result of the first layer, times that of any layer beside it. */
static Status hidden_rows(Builder *b, const Node *n, Layer *layers, Value *x, Value *choices,
                          Value **out) {
    enum { RELU, GELU, SILU, IDENTITY, SWIGLU };
    int kind;
    Value *h, *up = NULL;
    TRY(node_choice(b->cx, n, "activation_type",
                    CHOICES("relu", "gelu", "silu", "identity", "swiglu"), &kind));
    if (kind == SWIGLU) TRY(unfuse_swiglu(b, n, layers));
    TRY(apply_layer(b, n, layers[FIRST], x, choices, &h));
    if (layers[BESIDE_FIRST].weights) TRY(apply_layer(b, n, layers[BESIDE_FIRST], x, choices, &up));
    REQUIRE(b->cx, n, !up || same_type(&h->type, &up->type), "fc1 and fc3 differ in their outputs");
    if (kind == RELU) h = build1(b, &op_Relu, h);
    if (kind == GELU) h = build(b, &op_Gelu, VALUES(h), ATTRS(STRING_ATTR("approximate", "tanh")));
    if (kind == SILU) h = build1(b, &op_Swish, h);
    *out = kind == SWIGLU ? build_swiglu(b, n, h, up) : build_either(b, &op_Mul, h, up);
    return STATUS_OK;
}

/* ONNX Runtime's QMoE on a CPU departs from the schema here, and files are checked against it. */
static bool normalises(Ctx *cx, const Node *n, const Value *mixing) {
    if (node_int(n, "normalize_routing_weights", 0)) return true;
    if (mixing || !node_is(n, &op_ms_QMoE)) return false;
    ctx_notice(cx,
               "QMoE has normalize_routing_weights = 0, but the chosen experts' shares are made "
               "to sum to 1, as by ONNX Runtime on a CPU; give it router_weights to avoid that");
    return true;
}

/* Each row's experts, and their shares: from `mixing` if that is given, else from the softmax. */
static Status route(Builder *b, const Node *n, Value *mixing, Value **choices, Value **shares) {
    Value *logits = build_working_input(b, n, LOGITS), *top[2];
    int64_t k;
    TRY(node_bounded(b->cx, n, "k", 1, 1, logits->type.dims[1], &k));
    REQUIRE(b->cx, n, !node_int(n, "use_sparse_mixer", 0), "use_sparse_mixer is not supported");
    build_many(b, &op_TopK, VALUES(logits, build_ints(b, &k, 1)), NO_ATTRS, NULL, 2, top);
    *choices = top[1];
    *shares = build(b, &op_GatherElements,
                    VALUES(mixing ? mixing : build1(b, &op_Softmax, logits), *choices),
                    ATTRS(INT_ATTR("axis", 1)));
    if (normalises(b->cx, n, mixing)) {
        Value *total = build_reduce(b, "sum", *shares, 1U << 1, true);
        *shares = build2(b, &op_Div, *shares, total);
        if (mixing) *shares = build_overwrite(b, *shares, build_with(b, &op_Equal, total, 0), 0);
    }
    /* ONNX Runtime skips an expert whose share is not positive. */
    if (mixing) *shares = build1(b, &op_Relu, *shares);
    return STATUS_OK;
}

static Status check_tokens(Ctx *cx, const Node *n) {
    const Type *type = &n->in[INPUT]->type;
    TRY(check_floats(cx, n, INTS(INPUT, LOGITS)));
    TRY(check_rank(cx, n, INPUT, 2, 3));
    return check_dims(cx, n, LOGITS, INTS(dims_product(type->dims, 0, type->rank - 1), ANY_LENGTH));
}

static Status mix_experts(Builder *b, const Node *n, Layer *layers, Value *mixing, Value **out) {
    const Type *type = &n->in[INPUT]->type;
    Value *x = build_merge_axes(b, build_working_input(b, n, INPUT), 0, type->rank - 1);
    Value *choices, *shares, *h;
    TRY(route(b, n, mixing, &choices, &shares));
    TRY(hidden_rows(b, n, layers, x, choices, &h));

    /* From here each pair of a row and an expert is a row of its own. */
    Value *pairs = build_unsqueeze(b, build_merge_axes(b, choices, 0, 2), 1);
    TRY(apply_layer(b, n, layers[LAST], build_merge_axes(b, h, 0, 2), pairs, &h));
    REQUIRE(b->cx, n, h->type.dims[2] == x->type.dims[1],
            "fc2 has %" PRId64 " outputs, but the input is %" PRId64 " wide", h->type.dims[2],
            x->type.dims[1]);
    h = build_regroup(b, h, 0, 2, DIMS_OF(&choices->type));
    Value *y = build_sum_along(b, build2(b, &op_Mul, h, build_unsqueeze(b, shares, 2)), 1);
    *out = build_cast(b, build_reshape(b, y, DIMS_OF(type)), type->dtype);
    return STATUS_OK;
}

static Status expand_moe(Builder *b, const Node *n, Value **out) {
    Layer layers[N_LAYERS];
    TRY(check_given(b->cx, n, INTS(4)));
    TRY(check_tokens(b->cx, n));
    for (int i = 0; i < N_LAYERS; i++) {
        int weights = 2 + 2 * i;
        TRY(check_same_dtype(b->cx, n, INPUT, weights));
        TRY(read_layer(b, n, node_input(n, weights), weights + 1, &layers[i]));
    }
    return mix_experts(b, n, layers, NULL, out);
}

/* ---- QMoE */

enum { FIRST_CODES = 2, FIRST_ZERO_POINTS = 11, MIXING = 14, FIRST_FLOAT_SCALE, QMOE_INPUTS = 21 };

/* A layer's inputs are its codes, scales and bias in a row, and its zero points further on. */
static Status read_quantised_layer(Builder *b, const Node *n, int index, Layer *out) {
    static const char *const own_bits[] = {"fc1_expert_weight_bits", "fc2_expert_weight_bits",
                                           "fc3_expert_weight_bits"};
    enum { LEVEL_INT8 = 4 };
    Ctx *cx = b->cx;
    const int codes = FIRST_CODES + 3 * index, scales = codes + 1, bias = codes + 2;
    const int zero_points = FIRST_ZERO_POINTS + index;
    if (!node_input(n, codes)) return read_layer(b, n, NULL, bias, out);
    TRY(check_given(cx, n, INTS(scales)));
    TRY(check_rank(cx, n, codes, 3, 3));
    TRY(check_rank(cx, n, scales, 2, 3));
    TRY(check_dtype(cx, n, zero_points, DTYPE_BIT(DTYPE_U8)));
    const int64_t *dims = n->in[codes]->type.dims;
    NBits w = {.codes = n->in[codes],
               .scales = n->in[scales],
               .zero_points = node_input(n, zero_points),
               .rows = {dims, 2},
               .bits = node_int(n, own_bits[index], node_int(n, "expert_weight_bits", 4)),
               .block = node_int(n, "block_size", 0),
               .int8 = node_int(n, "accuracy_level", 0) == LEVEL_INT8};
    REQUIRE(cx, n, w.bits == 2 || w.bits == 4 || w.bits == 8,
            "its weights have %" PRId64 " bits, but must have 2, 4 or 8", w.bits);
    const int64_t per_byte = 8 / w.bits;
    w.depth = dims[2] * per_byte;
    const Type *given = &w.scales->type;
    if (given->rank == 2 || given->dims[2] == 1) w.block = w.depth;
    if (given->rank == 2 && w.zero_points) { /* With one to a row, rows share bytes. */
        TRY(check_dims(cx, n, zero_points, INTS(dims[0], round_up(dims[1], per_byte) / per_byte)));
        w.zero_points = build_unpacked(b, w.zero_points, (int)w.bits);
        w.zero_points = build_slice(b, w.zero_points, 1, 0, dims[1]);
    }
    Value *weights;
    TRY(build_nbits_weight(b, n, &w, &weights));
    return read_layer(b, n, weights, bias, out);
}

static Status expand_quantised_moe(Builder *b, const Node *n, Value **out) {
    static const char *const float_scales[QMOE_INPUTS - FIRST_FLOAT_SCALE] = {
        "fc1_global_scale", "fc2_global_scale",    "fc1_act_scale",
        "fc2_act_scale",    "fc1_act_block_scale", "fc2_act_block_scale"};
    Ctx *cx = b->cx;
    int kind;
    TRY(node_choice(cx, n, "quant_type", CHOICES("int"), &kind));
    int64_t prepacked = node_int(n, "weights_prepacked", -1);
    REQUIRE(cx, n, prepacked == -1 || prepacked == 0,
            "its weights are prepacked for a GPU; export the model for the CPU");
    for (int i = 0; i < COUNT_OF(float_scales); i++)
        TRY(check_omitted(cx, n, FIRST_FLOAT_SCALE + i, float_scales[i]));
    TRY(check_given(cx, n, INTS(FIRST_CODES + 3 * LAST)));
    TRY(check_tokens(cx, n));
    TRY(check_same_dtype(cx, n, INPUT, MIXING));
    TRY(check_dims(cx, n, MIXING, DIMS_OF(&n->in[LOGITS]->type)));
    Layer layers[N_LAYERS];
    for (int i = 0; i < N_LAYERS; i++) TRY(read_quantised_layer(b, n, i, &layers[i]));
    return mix_experts(b, n, layers, build_working_input(b, n, MIXING), out);
}

#define MOE_ATTRS                                                                                  \
    "activation_alpha:f activation_beta:f activation_type:s k:i normalize_routing_weights:i "      \
    "swiglu_fusion:i swiglu_limit:f swiglu_limit_after_activation:i use_sparse_mixer:i"

DEFINE_CONTRIB_OP(MoE, .min_in = 3, .max_in = 8, .attrs = MOE_ATTRS,
                  .limits = "no sparse mixer, `relu2` or `geglu`", .expand = expand_moe);
DEFINE_CONTRIB_OP(QMoE, .min_in = 3, .max_in = QMOE_INPUTS,
                  .attrs = MOE_ATTRS " accuracy_level:i block_size:i expert_weight_bits:i "
                                     "fc1_expert_weight_bits:i fc2_expert_weight_bits:i "
                                     "fc3_expert_weight_bits:i quant_type:s weights_prepacked:i",
                  .limits = "as MoE; integers of 2, 4 or 8 bits, not prepacked for a GPU",
                  .expand = expand_quantised_moe);
