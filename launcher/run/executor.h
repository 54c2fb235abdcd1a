/* Runs one rank's bound programs, on OpenMP threads and MPI. */
#pragma once

#include "bind/program.h"
#include "kernels/paged/pages.h"
#include "launcher/comm/messenger.h"
#include "launcher/run/record.h"

typedef struct {
    int threads;
    const struct GemmTuning *tuning; /* Optional; for the Target that the program is bound for. */
    bool synchronous_sends; /* No send ends before its receive starts: exposes reliance on that. */
} ExecutorOptions;

/* What the programs of one session share: the store of weights, and the slots. A run slot has the
 * working memory and the communicators for one run at a time, of any of the programs. */
typedef struct Workspace Workspace;

enum { MAX_RUN_SLOTS = 16 };

/* Not collective. It ends with `a`, which must be after its executors and before MPI. */
Workspace *workspace_new(Arena *a, const World *w, const ExecutorOptions *options);

typedef struct Executor Executor;

/* Not collective. Keeps those of the program's weights that the workspace has already. The
 * executor ends with `a`. */
Executor *executor_new(Arena *a, Workspace *ws, const RankProgram *program);

/* How many slots, up to `wanted`, the rank could load it on and hold at most `limit` bytes. */
int executor_slots_that_fit(const Executor *e, int wanted, int64_t limit);

/* Of the constants that loading it would add to the store. */
int64_t executor_missing_bytes(const Executor *e);

/* Frees the working memory. All executors that were loaded must have ended. */
void workspace_shrink(Workspace *ws);

/* Collective, with no run under way. Makes the communicators for the first `n_slots` slots. */
Status executor_open(Executor *e, int n_slots);

/* Reads, folds and packs the weights that are missing, and makes room on as many of those slots as
 * this rank gets memory for, at least one. The ranks must agree on the status next, since rank 0
 * supplies tiles while it waits for that. */
Status executor_load(Executor *e, int *n_slots);

/* After loading a step program. The workspace's first makes the pool, from `share` of what `limit`
 * leaves. Sets how many pages this rank has room for. */
Status executor_attach_pages(Executor *e, int64_t limit, double share, int *n_pages);

/* What the workspace holds on this rank: all weights and run slots, and for each page that is used.
 */
int64_t executor_held_bytes(const Executor *e);
int64_t executor_page_bytes(const Executor *e);

/* Whether the load failed on the values of constants, such as positions beyond their table. */
bool executor_met_data_error(const Executor *e);

/* Begins a run, which is then advanced until it has ended; runs on other slots can go on while one
 * waits. On rank 0, `inputs` has one in-memory tensor per argument of the lowered @main, of its
 * type. With `alone`, no other run will want the threads, and one advance takes it to its end.
 * `record` is optional, and comes from record_begin. */
void executor_start(Executor *e, int slot, const Tensor *inputs, bool alone, Record *record);

/* Optional: this rank's vote on the slot's next run. */
void executor_vote(Executor *e, int slot, Vote vote);

typedef enum {
    RUN_BLOCKED,
    RUN_MOVED,    /* Its messages did. */
    RUN_HAD_TURN, /* On the threads. */
    RUN_ENDING,   /* It has no step left on this rank, and waits for the others to end. */
    RUN_ENDED,
} RunState;

RunState executor_advance(Executor *e, int slot);
void executor_exchange(Executor *e, int slot); /* Only as far as it gets without a kernel. */

/* After that: the share of that name, which lasts as long as the workspace; NULL if none. */
PageShare *executor_page_share(const Executor *e, const char *name);

/* Until this holds, no later run may be advanced, since it may read what this one writes. */
bool executor_is_past_pages(const Executor *e, int slot);

/* Collective: every rank finishes the runs in one order, and they agree on the status. A data
 * error, such as an index out of range, fails this run alone, with a message that names the node
 * and the rank. On rank 0, `outputs` gets one tensor per result, valid until the slot's next run or
 * the next load. Other ranks pass NULL. STATUS_DIFFERS, with no message, if the votes were against
 * the run. */
Status executor_finish(Executor *e, int slot, Tensor *outputs);

const RankProgram *executor_program(const Executor *e);

/* Where the rank's tile of a file lies, just before or after a run on the slot; NULL if it has
 * none.
 */
void *executor_file_tile(const Executor *e, int slot, const Node *tile);

/* On slot 0. That of a value holds from a run until the next load. */
void *executor_address(const Executor *e, Ref ref);
