#include "launcher/process/share.h"

#include <limits.h>
#include <mpi.h>

#include "launcher/process/host.h"
#include "launcher/process/topology.h"

/* The ranks on this host, and how many of them may run where we may. Both counts include us. */
typedef struct {
    int on_host, on_our_cores;
    int before_us; /* Of those on our cores. */
} Neighbours;

static int core_quota(Arena *a, const Topology *t) {
    return t->is_pretend ? INT_MAX : host_core_quota(a);
}

static int cores_each(int n_cores, int quota, Neighbours n) {
    return (int)min_i64(n_cores / n.on_our_cores, quota / n.on_host);
}

static int threads_in_environment(void) {
    return (int)min_i64(max_i64(host_variable("OMP_NUM_THREADS"), 0), MAX_THREADS);
}

static int one_thread_each(int cores) { return (int)min_i64(max_i64(cores, 1), MAX_THREADS); }

int default_threads(Arena *a, int n_ranks) {
    if (threads_in_environment()) return threads_in_environment();
    const cpu_set_t ours = host_affinity(0);
    const Topology t = topology_load(a, &ours);
    const Neighbours all = {.on_host = n_ranks, .on_our_cores = n_ranks};
    return one_thread_each(cores_each(t.cores.n, core_quota(a, &t), all));
}

int default_ranks_of_host(Arena *a) {
    const cpu_set_t ours = host_affinity(0);
    const Topology t = topology_load(a, &ours);
    return (int)max_i64(min_i64(t.domains.n, core_quota(a, &t)), 1);
}

static Neighbours meet_neighbours(Arena *a, const World *w, const cpu_set_t *ours) {
    Neighbours n = {.on_our_cores = 1};
    MPI_Comm host;
    int us;
    MPI_Comm_split_type(MPI_Comm_f2c(w->comm), MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &n.on_host);
    MPI_Comm_rank(host, &us);
    cpu_set_t *sets = NEW_ARRAY(a, cpu_set_t, n.on_host);
    MPI_Allgather(ours, sizeof *ours, MPI_BYTE, sets, sizeof *ours, MPI_BYTE, host);
    MPI_Comm_free(&host);
    for (int i = 0; i < n.on_host; i++) {
        CPU_AND(&sets[i], &sets[i], ours);
        if (i == us || !CPU_COUNT(&sets[i])) continue;
        n.on_our_cores++;
        n.before_us += i < us;
    }
    return n;
}

/* An equal slice each keeps a rank's threads near its memory, and idle cores within reach. */
static void cut_slice(Cores cores, Neighbours n, cpu_set_t *slice) {
    int end = (n.before_us + 1) * cores.n / n.on_our_cores;
    for (int i = n.before_us * cores.n / n.on_our_cores; i < end; i++)
        CPU_OR(slice, slice, &cores.at[i]);
}

/* Domains may differ in size, and equal slices would then straddle them. */
static bool takes_a_domain_each(const Topology *t, Neighbours n, int threads) {
    bool suits = t->domains.n == n.on_our_cores;
    for (int d = 0; d < t->domains.n; d++) suits &= threads <= t->domains.at[d].cores.n;
    return suits;
}

/* The kernel keeps back a little more or less of the memory on each host, and after each boot. */
static int64_t round_memory_down(int64_t bytes) {
    enum { BITS_KEPT = 7 };
    int dropped = 0;
    while (bytes >> dropped >= 1 << BITS_KEPT) dropped++;
    return bytes >> dropped << dropped;
}

Share share_of_host(Arena *a, World *w, int threads, bool may_bind) {
    const cpu_set_t affinity = host_affinity(0);
    const Topology t = topology_load(a, &affinity);
    const cpu_set_t *ours = t.is_pretend ? &t.cpus : &affinity;
    const Neighbours n =
        w->size > 1 ? meet_neighbours(a, w, ours) : (Neighbours){.on_host = 1, .on_our_cores = 1};
    Share share = {.threads = threads ? threads : threads_in_environment(),
                   .threads_are_stated = threads > 0};
    const int quota = core_quota(a, &t);
    if (may_bind && takes_a_domain_each(&t, n, share.threads)) {
        const Domain *own = &t.domains.at[n.before_us];
        share.cores = (int)min_i64(own->cores.n, quota / n.on_host);
        share.slice = own->cpus;
    } else {
        share.cores = cores_each(t.cores.n, quota, n);
        if (may_bind) cut_slice(t.cores, n, &share.slice);
    }
    if (!share.threads) share.threads = one_thread_each(share.cores);
    w->oversubscribed = share.threads > share.cores;

    const bool is_bound = may_bind && !w->oversubscribed;
    const int domain = topology_domain_of(&t, is_bound ? &share.slice : &t.cpus);
    share.node = domain < 0 ? -1 : t.domains.at[domain].node;
    /* Waiting threads spin only on real cores, and nothing is bound to others. */
    if (t.is_pretend && !cpus_include(&affinity, &t.cpus)) {
        share.cores = 0;
        w->oversubscribed = true;
    }

    const int64_t memory = host_memory(a);
    share.memory_at_most = memory / n.on_host;
    share.memory = round_memory_down((t.memory ? min_i64(t.memory, memory) : memory) / n.on_host);
    return share;
}
