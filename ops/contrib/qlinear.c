/* ONNX Runtime's ops from bytes to bytes. Each is its float op between from_bytes and to_bytes,
 * which later fuse with it. */
#include "ops/quant/bytes.h"

/* The input `scale`, and the optional zero point after it, which has the type of input `codes`. */
static Status read_parameters(Builder *b, const Node *n, int codes, int scale, Quantised *out) {
    TRY(check_given(b->cx, n, INTS(codes, scale)));
    TRY(check_dtype(b->cx, n, codes, BYTE_TYPES));
    TRY(check_dtype(b->cx, n, scale, DTYPE_BIT(DTYPE_F32)));
    TRY(check_same_dtype(b->cx, n, codes, scale + 1));
    TRY(check_scalar(b->cx, n, scale));
    TRY(check_scalar(b->cx, n, scale + 1));
    Value *zero = node_input(n, scale + 1);
    *out = (Quantised){.codes = n->in[codes], .scale = build_single(b, n->in[scale])};
    out->zero = zero ? build_single(b, zero) : NULL;
    return STATUS_OK;
}

/* The input, whose scale and zero point follow it, as floats. */
static Status read_floats(Builder *b, const Node *n, int input, Value **out) {
    Quantised q;
    TRY(read_parameters(b, n, input, input + 1, &q));
    *out = build_from_bytes(b, q.codes, q.scale, q.zero);
    return STATUS_OK;
}

/* `y` as bytes of the type of input `like`, by the input `scale` and the one after it. */
static Status write_bytes(Builder *b, const Node *n, Value *y, int like, int scale, Value **out) {
    Quantised q;
    TRY(read_parameters(b, n, like, scale, &q));
    *out = build_to_bytes(b, y, q.scale, q.zero, q.codes->type.dtype);
    return STATUS_OK;
}

static Status expand_binary(Builder *b, const Node *n, Value **out) {
    Value *x, *y;
    TRY(read_floats(b, n, 0, &x));
    TRY(read_floats(b, n, 3, &y));
    TRY(check_same_dtype(b->cx, n, 0, 3));
    const OpDef *op = node_is(n, &op_ms_QLinearAdd) ? &op_Add : &op_Mul;
    return write_bytes(b, n, build2(b, op, x, y), 0, 6, out);
}

static Status expand_unary(Builder *b, const Node *n, Value **out) {
    Value *x;
    TRY(read_floats(b, n, 0, &x));
    const OpDef *op = node_is(n, &op_ms_QLinearSigmoid) ? &op_Sigmoid : &op_LeakyRelu;
    return write_bytes(b, n, build(b, op, VALUES(x), node_attrs(n)), 0, 3, out);
}

static Status expand_pool(Builder *b, const Node *n, Value **out) {
    const OpDef *op =
        node_is(n, &op_ms_QLinearAveragePool) ? &op_AveragePool : &op_GlobalAveragePool;
    Value *x;
    TRY(check_rank(b->cx, n, 0, 3, MAX_RANK));
    TRY(read_floats(b, n, 0, &x));
    VEC(Attr) attrs = {0};
    for (int i = 0; i < n->n_attrs; i++)
        if (op_attr_kind(op, n->attrs[i].name)) PUSH(&b->cx->scratch, &attrs, n->attrs[i]);
    const int channels = node_int(n, "channels_last", 0) ? x->type.rank - 1 : 1;
    Value *y = build(b, op, VALUES(build_move_axis(b, x, channels, 1)), (Attrs){attrs.at, attrs.n});
    return write_bytes(b, n, build_move_axis(b, y, 1, channels), 0, 3, out);
}

/* Before opset 13, Softmax takes all axes from `axis` on as one. */
static Status expand_softmax(Builder *b, const Node *n, Value **out) {
    Value *x;
    int axis;
    TRY(read_floats(b, n, 0, &x));
    TRY(node_axis(b->cx, n, -1, x->type.rank, &axis));
    Value *rows = node_int(n, "opset", 0) < 13 ? build_merge_axes(b, x, axis, x->type.rank) : x;
    Value *y = build(b, &op_Softmax, VALUES(rows), ATTRS(INT_ATTR("axis", axis)));
    return write_bytes(b, n, build_reshape(b, y, DIMS_OF(&x->type)), 0, 3, out);
}

static Status expand_where(Builder *b, const Node *n, Value **out) {
    Value *x, *y;
    TRY(read_floats(b, n, 1, &x));
    TRY(read_floats(b, n, 4, &y));
    TRY(check_same_dtype(b->cx, n, 1, 4));
    return write_bytes(b, n, build_where(b, n->in[0], x, y), 1, 7, out);
}

/* The parts are joined as bytes. */
static Status expand_concat(Builder *b, const Node *n, Value **out) {
    REQUIRE(b->cx, n, n->n_in % 3 == 2,
            "has %d inputs, but needs a scale and a zero point, then three inputs for each part",
            n->n_in);
    Value **parts = NEW_ARRAY(&b->cx->scratch, Value *, n->n_in / 3);
    for (int i = 0; i < n->n_in / 3; i++) {
        Value *x;
        TRY(read_floats(b, n, 2 + 3 * i, &x));
        TRY(write_bytes(b, n, x, 2 + 3 * i, 0, &parts[i]));
    }
    *out = build(b, &op_Concat, (Values){parts, n->n_in / 3}, node_attrs(n));
    return STATUS_OK;
}

/* Its three tables, gamma and beta are bytes. Their scales follow the mask, and then come their
 * zero points. */
static Status expand_embed_norm(Builder *b, const Node *n, Value **out) {
    enum { WORDS = 2, SEGMENTS = 4, MASK = 7, COUNT = MASK - WORDS, FIRST_SCALE = MASK + 1 };
    Value *in[MASK + 1] = {n->in[0], node_input(n, 1), [MASK] = node_input(n, MASK)};
    for (int i = WORDS; i < MASK; i++) {
        const int scale = FIRST_SCALE + i - WORDS, zero = scale + COUNT;
        if (i == SEGMENTS && !node_input(n, i)) continue;
        TRY(check_given(b->cx, n, INTS(i, scale, zero)));
        TRY(check_dtype(b->cx, n, i, BYTE_TYPES));
        TRY(check_dtype(b->cx, n, scale, DTYPE_BIT(DTYPE_F32)));
        TRY(check_same_dtype(b->cx, n, i, zero));
        TRY(check_scalar(b->cx, n, scale));
        TRY(check_scalar(b->cx, n, zero));
        in[i] = build_from_bytes(b, n->in[i], build_single(b, n->in[scale]),
                                 build_single(b, n->in[zero]));
    }
    build_many(b, &op_ms_EmbedLayerNormalization, (Values){in, COUNT_OF(in)}, node_attrs(n), NULL,
               n->n_out, out);
    return STATUS_OK;
}

static Status expand_standard(Builder *b, const Node *n, Value **out) {
    const OpDef *op = node_is(n, &op_ms_QuantizeLinear) ? &op_QuantizeLinear : &op_DequantizeLinear;
    *out = build(b, op, node_inputs(n), node_attrs(n));
    return STATUS_OK;
}

#define BINARY .min_in = 2, .max_in = 8, .expand = expand_binary
#define UNARY .min_in = 2, .max_in = 5
#define STANDARD .min_in = 2, .max_in = 3, .attrs = "axis:i", .expand = expand_standard

DEFINE_CONTRIB_OP(QLinearAdd, BINARY);
DEFINE_CONTRIB_OP(QLinearMul, BINARY);
DEFINE_CONTRIB_OP(QLinearSigmoid, UNARY, .expand = expand_unary);
DEFINE_CONTRIB_OP(QLinearLeakyRelu, UNARY, .attrs = "alpha:f", .expand = expand_unary);
DEFINE_CONTRIB_OP(QLinearAveragePool, UNARY,
                  .attrs = "auto_pad:s ceil_mode:i channels_last:i count_include_pad:i "
                           "kernel_shape:I! pads:I strides:I",
                  .expand = expand_pool);
DEFINE_CONTRIB_OP(QLinearGlobalAveragePool, UNARY, .attrs = "channels_last:i",
                  .expand = expand_pool);
DEFINE_CONTRIB_OP(QLinearSoftmax, UNARY, .attrs = "axis:i opset:i!", .expand = expand_softmax);
DEFINE_CONTRIB_OP(QLinearWhere, .min_in = 9, .max_in = 9, .expand = expand_where);
DEFINE_CONTRIB_OP(QLinearConcat, .min_in = 5, .max_in = VARIADIC, .attrs = "axis:i!",
                  .expand = expand_concat);
DEFINE_CONTRIB_OP(QEmbedLayerNormalization, .min_in = 1, .max_in = 18, .max_out = 2,
                  .attrs = "epsilon:f", .expand = expand_embed_norm);
DEFINE_CONTRIB_OP(QuantizeLinear, STANDARD);
DEFINE_CONTRIB_OP(DequantizeLinear, STANDARD);
