/* split-transfers: turns each transfer into a send, a receive and a wait for each, and numbers
 * the order that all ranks share.
 *
 * Both ends start before either wait. So no rank can hang, even if MPI buffers nothing: were any
 * blocked, the one earliest in the order would be waiting for an end that comes earlier still,
 * which has therefore started.
 *
 * The receive starts one op early, so that the data can arrive during that op; see
 * crosses_both_ways for the exception. It is waited for at the first use. A send between meshes is
 * waited for only once the next one has started. */
#include "lowering/graph.h"
#include "lowering/passes.h"
#include "lowering/shard/tree.h"

/* A receive never starts more than this many transfers early. Tags repeat far more slowly, so
 * those that share one start in the same order at both ends. */
enum { MAX_TRANSFERS_AHEAD = 1024 };

typedef struct {
    Node *node;
    int transfers_before;
} LastOp;

typedef struct {
    Module *module;
    Arena *scratch;
    const bool *constants;   /* By value id. */
    const bool *spans_hosts; /* By mesh index. */
    int n_transfers;
    Node **send_of; /* By the id of a received value, until it has been waited for. */
    ValueVec uses;
} Splitter;

static void add_wait(Module *m, Region *r, Node *before, const Node *end) {
    Site site = {.region = r, .before = before, .origin = end->origin, .fork = end->fork};
    add_node(m, site, &op_wait, VALUES(end->out[0]), NO_ATTRS, 0)->mesh = end->mesh;
}

/* Over TCP, a long message starts when its receiver has answered, and that answer queues behind
 * the receiver's own data. If two hosts swap tiles and one's set out first, the two ways would so
 * take turns. They run at once if each rank announces its message before it answers. */
static bool crosses_both_ways(const Splitter *s, const Node *transfer) {
    return transfer->in[0]->layout->mesh == transfer->mesh && s->spans_hosts[transfer->mesh->index];
}

static const bool *find_meshes_across_hosts(const Lowering *l) {
    const Module *m = l->module;
    const CostModel model = cost_model(m, l->options);
    bool *spans = NEW_ARRAY(&l->cx->scratch, bool, m->meshes.n);
    for (int i = 0; i < m->meshes.n; i++) {
        const Mesh *mesh = m->meshes.at[i];
        for (int k = 1; k < mesh->n_devices && !spans[i]; k++)
            spans[i] = host_of(&model, mesh->devices[k]) != host_of(&model, mesh->devices[0]);
    }
    return spans;
}

static void split(Splitter *s, Node *transfer, LastOp receivers_last) {
    Module *m = s->module;
    Value *source = transfer->in[0], *result = transfer->out[0];
    Attr id = INT_ATTR("id", s->n_transfers++);
    Attr key = STRING_ATTR("key", node_string(transfer, "key", ""));
    Attr kind = STRING_ATTR("kind", node_string(transfer, "kind", "send"));
    bool early = receivers_last.node && !crosses_both_ways(s, transfer) &&
                 id.i - receivers_last.transfers_before < MAX_TRANSFERS_AHEAD;
    Site site = {.region = transfer->parent,
                 .before = early ? receivers_last.node : transfer,
                 .origin = transfer->origin,
                 .fork = transfer->fork};
    Node *recv = add_node(m, site, &op_start_recv, NO_VALUES,
                          ATTRS(id, key, kind, LAYOUT_ATTR("from", source->layout)), 0);
    recv->mesh = result->layout->mesh;
    node_adopt_result(m, recv, result);

    const Node *owner = transfer->parent->owner;
    site.before = early ? transfer : recv;
    site.fork = (int)node_int(transfer, "sender", owner ? owner->fork : 0);
    Value *request = add_value(m, site, &op_start_send, VALUES(source),
                               ATTRS(id, key, kind, LAYOUT_ATTR("to", result->layout)),
                               &source->type, source->layout);
    request->name = "sent";
    const Attr *users = node_attr(transfer, "gathered_for");
    if (users) node_set_attr(m->arena, request->def, *users);
    for (int end = 0; end < 2 && node_attr(transfer, "round"); end++)
        set_round(m, end ? recv : request->def, round_of(transfer),
                  (int)node_int(transfer, "round", 0));
    s->send_of[result->id] = request->def;
    node_unlink(transfer);
}

/* `ripe` holds, by mesh, the sends whose receivers have waited. */
static void await_value(Splitter *s, Region *r, Node *before, const Value *v, NodeVec *ripe) {
    if (!node_is(v->def, &op_start_recv) || v->def->parent != r || !s->send_of[v->id]) return;
    Node *send = s->send_of[v->id];
    s->send_of[v->id] = NULL;
    add_wait(s->module, r, before, v->def);
    /* A late wait would keep a fork from ending. */
    if (send->mesh == v->def->mesh || send->fork != (r->owner ? r->owner->fork : 0))
        add_wait(s->module, r, before, send);
    else
        PUSH(s->scratch, &ripe[send->mesh->index], send);
}

static void await_sends(Module *m, Region *r, Node *before, NodeVec *sends) {
    for (int i = 0; i < sends->n; i++) add_wait(m, r, before, sends->at[i]);
    sends->n = 0;
}

static void add_waits(Splitter *s, Region *r) {
    Module *m = s->module;
    NodeVec *ripe = NEW_ARRAY(s->scratch, NodeVec, m->meshes.n);
    EACH_NODE_SAFE(n, r) {
        node_dependencies(s->scratch, n, &s->uses);
        for (int i = 0; i < s->uses.n; i++) await_value(s, r, n, s->uses.at[i], ripe);
        if (node_is(n, &op_start_send) && node_attr(n, "to")->layout->mesh != n->mesh)
            await_sends(m, r, n->next, &ripe[n->mesh->index]);
    }
    EACH_NODE(n, r)
        if (n->n_out) await_value(s, r, NULL, n->out[0], ripe);
    for (int i = 0; i < m->meshes.n; i++) await_sends(m, r, NULL, &ripe[i]);
}

static void split_region(Splitter *s, Region *r) {
    LastOp *last = NEW_ARRAY(s->scratch, LastOp, s->module->meshes.n);
    EACH_NODE_SAFE(n, r) {
        if (node_is(n, &op_transfer)) {
            /* A mesh that passes a message on has waited for it, so its last op is long past. */
            if (node_is(n->in[0]->def, &op_start_recv))
                last[n->in[0]->layout->mesh->index] = (LastOp){0};
            split(s, n, last[n->mesh->index]);
            continue;
        }
        if (!(n->op->flags & OP_VIEW) && !is_constant_node(s->constants, n))
            last[n->mesh->index] = (LastOp){n, s->n_transfers};
        for (int k = 0; k < n->n_regions; k++) split_region(s, n->regions[k]);
    }
    add_waits(s, r);
}

Status pass_split_transfers(Lowering *l) {
    Module *m = l->module;
    Arena *scratch = &l->cx->scratch;
    Splitter s = {.module = m,
                  .scratch = scratch,
                  .constants = find_constants(m, ALL_CONSTANTS),
                  .spans_hosts = find_meshes_across_hosts(l),
                  .send_of = NEW_ARRAY(scratch, Node *, m->n_values)};
    split_region(&s, main_body(m));
    int order = 0;
    EACH_NESTED_NODE(n, main_body(m)) n->order = ++order;
    return STATUS_OK;
}
