/* Sampling where the logits lie (kernels/sampling.h).
 *
 * choose_tokens(logits[..., vocabulary], rows, adjustments, room) gives a Choice for each
 * SamplingRow. `room` is i64[2]: for how many candidates, and alternatives. It decides shapes.
 *
 * Along a split vocabulary, each device makes a shortlist, and only those are exchanged. */
#include "kernels/sampling.h"

#include "ops/call.h"
#include "ops/compose.h"
#include "ops/factors.h"
#include "ops/tensor/stacked_tiles.h"

#define ROOM_ATTRS "candidates:i! alternatives:i!"

enum { MAX_ROOM = 1 << 24 };

static SamplingSizes room_of(const Node *n) {
    return (SamplingSizes){.candidates = node_int(n, "candidates", 0),
                           .alternatives = node_int(n, "alternatives", 0)};
}

/* ---- Types. Every op takes the rows as its input 1. */

static Status check_table(Ctx *cx, const Node *n, int input, DType dtype, Ints dims) {
    TRY(check_dtype(cx, n, input, DTYPE_BIT(dtype)));
    return check_dims(cx, n, input, dims);
}

static Status check_rows(Ctx *cx, const Node *n, SamplingSizes *s) {
    TRY(node_bounded(cx, n, "candidates", 0, 1, MAX_ROOM, &s->candidates));
    TRY(node_bounded(cx, n, "alternatives", 0, 0, MAX_ROOM, &s->alternatives));
    TRY(check_table(cx, n, 1, DTYPE_I64, INTS(ANY_LENGTH, sizeof(SamplingRow) / 8)));
    s->n_rows = n->in[1]->type.dims[0];
    return STATUS_OK;
}

static Status check_logits(Ctx *cx, const Node *n, SamplingSizes *s) {
    TRY(check_rows(cx, n, s));
    TRY(check_table(cx, n, 0, DTYPE_F32, INTS(s->n_rows, ANY_LENGTH)));
    REQUIRE(cx, n, n->in[0]->type.dims[1] <= INT32_MAX, "a vocabulary has fewer than 2^31 tokens");
    return check_table(cx, n, 2, DTYPE_I32, INTS(ANY_LENGTH, sizeof(Adjustment) / 4));
}

static Status infer_shortlist(Ctx *cx, const Node *n, Type *out) {
    SamplingSizes s = {0};
    TRY(check_logits(cx, n, &s));
    if (node_is(n, &op_shortlist))
        return make_type(cx, n, DTYPE_I32, INTS(s.n_rows, shortlist_width(&s)), out);
    return make_type(cx, n, DTYPE_I32, INTS(out->dims[0], s.n_rows, shortlist_width(&s)), out);
}

static Status infer_merge(Ctx *cx, const Node *n, Type *out) {
    SamplingSizes s = {0};
    TRY(check_rows(cx, n, &s));
    TRY(check_table(cx, n, 0, DTYPE_I32, INTS(ANY_LENGTH, s.n_rows, shortlist_width(&s))));
    return make_type(cx, n, DTYPE_I32, INTS(s.n_rows, shortlist_width(&s)), out);
}

static Status infer_weight_ahead(Ctx *cx, const Node *n, Type *out) {
    SamplingSizes s = {0};
    TRY(check_logits(cx, n, &s));
    TRY(check_table(cx, n, 3, DTYPE_I32, INTS(s.n_rows, shortlist_width(&s))));
    return make_type(cx, n, DTYPE_F32, INTS(s.n_rows, s.candidates + 1), out);
}

static Status infer_choose(Ctx *cx, const Node *n, Type *out) {
    SamplingSizes s = {0};
    TRY(check_rows(cx, n, &s));
    TRY(check_table(cx, n, 0, DTYPE_I32, INTS(s.n_rows, shortlist_width(&s))));
    TRY(check_table(cx, n, 2, DTYPE_F32, INTS(s.n_rows, s.candidates + 1)));
    return make_type(cx, n, DTYPE_I32, INTS(s.n_rows, choice_width(&s)), out);
}

/* ---- Splits */

static bool reads_logits(const Node *n) { return n->in[0]->type.dtype == DTYPE_F32; }

static void factors(const Node *n, Factors *f) {
    int rows = factor_pair(n, f, 0, 0, n->in[0]->type.rank - 2);
    for (int i = 1; i < n->n_in; i++)
        if (n->in[i] && !(reads_logits(n) && i == 2)) factor_input(f, i, 0, rows);
    bool sums = node_is(n, &op_weight_ahead);
    if (sums || (reads_logits(n) && f->coupled))
        factor_input(f, 0, 1,
                     factor_new(f, n->in[0]->type.dims[1], sums ? FACTOR_SUM : FACTOR_COUPLED));
}

static void distribute(Builder *b, const Node *n, const Layout *layouts, Value **out) {
    const Layout *l = &layouts[0];
    unsigned dims = dims_splitting(l, n->in[0], 1U << 1);
    if (!dims || !(contiguous_axes(l, &n->in[0]->type) >> 1 & 1)) return;
    Layout *stacked = COPY_ARRAY(b->module->arena, Layout, &(Layout){.mesh = l->mesh}, 1);
    Type type = {DTYPE_I32, .rank = 3};
    for (int d = 0; d < l->mesh->n_dims; d++) {
        stacked->splits[d] = l->splits[d];
        if (l->splits[d].kind == SPLIT_AXIS) stacked->splits[d].axis = 1;
        if (!(dims >> d & 1)) continue;
        stacked->splits[d] = (Split){.kind = SPLIT_AXIS, .axis = 0, .outer = 1, .inner = 1};
        type.dims[0] = l->mesh->dims[d].size;
    }
    Value *in[3];
    for (int i = 0; i < COUNT_OF(in); i++) in[i] = build_in_layout(b, n->in[i], &layouts[i]);
    Value *lists =
        build_typed(b, &op_tile_shortlist, (Values){in, COUNT_OF(in)}, node_attrs(n), &type);
    lists->layout = stacked;
    *out = build(b, &op_merge_shortlists, VALUES(lists, in[1]), node_attrs(n));
}

/* ---- Kernels */

static Status prepare(Call *c) {
    const Node *n = c->node;
    const Operand *const *in = c->in;
    SamplingSizes s = room_of(n);
    s.n_rows = in[1]->view.type.dims[0];
    if (reads_logits(n)) {
        s.first_token = in[0]->origin[1];
        s.n_tokens = in[0]->view.type.dims[1];
        s.n_adjustments = in[2]->view.type.dims[0];
    }
    Job job = node_is(n, &op_weight_ahead) ? weight_ahead_job(c->arena, &s)
              : reads_logits(n)            ? shortlist_job(c->arena, &s)
              : node_is(n, &op_choose)
                  ? choose_job(c->arena, &s)
                  : merge_shortlists_job(c->arena, &s, in[0]->view.type.dims[0]);
    Operands read =
        node_is(n, &op_choose) ? OPERANDS(in[0], in[1], call_input(c, 2)) : (Operands){in, n->n_in};
    call_job(c, job, read, OPERANDS(c->out[0]));
    return STATUS_OK;
}

static Status expand(Builder *b, const Node *n, Value **out) {
    Value *rows = n->in[1], *adjustments = n->in[2];
    const Type *type = &n->in[0]->type;
    Ints room;
    TRY(require_ints(b, n, "room", 3, &room));
    TRY(check_rank(b->cx, n, 1, 2, 2));
    REQUIRE(b->cx, n, room.n == 2, "the room is two numbers: of candidates, and of alternatives");
    int64_t n_rows = rows->type.dims[0], vocabulary = type->rank ? type->dims[type->rank - 1] : 0;
    REQUIRE(b->cx, n,
            dtype_is_float(type->dtype) && vocabulary > 0 &&
                dims_product(type->dims, 0, type->rank - 1) == n_rows,
            "the logits are %s, but must be one row of floats for each token to choose",
            type_text(&b->cx->scratch, type));
    Value *logits = build_reshape(b, build_cast(b, n->in[0], DTYPE_F32), INTS(n_rows, vocabulary));
    Attrs attrs = ATTRS(INT_ATTR("candidates", min_i64(room.at[0], vocabulary)),
                        INT_ATTR("alternatives", room.at[1]));
    Value *lists = build(b, &op_shortlist, VALUES(logits, rows, adjustments), attrs), *ahead = NULL;
    if (room.at[0] > 1)
        ahead = build(b, &op_weight_ahead, VALUES(logits, rows, adjustments, lists), attrs);
    *out = build(b, &op_choose, VALUES(lists, rows, ahead), attrs);
    return STATUS_OK;
}

DEFINE_OP(choose_tokens, .min_in = 4, .max_in = 4, .expand = expand);
DEFINE_OP(shortlist, .min_in = 3, .max_in = 3, .attrs = ROOM_ATTRS, .infer = infer_shortlist,
          .factors = factors, .distribute = distribute, .prepare = prepare);
DEFINE_OP(tile_shortlist, .min_in = 3, .max_in = 3, .attrs = ROOM_ATTRS,
          .flags = OP_LOWERED | OP_ON_TILES, .infer = infer_shortlist, .prepare = prepare);
DEFINE_OP(merge_shortlists, .min_in = 2, .max_in = 2, .attrs = ROOM_ATTRS, .flags = OP_LOWERED,
          .infer = infer_merge, .factors = factors, .prepare = prepare);
DEFINE_OP(weight_ahead, .min_in = 4, .max_in = 4, .attrs = ROOM_ATTRS, .flags = OP_PLAIN_SUM,
          .infer = infer_weight_ahead, .factors = factors, .prepare = prepare);
DEFINE_OP(choose, .min_in = 2, .max_in = 3, .attrs = ROOM_ATTRS, .infer = infer_choose,
          .factors = factors, .prepare = prepare);
