/* Launchers can map by NUMA node themselves, but each in its own way, and none minds that a node
 * may have no cores or share them with another. So the hosts are asked, and the launcher gets only
 * numbers. */
#include "launcher/process/default_ranks.h"

#include "base/map.h"
#include "base/text.h"
#include "launcher/process/host.h"
#include "launcher/process/host_list.h"
#include "launcher/process/mpi_settings.h"
#include "launcher/process/roll_call.h"
#include "mesh/mesh.h"

enum { LAUNCH_SECONDS = 10 }; /* What the hosts get to answer, beyond the peer timeout. */

static bool has_own_rule(Arena *a, const Launch *launch) {
    return launch->ranks_per_host || host_list_mapping_argument(a, launch) ||
           host_list_has_argument(a, launch, "map-by");
}

/* Whether it names just `n_hosts`. mpirun may understand a file that we do not, and otherwise will
 * say what is wrong. */
static bool read_hosts(Arena *a, const Launch *launch, int n_hosts, HostList *hosts, Launch *rest) {
    const Status status = host_list_read(a, launch, hosts, rest);
    a->cx->message[0] = '\0';
    return status == STATUS_OK && hosts->n == n_hosts;
}

static bool are_equal(IntVec counts) {
    for (int i = 1; i < counts.n; i++)
        if (counts.at[i] != counts.at[0]) return false;
    return true;
}

/* `counts` are in the order of the ranks, and `launch` names no hosts yet. */
static Status name_hosts(Arena *a, HostList hosts, IntVec counts, Launch *launch) {
    for (int i = 0; mpirun_fills_own_host_first && !are_equal(counts) && i < hosts.n; i++) {
        const ListedHost host = hosts.at[i];
        const char *user_end = strrchr(host.name, '@');
        if (!host_is_ours(user_end ? user_end + 1 : host.name)) continue;
        memmove(hosts.at + 1, hosts.at, (size_t)i * sizeof host);
        hosts.at[0] = host;
        break;
    }
    Text file = {.arena = a};
    for (int i = 0; i < hosts.n; i++)
        text_put(&file, host_list_line(a, &hosts.at[i], counts.at[i]));
    return host_list_use(a, text_string(&file), launch);
}

Status launch_rank_per_domain(Arena *a, double peer_timeout, Launch *launch) {
    launch->n_ranks = 0;
    if (has_own_rule(a, launch)) return STATUS_OK;
    Launch one_each = *launch;
    one_each.ranks_per_host = 1;
    Answers answers;
    TRY(roll_call_all(a, &one_each, peer_timeout + LAUNCH_SECONDS, &answers));
    IntVec counts = {0};
    Map seen = {0}; /* A mapping in Open MPI's settings may start more than one rank on a host. */
    int64_t n_ranks = 0;
    EACH_ITEM(Answer, answer, &answers) {
        void **first = map_slot_name(a, &seen, answer->host);
        if (*first) continue;
        *first = answer;
        PUSH(a, &counts, answer->default_ranks);
        n_ranks += answer->default_ranks;
    }
    if (n_ranks > MAX_DEVICES)
        return REFUSE(a->cx, NO_LOC,
                      "the hosts have more NUMA domains than the limit of %d ranks; give -n",
                      MAX_DEVICES);
    launch->n_ranks = (int)n_ranks;
    HostList hosts;
    Launch rest;
    if (read_hosts(a, launch, counts.n, &hosts, &rest)) {
        *launch = rest;
        return name_hosts(a, hosts, counts, launch);
    }
    launch->ranks_per_host = answers.at[0].default_ranks;
    if (are_equal(counts)) return STATUS_OK;
    return REFUSE(a->cx, NO_LOC,
                  "the %d hosts differ in their NUMA domains, so name each of them once and "
                  "plainly, or give -n",
                  counts.n);
}

Status launch_on_stated_hosts(Arena *a, IntVec host_of_rank, Launch *launch) {
    if (host_of_rank.n != launch->n_ranks || has_own_rule(a, launch)) return STATUS_OK;
    IntVec counts = {0};
    for (int rank = 0; rank < host_of_rank.n; rank++) {
        const int host = host_of_rank.at[rank];
        if (host == counts.n) PUSH(a, &counts, 0);
        if (!counts.n || host != counts.n - 1) return STATUS_OK;
        counts.at[host]++;
    }
    HostList hosts;
    Launch rest;
    if (!read_hosts(a, launch, counts.n, &hosts, &rest)) return STATUS_OK;
    *launch = rest;
    return name_hosts(a, hosts, counts, launch);
}
