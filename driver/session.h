/* A model that is kept ready to run on the ranks of a job.
 *
 * Rank 0 alone has the model and the inputs, and compiles. It sends the lowered program to the
 * others, and each rank then loads its own part. After a collective call all ranks have the same
 * status, and after a failure the same message, unless world_is_lost. */
#pragma once

#include "driver/model.h"
#include "launcher/executor.h"

typedef struct Session Session;

/* Not collective. Borrows the world, and the model, which is NULL except on rank 0. The session
 * ends with `a`, which must be before MPI does. */
Session *session_new(Arena *a, const World *w, const Model *model, const ExecutorOptions *options);

/* Collective. Makes these the inputs of the runs that follow, and borrows them until the next
 * call; other ranks than 0 pass NULL. Lowers again, under the same split, if a shape or a value
 * that decides one has changed. */
Status session_prepare(Session *s, const NamedTensors *inputs);

/* Collective, after session_prepare has succeeded. Allocates nothing. */
Status session_run(Session *s);

/* The same, and rank 0 also gets what happened on every rank, until the next call. */
Status session_run_recorded(Session *s, Record *record);

/* On rank 0: the last run's results, until the next call on the session. */
const NamedTensors *session_outputs(const Session *s);

/* The prepared program. Other ranks than 0 know only `lowered`. */
const Compiled *session_compiled(const Session *s);

/* Until the next call of session_prepare. */
Executor *session_executor(const Session *s);
