/* Runs a rank's strands on its threads. */
#pragma once

#include "launcher/run/devices.h"
#include "launcher/run/record.h"

typedef struct Engine Engine;

Engine *engine_new(Arena *a, const World *w, const RankProgram *program, const Memory *memory,
                   Messenger *messenger, Devices *devices, int threads);

/* The data error that this rank met first. */
typedef struct {
    const Node *node; /* NULL if there was none. */
    bool secondary;   /* Another rank had failed already, so the data may have been garbage. */
    char cause[JOB_ERROR_BYTES];
} Failure;

/* Begins a run. `record` is optional, with room for MAX_EVENTS_PER_RANK events and one RankTimes.
 */
void engine_start(Engine *e, bool alone, Record *record);

/* For a run that is not `alone`: starts and tests its messages, and returns whether any moved. */
bool engine_exchange(Engine *e);

/* Runs steps, on the calling thread and OpenMP's; false if none can be run just now. After a
 * failure on any rank it skips the kernels, but completes the transfers. A run that is `alone` goes
 * on to its end. Another pauses whenever it must wait, and between blocks once its turn is over. */
bool engine_advance(Engine *e);

/* Between turns: whether the run is sure to touch the pool of pages no more. */
bool engine_is_past_pages(const Engine *e);

/* A run ends early only if the messenger breaks. */
bool engine_has_ended(const Engine *e);

const Failure *engine_failure(const Engine *e);
