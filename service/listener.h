/* The socket that a service listens on. */
#pragma once

#include "base/context.h"

typedef struct {
    int socket; /* Closes with the arena, unless a taker has made it negative. */
    const char *url;
} Listener;

/* Port 0 is any free one. Refuses an address other than 127.0.0.1 and ::1 unless `guarded`. */
Status listener_open(Arena *a, const char *host, const char *port, bool guarded, Listener **out);
