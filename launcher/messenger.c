#include "launcher/messenger_mpi.h"

#include <limits.h>

#include "launcher/backoff.h"

enum { TAG_FAILURE = 1 }; /* On the control communicator. */

struct Messenger {
    Arena *arena;
    const World *world;
    bool synchronous_sends, broken;
    MPI_Comm data, control;

    const Memory *memory;
    int *first_message; /* By step id: where its messages start in the next two arrays. */
    Shape *shapes;
    MPI_Request *requests;
    int n_messages, n_open;
    VEC(MPI_Datatype) types;

    MPI_Request listening; /* For a notice of failure; polling it also moves everything else. */
    MPI_Request *notices;  /* By rank. */
    int n_heard;
    bool announced;
};

bool messenger_check(Messenger *m, int code, const Step *step) {
    if (code == MPI_SUCCESS || m->broken) return !m->broken;
    char text[MPI_MAX_ERROR_STRING];
    int length = 0;
    MPI_Error_string(code, text, &length);
    ctx_fail(m->arena->cx, STATUS_FAILED, step ? node_loc(step->node) : NO_LOC,
             "on rank %d: MPI failed: %.*s", m->world->rank, length, text);
    m->broken = true;
    return false;
}

static void listen_for_failure(Messenger *m) {
    messenger_check(
        m, MPI_Irecv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, TAG_FAILURE, m->control, &m->listening),
        NULL);
}

static void close_messenger(void *messenger) {
    Messenger *m = messenger;
    if (m->broken) return;
    for (int i = 0; i < m->types.n; i++) MPI_Type_free(&m->types.at[i]);
    MPI_Cancel(&m->listening);
    MPI_Wait(&m->listening, MPI_STATUS_IGNORE);
    MPI_Comm_free(&m->data);
    MPI_Comm_free(&m->control);
}

Status messenger_open(Arena *a, const World *w, bool synchronous_sends, Messenger **out) {
    Messenger *m = *out = NEW(a, Messenger);
    *m = (Messenger){a, w, synchronous_sends, .notices = NEW_ARRAY(a, MPI_Request, w->size)};
    if (w->size == 1) return STATUS_OK;
    MPI_Comm all = MPI_Comm_f2c(w->comm);
    if (messenger_check(m, MPI_Comm_dup(all, &m->data), NULL) &&
        messenger_check(m, MPI_Comm_dup(all, &m->control), NULL))
        listen_for_failure(m);
    arena_defer(a, close_messenger, m);
    return m->broken ? STATUS_FAILED : STATUS_OK;
}

/* Runs of bytes within vectors. A message is at most MAX_BOX_BYTES, so every count fits an int. */
Shape messenger_shape(Messenger *m, const View *elements) {
    View v = *elements;
    views_coalesce(&v, 1);
    int size = dtype_size(v.type.dtype), axis = v.type.rank - 1;
    Shape shape = {MPI_BYTE, v.strides[axis] == 1 ? (int)v.type.dims[axis--] * size : size};
    for (; axis >= 0 && !m->broken; axis--) {
        MPI_Datatype inner = shape.type;
        messenger_check(m,
                        MPI_Type_create_hvector((int)v.type.dims[axis], shape.count,
                                                v.strides[axis] * size, inner, &shape.type),
                        NULL);
        if (inner != MPI_BYTE) MPI_Type_free(&inner);
        shape.count = 1;
    }
    if (shape.type != MPI_BYTE && messenger_check(m, MPI_Type_commit(&shape.type), NULL))
        PUSH(m->arena, &m->types, shape.type);
    return shape;
}

Status messenger_prepare(Messenger *m, const RankProgram *program, const Memory *memory) {
    int total = 0;
    for (int id = 0; id < program->steps.n; id++) total += program->steps.at[id]->messages.n;
    m->memory = memory;
    m->first_message = NEW_ARRAY(m->arena, int, program->steps.n);
    m->shapes = NEW_ARRAY(m->arena, Shape, total);
    m->requests = NEW_ARRAY(m->arena, MPI_Request, total);
    for (int id = 0; id < program->steps.n; id++) {
        const Step *step = program->steps.at[id];
        m->first_message[id] = m->n_messages;
        for (int i = 0; i < step->messages.n; i++)
            m->shapes[m->n_messages++] = messenger_shape(m, step->messages.at[i].view);
    }
    return m->broken ? STATUS_FAILED : STATUS_OK;
}

void messenger_start(Messenger *m, const Step *step) {
    for (int i = 0, at = m->first_message[step->id]; i < step->messages.n; i++, at++) {
        const Message *message = &step->messages.at[i];
        void *data = memory_at(m->memory, message->start);
        Shape s = m->shapes[at];
        MPI_Request *request = &m->requests[at];
        int code =
            step->kind == STEP_RECV
                ? MPI_Irecv(data, s.count, s.type, message->peer, step->tag, m->data, request)
                : (m->synchronous_sends ? MPI_Issend : MPI_Isend)(
                      data, s.count, s.type, message->peer, step->tag, m->data, request);
        if (!messenger_check(m, code, step)) return;
    }
    m->n_open++;
}

bool messenger_test(Messenger *m, const Step *step) {
    int done = 0;
    MPI_Request *requests = &m->requests[m->first_message[step->id]];
    /* Unlike MPI_Testall, MPI_Test looks again after it has moved messages on. */
    int code = step->messages.n == 1
                   ? MPI_Test(requests, &done, MPI_STATUS_IGNORE)
                   : MPI_Testall(step->messages.n, requests, &done, MPI_STATUSES_IGNORE);
    if (!messenger_check(m, code, step)) return false;
    m->n_open -= done;
    return done;
}

bool messenger_is_busy(const Messenger *m) { return m->n_open > 0; }
bool messenger_is_broken(const Messenger *m) { return m->broken; }

bool messenger_poll(Messenger *m) {
    int heard = 0;
    if (m->world->size > 1 &&
        messenger_check(m, MPI_Test(&m->listening, &heard, MPI_STATUS_IGNORE), NULL) && heard) {
        m->n_heard++;
        listen_for_failure(m);
    }
    return m->n_heard > 0;
}

void messenger_announce_failure(Messenger *m) {
    for (int rank = 0; !m->announced && m->world->size > 1 && rank < m->world->size; rank++) {
        int peer = rank == m->world->rank ? MPI_PROC_NULL : rank;
        messenger_check(
            m, MPI_Isend(NULL, 0, MPI_BYTE, peer, TAG_FAILURE, m->control, &m->notices[rank]),
            NULL);
    }
    m->announced = true;
}

static void wait_for(Messenger *m, int n, MPI_Request *requests) {
    Backoff patience = {.shares_core = m->world->oversubscribed};
    for (int done = 0;
         messenger_check(m, MPI_Testall(n, requests, &done, MPI_STATUSES_IGNORE), NULL) && !done;)
        backoff(&patience);
}

static void reduce(Messenger *m, void *values, MPI_Datatype type, MPI_Op op) {
    MPI_Request request = MPI_REQUEST_NULL;
    if (messenger_check(m, MPI_Iallreduce(MPI_IN_PLACE, values, 1, type, op, m->control, &request),
                        NULL))
        wait_for(m, 1, &request);
}

void messenger_agree(Messenger *m, int precedence, int *culprit) {
    int n_failed = m->announced;
    *culprit = m->announced ? m->world->rank : -1;
    if (m->world->size > 1) reduce(m, &n_failed, MPI_INT, MPI_SUM);
    if (m->world->size > 1 && n_failed) {
        /* Every notice is taken now, so that none is left for the next run. */
        Backoff patience = {.shares_core = m->world->oversubscribed};
        for (; m->n_heard < n_failed - m->announced && !m->broken; backoff(&patience))
            messenger_poll(m);
        if (m->announced) wait_for(m, m->world->size, m->notices);
        int first[] = {m->announced ? precedence : INT_MAX, m->world->rank};
        reduce(m, first, MPI_2INT, MPI_MINLOC);
        *culprit = first[1];
    }
    m->n_heard = 0;
    m->announced = false;
}
