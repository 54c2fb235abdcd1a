/* A mesh configuration, once read: meshes, where their devices are, and the user's rules. */
#pragma once

#include "mesh/mesh.h"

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
    double network_latency_us, network_gbps; /* Between hosts. */
} Costs;

typedef struct MeshConfig {
    const char *path;
    VEC(Mesh *) meshes; /* With distinct names. May be empty. */
    /* Logical device to rank: distinct ranks, covering every mesh's devices. Empty: identity. */
    IntVec assignment;
    VEC(PlaceRule) place;
    VEC(ShardRule) shard;
    Costs costs;
    IntVec host_of_rank; /* Ranks with equal entries share a host. Empty: all do. */
} MeshConfig;
