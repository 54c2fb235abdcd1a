/* ONNX's building blocks of transformers, as plain ops. Attention comes out in the form that
 * exporters write by hand, so the pass that fuses theirs fuses this one too. */
#include <math.h>

#include "ops/compose.h"
#include "ops/registry.h"

/* Input `input` as [batch, heads, length, size]; with three axes, `attr` counts its heads. */
static Status input_by_heads(Builder *b, const Node *n, int input, const char *attr, Value **out) {
    const Type *t = &n->in[input]->type;
    *out = n->in[input];
    TRY(check_rank(b->cx, n, input, 3, 4));
    if (t->rank == 4) return STATUS_OK;
    int64_t heads;
    TRY(node_bounded(b->cx, n, attr, 0, 1, MAX_ELEMENTS, &heads));
    REQUIRE(b->cx, n, t->dims[2] % heads == 0, "input %d is %s, which is not %" PRId64 " heads",
            input, type_text(&b->cx->scratch, t), heads);
    *out = build_move_axis(b, build_regroup(b, *out, 2, 3, INTS(heads, t->dims[2] / heads)), 2, 1);
    return STATUS_OK;
}

/* The way back, to the rank and element type of `like`. */
static Value *build_like_input(Builder *b, Value *y, const Type *like) {
    if (like->rank == 3) y = build_merge_axes(b, build_move_axis(b, y, 1, 2), 2, 4);
    return build_cast(b, y, like->dtype);
}

/* ---- Attention */

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, KEY_COUNTS };

typedef struct {
    Value *q, *k, *v; /* By heads; the keys and values include the past. */
    int64_t past;
    Type scores; /* [batch, heads, queries, keys], in the working type. */
} Heads;

static Status append_to_past(Builder *b, const Node *n, int input, Value **present) {
    const int64_t *dims = (*present)->type.dims;
    TRY(check_dims(b->cx, n, input, INTS(dims[0], dims[1], ANY_LENGTH, dims[3])));
    *present = build_concat(b, VALUES(n->in[input], *present), 2);
    return STATUS_OK;
}

static Status read_heads(Builder *b, const Node *n, Heads *h) {
    Ctx *cx = b->cx;
    bool cached = node_input(n, PAST_KEY);
    TRY(check_floats(cx, n, INTS(QUERY, KEY, PAST_KEY)));
    TRY(check_floats(cx, n, INTS(VALUE, PAST_VALUE)));
    REQUIRE(cx, n, cached == (node_input(n, PAST_VALUE) != NULL),
            "past_key and past_value must be given together");
    REQUIRE(cx, n, !cached || !node_input(n, KEY_COUNTS),
            "nonpad_kv_seqlen cannot be given with past_key");
    TRY(input_by_heads(b, n, QUERY, "q_num_heads", &h->q));
    TRY(input_by_heads(b, n, KEY, "kv_num_heads", &h->k));
    TRY(input_by_heads(b, n, VALUE, "kv_num_heads", &h->v));
    h->past = 0;
    if (cached) {
        TRY(append_to_past(b, n, PAST_KEY, &h->k));
        TRY(append_to_past(b, n, PAST_VALUE, &h->v));
        h->past = n->in[PAST_KEY]->type.dims[2];
    }
    const int64_t *q = h->q->type.dims, *k = h->k->type.dims, *v = h->v->type.dims;
    REQUIRE(cx, n,
            q[0] == k[0] && q[3] == k[3] && k[1] > 0 && q[1] % k[1] == 0 && v[0] == k[0] &&
                v[1] == k[1] && v[2] == k[2],
            "as [batch, heads, length, size], the queries %s, keys %s and values %s do not fit",
            type_text(&cx->scratch, &h->q->type), type_text(&cx->scratch, &h->k->type),
            type_text(&cx->scratch, &h->v->type));
    return make_type(cx, n, working_dtype(h->q->type.dtype), INTS(q[0], q[1], q[2], k[2]),
                     &h->scores);
}

/* 0 where `seen` holds, else minus infinity. */
static Value *build_bias_from(Builder *b, Value *seen, DType dtype) {
    return build_overwrite(b, build_scalar(b, dtype, -INFINITY), seen, 0);
}

static Status mask_bias(Builder *b, const Node *n, const Type *scores, Value **out) {
    Value *mask = *out = node_input(n, MASK);
    if (!mask) return STATUS_OK;
    TRY(check_rank(b->cx, n, MASK, 1, 4));
    *out = mask->type.dtype == DTYPE_BOOL ? build_bias_from(b, mask, scores->dtype)
                                          : build_cast(b, mask, scores->dtype);
    int last = mask->type.rank - 1;
    int64_t length = mask->type.dims[last];
    bool broadcast = length == 1 && n->opset < 24; /* Since then a short mask is padded. */
    if (length < scores->dims[3] && !broadcast)
        *out = build_fit(b, *out, last, scores->dims[3], -INFINITY);
    REQUIRE(b->cx, n, broadcasts_to(&(*out)->type, scores),
            "the mask %s cannot be broadcast to the scores %s",
            type_text(&b->cx->scratch, &mask->type), type_text(&b->cx->scratch, scores));
    return STATUS_OK;
}

/* Which keys each query sees by their positions alone; NULL if all. */
static Status visible_keys(Builder *b, const Node *n, const Heads *h, Value **out) {
    const int64_t *dims = h->scores.dims;
    int64_t left, right;
    TRY(node_bounded(b->cx, n, "left_window_size", -1, -1, INT64_MAX, &left));
    TRY(node_bounded(b->cx, n, "right_window_size", -1, -1, INT64_MAX, &right));
    TRY(check_dtype(b->cx, n, KEY_COUNTS, DTYPE_BIT(DTYPE_I64)));
    TRY(check_dims(b->cx, n, KEY_COUNTS, INTS(dims[0])));
    if (node_int(n, "is_causal", 0)) right = 0;
    Value *counts = node_input(n, KEY_COUNTS);
    *out = NULL;
    if (left < 0 && right < 0 && !counts) return STATUS_OK;

    Value *keys = build_iota(b, DTYPE_I64, dims[3], 3, 4);
    Value *first_query = build_int_scalar(b, DTYPE_I64, h->past);
    if (counts) {
        counts = build_along(b, counts, 0, 4);
        first_query = build_with(b, &op_Sub, counts, (double)dims[2]);
        *out = build2(b, &op_Less, keys, counts);
    }
    Value *queries = build2(b, &op_Add, build_iota(b, DTYPE_I64, dims[2], 2, 4), first_query);
    Value *ahead = build2(b, &op_Sub, keys, queries);
    if (right >= 0)
        *out = build_either(b, &op_And, *out, build_with(b, &op_LessOrEqual, ahead, (double)right));
    if (left >= 0)
        *out =
            build_either(b, &op_And, *out, build_with(b, &op_GreaterOrEqual, ahead, -(double)left));
    return STATUS_OK;
}

/* Keys or values, with a head for each head of the queries. */
static Value *build_shared_heads(Builder *b, Value *x, const Type *scores) {
    return build_repeat(b, build_cast(b, x, scores->dtype), 1, scores->dims[1] / x->type.dims[1]);
}

static Value *build_scores(Builder *b, const Node *n, const Heads *h) {
    double scale = node_float(n, "scale", 1 / sqrt((double)max_i64(1, h->q->type.dims[3])));
    Value *keys = build_move_axis(b, build_shared_heads(b, h->k, &h->scores), 2, 3);
    Value *products = build2(b, &op_MatMul, build_cast(b, h->q, h->scores.dtype), keys);
    return build_with(b, &op_Mul, products, scale);
}

static Value *build_softcap(Builder *b, Value *scores, double cap) {
    if (!(cap > 0)) return scores;
    return build_with(b, &op_Mul, build1(b, &op_Tanh, build_with(b, &op_Div, scores, cap)), cap);
}

/* Zeroes the rows of queries that see no key, for which the softmax is NaN. `bias` may be NULL. */
static Value *build_without_blind_rows(Builder *b, Value *x, Value *bias) {
    if (!bias) return x;
    Value *largest = build_reduce(b, "max", bias, 1U << (bias->type.rank - 1), true);
    return build_overwrite(b, x, build_with(b, &op_Equal, largest, -INFINITY), 0);
}

static Status expand_attention(Builder *b, const Node *n, Value **out) {
    enum { PRODUCTS, CAPPED, BIASED, WEIGHTS };
    Heads h;
    Value *bias, *visible, *stages[WEIGHTS + 1];
    int64_t shown;
    DType precision;
    TRY(read_heads(b, n, &h));
    TRY(node_bounded(b->cx, n, "qk_matmul_output_mode", PRODUCTS, PRODUCTS, WEIGHTS, &shown));
    TRY(node_dtype(b->cx, n, "softmax_precision", h.scores.dtype, &precision));
    REQUIRE(b->cx, n, dtype_is_float(precision), "softmax_precision must be a float type");
    TRY(mask_bias(b, n, &h.scores, &bias));
    TRY(visible_keys(b, n, &h, &visible));
    /* A causal mask alone always leaves the first key. */
    bool may_be_blind =
        bias || node_input(n, KEY_COUNTS) || node_int(n, "left_window_size", -1) >= 0;
    if (visible) bias = build_either(b, &op_Add, bias, build_bias_from(b, visible, h.scores.dtype));
    Value *blinding = may_be_blind ? bias : NULL;

    stages[PRODUCTS] = build_scores(b, n, &h);
    stages[CAPPED] = build_softcap(b, stages[PRODUCTS], node_float(n, "softcap", 0));
    stages[BIASED] = build_either(b, &op_Add, stages[CAPPED], bias);
    Value *weights = build1(b, &op_Softmax, build_cast(b, stages[BIASED], precision));
    stages[WEIGHTS] = build_cast(b, weights, h.scores.dtype);
    Value *y = build2(b, &op_MatMul, stages[WEIGHTS], build_shared_heads(b, h.v, &h.scores));
    y = build_without_blind_rows(b, y, blinding);

    out[0] = build_like_input(b, y, &n->in[QUERY]->type);
    if (n->n_out > 1) out[1] = h.k;
    if (n->n_out > 2) out[2] = h.v;
    if (n->n_out > 3) {
        Value *stage = stages[shown];
        if (shown == WEIGHTS) stage = build_without_blind_rows(b, stage, blinding);
        out[3] = build_cast(b, stage, h.q->type.dtype);
    }
    return STATUS_OK;
}

/* ---- RotaryEmbedding */

/* The cosines or sines, as [batch or 1, 1, length, pairs]. */
static Status rotation_table(Builder *b, const Node *n, int input, const Type *x, int64_t pairs,
                             Value **out) {
    enum { POSITIONS = 3 };
    Value *table = n->in[input], *positions = node_input(n, POSITIONS);
    const Type *rows = positions ? &positions->type : &table->type;
    int64_t batch = rows->rank > 0 && rows->dims[0] == 1 ? 1 : x->dims[0];
    if (positions) {
        TRY(check_dtype(b->cx, n, POSITIONS, INDEX_TYPES));
        TRY(check_dims(b->cx, n, POSITIONS, INTS(batch, x->dims[2])));
        TRY(check_dims(b->cx, n, input, INTS(ANY_LENGTH, pairs)));
        table = build_gather(b, table, positions, 0);
    } else {
        TRY(check_dims(b->cx, n, input, INTS(batch, x->dims[2], pairs)));
    }
    *out = build_unsqueeze(b, build_cast(b, table, x->dtype), 1);
    return STATUS_OK;
}

static Status expand_rotary_embedding(Builder *b, const Node *n, Value **out) {
    Value *x, *cosines, *sines;
    int64_t turned;
    TRY(check_floats(b->cx, n, INTS(0, 1, 2)));
    TRY(input_by_heads(b, n, 0, "num_heads", &x));
    x = build_cast(b, x, working_dtype(x->type.dtype));
    int64_t size = x->type.dims[3];
    TRY(node_bounded(b->cx, n, "rotary_embedding_dim", 0, 0, size, &turned));
    if (turned == 0) turned = size;
    REQUIRE(b->cx, n, turned % 2 == 0, "rotates %" PRId64 " entries of a head, an odd number",
            turned);
    int64_t pairs = turned / 2;
    TRY(rotation_table(b, n, 1, &x->type, pairs, &cosines));
    TRY(rotation_table(b, n, 2, &x->type, pairs, &sines));

    bool interleaved = node_int(n, "interleaved", 0);
    Value *u = build_slice_step(b, x, 3, 0, pairs, interleaved ? 2 : 1);
    Value *v = build_slice_step(b, x, 3, interleaved ? 1 : pairs, pairs, interleaved ? 2 : 1);
    Value *u_cos = build2(b, &op_Mul, u, cosines), *u_sin = build2(b, &op_Mul, u, sines);
    Value *v_cos = build2(b, &op_Mul, v, cosines), *v_sin = build2(b, &op_Mul, v, sines);
    Value *real = build2(b, &op_Sub, u_cos, v_sin), *imaginary = build2(b, &op_Add, u_sin, v_cos);
    Value *y = build_stack(b, VALUES(real, imaginary), interleaved ? 4 : 3);
    y = build_merge_axes(b, y, 3, 5);
    if (turned < size)
        y = build_concat(b, VALUES(y, build_slice(b, x, 3, turned, size - turned)), 3);
    out[0] = build_like_input(b, y, &n->in[0]->type);
    return STATUS_OK;
}

/* ---- CausalConvWithState */

static Status expand_causal_conv(Builder *b, const Node *n, Value **out) {
    enum { INPUT, WEIGHTS, BIAS, PAST };
    Ctx *cx = b->cx;
    const Type *x = &n->in[INPUT]->type;
    int64_t dilation;
    int activation;
    TRY(check_floats(cx, n, INTS(INPUT, WEIGHTS, BIAS, PAST)));
    TRY(check_rank(cx, n, INPUT, 3, 3));
    TRY(check_dims(cx, n, WEIGHTS, INTS(x->dims[1], 1, ANY_LENGTH)));
    TRY(check_dims(cx, n, BIAS, INTS(x->dims[1])));
    TRY(node_choice(cx, n, "activation", CHOICES("none", "silu", "swish"), &activation));
    int64_t taps = n->in[WEIGHTS]->type.dims[2];
    REQUIRE(cx, n, taps > 0, "its kernel is empty");
    TRY(node_bounded(cx, n, "dilation", 1, 1, MAX_ELEMENTS / taps, &dilation));
    int64_t history = (taps - 1) * dilation;
    const int64_t state[] = {x->dims[0], x->dims[1], history};
    TRY(check_dims(cx, n, PAST, (Ints){state, 3}));

    Value *past = node_input(n, PAST) ? n->in[PAST] : build_full(b, x->dtype, (Ints){state, 3}, 0);
    Value *all = build_concat(b, VALUES(past, n->in[INPUT]), 2);
    if (n->n_out > 1) out[1] = build_slice(b, all, 2, x->dims[2], history);
    out[0] = n->in[INPUT];
    if (type_elements(x) == 0) return STATUS_OK;
    Value *weights = build_working_input(b, n, WEIGHTS), *bias = build_working_input(b, n, BIAS);
    Value *y = build(b, &op_Conv, VALUES(build_cast(b, all, weights->type.dtype), weights, bias),
                     ATTRS(INT_ATTR("group", x->dims[1]), INTS_ATTR("dilations", &dilation, 1)));
    if (activation) y = build2(b, &op_Mul, y, build1(b, &op_Sigmoid, y));
    out[0] = build_cast(b, y, x->dtype);
    return STATUS_OK;
}

DEFINE_OP(Attention, .since = 23, .min_in = 3, .max_in = 7, .max_out = 4,
          .attrs =
              "is_causal:i kv_num_heads:i left_window_size:i q_num_heads:i qk_matmul_output_mode:i "
              "right_window_size:i scale:f softcap:f softmax_precision:i",
          .expand = expand_attention);
DEFINE_OP(RotaryEmbedding, .since = 23, .min_in = 3, .max_in = 4,
          .attrs = "interleaved:i num_heads:i rotary_embedding_dim:i",
          .expand = expand_rotary_embedding);
DEFINE_OP(CausalConvWithState, .since = 27, .min_in = 2, .max_in = 4, .max_out = 2,
          .attrs = "activation:s dilation:i", .expand = expand_causal_conv);
