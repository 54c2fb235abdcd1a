/* make-meshes: completes the assignment, so that every rank is exactly one device; adds the host
 * mesh; and, unless the user gave meshes, makes one per pipeline stage of the strategy.
 *
 * A stage is [data, spatial, tensor]. The tensor dimension talks most, so it is innermost, and
 * devices are dealt to ranks host by host, and there domain by domain: its groups then share a NUMA
 * domain, or at least a host, wherever they can. Where ranks differ, each
 * dimension gets shares. */
#include <stdlib.h>

#include "lowering/cost/shares.h"
#include "lowering/graph.h"
#include "lowering/passes.h"

static int compare_by_site(const void *a, const void *b, void *config) {
    const int x = *(const int *)a, y = *(const int *)b;
    const int hosts = config_host(config, x) - config_host(config, y);
    const int domains = config_site(config, x)->domain - config_site(config, y)->domain;
    return hosts ? hosts : domains ? domains : x - y;
}

static Status complete_assignment(Lowering *l, int n_ranks, bool by_host) {
    Module *m = l->module;
    int given = m->assignment.n;
    for (int i = 0; given && i < m->meshes.n; i++)
        if (m->meshes.at[i]->highest >= given)
            return REFUSE(l->cx, m->meshes.at[i]->loc,
                          "the mesh \"%s\" has device %d, but the assignment lists only %d devices",
                          m->meshes.at[i]->name, m->meshes.at[i]->highest, given);
    bool *taken = NEW_ARRAY(&l->cx->scratch, bool, n_ranks);
    for (int i = 0; i < given; i++) {
        int rank = m->assignment.at[i];
        if (rank < 0 || taken[rank])
            return REFUSE(l->cx, FILE_LOC(m->path),
                          "the assignment cannot give rank %d to device %d", rank, i);
        taken[rank] = true;
    }
    for (int rank = 0; rank < n_ranks; rank++)
        if (!taken[rank]) PUSH(m->arena, &m->assignment, rank);
    if (by_host && l->options->config)
        qsort_r(m->assignment.at + given, (size_t)(n_ranks - given), sizeof(int), compare_by_site,
                (void *)l->options->config);
    return STATUS_OK;
}

static Status add_mesh(Module *m, const char *name, const MeshDim *dims, int n_dims, int first) {
    int n_devices = 1;
    for (int i = 0; i < n_dims; i++) n_devices *= dims[i].size;
    int64_t *devices = NEW_ARRAY(&m->cx->scratch, int64_t, n_devices);
    for (int i = 0; i < n_devices; i++) devices[i] = first + i;
    Mesh *mesh = NULL;
    TRY(mesh_new(m->arena, FILE_LOC(m->path), name, dims, n_dims, devices, n_devices, &mesh));
    return module_add_mesh(m, mesh);
}

typedef struct {
    int share, device, rank; /* The largest share on its host. */
} Placed;

static int largest_shares_first(const void *left, const void *right) {
    const Placed *a = left, *b = right;
    return a->share != b->share ? b->share - a->share : a->device - b->device;
}

/* Puts like hosts side by side, from the device `first` on, so that they make groups. */
static void order_hosts_by_share(Lowering *l, int first) {
    Arena *scratch = &l->cx->scratch;
    IntVec *assignment = &l->module->assignment;
    const MeshConfig *config = l->options->config;
    Placed *placed = NEW_ARRAY(scratch, Placed, assignment->n);
    for (int device = first, end = first; device < assignment->n; device = end) {
        const int host = config_host(config, assignment->at[device]);
        int share = 0;
        while (end < assignment->n && config_host(config, assignment->at[end]) == host)
            share = (int)max_i64(share, device_share(l->module, l->placement.shares, end++));
        for (int i = device; i < end; i++)
            placed[i] = (Placed){.share = share, .device = i, .rank = assignment->at[i]};
    }
    qsort(placed + first, (size_t)(assignment->n - first), sizeof *placed, largest_shares_first);
    for (int device = first; device < assignment->n; device++)
        assignment->at[device] = placed[device].rank;
}

/* The devices before `n_stated` keep their ranks. */
static Status add_stages(Lowering *l, int n_ranks, int n_stated) {
    Strategy s = l->placement.split;
    if (strategy_is_auto(s)) s = unsplit_strategy(), s.pipeline = STRATEGY_REST;
    int *rest = s.pipeline < 0 ? &s.pipeline
                : s.tensor < 0 ? &s.tensor
                : s.data < 0   ? &s.data
                               : &s.spatial;
    if (*rest == STRATEGY_REST) *rest = (int)max_i64(1, n_ranks / strategy_ranks(s));
    if (strategy_ranks(s) != n_ranks)
        return FAIL(l->cx, STATUS_USAGE, NO_LOC,
                    "--split %s does not fit %d ranks: the product of its factors must be -n",
                    strategy_text(&l->cx->scratch, l->placement.split), n_ranks);
    l->placement.split = s;
    MeshDim dims[3];
    int n_dims = 0;
    if (s.data > 1) dims[n_dims++] = (MeshDim){"data", s.data};
    if (s.spatial > 1) dims[n_dims++] = (MeshDim){"spatial", s.spatial};
    if (s.tensor > 1) dims[n_dims++] = (MeshDim){"tensor", s.tensor};
    if (l->placement.shares.n && n_dims + (s.pipeline > 1) > 1) order_hosts_by_share(l, n_stated);
    for (int stage = 0; stage < s.pipeline; stage++) {
        Arena *scratch = &l->cx->scratch;
        const int first = stage * s.data * s.spatial * s.tensor;
        share_dimensions(scratch, l->module, l->placement.shares, first, dims, n_dims);
        TRY(add_mesh(l->module, arena_printf(scratch, "stage%d", stage), dims, n_dims, first));
    }
    return STATUS_OK;
}

Status pass_make_meshes(Lowering *l) {
    Module *m = l->module;
    for (int i = 0; i < m->meshes.n; i++)
        if (is_own_mesh(m->meshes.at[i]))
            return REFUSE(l->cx, m->meshes.at[i]->loc,
                          "mesh names that begin with \"%s\" are reserved; rename \"%s\"",
                          OWN_MESH_PREFIX, m->meshes.at[i]->name);
    bool given = m->meshes.n > 0;
    int needed = ranks_needed(m, l->options);
    int n_ranks = l->options->n_ranks ? l->options->n_ranks : needed;
    if (n_ranks > MAX_DEVICES)
        return REFUSE(l->cx, NO_LOC, "%d ranks are more than the limit of %d", n_ranks,
                      MAX_DEVICES);
    const MeshConfig *config = l->options->config;
    if (n_ranks < needed && (given || m->assignment.n))
        return REFUSE(l->cx, FILE_LOC(config && config->path ? config->path : m->path),
                      "needs %d ranks, but has %d; start it with -n %d", needed, n_ranks, needed);
    if (l->placement.shares.n != n_ranks)
        l->placement.shares = starting_shares(m->arena, m, l->options, n_ranks);
    const int n_stated = m->assignment.n;
    TRY(complete_assignment(l, n_ranks, !given));
    if (!given) TRY(add_stages(l, n_ranks, n_stated));
    int host = 0;
    while (m->assignment.at[host] != 0) host++;
    return add_mesh(m, HOST_MESH, NULL, 0, host);
}
