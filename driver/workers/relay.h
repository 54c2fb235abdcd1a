/* Stands between a worker pool and its ranks, and carries the pool's requests from one job to the
 * next (launcher/process/survival.h). To the pool it is a rank 0 that outlives the loss of hosts.
 *
 * It keeps each request until its reply has come, and sends it again to the next job. A stream that
 * has given bytes cannot be repeated, and fails. To take a host back, it holds new requests, lets
 * the job finish the others, and ends it. */
#pragma once

#include "launcher/process/survival.h"

typedef enum {
    RELAY_RUNS,          /* A job is ready when it says so. */
    RELAY_UNLOADED_RUNS, /* Its first request loads it, so the pool's first is run again for that.
                          */
    RELAY_STREAMS,       /* A request without tensors only asks how things stand. */
} RelayKind;

/* In the process that the pool has started. Returns when the pool has shut the socket, or if the
 * ranks cannot start the first time. */
Status relay_run(Ctx *cx, const SurvivalOptions *options, RelayKind kind);
