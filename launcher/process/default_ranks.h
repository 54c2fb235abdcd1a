/* How many ranks each host gets, where the user has named hosts but given no -n. */
#pragma once

#include "launcher/process/mpirun.h"

/* Gives each host one rank for each of its NUMA domains, and asks the hosts for those.
 * Where the launch has a rule of its own for that, mpirun is left to count the ranks.
 * The caller must have no other thread. */
Status launch_rank_per_domain(Arena *a, double peer_timeout, Launch *launch);

/* Starts each rank on the host that `host_of_rank` gives it, if those are the launch's hosts in
 * their order, and the launch has no rule of its own. Otherwise leaves it as it is. */
Status launch_on_stated_hosts(Arena *a, IntVec host_of_rank, Launch *launch);
