/* Notices a rank that has stopped, or that cannot be reached, which MPI itself does not. */
#pragma once

#include "launcher/comm/world.h"

enum { HOST_NAME_BYTES = 64 };

typedef struct {
    char text[HOST_NAME_BYTES];
} HostName;

/* Starts a thread that has the communicator `comm` to itself. Borrows `hosts`, by rank. If the
 * watch has not ended when `a` does, it is abandoned, and the others find this rank silent. */
Status watch_start(Arena *a, const World *w, int comm, const HostName *hosts,
                   const WorldOptions *options, Watch **out);

/* Collective, once all ranks have come this far. Afterwards the world may be lost. */
void watch_end(Watch *watch);

/* See world_await. */
void watch_await(Watch *watch, int peer, const Node *node);

/* What happened, if it was the watch that gave the world up. Else NULL. */
const char *watch_verdict(const Watch *watch);

/* The rank that such a verdict blames, or -1 for any other text. */
int watch_silent_rank(const char *verdict);
