/* The cores and NUMA domains that a process may use, as hwloc sees them. */
#pragma once

#include <sched.h>

#include "base/context.h"

/* Physical cores, each as its hardware threads, with neighbours in the machine side by side. */
typedef VEC(cpu_set_t) Cores;

/* Cores that have the same memory near them. So memory without cores is no domain, and two kinds of
 * memory beside the same cores are one. */
typedef struct {
    Cores cores;
    cpu_set_t cpus; /* Of all its cores. */
    int node;       /* The system's number for its nearest memory; -1 if unknown. */
} Domain;

typedef struct {
    Cores cores; /* Domain after domain. */
    VEC(Domain) domains;
    cpu_set_t cpus;
    int64_t memory; /* Of all the host's nodes that our cgroups allow; 0 if unknown. */
    /* hwloc was given a description of some other machine, such as HWLOC_SYNTHETIC. The process may
     * then use all of that one. */
    bool is_pretend;
} Topology;

/* Of the hardware threads in `allowed`. It has no cores if hwloc fails. */
Topology topology_load(Arena *a, const cpu_set_t *allowed);

/* The index of the domain that has all of `cpus`, or -1. */
int topology_domain_of(const Topology *t, const cpu_set_t *cpus);

static inline bool cpus_include(const cpu_set_t *set, const cpu_set_t *part) {
    cpu_set_t common;
    CPU_AND(&common, set, part);
    return CPU_EQUAL(&common, part);
}
