/* The ops that are all of attention, as the steps of trace_attention.c. */
#include <math.h>

#include "lowering/decoder/trace.h"
#include "ops/contrib/grouped_attention.h"

static const int SWAP_HEADS_AND_LENGTH[] = {0, 2, 1, 3}, SWAP_LENGTH_AND_SIZE[] = {0, 1, 3, 2};

static void require_omitted(const Tracer *t, Ints inputs) {
    for (int i = 0; i < inputs.n; i++)
        trace_require(t, !node_input(t->node, (int)inputs.at[i]),
                      "has an input that attention on pages does not take");
}

static int64_t count_heads(const Tracer *t, const char *attr) {
    int64_t heads;
    trace_must(t, node_bounded(t->cx, t->node, attr, 0, 1, INT32_MAX, &heads));
    return heads;
}

/* As [batch, heads, length, size]. With three axes, `attr` counts its heads. */
static Value *value_by_heads(Tracer *t, int input, const char *attr) {
    trace_require(t, operand_at(t, input) != NULL, "has packed inputs");
    Value *x = value_of(t, operand_at(t, input));
    if (x->type.rank == CACHE_RANK) return x;
    trace_must(t, split_heads(&t->builder, t->node, "input", x, count_heads(t, attr), &x));
    return build_move_axis(&t->builder, x, 2, 1);
}

/* The op appends the keys or values to their past, or else gets them with it. */
static Traced *cache_by_heads(Tracer *t, int input, int past, const char *attr) {
    if (operand_at(t, past))
        return past_append(t, operand_at(t, past), value_by_heads(t, input, attr));
    Traced *x = operand_at(t, input);
    trace_require(t, x && x->kind == TRACED_CACHE, "attends to no cache");
    if (x->extent->rank != 3) return x;
    const Affine *dims = x->extent->dims;
    Extent parted = {
        .rank = CACHE_RANK,
        .dims = {dims[0], dims[1], affine_constant(count_heads(t, attr)), affine_constant(-1)}};
    trace_require(t, extent_fit_reshape(x->extent, &parted), "its keys are not that many heads");
    return cache_transpose(t, cache_reshape(t, x, &parted), SWAP_HEADS_AND_LENGTH);
}

static Traced *scaled_scores(Tracer *t, Value *q, const Traced *keys, double scale) {
    keys = cache_repeat_heads(t, keys, q->type.dims[CACHE_HEADS]);
    Traced *scores = scores_new(t, q, cache_transpose(t, keys, SWAP_LENGTH_AND_SIZE));
    const double cap = node_float(t->node, "softcap", 0);
    if (!(cap > 0)) return scores_times(t, scores, scale);
    return scores_times(t, scores_tanh(t, scores_times(t, scores, scale / cap)), cap);
}

static double usual_scale(const Value *q) { return 1 / sqrt((double)q->type.dims[CACHE_SIZE]); }

/* For ONNX Runtime's ops, 0 stands for the usual one. */
static double contrib_scale(const Tracer *t, const Value *q) {
    const double scale = node_float(t->node, "scale", 0);
    return scale != 0 ? scale : usual_scale(q);
}

static Traced *hide_unless(Tracer *t, const Traced *scores, Affine holds) {
    return scores_hide(t, scores, field_where(t, scores->extent, INEQUALITIES(holds)), -INFINITY);
}

static Traced *attend(Tracer *t, const Traced *scores, const Traced *values, bool merges_heads) {
    Builder *b = &t->builder;
    values = cache_repeat_heads(t, values, scores->extent->dims[CACHE_HEADS].constant);
    Value *y = weigh_values(t, scores_softmax(t, scores), values);
    return traced_plain(t,
                        merges_heads ? build_merge_axes(b, build_move_axis(b, y, 1, 2), 2, 4) : y);
}

/* The op pads a mask that is too short, where other ops would broadcast it. */
static void require_all_keys(Tracer *t, const Traced *mask, const Traced *scores) {
    const Extent e = extent_of(t, mask);
    trace_require(t, e.rank && affine_equal(e.dims[e.rank - 1], scores->extent->dims[3]),
                  "its mask does not have a column for each key");
}

static void trace_standard(Tracer *t, Traced **out) {
    enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, KEY_COUNTS };
    const Node *n = t->node;
    require_omitted(t, INTS(KEY_COUNTS));
    Value *q = value_by_heads(t, QUERY, "q_num_heads");
    out[1] = cache_by_heads(t, KEY, PAST_KEY, "kv_num_heads");
    out[2] = cache_by_heads(t, VALUE, PAST_VALUE, "kv_num_heads");
    Traced *scores = scaled_scores(t, q, out[1], node_float(n, "scale", usual_scale(q)));
    const Traced *mask = operand_at(t, MASK);
    if (mask) require_all_keys(t, mask, scores);
    if (mask)
        scores = mask->dtype == DTYPE_BOOL
                     ? scores_hide(t, scores, field_behind(t, mask), -INFINITY)
                     : scores_add(t, scores, mask);
    /* Only a past that the op itself is given comes before the first query. */
    const Affine behind =
        affine_add(distance_behind(t, scores->extent), node_input(n, PAST_KEY) ? 0 : -1, t->past);
    const int64_t left = node_int(n, "left_window_size", -1);
    const int64_t right = node_int(n, "is_causal", 0) ? 0 : node_int(n, "right_window_size", -1);
    if (right >= 0) scores = hide_unless(t, scores, affine_plus(behind, right));
    if (left >= 0) scores = hide_unless(t, scores, affine_plus(affine_negated(behind), left));
    out[0] = attend(t, scores, out[2], extent_of(t, operand_at(t, QUERY)).rank == 3);
}

static Traced *hide_padding(Tracer *t, const Traced *scores, const Traced *mask) {
    const Field *f = field_behind(t, mask);
    trace_require(t, f && (f->extent.rank == 2 || f->extent.rank == 3), "its mask is of lengths");
    require_all_keys(t, mask, scores);
    const Affine *dims = f->extent.dims, one = affine_constant(1);
    const Extent wide = {
        .rank = CACHE_RANK,
        .dims = {dims[0], one, f->extent.rank == 3 ? dims[1] : one, dims[f->extent.rank - 1]}};
    const Field *zero = field_of(&t->lengths, f->dtype, &(Extent){0}, (Piece){0});
    return scores_hide(t, scores,
                       apply_to_fields(t, &op_Greater, field_reshape(&t->lengths, f, &wide), zero),
                       node_float(t->node, "mask_filter_value", -10000));
}

static void trace_multi_head(Tracer *t, Traced **out) {
    enum { QUERY, KEY, VALUE, BIAS, PADDING, MASK, PAST_KEY, PAST_VALUE, PAST_LENGTH, BEAMS };
    require_omitted(t, INTS(BIAS, PAST_LENGTH, BEAMS));
    Value *q = value_by_heads(t, QUERY, "num_heads");
    out[1] = cache_by_heads(t, KEY, PAST_KEY, "num_heads");
    out[2] = cache_by_heads(t, VALUE, PAST_VALUE, "num_heads");
    Traced *scores = scaled_scores(t, q, out[1], contrib_scale(t, q));
    if (operand_at(t, MASK)) scores = scores_add(t, scores, operand_at(t, MASK));
    if (operand_at(t, PADDING)) scores = hide_padding(t, scores, operand_at(t, PADDING));
    if (node_int(t->node, "unidirectional", 0) && !affine_is(t->added, 1)) {
        const int shift = node_input(t->node, PAST_KEY) ? 0 : -1;
        scores =
            hide_unless(t, scores, affine_add(distance_behind(t, scores->extent), shift, t->past));
    }
    out[0] = attend(t, scores, out[2], true);
}

static bool operand_is(Tracer *t, int input, Affine form) {
    const Traced *x = operand_at(t, input);
    return x && field_is(&t->lengths, field_behind(t, x), form);
}

static Qkv grouped_heads(Tracer *t) {
    const Extent tokens = extent_of(t, operand_at(t, GQA_QUERY));
    trace_require(t, tokens.rank == 3, "its queries must have three axes");
    const Extent rows = {.rank = 2, .dims = {tokens.dims[0], tokens.dims[1]}};
    const Piece position = {.value = affine_add(t->past, 1, extent_index(&rows, 1))};
    /* A first prompt counts on from the first of the positions that it is given. */
    trace_require(t,
                  t->present_past || !operand_at(t, GQA_POSITIONS) ||
                      operand_is(t, GQA_POSITIONS, position.value),
                  "its positions do not count the tokens");
    Node typed = *t->node;
    typed.in = NEW_ARRAY(t->arena, Value *, typed.n_in);
    for (int i = 0; i < typed.n_in; i++)
        if (t->node->in[i] && (i < GQA_PAST_KEY || i > GQA_TOTAL_LENGTH))
            typed.in[i] = value_of(t, operand_at(t, i));
    Traced *positions = traced_field(t, field_of(&t->lengths, DTYPE_I64, &rows, position));
    Qkv heads;
    trace_must(t, gqa_heads(&t->builder, &typed, value_of(t, positions), &heads));
    return heads;
}

static void trace_grouped(Tracer *t, Traced **out) {
    const Node *n = t->node;
    Builder *b = &t->builder;
    require_omitted(t, INTS(GQA_BIAS, GQA_HEAD_SINK));
    trace_require(t, node_int(n, "causal", 1) && node_int(n, "smooth_softmax", 0) != 1,
                  "its softmax is not that of causal attention");
    const Qkv heads = grouped_heads(t);
    out[1] = past_append(t, operand_at(t, GQA_PAST_KEY), build_move_axis(b, heads.k, 2, 1));
    out[2] = past_append(t, operand_at(t, GQA_PAST_VALUE), build_move_axis(b, heads.v, 2, 1));
    const Affine total = affine_add(t->past, 1, t->added);
    trace_require(t,
                  operand_is(t, GQA_TOTAL_LENGTH, total) &&
                      operand_is(t, GQA_LAST_POSITIONS, affine_plus(total, -1)),
                  "its lengths are not those of the past and the new tokens");
    Value *q = build_move_axis(b, heads.q, 2, 1);
    Traced *scores = scaled_scores(t, q, out[1], contrib_scale(t, q));
    const Affine behind = distance_behind(t, scores->extent);
    const int64_t window = node_int(n, "local_window_size", -1);
    scores = hide_unless(t, scores, behind);
    if (window > 0) scores = hide_unless(t, scores, affine_opposite(affine_plus(behind, -window)));
    out[0] = attend(t, scores, out[2], true);
}

bool trace_attention_op(Tracer *t, Traced **out) {
    enum { N_RESULTS = 3 }; /* Attention, and the two caches. */
    const Node *n = t->node;
    Traced *results[N_RESULTS];
    if (node_is(n, &op_Attention))
        trace_standard(t, results);
    else if (node_is(n, &op_ms_MultiHeadAttention))
        trace_multi_head(t, results);
    else if (node_is(n, &op_ms_GroupQueryAttention))
        trace_grouped(t, results);
    else
        return false;
    for (int i = 0; i < n->n_out && i < N_RESULTS; i++) out[i] = results[i];
    return true;
}
