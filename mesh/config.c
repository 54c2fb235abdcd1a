#include "mesh/config.h"

/* One current x86 core with AVX2, shared memory within a host, and 10 Gbit Ethernet. */
static const Costs default_costs = {.gflops = 88,
                                    .memory_gbps = 16,
                                    .host_latency_us = 1,
                                    .host_gbps = 6,
                                    .network_latency_us = 25,
                                    .network_gbps = 1.1};

bool costs_equal(Costs a, Costs b) {
#define COMPARE(field)                                                                             \
    if (a.field != b.field) return false;
    EACH_COST(COMPARE)
#undef COMPARE
    return true;
}

/* Those that are given, and otherwise the fallback's. */
static Costs costs_over(Costs given, Costs fallback) {
#define FILL_IN(field)                                                                             \
    if (given.field <= 0) given.field = fallback.field;
    EACH_COST(FILL_IN)
#undef FILL_IN
    return given;
}

const RankSite *config_site(const MeshConfig *c, int rank) {
    static const RankSite unknown;
    if (!c) return &unknown;
    return rank < c->sites.n ? &c->sites.at[rank] : &c->unlisted;
}

/* Three defaults follow other figures, so that stating those is enough for a slower host. */
static Costs with_defaults(Costs stated) {
    const Costs c = costs_over(stated, default_costs);
    return costs_over(c, (Costs){.cache_gbps = 2 * c.memory_gbps,
                                 .int8_gflops = 2 * c.gflops,
                                 .quantised_gflops = 2 * c.gflops});
}

Costs config_costs(const MeshConfig *c) { return with_defaults(c ? c->costs : (Costs){0}); }

Costs config_rank_costs(const MeshConfig *c, int rank) {
    return c ? with_defaults(costs_over(config_site(c, rank)->costs, c->costs)) : config_costs(c);
}

void config_add_rank(Arena *a, MeshConfig *c, int host, RankSite site) {
    PUSH(a, &c->host_of_rank, host);
    PUSH(a, &c->sites, site);
}

MeshConfig *config_of_ranks(Arena *a, const MeshConfig *c, IntVec ranks) {
    MeshConfig *kept = COPY_ARRAY(a, MeshConfig, c, 1);
    kept->host_of_rank = (IntVec){0};
    kept->sites = (RankSites){0};
    for (int i = 0; c->sites.n && i < ranks.n; i++)
        config_add_rank(a, kept, config_host(c, ranks.at[i]), *config_site(c, ranks.at[i]));
    return kept;
}
