#include "launcher/world.h"

#include <mpi.h>
#include <sched.h>
#include <time.h>

#include "base/text.h"

enum { PIECE_BYTES = 1 << 30 }; /* MPI counts are ints. */

/* A wait longer than this is for a rank that compiles or reads files: no core should spin. */
static const double patience_seconds = 0.02;
static const struct timespec nap = {.tv_nsec = 100000};

/* Waits for the request, if the call that returned `code` started it. */
static Status complete(Ctx *cx, const World *w, int code, MPI_Request *request) {
    double start = MPI_Wtime();
    for (int done = 0; code == MPI_SUCCESS;) {
        code = MPI_Test(request, &done, MPI_STATUS_IGNORE);
        if (done && code == MPI_SUCCESS) return STATUS_OK;
        if (MPI_Wtime() - start > patience_seconds)
            nanosleep(&nap, NULL);
        else if (w->oversubscribed)
            sched_yield();
    }
    world_lose(w);
    char cause[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, cause, &length);
    return FAIL(cx, STATUS_FAILED, NO_LOC, "rank %d lost touch with the others: %s", w->rank,
                cause);
}

static Status broadcast_from(Ctx *cx, const World *w, int root, void *data, size_t bytes) {
    for (size_t done = 0; done < bytes; done += PIECE_BYTES) {
        int count = (int)min_i64((int64_t)(bytes - done), PIECE_BYTES);
        MPI_Request request;
        int code =
            MPI_Ibcast((char *)data + done, count, MPI_BYTE, root, MPI_Comm_f2c(w->comm), &request);
        TRY(complete(cx, w, code, &request));
    }
    return STATUS_OK;
}

/* What a rank says of its files or its memory is true of its own host alone. */
static void name_host(Ctx *cx, Status status) {
    char host[MPI_MAX_PROCESSOR_NAME] = "";
    int length;
    MPI_Get_processor_name(host, &length);
    ctx_fail(cx, status, NO_LOC, "%s (host %s)", cx->message, host);
}

Status world_agree(Ctx *cx, const World *w, Status status) {
    if (w->size == 1) return status;
    /* The smallest vote is that of the lowest rank that failed, and carries its status. */
    enum { STATUSES = STATUS_DIFFERS + 1 };
    int vote = (status == STATUS_OK ? w->size : w->rank) * STATUSES + (int)status;
    MPI_Request request;
    int code =
        MPI_Iallreduce(MPI_IN_PLACE, &vote, 1, MPI_INT, MPI_MIN, MPI_Comm_f2c(w->comm), &request);
    TRY(complete(cx, w, code, &request));
    if (vote / STATUSES == w->size) return STATUS_OK;
    if (vote / STATUSES == w->rank && w->rank != 0 && w->several_hosts) name_host(cx, status);
    TRY(broadcast_from(cx, w, vote / STATUSES, cx->message, sizeof cx->message));
    return (Status)(vote % STATUSES);
}

Status world_together(Ctx *cx, const World *w, Status (*body)(Ctx *, void *), void *argument) {
    return world_agree(cx, w, ctx_guard(cx, body, argument));
}

Status world_share(Ctx *cx, const World *w, void *data, size_t bytes) {
    return w->size == 1 ? STATUS_OK : broadcast_from(cx, w, 0, data, bytes);
}

Status world_broadcast(Arena *a, const World *w, const void **data, size_t *bytes) {
    if (w->size == 1) return STATUS_OK;
    Ctx *cx = a->cx;
    TRY(world_share(cx, w, bytes, sizeof *bytes));
    void *buffer = w->rank == 0 ? (void *)*data : arena_try_bulk(a, *bytes);
    Status room = STATUS_OK;
    if (w->rank != 0 && !buffer)
        room = FAIL(cx, STATUS_FAILED, NO_LOC, "rank %d is out of memory", w->rank);
    TRY(world_agree(cx, w, room));
    *data = buffer;
    return world_share(cx, w, buffer, *bytes);
}

Status world_move(Ctx *cx, const World *w, int from, int to, void *data, size_t bytes) {
    MPI_Comm comm = MPI_Comm_f2c(w->comm);
    for (size_t done = 0; done < bytes; done += PIECE_BYTES) {
        int count = (int)min_i64((int64_t)(bytes - done), PIECE_BYTES);
        char *piece = (char *)data + done;
        MPI_Request request;
        int code = w->rank == from ? MPI_Isend(piece, count, MPI_BYTE, to, 0, comm, &request)
                                   : MPI_Irecv(piece, count, MPI_BYTE, from, 0, comm, &request);
        TRY(complete(cx, w, code, &request));
    }
    return STATUS_OK;
}
