#include "lowering/cost/shares.h"

#include <math.h>
#include <stdlib.h>

#include "lowering/cost/cost.h"
#include "lowering/graph.h"

/* Measured speeds scatter by this much. */
static const double LIKE_SPEED_RATIO = 1.1;
/* What round numbers may cost: a rank's share, and a dimension's. */
static const double RANK_EXCESS = 0.02, DIMENSION_EXCESS = 0.002;

/* ---- Ranks */

typedef struct {
    Costs costs;
    double threads;
} RankKind;

static RankKind kind_of(const LowerOptions *options, int rank) {
    return (RankKind){.costs = config_rank_costs(options->config, rank),
                      .threads = rank_threads(options, rank)};
}

bool ranks_differ(const LowerOptions *options, int n_ranks) {
    const RankKind first = kind_of(options, 0);
    for (int rank = 1; options->config && rank < n_ranks; rank++) {
        const RankKind kind = kind_of(options, rank);
        if (kind.threads != first.threads || !costs_equal(kind.costs, first.costs) ||
            rank_memory_limit(options, rank) != rank_memory_limit(options, 0))
            return true;
    }
    return false;
}

bool shares_differ(IntVec shares) {
    for (int i = 1; i < shares.n; i++)
        if (shares.at[i] != shares.at[0]) return true;
    return false;
}

/* On an equal part of every op, which may be too small for all of its threads. So the ops decide
 * whether its arithmetic or its memory counts. */
static double rank_speed(const CostModel *all, const bool *constants, int rank, int n_ranks) {
    const CostModel model = cost_model_of(all, rank);
    double seconds = 0;
    EACH_NODE(n, main_body(all->module)) {
        OpCost cost = op_cost(&model, constants, n);
        cost.scaling /= n_ranks;
        cost.fixed /= n_ranks;
        seconds += op_seconds(cost, model.threads);
    }
    return seconds > 0 ? 1 / seconds : 1;
}

double *rank_speeds(Arena *a, const Module *typed, const LowerOptions *options, int n_ranks) {
    CostModel model = cost_model(typed, options);
    model.assignment = (IntVec){0}; /* So that devices are ranks. */
    const bool *constants = find_constants(typed, ALL_CONSTANTS);
    double *speeds = NEW_ARRAY(a, double, n_ranks);
    Map known = {0};
    for (int rank = 0; rank < n_ranks; rank++) {
        const RankKind kind = kind_of(options, rank);
        double **same = (double **)map_slot(a, &known, &kind, sizeof kind);
        speeds[rank] = *same ? **same : rank_speed(&model, constants, rank, n_ranks);
        *same = &speeds[rank];
    }
    return speeds;
}

static int fastest_first(const void *left, const void *right, void *speeds) {
    const int a = *(const int *)left, b = *(const int *)right;
    const double x = ((const double *)speeds)[a], y = ((const double *)speeds)[b];
    return x != y ? (x < y) - (x > y) : a - b;
}

/* Gives the fastest rank, and those that are nearly as fast, their mean speed; and so on. */
static void level_like_speeds(Arena *a, double *speeds, int n) {
    int *order = NEW_ARRAY(a, int, n);
    for (int i = 0; i < n; i++) order[i] = i;
    qsort_r(order, (size_t)n, sizeof *order, fastest_first, speeds);
    for (int first = 0, end = 0; first < n; first = end) {
        double sum = 0;
        while (end < n && speeds[order[end]] * LIKE_SPEED_RATIO >= speeds[order[first]])
            sum += speeds[order[end++]];
        for (int i = first; i < end; i++) speeds[order[i]] = sum / (end - first);
    }
}

IntVec starting_shares(Arena *a, const Module *typed, const LowerOptions *options, int n_ranks) {
    if (options->shares.n == n_ranks) return options->shares;
    if (!ranks_differ(options, n_ranks)) return (IntVec){0};
    double *speeds = rank_speeds(&typed->cx->scratch, typed, options, n_ranks);
    level_like_speeds(&typed->cx->scratch, speeds, n_ranks);
    return whole_shares(a, speeds, n_ranks, RANK_EXCESS);
}

IntVec whole_shares(Arena *a, const double *amounts, int n, double excess) {
    IntVec shares = {.at = NEW_ARRAY(a, int, n), .n = n, .capacity = n};
    double largest = 0, all = 0;
    for (int i = 0; i < n; i++) largest = fmax(largest, amounts[i]), all += amounts[i];
    for (int top = 1; top <= MAX_SHARE; top++) {
        double sum = 0, fullest = 0;
        for (int i = 0; i < n; i++) {
            sum += shares.at[i] = (int)fmax(round(amounts[i] / largest * top), 1);
            fullest = fmax(fullest, shares.at[i] / amounts[i]);
        }
        if (fullest * all / sum <= 1 + excess) break;
    }
    return shares;
}

/* ---- Meshes */

int device_share(const Module *m, IntVec shares, int device) {
    return shares.n ? shares.at[m->assignment.at[device]] : 1;
}

typedef struct {
    Mesh shape;         /* Only its dimensions' sizes and its number of devices. */
    double *capacities; /* By position. */
} Grid;

/* Each dimension in turn, from `first` on, gives each of its coordinates all that the slowest
 * device there has to spare. Returns the work that the grid then does. */
static double fill_dimensions(Arena *a, const Grid *g, int first, double **amounts) {
    const Mesh *shape = &g->shape;
    double *spare = COPY_ARRAY(a, double, g->capacities, shape->n_devices), work = 1;
    for (int turn = 0; turn < shape->n_dims; turn++) {
        const int d = (first + turn) % shape->n_dims;
        double *own = amounts[d] = NEW_ARRAY(a, double, shape->dims[d].size), sum = 0;
        for (int position = 0; position < shape->n_devices; position++) {
            double *least = &own[mesh_coordinate(shape, position, d)];
            if (*least == 0 || spare[position] < *least) *least = spare[position];
        }
        for (int position = 0; position < shape->n_devices; position++)
            spare[position] /= own[mesh_coordinate(shape, position, d)];
        for (int i = 0; i < shape->dims[d].size; i++) sum += own[i];
        work *= sum;
    }
    return work;
}

void share_dimensions(Arena *a, const Module *m, IntVec shares, int first, MeshDim *dims,
                      int n_dims) {
    if (!shares.n) return;
    Grid g = {.shape = {.n_dims = n_dims, .n_devices = 1}};
    for (int d = 0; d < n_dims; d++) g.shape.dims[d] = dims[d], g.shape.n_devices *= dims[d].size;
    g.capacities = NEW_ARRAY(a, double, g.shape.n_devices);
    for (int i = 0; i < g.shape.n_devices; i++)
        g.capacities[i] = device_share(m, shares, first + i);
    double most = 0;
    /* Of equals the innermost comes first: it divides the weights, and so their memory. */
    for (int start = n_dims - 1; start >= 0; start--) {
        double *amounts[MAX_MESH_DIMS] = {0};
        const double work = fill_dimensions(a, &g, start, amounts);
        if (work <= most * (1 + DIMENSION_EXCESS)) continue;
        most = work;
        for (int d = 0; d < n_dims; d++)
            dims[d].shares = whole_shares(a, amounts[d], dims[d].size, DIMENSION_EXCESS).at;
    }
}

static int64_t total_share(const MeshDim *dim) {
    if (!dim->shares) return dim->size;
    int64_t total = 0;
    for (int i = 0; i < dim->size; i = dim->run_ends[i])
        total += (int64_t)(dim->run_ends[i] - i) * dim->shares[i];
    return total;
}

double deal_imbalance(const MeshDim *dim, int64_t units) {
    double slowest = 0;
    for (int i = 0; i < dim->size; i = dim->shares ? dim->run_ends[i] : dim->size)
        slowest =
            fmax(slowest, (double)range_length(dealt_units(dim, units, i)) / dim_share(dim, i));
    return slowest * (double)total_share(dim) / (double)units;
}

/* The inverse of its part: a whole number if the shares are equal. */
static double times_in_mesh(const Mesh *mesh, int position) {
    double times = 1;
    for (int d = 0; d < mesh->n_dims; d++) {
        const MeshDim *dim = &mesh->dims[d];
        times *= (double)total_share(dim) / dim_share(dim, mesh_coordinate(mesh, position, d));
    }
    return times;
}

double part_of_mesh(const Mesh *mesh, int position) { return 1 / times_in_mesh(mesh, position); }

double mesh_capacity(const Module *m, IntVec shares, const Mesh *mesh) {
    double capacity = INFINITY;
    for (int position = 0; position < mesh->n_devices; position++)
        capacity = fmin(capacity, device_share(m, shares, mesh->devices[position]) *
                                      times_in_mesh(mesh, position));
    return capacity;
}
