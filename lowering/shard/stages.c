#include "lowering/shard/stages.h"

#include <math.h>

#include "lowering/cost/cost.h"
#include "lowering/cost/shares.h"
#include "lowering/graph.h"
#include "ops/build.h"

/* How far a stage may be from its fair share for the sake of a narrower cut. */
static const double BALANCE_SLACK = 0.25;
/* Of the memory limit, what weights may take before stages are balanced by memory instead. */
static const double WEIGHT_SHARE_OF_LIMIT = 0.7;
static const double LARGE_WEIGHT_BYTES = 16 << 10;

/* Each array has an entry for every cut: entry i is about the cut before node i. */
typedef struct {
    int n;
    double *seconds;  /* Of the nodes before the cut. */
    double *weights;  /* Their weights' bytes. */
    double *large;    /* Of those, the large stored ones: they are the same for any shapes. */
    double *crossing; /* Seconds to send what lives across it. */
} Profile;

static void add_unseen_weights(Profile *p, int cut, const Value *v, bool *seen) {
    if (seen[v->id]) return;
    seen[v->id] = true;
    double bytes = v->def->n_in ? 0 : (double)type_bytes(&v->type);
    p->weights[cut] += bytes;
    if (value_stored(v) && bytes >= LARGE_WEIGHT_BYTES) p->large[cut] += bytes;
    for (int i = 0; i < v->def->n_in; i++)
        if (v->def->in[i]) add_unseen_weights(p, cut, v->def->in[i], seen);
}

static Profile profile(const Lowering *l, const bool *constants, NodeVec nodes) {
    Arena *scratch = &l->cx->scratch;
    CostModel model = cost_model(l->module, l->options);
    Profile p = {.n = nodes.n,
                 .seconds = NEW_ARRAY(scratch, double, nodes.n + 1),
                 .weights = NEW_ARRAY(scratch, double, nodes.n + 1),
                 .large = NEW_ARRAY(scratch, double, nodes.n + 1),
                 .crossing = NEW_ARRAY(scratch, double, nodes.n + 2)};
    bool *seen = NEW_ARRAY(scratch, bool, l->module->n_values);
    int *last_use = NEW_ARRAY(scratch, int, l->module->n_values);
    ValueVec uses = {0};
    for (int i = 0; i < nodes.n; i++) {
        p.seconds[i + 1] = p.seconds[i] + op_seconds(op_cost(&model, constants, nodes.at[i]), 1);
        p.weights[i + 1] = p.weights[i];
        /* Attention's pages or carried cache must stay where they are, just as a weight must. */
        bool keeps_cache = node_has(nodes.at[i], OP_PAGED) ||
                           (l->options->carry.n && node_is(nodes.at[i], &op_attention));
        p.large[i + 1] = p.large[i] + keeps_cache * LARGE_WEIGHT_BYTES;
        node_dependencies(scratch, nodes.at[i], &uses);
        for (int k = 0; k < uses.n; k++) {
            last_use[uses.at[k]->id] = i;
            if (constants[uses.at[k]->id]) add_unseen_weights(&p, i + 1, uses.at[k], seen);
        }
    }
    for (int i = 0; i < nodes.n; i++)
        for (int k = 0; k < nodes.at[i]->n_out; k++) {
            const Value *v = nodes.at[i]->out[k];
            if (last_use[v->id] <= i) continue;
            double seconds = network_seconds(&model, (double)type_bytes(&v->type));
            p.crossing[i + 1] += seconds;
            p.crossing[last_use[v->id] + 1] -= seconds;
        }
    for (int i = 0; i < nodes.n; i++) p.crossing[i + 1] += p.crossing[i];
    return p;
}

/* The best cut from `lowest` to `highest` for a stage that starts at `start` and should take
 * `share` of `load`. */
static int choose_cut(const Profile *p, const double *load, int start, int lowest, int highest,
                      double share) {
    double seconds_per_load = load[p->n] > 0 ? p->seconds[p->n] / load[p->n] : 0;
    int nearest = lowest, best = -1;
    double nearest_miss = INFINITY, best_score = INFINITY;
    for (int cut = lowest; cut <= highest; cut++) {
        double excess = load[cut] - load[start] - share, miss = fabs(excess);
        if (miss < nearest_miss) nearest = cut, nearest_miss = miss;
        if (excess > BALANCE_SLACK * share && miss > nearest_miss) break;
        double score = miss * seconds_per_load + p->crossing[cut];
        if (miss <= BALANCE_SLACK * share && score <= best_score) best = cut, best_score = score;
    }
    if (best >= 0) return best;
    /* No cut is near. Of those that are equally far, take the narrowest. */
    best = nearest;
    for (int cut = nearest; cut <= highest && load[cut] - load[nearest] <= 0.05 * share; cut++)
        if (p->crossing[cut] <= p->crossing[best]) best = cut;
    for (int cut = nearest; cut >= lowest && load[nearest] - load[cut] <= 0.05 * share; cut--)
        if (p->crossing[cut] < p->crossing[best]) best = cut;
    return best;
}

/* Narrows the range to the cuts that have most nearly `bytes` of large weights before them. */
static void keep_weights_in_place(const Profile *p, double bytes, int *lowest, int *highest) {
    for (int cut = *lowest; cut <= *highest; cut++)
        if (fabs(p->large[cut] - bytes) < fabs(p->large[*lowest] - bytes)) *lowest = cut;
    while (p->large[*highest] != p->large[*lowest]) --*highest;
}

/* The most that a device's part of a stage's weights takes of its memory limit; 0 without any. */
static double fullest_with(const Lowering *l, const Mesh *mesh, double bytes) {
    double fullest = 0;
    for (int position = 0; position < mesh->n_devices; position++) {
        const int rank = l->module->assignment.at[mesh->devices[position]];
        const int64_t limit = rank_memory_limit(l->options, rank);
        if (limit) fullest = fmax(fullest, bytes * part_of_mesh(mesh, position) / (double)limit);
    }
    return fullest;
}

/* Returns the most that weights take of any device's memory limit. */
static double cut_by(Lowering *l, const Profile *p, const double *load, NodeVec nodes,
                     MeshVec meshes, Cuts kept) {
    int n_stages = (int)min_i64(meshes.n, nodes.n), start = 0;
    double capacity_left = 0, fullest = 0;
    for (int s = 0; s < n_stages; s++)
        capacity_left += mesh_capacity(l->module, l->placement.shares, meshes.at[s]);
    for (int s = 0; s < n_stages; s++) {
        const int stages_after = n_stages - s - 1;
        const double capacity = mesh_capacity(l->module, l->placement.shares, meshes.at[s]);
        double share = (load[p->n] - load[start]) * capacity / capacity_left;
        int lowest = start + 1, highest = p->n - stages_after;
        if (stages_after && kept.n == l->placement.cuts.n)
            keep_weights_in_place(p, (double)kept.at[s], &lowest, &highest);
        int end = stages_after ? choose_cut(p, load, start, lowest, highest, share) : p->n;
        if (stages_after) l->placement.cuts.at[s] = (int64_t)p->large[end];
        fullest = fmax(fullest, fullest_with(l, meshes.at[s], p->weights[end] - p->weights[start]));
        for (; start < end; start++) nodes.at[start]->mesh = meshes.at[s];
        capacity_left -= capacity;
    }
    return fullest;
}

void cut_into_stages(Lowering *l, const bool *constants, NodeVec nodes, MeshVec meshes) {
    int n_cuts = (int)max_i64(min_i64(meshes.n, nodes.n) - 1, 0);
    const Cuts kept = l->placement.cuts;
    l->placement.cuts = (Cuts){NEW_ARRAY(l->module->arena, int64_t, n_cuts), n_cuts};
    Profile p = profile(l, constants, nodes);
    const double fullest = cut_by(l, &p, p.seconds, nodes, meshes, kept);
    if (fullest > WEIGHT_SHARE_OF_LIMIT && cut_by(l, &p, p.weights, nodes, meshes, kept) >= fullest)
        cut_by(l, &p, p.seconds, nodes, meshes, kept);
}
