/* Runs the DMA, semaphores and barriers of manual regions. Only the messenger's thread calls this,
 * and nothing here blocks. */
#pragma once

#include "launcher/comm/messenger.h"

typedef struct Devices Devices;

/* Collective among the devices of each region that communicates. It ends with `a`. */
Status devices_open(Arena *a, const World *w, const RankProgram *program, const Memory *memory,
                    Messenger *messenger, bool synchronous_sends, Devices **out);

typedef enum { OUTCOME_BLOCKED, OUTCOME_DONE, OUTCOME_FAILED /* And done. */ } Outcome;

/* Tries a STEP_MANUAL, STEP_DEVICE or STEP_LEAVE. Once the run has `failed`, ops do nothing, and
 * a region only drains what is under way. `error` has JOB_ERROR_BYTES. */
Outcome devices_try(Devices *d, const Step *step, bool failed, char *error);

/* Takes in what other devices have sent, if the rank is in a region that communicates. Returns
 * whether it is. */
bool devices_poll(Devices *d);
