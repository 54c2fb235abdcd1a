/* Control flow: moves strands from step to step. It runs no kernel, and calls no MPI. */
#include "launcher/run/engine_state.h"

static void add_strand(StrandList *list, Strand *s) { list->at[list->n++] = s; }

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

static void start_kernel(Engine *e, Strand *s) {
    s->kernel = &s->step->kernels.at[s->next_kernel++];
    find_operands(e, s->kernel, s->data);
    atomic_store_explicit(&s->n_claims, 0, memory_order_relaxed);
    s->place = e->computing.n;
    add_strand(&e->computing, s);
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

void strand_advance(Engine *e, Strand *s) {
    advance_one(e, s);
    while (e->movable.n) advance_one(e, e->movable.at[--e->movable.n]);
}

void strand_end_kernel(Engine *e, Strand *s) {
    Strand *last = e->computing.at[s->place] = e->computing.at[--e->computing.n];
    last->place = s->place;
    s->blocks_before += s->kernel->job.n_blocks;
    s->kernel = NULL;
    strand_advance(e, s);
}

void strand_end_call(Engine *e, Strand *s) {
    act(e, s);
    strand_advance(e, s);
}
