/* Runs a rank's strands on its threads. */
#pragma once

#include "launcher/devices.h"
#include "launcher/record.h"

typedef struct Engine Engine;

Engine *engine_new(Arena *a, const World *w, const RankProgram *program, const Memory *memory,
                   Messenger *messenger, Devices *devices, int threads);

/* The data error that this rank met first. */
typedef struct {
    const Node *node; /* NULL if there was none. */
    bool secondary;   /* Another rank had failed already, so the data may have been garbage. */
    char cause[JOB_ERROR_BYTES];
} Failure;

/* Runs every step, on the calling thread and OpenMP's. After a failure on any rank it skips the
 * kernels, but completes the transfers. It returns early only if the messenger breaks.
 * `record` is optional, with room for MAX_EVENTS_PER_RANK events and one RankTimes. */
const Failure *engine_run(Engine *e, Record *record);
