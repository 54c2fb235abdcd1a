/* How the ranks on a host divide its cores and memory. Changes nothing in the process. */
#pragma once

#include <sched.h>

#include "launcher/comm/world.h"
#include "mesh/config.h"

/* What one rank may use of its host. */
typedef struct {
    int threads;
    int64_t memory;
    cpu_set_t slice; /* Cores that it could have to itself. Empty if there are too few. */
} Share;

/* Collective. `threads` is 0 for the default. Sets whether the world is oversubscribed. */
Share share_of_host(Arena *a, World *w, int threads);

/* OMP_NUM_THREADS, else each rank's part of our cores if `n_ranks` were to run on this host. */
int default_threads(Arena *a, int n_ranks);
