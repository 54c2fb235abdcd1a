#include "launcher/run/distributed.h"

#include "kernels/copy.h"
#include "launcher/comm/backoff.h"
#include "mesh/route.h"

Status dist_like(Arena *a, const Module *lowered, const Value *v, DistTensor *out) {
    const Mesh *mesh = v->layout->mesh;
    int64_t *ranks = NEW_ARRAY(a, int64_t, mesh->n_devices);
    for (int i = 0; i < mesh->n_devices; i++) ranks[i] = lowered->assignment.at[mesh->devices[i]];
    Mesh *of_ranks = NULL;
    TRY(mesh_new(a, NO_LOC, mesh->name, mesh->dims, mesh->n_dims, ranks, mesh->n_devices,
                 &of_ranks));
    *out = (DistTensor){.type = v->type, .layout = *v->layout};
    out->layout.mesh = of_ranks;
    return STATUS_OK;
}

Type dist_tile(const DistTensor *t, int rank) {
    int position = mesh_position(t->layout.mesh, rank);
    return position < 0 ? (Type){t->type.dtype, 1}
                        : layout_tile(&t->layout, &t->type, position).type;
}

Status dist_allocate(Ctx *cx, const World *w, bool zeroed, DistTensor *t) {
    Type tile = dist_tile(t, w->rank);
    t->memory.cx = cx;
    t->data = arena_try_bulk(&t->memory, (size_t)type_bytes(&tile));
    if (t->data && zeroed) memset(t->data, 0, (size_t)type_bytes(&tile));
    if (t->data) return STATUS_OK;
    char amount[BYTES_TEXT_BYTES];
    format_bytes(amount, (double)type_bytes(&tile));
    return FAIL(cx, STATUS_FAILED, NO_LOC,
                "rank %d cannot allocate %s to keep between runs; use more ranks", w->rank, amount);
}

void dist_free(void *tensor) {
    DistTensor *t = tensor;
    arena_reset(&t->memory);
    *t = (DistTensor){0};
}

Status router_open(Arena *a, const World *w, Router *out) {
    *out = (Router){.world = w, .scratch = arena_child(a)};
    return messenger_open(a, w, false, &out->messenger);
}

/* A program of one send and one receive. Its arrays are by Side. */
typedef struct {
    const Router *router;
    Route route;
    char *data[2];
    View tiles[2];
    Buffer buffers[2];
    Step steps[2];
    Memory memory;
    Messages *messages;
    Side side; /* Whose boxes are being visited. */
} Transfer;

static View own_view(const DistTensor *t, int rank) {
    Type tile = dist_tile(t, rank);
    return view_dense(&tile);
}

/* What stays on the rank is copied at once. */
static void add_box(void *transfer, int peer, const Box *box) {
    Transfer *t = transfer;
    Arena *a = t->router->scratch;
    int size = dtype_size(t->route.type->dtype);
    View view = box_view(box, t->side, &t->tiles[t->side]);
    if (peer != t->router->world->rank) {
        PUSH(a, &t->steps[t->side].messages,
             (Message){.peer = peer,
                       .start = {&t->buffers[t->side], view.offset * size},
                       .view = COPY_ARRAY(a, View, &view, 1)});
    } else if (t->side == SIDE_TARGET) {
        View from = box_view(box, SIDE_SOURCE, &t->tiles[SIDE_SOURCE]);
        Job copy = copy_job(a, &from, &view);
        void *data[] = {t->data[SIDE_SOURCE] + from.offset * size,
                        t->data[SIDE_TARGET] + view.offset * size};
        job_run(&copy, (Work){.data = data});
    }
}

static Status prepare_messages(Ctx *cx, void *transfer) {
    (void)cx;
    Transfer *t = transfer;
    const Router *r = t->router;
    for (t->side = SIDE_SOURCE; t->side <= SIDE_TARGET; t->side++) {
        t->buffers[t->side].id = t->steps[t->side].id = (int)t->side;
        route_visit(&t->route, t->side, r->world->rank, add_box, t);
    }
    RankProgram program = {.steps = {(Step *[]){&t->steps[0], &t->steps[1]}, 2}};
    t->memory.addresses = t->data;
    return messages_prepare(r->scratch, r->messenger, &program, &t->memory, &t->messages);
}

static Status exchange(const Transfer *t) {
    const Router *r = t->router;
    messenger_begin_run(r->messenger, t->messages);
    for (int side = SIDE_TARGET; side >= SIDE_SOURCE && !world_is_lost(r->world); side--)
        if (t->steps[side].messages.n) messenger_start(r->messenger, &t->steps[side]);
    Backoff wait = {.shares_core = r->world->oversubscribed};
    for (const Step *step = t->steps; step < t->steps + 2; step++)
        while (step->messages.n && !world_is_lost(r->world) && !messenger_test(r->messenger, step))
            backoff(&wait);
    return world_is_lost(r->world) ? world_loss(r->scratch->cx, r->world) : STATUS_OK;
}

Status dist_redistribute(const Router *r, const DistTensor *from, const DistTensor *to) {
    Transfer t = {.router = r,
                  .route = {.type = &from->type, .from = &from->layout, .to = &to->layout},
                  .data = {from->data, to->data},
                  .tiles = {own_view(from, r->world->rank), own_view(to, r->world->rank)},
                  .steps = {{.kind = STEP_SEND}, {.kind = STEP_RECV}}};
    Status status = world_together(r->scratch->cx, r->world, prepare_messages, &t);
    if (status == STATUS_OK) status = exchange(&t);
    arena_reset(r->scratch);
    return status;
}

DistTensor dist_on_rank_0(const Type *type, void *data) {
    static const int zero = 0;
    static const Mesh mesh = {.n_devices = 1, .devices = &zero, .positions = &zero};
    return (DistTensor){.type = *type, .layout.mesh = &mesh, .data = data};
}

Status dist_read(const Router *r, const DistTensor *t, void *whole) {
    DistTensor to = dist_on_rank_0(&t->type, whole);
    return dist_redistribute(r, t, &to);
}

Status dist_write(const Router *r, const DistTensor *t, const void *whole) {
    DistTensor from = dist_on_rank_0(&t->type, (void *)whole);
    return dist_redistribute(r, &from, t);
}
