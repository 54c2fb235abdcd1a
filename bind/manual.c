/* Binds a manual region. Its ordinary ops, branches and loops are bound as any others; this file
 * adds its buffers and the ops that use them. */
#include "bind/manual.h"

#include "bind/kernels.h"
#include "kernels/copy.h"
#include "ops/control/manual.h"

/* Tells the memory plan and the checker that the step reads `v`. */
static Ref use_number(KernelBinder *b, Step *step, const Value *v) {
    Ref ref = ref_to(b, b->operands[v->id]);
    PUSH(b->arena, &step->refs, ref);
    return ref;
}

static Place place_of(KernelBinder *b, Step *step, const Value *v) {
    if (!node_is(v->def, &op_at)) {
        const Operand *whole = b->operands[v->id];
        return (Place){.base = v, .start = ref_to(b, whole), .view = view_dense(&whole->view.type)};
    }
    const Node *at = v->def;
    Place place = place_of(b, step, at->in[0]);
    const View outer = place.view;
    int dropped = outer.type.rank - v->type.rank;
    for (int axis = 0; axis < at->n_in - 1; axis++) {
        int64_t size = axis < dropped ? 1 : v->type.dims[axis - dropped];
        Index index = {.value = use_number(b, step, at->in[axis + 1]),
                       .axis = place.base->type.rank - outer.type.rank + axis,
                       .limit = outer.type.dims[axis] - size,
                       .stride = outer.strides[axis] * dtype_size(v->type.dtype)};
        PUSH(b->arena, &place.indices, index);
    }
    place.view.type = v->type;
    memcpy(place.view.strides, outer.strides + dropped,
           (size_t)v->type.rank * sizeof *outer.strides);
    return place;
}

/* A copy, one side of which is moved by indices. Operands: the indices, from, to. */
typedef struct {
    Job copy;
    const Place *place;
    int side;
} IndexedCopy;

static bool run_indexed_copy(const void *params, const Work *w) {
    const IndexedCopy *p = params;
    int n = p->place->indices.n;
    int64_t offset = 0;
    for (int i = 0; i < n; i++)
        if (!apply_index(&p->place->indices.at[i], *(const int64_t *)w->data[i], &offset, w->error))
            return false;
    void *data[] = {w->data[n], w->data[n + 1]};
    data[p->side] = (char *)data[p->side] + offset;
    return p->copy.run(
        p->copy.params,
        &(Work){.data = data, .block = w->block, .scratch = w->scratch, .error = w->error});
}

static void bind_access(KernelBinder *b, Step *step, const Place *place, int side,
                        const Operand *value) {
    IndexedCopy *params = NEW(b->arena, IndexedCopy);
    *params = (IndexedCopy){.copy = side ? copy_job(b->arena, &value->view, &place->view)
                                         : copy_job(b->arena, &place->view, &value->view),
                            .place = place,
                            .side = side};
    int n = place->indices.n;
    Kernel kernel = {
        .job = {.run = run_indexed_copy, .params = params, .n_blocks = params->copy.n_blocks},
        .node = step->node,
        .operands = NEW_ARRAY(b->arena, Ref, n + 2),
        .n_operands = n + 2,
        .n_read = n + 1};
    for (int i = 0; i < n; i++) kernel.operands[i] = place->indices.at[i].value;
    kernel.operands[n + side] = place->start;
    kernel.operands[n + !side] = ref_to(b, value);
    if (kernel.job.n_blocks) PUSH(b->arena, &step->kernels, kernel);
    b->program->max_operands = (int)max_i64(b->program->max_operands, n + 2);
}

static void bind_target(KernelBinder *b, Step *step, DeviceOp *op) {
    const Node *n = step->node;
    const Attr *dims = node_attr(n, "dims");
    for (int i = first_target_operand(n); i < n->n_in; i++, op->n_targets++) {
        op->target[op->n_targets] = use_number(b, step, n->in[i]);
        op->dims[op->n_targets] =
            dims ? mesh_find_dim(step->region->mesh, dims->strings[op->n_targets]) : -1;
    }
}

static void bind_operands(KernelBinder *b, Step *step, DeviceOp *op) {
    const Node *n = step->node;
    Call c = call_for(b, n);
    const Operand *result = n->n_out ? new_tile(b, &c, n->out[0]) : NULL;
    op->result = ref_to(b, result);
    if (node_is(n, &op_load) && result) {
        op->kind = DEVICE_LOAD;
        op->from = place_of(b, step, n->in[0]);
        bind_access(b, step, &op->from, 0, result);
    } else if (node_is(n, &op_store)) {
        op->kind = DEVICE_STORE;
        op->to = place_of(b, step, n->in[1]);
        bind_access(b, step, &op->to, 1, b->operands[n->in[0]->id]);
    } else if (node_is(n, &op_dma_start)) {
        op->kind = DEVICE_DMA;
        op->from = place_of(b, step, n->in[0]);
        op->to = place_of(b, step, n->in[1]);
        op->semaphore = place_of(b, step, n->in[2]);
        if (has_target(n)) op->sent = place_of(b, step, n->in[3]);
        op->fixed_amount = type_bytes(&n->in[0]->type);
        op->copy = copy_job(b->arena, &op->from.view, &op->to.view);
    } else if (node_is(n, &op_dma_wait_send) || node_is(n, &op_dma_wait_recv)) {
        op->kind = DEVICE_WAIT;
        op->semaphore = place_of(b, step, n->in[1]);
        op->fixed_amount = type_bytes(&n->in[0]->type);
    } else if (n->n_in) {
        op->kind = node_is(n, &op_sem_signal) ? DEVICE_SIGNAL
                   : node_is(n, &op_sem_wait) ? DEVICE_WAIT
                                              : DEVICE_READ;
        op->semaphore = place_of(b, step, n->in[0]);
        op->fixed_amount = 1;
        if (node_input(n, 1)) op->amount = use_number(b, step, n->in[1]);
    } else {
        op->kind = DEVICE_NUMBER;
        op->dims[0] =
            node_attr(n, "dim") ? mesh_find_dim(step->region->mesh, node_string(n, "dim", "")) : -1;
    }
    if (has_target(n)) bind_target(b, step, op);
}

void bind_device_op(KernelBinder *b, Step *step) {
    const Node *n = step->node;
    if (node_is(n, &op_at) || node_is(n, &op_buffer) || (n->n_out && is_semaphore(n->out[0])))
        return;
    DeviceOp *op = NEW(b->arena, DeviceOp);
    bind_operands(b, step, op);
    if (op->kind != DEVICE_LOAD && op->kind != DEVICE_STORE) step->kind = STEP_DEVICE;
    step->decision = op->result;
    step->device_op = op;
    op->index = step->region->ops.n;
    PUSH(b->arena, &step->region->ops, op);
}

static bool run_clear(const void *blocks, const Work *w) {
    int64_t first = block_begin(*(const Blocks *)blocks, w);
    memset((char *)w->data[0] + first, 0, (size_t)(block_end(*(const Blocks *)blocks, w) - first));
    return true;
}

/* Its memory has held other values, perhaps those of another caller's request. */
static void clear_buffer(Call *c, const Operand *buffer) {
    Blocks *bytes = NEW(c->arena, Blocks);
    *bytes = blocks_of(type_bytes(&buffer->view.type), 1);
    call_job(c, job_in_blocks(run_clear, bytes, *bytes, 0), NO_OPERANDS, OPERANDS(buffer));
}

/* Whether the checker has proved that nothing shows what the buffer of that number starts with. */
static bool is_overwritten(const Node *per_device, int64_t number) {
    const Attr *list = node_attr(per_device, "overwritten");
    for (int i = 0; list && i < list->n; i++)
        if (list->ints[i] == number) return true;
    return false;
}

/* Other devices may write at any time, so all that they can reach lasts through the region. */
static void bind_memory(KernelBinder *b, Step *enter, Step *leave, const Region *body) {
    Call c = call_for(b, enter->node);
    for (int i = 0; i < body->args.n; i++) {
        const Operand *tile = call_dense(&c, b->operands[enter->node->in[i]->id]);
        b->operands[body->args.at[i]->id] = tile;
        PUSH(b->arena, &leave->refs, ref_to(b, tile));
    }
    const Operand *barrier = NULL;
    int64_t n_buffers = 0;
    EACH_NESTED_NODE(n, body) {
        if (!node_is(n, &op_buffer) && !(n->n_out && is_semaphore(n->out[0]))) continue;
        const Value *v = n->out[0];
        b->operands[v->id] = barrier;
        if (barrier && node_is(n, &op_barrier_semaphore)) continue;
        PUSH(b->arena, &leave->refs, ref_to(b, new_tile(b, &c, v)));
        if (node_is(n, &op_barrier_semaphore)) barrier = b->operands[v->id];
        if (node_is(n, &op_buffer) && !is_overwritten(enter->node, n_buffers++) &&
            b->operands[v->id])
            clear_buffer(&c, b->operands[v->id]);
        if (is_semaphore(v)) PUSH(b->arena, &enter->region->semaphores, place_of(b, enter, v));
    }
    enter->refs = leave->refs;
    take_jobs(b, &c, enter, false);
}

Status bind_manual(KernelBinder *b, Step *step) {
    const Node *n = step->node;
    RankProgram *p = b->program;
    const Region *body = manual_body(b->index->module, n);
    const Tensor *table = rank_table(b->index, n, body->args.n);
    if (!table) return REFUSE_NODE(b->arena->cx, n, "lacks the device id or the table of ranks");
    ManualRegion *region = step->region = NEW(b->arena, ManualRegion);
    bool communicates = node_int(n, "has_communication", 0);
    *region =
        (ManualRegion){.node = n,
                       .mesh = n->mesh,
                       .index = p->regions.n,
                       .position = mesh_position(n->mesh, p->device),
                       .ranks = NEW_ARRAY(b->arena, int, n->mesh->n_devices),
                       .communicates = communicates,
                       .needs_barrier = communicates && !node_int(n, "has_custom_barrier", 0)};
    for (int i = 0; i < n->mesh->n_devices; i++)
        region->ranks[i] = (int)tensor_int(table, n->mesh->devices[i]);
    PUSH(b->arena, &p->regions, region);

    Step *leave = step_new(b->arena, p, STEP_LEAVE, n), *first = NULL;
    leave->owner = step;
    leave->region = region;
    bind_memory(b, step, leave, body);
    TRY(bind_manual_steps(b->arena, b->index, p, body, leave, &first));
    PUSH(b->arena, &step->children, first);
    TRY(bind_region(b, first, 0));
    for (int i = 0; i < n->n_out; i++)
        b->operands[n->out[i]->id] = b->operands[body->results.at[i]->id];
    return STATUS_OK;
}

Status bind_manual_alone(Arena *a, const Module *lowered, const Node *per_device,
                         RankProgram **out) {
    ModuleIndex index;
    TRY(index_module(a, lowered, &index));
    RankProgram *p = *out = NEW(a, RankProgram);
    p->device = per_device->mesh->devices[0];
    KernelBinder b = {.arena = a,
                      .lists = arena_child(a),
                      .target = &(Target){.threads = 1},
                      .program = p,
                      .operands = NEW_ARRAY(a, const Operand *, lowered->n_values),
                      .index = &index};
    Call c = call_for(&b, per_device);
    for (int i = 0; i < manual_body(lowered, per_device)->args.n; i++)
        new_tile(&b, &c, per_device->in[i]);
    p->first = step_new(a, p, STEP_MANUAL, per_device);
    return bind_manual(&b, p->first);
}
