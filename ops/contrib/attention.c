/* ONNX Runtime's Attention, MultiHeadAttention and RotaryEmbedding. */
#include "ops/contrib/attention.h"

#include <math.h>

/* A sink is a key and a value of zeros, whose score is then replaced. */
Attended build_attending(Builder *b, const Node *n, Attending a) {
    DType given = a.q->type.dtype, dtype = working_dtype(given);
    int64_t heads = a.q->type.dims[1], keys = a.k->type.dims[2], columns = keys + (a.sinks != NULL);
    Value *kv[] = {a.k, a.v};
    for (int i = 0; i < COUNT_OF(kv); i++) {
        Value *x = build_cast(b, build_fit(b, kv[i], 2, columns, 0), dtype);
        kv[i] = build_repeat(b, x, 1, heads / x->type.dims[1]);
    }
    double scale = node_float(n, "scale", 0);
    if (scale == 0) scale = 1 / sqrt((double)max_i64(1, a.q->type.dims[3]));

    Value *s = build2(b, &op_MatMul, build_cast(b, a.q, dtype), build_move_axis(b, kv[0], 2, 3));
    s = build_with(b, &op_Mul, s, scale);
    if (a.softcap > 0) {
        s = build1(b, &op_Tanh, build_with(b, &op_Div, s, a.softcap));
        s = build_with(b, &op_Mul, s, a.softcap);
    }
    if (a.bias) s = build2(b, &op_Add, s, build_fit(b, a.bias, 3, columns, 0));
    if (a.visible)
        s = build_where(b, build_fit(b, a.visible, 3, columns, 0), s, build_like(b, s, -INFINITY));
    if (a.sinks) {
        Value *key = build_iota(b, DTYPE_I64, columns, 3, 4);
        s = build_where(b, build_with(b, &op_Less, key, (double)keys), s,
                        build_along(b, build_cast(b, a.sinks, dtype), 1, 4));
    }
    Value *weights = build1(b, &op_Softmax, s);
    Value *y = build_move_axis(b, build2(b, &op_MatMul, weights, kv[1]), 1, 2);
    return (Attended){.y = build_cast(b, build_merge_axes(b, y, 2, 4), given),
                      .scores = build_cast(b, build_slice(b, s, 3, 0, keys), given),
                      .weights = build_cast(b, build_slice(b, weights, 3, 0, keys), given)};
}

Status attention_bias(Builder *b, const Node *n, int input, const Attending *a, Value **out) {
    *out = NULL;
    if (!node_input(n, input)) return STATUS_OK;
    TRY(check_dtype(b->cx, n, input, FLOAT_TYPES));
    TRY(check_rank(b->cx, n, input, 4, 4));
    const int64_t *q = a->q->type.dims, *own = n->in[input]->type.dims;
    TRY(check_dims(b->cx, n, input,
                   INTS(own[0] == 1 ? 1 : q[0], own[1] == 1 ? 1 : q[1], q[2], a->k->type.dims[2])));
    *out = build_cast(b, n->in[input], working_dtype(a->q->type.dtype));
    return STATUS_OK;
}

Status split_heads(Builder *b, const Node *n, const char *name, Value *x, int64_t heads,
                   Value **out) {
    REQUIRE(b->cx, n, x->type.rank == 3 && x->type.dims[2] % heads == 0,
            "the %s is %s, which is not [batch, length, %" PRId64 " heads * size]", name,
            type_text(&b->cx->scratch, &x->type), heads);
    *out = build_regroup(b, x, 2, 3, INTS(heads, x->type.dims[2] / heads));
    return STATUS_OK;
}

/* ---- RotaryEmbedding */

Status rotate_heads(Builder *b, const Node *n, int cosines, Value *positions, bool interleaved,
                    Value **x) {
    TRY(check_given(b->cx, n, INTS(cosines, cosines + 1)));
    TRY(check_floats(b->cx, n, INTS(0, cosines, cosines + 1)));
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES & ~DTYPE_BIT(DTYPE_F64)));
    TRY(check_rank(b->cx, n, cosines, 2, 2));
    const Type *table = &n->in[cosines]->type;
    TRY(check_dims(b->cx, n, cosines + 1, DIMS_OF(table)));
    int64_t pairs = table->dims[1], size = (*x)->type.dims[3];
    REQUIRE(b->cx, n, pairs > 0 && 2 * pairs <= size,
            "cos_cache has %" PRId64 " columns, but a head has %" PRId64 " pairs", pairs, size / 2);
    const int64_t *dims = (*x)->type.dims;
    Value *in[] = {build_cast(b, *x, DTYPE_F32), NULL, NULL};
    for (int i = 0; i < 2; i++) {
        Value *rows = build_cast(b, build_gather(b, n->in[cosines + i], positions, 0), DTYPE_F32);
        in[1 + i] = build_expand(b, rows, INTS(dims[0], dims[1], pairs));
    }
    Value *y = build(b, &op_rotate, (Values){in, 3}, ATTRS(INT_ATTR("interleaved", interleaved)));
    *x = build_cast(b, y, (*x)->type.dtype);
    return STATUS_OK;
}

Value *build_without_wrapping(Builder *b, Value *index, int64_t length) {
    return build_where(b, build_with(b, &op_Less, index, 0),
                       build_with(b, &op_Sub, index, (double)length), index);
}

Status given_positions(Builder *b, const Node *n, int input, int64_t batch, int64_t length,
                       Value **out) {
    TRY(check_dtype(b->cx, n, input, INDEX_TYPES));
    *out = build_cast(b, n->in[input], DTYPE_I64);
    if (type_elements(&(*out)->type) != 1) return check_dims(b->cx, n, input, INTS(batch, length));
    *out =
        build2(b, &op_Add, build_reshape(b, *out, NO_DIMS), build_iota(b, DTYPE_I64, length, 1, 2));
    return STATUS_OK;
}

static Status expand_rotary_embedding(Builder *b, const Node *n, Value **out) {
    enum { INPUT, POSITIONS, COSINES };
    Ctx *cx = b->cx;
    int64_t heads, turned;
    TRY(check_rank(cx, n, INPUT, 3, 4));
    TRY(check_rank(cx, n, COSINES, 2, 2));
    TRY(node_bounded(cx, n, "num_heads", 0, 0, MAX_ELEMENTS, &heads));
    TRY(node_bounded(cx, n, "rotary_embedding_dim", 0, 0, MAX_ELEMENTS, &turned));
    REQUIRE(cx, n, !node_int(n, "is_packed_batching", 0), "is_packed_batching is not supported");
    REQUIRE(cx, n, node_float(n, "scale", 1) == 1, "a scale other than 1 is not supported");
    Value *x = n->in[INPUT], *positions;
    int64_t width = 2 * n->in[COSINES]->type.dims[1];
    bool merged = x->type.rank == 3;
    if (merged) {
        REQUIRE(cx, n, heads || !turned, "rotary_embedding_dim needs num_heads");
        if (!heads) heads = max_i64(1, x->type.dims[2] / max_i64(1, width));
        TRY(split_heads(b, n, "input", x, heads, &x));
    } else {
        x = build_move_axis(b, x, 1, 2);
    }
    if (!turned) turned = x->type.dims[3];
    REQUIRE(cx, n, turned == width,
            "rotates %" PRId64 " entries of a head, but cos_cache has %" PRId64 " columns", turned,
            width / 2);
    TRY(given_positions(b, n, POSITIONS, x->type.dims[0], x->type.dims[1], &positions));
    positions = build_without_wrapping(b, positions, n->in[COSINES]->type.dims[0]);
    TRY(rotate_heads(b, n, COSINES, positions, node_int(n, "interleaved", 0), &x));
    *out = merged ? build_merge_axes(b, x, 2, 4) : build_move_axis(b, x, 2, 1);
    return STATUS_OK;
}

/* ---- What Attention and MultiHeadAttention share */

/* Which keys a padding mask keeps, as four axes; NULL if all. */
static Status kept_keys(Builder *b, const Node *n, int input, const Attending *a, Value **out) {
    Value *mask = *out = node_input(n, input);
    if (!mask) return STATUS_OK;
    TRY(check_dtype(b->cx, n, input, INDEX_TYPES));
    TRY(check_rank(b->cx, n, input, 1, 3));
    const int64_t *dims = mask->type.dims;
    int64_t batch = a->q->type.dims[0], queries = a->q->type.dims[2], keys = a->k->type.dims[2];
    if (mask->type.rank == 1) {
        REQUIRE(b->cx, n, dims[0] == batch || dims[0] == 2 * batch,
                "a mask with one axis holds each row's end, and then perhaps each row's start, "
                "but this has %" PRId64 " numbers for %" PRId64 " rows",
                dims[0], batch);
        Value *key = build_iota(b, mask->type.dtype, keys, 3, 4);
        *out = build2(b, &op_Less, key, build_along(b, build_slice(b, mask, 0, 0, batch), 0, 4));
        if (dims[0] == batch) return STATUS_OK;
        Value *starts = build_along(b, build_slice(b, mask, 0, batch, batch), 0, 4);
        *out = build2(b, &op_And, *out, build2(b, &op_GreaterOrEqual, key, starts));
    } else if (mask->type.rank == 2 && dims[1] == 1 && (dims[0] == 1 || dims[0] == batch)) {
        *out = NULL; /* It would move all of a row's scores alike. */
    } else {
        bool by_query = mask->type.rank == 3;
        TRY(check_dims(b->cx, n, input, by_query ? INTS(batch, queries, keys) : INTS(batch, keys)));
        *out = build_reshape(b, build_with(b, &op_Greater, mask, 0),
                             INTS(batch, 1, by_query ? queries : 1, keys));
    }
    return STATUS_OK;
}

/* Puts `past` before `present`, if there is one. */
static Status append_past(Builder *b, const Node *n, Value *past, Value **present) {
    if (!past) return STATUS_OK;
    const Type *t = &past->type, *now = &(*present)->type;
    REQUIRE(b->cx, n,
            t->rank == 4 && t->dims[0] == now->dims[0] && t->dims[1] == now->dims[1] &&
                t->dims[3] == now->dims[3],
            "as [batch, heads, length, size], the past %s does not fit the new rows %s",
            type_text(&b->cx->scratch, t), type_text(&b->cx->scratch, now));
    *present = build_concat(b, VALUES(past, *present), 2);
    return STATUS_OK;
}

/* Completes `a`, whose keys begin with `past` earlier ones, from the mask and bias of `n`. */
static Status add_masks(Builder *b, const Node *n, int mask, int bias, int64_t past, Attending *a) {
    const int64_t *q = a->q->type.dims, *k = a->k->type.dims, *v = a->v->type.dims;
    Arena *scratch = &b->cx->scratch;
    REQUIRE(b->cx, n,
            k[0] == q[0] && k[1] == q[1] && k[3] == q[3] && v[0] == k[0] && v[1] == k[1] &&
                v[2] == k[2],
            "as [batch, heads, length, size], the queries %s, keys %s and values %s do not fit",
            type_text(scratch, &a->q->type), type_text(scratch, &a->k->type),
            type_text(scratch, &a->v->type));
    Value *kept;
    TRY(attention_bias(b, n, bias, a, &a->bias));
    TRY(kept_keys(b, n, mask, a, &kept));
    if (kept) {
        Value *filter = build_scalar(b, working_dtype(a->q->type.dtype),
                                     node_float(n, "mask_filter_value", -10000));
        a->bias = build_either(b, &op_Add, a->bias, build_overwrite(b, filter, kept, 0));
    }
    if (node_int(n, "unidirectional", 0) && q[2] > 1) {
        REQUIRE(b->cx, n, k[2] == past + q[2], "unidirectional needs a new key for each query");
        Value *last = build_with(b, &op_Add, build_iota(b, DTYPE_I64, q[2], 2, 4), (double)past);
        a->visible = build2(b, &op_LessOrEqual, build_iota(b, DTYPE_I64, k[2], 3, 4), last);
    }
    return STATUS_OK;
}

static Status heads_first(Builder *b, const Node *n, const char *name, Value *x, Value **out) {
    int64_t heads;
    TRY(node_bounded(b->cx, n, "num_heads", 0, 1, MAX_ELEMENTS, &heads));
    TRY(split_heads(b, n, name, x, heads, out));
    *out = build_move_axis(b, *out, 2, 1);
    return STATUS_OK;
}

/* ---- Attention */

Status expand_projected_attention(Builder *b, const Node *n, Projected p, Value **out) {
    REQUIRE(b->cx, n, !node_int(n, "do_rotary", 0), "do_rotary is not supported");
    REQUIRE(b->cx, n, !node_int(n, "past_present_share_buffer", 0),
            "past_present_share_buffer is not supported");
    Attending a = {0};
    TRY(heads_first(b, n, "query", p.q, &a.q));
    TRY(heads_first(b, n, "key", p.k, &a.k));
    TRY(heads_first(b, n, "value", p.v, &a.v));
    Value *past = node_input(n, p.past);
    TRY(check_dims(b->cx, n, p.past, INTS(2, ANY_LENGTH, ANY_LENGTH, ANY_LENGTH, ANY_LENGTH)));
    if (past) {
        TRY(append_past(b, n, build_select(b, past, 0, 0), &a.k));
        TRY(append_past(b, n, build_select(b, past, 0, 1), &a.v));
    }
    TRY(add_masks(b, n, p.mask, p.bias, past ? past->type.dims[3] : 0, &a));
    out[0] = build_attending(b, n, a).y;
    if (n->n_out == 1) return STATUS_OK;
    REQUIRE(b->cx, n, same_type(&a.k->type, &a.v->type),
            "the present stacks keys and values, so they must have one size");
    out[1] = build_stack(b, VALUES(a.k, a.v), 0);
    return STATUS_OK;
}

/* The weights are cut into three products, each of which splits by whole heads. */
static Status expand_attention(Builder *b, const Node *n, Value **out) {
    enum { INPUT, WEIGHTS, BIAS, MASK, PAST, SCORE_BIAS, PAST_LENGTH };
    Ctx *cx = b->cx;
    TRY(check_omitted(cx, n, PAST_LENGTH, "past_sequence_length"));
    TRY(check_floats(cx, n, INTS(INPUT, WEIGHTS, BIAS, PAST, SCORE_BIAS)));
    TRY(check_rank(cx, n, INPUT, 3, 3));
    TRY(check_dims(cx, n, WEIGHTS, INTS(n->in[INPUT]->type.dims[2], ANY_LENGTH)));
    int64_t width = n->in[WEIGHTS]->type.dims[1], thirds[] = {width / 3, width / 3, width / 3};
    TRY(check_dims(cx, n, BIAS, INTS(width)));
    Ints sizes = node_ints(n, "qkv_hidden_sizes");
    if (!sizes.n) sizes = (Ints){thirds, 3};
    bool fits = sizes.n == 3;
    for (int i = 0; fits && i < 3; i++) fits = sizes.at[i] > 0 && sizes.at[i] < width;
    REQUIRE(cx, n, fits && sizes.at[0] + sizes.at[1] + sizes.at[2] == width,
            "the weights have %" PRId64 " columns, which are not queries, keys and values of %s",
            width, ints_text(&cx->scratch, sizes));
    Value *parts[3];
    for (int64_t i = 0, at = 0; i < 3; at += sizes.at[i++]) {
        Value *weights = build_slice(b, n->in[WEIGHTS], 1, at, sizes.at[i]);
        parts[i] = build2(b, &op_MatMul, n->in[INPUT], weights);
        if (node_input(n, BIAS))
            parts[i] =
                build2(b, &op_Add, parts[i], build_slice(b, n->in[BIAS], 0, at, sizes.at[i]));
    }
    Projected p = {.q = parts[0],
                   .k = parts[1],
                   .v = parts[2],
                   .mask = MASK,
                   .past = PAST,
                   .bias = SCORE_BIAS};
    return expand_projected_attention(b, n, p, out);
}

/* ---- MultiHeadAttention */

enum { QUERY, KEY, VALUE, QKV_BIAS, PADDING, SCORE_BIAS, PAST_KEY, PAST_VALUE, PAST_LENGTH, BEAMS };

/* The query, key and value, each as [batch, length, heads * size] or with its heads first. */
static Status unpack_operands(Builder *b, const Node *n, int64_t heads, Value **parts) {
    int packed = n->in[QUERY]->type.rank == 5                       ? QUERY
                 : node_input(n, KEY) && n->in[KEY]->type.rank == 5 ? KEY
                                                                    : NO_INPUT;
    TRY(check_dims(b->cx, n, packed, INTS(ANY_LENGTH, ANY_LENGTH, heads, 3 - packed, ANY_LENGTH)));
    for (int i = QUERY; i <= VALUE; i++) {
        if (i < packed) {
            TRY(check_given(b->cx, n, INTS(i)));
            TRY(check_rank(b->cx, n, i, 3, i == QUERY ? 3 : 4));
            parts[i] = n->in[i];
        } else {
            REQUIRE(b->cx, n, i == packed || !node_input(n, i),
                    "input %d is given, but input %d holds it already", i, packed);
            parts[i] = build_merge_axes(b, build_select(b, n->in[packed], 3, i - packed), 2, 4);
        }
    }
    return STATUS_OK;
}

static int64_t hidden_size(const Type *t) {
    return t->rank == 3 ? t->dims[2] : dims_product((int64_t[]){t->dims[1], t->dims[3]}, 0, 2);
}

static Status expand_multi_head_attention(Builder *b, const Node *n, Value **out) {
    static const char *const names[] = {"query", "key", "value"};
    Ctx *cx = b->cx;
    int64_t heads, width = 0;
    Value *parts[3], *bias = node_input(n, QKV_BIAS), *past = node_input(n, PAST_KEY);
    TRY(check_omitted(cx, n, PAST_LENGTH, "past_sequence_length"));
    TRY(check_omitted(cx, n, BEAMS, "cache_indirection"));
    TRY(check_floats(cx, n, INTS(QUERY, KEY, VALUE, QKV_BIAS, SCORE_BIAS, PAST_KEY, PAST_VALUE)));
    TRY(node_bounded(cx, n, "num_heads", 0, 1, MAX_ELEMENTS, &heads));
    REQUIRE(cx, n, !past == !node_input(n, PAST_VALUE),
            "past_key and past_value must be given together");
    TRY(unpack_operands(b, n, heads, parts));
    for (int i = QUERY; i <= VALUE; i++) width += hidden_size(&parts[i]->type);
    TRY(check_dims(cx, n, QKV_BIAS, INTS(width)));
    for (int64_t i = QUERY, at = 0, size; i <= VALUE; i++, at += size) {
        size = hidden_size(&parts[i]->type);
        if (parts[i]->type.rank == 4) continue; /* An earlier run's present, with its bias. */
        if (bias) parts[i] = build2(b, &op_Add, parts[i], build_slice(b, bias, 0, at, size));
        TRY(heads_first(b, n, names[i], parts[i], &parts[i]));
    }
    Attending a = {.q = parts[QUERY], .k = parts[KEY], .v = parts[VALUE]};
    TRY(append_past(b, n, past, &a.k));
    TRY(append_past(b, n, node_input(n, PAST_VALUE), &a.v));
    TRY(add_masks(b, n, PADDING, SCORE_BIAS, past ? past->type.dims[2] : 0, &a));
    Attended result = build_attending(b, n, a);
    Value *results[] = {result.y, a.k, a.v, result.scores};
    for (int i = 0; i < n->n_out; i++) out[i] = results[i];
    return STATUS_OK;
}

DEFINE_CONTRIB_OP(Attention, .min_in = 2, .max_in = 7, .max_out = 2,
                  .attrs =
                      "do_rotary:i mask_filter_value:f num_heads:i! past_present_share_buffer:i "
                      "qkv_hidden_sizes:I rotary_embedding_dim:i scale:f unidirectional:i",
                  .limits = "no rotation, shared buffer, 4-D mask, or mask of 3 × batch + 2",
                  .expand = expand_attention);
DEFINE_CONTRIB_OP(MultiHeadAttention, .min_in = 1, .max_in = 10, .max_out = 4,
                  .attrs = "mask_filter_value:f num_heads:i! scale:f unidirectional:i",
                  .limits = "no shared buffer, beams, or mask of 3 × batch + 2",
                  .expand = expand_multi_head_attention);
DEFINE_CONTRIB_OP(RotaryEmbedding, .min_in = 4, .max_in = 4,
                  .attrs = "interleaved:i is_packed_batching:i num_heads:i rotary_embedding_dim:i "
                           "scale:f",
                  .limits = "no packed batches; `scale` is 1", .expand = expand_rotary_embedding);
