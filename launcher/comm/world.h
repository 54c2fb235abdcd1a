/* The ranks of a job, and the few things that they do together outside a run. */
#pragma once

#include <stdatomic.h>

#include "base/context.h"

typedef struct Node Node;
typedef struct RemoteReader RemoteReader;
typedef struct Watch Watch;

/* `(World){.size = 1}` is a lone rank, which needs no MPI. */
typedef struct World {
    int rank, size;
    int comm;            /* MPI_Comm_c2f of our own communicator, with MPI_ERRORS_RETURN. */
    bool oversubscribed; /* This host runs more threads than it has cores, so waiting yields. */
    bool several_hosts;
    IntVec hosts;      /* By rank: the lowest rank on its host. Empty unless there are several. */
    atomic_bool *lost; /* See world_lose. NULL for a lone rank. */
    Watch *watch;      /* NULL for a lone rank, and without MPI_THREAD_MULTIPLE on every rank. */
    RemoteReader *reader; /* NULL for a lone rank. */
} World;

enum { DEFAULT_PEER_TIMEOUT = 60 };

typedef struct {
    double peer_timeout; /* In seconds; 0 for the default. Rank 0's holds for all. */
    /* Optional. Called on another thread when a peer has been silent for that long, just before the
     * world is lost. All ranks in touch get one message, and one of them `speaks` for them. */
    void (*on_silence)(const char *message, bool speaks);
} WorldOptions;

/* Collective over `comm`, an MPI_Comm_c2f. Refuses ranks that run another build of meshc. Until it
 * returns, nothing notices a silent peer. `a` must outlive world_close. */
Status world_open(Arena *a, int comm, const WorldOptions *options, World *w);

/* Collective, unless the world is lost. Leaves a lone rank. */
Status world_close(Ctx *cx, World *w);

/* Records that this rank can no longer agree with the others, so that the job must be aborted. */
static inline void world_lose(const World *w) {
    if (w->lost) *w->lost = true;
}

/* Every wait must end when this holds, and no call to MPI may follow. */
static inline bool world_is_lost(const World *w) { return w->lost && *w->lost; }

/* Loses the world, since rank 0 has sent a `what` that is out of bounds. Returns STATUS_FAILED. */
Status world_refuse_damaged(Ctx *cx, const World *w, const char *what);

/* For a world that is lost. Returns STATUS_FAILED, and names the silent peer if there was one. */
Status world_loss(Ctx *cx, const World *w);

enum { ANY_PEER = -1 };

/* Says that a poll has just found this rank waiting for `peer`, at `node` if in a run. That peer is
 * then watched, and the node named if it is silent. Cheap, and keeps no pointer. */
void world_await(const World *w, int peer, const Node *node);

/* Collective. Gives the MPI_Comm_c2f of a new communicator like the world's. */
Status world_duplicate(Ctx *cx, const World *w, int *comm);

/* Adds this rank to a bare "out of memory" in cx->message, from code that knows of no ranks. */
void world_name_rank(Ctx *cx, const World *w);

/* Collective. Returns STATUS_OK if every rank passed that; else, on every rank, the status of
 * the lowest rank that failed, with its message in cx->message, and its host if that matters. */
Status world_agree(Ctx *cx, const World *w, Status status);

/* Collective. Replaces the number with the least that any rank has. */
Status world_least(Ctx *cx, const World *w, int *number);

/* Collective. Replaces the number with the sum of all ranks', modulo 2^64. */
Status world_sum(Ctx *cx, const World *w, uint64_t *number);

/* Collective. Rank 0 gets each rank's `bytes`, which are few, one after another in `all`. */
Status world_gather(Ctx *cx, const World *w, const void *own, int bytes, void *all);

/* ctx_guard for a `body` that is itself collective. A jump out of it leaves the other ranks
 * waiting, and so loses the world. */
Status world_guard(Ctx *cx, const World *w, Status (*body)(Ctx *, void *), void *argument);

/* Collective. Runs this rank's `body` under a guard, then agrees on the status. */
Status world_together(Ctx *cx, const World *w, Status (*body)(Ctx *, void *), void *argument);

/* Collective. Overwrites `data` on the other ranks with rank 0's. */
Status world_share(Ctx *cx, const World *w, void *data, size_t bytes);

/* Collective. Rank 0's bytes, copied into `a` on the other ranks. */
Status world_broadcast(Arena *a, const World *w, const void **data, size_t *bytes);

/* Collective. Replaces the list with a copy, in `a`, of rank 0's. */
Status world_share_texts(Arena *a, const World *w, StringVec *texts);
