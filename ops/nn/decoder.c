/* The two ops by which a decoder's tokens form a sequence, and those of its step program
 * (lowering/state/paged.h).
 *
 * positions(ids[batch, seq]) counts each row's tokens from 0.
 *
 * causal_attention(q, k, v, bias) {scale, window, softcap, cache} takes [batch, seq, heads, size].
 * The keys and values may have fewer heads. A token sees the last `window` positions, or all if
 * that is 0. `cache` is the element type in which pages would hold the keys and values. The
 * optional bias[heads, n] is added to the scores, by how far the key lies behind the query, or with
 * `bias_by_key` by the key's position.
 *
 * paged_attention(q, k, v, places, bias) {..., layer} is the same for a batch of 1 whose tokens
 * belong to any sequences. It keeps their keys and values in the rank's pool, under its `layer`. In
 * a carried decoder, it `carries` the names of the two inputs that they stand for.
 *
 * write_pages(k, v, places) {layer, cache} only writes those of an encoder's output, and gives one
 * key's first column, so that something depends on it. It runs on its `mesh`, with the heads in
 * `splits`: an outer and an inner factor for each dimension, or zeros.
 *
 * cross_attention(q, places) {layer, width, scale, softcap, cache} only reads them: each token's
 * place is the last of its encoder's output. A canonical decoder leaves the places out.
 *
 * wanted_rows(x[1, tokens, n], rows, places) is x[0, rows]. The pass of that name replaces it. */
#include "ops/nn/decoder.h"

#include <math.h>

#include "kernels/paged/attention.h"
#include "ops/call.h"
#include "ops/compose.h"
#include "ops/factors.h"

enum { QUERY, KEY, VALUE, PLACES };
enum { BATCH, TOKENS, HEADS = PAGED_HEADS_AXIS, COLUMNS, N_AXES };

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

static int bias_operand(const Node *n) {
    return node_is(n, &op_paged_attention) ? PLACES + 1 : PLACES;
}

static Status read_attributes(Ctx *cx, const Node *n, PagedAttention *out) {
    const int64_t depth = n->in[0]->type.dims[COLUMNS];
    REQUIRE(cx, n, depth > 0, "its queries and keys are empty");
    *out = (PagedAttention){.scale = (float)node_float(n, "scale", 1 / sqrt((double)depth)),
                            .softcap = (float)node_float(n, "softcap", 0),
                            .bias_by_key = node_int(n, "bias_by_key", 0)};
    REQUIRE(cx, n, out->softcap >= 0 && isfinite(out->softcap), "softcap must be 0 or positive");
    TRY(node_bounded(cx, n, "window", 0, 0, INT32_MAX, &out->window));
    TRY(node_dtype(cx, n, "cache", DTYPE_F16, &out->cache));
    REQUIRE(cx, n, out->cache == DTYPE_F32 || dtype_is_half(out->cache),
            "pages hold f16, bf16 or f32, not %s", dtype_name(out->cache));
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
    TRY(read_attributes(cx, n, out));
    const Value *bias = node_input(n, bias_operand(n));
    if (!bias) return STATUS_OK;
    TRY(check_dtype(cx, n, bias_operand(n), DTYPE_BIT(DTYPE_F32)));
    TRY(check_dims(cx, n, bias_operand(n), INTS(q[HEADS], ANY_LENGTH)));
    out->bias_length = bias->type.dims[1];
    REQUIRE(cx, n, out->bias_length > 0, "its bias is empty");
    return STATUS_OK;
}

/* As [heads, queries, keys]. */
static Value *build_bias_matrices(Builder *b, Value *bias, int64_t tokens, bool by_key) {
    Value *keys = build_iota(b, DTYPE_I64, tokens, 1, 2);
    Value *behind = build2(b, &op_Sub, build_iota(b, DTYPE_I64, tokens, 0, 2), keys);
    Value *indices =
        by_key ? build_expand(b, keys, INTS(tokens, tokens)) : build1(b, &op_Abs, behind);
    return build_gather(b, bias, indices, 1);
}

static Status expand_causal_attention(Builder *b, const Node *n, Value **out) {
    PagedAttention a = {0};
    TRY(read_attention(b->cx, n, &a));
    Value *by_heads[PLACES + 1] = {0};
    for (int i = QUERY; i <= VALUE; i++) by_heads[i] = build_move_axis(b, n->in[i], HEADS, TOKENS);
    if (a.bias_length)
        by_heads[PLACES] = build_bias_matrices(b, n->in[bias_operand(n)],
                                               n->in[QUERY]->type.dims[TOKENS], a.bias_by_key);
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
    if (!node_input(n, bias_operand(n))) return;
    factor_input(f, bias_operand(n), 0, shared);
    factor_input(f, bias_operand(n), 0, group);
}

static double flops_paged(const Node *n) {
    return 2.0 * USUAL_CONTEXT *
           (double)(type_elements(&n->in[QUERY]->type) + type_elements(&n->out[0]->type));
}

const char *page_share_name(Arena *a, const Node *attention, int64_t first_head) {
    return arena_printf(a, "%slayer %" PRId64 " from head %" PRId64,
                        node_is(attention, &op_paged_attention) ? "" : "the cross-attention of ",
                        node_int(attention, "layer", 0), first_head);
}

/* As [tokens, heads, size], with adjacent columns. */
static View rows_of(Call *c, int input) {
    if (c->in[input]->view.strides[COLUMNS] != 1) c->in[input] = call_dense(c, c->in[input]);
    return view_axes(&c->in[input]->view, TOKENS, N_AXES);
}

/* `own` is an operand that has the key-value heads. */
static const Operand *pages_of(Call *c, const PagedAttention *a, int own) {
    const char *name = page_share_name(c->arena, c->node, c->in[own]->origin[HEADS]);
    const PageKind kind = node_is(c->node, &op_paged_attention) ? PAGE_OF_DECODER : PAGE_OF_ENCODER;
    return call_pages(c, kind, name, page_share_bytes(a));
}

static void attend(Call *c, PagedAttention a, const Operand *places, const Operand *pages,
                   const Operand *bias) {
    const int n_parts = key_parts(c->target, &a);
    const Operand *parts = c->out[0];
    const Type parts_type = {
        .dtype = DTYPE_F32,
        .rank = 4,
        .dims = {n_parts, a.q.type.dims[0], a.q.type.dims[1], a.v.type.dims[2] + PART_EXTRAS}};
    if (n_parts > 1) parts = call_temporary(c, &parts_type);
    call_job(c, page_attend_job(c->arena, c->target, &a, n_parts),
             OPERANDS(c->in[QUERY], places, pages, bias), OPERANDS(parts));
    if (n_parts > 1)
        call_job(c, merge_parts_job(c->arena, &a, n_parts), OPERANDS(parts), OPERANDS(c->out[0]));
}

static Status prepare_paged(Call *c) {
    PagedAttention a = {0};
    TRY(read_attention(c->cx, c->node, &a));
    TRY(check_dtype(c->cx, c->node, QUERY, DTYPE_BIT(DTYPE_F32)));
    a.q = rows_of(c, QUERY), a.k = rows_of(c, KEY), a.v = rows_of(c, VALUE);
    const Operand *pages = pages_of(c, &a, KEY);
    call_job(c, page_write_job(c->arena, &a), OPERANDS(c->in[KEY], c->in[VALUE], c->in[PLACES]),
             OPERANDS(pages));
    attend(c, a, c->in[PLACES], pages, call_input(c, bias_operand(c->node)));
    return STATUS_OK;
}

/* ---- An encoder's pages. The places are each op's last operand. */

static Status check_encoder_op(Ctx *cx, const Node *n, int places) {
    const int64_t *dims = n->in[0]->type.dims;
    for (int i = 0; i < places; i++) {
        TRY(check_dtype(cx, n, i, DTYPE_BIT(DTYPE_F32)));
        TRY(check_dims(
            cx, n, i,
            INTS(node_input(n, places) ? 1 : ANY_LENGTH, dims[TOKENS], dims[HEADS], ANY_LENGTH)));
    }
    TRY(check_dtype(cx, n, places, DTYPE_BIT(DTYPE_I32)));
    TRY(check_dims(cx, n, places, INTS(dims[TOKENS], PLACE_FIELDS)));
    return read_attributes(cx, n, &(PagedAttention){0});
}

static void factors_by_heads(const Node *n, Factors *f) {
    const int heads = factor_new(f, n->in[0]->type.dims[HEADS], FACTOR_FREE);
    for (int i = 0; i < n->n_in; i++)
        if (n->in[i] && n->in[i]->type.rank == N_AXES) factor_input(f, i, HEADS, heads);
    factor_result(f, 0, HEADS, heads);
}

static Status infer_write(Ctx *cx, const Node *n, Type *out) {
    TRY(check_encoder_op(cx, n, 2));
    REQUIRE(cx, n, type_elements(&n->in[1]->type) > 0, "the encoder's output is empty");
    return make_type(cx, n, DTYPE_F32, INTS(1, 1, n->in[0]->type.dims[HEADS], 1), out);
}

static Status prepare_write(Call *c) {
    PagedAttention a = {0};
    TRY(read_attributes(c->cx, c->node, &a));
    a.q = a.k = rows_of(c, 0), a.v = rows_of(c, 1);
    call_job(c, page_write_job(c->arena, &a), OPERANDS(c->in[0], c->in[1], c->in[2]),
             OPERANDS(pages_of(c, &a, 0)));
    View corner = c->in[0]->view;
    corner.type = c->out[0]->view.type;
    call_copy(c, call_view(c, c->in[0], &corner), c->out[0]);
    return STATUS_OK;
}

static Status infer_cross(Ctx *cx, const Node *n, Type *out) {
    TRY(check_encoder_op(cx, n, 1));
    *out = n->in[QUERY]->type;
    return node_bounded(cx, n, "width", 0, 1, INT32_MAX, &out->dims[COLUMNS]);
}

static Status prepare_cross(Call *c) {
    PagedAttention a = {0};
    TRY(read_attributes(c->cx, c->node, &a));
    TRY(check_given(c->cx, c->node, INTS(1)));
    a.q = a.k = a.v = rows_of(c, QUERY);
    a.v.type.dims[2] = c->out[0]->view.type.dims[COLUMNS];
    attend(c, a, c->in[1], pages_of(c, &a, QUERY), NULL);
    return STATUS_OK;
}

/* ---- The rest */

static Status infer_wanted_rows(Ctx *cx, const Node *n, Type *out) {
    const Type *x = &n->in[0]->type;
    REQUIRE(cx, n, x->rank == 3 && x->dims[0] == 1 && x->dims[1] == n->in[2]->type.dims[0],
            "a decoder must give logits for every token, as [batch, seq, vocabulary], not %s",
            type_text(&cx->scratch, x));
    TRY(check_dtype(cx, n, 1, INDEX_TYPES));
    TRY(check_rank(cx, n, 1, 1, 1));
    return make_type(cx, n, x->dtype, INTS(n->in[1]->type.dims[0], x->dims[2]), out);
}

#define ATTENTION_ATTRS "scale:f window:i softcap:f cache:i bias_by_key:i"
#define PAGED_FLAGS (OP_LOWERED | OP_OPAQUE | OP_PAGED)

DEFINE_OP(positions, .min_in = 1, .max_in = 1, .flags = OP_READS_SHAPE, .expand = expand_positions);
DEFINE_OP(causal_attention, .min_in = 3, .max_in = 4, .attrs = ATTENTION_ATTRS,
          .expand = expand_causal_attention);
DEFINE_OP(paged_attention, .min_in = 4, .max_in = 5, .attrs = ATTENTION_ATTRS " layer:i! carries:S",
          .flags = PAGED_FLAGS, .infer = infer_paged, .factors = factors_paged,
          .flops = flops_paged, .prepare = prepare_paged,
          .strided = 1U << QUERY | 1U << KEY | 1U << VALUE);
DEFINE_OP(write_pages, .min_in = 3, .max_in = 3, .attrs = "cache:i layer:i! mesh:s splits:I",
          .flags = PAGED_FLAGS, .infer = infer_write, .factors = factors_by_heads,
          .prepare = prepare_write, .strided = 1U << 0 | 1U << 1);
DEFINE_OP(cross_attention, .min_in = 1, .max_in = 2,
          .attrs = "scale:f softcap:f cache:i layer:i! width:i!", .flags = PAGED_FLAGS,
          .infer = infer_cross, .factors = factors_by_heads, .flops = flops_paged,
          .prepare = prepare_cross, .strided = 1U << QUERY);
DEFINE_OP(wanted_rows, .min_in = 3, .max_in = 3, .flags = OP_LOWERED, .infer = infer_wanted_rows);
