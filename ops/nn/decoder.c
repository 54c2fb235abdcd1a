/* The two ops by which a decoder's tokens form a sequence, and those of its step program
 * (lowering/state/paged.h).
 *
 * positions(ids[batch, seq]) counts each row's tokens from 0.
 *
 * causal_attention(q, k, v) {scale, window, softcap, cache} takes [batch, seq, heads, size]. The
 * keys and values may have fewer heads. A token sees the last `window` positions, or all if that is
 * 0. `cache` is the element type in which pages would hold the keys and values.
 *
 * paged_attention(q, k, v, places) {..., layer} is the same for a batch of 1 whose tokens belong to
 * any sequences. It keeps their keys and values in the rank's pool, under its `layer`. In a carried
 * decoder, it `carries` the names of the two inputs that they stand for.
 *
 * wanted_rows(x[1, tokens, n], rows, places) is x[0, rows]. The pass of that name replaces it. */
#include "ops/nn/decoder.h"

#include <math.h>

#include "kernels/paged/attention.h"
#include "ops/call.h"
#include "ops/compose.h"
#include "ops/factors.h"

enum { QUERY, KEY, VALUE, PLACES };
enum { BATCH, TOKENS, HEADS, COLUMNS, N_AXES };

static Status expand_positions(Builder *b, const Node *n, Value **out) {
    const Type *ids = &n->in[0]->type;
    const int64_t context = b->module->language.context_length;
    TRY(check_rank(b->cx, n, 0, 2, 2));
    REQUIRE(b->cx, n, !context || ids->dims[1] <= context,
            "a sequence of %" PRId64 " tokens is longer than the context of %" PRId64, ids->dims[1],
            context);
    out[0] = build_expand(b, build_iota(b, DTYPE_I64, ids->dims[1], 1, 2), DIMS_OF(ids));
    return STATUS_OK;
}

/* Sets all but the views. */
static Status read_attention(Ctx *cx, const Node *n, PagedAttention *out) {
    TRY(check_floats(cx, n, INTS(QUERY, KEY, VALUE)));
    for (int i = QUERY; i <= VALUE; i++) TRY(check_rank(cx, n, i, N_AXES, N_AXES));
    const int64_t *q = n->in[QUERY]->type.dims, kv_heads = n->in[KEY]->type.dims[HEADS];
    TRY(check_dims(cx, n, KEY, INTS(q[BATCH], q[TOKENS], ANY_LENGTH, q[COLUMNS])));
    TRY(check_dims(cx, n, VALUE, INTS(q[BATCH], q[TOKENS], kv_heads, ANY_LENGTH)));
    REQUIRE(cx, n, kv_heads > 0 && q[HEADS] % kv_heads == 0,
            "%" PRId64 " query heads cannot share %" PRId64 " key-value heads", q[HEADS], kv_heads);
    REQUIRE(cx, n, q[COLUMNS] > 0, "its queries and keys are empty");
    *out = (PagedAttention){.scale = (float)node_float(n, "scale", 1 / sqrt((double)q[COLUMNS])),
                            .softcap = (float)node_float(n, "softcap", 0)};
    REQUIRE(cx, n, out->softcap >= 0 && isfinite(out->softcap), "softcap must be 0 or positive");
    TRY(node_bounded(cx, n, "window", 0, 0, INT32_MAX, &out->window));
    TRY(node_dtype(cx, n, "cache", DTYPE_F16, &out->cache));
    REQUIRE(cx, n, out->cache == DTYPE_F32 || dtype_is_half(out->cache),
            "pages hold f16, bf16 or f32, not %s", dtype_name(out->cache));
    return STATUS_OK;
}

static Status expand_causal_attention(Builder *b, const Node *n, Value **out) {
    PagedAttention a = {0};
    TRY(read_attention(b->cx, n, &a));
    Value *by_heads[VALUE + 1];
    for (int i = QUERY; i <= VALUE; i++) by_heads[i] = build_move_axis(b, n->in[i], HEADS, TOKENS);
    bool slides = a.window && a.window < n->in[QUERY]->type.dims[TOKENS];
    Value *y = build(b, &op_Attention, (Values){by_heads, COUNT_OF(by_heads)},
                     ATTRS(INT_ATTR("is_causal", 1), FLOAT_ATTR("scale", a.scale),
                           FLOAT_ATTR("softcap", a.softcap),
                           INT_ATTR("left_window_size", slides ? a.window - 1 : -1)));
    out[0] = build_move_axis(b, y, TOKENS, HEADS);
    return STATUS_OK;
}

static Status infer_paged(Ctx *cx, const Node *n, Type *out) {
    const Type *q = &n->in[QUERY]->type;
    TRY(read_attention(cx, n, &(PagedAttention){0}));
    TRY(check_dtype(cx, n, QUERY, FLOAT_TYPES & ~DTYPE_BIT(DTYPE_F64)));
    TRY(check_dims(cx, n, QUERY, INTS(1, ANY_LENGTH, ANY_LENGTH, ANY_LENGTH)));
    TRY(check_dtype(cx, n, PLACES, DTYPE_BIT(DTYPE_I32)));
    TRY(check_dims(cx, n, PLACES, INTS(q->dims[TOKENS], PLACE_FIELDS)));
    return make_type(cx, n, q->dtype,
                     INTS(1, q->dims[TOKENS], q->dims[HEADS], n->in[VALUE]->type.dims[COLUMNS]),
                     out);
}

/* Devices that divide a group of query heads each keep a copy of its keys and values. */
static void factors_paged(const Node *n, Factors *f) {
    int64_t kv_heads = n->in[KEY]->type.dims[HEADS];
    int shared = factor_new(f, kv_heads, FACTOR_FREE);
    for (int i = QUERY; i <= VALUE; i++) factor_input(f, i, HEADS, shared);
    factor_result(f, 0, HEADS, shared);
    int group = factor_new(f, n->in[QUERY]->type.dims[HEADS] / kv_heads, FACTOR_FREE);
    factor_input(f, QUERY, HEADS, group);
    factor_result(f, 0, HEADS, group);
}

static double flops_paged(const Node *n) {
    return 2.0 * USUAL_CONTEXT *
           (double)(type_elements(&n->in[QUERY]->type) + type_elements(&n->out[0]->type));
}

const char *page_share_name(Arena *a, const Node *attention, int64_t first_head) {
    return arena_printf(a, "layer %" PRId64 " from head %" PRId64, node_int(attention, "layer", 0),
                        first_head);
}

static Status prepare_paged(Call *c) {
    const Node *n = c->node;
    PagedAttention a = {0};
    TRY(read_attention(c->cx, n, &a));
    TRY(check_dtype(c->cx, n, QUERY, DTYPE_BIT(DTYPE_F32)));
    View *views[] = {&a.q, &a.k, &a.v};
    for (int i = QUERY; i <= VALUE; i++) {
        if (c->in[i]->view.strides[COLUMNS] != 1) c->in[i] = call_dense(c, c->in[i]);
        *views[i] = view_axes(&c->in[i]->view, TOKENS, N_AXES);
    }
    const char *name = page_share_name(c->arena, n, c->in[KEY]->origin[HEADS]);
    const Operand *pages = call_pages(c, name, page_share_bytes(&a));
    call_job(c, page_write_job(c->arena, &a), OPERANDS(c->in[KEY], c->in[VALUE], c->in[PLACES]),
             OPERANDS(pages));
    const int n_parts = key_parts(c->target, &a);
    const Operand *parts = c->out[0];
    const Type parts_type = {
        .dtype = DTYPE_F32,
        .rank = 4,
        .dims = {n_parts, a.q.type.dims[0], a.q.type.dims[1], a.v.type.dims[2] + PART_EXTRAS}};
    if (n_parts > 1) parts = call_temporary(c, &parts_type);
    call_job(c, page_attend_job(c->arena, c->target, &a, n_parts),
             OPERANDS(c->in[QUERY], c->in[PLACES], pages), OPERANDS(parts));
    if (n_parts > 1)
        call_job(c, merge_parts_job(c->arena, &a, n_parts), OPERANDS(parts), OPERANDS(c->out[0]));
    return STATUS_OK;
}

static Status infer_wanted_rows(Ctx *cx, const Node *n, Type *out) {
    const Type *x = &n->in[0]->type;
    REQUIRE(cx, n, x->rank == 3 && x->dims[0] == 1 && x->dims[1] == n->in[2]->type.dims[0],
            "a decoder must give logits for every token, as [batch, seq, vocabulary], not %s",
            type_text(&cx->scratch, x));
    TRY(check_dtype(cx, n, 1, INDEX_TYPES));
    TRY(check_rank(cx, n, 1, 1, 1));
    return make_type(cx, n, x->dtype, INTS(n->in[1]->type.dims[0], x->dims[2]), out);
}

#define ATTENTION_ATTRS "scale:f window:i softcap:f cache:i"

DEFINE_OP(positions, .min_in = 1, .max_in = 1, .flags = OP_READS_SHAPE, .expand = expand_positions);
DEFINE_OP(causal_attention, .min_in = 3, .max_in = 3, .attrs = ATTENTION_ATTRS,
          .expand = expand_causal_attention);
DEFINE_OP(paged_attention, .min_in = 4, .max_in = 4, .attrs = ATTENTION_ATTRS " layer:i! carries:S",
          .flags = OP_LOWERED | OP_OPAQUE, .infer = infer_paged, .factors = factors_paged,
          .flops = flops_paged, .prepare = prepare_paged,
          .strided = 1U << QUERY | 1U << KEY | 1U << VALUE);
DEFINE_OP(wanted_rows, .min_in = 3, .max_in = 3, .flags = OP_LOWERED, .infer = infer_wanted_rows);
