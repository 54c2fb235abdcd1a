/* Follows a cache through its views into attention, and proves that the mask is causal. */
#include <math.h>

#include "lowering/decoder/trace.h"
#include "lowering/fuse/recognise.h"
#include "ops/compose.h"
#include "ops/half.h"

#define NOT_ATTENTION "does something with a cache that attention does not"
#define NOT_CAUSAL "its mask is not causal, or causal with a window"

static Traced *copy_of(Tracer *t, const Traced *x) { return COPY_ARRAY(t->arena, Traced, x, 1); }

static Affine total_length(const Tracer *t) { return affine_add(t->past, 1, t->added); }

static Affine key_count(const Tracer *t, const Cache *cache) {
    return cache->is_encoded ? t->encoded : total_length(t);
}

/* ---- The cache */

static void add_part(const Tracer *t, CacheView *view, AxisPart part) {
    trace_require(t, view->n_parts < MAX_AXIS_PARTS, NOT_ATTENTION);
    if (!affine_is(part.length, 1)) view->parts[view->n_parts++] = part;
}

static Traced *traced_cache(Tracer *t, DType dtype, const Extent *e, const CacheView *view) {
    return copy_of(t, &(Traced){.kind = TRACED_CACHE,
                                .dtype = dtype,
                                .extent = COPY_ARRAY(t->arena, Extent, e, 1),
                                .view = COPY_ARRAY(t->arena, CacheView, view, 1)});
}

Traced *cache_append(Tracer *t, Cache *cache, DType dtype, Value *fresh) {
    Extent e = extent_of(t, traced_plain(t, fresh));
    trace_require(t, e.rank == CACHE_RANK && (!cache->fresh || cache->fresh == fresh),
                  NOT_ATTENTION);
    trace_require(t, fresh->type.dtype == dtype && (dtype == DTYPE_F32 || dtype_is_half(dtype)),
                  "pages hold f32, f16 or bf16");
    if (t->added.is_unknown) t->added = e.dims[CACHE_LENGTH];
    cache->is_encoded = affine_equal(e.dims[CACHE_LENGTH], t->encoded);
    trace_require(t,
                  affine_equal(e.dims[CACHE_BATCH], t->batch) &&
                      (cache->is_encoded || affine_equal(e.dims[CACHE_LENGTH], t->added)) &&
                      affine_is_constant(e.dims[CACHE_HEADS]) &&
                      affine_is_constant(e.dims[CACHE_SIZE]) && type_elements(&fresh->type) > 0,
                  "does not add a row for each token to a cache [batch, heads, length, size]");
    cache->fresh = fresh;
    e.dims[CACHE_LENGTH] = key_count(t, cache);
    CacheView view = {.cache = cache, .scale = 1};
    add_part(t, &view, (AxisPart){.role = PART_BATCH, .length = e.dims[CACHE_BATCH]});
    add_part(t, &view, (AxisPart){.role = PART_HEADS, .length = e.dims[CACHE_HEADS]});
    add_part(t, &view, (AxisPart){.role = PART_KEYS, .length = e.dims[CACHE_LENGTH]});
    add_part(t, &view, (AxisPart){.role = PART_SIZE, .length = e.dims[CACHE_SIZE]});
    return traced_cache(t, dtype, &e, &view);
}

Traced *past_append(Tracer *t, const Traced *past, Value *fresh) {
    trace_require(t, past && past->kind == TRACED_PAST, NOT_ATTENTION);
    Traced *cache = cache_append(t, past->view->cache, past->dtype, fresh);
    Extent before = *cache->extent;
    before.dims[CACHE_LENGTH] = t->past;
    trace_require(t, !past->extent || extent_equal(past->extent, &before),
                  "its new rows do not fit the cache");
    return cache;
}

Traced *cache_reshape(Tracer *t, const Traced *cache, const Extent *to) {
    return traced_cache(t, cache->dtype, to, cache->view);
}

/* Axis i is made of the parts from first[i] up to first[i + 1]. */
static void group_parts(const Tracer *t, const Traced *cache, int first[MAX_FIELD_RANK + 1]) {
    const CacheView *view = cache->view;
    int next = first[0] = 0;
    for (int axis = 0; axis < cache->extent->rank; first[++axis] = next)
        for (Affine length = affine_constant(1);
             !affine_equal(length, cache->extent->dims[axis]);) {
            trace_require(t, next < view->n_parts, NOT_ATTENTION);
            length = affine_times(length, view->parts[next++].length);
        }
    trace_require(t, next == view->n_parts, NOT_ATTENTION);
}

Traced *cache_transpose(Tracer *t, const Traced *cache, const int *axes) {
    int first[MAX_FIELD_RANK + 1];
    group_parts(t, cache, first);
    Extent e = *cache->extent;
    CacheView view = *cache->view;
    view.n_parts = 0;
    for (int i = 0; i < e.rank; i++) {
        e.dims[i] = cache->extent->dims[axes[i]];
        for (int k = first[axes[i]]; k < first[axes[i] + 1]; k++)
            add_part(t, &view, cache->view->parts[k]);
    }
    return traced_cache(t, cache->dtype, &e, &view);
}

/* `to` is a broadcast of its extent. */
static Traced *cache_expand(Tracer *t, const Traced *cache, const Extent *to) {
    int first[MAX_FIELD_RANK + 1];
    group_parts(t, cache, first);
    CacheView view = *cache->view;
    view.n_parts = 0;
    for (int axis = 0, own = cache->extent->rank - to->rank; axis < to->rank; axis++, own++) {
        if (own < 0 || first[own] == first[own + 1])
            add_part(t, &view, (AxisPart){.role = PART_COPIES, .length = to->dims[axis]});
        for (int k = own < 0 ? 0 : first[own]; own >= 0 && k < first[own + 1]; k++)
            add_part(t, &view, cache->view->parts[k]);
    }
    return traced_cache(t, cache->dtype, to, &view);
}

Traced *cache_repeat_heads(Tracer *t, const Traced *cache, int64_t heads) {
    trace_require(t, cache->kind == TRACED_CACHE && cache->extent->rank == CACHE_RANK,
                  NOT_ATTENTION);
    Extent all = *cache->extent;
    const Affine own = all.dims[CACHE_HEADS];
    trace_require(t, affine_is_constant(own) && own.constant > 0 && heads % own.constant == 0,
                  "its queries cannot share its key-value heads");
    Extent grouped = {.rank = CACHE_RANK + 1,
                      .dims = {all.dims[CACHE_BATCH], own, affine_constant(1),
                               all.dims[CACHE_LENGTH], all.dims[CACHE_SIZE]}};
    cache = cache_reshape(t, cache, &grouped);
    grouped.dims[2] = affine_constant(heads / own.constant);
    all.dims[CACHE_HEADS] = affine_constant(heads);
    return cache_reshape(t, cache_expand(t, cache, &grouped), &all);
}

/* Checks the second operand of a product whose first has the extent `rows`. Its matrices must be
 * those of each batch and head in order, each perhaps repeated, with `inner` as their last axis. */
static void check_matrices(Tracer *t, const Extent *rows, const Traced *cache,
                           bool keys_are_inner) {
    trace_require(t, cache->kind == TRACED_CACHE, NOT_ATTENTION);
    const int rank = rows->rank;
    trace_require(t, rank >= 2 && cache->extent->rank >= 2, NOT_ATTENTION);
    const Affine size = affine_constant(cache->view->cache->fresh->type.dims[CACHE_SIZE]);
    const Affine keys = key_count(t, cache->view->cache);
    Extent wanted = *rows, wide;
    wanted.dims[rank - 2] = keys_are_inner ? size : keys;
    wanted.dims[rank - 1] = keys_are_inner ? keys : size;
    const Affine *own = &cache->extent->dims[cache->extent->rank - 2];
    trace_require(t,
                  extent_broadcast(cache->extent, &wanted, &wide) && extent_equal(&wide, &wanted) &&
                      affine_equal(own[0], rows->dims[rank - 1]) &&
                      affine_equal(own[1], wanted.dims[rank - 1]) &&
                      affine_equal(rows->dims[rank - 2], t->added),
                  NOT_ATTENTION);
    const CacheView *view = cache_expand(t, cache, &wanted)->view;
    for (int i = 0, last = 0; i < view->n_parts; i++) {
        int order = (int)view->parts[i].role;
        if (keys_are_inner && order == PART_KEYS) order = PART_SIZE + 1;
        trace_require(t, order >= last, NOT_ATTENTION);
        trace_require(t, order != PART_COPIES || affine_is_constant(view->parts[i].length),
                      NOT_ATTENTION);
        last = order;
    }
}

/* ---- Scores */

static Traced *with_scores(Tracer *t, const Traced *old, const Scores *scores) {
    Traced *x = copy_of(t, old);
    trace_require(t, scores->visible != NULL, NOT_CAUSAL);
    x->scores = COPY_ARRAY(t->arena, Scores, scores, 1);
    x->extent = &scores->visible->extent;
    return x;
}

static Scores scores_of(const Tracer *t, const Traced *x) {
    trace_require(t, x->kind == TRACED_SCORES, NOT_ATTENTION);
    return *x->scores;
}

Traced *scores_new(Tracer *t, Value *queries, const Traced *transposed_keys) {
    Extent e = extent_of(t, traced_plain(t, queries));
    check_matrices(t, &e, transposed_keys, true);
    e.dims[e.rank - 1] = key_count(t, transposed_keys->view->cache);
    Scores s = {.keys = transposed_keys->view->cache,
                .scale = transposed_keys->view->scale,
                .visible = field_where(t, &e, EVERYWHERE),
                .hidden = -INFINITY};
    Value *wide = build_widened(&t->builder, queries);
    trace_require(t, wide->type.dtype == DTYPE_F32, "attention on pages is in f32");
    for (Value *x; (x = match_scaled(wide->def, &s.scale));) wide = x;
    const int64_t *fresh = s.keys->fresh->type.dims;
    s.queries =
        build_reshape(&t->builder, wide,
                      INTS(fresh[CACHE_BATCH], -1, typed_length(t, t->added), fresh[CACHE_SIZE]));
    return with_scores(t, &(Traced){.kind = TRACED_SCORES, .dtype = queries->type.dtype}, &s);
}

Traced *scores_times(Tracer *t, const Traced *scores, double factor) {
    Scores s = scores_of(t, scores);
    trace_require(t, factor > 0 && isfinite(factor), "scales the scores by no positive number");
    *(s.softcap != 0 ? &s.softcap : &s.scale) *= factor;
    s.hidden *= factor;
    if (s.bias) s.bias = build_with(&t->builder, &op_Mul, s.bias, factor);
    return with_scores(t, scores, &s);
}

Traced *scores_tanh(Tracer *t, const Traced *scores) {
    Scores s = scores_of(t, scores);
    trace_require(t, !s.is_masked && !s.bias && s.softcap == 0, NOT_ATTENTION);
    s.softcap = 1;
    return with_scores(t, scores, &s);
}

Traced *scores_hide(Tracer *t, const Traced *scores, const Field *visible, double hidden) {
    Scores s = scores_of(t, scores);
    s.visible = apply_to_fields(t, &op_And, s.visible, visible);
    trace_require(t, s.visible && extent_equal(&s.visible->extent, scores->extent) && hidden < 0,
                  "its mask cannot be broadcast to the scores, or is not causal");
    s.hidden = fmax(s.hidden, hidden);
    s.is_masked = true;
    return with_scores(t, scores, &s);
}

/* The highest number in a mask, leaving out its zeros unless `with_zeros`. */
static double highest_number(const Tracer *t, const Field *mask, bool with_zeros) {
    trace_require(t, mask && dtype_is_float(mask->dtype), NOT_CAUSAL);
    double highest = -INFINITY;
    for (int i = 0; i < mask->pieces.n; i++) {
        const double number = mask->pieces.at[i].number;
        trace_require(t, !isnan(number), NOT_CAUSAL);
        if (number != 0 || with_zeros) highest = fmax(highest, number);
    }
    return highest;
}

static Traced *scores_bias(Tracer *t, const Traced *scores, const Traced *table, double sign) {
    Scores s = scores_of(t, scores);
    trace_require(t, !s.bias && !s.keys->is_encoded, "attention on pages takes no such bias");
    s.bias =
        table_as_bias(t, table, scores->extent, s.queries->type.dims[CACHE_HEADS], &s.bias_by_key);
    if (sign < 0) s.bias = build1(&t->builder, &op_Neg, s.bias);
    return with_scores(t, scores, &s);
}

Traced *scores_add(Tracer *t, const Traced *scores, const Traced *mask) {
    if (mask->table && !mask->table->mask) return scores_bias(t, scores, mask, 1);
    if (mask->table) scores = scores_bias(t, scores, mask, 1);
    const Field *terms = mask->table ? mask->table->mask : field_behind(t, mask);
    const double hidden = highest_number(t, terms, false);
    const Field *zero = field_of(&t->lengths, terms->dtype, &(Extent){0}, (Piece){0});
    return scores_hide(t, scores, apply_to_fields(t, &op_Equal, terms, zero), hidden);
}

/* Where(condition, ...), one of whose choices is the scores. */
static Traced *scores_choose(Tracer *t, int own) {
    const Field *condition = field_behind(t, operand_at(t, 0));
    const Field *other = field_behind(t, operand_at(t, 3 - own));
    const Field *wanted = field_of(&t->lengths, DTYPE_BOOL, other ? &other->extent : &(Extent){0},
                                   (Piece){.value = affine_constant(own == 1)});
    return scores_hide(t, operand_at(t, own), apply_to_fields(t, &op_Equal, condition, wanted),
                       highest_number(t, other, true));
}

Affine distance_behind(const Tracer *t, const Extent *scores) {
    const Affine query = affine_add(t->past, 1, extent_index(scores, scores->rank - 2));
    return affine_minus(query, extent_index(scores, scores->rank - 1));
}

static bool may_be(const Tracer *t, const Field *visible, bool is_visible, Inequalities within) {
    for (int i = 0; i < visible->pieces.n; i++)
        if (visible->pieces.at[i].value.constant == is_visible &&
            field_may_reach(&t->lengths, visible, &visible->pieces.at[i], within))
            return true;
    return false;
}

static bool reads_own_key(const Tracer *t, const Field *visible) {
    const Extent *e = &visible->extent;
    if (e->rank != CACHE_RANK || !affine_equal(e->dims[0], t->batch)) return false;
    const Affine row = affine_times(extent_index(e, 0), total_length(t));
    return affine_equal(visible->mask_index, affine_add(row, 1, extent_index(e, e->rank - 1)));
}

/* A token must see just the keys that are not padding, from its own back to the window's end. */
static int64_t find_window(const Tracer *t, const Field *visible) {
    const Affine behind = distance_behind(t, &visible->extent);
    const Affine is_token = affine_plus(affine_variable(VAR_MASK), -1);
    trace_require(t, !may_be(t, visible, true, INEQUALITIES(affine_opposite(behind))), NOT_CAUSAL);
    trace_require(t, t->is_padded || !visible->reads_mask, NOT_CAUSAL);
    trace_require(t,
                  !t->is_padded ||
                      (visible->reads_mask && reads_own_key(t, visible) &&
                       !may_be(t, visible, true, INEQUALITIES(affine_opposite(is_token)))),
                  "its mask does not hide just the keys that are padding");
    if (!may_be(t, visible, false, INEQUALITIES(behind, is_token))) return 0;
    int64_t seen = 0, window = INT32_MAX;
    while (window - seen > 1) {
        const int64_t middle = (seen + window) / 2;
        *(may_be(t, visible, true, INEQUALITIES(affine_plus(behind, -middle))) ? &seen : &window) =
            middle;
    }
    const Affine in_window = affine_opposite(affine_plus(behind, -window));
    trace_require(t, !may_be(t, visible, false, INEQUALITIES(behind, is_token, in_window)),
                  NOT_CAUSAL);
    return window;
}

static void check_encoder_mask(const Tracer *t, const Field *visible) {
    const Affine is_token = affine_plus(affine_variable(VAR_MASK), -1);
    const Affine key = extent_index(&visible->extent, visible->extent.rank - 1);
    const bool hides_padding = visible->reads_mask && affine_equal(visible->mask_index, key) &&
                               !may_be(t, visible, true, INEQUALITIES(affine_opposite(is_token)));
    trace_require(t,
                  (hides_padding || !t->masks_encoded) &&
                      !may_be(t, visible, false, INEQUALITIES(is_token)),
                  "its mask does not hide just the encoder's padding");
}

Traced *scores_softmax(Tracer *t, const Traced *scores) {
    Scores s = scores_of(t, scores);
    trace_require(t, s.hidden <= HIDDEN_SCORE, "its mask changes scores that it does not hide");
    if (s.keys->is_encoded)
        check_encoder_mask(t, s.visible);
    else
        s.window = find_window(t, s.visible);
    Traced *weights = with_scores(t, scores, &s);
    weights->kind = TRACED_WEIGHTS;
    return weights;
}

static Value *by_token(Builder *b, Value *by_head) {
    return build_move_axis(b, build_widened(b, by_head), CACHE_HEADS, CACHE_LENGTH);
}

Value *weigh_values(Tracer *t, const Traced *weights, const Traced *values) {
    Builder *b = &t->builder;
    trace_require(t, weights->kind == TRACED_WEIGHTS, NOT_ATTENTION);
    check_matrices(t, weights->extent, values, false);
    const Scores *s = weights->scores;
    Cache *keys = s->keys, *cache = values->view->cache;
    const Type *k = &keys->fresh->type, *v = &cache->fresh->type;
    trace_require(t,
                  values->view->scale == 1 && k->dtype == v->dtype &&
                      k->dims[CACHE_HEADS] == v->dims[CACHE_HEADS],
                  NOT_ATTENTION);
    keys->is_attended = cache->is_attended = true;
    const double scale = s->softcap != 0 ? s->scale * s->softcap : s->scale;
    Value *y = t->make_attention(
        t, by_token(b, s->queries), by_token(b, keys->fresh), by_token(b, cache->fresh), s->bias,
        ATTRS(FLOAT_ATTR("scale", scale), INT_ATTR("window", s->window),
              FLOAT_ATTR("softcap", s->softcap), INT_ATTR("cache", k->dtype),
              INT_ATTR("bias_by_key", s->bias_by_key)),
        keys, cache);
    const Extent *e = weights->extent;
    Type shape = {.rank = e->rank};
    for (int axis = 0; axis < e->rank - 1; axis++)
        shape.dims[axis] = typed_length(t, e->dims[axis]);
    shape.dims[e->rank - 1] = v->dims[CACHE_SIZE];
    y = build_reshape(b, build_move_axis(b, y, CACHE_LENGTH, CACHE_HEADS), DIMS_OF(&shape));
    return build_cast(b, y, weights->dtype);
}

/* ---- Single ops */

static bool is_scalar(Tracer *t, const Traced *x, int rank, double *number) {
    if (x->kind != TRACED_PLAIN || type_elements(&x->value->type) != 1 ||
        x->value->type.rank > rank)
        return false;
    const Tensor *constant = build_peek(&t->builder, value_unrounded(x->value));
    if (constant) *number = tensor_double(constant, 0);
    return constant != NULL;
}

/* Whether the op multiplies or divides the operand `own` by a constant. */
static bool scales(Tracer *t, int own, double *factor) {
    const bool divides = node_is(t->node, &op_Div) && own == 0;
    if ((!divides && !node_is(t->node, &op_Mul)) ||
        !is_scalar(t, operand_at(t, 1 - own), operand_at(t, own)->extent->rank, factor))
        return false;
    if (divides) *factor = 1 / *factor;
    return true;
}

static Traced *on_past(Tracer *t) {
    const Node *n = t->node;
    const int64_t axis = node_int(n, "axis", 0);
    trace_require(t,
                  node_is(n, &op_Concat) && n->n_in == 2 && operand_at(t, 0)->kind == TRACED_PAST &&
                      (axis == CACHE_LENGTH || axis == CACHE_LENGTH - CACHE_RANK),
                  NOT_ATTENTION);
    return past_append(t, operand_at(t, 0), value_of(t, operand_at(t, 1)));
}

static Traced *on_cache(Tracer *t, int own) {
    const Node *n = t->node;
    const Traced *x = operand_at(t, own);
    CacheView view = *x->view;
    Extent e;
    double factor;
    int axes[MAX_FIELD_RANK];
    if (own == 1 && node_is(n, &op_MatMul)) return scores_new(t, value_of(t, operand_at(t, 0)), x);
    if (scales(t, own, &factor)) {
        view.scale *= factor;
        return traced_cache(t, x->dtype, x->extent, &view);
    }
    trace_require(t, own == 0, NOT_ATTENTION);
    if (reshaped_extent(t, x->extent, &e)) return cache_reshape(t, x, &e);
    if (node_is(n, &op_Expand)) {
        e = expanded_extent(t, x->extent);
        return cache_expand(t, x, &e);
    }
    trace_require(t, node_is(n, &op_Transpose), NOT_ATTENTION);
    transposed_axes(t, x->extent->rank, axes);
    return cache_transpose(t, x, axes);
}

/* Only the axes before those of the queries and keys may be regrouped. */
static Traced *scores_reshape(Tracer *t, const Traced *x, const Extent *to) {
    const Extent *from = x->extent;
    trace_require(t,
                  to->rank >= 2 &&
                      affine_equal(to->dims[to->rank - 1], from->dims[from->rank - 1]) &&
                      affine_equal(to->dims[to->rank - 2], from->dims[from->rank - 2]),
                  NOT_ATTENTION);
    Scores s = *x->scores;
    s.visible = x->kind == TRACED_WEIGHTS ? field_where(t, to, EVERYWHERE)
                                          : field_reshape(&t->lengths, s.visible, to);
    return with_scores(t, x, &s);
}

static Traced *on_scores(Tracer *t, int own) {
    const Node *n = t->node;
    const Traced *x = operand_at(t, own);
    const int rank = x->extent->rank;
    double number;
    if (scales(t, own, &number)) return scores_times(t, x, number);
    if (node_is(n, &op_Tanh)) return scores_tanh(t, x);
    if (node_is(n, &op_Add)) return scores_add(t, x, operand_at(t, 1 - own));
    if (node_is(n, &op_Sub) && own == 0 && operand_at(t, 1)->table &&
        !operand_at(t, 1)->table->mask)
        return scores_bias(t, x, operand_at(t, 1), -1);
    if (node_is(n, &op_Where) && own > 0) return scores_choose(t, own);
    if (node_is(n, &op_Max) && n->n_in == 2 && is_scalar(t, operand_at(t, 1 - own), rank, &number))
        return scores_hide(t, x, field_where(t, x->extent, EVERYWHERE), number);
    trace_require(t, node_is(n, &op_Softmax), NOT_ATTENTION);
    const int64_t axis = node_int(n, "axis", n->opset < 13 ? 1 : -1);
    trace_require(t, axis == -1 || axis == rank - 1, NOT_ATTENTION);
    return scores_softmax(t, x);
}

/* Every token sees some key, so no weight is NaN. */
static Traced *on_weights(Tracer *t, int own) {
    const Node *n = t->node;
    Traced *x = operand_at(t, own);
    if (node_is(n, &op_IsNaN))
        return traced_field(t, field_of(&t->lengths, DTYPE_BOOL, x->extent, (Piece){0}));
    if (node_is(n, &op_Where) && own == 2) {
        const Field *condition = field_behind(t, operand_at(t, 0));
        double fill;
        trace_require(t,
                      field_is(&t->lengths, condition, affine_constant(0)) &&
                          extent_equal(&condition->extent, x->extent) &&
                          is_scalar(t, operand_at(t, 1), x->extent->rank, &fill),
                      NOT_ATTENTION);
        return x;
    }
    trace_require(t, node_is(n, &op_MatMul) && own == 0, NOT_ATTENTION);
    return traced_plain(t, weigh_values(t, x, operand_at(t, 1)));
}

Traced *trace_on_cache(Tracer *t) {
    const Node *n = t->node;
    int own = 0;
    for (int i = 1; i < n->n_in; i++)
        if (n->in[i] && (!n->in[own] || operand_at(t, i)->kind > operand_at(t, own)->kind)) own = i;
    Traced *x = operand_at(t, own);
    Extent e;
    if (x->kind == TRACED_PAST) return on_past(t);
    if (node_is(n, &op_Cast)) {
        x = copy_of(t, x);
        trace_must(t, node_dtype(t->cx, n, "to", DTYPE_F32, &x->dtype));
        trace_require(t, dtype_is_float(x->dtype), NOT_ATTENTION);
        return x;
    }
    if (x->kind == TRACED_CACHE) return on_cache(t, own);
    if (own == 0 && reshaped_extent(t, x->extent, &e)) return scores_reshape(t, x, &e);
    return x->kind == TRACED_SCORES ? on_scores(t, own) : on_weights(t, own);
}
