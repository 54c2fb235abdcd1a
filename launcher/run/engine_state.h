/* What the files of the engine share. Others see only engine.h. What every kernel needs is inline.
 */
#pragma once

#include <stdatomic.h>

#include "launcher/comm/backoff.h"
#include "launcher/run/engine.h"
#include "launcher/run/parallel_job.h"

typedef struct Strand {
    atomic_llong n_claims; /* On the kernel's blocks. Those up to their number get one. */
    char padding[CACHE_LINE];

    Stretch *stretches;    /* By thread. */
    int64_t blocks_before; /* In the strand's earlier kernels. */

    const Step *step;
    int next_await, next_kernel;
    const Kernel *kernel; /* NULL unless it is among those that are computing. */
    int place;            /* Among them. */
    void **data;
    int n_workers;
    struct Strand *next_sleeper;
    struct Strand *parent;
    int children_left;
    double blocked_since;
    bool may_go_on; /* At a counted loop: what call_mpi has found. */
} Strand;

typedef struct {
    Strand **at;
    int n;
} StrandList;

/* Of a step that others await. */
typedef struct {
    int64_t done_in;  /* The round of its STEP_PARALLEL in which it last ended. */
    Strand *sleepers; /* Until it ends in this round. */
} Milestone;

struct Engine {
    const World *world;
    const RankProgram *program;
    const Memory *memory;
    Messenger *messenger;
    Devices *devices;
    int threads;
    Strand *strands;
    Record *record;
    double start;
    bool alone;
    double turn_ends;
    StrandList served; /* Thread 0's own: strands at a step that needs MPI. */
    unsigned n_idle_tests;

    /* Idle threads watch these. */
    char padding_before[CACHE_LINE];
    atomic_bool wakes_workers; /* A block is free, or the threads are to leave. */
    atomic_bool stalled;       /* The run is not alone, and no strand is at a kernel. */
    atomic_bool calling;       /* `callers` is not empty. */
    atomic_bool pausing;       /* The turn is over. */
    atomic_bool failed, own_failure;
    char padding_after[CACHE_LINE];

    atomic_bool locked;
    StrandList computing, callers;
    StrandList movable;    /* Empty whenever the lock is free. */
    Milestone *milestones; /* By step id. */
    int64_t *trips;        /* By counted loop: those started since it was entered. */
    int64_t *round;        /* By the id of a STEP_PARALLEL. */
    bool finished;
    Failure failure;
    atomic_int n_events;
};

static inline void lock(Engine *e) {
    if (e->threads == 1) return;
    Backoff waiting = {.shares_core = e->world->oversubscribed};
    while (atomic_load_explicit(&e->locked, memory_order_relaxed) ||
           atomic_exchange_explicit(&e->locked, true, memory_order_acquire))
        backoff(&waiting);
}

static inline bool has_free_block(Strand *s) {
    return s->kernel &&
           atomic_load_explicit(&s->n_claims, memory_order_relaxed) < s->kernel->job.n_blocks;
}

static inline bool is_set(atomic_bool *flag) {
    return atomic_load_explicit(flag, memory_order_relaxed);
}

static inline void set_flag(atomic_bool *flag, bool value) {
    if (is_set(flag) != value) atomic_store_explicit(flag, value, memory_order_relaxed);
}

static inline void unlock(Engine *e) {
    bool wake = e->finished || is_set(&e->pausing);
    set_flag(&e->stalled, !e->alone && e->computing.n == 0);
    for (int i = 0; !wake && i < e->computing.n; i++) wake = has_free_block(e->computing.at[i]);
    set_flag(&e->wakes_workers, wake);
    set_flag(&e->calling, e->callers.n > 0);
    atomic_store_explicit(&e->locked, false, memory_order_release);
}

static inline double clock_if_recording(const Engine *e) {
    return e->record ? now_seconds() - e->start : 0;
}

static inline void record_event(Engine *e, Event event) {
    int index = atomic_fetch_add(&e->n_events, 1);
    event.rank = e->program->rank;
    if (index < MAX_EVENTS_PER_RANK)
        e->record->events[index] = event;
    else
        atomic_store(&e->n_events, MAX_EVENTS_PER_RANK + 1);
}

static inline void go_to(Strand *s, const Step *step) {
    s->step = step;
    s->next_await = s->next_kernel = 0;
}

static inline void find_operands(const Engine *e, const Kernel *kernel, void **data) {
    for (int i = 0; i < kernel->n_operands; i++)
        data[i] = memory_at(e->memory, kernel->operands[i]);
}

static inline bool has_trips_left(const Engine *e, const Step *step) {
    return (step->owner ? e->trips[step->count->loop] : 0) < step->count->trips;
}

/* ---- engine_strands.c. All under the lock. */

/* Moves the strand on, and those that it starts or wakes, until each has a kernel to run, needs
 * MPI, must wait or has ended. */
void strand_advance(Engine *e, Strand *s);

/* The same, once its kernel's last block has run, or once its step's call to MPI is done. */
void strand_end_kernel(Engine *e, Strand *s);
void strand_end_call(Engine *e, Strand *s);

/* ---- engine_calls.c. All outside the lock. */

/* For any thread. Only the first failure of a run is kept. */
void engine_fail(Engine *e, const Node *node, const char *cause);

/* For thread 0: tells the other ranks of that failure, once. */
void engine_announce_failure(Engine *e);

/* For thread 0: takes each strand that needs MPI as far as it goes. Returns whether any moved. */
bool engine_serve(Engine *e);
