/* A remote DMA is two messages: a header that says where the data goes, and the data. A signal is
 * a header alone. After a head start, a device takes them in whenever it polls, whatever its
 * program is doing, but only while it is in the region, so nothing lands early. Each region has a
 * communicator of its own, whose ranks are the mesh's positions.
 *
 * A device that is blocked, or has reached the end, joins a census of all of them. If all have
 * ended and every message has arrived, the region is over. If two in a row count the same, with
 * nothing under way, then nothing has moved or ever will, and those that wait are stuck. */
#include "launcher/run/devices.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "bind/manual.h"
#include "launcher/comm/backoff.h"
#include "launcher/comm/messenger_mpi.h"
#include "launcher/comm/world_mpi.h"

/* Messages under way in each direction. At the limit, an op waits its turn. */
enum { MAX_FLIGHTS = 256 };

/* A device is never more than one visit to the region ahead, so visits take turns with two pairs.
 */
enum { TAG_HEADER, TAG_DATA, TAGS_PER_VISIT };

/* Within a host, to take a DMA in is to copy it there and then. A device that did so just before it
 * started its own would leave its peer idle, and the two copies would run one after the other. So
 * it takes nothing in for so long after it has entered a region, unless it waits or looks. */
static const double HEAD_START_SECONDS = 1e-4;

typedef struct {
    int64_t op, to, semaphore, amount;
} Header;

typedef struct {
    Header header;
    int64_t *semaphore; /* Gets header.amount when the message is done. */
    bool incoming;
} Flight;

typedef struct {
    int64_t sent, received, under_way, progress, unfinished, failed;
} Census;

enum { CENSUS_NUMBERS = sizeof(Census) / sizeof(int64_t) };

typedef struct {
    const ManualRegion *region;
    MPI_Comm comm;            /* MPI_COMM_NULL if the device is on its own. */
    DatatypeCount *datatypes; /* By op: its source, then its destination. */
    int visits;
    bool inside, over, stuck;
    double head_start_ends; /* 0 once it has. */
    MPI_Request barrier, census_request;
    Census own, offered, total, last_total;

    Flight *flights;
    MPI_Request *requests;
    int *free_slots, *finished;
    int n_slots, n_free, n_flights[2]; /* Outgoing and incoming. */
} Visit;

struct Devices {
    const Memory *memory;
    Messenger *messenger;
    bool synchronous_sends;
    Visit *visits; /* By region. */
    int n_visits, n_polling;
};

#define CHECK(d, call) messenger_check((d)->messenger, call, NULL)

static void close_devices(void *devices) {
    Devices *d = devices;
    for (int i = 0; i < d->n_visits && !messenger_is_broken(d->messenger); i++)
        if (d->visits[i].comm != MPI_COMM_NULL) MPI_Comm_free(&d->visits[i].comm);
}

static void connect_region(Arena *a, Devices *d, const World *w, Visit *v) {
    const ManualRegion *region = v->region;
    MPI_Comm all = MPI_Comm_f2c(w->comm);
    MPI_Group everyone = MPI_GROUP_NULL, members = MPI_GROUP_NULL;
    if (CHECK(d, MPI_Comm_group(all, &everyone)) &&
        CHECK(d, MPI_Group_incl(everyone, region->mesh->n_devices, region->ranks, &members))) {
        if (CHECK(d, MPI_Comm_create_group(all, members, TAG_CREATE_GROUP, &v->comm)))
            MPI_Comm_set_errhandler(v->comm, MPI_ERRORS_RETURN);
        MPI_Group_free(&members);
        MPI_Group_free(&everyone);
    }
    v->datatypes = NEW_ARRAY(a, DatatypeCount, 2 * region->ops.n);
    for (int i = 0; i < 2 * region->ops.n; i++) {
        const DeviceOp *op = region->ops.at[i / 2];
        if (op->sent.base)
            v->datatypes[i] =
                messenger_datatype(a, d->messenger, i % 2 ? &op->to.view : &op->from.view);
    }
    v->flights = NEW_ARRAY(a, Flight, 2 * MAX_FLIGHTS);
    v->requests = NEW_ARRAY(a, MPI_Request, 2 * MAX_FLIGHTS);
    v->free_slots = NEW_ARRAY(a, int, 2 * MAX_FLIGHTS);
    v->finished = NEW_ARRAY(a, int, 2 * MAX_FLIGHTS);
}

Status devices_open(Arena *a, const World *w, const RankProgram *program, const Memory *memory,
                    Messenger *messenger, bool synchronous_sends, Devices **out) {
    Devices *d = *out = NEW(a, Devices);
    *d = (Devices){memory, messenger, synchronous_sends, NEW_ARRAY(a, Visit, program->regions.n)};
    arena_defer(a, close_devices, d);
    while (d->n_visits < program->regions.n) {
        const ManualRegion *region = program->regions.at[d->n_visits];
        Visit *v = &d->visits[d->n_visits++];
        *v = (Visit){region, MPI_COMM_NULL, .barrier = MPI_REQUEST_NULL,
                     .census_request = MPI_REQUEST_NULL};
        if (region->communicates && region->mesh->n_devices > 1) connect_region(a, d, w, v);
    }
    return messenger_is_broken(messenger) ? STATUS_FAILED : STATUS_OK;
}

static char *address_in(const Devices *d, const Place *place, int64_t offset) {
    Ref ref = place->start;
    ref.offset += offset;
    return memory_at(d->memory, ref);
}

static int64_t *semaphore_in(const Devices *d, const Place *place, int64_t offset) {
    return place->base ? (int64_t *)address_in(d, place, offset) : NULL;
}

static int tag_of(const Visit *v, int tag) { return v->visits % 2 * TAGS_PER_VISIT + tag; }

static int new_flight(Visit *v, Flight flight) {
    int slot = v->n_free ? v->free_slots[--v->n_free] : v->n_slots++;
    v->flights[slot] = flight;
    v->n_flights[flight.incoming]++;
    return slot;
}

static void land_flights(Devices *d, Visit *v) {
    int n = 0;
    if (v->n_free == v->n_slots ||
        !CHECK(d, MPI_Testsome(v->n_slots, v->requests, &n, v->finished, MPI_STATUSES_IGNORE)))
        return;
    for (int i = 0; i < n; i++) {
        const Flight *flight = &v->flights[v->free_slots[v->n_free++] = v->finished[i]];
        if (flight->semaphore) *flight->semaphore += flight->header.amount;
        v->n_flights[flight->incoming]--;
        v->own.received += flight->incoming;
        v->own.progress++;
    }
}

/* Whether the indices of the place, each within its range, can lead that far. */
static bool can_reach(const Place *place, int64_t offset) {
    int64_t furthest = 0;
    for (int i = 0; i < place->indices.n; i++)
        furthest += place->indices.at[i].limit * place->indices.at[i].stride;
    return offset >= 0 && offset <= furthest &&
           (!place->base || offset % dtype_size(place->base->type.dtype) == 0);
}

static bool is_sound(const ManualRegion *region, const Header *h) {
    if (h->op < 0 || h->op >= region->ops.n) return false;
    const DeviceOp *op = region->ops.at[h->op];
    return (op->kind == DEVICE_DMA || op->kind == DEVICE_SIGNAL) && can_reach(&op->to, h->to) &&
           can_reach(&op->semaphore, h->semaphore);
}

static void take_headers(Devices *d, Visit *v) {
    int found = 0;
    MPI_Status status;
    while (v->n_flights[true] < MAX_FLIGHTS &&
           CHECK(d, MPI_Iprobe(MPI_ANY_SOURCE, tag_of(v, TAG_HEADER), v->comm, &found, &status)) &&
           found) {
        Header h = {.op = -1};
        if (!CHECK(d, MPI_Recv(&h, sizeof h, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG, v->comm,
                               MPI_STATUS_IGNORE)) ||
            !CHECK(d, is_sound(v->region, &h) ? MPI_SUCCESS : MPI_ERR_ARG))
            return;
        const DeviceOp *op = v->region->ops.at[h.op];
        int64_t *semaphore = semaphore_in(d, &op->semaphore, h.semaphore);
        v->own.progress++;
        if (op->kind == DEVICE_SIGNAL) {
            *semaphore += h.amount;
            v->own.received++;
            continue;
        }
        DatatypeCount datatype = v->datatypes[2 * h.op + 1];
        CHECK(d, MPI_Irecv(address_in(d, &op->to, h.to), datatype.count, datatype.type,
                           status.MPI_SOURCE, tag_of(v, TAG_DATA), v->comm,
                           &v->requests[new_flight(v, (Flight){h, semaphore, true})]));
    }
}

static void poll_visit(Devices *d, Visit *v) {
    if (v->comm == MPI_COMM_NULL || !v->inside || v->over) return;
    if (v->head_start_ends && now_seconds() >= v->head_start_ends) v->head_start_ends = 0;
    if (!v->head_start_ends) take_headers(d, v);
    land_flights(d, v);
}

bool devices_poll(Devices *d) {
    for (int i = 0; d->n_polling && i < d->n_visits; i++) poll_visit(d, &d->visits[i]);
    return d->n_polling > 0;
}

/* Joins a census, or reads the one that has come in. The device must be unable to go on. */
static void take_census(Devices *d, Visit *v, bool finished) {
    if (v->comm == MPI_COMM_NULL) {
        v->over = finished;
        v->stuck = !finished;
        return;
    }
    if (v->census_request == MPI_REQUEST_NULL) {
        v->offered = v->own;
        v->offered.under_way = v->n_flights[false];
        v->offered.unfinished = !finished;
        v->offered.failed = messenger_knows_of_failure(d->messenger);
        CHECK(d, MPI_Iallreduce(&v->offered, &v->total, CENSUS_NUMBERS, MPI_INT64_T, MPI_SUM,
                                v->comm, &v->census_request));
    }
    int done = 0;
    if (!CHECK(d, MPI_Test(&v->census_request, &done, MPI_STATUS_IGNORE)) || !done) return;
    bool arrived = v->total.sent == v->total.received;
    v->over = arrived && v->total.unfinished == 0;
    v->stuck = arrived && !v->total.under_way && !v->total.failed && !finished &&
               v->own.progress == v->offered.progress &&
               memcmp(&v->total, &v->last_total, sizeof v->total) == 0;
    v->last_total = v->total;
}

static Outcome enter(Devices *d, Visit *v) {
    if (!v->inside) {
        for (int i = 0; i < v->region->semaphores.n; i++) {
            const Place *all = &v->region->semaphores.at[i];
            memset(address_in(d, all, 0), 0, (size_t)type_bytes(&all->view.type));
        }
        v->visits = (v->visits + 1) % 2;
        v->inside = true;
        v->over = v->stuck = false;
        v->own = v->last_total = (Census){0};
        d->n_polling += v->comm != MPI_COMM_NULL;
        if (v->comm != MPI_COMM_NULL && v->region->needs_barrier)
            CHECK(d, MPI_Ibarrier(v->comm, &v->barrier));
    }
    int done = v->barrier == MPI_REQUEST_NULL;
    if (!done) CHECK(d, MPI_Test(&v->barrier, &done, MPI_STATUS_IGNORE));
    if (v->comm != MPI_COMM_NULL)
        v->head_start_ends = done ? now_seconds() + HEAD_START_SECONDS : INFINITY;
    return done ? OUTCOME_DONE : OUTCOME_BLOCKED;
}

static Outcome leave(Devices *d, Visit *v, bool failed, char *error) {
    if (!v->over) take_census(d, v, true);
    if (v->over) land_flights(d, v);
    if (!v->over || v->n_flights[false]) return OUTCOME_BLOCKED;
    v->inside = false;
    d->n_polling -= v->comm != MPI_COMM_NULL;
    for (int i = 0; !failed && !v->last_total.failed && i < v->region->semaphores.n; i++) {
        const Place *all = &v->region->semaphores.at[i];
        for (int64_t at = 0; at < type_bytes(&all->view.type); at += (int64_t)sizeof(int64_t)) {
            if (*semaphore_in(d, all, at) == 0) continue;
            char name[JOB_ERROR_BYTES / 2];
            semaphore_name(all->base, at, name);
            snprintf(error, JOB_ERROR_BYTES,
                     "device %d's %s is left at %" PRId64 " when the region ends",
                     v->region->mesh->devices[v->region->position], name,
                     *semaphore_in(d, all, at));
            return OUTCOME_FAILED;
        }
    }
    return OUTCOME_DONE;
}

static Outcome wait_on(Devices *d, Visit *v, const DeviceOp *op, const DeviceOperands *at,
                       char *error) {
    int64_t *count = semaphore_in(d, &op->semaphore, at->semaphore);
    if (*count >= at->amount) {
        *count -= at->amount;
        return OUTCOME_DONE;
    }
    take_census(d, v, false);
    if (!v->stuck) return OUTCOME_BLOCKED;
    char name[JOB_ERROR_BYTES / 2];
    semaphore_name(op->semaphore.base, at->semaphore, name);
    snprintf(error, JOB_ERROR_BYTES,
             "device %d is stuck: it waits for %" PRId64 " on %s, which stays at %" PRId64,
             v->region->mesh->devices[v->region->position], at->amount, name, *count);
    return OUTCOME_FAILED;
}

static Outcome send_to(Devices *d, Visit *v, const DeviceOp *op, const DeviceOperands *at) {
    if (v->n_flights[false] + 2 > MAX_FLIGHTS) return OUTCOME_BLOCKED;
    __typeof__(MPI_Isend) *start = d->synchronous_sends ? MPI_Issend : MPI_Isend;
    Header header = {op->index, at->to, at->semaphore, at->amount};
    int slot = new_flight(v, (Flight){header});
    CHECK(d, start(&v->flights[slot].header, sizeof header, MPI_BYTE, at->target,
                   tag_of(v, TAG_HEADER), v->comm, &v->requests[slot]));
    v->own.sent++;
    if (op->kind == DEVICE_SIGNAL) return OUTCOME_DONE;
    DatatypeCount datatype = v->datatypes[2 * (ptrdiff_t)op->index];
    slot = new_flight(v, (Flight){header, semaphore_in(d, &op->sent, at->sent)});
    CHECK(d, start(address_in(d, &op->from, at->from), datatype.count, datatype.type, at->target,
                   tag_of(v, TAG_DATA), v->comm, &v->requests[slot]));
    return OUTCOME_DONE;
}

static void send_to_self(const Devices *d, const DeviceOp *op, const DeviceOperands *at) {
    void *data[] = {address_in(d, &op->from, at->from), address_in(d, &op->to, at->to)};
    job_run(&op->copy, (Work){.data = data});
    *semaphore_in(d, &op->semaphore, at->semaphore) += at->amount;
    if (op->sent.base) *semaphore_in(d, &op->sent, at->sent) += at->amount;
}

static Outcome run_op(Devices *d, Visit *v, const DeviceOp *op, char *error) {
    DeviceOperands at;
    if (!device_operands(v->region, op, v->region->position, d->memory->addresses, &at, error))
        return OUTCOME_FAILED;
    if (op->kind == DEVICE_WAIT) return wait_on(d, v, op, &at, error);
    if (op->result.buffer)
        *(int64_t *)memory_at(d->memory, op->result) =
            op->kind == DEVICE_READ ? *semaphore_in(d, &op->semaphore, at.semaphore) : at.number;
    else if (at.target != v->region->position)
        return send_to(d, v, op, &at);
    else
        send_to_self(d, op, &at);
    return OUTCOME_DONE;
}

Outcome devices_try(Devices *d, const Step *step, bool failed, char *error) {
    Visit *v = &d->visits[step->region->index];
    if (step->kind == STEP_MANUAL) return enter(d, v);
    if (step->kind == STEP_LEAVE) {
        v->head_start_ends = 0;
        return leave(d, v, failed, error);
    }
    Outcome outcome = failed ? OUTCOME_DONE : run_op(d, v, step->device_op, error);
    v->own.progress += outcome != OUTCOME_BLOCKED;
    if (outcome == OUTCOME_BLOCKED || step->device_op->kind == DEVICE_READ) v->head_start_ends = 0;
    return outcome;
}
