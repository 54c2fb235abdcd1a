#include "driver/session/scheduler.h"

#include <math.h>

#include "launcher/comm/backoff.h"

bool scheduler_slot_is_taken(const Scheduler *s, int slot) {
    for (int i = 0; i < s->n_runs; i++)
        if (s->runs[i].slot == slot) return true;
    return false;
}

int scheduler_free_slot(const Scheduler *s, const LoadedProgram *program) {
    for (int slot = 0; slot < program->n_slots; slot++)
        if (!scheduler_slot_is_taken(s, slot)) return slot;
    return -1;
}

void scheduler_start(Scheduler *s, LoadedProgram *program, int slot, void *tag, Record *record) {
    bool alone = program->n_slots == 1 && s->n_runs == 0;
    executor_start(program->executor, slot, program->arguments, alone, record);
    s->runs[s->n_runs++] = (ActiveRun){.program = program, .slot = slot, .tag = tag};
}

/* Giving a later run a turn costs nothing if the earlier one has no more work on this rank, as in a
 * pipeline. But a run that exchanges messages at every layer would be delayed by a whole turn at
 * each exchange, and so would its peers. So once a run has been delayed, it spins through waits of
 * up to twice that delay instead of giving the rank up. */
static void note_turn(Scheduler *s, ActiveRun *run, double began) {
    run->last_turn = now_seconds();
    run->spin_budget = fmax(run->spin_budget, 2 * run->preemption_delay);
    run->preemption_delay = 0;
    for (ActiveRun *earlier = s->runs; earlier < run; earlier++)
        earlier->preemption_delay = fmax(earlier->preemption_delay, run->last_turn - began);
}

Advance scheduler_advance(Scheduler *s, ActiveRun *ended) {
    /* The messages of later runs go on, so that ranks which are ahead get their inputs. */
    for (int i = 1; i < s->n_runs; i++)
        executor_exchange(s->runs[i].program->executor, s->runs[i].slot);
    for (int i = 0; i < s->n_runs; i++) {
        ActiveRun *run = &s->runs[i];
        const bool may_share = run->program->n_slots > 1 || s->n_runs > 1;
        double now = may_share ? now_seconds() : 0;
        RunState state = executor_advance(run->program->executor, run->slot);
        if (state == RUN_HAD_TURN && may_share) note_turn(s, run, now);
        /* A run that is alone has just taken all its steps, and may have ended already. */
        if (state == RUN_HAD_TURN && !may_share)
            state = executor_advance(run->program->executor, run->slot);
        if (state == RUN_BLOCKED && now < run->last_turn + run->spin_budget) return RUNS_WAIT;
        if (state == RUN_BLOCKED && !executor_is_past_pages(run->program->executor, run->slot))
            return RUNS_WAIT;
        if (state == RUN_BLOCKED || state == RUN_ENDING || (state == RUN_ENDED && i > 0)) continue;
        if (state != RUN_ENDED) return RUNS_MOVED;
        *ended = *run;
        memmove(run, run + 1, (size_t)--s->n_runs * sizeof *run);
        return OLDEST_RUN_ENDED;
    }
    return RUNS_WAIT;
}
