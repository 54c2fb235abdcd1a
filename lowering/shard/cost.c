#include "lowering/shard/cost.h"

#include "ops/control/counted.h"
#include "ops/control/manual.h"
#include "ops/quant/block_product.h"
#include "ops/quant/bytes.h"

#include <math.h>

static const double START_SECONDS = 0.2e-6;   /* Of any kernel. */
static const double BLOCK_SECONDS = 15e-6;    /* The least work that is worth another thread. */
static const double BARRIER_SECONDS = 1.5e-6; /* After an op that several threads share. */
/* A matrix kernel fetches its next weights while it computes, and so hides part of that. */
static const double EXPOSED_WEIGHT_SHARE = 0.5;
/* The speeds of products with quantised weights, over that of an f32 product. */
static const double INT8_SPEED = 2, UNPACKING_SPEED = 0.9;

CostModel cost_model(const Module *m, const LowerOptions *options) {
    const MeshConfig *config = options->config ? options->config : &(MeshConfig){0};
    return (CostModel){.module = m,
                       .costs = config_costs(config),
                       .threads = (int)max_i64(options->threads, 1),
                       .host_of_rank = config->host_of_rank,
                       .assignment = m->assignment};
}

/* The bytes of the largest tile. Lowers `share` to the part of the tensor that this is. */
static double tile_bytes(const Value *v, double *share) {
    double whole = (double)type_bytes(&v->type);
    if (!v->layout || v->layout->mesh->n_devices == 1 || whole == 0) return whole;
    Tile tile = layout_tile(v->layout, &v->type, v->layout->mesh->fullest);
    *share = fmin(*share, (double)type_bytes(&tile.type) / whole);
    return (double)type_bytes(&tile.type);
}

double predicted_trips(const Node *n) {
    int64_t trips = counted_trips(n);
    return trips < 0 ? 1 : (double)trips;
}

static void add_region(const CostModel *model, const bool *constants, const Region *r, double times,
                       OpCost *cost) {
    EACH_NODE(n, r) {
        OpCost part = op_cost(model, constants, n);
        cost->scaling += times * part.scaling;
        cost->fixed += times * part.fixed;
    }
}

/* Its target is known only at run time, so it counts as the slowest link of the job. */
static double dma_seconds(const CostModel *model, const Node *dma) {
    double bytes = (double)type_bytes(&dma->in[0]->type);
    for (int rank = 1; rank < model->host_of_rank.n; rank++)
        if (model->host_of_rank.at[rank] != model->host_of_rank.at[0])
            return network_seconds(model, bytes);
    return model->costs.host_latency_us * 1e-6 + bytes / (model->costs.host_gbps * 1e9);
}

/* Of a product's weights, the most that it reads: of experts, only those that are chosen. */
static double share_chosen(const Node *n) {
    const Value *chosen = node_is(n, &op_GroupedMatMul) ? n->in[2]
                          : is_block_product(n)         ? node_input(n, PRODUCT_CHOSEN)
                                                        : NULL;
    if (!chosen) return 1;
    return fmin(1, (double)type_elements(&chosen->type) / (double)n->in[1]->type.dims[0]);
}

OpCost op_cost(const CostModel *model, const bool *constants, const Node *n) {
    OpCost cost = {0};
    for (int r = 0; r < n->n_regions; r++)
        add_region(model, constants, n->regions[r], predicted_trips(n), &cost);
    if (node_is(n, &op_per_device))
        add_region(model, constants, manual_body(model->module, n), 1, &cost);
    if (node_is(n, &op_dma_start) && has_target(n)) cost.fixed = dma_seconds(model, n);
    if (!n->op->prepare || (n->op->flags & OP_VIEW) || node_is(n, &op_transfer) ||
        constants[n->out[0]->id])
        return cost;

    double share = 1, written = 0, read = 0, weights = 0;
    for (int i = 0; i < n->n_out; i++) written += tile_bytes(n->out[i], &share);
    for (int i = 0; i < n->n_in; i++)
        if (n->in[i]) *(constants[n->in[i]->id] ? &weights : &read) += tile_bytes(n->in[i], &share);
    double bandwidth = model->costs.memory_gbps * 1e9;
    if (!n->op->flops) /* Such an op reads no more of a table than it writes. */
        return (OpCost){(read + fmin(weights, written) + written) / bandwidth, START_SECONDS};
    /* `gflops` is for f32. A vector holds half as many doubles. */
    double gflops = model->costs.gflops / (n->out[0]->type.dtype == DTYPE_F64 ? 2 : 1);
    if (is_integer_product(n)) gflops *= INT8_SPEED;
    if (is_block_product(n)) gflops *= rounds_activations(n) ? INT8_SPEED : UNPACKING_SPEED;
    weights *= share_chosen(n);
    double arithmetic = n->op->flops(n) * share / (gflops * 1e9);
    double streaming = weights / bandwidth;
    double exposed = fmax(streaming * EXPOSED_WEIGHT_SHARE, streaming - arithmetic);
    return (OpCost){fmax(arithmetic, (read + written) / bandwidth), START_SECONDS + exposed};
}

double op_seconds(OpCost cost, int threads) {
    double serial = cost.scaling + cost.fixed;
    double busy = fmin(threads, floor(serial / BLOCK_SECONDS));
    return busy > 1 ? serial / busy + BARRIER_SECONDS : serial;
}

double network_seconds(const CostModel *model, double bytes) {
    return model->costs.network_latency_us * 1e-6 + bytes / (model->costs.network_gbps * 1e9);
}

int host_of(const CostModel *model, int device) {
    int rank = model->assignment.at[device];
    return rank < model->host_of_rank.n ? model->host_of_rank.at[rank] : 0;
}

typedef struct {
    const CostModel *model;
    int device, element_bytes;
    double latency, seconds;
    int64_t own_elements, other_elements;
} Link;

/* Messages overlap in flight, so each after the first adds only a part of the latency. */
static const double MESSAGE_GAP_SHARE = 0.25;

static void add_box(void *user, int peer, const Box *box) {
    Link *link = user;
    *(peer == link->device ? &link->own_elements : &link->other_elements) += box->elements;
    if (peer == link->device) return;
    const Costs *c = &link->model->costs;
    bool near = host_of(link->model, peer) == host_of(link->model, link->device);
    double latency = (near ? c->host_latency_us : c->network_latency_us) * 1e-6;
    link->latency = fmax(link->latency, latency * (1 - MESSAGE_GAP_SHARE));
    link->seconds +=
        latency * MESSAGE_GAP_SHARE + (double)(box->elements * link->element_bytes) /
                                          ((near ? c->host_gbps : c->network_gbps) * 1e9);
}

/* Of a device that has neighbours on every side, and so gets most halos. */
static int middle_position(const Mesh *mesh) {
    int position = 0;
    for (int d = 0; d < mesh->n_dims; d++)
        position = position * mesh->dims[d].size + mesh->dims[d].size / 2;
    return position;
}

RouteCost route_cost(const CostModel *model, const Route *route) {
    double slowest = 0, busiest = 0;
    for (Side side = SIDE_SOURCE; side <= SIDE_TARGET; side++) {
        const Mesh *mesh = (side == SIDE_SOURCE ? route->from : route->to)->mesh;
        const int judged[] = {0, mesh->n_devices - 1, middle_position(mesh)};
        const int n_judged = layout_is_listed(route->to) ? 3 : 2;
        for (int i = 0; i < n_judged && i < mesh->n_devices; i++) {
            Link link = {.model = model,
                         .device = mesh->devices[judged[i]],
                         .element_bytes = dtype_size(route->type->dtype)};
            route_visit(route, side, link.device, add_box, &link);
            /* One's own part stays where it lies if it is the whole tile, or gets halos. */
            bool in_place = !link.other_elements || layout_is_listed(route->to);
            double copied = in_place ? 0 : 2.0 * (double)link.own_elements;
            busiest = fmax(busiest, link.seconds);
            slowest =
                fmax(slowest, link.latency + link.seconds +
                                  copied * link.element_bytes / (model->costs.memory_gbps * 1e9));
        }
    }
    return (RouteCost){slowest, busiest};
}
