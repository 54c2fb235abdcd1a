#include "driver/explain/shares.h"

#include <math.h>
#include <stdlib.h>

#include "lowering/cost/cost.h"
#include "lowering/cost/shares.h"
#include "lowering/graph.h"

/* Fewer hosts are faster if they are predicted to take less than this share of the time. */
static const double FASTER_SHARE = 0.97;

/* Each try searches for a split, which takes long on many ranks. */
enum { MOST_KINDS_TRIED = 4, MOST_KINDS_TRIED_ON_MANY_RANKS = 1 };

/* ---- Shares */

bool has_unequal_shares(const Module *lowered, const LowerOptions *options) {
    for (int i = 0; i < lowered->meshes.n; i++)
        if (mesh_has_shares(lowered->meshes.at[i])) return true;
    return ranks_differ(options, lowered->assignment.n);
}

/* The part of `v` that the device holds. */
static double part_held(const Value *v, int device) {
    const int position = v && v->layout ? mesh_position(v->layout->mesh, device) : -1;
    if (position < 0 || type_elements(&v->type) == 0) return 1;
    const Tile tile = layout_tile(v->layout, &v->type, position);
    return (double)type_elements(&tile.type) / (double)type_elements(&v->type);
}

/* An op that states no arithmetic counts once for each element of its result. */
static void add_work(const Module *m, const bool *constants, const Region *r, double times,
                     RankShare *ranks) {
    EACH_NODE(n, r) {
        for (int k = 0; k < n->n_regions; k++)
            add_work(m, constants, n->regions[k], times * predicted_trips(n), ranks);
        if (!n->op->prepare || node_has(n, OP_VIEW) || !n->n_out || !n->mesh ||
            constants[n->out[0]->id])
            continue;
        const double work =
            n->op->flops ? n->op->flops(n) : (double)type_elements(&n->out[0]->type);
        for (int position = 0; position < n->mesh->n_devices; position++) {
            const int device = n->mesh->devices[position];
            double part = part_held(n->out[0], device);
            for (int i = 0; n->op->flops && i < n->n_in; i++)
                part = fmin(part, part_held(n->in[i], device));
            ranks[m->assignment.at[device]].work += times * work * part;
        }
    }
}

RankShares list_rank_shares(Arena *a, const Lowering *typed, const Module *lowered) {
    const int n = lowered->assignment.n;
    RankShare *ranks = NEW_ARRAY(a, RankShare, n);
    const bool *constants = find_constants(lowered, ALL_CONSTANTS);
    for (int f = 0; f < lowered->funcs.n; f++)
        add_work(lowered, constants, &lowered->funcs.at[f]->body, 1, ranks);
    const double *speeds = rank_speeds(a, typed->module, typed->options, n);
    double speed = 0, work = 0;
    for (int r = 0; r < n; r++) speed += speeds[r], work += ranks[r].work;
    for (int r = 0; r < n; r++)
        ranks[r] = (RankShare){.host = config_host(typed->options->config, r),
                               .speed = speeds[r] / speed,
                               .work = work > 0 ? ranks[r].work / work : 0,
                               .memory_limit = rank_memory_limit(typed->options, r)};
    return (RankShares){.at = ranks, .n = n, .capacity = n};
}

/* ---- Fewer hosts */

typedef struct {
    int number;
    int share; /* Of its slowest rank. */
    int link;  /* The nearest power of two to its link's speed. */
    int n_ranks;
} Host;

typedef VEC(Host) Hosts;

static int compare_kinds(const Host *a, const Host *b) {
    return a->share != b->share ? a->share - b->share
           : a->link != b->link ? a->link - b->link
                                : a->n_ranks - b->n_ranks;
}

/* Of like hosts the last comes first, so that rank 0's tends to stay. */
static int slowest_first(const void *left, const void *right) {
    const Host *a = left, *b = right;
    return compare_kinds(a, b) ? compare_kinds(a, b) : b->number - a->number;
}

static Hosts list_hosts(Arena *a, const Lowering *typed) {
    const LowerOptions *options = typed->options;
    const IntVec shares = starting_shares(a, typed->module, options, options->n_ranks);
    Hosts hosts = {.at = NEW_ARRAY(a, Host, options->n_ranks)};
    Map by_number = {0};
    for (int rank = 0; rank < options->n_ranks; rank++) {
        const int number = config_host(options->config, rank);
        void **slot = map_slot(a, &by_number, &number, sizeof number);
        if (!*slot) {
            const double gbps = config_rank_costs(options->config, rank).network_gbps;
            hosts.at[hosts.n] =
                (Host){.number = number, .share = MAX_SHARE, .link = (int)lround(log2(gbps))};
            *slot = &hosts.at[hosts.n++];
        }
        Host *host = *slot;
        host->share = (int)min_i64(host->share, shares.n ? shares.at[rank] : 1);
        host->n_ranks++;
    }
    qsort(hosts.at, (size_t)hosts.n, sizeof *hosts.at, slowest_first);
    return hosts;
}

static Status try_without(const Lowering *typed, Hosts hosts, int first, int end,
                          FewerHosts *best) {
    if (end - first == hosts.n) return STATUS_OK;
    Arena *a = typed->module->arena;
    const MeshConfig *config = typed->options->config;
    Map gone = {0};
    for (int i = first; i < end; i++)
        *map_slot(a, &gone, &hosts.at[i].number, sizeof(int)) = &hosts.at[i];
    FewerHosts tried = {.all_ms = best->all_ms};
    IntVec kept = {0};
    for (int rank = 0; rank < typed->options->n_ranks; rank++) {
        const int host = config_host(config, rank);
        IntVec *list = map_get(&gone, &host, sizeof host) ? &tried.ranks : &kept;
        PUSH(a, list, rank);
    }
    for (int i = first; i < end; i++) PUSH(a, &tried.hosts, hosts.at[i].number);
    LowerOptions options = *typed->options;
    options.n_ranks = kept.n;
    options.config = config_of_ranks(a, config, kept);
    Lowering fewer = *typed;
    fewer.options = &options;
    Candidate c;
    bool fits = false;
    TRY(choose_split(&fewer, measure_ranks, &c, &fits, &(Candidates){0}));
    if (fits && c.predicted_ms == 0) TRY(measure_memory(&fewer, measure_ranks, &c));
    tried.split = c.split;
    tried.predicted_ms = c.predicted_ms;
    if (fits && tried.predicted_ms < best->predicted_ms) *best = tried;
    return STATUS_OK;
}

static int ascending(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

Status find_hosts_to_leave_out(const Lowering *typed, double all_ms, FewerHosts *out) {
    const LowerOptions *options = typed->options;
    *out = (FewerHosts){.predicted_ms = FASTER_SHARE * all_ms, .all_ms = all_ms};
    /* An assignment and a caller's tiles hold for no other number of ranks. */
    if (!options->config || options->config->assignment.n || typed->module->assignment.n ||
        options->resident.tiled.n)
        return STATUS_OK;
    const Hosts hosts = list_hosts(typed->module->arena, typed);
    int kinds_left =
        options->n_ranks > MAX_RANKS_ALL_TRIED ? MOST_KINDS_TRIED_ON_MANY_RANKS : MOST_KINDS_TRIED;
    for (int first = 0, end = 0; first < hosts.n && kinds_left--; first = end) {
        while (end < hosts.n && compare_kinds(&hosts.at[first], &hosts.at[end]) == 0) end++;
        TRY(try_without(typed, hosts, first, first + 1, out));
        if (end > first + 1) TRY(try_without(typed, hosts, first, end, out));
        if (first > 0) TRY(try_without(typed, hosts, 0, end, out));
    }
    if (out->hosts.n) qsort(out->hosts.at, (size_t)out->hosts.n, sizeof(int), ascending);
    return STATUS_OK;
}
