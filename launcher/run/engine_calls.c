/* Thread 0's calls to MPI: for the strands that need them, and for news of a failure. */
#include "launcher/run/engine_state.h"

/* A rank that waits for a message looks for notices of failure only this rarely, to see it sooner.
 */
enum { TESTS_PER_POLL = 16 };

/* An MPI call that found nothing to do returns sooner than this. */
static const double IDLE_CALL_SECONDS = 4e-6;

void engine_fail(Engine *e, const Node *node, const char *cause) {
    lock(e);
    if (!e->failure.node) {
        e->failure.node = node;
        memcpy(e->failure.cause, cause, JOB_ERROR_BYTES);
        atomic_store(&e->failed, true);
        atomic_store(&e->own_failure, true);
    }
    unlock(e);
}

static void hear_failures(Engine *e) {
    bool heard = messenger_poll(e->messenger);
    if (heard) atomic_store(&e->failed, true);
}

void engine_announce_failure(Engine *e) {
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

static bool try_device_step(Engine *e, const Step *step) {
    char error[JOB_ERROR_BYTES];
    Outcome outcome = devices_try(e->devices, step, is_set(&e->failed), error);
    if (outcome == OUTCOME_FAILED) engine_fail(e, step->node, error);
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
    engine_announce_failure(e);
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
        engine_announce_failure(e);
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

bool engine_serve(Engine *e) {
    engine_announce_failure(e);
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
        if (!broken) strand_end_call(e, s), take_callers(e);
        unlock(e);
        moved = true;
        if (was_device_op) break; /* Else a loop of only device ops would never poll. */
    }
    return moved;
}
