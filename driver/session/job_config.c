#include "driver/session/job_config.h"

#include <limits.h>
#include <unistd.h>

#include "base/files/out_file.h"
#include "formats/mesh_config.h"

/* What a rank tells rank 0. */
typedef struct {
    int64_t node, threads, memory;
    char host[HOST_NAME_MAX + 8];
} Finding;

/* Numbers the keys of each host from 0, in the order in which they come. */
typedef struct {
    Map numbers;
    int *counts; /* By host. */
} Numbering;

static int number_of(Arena *a, Numbering *n, int host, int64_t key) {
    const int64_t both[] = {host, key};
    void **slot = map_slot(a, &n->numbers, both, sizeof both);
    if (!*slot) *slot = COPY_ARRAY(a, int, &(int){n->counts[host]++}, 1);
    return *(const int *)*slot;
}

Status job_find(Arena *a, const World *w, const Share *share, MeshConfig **found) {
    Finding own = {.node = share->node, .threads = share->threads, .memory = share->memory};
    gethostname(own.host, HOST_NAME_MAX);
    Finding *all = NEW_ARRAY(a, Finding, w->rank == 0 ? w->size : 0);
    TRY(world_gather(a->cx, w, &own, sizeof own, all));
    if (w->rank != 0) return STATUS_OK;
    MeshConfig *c = *found = NEW(a, MeshConfig);
    Numbering domains = {.counts = NEW_ARRAY(a, int, w->size)};
    for (int rank = 0, n_hosts = 0; rank < w->size; rank++) {
        Finding *f = &all[rank];
        f->host[HOST_NAME_MAX] = '\0';
        const int first = w->hosts.n ? w->hosts.at[rank] : 0;
        const int host = first == rank ? n_hosts++ : config_host(c, first);
        const int threads = (int)min_i64(max_i64(f->threads, 1), MAX_THREADS);
        /* The ranks of a domain must be alike, which the user's binding may not leave them. */
        const int domain = number_of(a, &domains, host, f->node * (MAX_THREADS + 1) + threads);
        config_add_rank(a, c, host,
                        (RankSite){.host_name = f->host,
                                   .domain = domain,
                                   .threads = threads,
                                   .memory = max_i64(f->memory, 1)});
    }
    c->unlisted = c->sites.at[0];
    return STATUS_OK;
}

/* Ranks that the file has in one domain, but that turn out to differ, get domains of their own. */
static void part_unlike_ranks(Arena *a, MeshConfig *c) {
    int n_hosts = 0;
    for (int rank = 0; rank < c->sites.n; rank++)
        n_hosts = (int)max_i64(n_hosts, config_host(c, rank) + 1);
    int *n_domains = NEW_ARRAY(a, int, n_hosts);
    for (int rank = 0; rank < c->sites.n; rank++) {
        int *count = &n_domains[config_host(c, rank)];
        *count = (int)max_i64(*count, c->sites.at[rank].domain + 1);
    }
    Map domains = {0}, kinds = {0};
    for (int rank = 0; rank < c->sites.n; rank++) {
        RankSite *s = &c->sites.at[rank];
        const int host = config_host(c, rank);
        const int64_t key[] = {host, s->domain, s->threads,
                               s->memory_limit ? s->memory_limit : s->memory};
        void **domain = map_slot(a, &domains, key, 2 * sizeof *key);
        void **kind = map_slot(a, &kinds, key, sizeof key);
        if (*kind)
            s->domain = ((const RankSite *)*kind)->domain;
        else if (*domain)
            s->domain = n_domains[host]++;
        *domain = *kind = s;
    }
}

/* Hosts that are stated for a job on one host are a rehearsal, and no mistake. */
static void note_other_hosts(Arena *a, const MeshConfig *stated, const MeshConfig *found) {
    const int n = (int)min_i64(stated->sites.n, found->sites.n);
    Map firsts = {0};
    for (int rank = 0; rank < n; rank++) {
        const int host = config_host(stated, rank);
        void **first = map_slot(a, &firsts, &host, sizeof host);
        if (!*first) *first = &found->sites.at[rank];
        const int other = (int)((const RankSite *)*first - found->sites.at);
        if (config_host(found, other) == config_host(found, rank)) continue;
        ctx_notice(a->cx, "%s has ranks %d and %d on one host, but they run on %s and %s",
                   stated->path, other, rank, found->sites.at[other].host_name,
                   found->sites.at[rank].host_name);
        return;
    }
}

Status job_configure(Arena *a, MeshConfig *found, const Share *share, Model *model) {
    LowerOptions request = *model->options;
    const MeshConfig *stated = request.config ? request.config : &(MeshConfig){0};
    const bool is_plan = model->plan.description, keeps_hosts = is_plan || stated->sites.n;
    if (stated->sites.n) note_other_hosts(a, stated, found);
    if (!is_plan) note_unlisted_ranks(a->cx, stated, found->sites.n);

    MeshConfig *c = COPY_ARRAY(a, MeshConfig, stated, 1);
    c->host_of_rank = (IntVec){0};
    c->sites = (RankSites){0};
    for (int rank = 0; rank < found->sites.n; rank++) {
        RankSite *real = &found->sites.at[rank];
        RankSite site = keeps_hosts ? *config_site(stated, rank) : *real;
        if (site.threads && !request.threads) real->threads = site.threads;
        /* Other shapes of a plan get the shares that it was compiled with. */
        if (request.threads || !site.threads)
            site.threads = request.threads ? request.threads
                           : is_plan       ? share->threads
                                           : real->threads;
        site.memory = request.memory_limit ? 0 : real->memory;
        config_add_rank(a, c, config_host(keeps_hosts ? stated : found, rank), site);
    }
    c->unlisted = *config_site(c, 0);
    if (!is_plan) part_unlike_ranks(a, c);
    request.config = c;
    request.host_memory = share->memory_at_most;
    return model_set_request(a, model, request);
}

Status job_settle(Arena *a, World *w, const MeshConfig *found, const LowerOptions *request,
                  Share *share) {
    typedef struct {
        int64_t threads, memory_limit;
    } Allotment;
    Allotment *all = NEW_ARRAY(a, Allotment, w->size);
    for (int rank = 0; w->rank == 0 && rank < w->size; rank++) {
        all[rank].threads = found->sites.at[rank].threads;
        all[rank].memory_limit = request ? stated_memory_limit(request, rank) : 0;
    }
    TRY(world_share(a->cx, w, all, (size_t)w->size * sizeof *all));
    if (all[w->rank].threads < 1 || all[w->rank].threads > MAX_THREADS)
        return world_refuse_damaged(a->cx, w, "count of threads");
    if (!share->threads_are_stated) share->threads = (int)all[w->rank].threads;
    share->memory_limit = all[w->rank].memory_limit;
    w->oversubscribed = share->threads > share->cores;
    return STATUS_OK;
}

Status job_save_config(Arena *a, const MeshConfig *config, const char *path) {
    const char *text = mesh_config_text(a, config);
    return write_whole_file(a, path, text, strlen(text));
}

Status job_deal_memory(Arena *a, const World *w, const LowerOptions *request, RankMemory *own) {
    RankMemory *all = NEW_ARRAY(a, RankMemory, w->size);
    for (int rank = 0; w->rank == 0 && rank < w->size; rank++) {
        LowerOptions lenient = *request;
        lenient.overcommits = true;
        const int64_t limit = rank_memory_limit(request, rank);
        all[rank].limit = limit ? limit : INT64_MAX;
        all[rank].ceiling = limit ? rank_memory_limit(&lenient, rank) : INT64_MAX;
        all[rank].is_stated = stated_memory_limit(request, rank) > 0;
    }
    TRY(world_share(a->cx, w, all, (size_t)w->size * sizeof *all));
    *own = all[w->rank];
    return STATUS_OK;
}
