/* Gives a rank's steps their kernels, and its values their buffers.
 *
 * An op on constants alone runs once, at load, and so does the packing of a weight. A view or a
 * tile that the device already holds costs no step at all. */
#include "bind/kernels.h"

#include <stdlib.h>

#include "bind/identity.h"
#include "bind/pieces.h"
#include "lowering/graph.h"
#include "lowering/state/file_tiles.h"
#include "ops/build.h"

Call call_for(const KernelBinder *b, const Node *n) {
    return (Call){.cx = b->arena->cx,
                  .arena = b->arena,
                  .target = b->target,
                  .node = n,
                  .list_arena = b->lists};
}

static Buffer *buffer_of(KernelBinder *b, Storage *storage) {
    if (storage->owner) return storage->owner;
    Buffer *buffer = storage->owner = NEW(b->arena, Buffer);
    *buffer = (Buffer){.kind = storage->constant ? BUFFER_CONSTANT : BUFFER_WORK,
                       .id = b->program->buffers.n,
                       .bytes = storage->bytes,
                       .share = storage->share,
                       .last_use = -1};
    if (storage->share) {
        buffer->kind = BUFFER_PAGES;
        int64_t *taken = &b->program->page_kind_bytes[storage->page_kind];
        buffer->page_offset = *taken;
        *taken += buffer->bytes;
        b->program->page_bytes = max_i64(b->program->page_bytes, *taken);
    }
    PUSH(b->arena, &b->program->buffers, buffer);
    return buffer;
}

Ref ref_to(KernelBinder *b, const Operand *operand) {
    if (!operand) return (Ref){0};
    return (Ref){buffer_of(b, operand->storage),
                 operand->view.offset * dtype_size(operand->view.type.dtype)};
}

static int position_in(const KernelBinder *b, const Value *v) {
    return v->layout ? mesh_position(v->layout->mesh, b->program->device) : 0;
}

Tile tile_of(const KernelBinder *b, const Value *v) {
    return v->layout ? layout_tile(v->layout, &v->type, position_in(b, v)) : (Tile){v->type};
}

Operand *new_tile(KernelBinder *b, Call *c, const Value *v) {
    Tile tile = tile_of(b, v);
    int n_terms = count_terms(v, b->program->device);
    if (n_terms >= 0) tile.type.dims[0] = n_terms;
    Operand *operand = call_temporary(c, &tile.type);
    memcpy(operand->origin, tile.origin, sizeof tile.origin);
    b->operands[v->id] = operand;
    return operand;
}

/* Whether an earlier job has made the same constant, which this one's result then shares. */
static bool reuse_derived(KernelBinder *b, const CallJob *job) {
    Storage *result = job->operands.at[job->n_read]->storage;
    if (result->owner) return false; /* A message already refers to its own buffer. */
    Text key = {.arena = b->lists};
    for (int i = 0; i < job->n_read; i++) {
        const Operand *source = job->operands.at[i];
        if (!source) continue;
        const int64_t facts[] = {buffer_of(b, source->storage)->id, source->view.offset,
                                 source->view.type.rank, result->bytes};
        size_t axes_bytes = (size_t)source->view.type.rank * sizeof(int64_t);
        text_append(&key, (const char *)facts, sizeof facts);
        text_append(&key, (const char *)source->view.type.dims, axes_bytes);
        text_append(&key, (const char *)source->view.strides, axes_bytes);
    }
    text_put(&key, job->recipe);
    void **slot = map_slot(b->arena, &b->derived, key.data, key.length);
    bool known = *slot != NULL;
    result->owner = *slot = known ? *slot : buffer_of(b, result);
    return known;
}

void take_jobs(KernelBinder *b, const Call *c, Step *step, bool at_load) {
    RankProgram *p = b->program;
    Key node_key = {0};
    for (int j = 0; j < c->jobs.n; j++) {
        const CallJob *job = &c->jobs.at[j];
        for (int i = job->n_read; at_load && i < job->operands.n; i++)
            if (job->operands.at[i]) job->operands.at[i]->storage->constant = true;
        bool derives_constant = job->recipe && job->operands.at[job->n_read]->storage->constant;
        if (job->job.n_blocks == 0 || (derives_constant && reuse_derived(b, job))) continue;
        Kernel kernel = {.job = job->job,
                         .node = c->node,
                         .operands = NEW_ARRAY(b->arena, Ref, job->operands.n),
                         .n_operands = job->operands.n,
                         .n_read = job->n_read};
        for (int i = 0; i < kernel.n_operands; i++)
            kernel.operands[i] = ref_to(b, job->operands.at[i]);
        bool in_setup = at_load || derives_constant;
        for (int i = job->n_read; !in_setup && i < kernel.n_operands; i++)
            if (kernel.operands[i].buffer)
                kernel.operands[i].buffer->written_by =
                    (int)max_i64(kernel.operands[i].buffer->written_by, step->id);
        if (in_setup) kernel.key = job_key(c, j, p->device, &node_key);
        PUSH(b->arena, in_setup ? &p->setup : &step->kernels, kernel);
        p->max_operands = (int)max_i64(p->max_operands, kernel.n_operands);
        p->scratch_bytes =
            max_i64(p->scratch_bytes, round_up((int64_t)kernel.job.scratch_bytes, 64));
    }
}

static Variable *variable_of(KernelBinder *b, const Node *n) {
    const char *name = node_string(n, "name", "");
    void **slot = map_slot_name(b->arena, &b->variables, name);
    if (!*slot) {
        *slot = COPY_ARRAY(b->arena, Variable, &(Variable){name}, 1);
        PUSH(b->arena, &b->program->variables, *slot);
    }
    return *slot;
}

static void give_to_caller(Buffer *buffer, const Node *boundary) {
    buffer->kind = BUFFER_INPUT;
    buffer->input = (int)node_int(boundary, "argument", 0);
}

Buffer *filled_buffer(const Operand *tile) {
    Buffer *buffer = tile->storage->owner;
    bool fills = buffer && view_is_dense(&tile->view) && tile->view.offset == 0 &&
                 buffer->bytes == type_bytes(&tile->view.type);
    return fills && buffer->kind == BUFFER_WORK && !buffer->whole ? buffer : NULL;
}

/* The same, if it can be put where the tile is wanted. */
static Buffer *movable_buffer(const Operand *tile) {
    Buffer *buffer = filled_buffer(tile);
    return buffer && !buffer->swapped ? buffer : NULL;
}

/* The tile is computed in the caller's memory, and not copied. */
static bool leave_in_place(KernelBinder *b, const Node *boundary) {
    Buffer *buffer = movable_buffer(b->operands[boundary->in[0]->id]);
    if (buffer) give_to_caller(buffer, boundary);
    return buffer != NULL;
}

/* The micro-batches' parts of an output arrive in their places, so rank 0 holds them only once.
 * Elsewhere this could cost memory, since the whole lives from its first part on. */
static void join_in_place(KernelBinder *b, Call *concat) {
    for (int j = 0; j < concat->jobs.n; j++) {
        CallJob *copy = &concat->jobs.at[j];
        Buffer *part = movable_buffer(copy->operands.at[0]);
        if (!part || !view_is_dense(&copy->operands.at[1]->view)) continue;
        Ref place = ref_to(b, copy->operands.at[1]);
        part->whole = place.buffer->whole = place.buffer;
        part->offset = place.offset;
        copy->job.n_blocks = 0;
    }
}

static Status bind_file_tile(KernelBinder *b, Step *step) {
    const Node *n = step->node;
    Call c = call_for(b, n);
    const Operand *tile =
        n->n_in ? call_dense(&c, b->operands[n->in[0]->id]) : new_tile(b, &c, n->out[0]);
    take_jobs(b, &c, step, false);
    PUSH(b->arena, &b->program->file_buffers, (FileBuffer){.node = n, .at = ref_to(b, tile)});
    return STATUS_OK;
}

static Status bind_compute(KernelBinder *b, Step *step) {
    const Node *n = step->node;
    if (is_file_tile(n)) return bind_file_tile(b, step);
    if (node_is(n, &op_tile_output) && leave_in_place(b, n)) return STATUS_OK;
    bool done = false;
    TRY(bind_piecewise(b, step, &done));
    if (done) return STATUS_OK;
    Call c = call_for(b, n);
    c.in = NEW_ARRAY(b->arena, const Operand *, n->n_in);
    c.out = NEW_ARRAY(b->arena, Operand *, n->n_out);
    /* An op in a branch or loop is not run at load: it might fail, though no run would reach it. */
    bool at_load = step->scope == 0 && !(n->op->flags & OP_EFFECT);
    for (int i = 0; i < n->n_in; i++) {
        c.in[i] = n->in[i] ? b->operands[n->in[i]->id] : NULL;
        at_load &= !c.in[i] || c.in[i]->storage->constant;
    }
    for (int i = 0; i < n->n_out; i++) c.out[i] = new_tile(b, &c, n->out[i]);
    if (n->op->window && !step->region) crop_to_windows(b, &c);
    TRY(call_prepare(&c));
    if (node_is(n, &op_Concat) && n->mesh == host_mesh(b->index->module)) join_in_place(b, &c);
    take_jobs(b, &c, step, at_load);
    if (node_has(n, OP_PAGED)) b->program->last_paged_order = n->order;
    for (int i = 0; at_load && i < n->n_out; i++) c.out[i]->storage->constant = true;
    if (node_is(n, &op_variable)) variable_of(b, n)->value = ref_to(b, c.out[0]);
    if (node_is(n, &op_gradient)) variable_of(b, n)->gradient = ref_to(b, c.out[0]);
    if (node_is(n, &op_tile_input) || node_is(n, &op_tile_output))
        give_to_caller(buffer_of(b, c.out[0]->storage), n);
    if (value_stored(n->out[0])) {
        Buffer *buffer = buffer_of(b, c.out[0]->storage);
        buffer->kind = BUFFER_CONSTANT;
        buffer->source = n->out[0];
        buffer->position = position_in(b, n->out[0]);
    }
    return STATUS_OK;
}

static int compare_ids(const void *a, const void *b) {
    return (*(Step *const *)a)->id - (*(Step *const *)b)->id;
}

/* The steps of one region, from all its strands. */
static void collect(Arena *a, Step *first, StepVec *out) {
    for (Step *step = first; step; step = step->next) {
        for (int i = 0; step->kind == STEP_PARALLEL && i < step->children.n; i++)
            collect(a, step->children.at[i], out);
        if (step->kind != STEP_PARALLEL) PUSH(a, out, step);
    }
}

/* Ids follow the global order, in which values are made before they are used. */
Status bind_region(KernelBinder *b, Step *first, int region) {
    StepVec steps = {0};
    collect(b->arena, first, &steps);
    Step *yield = steps.n && steps.at[steps.n - 1]->owner ? steps.at[--steps.n] : NULL;
    if (steps.n) qsort(steps.at, (size_t)steps.n, sizeof(Step *), compare_ids);
    for (int i = 0; i < steps.n; i++) {
        Step *step = steps.at[i];
        if (step->node->op->flags & OP_PER_DEVICE)
            bind_device_op(b, step);
        else if (step->kind == STEP_COMPUTE)
            TRY(bind_compute(b, step));
        if (step->kind == STEP_SEND || step->kind == STEP_RECV) bind_transfer_end(b, step);
        if (step->own_send) bind_own_part(b, step);
        if (step->kind == STEP_DECIDE) bind_decide(b, step);
        if (step->parts.n) bind_control(b, step);
        for (int r = 0; r < step->children.n; r++) TRY(bind_region(b, step->children.at[r], r));
        if (step->kind == STEP_MANUAL) TRY(bind_manual(b, step));
        if (step->children.n) b->latest_control = (int)max_i64(b->latest_control, step->id);
        arena_reset(b->lists);
    }
    if (yield && yield->kind == STEP_YIELD) bind_yield(b, yield, region);
    return STATUS_OK;
}

static void bind_inputs(KernelBinder *b, const ModuleIndex *index, const Node *call,
                        const Region *body) {
    Call c = call_for(b, call);
    const int *uses = module_count_uses(index->module);
    for (int i = 0; i < body->args.n; i++) {
        const Value *actual = index->actuals[body->args.at[i]->id];
        if (actual->def || !uses[body->args.at[i]->id]) continue;
        Buffer *buffer = buffer_of(b, new_tile(b, &c, body->args.at[i])->storage);
        buffer->kind = BUFFER_INPUT;
        buffer->input = actual->index;
    }
}

static void bind_outputs(KernelBinder *b, const Node *call, const Region *body) {
    RankProgram *p = b->program;
    Call c = call_for(b, call);
    Step *last = step_new(b->arena, p, STEP_COMPUTE, call), **link = &p->first;
    while (*link) link = &(*link)->next;
    *link = last;
    for (int i = 0; i < body->results.n; i++) {
        const Value *v = body->results.at[i];
        PUSH(b->arena, &p->outputs,
             (Output){v->type, ref_to(b, call_dense(&c, b->operands[v->id]))});
    }
    take_jobs(b, &c, last, false);
}

static bool is_idle(const Step *step) {
    const Step *request = step->kind == STEP_WAIT ? step->request : step;
    bool only_kernels =
        step->kind == STEP_COMPUTE || (step->kind <= STEP_WAIT && !request->messages.n);
    return only_kernels && !step->kernels.n && !step->awaited && !step->awaits.n;
}

static void skip_idle_steps(Step **link) {
    while (*link) {
        Step *step = *link;
        for (int i = 0; i < step->children.n; i++) skip_idle_steps(&step->children.at[i]);
        if (is_idle(step))
            *link = step->next;
        else
            link = &step->next;
    }
}

Status bind_kernels(Arena *a, const ModuleIndex *index, const Target *target, RankProgram *p) {
    const Module *m = index->module;
    KernelBinder b = {.arena = a,
                      .lists = arena_child(a),
                      .target = target,
                      .program = p,
                      .operands = NEW_ARRAY(a, const Operand *, m->n_values),
                      .index = index,
                      .pieces = NEW_ARRAY(a, Pieces *, m->n_values)};
    const Node *host_call = NULL;
    for (int i = 0; i < index->calls[p->device].n; i++)
        if (index->calls[p->device].at[i]->mesh == host_mesh(m))
            host_call = index->calls[p->device].at[i];
    const Region *host =
        host_call ? &module_find_func(m, node_string(host_call, "callee", ""))->body : NULL;
    if (host) bind_inputs(&b, index, host_call, host);
    TRY(bind_region(&b, p->first, 0));
    if (host) bind_outputs(&b, host_call, host);
    arena_reset(b.lists);
    skip_idle_steps(&p->first);
    return STATUS_OK;
}
