/* The start and end of a process that is one rank of a job. These calls change the whole process:
 * its environment, its binding to cores, and the state of MPI. */
#pragma once

#include "launcher/process/share.h"
#include "launcher/process/task.h"

typedef struct {
    int threads;         /* 0 for the default. */
    double peer_timeout; /* Likewise. */
    /* When a rank is silent, this gets the message on one rank, and on another thread. The job then
     * ends with STATUS_FAILED, whatever its ranks are doing. */
    void (*report)(Ctx *cx);
} StartOptions;

/* Collective. Joins the launcher's job, or makes a lone world. */
Status world_start(Ctx *cx, const StartOptions *options, World *w, Share *share);

/* Binds the rank to its cores and their memory, so it must come before any use of OpenMP. */
void world_take_share(Arena *a, const World *w, const Share *share);

/* Collective. Also needed after world_start has failed. */
void world_stop(Ctx *cx, World *w);

/* Ends every rank, for when they cannot agree. Returns only in a lone world. */
void world_abort(const World *w, Status status);
