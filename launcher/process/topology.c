#include "launcher/process/topology.h"

#include <hwloc.h>
#include <hwloc/glibc-sched.h>
#include <unistd.h>

static void destroy_topology(void *topology) { hwloc_topology_destroy(topology); }

/* Sites also describe their real hosts in XML, to spare each rank the discovery. */
static bool is_pretend(hwloc_topology_t topology) {
    hwloc_obj_t root = hwloc_get_root_obj(topology);
    return !hwloc_topology_is_thissystem(topology) &&
           (hwloc_obj_get_info_by_name(root, "SyntheticDescription") ||
            hwloc_bitmap_weight(root->cpuset) > sysconf(_SC_NPROCESSORS_CONF));
}

/* Where there are several kinds of memory, hwloc lists the ordinary one first. */
static int nearest_node(hwloc_obj_t object) {
    while (object && !object->memory_arity) object = object->parent;
    while (object && object->type != HWLOC_OBJ_NUMANODE) object = object->memory_first_child;
    return object ? (int)object->os_index : -1;
}

static void add_cores(Arena *a, hwloc_topology_t topology, const cpu_set_t *allowed, Topology *t) {
    VEC(hwloc_const_nodeset_t) near = {0}; /* By domain. */
    const int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
    for (hwloc_obj_t c = NULL; (c = hwloc_get_next_obj_by_depth(topology, depth, c));) {
        cpu_set_t threads;
        hwloc_cpuset_to_glibc_sched_affinity(topology, c->cpuset, &threads, sizeof threads);
        if (!t->is_pretend) CPU_AND(&threads, &threads, allowed);
        if (!CPU_COUNT(&threads)) continue;
        int d = 0;
        while (d < near.n && !hwloc_bitmap_isequal(near.at[d], c->nodeset)) d++;
        if (d == near.n) {
            PUSH(a, &near, c->nodeset);
            PUSH(a, &t->domains, (Domain){.node = nearest_node(c)});
        }
        Domain *domain = &t->domains.at[d];
        PUSH(a, &domain->cores, threads);
        CPU_OR(&domain->cpus, &domain->cpus, &threads);
        CPU_OR(&t->cpus, &t->cpus, &threads);
    }
    for (int d = 0; d < t->domains.n; d++)
        for (int i = 0; i < t->domains.at[d].cores.n; i++)
            PUSH(a, &t->cores, t->domains.at[d].cores.at[i]);
}

Topology topology_load(Arena *a, const cpu_set_t *allowed) {
    Topology t = {0};
    hwloc_topology_t topology;
    if (hwloc_topology_init(&topology) != 0) return t;
    Arena *work = arena_child(a);
    arena_defer(work, destroy_topology, topology);
    /* This back end visits every processor in turn, and adds nothing to what Linux says. */
    hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
    if (hwloc_topology_load(topology) == 0) {
        t.is_pretend = is_pretend(topology);
        t.memory = (int64_t)hwloc_get_root_obj(topology)->total_memory;
        add_cores(a, topology, allowed, &t);
    }
    arena_reset(work);
    return t;
}

int topology_domain_of(const Topology *t, const cpu_set_t *cpus) {
    for (int d = 0; d < t->domains.n; d++)
        if (cpus_include(&t->domains.at[d].cpus, cpus)) return d;
    return -1;
}
