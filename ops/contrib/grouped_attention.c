/* ONNX Runtime's GroupQueryAttention.
 *
 * The present is as long as the past or as total_sequence_length, whichever is more. Each row of
 * the batch has its new tokens after its own earlier ones, and zeros after those. A run whose new
 * tokens are all that there are is a first prompt, which may be padded on the right. */
#include "ops/contrib/grouped_attention.h"

static Status check_supported(Ctx *cx, const Node *n) {
    int choice;
    TRY(check_omitted(cx, n, GQA_KEY_SCALE, "k_scale"));
    TRY(check_omitted(cx, n, GQA_VALUE_SCALE, "v_scale"));
    TRY(check_omitted(cx, n, GQA_QUERY_LENGTHS, "query_seqlens"));
    TRY(node_choice(cx, n, "k_quant_type", CHOICES("NONE"), &choice));
    TRY(node_choice(cx, n, "v_quant_type", CHOICES("NONE"), &choice));
    REQUIRE(cx, n, !node_int(n, "kv_cache_bit_width", 0), "kv_cache_bit_width is not supported");
    REQUIRE(cx, n, !node_int(n, "sliding_window_cache", 0),
            "sliding_window_cache is not supported");
    REQUIRE(cx, n, !node_input(n, GQA_KEY) == !node_input(n, GQA_VALUE),
            "key and value must be given together");
    REQUIRE(cx, n, !node_input(n, GQA_QUERY_NORM) == !node_input(n, GQA_KEY_NORM),
            "q_norm_weight and k_norm_weight must be given together");
    int64_t window = node_int(n, "local_window_size", -1);
    REQUIRE(cx, n, window == -1 || (window > 0 && node_int(n, "causal", 1)),
            "local_window_size is %" PRId64 ", but must be -1, or positive with causal = 1",
            window);
    TRY(check_rank(cx, n, GQA_QUERY, 3, 3));
    return check_floats(cx, n, INTS(GQA_QUERY, GQA_KEY, GQA_VALUE, GQA_QUERY_NORM, GQA_KEY_NORM));
}

/* Some columns of `v`. Where it is a product, perhaps with a bias, they become a product of their
 * own: devices can then compute whole groups of heads, which no split of the packed columns gives.
 * NULL if it is not. */
static Value *build_own_product(Builder *b, const Value *v, int64_t first, int64_t count,
                                int steps) {
    const Node *n = v->def;
    if (!n || v->layout || n->parent != b->region || n->mesh != b->mesh || n->fork != b->fork)
        return NULL;
    Builder own = *b;
    own.origin = n->origin;
    if (node_is(n, &op_MatMul) && n->in[1]->type.rank == 2)
        return build2(&own, &op_MatMul, n->in[0], build_slice(&own, n->in[1], 1, first, count));
    if (steps == 0) return NULL;
    if (is_implicit_cast(n)) {
        Value *part = build_own_product(b, n->in[0], first, count, steps - 1);
        return part ? build_cast(&own, part, v->type.dtype) : NULL;
    }
    for (int i = 0; i < 2 && node_is(n, &op_Add); i++) {
        Value *bias = n->in[1 - i];
        if (!same_type(&n->in[i]->type, &v->type) || bias->type.rank != 1 ||
            bias->type.dims[0] != v->type.dims[2])
            continue;
        Value *part = build_own_product(b, n->in[i], first, count, steps - 1);
        return part ? build2(&own, &op_Add, part, build_slice(&own, bias, 0, first, count)) : NULL;
    }
    return NULL;
}

static Value *build_columns(Builder *b, Value *packed, int64_t first, int64_t count) {
    enum { CAST_AND_BIAS = 2 };
    Value *product = build_own_product(b, packed, first, count, CAST_AND_BIAS);
    return product ? product : build_slice(b, packed, 2, first, count);
}

static Status unpack_heads(Builder *b, const Node *n, Qkv *out) {
    Ctx *cx = b->cx;
    int64_t heads, kv_heads;
    TRY(node_bounded(cx, n, "num_heads", 0, 1, INT32_MAX, &heads));
    TRY(node_bounded(cx, n, "kv_num_heads", 0, 1, heads, &kv_heads));
    REQUIRE(cx, n, heads % kv_heads == 0, "num_heads is no multiple of kv_num_heads");
    Value *q = n->in[GQA_QUERY], *k = node_input(n, GQA_KEY), *v = node_input(n, GQA_VALUE);
    const int64_t *dims = q->type.dims;
    int64_t held = k ? heads : heads + 2 * kv_heads, size = dims[2] / held;
    REQUIRE(cx, n, size > 0 && dims[2] % held == 0,
            "the query is %s, which is not %" PRId64 " heads", type_text(&cx->scratch, &q->type),
            held);
    TRY(check_dims(cx, n, GQA_KEY, INTS(dims[0], dims[1], kv_heads * size)));
    TRY(check_dims(cx, n, GQA_VALUE, INTS(dims[0], dims[1], kv_heads * size)));
    if (!k) {
        k = build_columns(b, q, heads * size, kv_heads * size);
        v = build_columns(b, q, (heads + kv_heads) * size, kv_heads * size);
        q = build_columns(b, q, 0, heads * size);
    }
    TRY(split_heads(b, n, "query", q, heads, &out->q));
    TRY(split_heads(b, n, "key", k, kv_heads, &out->k));
    return split_heads(b, n, "value", v, kv_heads, &out->v);
}

static Status normalise_heads(Builder *b, const Node *n, int input, const char *attr, Value **x) {
    if (!node_input(n, input)) return STATUS_OK;
    TRY(check_dims(b->cx, n, input, INTS((*x)->type.dims[3])));
    double epsilon = node_float(n, attr, node_float(n, "qk_norm_epsilon", (double)1e-6F));
    *x = build(b, &op_RMSNormalization, VALUES(*x, n->in[input]),
               ATTRS(FLOAT_ATTR("epsilon", epsilon)));
    return STATUS_OK;
}

static Status read_heads(Builder *b, const Node *n, Value *positions, bool first_prompt, Qkv *out) {
    TRY(check_supported(b->cx, n));
    TRY(unpack_heads(b, n, out));
    TRY(normalise_heads(b, n, GQA_QUERY_NORM, "q_norm_epsilon", &out->q));
    TRY(normalise_heads(b, n, GQA_KEY_NORM, "k_norm_epsilon", &out->k));
    if (!node_int(n, "do_rotary", 0)) return STATUS_OK;
    const int64_t *dims = out->q->type.dims;
    if (node_input(n, GQA_POSITIONS)) {
        Value *given;
        TRY(given_positions(b, n, GQA_POSITIONS, dims[0], dims[1], &given));
        /* As the schema says, a first prompt takes only the first number, as an offset. */
        if (first_prompt)
            given =
                build2(b, &op_Add, build_select(b, build_select(b, given, 0, 0), 0, 0), positions);
        TRY(check_given(b->cx, n, INTS(GQA_COSINES)));
        TRY(check_rank(b->cx, n, GQA_COSINES, 2, 2));
        positions = build_without_wrapping(b, given, n->in[GQA_COSINES]->type.dims[0]);
    }
    bool interleaved = node_int(n, "rotary_interleaved", 0);
    TRY(rotate_heads(b, n, GQA_COSINES, positions, interleaved, &out->q));
    return rotate_heads(b, n, GQA_COSINES, positions, interleaved, &out->k);
}

Status gqa_heads(Builder *b, const Node *n, Value *positions, Qkv *out) {
    return read_heads(b, n, positions, false, out);
}

typedef struct {
    int64_t total;    /* The longest row, the new tokens included. */
    Value *last;      /* i64[batch, 1]: the position of each row's last token. */
    Value *starts;    /* i64[batch, 1]: that of its first new one. NULL in a first prompt. */
    Value *positions; /* i64[batch or 1, new tokens] */
} Lengths;

/* `x` itself, but the run fails unless it is from 0 to `most`. */
static Value *build_in_range(Builder *b, Value *x, int64_t most) {
    Value *index = build_without_wrapping(b, x, most + 1);
    return build_gather(b, build_iota(b, DTYPE_I64, most + 1, 0, 1), index, 0);
}

static Status read_lengths(Builder *b, const Node *n, Lengths *out) {
    Ctx *cx = b->cx;
    TRY(check_given(cx, n, INTS(GQA_LAST_POSITIONS, GQA_TOTAL_LENGTH)));
    TRY(check_rank(cx, n, GQA_QUERY, 3, 3));
    TRY(check_rank(cx, n, GQA_PAST_KEY, 4, 4));
    TRY(check_dtype(cx, n, GQA_LAST_POSITIONS, INDEX_TYPES));
    TRY(require_int(b, n, "total_sequence_length", GQA_TOTAL_LENGTH, &out->total));
    Value *last = n->in[GQA_LAST_POSITIONS], *past = n->in[GQA_PAST_KEY];
    int64_t batch = n->in[GQA_QUERY]->type.dims[0], length = n->in[GQA_QUERY]->type.dims[1];
    int64_t held = past ? past->type.dims[2] : 0;
    REQUIRE(cx, n, !past == !n->in[GQA_PAST_VALUE],
            "past_key and past_value must be given together");
    REQUIRE(cx, n, type_elements(&last->type) == batch,
            "seqlens_k is %s, but must have a number for each of %" PRId64 " rows",
            type_text(&cx->scratch, &last->type), batch);
    REQUIRE(cx, n, out->total > 0 && out->total >= length && out->total - length <= held,
            "total_sequence_length is %" PRId64 ", but there are %" PRId64
            " new tokens and a past of %" PRId64,
            out->total, length, held);
    last = build_reshape(b, build_cast(b, last, DTYPE_I64), INTS(batch, 1));
    out->positions = build_iota(b, DTYPE_I64, length, 1, 2);
    if (out->total == length) {
        out->last = build_in_range(b, last, length - 1);
        return STATUS_OK;
    }
    out->last = last;
    out->starts =
        build_in_range(b, build_with(b, &op_Sub, last, (double)length - 1), out->total - length);
    out->positions = build2(b, &op_Add, out->starts, out->positions);
    return STATUS_OK;
}

/* The cache `input` with the new rows, which come as [batch, length, heads, size]. */
static Status build_present(Builder *b, const Node *n, int input, const Lengths *l, Value *rows,
                            Value **out) {
    rows = build_move_axis(b, rows, 2, 1);
    const int64_t *dims = rows->type.dims;
    Value *past = n->in[input];
    TRY(check_same_dtype(b->cx, n, GQA_QUERY, input));
    TRY(check_dims(b->cx, n, input,
                   INTS(dims[0], dims[1], past ? n->in[GQA_PAST_KEY]->type.dims[2] : 0, dims[3])));
    int64_t length = max_i64(l->total, past ? past->type.dims[2] : 0);
    if (!past || !l->starts) {
        *out = build_fit(b, rows, 2, length, 0);
        return STATUS_OK;
    }
    Value *unused = build2(b, &op_GreaterOrEqual, build_iota(b, DTYPE_I64, length, 2, 4),
                           build_along(b, l->starts, 0, 4));
    Value *kept = build_overwrite(b, build_fit(b, past, 2, length, 0), unused, 0);
    *out =
        build(b, &op_TensorScatter, VALUES(kept, rows, build_squeeze(b, l->starts, 1)), NO_ATTRS);
    return STATUS_OK;
}

/* A token of padding sees what its row's last token sees. */
static Value *build_visible(Builder *b, const Node *n, const Lengths *l) {
    Value *newest = node_int(n, "causal", 1) ? build2(b, &op_Min, l->positions, l->last) : l->last;
    const int64_t *dims = newest->type.dims;
    newest = build_reshape(b, newest, INTS(dims[0], 1, dims[1], 1));
    Value *key = build_iota(b, DTYPE_I64, l->total, 3, 4);
    Value *visible = build2(b, &op_LessOrEqual, key, newest);
    int64_t window = node_int(n, "local_window_size", -1);
    if (window < 0 || window >= l->total) return visible;
    Value *too_old = build_with(b, &op_Sub, newest, (double)window);
    return build2(b, &op_And, visible, build2(b, &op_Greater, key, too_old));
}

static Status expand_grouped_attention(Builder *b, const Node *n, Value **out) {
    enum { NO_SCORES, BEFORE_SOFTMAX, AFTER_SOFTMAX };
    Lengths l = {0};
    Qkv heads;
    Value *keys, *values;
    int64_t shown;
    TRY(node_bounded(b->cx, n, "qk_output", NO_SCORES, NO_SCORES, AFTER_SOFTMAX, &shown));
    REQUIRE(b->cx, n, n->n_out < 4 || shown != NO_SCORES, "the result output_qk needs qk_output");
    TRY(read_lengths(b, n, &l));
    TRY(read_heads(b, n, l.positions, !l.starts, &heads));
    TRY(build_present(b, n, GQA_PAST_KEY, &l, heads.k, &keys));
    TRY(build_present(b, n, GQA_PAST_VALUE, &l, heads.v, &values));
    Attending a = {.q = build_move_axis(b, heads.q, 2, 1),
                   .k = build_slice(b, keys, 2, 0, l.total),
                   .v = build_slice(b, values, 2, 0, l.total),
                   .visible = build_visible(b, n, &l),
                   .sinks = node_input(n, GQA_HEAD_SINK),
                   .softcap = node_float(n, "softcap", 0)};
    TRY(attention_bias(b, n, GQA_BIAS, &a, &a.bias));
    TRY(check_dtype(b->cx, n, GQA_HEAD_SINK, FLOAT_TYPES));
    TRY(check_dims(b->cx, n, GQA_HEAD_SINK, INTS(a.q->type.dims[1])));
    if (!a.sinks && node_int(n, "smooth_softmax", 0) == 1)
        a.sinks = build_full(b, DTYPE_F32, INTS(a.q->type.dims[1]), 0);
    Attended result = build_attending(b, n, a);
    Value *results[] = {result.y, keys, values, result.weights};
    if (shown == BEFORE_SOFTMAX)
        results[3] = build_where(b, a.visible, result.scores, build_like(b, result.scores, 0));
    for (int i = 0; i < n->n_out; i++) out[i] = results[i];
    return STATUS_OK;
}

DEFINE_CONTRIB_OP(GroupQueryAttention, .min_in = 1, .max_in = GQA_INPUTS, .max_out = 4,
                  .attrs =
                      "causal:i do_rotary:i k_norm_epsilon:f k_quant_type:s "
                      "kv_cache_bit_width:i kv_num_heads:i! local_window_size:i num_heads:i! "
                      "q_norm_epsilon:f qk_norm_epsilon:f qk_output:i rotary_interleaved:i "
                      "scale:f sliding_window_cache:i smooth_softmax:i softcap:f v_quant_type:s",
                  .limits = "no quantised or window-sized cache, and no `query_seqlens`",
                  .expand = expand_grouped_attention);
