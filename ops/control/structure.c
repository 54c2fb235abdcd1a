/* The ops that give a program its structure. Passes and the binder give them their meaning. */
#include "ops/build.h"
#include "ops/call.h"
#include "ops/defer.h"
#include "ops/factors.h"
#include "ops/grad/grad.h"

static Status refuse_extra_conditions(Builder *b, const Node *n, int n_conditions) {
    return n_conditions == 1 ? STATUS_OK : REFUSE_NODE(b->cx, n, "takes one condition");
}

static Status expand_if(Builder *b, const Node *n, Value **out) {
    TRY(refuse_extra_conditions(b, n, n->n_in));
    Builder d = builder_deferring(b, n);
    build_if(&d, n->in[0], n->regions[0], n->regions[1], out);
    return STATUS_OK;
}

static Status expand_while(Builder *b, const Node *n, Value **out) {
    TRY(refuse_extra_conditions(b, n, n->n_in - n->n_out));
    const Region *source = n->regions[0];
    Builder body = build_while(b, n->in[0], (Values){n->in + 1, n->n_out});
    for (int i = 0; i < n->n_out; i++) {
        Value *carried = body.region->args.at[i];
        carried->name = source->args.at[i]->name;
        carried->layout = source->args.at[i]->layout;
        if (carried->layout) TRY(layout_check(b->cx, node_loc(n), carried->layout, &carried->type));
    }
    Value **yielded = NEW_ARRAY(&b->cx->scratch, Value *, source->results.n);
    build_inline(&body, source, (Values){body.carried, n->n_out}, yielded);
    build_while_end(&body, yielded[0], (Values){yielded + 1, n->n_out}, out);
    return STATUS_OK;
}

/* A stand-in, until build_if knows the other branch's type. */
static Status expand_absent(Builder *b, const Node *n, Value **out) {
    (void)n;
    out[0] = build_scalar(b, DTYPE_BOOL, 0);
    return STATUS_OK;
}

static Status infer_same(Ctx *cx, const Node *n, Type *out) {
    (void)cx;
    out[0] = n->in[0]->type;
    return STATUS_OK;
}

static Status infer_transfer(Ctx *cx, const Node *n, Type *out) {
    const Type *sent = &n->in[0]->type;
    if (node_attr(n, "sent_at") && !type_fits(sent, out))
        return REFUSE_NODE(cx, n,
                           "the ends of \"%s\" disagree: this recv expects %s, but %s gives %s",
                           node_string(n, "key", ""), type_text(&cx->scratch, out),
                           node_string(n, "sent_at", ""), type_text(&cx->scratch, sent));
    return infer_same(cx, n, out);
}

/* Where the whole tensor is at hand, as at compile time, a transfer changes nothing. */
static Status prepare_same(Call *c) {
    call_alias(c, 0, c->in[0], &c->in[0]->view);
    return STATUS_OK;
}

static Status expand_reshard(Builder *b, const Node *n, Value **out) {
    Layout *to = COPY_ARRAY(b->module->arena, Layout, node_attr(n, "to")->layout, 1);
    const Type *type = &n->in[0]->type;
    for (int d = 0; d < to->mesh->n_dims; d++) {
        Split *s = &to->splits[d];
        if (s->kind != SPLIT_AXIS || !(node_int(n, "from_end", 0) >> d & 1)) continue;
        if (s->axis >= type->rank)
            return REFUSE_NODE(b->cx, n, "splits axis %d, which %s does not have", -1 - s->axis,
                               type_text(&b->cx->scratch, type));
        s->axis = type->rank - 1 - s->axis;
    }
    TRY(layout_check(b->cx, node_loc(n), to, type));
    out[0] = build_transfer(b, n->in[0], to);
    return STATUS_OK;
}

static Status infer_terms(Ctx *cx, const Node *n, Type *out) {
    const Type *sum = &n->in[0]->type;
    int added = out->rank - sum->rank;
    bool fits = type_is_static(out) && added > 0 && out->dtype == sum->dtype;
    for (int i = 0; fits && i < sum->rank; i++) fits = out->dims[added + i] == sum->dims[i];
    return fits ? STATUS_OK : REFUSE_NODE(cx, n, "its result must add leading axes to its input");
}

static Status prepare_terms(Call *c) {
    View view = view_broadcast(&c->in[0]->view, &c->out[0]->view.type);
    call_alias(c, 0, c->in[0], &view);
    return STATUS_OK;
}

#define HOLDS_REGIONS(count) .max_out = VARIADIC, .resultless = true, .n_regions = (count)
#define LOWERED_EFFECT .flags = OP_EFFECT | OP_LOWERED

/* Of one of the rounds that a transfer takes along a tree: its number, and its mesh/round.h. */
#define ROUND_ATTRS "round:i senders:l receivers:l heads:l "

/* The ends of transfer `id`, whose result has the transfer's type. A send's result only stands
 * for the request; a receive's is valid once it has been waited for. */
#define END_ATTRS "id:i! key:s! kind:s! gathered_for:S " ROUND_ATTRS

DEFINE_OP(cluster, .max_in = VARIADIC, HOLDS_REGIONS(1), .syntax = SYNTAX_CLUSTER);
DEFINE_OP(parallel, HOLDS_REGIONS(1), .syntax = SYNTAX_BLOCK);
DEFINE_OP(fork, HOLDS_REGIONS(1), .syntax = SYNTAX_BLOCK);
DEFINE_OP(call, .max_in = VARIADIC, HOLDS_REGIONS(0), .attrs = "callee:s!", .syntax = SYNTAX_CALL);
DEFINE_OP(if, .min_in = 1, .max_in = VARIADIC, HOLDS_REGIONS(2), .syntax = SYNTAX_IF,
          .expand = expand_if);
DEFINE_OP(while, .min_in = 1, .max_in = VARIADIC, HOLDS_REGIONS(1), .syntax = SYNTAX_WHILE,
          .expand = expand_while);
DEFINE_OP(send, .min_in = 1, .max_in = 1, .resultless = true, .attrs = "key:s!",
          .flags = OP_EFFECT);
DEFINE_OP(recv, .attrs = "key:s!", .flags = OP_EFFECT);
/* Its input on the node's mesh, in the result's layout. `sender` is the fork that sends. */
DEFINE_OP(transfer, .min_in = 1, .max_in = 1,
          .attrs = ROUND_ATTRS "key:s kind:s sender:i sent_at:s gathered_for:S", .flags = OP_MOVES,
          .infer = infer_transfer, .factors = factors_elementwise, .grad = grad_transfer,
          .prepare = prepare_same, .strided = ALL_STRIDED);
/* A transfer of a value whose rank is not yet known, as ONNX's sharding specs need: mesh
 * dimension d of `to` counts its axis from the last one if bit d of `from_end` is set. */
DEFINE_OP(reshard, .min_in = 1, .max_in = 1, .attrs = "to:l! from_end:i", .expand = expand_reshard);
/* Shows partial sums as a tensor with one leading axis per mesh dimension that holds them. */
DEFINE_OP(terms, .min_in = 1, .max_in = 1, .flags = OP_VIEW | OP_LOWERED, .infer = infer_terms,
          .prepare = prepare_terms, .strided = ALL_STRIDED);
/* On one device: the condition that all meshes follow. False once the run has failed. */
DEFINE_OP(decide, .min_in = 1, .max_in = 1, .flags = OP_LOWERED, .infer = infer_same);
/* What a branch yields for a result that is only read after the other branch has run. */
DEFINE_OP(absent, .flags = OP_LOWERED, .expand = expand_absent);

DEFINE_OP(start_send, .min_in = 1, .max_in = 1, .attrs = END_ATTRS "to:l!", LOWERED_EFFECT);
DEFINE_OP(start_recv, .attrs = END_ATTRS "from:l!", LOWERED_EFFECT);
DEFINE_OP(wait, .min_in = 1, .max_in = 1, .resultless = true, LOWERED_EFFECT);
/* Their last two operands come to be the device id and the table of ranks. */
const OpDef op_mpi_isend = {.name = "mpi.isend",
                            .min_in = 1,
                            .max_in = 3,
                            .attrs = END_ATTRS "to:l! tag:i!",
                            .flags = OP_EFFECT | OP_LOWERED | OP_TAKES_DEVICE_ID};
const OpDef op_mpi_irecv = {.name = "mpi.irecv",
                            .max_in = 2,
                            .attrs = END_ATTRS "from:l! tag:i!",
                            .flags = OP_EFFECT | OP_LOWERED | OP_TAKES_DEVICE_ID};
const OpDef op_mpi_wait = {
    .name = "mpi.wait", .min_in = 1, .max_in = 1, .resultless = true, LOWERED_EFFECT};
