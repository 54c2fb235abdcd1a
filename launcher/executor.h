/* Runs one rank's bound program, on OpenMP threads and MPI. */
#pragma once

#include "bind/program.h"
#include "launcher/record.h"

typedef struct Executor Executor;

typedef struct {
    int threads;
    const struct GemmTuning *tuning; /* Optional; for the Target that the program is bound for. */
    bool synchronous_sends; /* No send ends before its receive starts: exposes reliance on that. */
} ExecutorOptions;

/* Collective, and the ranks agree on the status. Allocates the rank's memory, and reads, folds
 * and packs its weights. The executor ends with `a`, which must be before MPI does. */
Status executor_load(Arena *a, const World *w, const RankProgram *program,
                     const ExecutorOptions *options, Executor **out);

/* Collective, and the ranks agree on the status. Allocates nothing. A data error, such as an
 * index out of range, fails this run alone, with a message that names the node and the rank.
 * On rank 0, `inputs` has one in-memory tensor per argument of the lowered @main, of its type, and
 * `outputs` gets one per result, valid until the next run. Other ranks pass NULL. */
Status executor_run(Executor *e, const Tensor *inputs, Tensor *outputs);

/* The same, and rank 0 also gets what happened on every rank, in `a`. */
Status executor_run_recorded(Executor *e, const Tensor *inputs, Tensor *outputs, Arena *a,
                             Record *record);

/* After a failure: MPI itself failed, so the ranks could not agree. The job must be aborted. */
bool executor_lost_peer(const Executor *e);

const RankProgram *executor_program(const Executor *e);
void *executor_address(const Executor *e, Ref ref);
