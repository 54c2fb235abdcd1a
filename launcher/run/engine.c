/* A strand is a place in the program. It is not tied to a thread: where it cannot go on, it is set
 * aside, and whichever thread removes the obstacle moves it on.
 *
 * One OpenMP region lasts for the whole run, or for one turn if it shares the rank with other runs.
 * Its threads take blocks of whatever kernels the strands stand at, so forks and the ops inside
 * them share the threads, however many there are of each. Thread 0 alone calls MPI, and does so
 * between blocks too, which keeps transfers moving during computation. One lock guards the strands;
 * kernels and MPI run outside it. */
#include <omp.h>

#include "bind/manual.h"
#include "launcher/run/engine_state.h"

/* Long enough to hide the cost of changing runs, and too short to delay a request noticeably. */
static const double TURN_SECONDS = 1e-3;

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
        engine_fail(e, kernel->node, error);
    if (thread != 0) return;
    if (e->record) e->record->times->compute += clock_if_recording(e) - start;
    engine_serve(e);
    end_turn_if_due(e);
}

/* The ops of a manual region have no order of their own, so they count as the region. */
static void record_kernel(Engine *e, const Strand *s, const Kernel *kernel, int thread,
                          double start) {
    if (!e->record) return;
    const Node *node = s->step->region ? s->step->region->node : kernel->node;
    record_event(e,
                 (Event){EVENT_KERNEL, 0, thread, node->order, -1, start, clock_if_recording(e)});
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
    record_kernel(e, s, kernel, thread, start);
    /* No other thread can have joined a kernel of one block. So the strand is this thread's alone,
     * and a chain of small ops needs no lock. */
    while (kernel->job.n_blocks == 1 && !is_set(&e->pausing) && (kernel = next_small_kernel(s))) {
        start = clock_if_recording(e);
        find_operands(e, kernel, s->data);
        run_block(e, kernel, s->data, 0, thread);
        record_kernel(e, s, kernel, thread, start);
    }
}

static void idle(Engine *e, int thread) {
    Backoff waiting = {.shares_core = e->world->oversubscribed};
    while (!(thread == 0 && (engine_serve(e) || is_set(&e->stalled) || turn_is_due(e))) &&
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
        if (--s->n_workers == 0 && !has_free_block(s)) strand_end_kernel(e, s);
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
    strand_advance(e, &e->strands[0]);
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

bool engine_exchange(Engine *e) { return !e->alone && engine_serve(e); }

bool engine_advance(Engine *e) {
    bool has_work = !e->finished && (e->alone || is_set(&e->wakes_workers));
    if (has_work) take_turn(e);
    engine_announce_failure(e);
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
