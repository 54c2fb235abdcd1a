#include "driver/explain/traffic.h"

#include <inttypes.h>

#include "bind/manual.h"
#include "ops/control/counted.h"
#include "ops/registry.h"

typedef struct {
    Arena *arena;
    const Module *module;
    Traffic *traffic;
    Map listed; /* Places in the list of transfers, by what tells them apart. */
} Counter;

static void count_message(const Counter *c, TransferSummary *t, int from_device, int to_device,
                          int64_t bytes) {
    if (from_device == to_device) return;
    Traffic *all = c->traffic;
    int from = c->module->assignment.at[from_device], to = c->module->assignment.at[to_device];
    all->bytes[from / all->group_size * all->n + to / all->group_size] += (double)bytes;
    all->messages_sent[from]++;
    t->bytes += bytes;
    t->messages++;
}

static void note_loops(const Node *n, TransferSummary *t) {
    t->trips = 1;
    if (n->parent->owner)
        EACH_NODE(other, n->parent) {
            if (node_is(other, &op_sweeps) && same_text(t->kind, "halo"))
                t->sweeps = node_int(other, "count", 0);
        }
    for (const Node *around = n->parent->owner; around; around = around->parent->owner) {
        if (around->op->syntax != SYNTAX_WHILE) continue;
        int64_t trips = counted_trips(around);
        t->per_trip = true;
        if (trips < 0 || t->trips < 0 || __builtin_mul_overflow(t->trips, trips, &t->trips))
            t->trips = TRIPS_UNKNOWN;
    }
}

typedef struct {
    const Counter *counter;
    TransferSummary *transfer;
    int device;
} Receiver;

static void count_box(void *receiver, int peer, const Box *box) {
    const Receiver *r = receiver;
    count_message(r->counter, r->transfer, peer, r->device,
                  box->elements * dtype_size(r->transfer->type->dtype));
}

static TransferSummary count_route(const Counter *c, const Node *send) {
    Route route = route_of(send);
    TransferSummary t = {.key = node_string(send, "key", ""),
                         .kind = node_string(send, "kind", ""),
                         .type = route.type,
                         .from = route.from,
                         .to = route.to,
                         .count = node_int(send, "round", 0) == 0};
    note_loops(send, &t);
    const Mesh *receivers = route.round.receivers ? route.round.receivers : route.to->mesh;
    for (int i = 0; i < receivers->n_devices; i++) {
        Receiver r = {c, &t, receivers->devices[i]};
        route_visit(&route, SIDE_TARGET, r.device, count_box, &r);
    }
    return t;
}

static int *place_of(Counter *c, const char *name, const TransferSummary *first) {
    void **slot = map_slot_name(c->arena, &c->listed, name);
    if (!*slot) {
        *slot = COPY_ARRAY(c->arena, int, &c->traffic->transfers.n, 1);
        TransferSummary empty = *first;
        empty.bytes = empty.messages = empty.count = 0;
        PUSH(c->arena, &c->traffic->transfers, empty);
    }
    return *slot;
}

static void add_once(Arena *a, StringVec *list, const char *text) {
    for (int i = 0; i < list->n; i++)
        if (same_text(list->at[i], text)) return;
    PUSH(a, list, text);
}

/* A transfer that the program does not ask for is listed only if something crosses. A later round
 * counts with the transfer that last brought its key to its mesh. */
static void add_transfer(Counter *c, const Node *send) {
    Arena *a = c->arena;
    TransferSummary t = count_route(c, send);
    if (t.bytes == 0 && !same_text(t.kind, "send")) return;
    const char *arrival =
        arena_printf(a, "to %d %d %" PRId64 " %s", t.to->mesh->index, t.per_trip, t.trips, t.key);
    int *place = t.count ? NULL : map_get_name(&c->listed, arrival);
    if (!place)
        place = place_of(c, arena_printf(a, "from %d %s", t.from->mesh->index, arrival), &t);
    *map_slot_name(a, &c->listed, arrival) = place;
    TransferSummary *sum = &c->traffic->transfers.at[*place];
    sum->count += t.count;
    sum->bytes += t.bytes;
    sum->messages += t.messages;
    const Attr *users = node_attr(send, "gathered_for");
    for (int i = 0; users && i < users->n; i++) add_once(a, &sum->gathered_for, users->strings[i]);
}

Traffic count_transfers(Arena *a, const ModuleIndex *index) {
    int n_ranks = index->module->assignment.n;
    Traffic t = {.group_size = (int)ceil_div(n_ranks, MAX_RANK_GROUPS),
                 .messages_sent = NEW_ARRAY(a, int64_t, n_ranks)};
    t.n = (int)ceil_div(n_ranks, t.group_size);
    t.bytes = NEW_ARRAY(a, double, t.n *t.n);
    Counter c = {a, index->module, &t};
    for (int64_t id = 0; id < (int64_t)index->sends.n; id++) {
        const Node *send = map_get(&index->sends, &id, sizeof id);
        if (send) add_transfer(&c, send);
    }
    return t;
}

typedef struct {
    Counter counter;
    const Node *region;
    const Layout *mesh;
} DmaCounter;

static void count_dma(void *dma_counter, const Node *dma, int from, int to, int64_t bytes) {
    DmaCounter *d = dma_counter;
    Counter *c = &d->counter;
    if (from == to) return;
    void **slot = map_slot(c->arena, &c->listed, &dma->id, sizeof dma->id);
    if (!*slot) {
        TransferSummary t = {.key = arena_printf(c->arena, "dma:line %d", node_loc(dma).line),
                             .kind = "dma",
                             .type = &dma->in[0]->type,
                             .from = d->mesh,
                             .to = d->mesh,
                             .count = 1};
        note_loops(d->region, &t);
        *slot = COPY_ARRAY(c->arena, int, &c->traffic->transfers.n, 1);
        PUSH(c->arena, &c->traffic->transfers, t);
    }
    count_message(c, &c->traffic->transfers.at[*(int *)*slot], from, to, bytes);
}

Status count_dmas(Arena *a, const Module *lowered, const Node *per_device, Traffic *traffic,
                  const char **doubt) {
    DmaCounter d = {.counter = {a, lowered, traffic},
                    .region = per_device,
                    .mesh = COPY_ARRAY(a, Layout, &(Layout){per_device->mesh}, 1)};
    ManualFindings found;
    TRY(check_manual(a->cx, lowered, per_device, &(DmaVisitor){count_dma, &d}, &found));
    *doubt = found.doubt;
    return STATUS_OK;
}

double total_bytes(const Traffic *traffic) {
    double total = 0;
    for (int i = 0; i < traffic->transfers.n; i++) {
        const TransferSummary *t = &traffic->transfers.at[i];
        total += (double)t->bytes * (double)(t->trips == TRIPS_UNKNOWN ? 1 : t->trips);
    }
    return total;
}
