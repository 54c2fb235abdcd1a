/* microbatch: repeats the ops that depend on the batch once for each group of rows, so that
 * pipeline stages can work at the same time.
 *
 * The host slices the inputs and joins the outputs. Each copy keeps its op's mesh and layouts.
 * Ops that do not depend on the batch run once. A graph whose rows are not independent is never
 * cut. */
#include <math.h>

#include "lowering/cost/cost.h"
#include "lowering/cost/shares.h"
#include "lowering/passes.h"
#include "lowering/shard/split_propagation.h"
#include "ops/build.h"

enum { MAX_AUTO_MICROBATCHES = 64, MAX_AUTO_NODES = 100000 };

/* More micro-batches must be predicted to save this much over fewer. */
static const double WORTHWHILE_GAIN = 0.99;

typedef struct {
    Module *module;
    SplitPropagation *propagation;
    int64_t rows;         /* Of the whole batch. */
    int64_t first, count; /* The rows of the micro-batch that is being built. */
    int number;           /* Likewise, from 1. */
    Cloner copies;
    Map slices; /* Of values that have a batch axis but were not reached from an input. */
} Batcher;

static bool is_batched(const Batcher *b, const Value *v) {
    return v && b->propagation->marks[v->id].kind == SPLIT_AXIS;
}

/* Split propagation shows where the rows could be split over devices. Micro-batches also need
 * no control flow around them, and no offsets that count them. */
static const Node *find_blocker(const Batcher *b) {
    SplitPropagation *f = b->propagation;
    if (f->blocker) return f->blocker;
    ValueVec uses = {0};
    EACH_NODE(n, main_body(b->module)) {
        if (n->n_regions) node_dependencies(f->rule.arena, n, &uses);
        for (int i = 0; n->n_regions && i < uses.n; i++)
            if (is_batched(b, uses.at[i])) return n;
        if (f->works[n->id].factor < 0) continue;
        load_rule(&f->rule, n);
        for (int i = 0; i < n->n_in + n->n_out; i++)
            if (factor_place(&f->rule, port_at(n, i), f->works[n->id].factor).beside_whole)
                return n;
    }
    return NULL;
}

/* The most devices that divide the batch, each of which should get a row. Notes, by mesh, a
 * dimension that divides it by shares. */
static int batch_parts(const Batcher *b, const Value *v, const MeshDim **unequal) {
    Split batch = b->propagation->marks[v->id];
    int parts = 1;
    for (int d = 0; d < v->layout->mesh->n_dims; d++) {
        Split s = v->layout->splits[d];
        if (s.kind != SPLIT_AXIS || s.axis != batch.axis || s.outer != batch.outer) continue;
        const MeshDim *dim = &v->layout->mesh->dims[d];
        parts *= dim->size;
        if (dim->shares) unequal[v->layout->mesh->index] = dim;
    }
    return parts;
}

/* The first micro-batch passes through every stage, and each later one adds the slowest. */
static int choose_count(const Lowering *l, const Batcher *b) {
    const Module *m = b->module;
    CostModel model = cost_model(m, l->options);
    const NodeVec nodes = b->propagation->entered;
    OpCost *costs = NEW_ARRAY(&l->cx->scratch, OpCost, nodes.n);
    double *stage = NEW_ARRAY(&l->cx->scratch, double, m->meshes.n), least = INFINITY;
    const MeshDim **unequal = NEW_ARRAY(&l->cx->scratch, const MeshDim *, m->meshes.n);
    int64_t parts = 1;
    for (int i = 0; i < nodes.n; i++) {
        costs[i] = op_cost(&model, b->propagation->constants, nodes.at[i]);
        parts = max_i64(parts, batch_parts(b, nodes.at[i]->out[0], unequal));
    }
    int64_t rows = ceil_div(b->rows, parts);
    int64_t most = min_i64(min_i64(rows, MAX_AUTO_MICROBATCHES), MAX_AUTO_NODES / (nodes.n + 1));
    int best = 1;
    for (int count = 1; count <= most; count++) {
        double part = 1.0 / count, largest = (double)ceil_div(rows, count) / (double)rows;
        double all = 0, slowest = 0;
        memset(stage, 0, (size_t)m->meshes.n * sizeof *stage);
        for (int i = 0; i < nodes.n; i++) {
            OpCost mean = {costs[i].scaling * part, costs[i].fixed};
            stage[nodes.at[i]->mesh->index] += op_seconds(mean, costs[i].threads);
        }
        /* A few rows cannot be dealt as the shares say. */
        for (int s = 0; s < m->meshes.n; s++)
            if (unequal[s])
                stage[s] *= deal_imbalance(unequal[s], ceil_div(b->rows, count)) /
                            deal_imbalance(unequal[s], b->rows);
        for (int s = 0; s < m->meshes.n; s++) all += stage[s], slowest = fmax(slowest, stage[s]);
        double latency = model.costs.host_latency_us * 1e-6 * m->meshes.n;
        double total = (all - slowest) * largest / part + (slowest + latency) * count;
        if (total < least * WORTHWHILE_GAIN) best = count, least = total;
    }
    return best;
}

/* The type with `batch` as an axis of its own: [before, rows, after]. */
static Type row_shape(const Type *t, Split batch) {
    int64_t rows = t->dims[batch.axis] / batch.outer / batch.inner;
    return (Type){.dtype = t->dtype,
                  .rank = 3,
                  .dims = {dims_product(t->dims, 0, batch.axis) * batch.outer, rows,
                           batch.inner * dims_product(t->dims, batch.axis + 1, t->rank)}};
}

static Builder builder_at_end(const Batcher *b, const Origin *origin, const Mesh *mesh) {
    return (Builder){.cx = b->module->cx,
                     .module = b->module,
                     .region = main_body(b->module),
                     .origin = origin,
                     .mesh = mesh};
}

static void replicate_after(Module *m, const Node *last, const Mesh *mesh) {
    for (Node *n = last->next; mesh && n; n = n->next)
        n->out[0]->layout = layout_keep(m, (Layout){.mesh = mesh});
}

static Value *slice_rows(Batcher *b, const Node *user, Value *v, Split batch) {
    int64_t key[] = {v->id, batch.axis, batch.outer, batch.inner};
    Value *known = map_get(&b->slices, key, sizeof key);
    if (known) return known;
    Builder builder = builder_at_end(b, user->origin, v->layout ? v->layout->mesh : NULL);
    const Node *last = builder.region->last;
    Type rows = row_shape(&v->type, batch), part = v->type;
    Value *all = build_typed(&builder, &op_reshape, VALUES(v), NO_ATTRS, &rows);
    rows.dims[1] = b->count;
    const int64_t starts[] = {0, b->first, 0}, steps[] = {1, 1, 1};
    Value *some =
        build_typed(&builder, &op_slice, VALUES(all),
                    ATTRS(INTS_ATTR("starts", starts, 3), INTS_ATTR("steps", steps, 3)), &rows);
    part.dims[batch.axis] = batch.outer * b->count * batch.inner;
    Value *result = build_typed(&builder, &op_reshape, VALUES(some), NO_ATTRS, &part);
    replicate_after(b->module, last, builder.mesh);
    result->name = v->name;
    *map_slot(b->copies.arena, &b->slices, key, sizeof key) = result;
    return result;
}

/* Shortens a copy's batch axis, and mends the splits that share that axis. */
static void shrink(const Batcher *b, Value *v, Split batch) {
    Layout layout = *v->layout;
    bool batch_taken = false;
    for (int d = 0; d < layout.mesh->n_dims; d++) {
        Split *s = &layout.splits[d];
        if (s->kind != SPLIT_AXIS || s->axis != batch.axis) continue;
        if (s->outer % (batch.outer * b->rows) == 0)
            s->outer = s->outer / b->rows * b->count;
        else if (s->inner % (batch.inner * b->rows) == 0)
            s->inner = s->inner / b->rows * b->count;
        else
            *s = batch_taken ? (Split){SPLIT_WHOLE} : batch, batch_taken = true;
    }
    v->type.dims[batch.axis] = batch.outer * b->count * batch.inner;
    if (layout_check(b->module->cx, NO_LOC, &layout, &v->type) != STATUS_OK)
        layout = (Layout){.mesh = layout.mesh};
    v->layout = layout_keep(b->module, layout);
}

static void copy_op(Batcher *b, const Node *n) {
    SplitPropagation *f = b->propagation;
    Node *copy = clone_node(&b->copies, n);
    copy->microbatch = b->number;
    load_rule(&f->rule, n);
    for (int i = 0; i < n->n_in; i++) {
        Split batch = split_of_port(&f->rule, INPUT_PORT(i), f->works[n->id]);
        if (batch.kind == SPLIT_AXIS && copy->in[i] == n->in[i])
            copy->in[i] = slice_rows(b, n, n->in[i], batch);
    }
    for (int i = 0; i < n->n_out; i++) shrink(b, copy->out[i], f->marks[n->out[i]->id]);
    node_insert(n->parent, NULL, copy);
}

/* The host waits for a part where it first uses it. Only then can the last stage free it. */
static Value *collect_rows(const Batcher *b, const Value *whole, Value *part) {
    Module *m = b->module;
    Type rows = row_shape(&part->type, b->propagation->marks[whole->id]);
    Value *collected = add_value(
        m, (Site){.region = main_body(m), .before = NULL, .origin = whole->def->origin},
        &op_reshape, VALUES(part), NO_ATTRS, &rows, layout_keep(m, (Layout){.mesh = host_mesh(m)}));
    collected->def->microbatch = b->number;
    return collected;
}

static Value *join_rows(const Batcher *b, const Value *whole, ValueVec parts) {
    Builder builder = builder_at_end(b, whole->def->origin, host_mesh(b->module));
    const Node *last = builder.region->last;
    Value *joined = build(&builder, &op_Concat, VALUES_OF(parts), ATTRS(INT_ATTR("axis", 1)));
    Value *result = build_typed(&builder, &op_reshape, VALUES(joined), NO_ATTRS, &whole->type);
    replicate_after(b->module, last, builder.mesh);
    return result;
}

static void copy_microbatch(Batcher *b, NodeVec batched, int count, int index) {
    b->number = index + 1;
    b->first = part_start(b->rows, count, index);
    b->count = part_start(b->rows, count, index + 1) - b->first;
    b->copies = (Cloner){.module = b->module, .arena = &b->module->cx->scratch};
    b->slices = (Map){0};
    for (int k = 0; k < batched.n; k++) copy_op(b, batched.at[k]);
}

static void repeat_graph(Batcher *b, int count) {
    Region *body = main_body(b->module);
    Arena *scratch = &b->module->cx->scratch;
    NodeVec batched = {0};
    EACH_NODE(n, body)
        if (b->propagation->works[n->id].factor >= 0) PUSH(scratch, &batched, n);
    ValueVec *parts = NEW_ARRAY(scratch, ValueVec, body->results.n);
    /* A micro-batch has left the pipeline when this many more have begun, so rank 0 does not stall.
     */
    int lag = b->module->meshes.n - 1;
    for (int i = 0; i < count + lag; i++) {
        if (i < count) copy_microbatch(b, batched, count, i);
        for (int r = 0; r < body->results.n; r++) {
            Value *whole = body->results.at[r];
            if (!whole->def || !is_batched(b, whole)) continue;
            if (i < count) PUSH(scratch, &parts[r], cloner_get(&b->copies, whole));
            if (i >= lag) parts[r].at[i - lag] = collect_rows(b, whole, parts[r].at[i - lag]);
        }
    }
    for (int r = 0; r < body->results.n; r++)
        if (parts[r].n && body->results.at[r]->def)
            body->results.at[r] = join_rows(b, body->results.at[r], parts[r]);
}

/* Meshes that the program itself declares keep its transfers as written, unless asked. */
static bool may_choose(const Lowering *l) {
    const MeshConfig *config = l->options->config;
    return l->placement.split.pipeline > 1 || (config && config->meshes.n > 1);
}

Status pass_microbatch(Lowering *l) {
    int asked = l->placement.microbatches;
    l->unchanged = true;
    l->placement.microbatches = 1;
    if (asked == 1 || (!asked && !may_choose(l))) return STATUS_OK;
    if (any_resident(l->options->resident) && asked)
        return FAIL(l->cx, STATUS_USAGE, NO_LOC,
                    "values that stay on the ranks, as with --carry or --tile, cannot be cut into "
                    "micro-batches; leave out --microbatches");
    if (any_resident(l->options->resident)) return STATUS_OK;
    Batcher b = {.module = l->module};
    b.propagation = propagate_row_split(l->module, &b.rows);
    const Node *blocker = find_blocker(&b);
    if (blocker && asked)
        return REFUSE_NODE(l->cx, blocker,
                           "the rows of the batch are not independent here, so it cannot be cut "
                           "into micro-batches; leave out --microbatches");
    if (blocker || b.rows < 2) return STATUS_OK;
    l->placement.microbatches = asked ? (int)min_i64(asked, b.rows) : choose_count(l, &b);
    if ((int64_t)l->placement.microbatches * b.propagation->entered.n > MAX_NODES)
        return REFUSE(l->cx, FILE_LOC(l->module->path),
                      "%d micro-batches would make more than %d ops; ask for fewer", asked,
                      MAX_NODES);
    if (l->placement.microbatches > 1) repeat_graph(&b, l->placement.microbatches);
    l->unchanged = false;
    return STATUS_OK;
}
