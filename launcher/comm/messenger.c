#include "launcher/comm/messenger_mpi.h"

#include <limits.h>

#include "launcher/comm/backoff.h"
#include "launcher/comm/remote_reader.h"

/* Each rank that learns of a failure sends a notice to the ranks 1, 2, 4 and so on after it. */
enum { MAX_NOTICES = 31 };

/* A rank is never more than one run ahead, so the notices of runs take turns with two tags. */
enum { N_NOTICE_TAGS = 2 };

/* The sums over all ranks with which a run ends. */
typedef struct {
    uint64_t n_failed, n_declined, checksum;
} Tally;

struct Messages {
    const Memory *memory;
    int *first; /* By step id: where its messages start in the next two arrays. */
    DatatypeCount *datatypes;
    MPI_Request *requests;
    MPI_Status *statuses; /* Room for those of any one step. */
    int n_loops;
    int64_t *trips,
        *last_trips; /* By counted loop: started in this run, and the most of any rank. */
};

struct Messenger {
    Arena *arena;
    const World *world;
    bool synchronous_sends;
    MPI_Comm data, control;

    Messages *messages; /* Of the run under way. */
    int n_open;

    MPI_Request listening[N_NOTICE_TAGS]; /* Polling one also moves everything else. */
    MPI_Request notices[MAX_NOTICES];
    int tag, n_notices, n_heard;
    bool knows_of_failure, announced;
    Tally tally;
    MPI_Request ending; /* Sums it. */
    bool is_stopping;
    MPI_Request stopping; /* Finds `last_trips`. */
};

bool messenger_is_broken(const Messenger *m) { return world_is_lost(m->world); }

bool messenger_check(Messenger *m, int code, const Step *step) {
    if (code == MPI_SUCCESS || messenger_is_broken(m)) return !messenger_is_broken(m);
    char text[MPI_MAX_ERROR_STRING];
    int length = 0;
    MPI_Error_string(code, text, &length);
    ctx_fail(m->arena->cx, STATUS_FAILED, step && step->node ? node_loc(step->node) : NO_LOC,
             "on rank %d: MPI failed: %.*s", m->world->rank, length, text);
    world_lose(m->world);
    return false;
}

static void listen_for_failure(Messenger *m, int tag) {
    messenger_check(
        m, MPI_Irecv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, tag, m->control, &m->listening[tag]), NULL);
}

static void close_messenger(void *messenger) {
    Messenger *m = messenger;
    if (messenger_is_broken(m)) return;
    for (int tag = 0; tag < N_NOTICE_TAGS; tag++) {
        MPI_Cancel(&m->listening[tag]);
        MPI_Wait(&m->listening[tag], MPI_STATUS_IGNORE);
    }
    MPI_Comm_free(&m->data);
    MPI_Comm_free(&m->control);
}

Status messenger_open(Arena *a, const World *w, bool synchronous_sends, Messenger **out) {
    Messenger *m = *out = NEW(a, Messenger);
    *m = (Messenger){a, w, synchronous_sends};
    if (w->size == 1) return STATUS_OK;
    int data = 0, control = 0;
    TRY(world_duplicate(a->cx, w, &data));
    TRY(world_duplicate(a->cx, w, &control));
    m->data = MPI_Comm_f2c(data);
    m->control = MPI_Comm_f2c(control);
    while (INT64_C(1) << m->n_notices < w->size) m->n_notices++;
    for (int tag = 0; tag < N_NOTICE_TAGS; tag++) listen_for_failure(m, tag);
    arena_defer(a, close_messenger, m);
    return messenger_is_broken(m) ? STATUS_FAILED : STATUS_OK;
}

static void free_type(void *type) { MPI_Type_free(type); }

/* Runs of bytes within vectors. A message is at most MAX_BOX_BYTES, so every count fits an int. */
DatatypeCount messenger_datatype(Arena *a, Messenger *m, const View *elements) {
    View v = *elements;
    views_coalesce(&v, 1);
    int size = dtype_size(v.type.dtype), axis = v.type.rank - 1;
    DatatypeCount datatype = {MPI_BYTE,
                              v.strides[axis] == 1 ? (int)v.type.dims[axis--] * size : size};
    for (; axis >= 0 && !messenger_is_broken(m); axis--) {
        MPI_Datatype inner = datatype.type;
        messenger_check(m,
                        MPI_Type_create_hvector((int)v.type.dims[axis], datatype.count,
                                                v.strides[axis] * size, inner, &datatype.type),
                        NULL);
        if (inner != MPI_BYTE) MPI_Type_free(&inner);
        datatype.count = 1;
    }
    if (datatype.type != MPI_BYTE && messenger_check(m, MPI_Type_commit(&datatype.type), NULL))
        arena_defer(a, free_type, COPY_ARRAY(a, MPI_Datatype, &datatype.type, 1));
    return datatype;
}

Status messages_prepare(Arena *a, Messenger *m, const RankProgram *program, const Memory *memory,
                        Messages **out) {
    int total = 0, most = 0;
    for (int id = 0; id < program->steps.n; id++) {
        total += program->steps.at[id]->messages.n;
        most = (int)max_i64(most, program->steps.at[id]->messages.n);
    }
    Messages *all = *out = NEW(a, Messages);
    *all = (Messages){memory, NEW_ARRAY(a, int, program->steps.n),
                      NEW_ARRAY(a, DatatypeCount, total), NEW_ARRAY(a, MPI_Request, total)};
    all->statuses = NEW_ARRAY(a, MPI_Status, most);
    all->n_loops = program->n_counted_loops;
    all->trips = NEW_ARRAY(a, int64_t, all->n_loops);
    all->last_trips = NEW_ARRAY(a, int64_t, all->n_loops);
    for (int id = 0, at = 0; id < program->steps.n; id++) {
        const Step *step = program->steps.at[id];
        all->first[id] = at;
        for (int i = 0; i < step->messages.n; i++)
            all->datatypes[at++] = messenger_datatype(a, m, step->messages.at[i].view);
    }
    return messenger_is_broken(m) ? STATUS_FAILED : STATUS_OK;
}

void messenger_begin_run(Messenger *m, Messages *messages) {
    m->messages = messages;
    m->tally = (Tally){0};
    for (int loop = 0; loop < messages->n_loops; loop++) messages->trips[loop] = 0;
}

/* Passes the news on, and says how far this rank has come in its counted loops. */
static void learn_of_failure(Messenger *m) {
    if (m->knows_of_failure) return;
    m->knows_of_failure = true;
    for (int i = 0; i < m->n_notices && !messenger_is_broken(m); i++) {
        int peer = (int)((m->world->rank + (INT64_C(1) << i)) % m->world->size);
        messenger_check(m, MPI_Isend(NULL, 0, MPI_BYTE, peer, m->tag, m->control, &m->notices[i]),
                        NULL);
    }
    const Messages *all = m->messages;
    if (!all->n_loops || m->world->size == 1 || messenger_is_broken(m)) return;
    m->is_stopping = true;
    messenger_check(m,
                    MPI_Iallreduce(all->trips, all->last_trips, all->n_loops, MPI_INT64_T, MPI_MAX,
                                   m->data, &m->stopping),
                    NULL);
}

void messenger_vote(Messenger *m, Vote vote) {
    m->tally = (Tally){.n_declined = vote.declines, .checksum = vote.checksum};
    if (vote.declines) learn_of_failure(m);
}

/* Its receivers must get it even in a run that has failed, to take the same branch. */
static bool may_be_decision(const Message *message) {
    return message->bytes == 1 && message->start.buffer->kind != BUFFER_INPUT;
}

void messenger_start(Messenger *m, const Step *step) {
    const Messages *all = m->messages;
    for (int i = 0, at = all->first[step->id]; i < step->messages.n; i++, at++) {
        const Message *message = &step->messages.at[i];
        bool is_empty = m->knows_of_failure && step->kind == STEP_SEND && !may_be_decision(message);
        void *data = is_empty ? NULL : memory_at(all->memory, message->start);
        DatatypeCount s = is_empty ? (DatatypeCount){.type = MPI_BYTE} : all->datatypes[at];
        MPI_Request *request = &all->requests[at];
        int code =
            step->kind == STEP_RECV
                ? MPI_Irecv(data, s.count, s.type, message->peer, step->tag, m->data, request)
                : (m->synchronous_sends ? MPI_Issend : MPI_Isend)(
                      data, s.count, s.type, message->peer, step->tag, m->data, request);
        if (!messenger_check(m, code, step)) return;
    }
    m->n_open++;
}

static bool came_empty(const Message *message, const MPI_Status *status) {
    int bytes = 0;
    MPI_Get_count(status, MPI_BYTE, &bytes);
    return bytes == 0 && message->bytes > 0 && status->MPI_SOURCE == message->peer;
}

bool messenger_test(Messenger *m, const Step *step) {
    int done = 0;
    MPI_Status *statuses = m->messages->statuses;
    MPI_Request *requests = &m->messages->requests[m->messages->first[step->id]];
    /* Unlike MPI_Testall, MPI_Test looks again after it has moved messages on. */
    int code = step->messages.n == 1 ? MPI_Test(requests, &done, statuses)
                                     : MPI_Testall(step->messages.n, requests, &done, statuses);
    if (!messenger_check(m, code, step)) return false;
    for (int i = 0; !done && i < step->messages.n; i++)
        world_await(m->world, step->messages.at[i].peer, step->node);
    for (int i = 0; done && step->kind == STEP_RECV && i < step->messages.n; i++)
        if (came_empty(&step->messages.at[i], &statuses[i])) learn_of_failure(m);
    m->n_open -= done;
    return done;
}

bool messenger_is_busy(const Messenger *m) { return m->n_open > 0; }

TripAnswer messenger_start_trip(Messenger *m, int loop) {
    const Messages *all = m->messages;
    int done = !m->is_stopping;
    if (!done && !messenger_check(m, MPI_Test(&m->stopping, &done, MPI_STATUS_IGNORE), NULL))
        return TRIP_STOP;
    if (!done) {
        world_await(m->world, ANY_PEER, NULL);
        return TRIP_NOT_KNOWN_YET;
    }
    if (m->is_stopping && all->trips[loop] >= all->last_trips[loop]) return TRIP_STOP;
    all->trips[loop]++;
    return TRIP_GO;
}

bool messenger_poll(Messenger *m) {
    int heard = 0;
    if (m->world->size > 1 && !messenger_is_broken(m) &&
        messenger_check(m, MPI_Test(&m->listening[m->tag], &heard, MPI_STATUS_IGNORE), NULL) &&
        heard) {
        m->n_heard++;
        learn_of_failure(m);
        listen_for_failure(m, m->tag);
    }
    return m->knows_of_failure;
}

bool messenger_knows_of_failure(const Messenger *m) { return m->knows_of_failure; }

void messenger_announce_failure(Messenger *m) {
    m->announced = true;
    learn_of_failure(m);
}

/* A rank may be waiting for rank 0 to read the inputs of a later run for it. */
static void await_others(const Messenger *m) {
    const World *w = m->world;
    bool served = false;
    world_await(w, ANY_PEER, NULL);
    if (w->rank == 0 && w->reader) remote_reader_serve(m->arena->cx, w, &served);
}

static void wait_for(Messenger *m, int n, MPI_Request *requests) {
    Backoff waiting = {.shares_core = m->world->oversubscribed};
    for (int done = 0; !messenger_is_broken(m); backoff(&waiting)) {
        if (!messenger_check(m, MPI_Testall(n, requests, &done, MPI_STATUSES_IGNORE), NULL) || done)
            return;
        await_others(m);
    }
}

static void start_reducing(Messenger *m, void *values, int n, MPI_Datatype type, MPI_Op op) {
    m->ending = MPI_REQUEST_NULL;
    if (!messenger_is_broken(m))
        messenger_check(
            m, MPI_Iallreduce(MPI_IN_PLACE, values, n, type, op, m->control, &m->ending), NULL);
}

void messenger_end_run(Messenger *m) {
    m->tally.n_failed = m->announced;
    if (m->world->size > 1)
        start_reducing(m, &m->tally, sizeof(Tally) / sizeof(uint64_t), MPI_UINT64_T, MPI_SUM);
}

bool messenger_run_has_ended(Messenger *m) {
    int done = 0;
    if (m->world->size == 1 || messenger_is_broken(m) ||
        !messenger_check(m, MPI_Test(&m->ending, &done, MPI_STATUS_IGNORE), NULL) || done)
        return true;
    messenger_poll(m); /* Others may wait for this rank's notices, or for its count of trips. */
    world_await(m->world, ANY_PEER, NULL);
    return false;
}

/* Every notice is taken now, so that none is left for a later run. */
static void settle_failure(Messenger *m) {
    learn_of_failure(m);
    Backoff waiting = {.shares_core = m->world->oversubscribed};
    for (; m->n_heard < m->n_notices && !messenger_is_broken(m); backoff(&waiting)) {
        messenger_poll(m);
        await_others(m);
    }
    wait_for(m, m->n_notices, m->notices);
    if (m->is_stopping) wait_for(m, 1, &m->stopping);
}

static int find_culprit(Messenger *m, int precedence) {
    if (m->world->size == 1) return 0;
    int first[] = {m->announced ? precedence : INT_MAX, m->world->rank};
    start_reducing(m, first, 1, MPI_2INT, MPI_MINLOC);
    wait_for(m, 1, &m->ending);
    return first[1];
}

RunVerdict messenger_agree(Messenger *m, int precedence) {
    const Tally sums = m->tally;
    RunVerdict verdict = {.is_void = sums.n_declined || sums.checksum, .culprit = -1};
    if (m->world->size > 1 && (sums.n_failed || sums.n_declined)) settle_failure(m);
    if (sums.n_failed && !verdict.is_void) verdict.culprit = find_culprit(m, precedence);
    m->tag = (m->tag + 1) % N_NOTICE_TAGS;
    m->n_heard = 0;
    m->knows_of_failure = m->announced = m->is_stopping = false;
    return verdict;
}
