/* How the ranks on a host divide its cores and memory. Changes nothing in the process. */
#pragma once

#include <sched.h>

#include "launcher/comm/world.h"
#include "mesh/config.h"

/* What one rank may use of its host. It depends on nothing that varies from one job to the next. */
typedef struct {
    int threads;
    bool threads_are_stated;
    int cores; /* It can keep so many threads running. */
    /* Its part of the host's memory. `memory` leaves out nodes that it may not use, and is rounded
     * down, so that like hosts give one number. */
    int64_t memory, memory_at_most;
    int64_t memory_limit; /* As the user states it, once the job is settled; 0 for none. */
    cpu_set_t slice;      /* Cores to bind it to. Empty if it stays as it is. */
    int node; /* The system's number for its NUMA domain's memory; -1 if it spans several. */
} Share;

/* Collective. `threads` is 0 for the default. Without `may_bind`, the rank gets no slice. Sets
 * whether the world is oversubscribed. */
Share share_of_host(Arena *a, World *w, int threads, bool may_bind);

/* What OMP_NUM_THREADS asks for, else each rank's part of our cores if `n_ranks` were to run on
 * this host. */
int default_threads(Arena *a, int n_ranks);

/* One for each NUMA domain in which we may run, as far as our cgroups grant each a core. */
int default_ranks_of_host(Arena *a);
