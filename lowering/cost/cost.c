#include "lowering/cost/cost.h"

#include "lowering/cost/work.h"
#include "ops/control/counted.h"
#include "ops/control/manual.h"
#include "ops/quant/block_product.h"
#include "ops/quant/bytes.h"

#include <math.h>
#include <stdlib.h>

static const double START_SECONDS = 0.4e-6;       /* Of any kernel. */
static const double BLOCK_SECONDS = 15e-6;        /* The least work that is worth another thread. */
static const double BARRIER_SECONDS = 1.5e-6;     /* After an op that several threads share. */
static const double FIRST_FETCH_SECONDS = 0.5e-6; /* Until weights stream at full speed. */
static const double HIDDEN_WEIGHT_SHARE = 0.3;
/* The kernels of 8-bit products get only this part of the memory's bandwidth for their weights. */
static const double INTEGER_STREAMING_SPEED = 0.55;
/* A step of a vector loop loads and stores, and takes as long as so much of a matrix product. */
static const double FLOPS_PER_STEP = 6;
/* Over that of an f32 product: the speeds of one that unpacks quantised weights to f32, and of one
 * that multiplies vectors of bytes. */
static const double UNPACKING_SPEED = 0.9, BYTE_VECTOR_SPEED = 2.5;
/* A matrix unit's partly filled tiles, and readying weights for it, cost as much as these. */
static const double EXTRA_ROWS = 24;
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

/* Of all its threads: GFLOP/s of products. */
static double device_speed(const CostModel *model, int device) {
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

/* Of a product's arithmetic, if it had so many more rows. Bytes are multiplied on a matrix unit if
 * they are stated to be far faster than floats, but its tiles never make them slower than vectors.
 */
static double product_seconds(const Costs *c, const Node *n, const OpWork *w, double extra_rows) {
    const double on_floats = w->flops / (c->gflops * 1e9);
    if (!is_integer_product(n) && !rounds_activations(n))
        return is_block_product(n) ? on_floats / UNPACKING_SPEED : on_floats;
    if (w->flops == 0) return 0;
    const double gflops = is_integer_product(n) ? c->int8_gflops : c->quantised_gflops;
    const double at_best = w->flops / (gflops * 1e9);
    const double on_tiles = at_best / w->fill * (1 + extra_rows / w->rows);
    return fmax(at_best, fmin(on_tiles, on_floats / BYTE_VECTOR_SPEED));
}

/* A matrix kernel fetches its next weights while it computes. That of quantised blocks reads them
 * in order, and so takes little more than the longer of the two times. */
static double hidden_seconds(const Node *n, double computing, double streaming) {
    if (!is_block_product(n)) return HIDDEN_WEIGHT_SHARE * fmin(computing, streaming);
    return fmin(computing + streaming - hypot(computing, streaming), streaming);
}

static OpCost kernel_cost(const Costs *c, int threads, const Node *n, const OpWork *w) {
    /* A vector holds half as many doubles. */
    const double width = n->out[0]->type.dtype == DTYPE_F64 ? 2 : 1;
    const double arithmetic = width * product_seconds(c, n, w, 0);
    const double steps = width * w->steps * FLOPS_PER_STEP / (c->gflops * 1e9);
    /* What the op before has written is still in the cache, as far as it fits there. */
    const double cached = fmin(w->bytes, CACHE_BYTES * threads);
    const double moving =
        ((cached + w->reread_bytes) / c->cache_gbps + (w->bytes - cached) / c->memory_gbps) * 1e-9;
    const double gbps = c->memory_gbps * (is_integer_product(n) ? INTEGER_STREAMING_SPEED : 1);
    const double streaming = w->weight_bytes / (gbps * 1e9);
    const double extra = width * product_seconds(c, n, w, EXTRA_ROWS) - arithmetic;
    const double hidden = hidden_seconds(n, arithmetic + extra, streaming);
    return (OpCost){.scaling = arithmetic + steps + moving,
                    .fixed = START_SECONDS + fmin(streaming, FIRST_FETCH_SECONDS) + streaming +
                             extra - hidden,
                    .threads = threads};
}

double predicted_trips(const Node *n) {
    int64_t trips = counted_trips(n);
    return trips < 0 ? 1 : (double)trips;
}

/* Its target is known only at run time, so it counts as the slowest link of the job. */
static double dma_seconds(const CostModel *model, const Node *dma) {
    const double bytes = (double)type_bytes(&dma->in[0]->type);
    const IntVec hosts = model->host_of_rank;
    double between_hosts = 0;
    bool has_several = false;
    for (int rank = 0; rank < hosts.n; rank++) {
        if (rank && hosts.at[rank] == hosts.at[rank - 1]) continue;
        const CostModel own = {.costs = config_rank_costs(model->options->config, rank)};
        between_hosts = fmax(between_hosts, network_seconds(&own, bytes));
        has_several = rank > 0;
    }
    if (has_several) return between_hosts;
    return model->costs.host_latency_us * 1e-6 + bytes / (model->costs.host_gbps * 1e9);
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
    const OpWork work = op_work(constants, n, device);
    return kernel_cost(&alike->costs, alike->threads, n, &work);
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
