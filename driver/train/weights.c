#include "driver/train/weights.h"

#include <math.h>

#include "launcher/run/parallel_job.h"
#include "ops/registry.h"

enum { UPDATE_BLOCK_ELEMENTS = 1 << 15 };

static void list_variables(Arena *a, const Module *m, Weights *w) {
    for (int f = 0; f < m->funcs.n; f++)
        EACH_NODE(n, &m->funcs.at[f]->body)
            if (node_is(n, &op_variable))
                PUSH(a, &w->all, (Weight){node_string(n, "name", ""), n->out[0]});
    for (int i = 0; i < w->all.n; i++)
        *map_slot_name(a, &w->by_name, w->all.at[i].name) = &w->all.at[i];
    for (int f = 0; f < m->funcs.n; f++)
        EACH_NODE(n, &m->funcs.at[f]->body)
            if (node_is(n, &op_gradient))
                weights_find(w, node_string(n, "name", ""))->has_gradient = true;
    const RankProgram *program = executor_program(w->executor);
    for (int i = 0; i < program->variables.n; i++)
        weights_find(w, program->variables.at[i]->name)->own = program->variables.at[i];
}

Status weights_new(Arena *a, const Router *router, const Module *lowered, const Executor *executor,
                   Optimiser optimiser, Weights **out) {
    Weights *w = *out = NEW(a, Weights);
    *w = (Weights){router, executor};
    list_variables(a, lowered, w);
    EACH_ITEM(Weight, x, &w->all) {
        TRY(dist_like(a, lowered, x->value, &x->parts[0]));
        if (x->own) x->parts[0].data = executor_address(executor, x->own->value);
        if (!x->has_gradient) continue;
        for (int part = 1; part < state_parts(optimiser); part++) {
            x->parts[part] = x->parts[0];
            arena_defer(a, dist_free, &x->parts[part]);
            TRY(dist_allocate(a->cx, router->world, true, &x->parts[part]));
        }
        Type tile = dist_tile(&x->parts[0], router->world->rank);
        w->moment_bytes += (state_parts(optimiser) - 1) * type_bytes(&tile);
        for (int64_t at = 0, n = type_elements(&tile); at < n; at += UPDATE_BLOCK_ELEMENTS)
            PUSH(a, &w->blocks,
                 (UpdateBlock){
                     .weight = x, .begin = at, .end = min_i64(at + UPDATE_BLOCK_ELEMENTS, n)});
    }
    w->squares = NEW_ARRAY(a, double, w->blocks.n + router->world->size);
    return STATUS_OK;
}

static int replicas(const Layout *l) {
    int count = 1;
    for (int d = 0; d < l->mesh->n_dims; d++)
        if (l->splits[d].kind == SPLIT_WHOLE) count *= (int)l->mesh->dims[d].size;
    return count;
}

static bool square_block(const void *weights, const Work *work) {
    const Weights *w = weights;
    const UpdateBlock *block = &w->blocks.at[work->block];
    const Weight *x = block->weight;
    const void *gradient = executor_address(w->executor, x->own->gradient);
    w->squares[work->block] =
        sum_of_squares(x->value->type.dtype, gradient, block->begin, block->end) /
        replicas(&x->parts[0].layout);
    return true;
}

Status weights_gradient_norm(const Weights *w, int threads, double *out) {
    const World *world = w->router->world;
    Ctx *cx = w->router->scratch->cx;
    Job job = {.run = square_block, .params = w, .n_blocks = w->blocks.n};
    job_run_parallel(&job, (Work){0}, threads, 0);
    double own = 0, all = 0, *by_rank = w->squares + w->blocks.n;
    for (int i = 0; i < w->blocks.n; i++) own += w->squares[i];
    TRY(world_gather(cx, world, &own, sizeof own, by_rank));
    for (int rank = 0; rank < world->size; rank++) all += by_rank[rank];
    *out = sqrt(all);
    return world_share(cx, world, out, sizeof *out);
}

/* Its one operand is the Update. */
static bool update_block(const void *weights, const Work *work) {
    const Weights *w = weights;
    const UpdateBlock *block = &w->blocks.at[work->block];
    const Weight *x = block->weight;
    void *state[MAX_STATE_PARTS];
    for (int part = 0; part < MAX_STATE_PARTS; part++) state[part] = x->parts[part].data;
    optimiser_apply(work->data[0], x->value->type.dtype, state,
                    executor_address(w->executor, x->own->gradient), block->begin, block->end);
    return true;
}

void weights_update(const Weights *w, const Update *update, int threads) {
    Job job = {.run = update_block, .params = w, .n_blocks = w->blocks.n};
    job_run_parallel(&job, (Work){.data = (void *[]){(void *)update}}, threads, 0);
}

Status weights_copy(const Weights *from, const Weights *to) {
    EACH_ITEM(const Weight, x, &from->all) {
        const Weight *same = weights_find(to, x->name);
        if (same) TRY(dist_redistribute(from->router, &x->parts[0], &same->parts[0]));
    }
    return STATUS_OK;
}
