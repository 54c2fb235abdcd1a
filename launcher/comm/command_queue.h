/* The commands by which rank 0 tells the other ranks what to do next. They arrive in order, and
 * travel while the ranks compute. */
#pragma once

#include "launcher/comm/world.h"

typedef enum {
    COMMAND_LOAD,         /* The program that rank 0 has just compiled. */
    COMMAND_RUN,          /* Get a program and its state ready, and run it `runs` times. */
    COMMAND_GATHER_STATE, /* On rank 0. */
    COMMAND_END,          /* No more follow. */
} CommandKind;

enum { MAX_CALL_BYTES = 64 };

/* Small enough for MPI to send without waiting for the receiver. */
typedef struct {
    CommandKind kind;
    bool forgets_state; /* Before all else. */
    bool overlaps;      /* Of a load: the program gets several run slots. */
    bool has_failed;    /* Of the end: rank 0 has a status and a message to share. */

    /* Of a run: */
    bool carries, restarts, relinks, records, calls;
    bool may_repeat; /* It is a whole run of the model, and is given no state. */
    bool speculates; /* If it fails, rank 0 tries another program. */
    int program, slot;
    int64_t runs;
    bool is_first, is_last; /* With `batch`, a FileOrder (driver/session/file_runs.h). */
    int64_t batch;
    _Alignas(8) char call[MAX_CALL_BYTES];
} RankCommand;

typedef struct CommandQueue CommandQueue;

/* Collective, for several ranks. It ends with `a`, which must be after a COMMAND_END or the loss of
 * the world. */
Status command_queue_open(Arena *a, const World *w, CommandQueue **out);

/* On rank 0. If it `waits`, this and all earlier commands have left when it returns. */
Status command_queue_send(CommandQueue *q, const RankCommand *command, bool waits);

/* On the others. Unless it `waits`, the next command may not have arrived. */
Status command_queue_receive(CommandQueue *q, bool waits, RankCommand *out, bool *arrived);
