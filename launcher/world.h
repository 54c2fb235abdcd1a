/* The ranks of a job, and the few things that they do together outside a run. */
#pragma once

#include "base/context.h"

/* `(World){.size = 1}` is a lone rank, which needs no MPI. */
typedef struct World {
    int rank, size;
    int comm;            /* MPI_Comm_c2f of our own communicator, with MPI_ERRORS_RETURN. */
    bool oversubscribed; /* This host runs more threads than it has cores, so waiting yields. */
    bool several_hosts;
    bool *lost; /* See world_lose. NULL for a lone rank. */
} World;

/* Records that this rank can no longer agree with the others, so that the job must be aborted. */
static inline void world_lose(const World *w) {
    if (w->lost) *w->lost = true;
}

static inline bool world_is_lost(const World *w) { return w->lost && *w->lost; }

/* Collective. Returns STATUS_OK if every rank passed that; else, on every rank, the status of
 * the lowest rank that failed, with its message in cx->message, and its host if that matters. */
Status world_agree(Ctx *cx, const World *w, Status status);

/* Collective. Runs this rank's `body` under a guard, then agrees on the status. */
Status world_together(Ctx *cx, const World *w, Status (*body)(Ctx *, void *), void *argument);

/* Collective. Overwrites `data` on the other ranks with rank 0's. */
Status world_share(Ctx *cx, const World *w, void *data, size_t bytes);

/* Collective. Rank 0's bytes, copied into `a` on the other ranks. */
Status world_broadcast(Arena *a, const World *w, const void **data, size_t *bytes);

/* For the ranks `from` and `to` alone: overwrites the second one's `data` with the first one's. */
Status world_move(Ctx *cx, const World *w, int from, int to, void *data, size_t bytes);
