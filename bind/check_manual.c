/* Checks a manual region by playing it on every device, with just the small values that follow
 * from device ids and constants, computed by the region's own kernels.
 *
 * Counts only grow until their own device takes from them, so if one order of play meets every
 * wait, all do. ordering.c judges races, and coverage.c finds the buffers that need no clearing. */
#include <inttypes.h>

#include "bind/coverage.h"
#include "bind/ordering.h"
#include "ops/control/manual.h"

enum { MAX_TRACKED_BYTES = 32 << 10, MAX_LISTED_DEVICES = 8 };

/* In elementary operations: a few seconds. A step counts as STEP_EFFORT of them. */
enum { MAX_EFFORT = 1 << 30, STEP_EFFORT = 100 };

typedef struct {
    const Step *step; /* NULL once it has left the region. */
    char **addresses; /* By buffer id; NULL where the contents are not known. */
    char **memory;    /* Where they go once they are. */
    const Semaphore *awaited;
    int64_t wanted;
} Device;

typedef struct {
    Ctx *cx;
    Arena *arena;
    const RankProgram *program;
    const ManualRegion *region;
    Ordering *ordering;
    Device *devices; /* By position. */
    IntVec runnable;
    char **constants; /* By buffer id. */
    void **data, *scratch;
    int64_t effort;
    const char *doubt;
    Overwritten overwritten;

    /* Only during the first play: */
    const DmaVisitor *dmas;
    Coverage *coverage;
} Checker;

static bool is_known(const Device *d, Ref ref) {
    return !ref.buffer || d->addresses[ref.buffer->id];
}

static void *make_known(Checker *c, Device *d, Ref ref) {
    int id = ref.buffer->id;
    if (!d->memory[id]) {
        d->memory[id] = arena_try_bulk(c->arena, (size_t)ref.buffer->bytes);
        c->effort += ref.buffer->bytes; /* So that the limit bounds memory too. */
    }
    if (!d->memory[id]) ctx_escape(c->cx, FAIL(c->cx, STATUS_FAILED, NO_LOC, "out of memory"));
    d->addresses[id] = d->memory[id];
    return d->addresses[id] + ref.offset;
}

static void forget_results(Device *d, const Kernel *kernels, int n) {
    for (int k = 0; k < n; k++)
        for (int i = kernels[k].n_read; i < kernels[k].n_operands; i++)
            if (kernels[k].operands[i].buffer)
                d->addresses[kernels[k].operands[i].buffer->id] = NULL;
}

static Status refuse_on(const Checker *c, int position, const Node *n, const char *cause) {
    return REFUSE_NODE(c->cx, n, "on device %d: %s", c->region->mesh->devices[position], cause);
}

/* The kernels of one op: their results are known if all that they read is. */
static Status compute(Checker *c, int position, const Kernel *kernels, int n) {
    Device *d = &c->devices[position];
    for (int k = 0; k < n; k++) {
        const Kernel *kernel = &kernels[k];
        for (int i = 0; i < kernel->n_operands; i++) {
            Ref ref = kernel->operands[i];
            if (i < kernel->n_read ? !is_known(d, ref)
                                   : ref.buffer && ref.buffer->bytes > MAX_TRACKED_BYTES) {
                forget_results(d, kernels, n);
                return STATUS_OK;
            }
            c->data[i] = !ref.buffer          ? NULL
                         : i < kernel->n_read ? d->addresses[ref.buffer->id] + ref.offset
                                              : make_known(c, d, ref);
            c->effort += ref.buffer ? ref.buffer->bytes / 16 : 0;
        }
        char error[JOB_ERROR_BYTES];
        Work work = {.data = c->data, .scratch = c->scratch, .error = error};
        if (!job_run(&kernel->job, work)) return refuse_on(c, position, kernel->node, error);
    }
    return STATUS_OK;
}

static void give_up(Checker *c, const Node *n, const char *what) {
    c->doubt = arena_printf(&c->cx->arena, "%s at %s depends on data", what,
                            loc_text(c->arena, node_loc(n)));
}

static void add_signal(Checker *c, int by, Semaphore *s, int64_t amount, bool is_dma, Access *first,
                       Access *second) {
    ordering_signal(c->ordering, by, s, amount, is_dma, first, second);
    Device *owner = &c->devices[s->position];
    if (owner->awaited != s) return;
    owner->awaited = NULL;
    PUSH(c->arena, &c->runnable, s->position);
}

static Status play_device_op(Checker *c, int position, const Step *step) {
    Device *d = &c->devices[position];
    Ordering *o = c->ordering;
    const DeviceOp *op = step->device_op;
    for (int i = 0; i < step->refs.n && !c->doubt; i++)
        if (!is_known(d, step->refs.at[i])) give_up(c, step->node, "an index, amount or target");
    if (c->doubt) return STATUS_OK;
    DeviceOperands at;
    char error[JOB_ERROR_BYTES];
    if (!device_operands(c->region, op, position, d->addresses, &at, error))
        return refuse_on(c, position, step->node, error);
    if (op->result.buffer) d->addresses[op->result.buffer->id] = NULL;
    if (op->kind == DEVICE_NUMBER) *(int64_t *)make_known(c, d, op->result) = at.number;
    Semaphore *s =
        op->semaphore.base ? ordering_semaphore(o, at.target, &op->semaphore, at.semaphore) : NULL;
    if (s && op->kind == DEVICE_WAIT && s->count < at.amount) {
        d->awaited = s;
        d->wanted = at.amount;
        return STATUS_OK;
    }
    ordering_tick(o, position, step->node);
    bool is_dma = op->kind == DEVICE_DMA;
    const int *devices = c->region->mesh->devices;
    if (is_dma && c->dmas)
        c->dmas->visit(c->dmas->user, step->node, devices[position], devices[at.target], at.amount);
    if (c->coverage) {
        coverage_access(c->coverage, position, &op->from, at.from, false);
        coverage_access(c->coverage, at.target, &op->to, at.to, true);
    }
    Access *read = op->from.base
                       ? ordering_access(o, position, position, &op->from, at.from, false, is_dma)
                       : NULL;
    Access *write =
        op->to.base ? ordering_access(o, position, at.target, &op->to, at.to, true, is_dma) : NULL;
    if (op->sent.base)
        add_signal(c, position, ordering_semaphore(o, position, &op->sent, at.sent), at.amount,
                   true, read, NULL);
    if (s && (is_dma || op->kind == DEVICE_SIGNAL))
        add_signal(c, position, s, at.amount, is_dma, write, op->sent.base ? NULL : read);
    if (s && op->kind == DEVICE_WAIT) ordering_wait(o, s, at.amount);
    return STATUS_OK;
}

/* Skips a branch or loop whose condition is unknown. False if it does more than compute. */
static bool skip_unknown(Device *d, const Step *step) {
    bool only_computes = true;
    for (; step; step = step->next) {
        only_computes &= !step->device_op || step->device_op->kind == DEVICE_NUMBER;
        forget_results(d, step->kernels.at, step->kernels.n);
        for (int i = 0; i < step->children.n; i++)
            only_computes &= skip_unknown(d, step->children.at[i]);
    }
    return only_computes;
}

static const Step *step_after(Checker *c, Device *d, const Step *step) {
    const Step *control = step->kind == STEP_YIELD ? step->owner : step;
    if (!step->condition.buffer) return control->next;
    if (!is_known(d, step->condition)) {
        for (int i = 0; i < control->children.n; i++)
            if (!skip_unknown(d, control->children.at[i]))
                give_up(c, control->node, "the condition");
        return control->next;
    }
    bool holds = d->addresses[step->condition.buffer->id][step->condition.offset];
    return step->kind == STEP_IF ? step->children.at[!holds]
           : holds               ? control->children.at[0]
                                 : control->next;
}

static bool is_too_long(Checker *c) {
    if (c->effort + ordering_effort(c->ordering) > MAX_EFFORT) c->doubt = "it is too long to check";
    return c->doubt != NULL;
}

static Status play_device(Checker *c, int position) {
    Device *d = &c->devices[position];
    for (; d->step && !is_too_long(c); d->step = step_after(c, d, d->step)) {
        const Step *step = d->step;
        c->effort += STEP_EFFORT;
        if (step->device_op) TRY(play_device_op(c, position, step));
        if (d->awaited) break;
        /* The copies of a branch or loop are each on their own. */
        int together = step->kind == STEP_COMPUTE ? step->kernels.n : 1;
        for (int k = 0; !step->device_op && k < step->kernels.n; k += together)
            TRY(compute(c, position, step->kernels.at + k, together));
    }
    return STATUS_OK;
}

static Status refuse_if_stuck(const Checker *c) {
    const Mesh *mesh = c->region->mesh;
    Text stuck = {.arena = c->arena};
    int n_stuck = 0;
    for (int i = 0; i < mesh->n_devices; i++) {
        const Device *d = &c->devices[i];
        if (!d->awaited || ++n_stuck > MAX_LISTED_DEVICES) continue;
        char name[JOB_ERROR_BYTES / 2];
        semaphore_name(d->awaited->base, d->awaited->offset, name);
        text_printf(&stuck,
                    "\n  device %d, at %s, waits for %" PRId64 " on %s, which stays at %" PRId64,
                    mesh->devices[i], loc_text(c->arena, node_loc(d->step->node)), d->wanted, name,
                    d->awaited->count);
    }
    if (n_stuck > MAX_LISTED_DEVICES)
        text_printf(&stuck, "\n  and %d more", n_stuck - MAX_LISTED_DEVICES);
    return n_stuck ? REFUSE_NODE(c->cx, c->region->node, "a wait can never be met:%s", stuck.data)
                   : STATUS_OK;
}

static Status play(Checker *c) {
    int n_buffers = c->program->buffers.n;
    for (int i = c->region->mesh->n_devices - 1; i >= 0; i--) {
        Device *d = &c->devices[i];
        if (!d->memory)
            *d = (Device){.addresses = NEW_ARRAY(c->arena, char *, n_buffers),
                          .memory = NEW_ARRAY(c->arena, char *, n_buffers)};
        memcpy(d->addresses, c->constants, (size_t)n_buffers * sizeof(char *));
        d->step = c->program->first->children.at[0];
        PUSH(c->arena, &c->runnable, i);
    }
    while (c->runnable.n && !c->doubt) TRY(play_device(c, c->runnable.at[--c->runnable.n]));
    return c->doubt ? STATUS_OK : refuse_if_stuck(c);
}

static Status check(Checker *c, const Module *lowered, const Node *per_device) {
    Arena *a = c->arena;
    RankProgram *p = NULL;
    TRY(bind_manual_alone(a, lowered, per_device, &p));
    *c = (Checker){.cx = c->cx,
                   .dmas = c->dmas,
                   .arena = a,
                   .program = p,
                   .region = p->first->region,
                   .ordering = ordering_new(a, per_device->mesh),
                   .devices = NEW_ARRAY(a, Device, per_device->mesh->n_devices),
                   .constants = NEW_ARRAY(a, char *, p->buffers.n),
                   .data = NEW_ARRAY(a, void *, p->max_operands),
                   .scratch = arena_try_bulk(a, (size_t)p->scratch_bytes)};
    if (!c->scratch) return FAIL(c->cx, STATUS_FAILED, NO_LOC, "out of memory");
    for (int id = 0; id < p->buffers.n; id++) {
        const Buffer *b = p->buffers.at[id];
        if (!b->source || b->bytes > MAX_TRACKED_BYTES) continue;
        c->constants[id] = NEW_ARRAY(a, char, b->bytes);
        TRY(read_tile(b, c->constants[id]));
    }
    Coverage *coverage = c->coverage = coverage_new(a, per_device->mesh);
    for (; !c->doubt && ordering_begin_play(c->ordering); c->dmas = NULL, c->coverage = NULL)
        TRY(play(c));
    if (!c->doubt) TRY(ordering_verify(c->ordering, MAX_EFFORT - c->effort));
    /* Without races, every run has the accesses that matter in the order of this play. */
    if (!is_too_long(c))
        c->overwritten =
            coverage_overwritten(&c->cx->arena, coverage, manual_body(lowered, per_device));
    return STATUS_OK;
}

Status check_manual(Ctx *cx, const Module *lowered, const Node *per_device, const DmaVisitor *dmas,
                    ManualFindings *out) {
    Checker c = {.cx = cx, .arena = arena_child(&cx->scratch), .dmas = dmas};
    Status status = check(&c, lowered, per_device);
    arena_reset(c.arena);
    *out = (ManualFindings){.doubt = c.doubt, .overwritten = c.overwritten};
    return status;
}
