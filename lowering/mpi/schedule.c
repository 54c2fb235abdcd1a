/* schedule: orders each region by when its ops would start, in a simulation under the cost model.
 *
 * All ranks follow this one order, each skipping what is not its own. Any order that respects
 * dependence is safe (see split_transfers.c); this one also keeps pipeline stages busy, and fills
 * the time of a transfer with other work. Among the ops that a mesh could start, the earliest in
 * the program goes first, which keeps few values alive. */
#include "lowering/mpi/schedule.h"

#include <math.h>

#include "base/union_find.h"
#include "lowering/cost/links.h"
#include "lowering/graph.h"
#include "lowering/passes.h"
#include "lowering/shard/tree.h"

typedef struct {
    double key;
    int item; /* Breaks ties. */
} Entry;

typedef VEC(Entry) Heap;

static bool precedes(Entry a, Entry b) { return a.key != b.key ? a.key < b.key : a.item < b.item; }

static void heap_push(Arena *a, Heap *h, Entry e) {
    PUSH(a, h, e);
    int i = h->n - 1;
    for (; i > 0 && precedes(e, h->at[(i - 1) / 2]); i = (i - 1) / 2) h->at[i] = h->at[(i - 1) / 2];
    h->at[i] = e;
}

static Entry heap_pop(Heap *h) {
    Entry top = h->at[0], last = h->at[--h->n];
    int i = 0;
    for (int child = 1; child < h->n; i = child, child = 2 * i + 1) {
        if (child + 1 < h->n && precedes(h->at[child + 1], h->at[child])) child++;
        if (!precedes(h->at[child], last)) break;
        h->at[i] = h->at[child];
    }
    h->at[i] = last;
    return top;
}

typedef struct {
    Node *node;
    IntVec successors;
    int n_waiting; /* Predecessors that have not finished. */
    int first_user;
    int busies; /* The group that it occupies, or -1. */
    bool emitted, feeds_send, put_off;
} Task;

/* Meshes that share a device form one group, which runs one op at a time. */
typedef struct {
    Heap ready;
    bool busy;
    double owed; /* Seconds of receiving while it was busy, which delay its next op. */
} Group;

typedef struct {
    Module *module;
    Arena *scratch;
    CostModel model;
    const bool *constants; /* By value id. */
    int *group_of;         /* By mesh index. */
    int *task_of;          /* By node id, within its region. */
    double *seconds;       /* By node id. */
    RouteCost *traffic;    /* By node id: of a transfer, or of all those inside a node. */
    Links *links;
    Group *groups;
    ValueVec uses;
    int n_stages;
    int round_trips; /* The micro-batches, if each comes back for a backward pass. */
    ScheduleVisitor visit;
    void *user;
} Scheduler;

typedef struct {
    Scheduler *s;
    Task *tasks;
    int n_tasks;
    Heap finishing;
    IntVec woken; /* Groups that may have something to start. */
    NodeVec order;
    double now;
} Simulation;

static int *group_meshes(const Module *m) {
    int *group_of = NEW_ARRAY(&m->cx->scratch, int, m->meshes.n);
    int *mesh_of_device = NEW_ARRAY(&m->cx->scratch, int, m->assignment.n);
    for (int i = 0; i < m->meshes.n; i++) {
        group_of[i] = i;
        for (int k = 0; k < m->meshes.at[i]->n_devices; k++) {
            int *earlier = &mesh_of_device[m->meshes.at[i]->devices[k]];
            if (*earlier) group_of[find_root(group_of, *earlier - 1)] = i;
            *earlier = i + 1;
        }
    }
    for (int i = 0; i < m->meshes.n; i++) group_of[i] = find_root(group_of, i);
    return group_of;
}

static void add_edge(Simulation *sim, int from, int to) {
    PUSH(sim->s->scratch, &sim->tasks[from].successors, to);
    sim->tasks[to].n_waiting++;
}

/* The task in this region that makes `v`; -1 for constants, which never hold an op back. */
static int task_making(const Simulation *sim, const Node *user, const Value *v) {
    if (!v->def || v->def->parent != user->parent || sim->s->constants[v->id]) return -1;
    return sim->s->task_of[v->def->id];
}

/* Bounds the micro-batches in flight: an op waits until what it sent that many times before is
 * being used. Such an edge always runs forwards in the program, so it closes no cycle. */
static void limit_in_flight(Simulation *sim) {
    Scheduler *s = sim->s;
    Map earlier_by_edge = {0};
    for (int i = 0; i < sim->n_tasks; i++) {
        const Node *n = sim->tasks[i].node;
        if (!node_is(n, &op_transfer) || n->in[0]->layout->mesh == n->mesh) continue;
        const void *edge[] = {n->origin, n->in[0]->layout->mesh, n->mesh};
        void **slot = map_slot(s->scratch, &earlier_by_edge, edge, sizeof edge);
        if (!*slot) *slot = NEW(s->scratch, IntVec);
        IntVec *earlier = *slot;
        int producer = task_making(sim, n, n->in[0]), window = s->n_stages + 1;
        int user =
            earlier->n >= window ? sim->tasks[earlier->at[earlier->n - window]].first_user : 0;
        if (user && user < producer) add_edge(sim, user, producer);
        PUSH(s->scratch, earlier, i);
    }
}

/* The first op that computes with a transfer's result, past views and further rounds; 0 if none. */
static int first_reader(const Simulation *sim, int task) {
    do task = sim->tasks[task].first_user;
    while (task && (node_has(sim->tasks[task].node, OP_VIEW) ||
                    node_is(sim->tasks[task].node, &op_transfer)));
    return task;
}

/* Of the panels that one Slice of a loop cuts, the next travels while one is being used, and no
 * more. These edges run forwards in the program too. */
static void limit_panels(Simulation *sim) {
    enum { PANELS_IN_FLIGHT = 2 };
    Arena *scratch = sim->s->scratch;
    Map earlier_by_origin = {0};
    for (int i = 0; i < sim->n_tasks; i++) {
        const Node *n = sim->tasks[i].node;
        if (!node_is(n, &op_transfer) || !node_is(n->in[0]->def, &op_slice) ||
            !layout_is_listed(n->in[0]->layout))
            continue;
        void **slot = map_slot(scratch, &earlier_by_origin, &n->origin, sizeof(const Origin *));
        if (!*slot) *slot = NEW(scratch, IntVec);
        IntVec *earlier = *slot;
        int reader = earlier->n >= PANELS_IN_FLIGHT
                         ? first_reader(sim, earlier->at[earlier->n - PANELS_IN_FLIGHT])
                         : 0;
        if (reader && reader < i) add_edge(sim, reader, i);
        PUSH(scratch, earlier, i);
    }
}

/* A link may be far slower than the model assumes. So what needs a message that the program asks
 * for goes after all other work that is ready, unless another such message hangs on it. */
static void put_off_receivers(Simulation *sim) {
    for (int i = sim->n_tasks - 1; i >= 0; i--) {
        Task *task = &sim->tasks[i];
        bool is_send = node_is(task->node, &op_transfer) && !node_int(task->node, "round", 0) &&
                       same_text(node_string(task->node, "kind", ""), "send");
        task->feeds_send = is_send;
        for (int k = 0; k < task->successors.n; k++) {
            Task *user = &sim->tasks[task->successors.at[k]];
            task->feeds_send |= user->feeds_send;
            user->put_off |= is_send && !user->feeds_send;
        }
    }
}

/* One forward, one backward: a stage holds the activations of no more micro-batches than there are
 * stages from it on. These edges run forwards in the program too. */
static void limit_round_trips(Simulation *sim) {
    const Scheduler *s = sim->s;
    int **last = NEW_ARRAY(s->scratch, int *, s->module->meshes.n); /* By mesh, by micro-batch. */
    int *stage = NEW_ARRAY(s->scratch, int, s->module->meshes.n), n_stages = 0;
    IntVec batched = {0};
    for (int i = 0; i < sim->n_tasks; i++) {
        const Node *n = sim->tasks[i].node;
        if (!n->microbatch || n->mesh == host_mesh(s->module) || is_constant_node(s->constants, n))
            continue;
        if (!last[n->mesh->index]) {
            last[n->mesh->index] = NEW_ARRAY(s->scratch, int, s->round_trips + 1);
            stage[n->mesh->index] = n_stages++;
        }
        last[n->mesh->index][n->microbatch] = i;
        PUSH(s->scratch, &batched, i);
    }
    for (int k = 0; k < batched.n; k++) {
        int task = batched.at[k];
        const Node *n = sim->tasks[task].node;
        const int *ends = last[n->mesh->index];
        int earlier = n->microbatch - (n_stages - stage[n->mesh->index]);
        if (task < ends[n->microbatch]) add_edge(sim, task, ends[n->microbatch]);
        if (earlier > 0 && ends[earlier] && ends[earlier] < task)
            add_edge(sim, ends[earlier], task);
    }
}

static void emit(Simulation *sim, int index) {
    Task *task = &sim->tasks[index];
    if (task->emitted) return;
    task->emitted = true;
    ValueVec nested = {0};
    if (task->node->n_regions) node_dependencies(sim->s->scratch, task->node, &nested);
    Values uses = task->node->n_regions ? VALUES_OF(nested) : node_inputs(task->node);
    for (int i = 0; i < uses.n; i++) {
        const Node *def = uses.at[i] ? uses.at[i]->def : NULL;
        if (def && def->parent == task->node->parent) emit(sim, sim->s->task_of[def->id]);
    }
    PUSH(sim->s->scratch, &sim->order, task->node);
}

static void start(Simulation *sim, int index) {
    emit(sim, index);
    const Scheduler *s = sim->s;
    const Node *n = sim->tasks[index].node;
    double begin = sim->now + links_take(s->links, s->traffic[n->id].loads, sim->now);
    double end = begin + s->seconds[n->id];
    Group *group = &s->groups[s->group_of[n->mesh->index]];
    if (sim->tasks[index].busies >= 0) {
        end += group->owed;
        group->owed = 0;
    } else if (group->busy) {
        group->owed += s->traffic[n->id].busy_seconds;
    }
    if (s->visit && !n->parent->owner) s->visit(s->user, n, begin, end);
    heap_push(s->scratch, &sim->finishing, (Entry){end, index});
}

static void make_ready(Simulation *sim, int index) {
    int group = sim->tasks[index].busies;
    if (group < 0) {
        start(sim, index);
        return;
    }
    heap_push(sim->s->scratch, &sim->s->groups[group].ready,
              (Entry){sim->tasks[index].put_off, index});
    PUSH(sim->s->scratch, &sim->woken, group);
}

static void finish(Simulation *sim, const Task *task) {
    if (task->busies >= 0) {
        sim->s->groups[task->busies].busy = false;
        PUSH(sim->s->scratch, &sim->woken, task->busies);
    }
    for (int i = 0; i < task->successors.n; i++)
        if (--sim->tasks[task->successors.at[i]].n_waiting == 0)
            make_ready(sim, task->successors.at[i]);
}

static void simulate(Simulation *sim) {
    for (int i = 0; i < sim->n_tasks; i++)
        if (!sim->tasks[i].n_waiting && !is_constant_node(sim->s->constants, sim->tasks[i].node))
            make_ready(sim, i);
    while (sim->finishing.n || sim->woken.n) {
        if (!sim->woken.n) sim->now = sim->finishing.at[0].key;
        while (sim->finishing.n && sim->finishing.at[0].key <= sim->now)
            finish(sim, &sim->tasks[heap_pop(&sim->finishing).item]);
        for (int i = 0; i < sim->woken.n; i++) {
            Group *group = &sim->s->groups[sim->woken.at[i]];
            if (group->busy || !group->ready.n) continue;
            group->busy = true;
            start(sim, heap_pop(&group->ready).item);
        }
        sim->woken.n = 0;
    }
    for (int i = 0; i < sim->n_tasks; i++) {
        emit(sim, i);
        if (sim->tasks[i].busies >= 0) sim->s->groups[sim->tasks[i].busies].owed = 0;
    }
}

static double transfer_seconds(Scheduler *s, const Node *n) {
    Route route = {.type = &n->out[0]->type,
                   .from = n->in[0]->layout,
                   .to = n->out[0]->layout,
                   .round = round_of(n)};
    s->traffic[n->id] = *route_cost(s->links, &route);
    return s->traffic[n->id].seconds;
}

static double schedule_region(Scheduler *s, Region *r);

static double node_seconds(Scheduler *s, const Node *n) {
    if (node_is(n, &op_transfer)) return transfer_seconds(s, n);
    if (!n->n_regions) {
        OpCost cost = op_cost(&s->model, s->constants, n);
        return op_seconds(cost, cost.threads);
    }
    double longest = 0, trips = predicted_trips(n);
    for (int r = 0; r < n->n_regions; r++) {
        double seconds = schedule_region(s, n->regions[r]);
        LinkLoads loads = links_release(s->links, trips);
        if (seconds > longest) longest = seconds, s->traffic[n->id].loads = loads;
    }
    return trips * longest;
}

/* Such a round is the first to wait for another mesh, which it should do no sooner than a user. */
static bool hands_on_arrival(const Node *transfer) {
    const Node *before = transfer->in[0]->def;
    return node_int(transfer, "round", 0) && node_is(before, &op_transfer) &&
           before->in[0]->layout->mesh != transfer->mesh;
}

/* The op that reads a halo computes its interior while that travels, which hides all but the
 * ranks' own part in sending and receiving it. */
static void overlap_halos(Simulation *sim) {
    double *seconds = sim->s->seconds;
    for (int i = 0; i < sim->n_tasks; i++) {
        const Task *task = &sim->tasks[i];
        const Node *halo = task->node;
        if (!node_is(halo, &op_transfer) || !same_text(node_string(halo, "kind", ""), "halo"))
            continue;
        do task = &sim->tasks[task->first_user ? task->first_user : i];
        while (task->first_user && node_has(task->node, OP_VIEW | OP_MOVES));
        if (task->node->op->window || node_has(task->node, OP_ELEMENTWISE))
            seconds[halo->id] = fmax(sim->s->traffic[halo->id].busy_seconds,
                                     seconds[halo->id] - seconds[task->node->id]);
    }
}

static double schedule_region(Scheduler *s, Region *r) {
    Simulation sim = {.s = s};
    EACH_NODE(n, r) {
        s->seconds[n->id] = node_seconds(s, n);
        s->task_of[n->id] = sim.n_tasks++;
    }
    sim.tasks = NEW_ARRAY(s->scratch, Task, sim.n_tasks);
    EACH_NODE(n, r) {
        int index = s->task_of[n->id];
        /* A view takes its turn too: started at once, it would pull the wait for its input up.
         * Only those of an input are free, so that later stages get their slices early. */
        bool of_input = (n->op->flags & OP_VIEW) &&
                        n->in[0]->layout->mesh == host_mesh(s->module) &&
                        !node_is(n->in[0]->def, &op_transfer);
        bool takes_turn = node_is(n, &op_transfer) ? hands_on_arrival(n) : !of_input;
        sim.tasks[index] = (Task){n, .busies = takes_turn ? s->group_of[n->mesh->index] : -1};
        node_dependencies(s->scratch, n, &s->uses);
        for (int i = 0; i < s->uses.n; i++) {
            int from = task_making(&sim, n, s->uses.at[i]);
            if (from < 0) continue;
            add_edge(&sim, from, index);
            if (!sim.tasks[from].first_user) sim.tasks[from].first_user = index;
        }
    }
    overlap_halos(&sim);
    put_off_receivers(&sim);
    limit_in_flight(&sim);
    limit_panels(&sim);
    if (s->round_trips > 1 && !r->owner) limit_round_trips(&sim);
    simulate(&sim);
    for (int i = 0; i < sim.order.n; i++) {
        node_unlink(sim.order.at[i]);
        node_insert(r, NULL, sim.order.at[i]);
    }
    return sim.now;
}

void schedule_module(Lowering *l, ScheduleVisitor visit, void *user) {
    Module *m = l->module;
    Arena *scratch = &l->cx->scratch;
    Scheduler s = {.module = m,
                   .scratch = scratch,
                   .model = cost_model(m, l->options),
                   .constants = find_constants(m, ALL_CONSTANTS),
                   .group_of = group_meshes(m),
                   .task_of = NEW_ARRAY(scratch, int, m->n_nodes),
                   .seconds = NEW_ARRAY(scratch, double, m->n_nodes),
                   .groups = NEW_ARRAY(scratch, Group, m->meshes.n),
                   .n_stages = count_stages(m),
                   .traffic = NEW_ARRAY(scratch, RouteCost, m->n_nodes),
                   .round_trips = l->differentiated ? l->placement.microbatches : 0,
                   .visit = visit,
                   .user = user};
    s.links = links_new(scratch, &s.model);
    l->predicted_ms = 1e3 * schedule_region(&s, main_body(m));
}

Status pass_schedule(Lowering *l) {
    schedule_module(l, NULL, NULL);
    return STATUS_OK;
}
