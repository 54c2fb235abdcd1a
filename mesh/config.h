/* A mesh configuration, once read: meshes, where their devices are, and the user's rules. */
#pragma once

#include "mesh/mesh.h"

enum { MAX_THREADS = 1024 }; /* Per rank. */

typedef struct {
    const char *nodes; /* A glob. */
    int mesh;          /* An index into MeshConfig.meshes. */
    Loc loc;
} PlaceRule;

typedef struct {
    const char *tensor; /* A glob. */
    StringVec specs;    /* Per axis: a mesh dimension's name, or NULL for unsharded. */
    Loc loc, specs_loc;
} ShardRule;

/* A zero stands for the default. */
typedef struct {
    double gflops;                           /* Of matrix products, per thread. */
    double memory_gbps;                      /* Gigabytes a second, per thread. */
    double host_latency_us, host_gbps;       /* Between ranks of one host. */
    double network_latency_us, network_gbps; /* Of a host's link to the others. */
    double cache_gbps;                       /* Of ops on what a thread's cache holds. */
    double int8_gflops, quantised_gflops;    /* Of products of bytes; with weights in blocks. */
} Costs;

/* The fields, which have the same names in proto/mesh.proto. */
// clang-format off
#define EACH_COST(X) \
    X(gflops) X(int8_gflops) X(quantised_gflops) X(memory_gbps) X(cache_gbps) \
    X(host_latency_us) X(host_gbps) X(network_latency_us) X(network_gbps)
// clang-format on

bool costs_equal(Costs a, Costs b);

/* Where one rank runs, and what it has there. A zero stands for the default. The ranks of a domain
 * are alike. */
typedef struct {
    const char *host_name; /* If a job found it. Only for people to read. */
    int domain;            /* Ranks of one host with equal numbers share a NUMA domain. */
    int threads;
    int64_t memory_limit; /* In bytes, as stated. */
    int64_t memory;       /* Its part of the host's, as a job found it. */
    Costs costs;
} RankSite;

typedef VEC(RankSite) RankSites;

typedef struct MeshConfig {
    const char *path;
    VEC(Mesh *) meshes; /* With distinct names. May be empty. */
    /* Logical device to rank: distinct ranks, covering every mesh's devices. Empty: identity. */
    IntVec assignment;
    VEC(PlaceRule) place;
    VEC(ShardRule) shard;
    Costs costs;
    IntVec host_of_rank; /* Ranks with equal entries share a host. Empty: all do. */
    RankSites sites;     /* By rank, and as many. */
    RankSite unlisted;   /* Of further ranks, which count as on host 0. */
} MeshConfig;

/* These four take any rank, and NULL for no configuration. lowering/options.h has a rank's threads
 * and memory limit, in which the request also has a say. */

static inline int config_host(const MeshConfig *c, int rank) {
    return c && rank < c->host_of_rank.n ? c->host_of_rank.at[rank] : 0;
}

const RankSite *config_site(const MeshConfig *c, int rank);

/* The file's, over the defaults. */
Costs config_costs(const MeshConfig *c);

/* The host's, over those. */
Costs config_rank_costs(const MeshConfig *c, int rank);

/* Lists the next rank. */
void config_add_rank(Arena *a, MeshConfig *c, int host, RankSite site);

/* A copy for a job whose rank i is this one's `ranks.at[i]`. Only the hosts are changed. */
MeshConfig *config_of_ranks(Arena *a, const MeshConfig *c, IntVec ranks);
