/* A strand is a place in the program. It is not tied to a thread: where it cannot go on, it is set
 * aside, and whichever thread removes the obstacle moves it on.
 *
 * One OpenMP region lasts for the whole run, or for one turn if it shares the rank with other runs.
 * Its threads take blocks of whatever kernels the strands stand at, so forks and the ops inside
 * them share the threads, however many there are of each. Thread 0 alone calls MPI, and does so
 * between blocks too, which keeps transfers moving during computation. One lock guards the strands;
 * kernels and MPI run outside it. */
#include "launcher/run/engine.h"

#include <omp.h>
#include <stdatomic.h>

#include "launcher/comm/backoff.h"
#include "launcher/run/parallel_job.h"

/* A rank that waits for a message looks for notices of failure only this rarely, to see it sooner.
 */
enum { TESTS_PER_POLL = 16 };

/* An MPI call that found nothing to do returns sooner than this. */
static const double IDLE_CALL_SECONDS = 4e-6;

/* Long enough to hide the cost of changing runs, and too short to delay a request noticeably. */
static const double TURN_SECONDS = 1e-3;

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

static void lock(Engine *e) {
    if (e->threads == 1) return;
    Backoff waiting = {.shares_core = e->world->oversubscribed};
    while (atomic_load_explicit(&e->locked, memory_order_relaxed) ||
           atomic_exchange_explicit(&e->locked, true, memory_order_acquire))
        backoff(&waiting);
}

static bool has_free_block(Strand *s) {
    return s->kernel &&
           atomic_load_explicit(&s->n_claims, memory_order_relaxed) < s->kernel->job.n_blocks;
}

static bool is_set(atomic_bool *flag) { return atomic_load_explicit(flag, memory_order_relaxed); }

static void set_flag(atomic_bool *flag, bool value) {
    if (is_set(flag) != value) atomic_store_explicit(flag, value, memory_order_relaxed);
}

static void unlock(Engine *e) {
    bool wake = e->finished || is_set(&e->pausing);
    set_flag(&e->stalled, !e->alone && e->computing.n == 0);
    for (int i = 0; !wake && i < e->computing.n; i++) wake = has_free_block(e->computing.at[i]);
    set_flag(&e->wakes_workers, wake);
    set_flag(&e->calling, e->callers.n > 0);
    atomic_store_explicit(&e->locked, false, memory_order_release);
}

static double clock_if_recording(const Engine *e) {
    return e->record ? now_seconds() - e->start : 0;
}

static void record_event(Engine *e, Event event) {
    int index = atomic_fetch_add(&e->n_events, 1);
    event.rank = e->program->rank;
    if (index < MAX_EVENTS_PER_RANK)
        e->record->events[index] = event;
    else
        atomic_store(&e->n_events, MAX_EVENTS_PER_RANK + 1);
}

/* ---- Moving strands on. All under the lock. ---- */

static void add_strand(StrandList *list, Strand *s) { list->at[list->n++] = s; }

static void go_to(Strand *s, const Step *step) {
    s->step = step;
    s->next_await = s->next_kernel = 0;
}

static void complete(Engine *e, Strand *s, const Step *step) {
    if (step->awaited) {
        Milestone *m = &e->milestones[step->id];
        m->done_in = e->round[step->section->id];
        for (; m->sleepers; m->sleepers = m->sleepers->next_sleeper)
            add_strand(&e->movable, m->sleepers);
    }
    go_to(s, step->next);
}

/* Sets the strand aside, if its step awaits one that has not ended. */
static bool falls_asleep(Engine *e, Strand *s) {
    for (const Step *step = s->step; s->next_await < step->awaits.n; s->next_await++) {
        Milestone *m = &e->milestones[step->awaits.at[s->next_await]->id];
        if (m->done_in == e->round[step->section->id]) continue;
        s->next_sleeper = m->sleepers;
        m->sleepers = s;
        return true;
    }
    return false;
}

static void find_operands(const Engine *e, const Kernel *kernel, void **data) {
    for (int i = 0; i < kernel->n_operands; i++)
        data[i] = memory_at(e->memory, kernel->operands[i]);
}

static void start_kernel(Engine *e, Strand *s) {
    s->kernel = &s->step->kernels.at[s->next_kernel++];
    find_operands(e, s->kernel, s->data);
    atomic_store_explicit(&s->n_claims, 0, memory_order_relaxed);
    s->place = e->computing.n;
    add_strand(&e->computing, s);
}

static void end_kernel(Engine *e, Strand *s) {
    Strand *last = e->computing.at[s->place] = e->computing.at[--e->computing.n];
    last->place = s->place;
    s->blocks_before += s->kernel->job.n_blocks;
    s->kernel = NULL;
}

static void start_strands(Engine *e, Strand *parent) {
    const Step *step = parent->step;
    e->round[step->id]++;
    parent->children_left = step->children.n;
    for (int i = step->children.n - 1; i >= 0; i--) {
        Strand *child = &e->strands[step->strand + i];
        child->parent = parent;
        go_to(child, step->children.at[i]);
        add_strand(&e->movable, child);
    }
}

static void end_strand(Engine *e, const Strand *s) {
    if (!s->parent) e->finished = true;
    if (!s->parent || --s->parent->children_left) return;
    complete(e, s->parent, s->parent->step);
    add_strand(&e->movable, s->parent);
}

/* In a manual region each device decides for itself, so a failure has to end its loops here. */
static bool holds(Engine *e, const Step *step) {
    return !(step->region && is_set(&e->failed)) && *memory_at(e->memory, step->condition) != 0;
}

static bool has_trips_left(const Engine *e, const Step *step) {
    return (step->owner ? e->trips[step->count->loop] : 0) < step->count->trips;
}

/* At a `while`, or at the end of its body. */
static bool starts_trip(Engine *e, const Strand *s) {
    const Step *step = s->step;
    if (!step->count) return holds(e, step);
    if (!has_trips_left(e, step) || (e->world->size > 1 ? !s->may_go_on : is_set(&e->failed)))
        return false;
    e->trips[step->count->loop] = step->owner ? e->trips[step->count->loop] + 1 : 1;
    return true;
}

static void decide(Engine *e, const Step *step) {
    *memory_at(e->memory, step->decision) = (char)(!is_set(&e->failed) && holds(e, step));
}

static bool needs_mpi(const Engine *e, const Step *step) {
    if (step->kind == STEP_DECIDE || step->count) return e->world->size > 1;
    if (step->kind >= STEP_MANUAL) return true;
    return (step->request ? step->request : step)->messages.n > 0;
}

static void swap_addresses(const Engine *e, const Step *step) {
    for (int i = 0; i < step->swaps.n; i++) {
        Buffer *const *pair = step->swaps.at[i].buffers;
        char **addresses = e->memory->addresses, *first = addresses[pair[0]->id];
        addresses[pair[0]->id] = addresses[pair[1]->id];
        addresses[pair[1]->id] = first;
    }
}

/* Does what the step's kind says, once its kernels have run. */
static void act(Engine *e, Strand *s) {
    const Step *step = s->step, *control = step->owner ? step->owner : step;
    if (step->kind == STEP_DECIDE) decide(e, step);
    if (step->kind == STEP_IF)
        go_to(s, step->children.at[!holds(e, step)]);
    else if (step->kind == STEP_MANUAL || (control->kind == STEP_WHILE && starts_trip(e, s)))
        go_to(s, control->children.at[0]);
    else
        complete(e, s, control);
    swap_addresses(e, step);
}

/* Until it has a kernel to run, or must wait. A loop without kernels runs here to its end. */
static void advance_one(Engine *e, Strand *s) {
    for (; s->step; act(e, s)) {
        if (falls_asleep(e, s)) return;
        if (s->next_kernel < s->step->kernels.n && !is_set(&e->failed))
            start_kernel(e, s);
        else if (needs_mpi(e, s->step))
            add_strand(&e->callers, s);
        else if (s->step->kind == STEP_PARALLEL)
            start_strands(e, s);
        else
            continue;
        return;
    }
    end_strand(e, s);
}

static void advance(Engine *e, Strand *s) {
    advance_one(e, s);
    while (e->movable.n) advance_one(e, e->movable.at[--e->movable.n]);
}

/* ---- Thread 0's calls to MPI. All outside the lock. ---- */

static void hear_failures(Engine *e) {
    bool heard = messenger_poll(e->messenger);
    if (heard) atomic_store(&e->failed, true);
}

static void announce_own_failure(Engine *e) {
    if (!is_set(&e->own_failure) || !atomic_exchange(&e->own_failure, false)) return;
    e->failure.secondary = messenger_poll(e->messenger);
    messenger_announce_failure(e->messenger);
}

static void record_messages(Engine *e, const Strand *s, double start) {
    const Step *step = s->step, *request = step->request ? step->request : step;
    EventKind kind = step->request ? EVENT_WAIT : step->kind == STEP_SEND ? EVENT_SEND : EVENT_RECV;
    double end = clock_if_recording(e);
    for (int i = 0; i < request->messages.n; i++)
        record_event(e, (Event){kind, .order = request->node->order, request->messages.at[i].peer,
                                step->request ? s->blocked_since : start, end});
}

static void fail(Engine *e, const Node *node, const char *cause) {
    lock(e);
    if (!e->failure.node) {
        e->failure.node = node;
        memcpy(e->failure.cause, cause, JOB_ERROR_BYTES);
        atomic_store(&e->failed, true);
        atomic_store(&e->own_failure, true);
    }
    unlock(e);
}

static bool try_device_step(Engine *e, const Step *step) {
    char error[JOB_ERROR_BYTES];
    Outcome outcome = devices_try(e->devices, step, is_set(&e->failed), error);
    if (outcome == OUTCOME_FAILED) fail(e, step->node, error);
    if (outcome == OUTCOME_BLOCKED) {
        world_await(e->world, ANY_PEER, step->node);
        hear_failures(e);
    }
    return outcome != OUTCOME_BLOCKED;
}

/* False while a failed run's ranks have yet to agree where the loop ends. */
static bool ask_for_trip(Engine *e, Strand *s) {
    const LoopCount *count = s->step->count;
    if (!has_trips_left(e, s->step)) return true;
    announce_own_failure(e);
    hear_failures(e);
    TripAnswer answer = count->communicates  ? messenger_start_trip(e->messenger, count->loop)
                        : is_set(&e->failed) ? TRIP_STOP
                                             : TRIP_GO;
    s->may_go_on = answer == TRIP_GO;
    return answer != TRIP_NOT_KNOWN_YET;
}

/* Returns whether the strand's step is done. */
static bool call_mpi(Engine *e, Strand *s) {
    double start = clock_if_recording(e);
    const Step *step = s->step;
    bool done = step->count ? ask_for_trip(e, s)
                : step->kind >= STEP_MANUAL
                    ? try_device_step(e, step)
                    : step->kind != STEP_WAIT || messenger_test(e->messenger, step->request);
    /* The rank that this one waits for may be waiting for it to hear of a failure. */
    if (step->kind == STEP_DECIDE || (!done && ++e->n_idle_tests % TESTS_PER_POLL == 0))
        hear_failures(e);
    if (messenger_knows_of_failure(e->messenger)) atomic_store(&e->failed, true);
    if (step->messages.n) {
        announce_own_failure(e);
        messenger_start(e->messenger, step);
    }
    if (!e->record) return done;
    double took = clock_if_recording(e) - start;
    if (done || took > IDLE_CALL_SECONDS) e->record->times->transfer += took;
    if (done) record_messages(e, s, start);
    return done;
}

static void take_callers(Engine *e) {
    for (; e->callers.n; e->callers.n--) {
        Strand *s = e->served.at[e->served.n++] = e->callers.at[e->callers.n - 1];
        s->blocked_since = clock_if_recording(e);
    }
}

/* Takes each strand that needs MPI as far as it goes. Returns whether any moved. */
static bool serve(Engine *e) {
    announce_own_failure(e);
    /* A device may wait without blocking, in a loop that reads a semaphore. */
    if (devices_poll(e->devices) && ++e->n_idle_tests % TESTS_PER_POLL == 0) hear_failures(e);
    if (is_set(&e->calling)) {
        lock(e);
        take_callers(e);
        unlock(e);
    }
    if (e->served.n == 0 && (!e->alone || messenger_is_busy(e->messenger))) {
        double start = clock_if_recording(e);
        hear_failures(e);
        if (e->record) e->record->times->transfer += clock_if_recording(e) - start;
    }
    bool moved = false;
    for (int i = 0; i < e->served.n;) {
        Strand *s = e->served.at[i];
        bool was_device_op = s->step->kind == STEP_DEVICE;
        bool done = call_mpi(e, s), broken = messenger_is_broken(e->messenger);
        if (!done && !broken) {
            i++;
            continue;
        }
        e->served.at[i] = e->served.at[--e->served.n];
        lock(e);
        e->finished |= broken;
        if (!broken) act(e, s), advance(e, s), take_callers(e);
        unlock(e);
        moved = true;
        if (was_device_op) break; /* Else a loop of only device ops would never poll. */
    }
    return moved;
}

/* ---- The threads. ---- */

/* A thread stays with its strand, whose data is in its cache; else it takes an unattended one. */
static Strand *pick(const Engine *e, Strand *previous) {
    if (previous && has_free_block(previous)) return previous;
    Strand *best = NULL;
    for (int i = 0; i < e->computing.n && !(best && best->n_workers == 0); i++) {
        Strand *s = e->computing.at[i];
        if (has_free_block(s) && (!best || s->n_workers < best->n_workers)) best = s;
    }
    return best;
}

/* Gives the number of blocks if none is left. */
static int64_t claim_block(const Engine *e, Strand *s, int thread) {
    const int64_t count = s->kernel->job.n_blocks;
    const int64_t claim = atomic_fetch_add_explicit(&s->n_claims, 1, memory_order_relaxed);
    if (claim >= count || count == 1 || e->threads == 1) return min_i64(claim, count);
    return take_block(s->stretches, e->threads, thread, s->blocks_before, count);
}

static bool turn_is_due(const Engine *e) { return !e->alone && now_seconds() > e->turn_ends; }

static void end_turn_if_due(Engine *e) {
    if ((is_set(&e->stalled) && !is_set(&e->calling)) || turn_is_due(e))
        set_flag(&e->pausing, true);
}

static void run_block(Engine *e, const Kernel *kernel, void *const *data, int64_t block,
                      int thread) {
    char error[JOB_ERROR_BYTES];
    Work work = {data, block, memory_scratch(e->memory, thread), error};
    double start = clock_if_recording(e);
    if (!is_set(&e->failed) && !kernel->job.run(kernel->job.params, &work))
        fail(e, kernel->node, error);
    if (thread != 0) return;
    if (e->record) e->record->times->compute += clock_if_recording(e) - start;
    serve(e);
    end_turn_if_due(e);
}

static void record_kernel(Engine *e, const Kernel *kernel, int thread, double start) {
    if (e->record)
        record_event(e, (Event){EVENT_KERNEL, 0, thread, kernel->node->order, -1, start,
                                clock_if_recording(e)});
}

/* The strand's next kernel, if it is one block and needs no lock: no step awaits or is awaited. */
static const Kernel *next_small_kernel(Strand *s) {
    const Step *step = s->step;
    if (s->next_kernel == step->kernels.n) {
        const Step *next = step->next;
        if (step->kind != STEP_COMPUTE || step->awaited || !next || next->awaits.n ||
            !next->kernels.n)
            return NULL;
        go_to(s, next);
    }
    const Kernel *kernel = &s->step->kernels.at[s->next_kernel];
    if (kernel->job.n_blocks > 1) return NULL;
    s->next_kernel++;
    return kernel;
}

static void run_blocks(Engine *e, Strand *s, int64_t block, int thread) {
    const Kernel *kernel = s->kernel;
    double start = clock_if_recording(e);
    for (; block < kernel->job.n_blocks; block = claim_block(e, s, thread)) {
        run_block(e, kernel, s->data, block, thread);
        if (is_set(&e->pausing)) break;
    }
    record_kernel(e, kernel, thread, start);
    /* No other thread can have joined a kernel of one block. So the strand is this thread's alone,
     * and a chain of small ops needs no lock. */
    while (kernel->job.n_blocks == 1 && !is_set(&e->pausing) && (kernel = next_small_kernel(s))) {
        start = clock_if_recording(e);
        find_operands(e, kernel, s->data);
        run_block(e, kernel, s->data, 0, thread);
        record_kernel(e, kernel, thread, start);
    }
}

static void idle(Engine *e, int thread) {
    Backoff waiting = {.shares_core = e->world->oversubscribed};
    while (!(thread == 0 && (serve(e) || is_set(&e->stalled) || turn_is_due(e))) &&
           !is_set(&e->wakes_workers))
        backoff(&waiting);
}

static void work(Engine *e, int thread) {
    Strand *s = NULL;
    lock(e);
    while (!e->finished && !is_set(&e->pausing)) {
        Strand *next = pick(e, s);
        if (!next) {
            unlock(e);
            idle(e, thread);
            lock(e);
            if (thread == 0) end_turn_if_due(e);
            continue;
        }
        s = next;
        s->n_workers++;
        int64_t block = claim_block(e, s, thread);
        unlock(e);
        run_blocks(e, s, block, thread);
        lock(e);
        if (--s->n_workers == 0 && !has_free_block(s)) end_kernel(e, s), advance(e, s);
    }
    unlock(e);
}

Engine *engine_new(Arena *a, const World *w, const RankProgram *program, const Memory *memory,
                   Messenger *messenger, Devices *devices, int threads) {
    Engine *e = NEW(a, Engine);
    int n = program->n_strands;
    *e = (Engine){w,
                  program,
                  memory,
                  messenger,
                  devices,
                  threads,
                  NEW_ARRAY(a, Strand, n),
                  .served = {NEW_ARRAY(a, Strand *, n)},
                  .computing = {NEW_ARRAY(a, Strand *, n)},
                  .callers = {NEW_ARRAY(a, Strand *, n)},
                  .movable = {NEW_ARRAY(a, Strand *, n)},
                  .milestones = NEW_ARRAY(a, Milestone, program->steps.n),
                  .round = NEW_ARRAY(a, int64_t, program->steps.n),
                  .trips = NEW_ARRAY(a, int64_t, program->n_counted_loops)};
    for (int i = 0; i < n; i++) {
        e->strands[i].data = NEW_ARRAY(a, void *, program->max_operands + CACHE_LINE / 8);
        e->strands[i].stretches = NEW_ARRAY(a, Stretch, threads);
    }
    return e;
}

void engine_start(Engine *e, bool alone, Record *record) {
    e->alone = alone;
    e->record = record;
    e->start = record ? now_seconds() : 0;
    e->finished = false;
    e->failure.node = NULL;
    atomic_store(&e->failed, messenger_knows_of_failure(e->messenger));
    atomic_store(&e->n_events, 0);
    go_to(&e->strands[0], e->program->first);
    lock(e);
    advance(e, &e->strands[0]);
    unlock(e);
}

static void take_turn(Engine *e) {
    e->turn_ends = e->alone ? 0 : now_seconds() + TURN_SECONDS;
    if (e->threads == 1) {
        work(e, 0);
    } else {
#pragma omp parallel num_threads(e->threads)
        work(e, omp_get_thread_num());
    }
    lock(e);
    set_flag(&e->pausing, false);
    unlock(e);
}

bool engine_exchange(Engine *e) { return !e->alone && serve(e); }

bool engine_advance(Engine *e) {
    bool has_work = !e->finished && (e->alone || is_set(&e->wakes_workers));
    if (has_work) take_turn(e);
    announce_own_failure(e);
    if (e->record) {
        e->record->truncated = e->n_events > MAX_EVENTS_PER_RANK;
        e->record->n_events = (int)min_i64(e->n_events, MAX_EVENTS_PER_RANK);
    }
    return has_work;
}

bool engine_is_past_pages(const Engine *e) {
    const Step *step = e->strands[0].step;
    return !e->program->page_bytes || e->finished ||
           (!step->scope && step->node->order > e->program->last_paged_order);
}

bool engine_has_ended(const Engine *e) { return e->finished; }

const Failure *engine_failure(const Engine *e) { return &e->failure; }
