#include "lowering/shard/cost.h"

#include "ops/control/counted.h"
#include "ops/control/manual.h"
#include "ops/quant/block_product.h"
#include "ops/quant/bytes.h"

#include <math.h>
#include <stdlib.h>

static const double START_SECONDS = 0.2e-6;   /* Of any kernel. */
static const double BLOCK_SECONDS = 15e-6;    /* The least work that is worth another thread. */
static const double BARRIER_SECONDS = 1.5e-6; /* After an op that several threads share. */
/* A matrix kernel fetches its next weights while it computes, and so hides part of that. */
static const double EXPOSED_WEIGHT_SHARE = 0.5;
/* The speed of an f32 product that unpacks quantised weights, over that of a plain one. */
static const double UNPACKING_SPEED = 0.9;
static const double CACHE_BYTES = 1 << 20; /* For each thread. */

/* ---- Devices */

CostModel cost_model(const Module *m, const LowerOptions *options) {
    const MeshConfig *config = options->config;
    CostModel model = {.module = m,
                       .options = options,
                       .host_of_rank = config ? config->host_of_rank : (IntVec){0},
                       .assignment = m->assignment,
                       .costs = config_costs(config),
                       .threads = rank_threads(options, 0),
                       .are_alike = true,
                       .judged = NEW(m->arena, Map)};
    const Costs first = config_rank_costs(config, 0);
    const int n_listed = model.host_of_rank.n, n = n_listed + (m->assignment.n > n_listed);
    for (int rank = 1; model.are_alike && rank < n; rank++)
        model.are_alike = rank_threads(options, rank) == model.threads &&
                          costs_equal(config_rank_costs(config, rank), first);
    if (model.are_alike) model.costs = first;
    return model;
}

static int rank_of(const CostModel *model, int device) {
    return device < model->assignment.n ? model->assignment.at[device] : device;
}

int host_of(const CostModel *model, int device) {
    int rank = rank_of(model, device);
    return rank < model->host_of_rank.n ? model->host_of_rank.at[rank] : 0;
}

Costs device_costs(const CostModel *model, int device) {
    if (model->are_alike) return model->costs;
    return config_rank_costs(model->options->config, rank_of(model, device));
}

static int device_threads(const CostModel *model, int device) {
    return model->are_alike ? model->threads : rank_threads(model->options, rank_of(model, device));
}

CostModel cost_model_of(const CostModel *model, int device) {
    CostModel alike = *model;
    alike.costs = device_costs(model, device);
    alike.threads = device_threads(model, device);
    alike.are_alike = true;
    return alike;
}

double device_speed(const CostModel *model, int device) {
    return device_costs(model, device).gflops * device_threads(model, device);
}

double device_bandwidth(const CostModel *model, int device) {
    return device_costs(model, device).memory_gbps * device_threads(model, device);
}

double network_seconds(const CostModel *model, double bytes) {
    return model->costs.network_latency_us * 1e-6 + bytes / (model->costs.network_gbps * 1e9);
}

typedef struct {
    int position;
    double speed, load; /* The load is its share over its speed. */
} Judged;

typedef VEC(Judged) JudgedVec;

static int by_falling_load(const void *left, const void *right) {
    const Judged *a = left, *b = right;
    return a->load != b->load ? (a->load < b->load) - (a->load > b->load)
                              : a->position - b->position;
}

/* Of devices with the same speeds and shares, the first has the largest tiles. Of very many kinds,
 * only the most loaded are kept, and the slowest for ops that are not split. */
static JudgedVec judged_positions(const CostModel *model, const Mesh *mesh) {
    enum { MOST_JUDGED = 32 };
    Arena *a = model->module->arena;
    void **slot = map_slot(a, model->judged, &mesh, sizeof(const Mesh *));
    if (*slot) return *(const JudgedVec *)*slot;
    JudgedVec *judged = *slot = NEW(a, JudgedVec);
    Map kinds = {0};
    Judged slowest = {.speed = INFINITY};
    for (int position = 0; position < mesh->n_devices; position++) {
        const int device = mesh->devices[position];
        struct {
            Costs costs;
            double threads, shares[MAX_MESH_DIMS];
        } kind = {.costs = device_costs(model, device), .threads = device_threads(model, device)};
        Judged j = {.position = position, .speed = device_speed(model, device)};
        j.load = 1 / j.speed;
        for (int d = 0; d < mesh->n_dims; d++)
            j.load *= kind.shares[d] =
                dim_share(&mesh->dims[d], mesh_coordinate(mesh, position, d));
        void **seen = map_slot(a, &kinds, &kind, sizeof kind);
        if (!*seen) PUSH(a, judged, j);
        *seen = judged;
        if (j.speed < slowest.speed) slowest = j;
    }
    if (judged->n > MOST_JUDGED) {
        qsort(judged->at, (size_t)judged->n, sizeof(Judged), by_falling_load);
        judged->n = MOST_JUDGED;
        judged->at[MOST_JUDGED - 1] = slowest;
    }
    return *judged;
}

/* ---- Ops */

/* Of one device's tiles. */
typedef struct {
    double read, weights, written; /* In bytes. */
    double share;                  /* Of the whole op's arithmetic. */
} Footprint;

/* A `device` of -1 stands for whichever has the largest tile. */
static double tile_bytes(const Value *v, int device, double *share) {
    double whole = (double)type_bytes(&v->type);
    if (!v->layout || v->layout->mesh->n_devices == 1 || whole == 0) return whole;
    const Mesh *mesh = v->layout->mesh;
    int position = device < 0 ? -1 : mesh_position(mesh, device);
    Tile tile = layout_tile(v->layout, &v->type, position < 0 ? mesh->fullest : position);
    *share = fmin(*share, (double)type_bytes(&tile.type) / whole);
    return (double)type_bytes(&tile.type);
}

static Footprint footprint(const bool *constants, const Node *n, int device) {
    Footprint f = {.share = 1};
    for (int i = 0; i < n->n_out; i++) f.written += tile_bytes(n->out[i], device, &f.share);
    for (int i = 0; i < n->n_in; i++)
        if (n->in[i])
            *(constants[n->in[i]->id] ? &f.weights : &f.read) +=
                tile_bytes(n->in[i], device, &f.share);
    return f;
}

/* Of a product's weights, the most that it reads: of experts, only those that are chosen. */
static double share_chosen(const Node *n) {
    const Value *chosen = node_is(n, &op_GroupedMatMul) ? n->in[2]
                          : is_block_product(n)         ? node_input(n, PRODUCT_CHOSEN)
                                                        : NULL;
    if (!chosen) return 1;
    return fmin(1, (double)type_elements(&chosen->type) / (double)n->in[1]->type.dims[0]);
}

static double gflops_for(const Costs *c, const Node *n) {
    if (is_integer_product(n)) return c->int8_gflops;
    if (rounds_activations(n)) return c->quantised_gflops;
    if (is_block_product(n)) return c->gflops * UNPACKING_SPEED;
    /* A vector holds half as many doubles. */
    return c->gflops / (n->out[0]->type.dtype == DTYPE_F64 ? 2 : 1);
}

/* What the op before has written is still in the cache, as far as it fits there. */
static double pass_seconds(const Costs *c, int threads, double bytes) {
    double cached = fmin(bytes, CACHE_BYTES * threads);
    return (cached / c->cache_gbps + (bytes - cached) / c->memory_gbps) * 1e-9;
}

static OpCost kernel_cost(const Costs *c, int threads, const Node *n, Footprint f) {
    OpCost cost = {.fixed = START_SECONDS, .threads = threads};
    if (f.written == 0) return cost;
    if (!n->op->flops) { /* Such an op reads no more of a table than it writes. */
        cost.scaling = pass_seconds(c, threads, f.read + fmin(f.weights, f.written) + f.written);
        return cost;
    }
    double arithmetic = n->op->flops(n) * f.share / (gflops_for(c, n) * 1e9);
    double streaming = f.weights * share_chosen(n) / (c->memory_gbps * 1e9);
    cost.scaling = fmax(arithmetic, pass_seconds(c, threads, f.read + f.written));
    cost.fixed += fmax(streaming * EXPOSED_WEIGHT_SHARE, streaming - arithmetic);
    return cost;
}

double predicted_trips(const Node *n) {
    int64_t trips = counted_trips(n);
    return trips < 0 ? 1 : (double)trips;
}

/* Its target is known only at run time, so it counts as the slowest link of the job. */
static double dma_seconds(const CostModel *model, const Node *dma) {
    const Costs *c = &model->costs;
    const double bytes = (double)type_bytes(&dma->in[0]->type);
    for (int rank = 1; rank < model->host_of_rank.n; rank++)
        if (model->host_of_rank.at[rank] != model->host_of_rank.at[0])
            return network_seconds(model, bytes);
    return c->host_latency_us * 1e-6 + bytes / (c->host_gbps * 1e9);
}

static OpCost cost_on(const CostModel *alike, const bool *constants, const Node *n, int device);

static void add_region(const CostModel *alike, const bool *constants, const Region *r, double times,
                       int device, OpCost *cost) {
    EACH_NODE(n, r) {
        OpCost part = cost_on(alike, constants, n, device);
        cost->scaling += times * part.scaling;
        cost->fixed += times * part.fixed;
    }
}

static OpCost cost_on(const CostModel *alike, const bool *constants, const Node *n, int device) {
    OpCost cost = {.threads = alike->threads};
    for (int r = 0; r < n->n_regions; r++)
        add_region(alike, constants, n->regions[r], predicted_trips(n), device, &cost);
    if (node_is(n, &op_per_device))
        add_region(alike, constants, manual_body(alike->module, n), 1, device, &cost);
    if (node_is(n, &op_dma_start) && has_target(n)) cost.fixed = dma_seconds(alike, n);
    if (!n->op->prepare || (n->op->flags & OP_VIEW) || node_is(n, &op_transfer) ||
        constants[n->out[0]->id])
        return cost;
    return kernel_cost(&alike->costs, alike->threads, n, footprint(constants, n, device));
}

OpCost op_cost(const CostModel *model, const bool *constants, const Node *n) {
    if (model->are_alike || !n->mesh) return cost_on(model, constants, n, -1);
    const JudgedVec judged = judged_positions(model, n->mesh);
    OpCost slowest = {.threads = model->threads};
    for (int i = 0; i < judged.n; i++) {
        const int device = n->mesh->devices[judged.at[i].position];
        const CostModel alike = cost_model_of(model, device);
        const OpCost cost = cost_on(&alike, constants, n, device);
        if (op_seconds(cost, cost.threads) > op_seconds(slowest, slowest.threads)) slowest = cost;
    }
    return slowest;
}

double op_seconds(OpCost cost, int threads) {
    double serial = cost.scaling + cost.fixed;
    double busy = fmin(threads, floor(serial / BLOCK_SECONDS));
    return busy > 1 ? serial / busy + BARRIER_SECONDS : serial;
}
