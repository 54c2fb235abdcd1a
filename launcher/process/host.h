/* The cores and memory that this process may use. */
#pragma once

#include <sched.h>
#include <sys/types.h>

#include "base/context.h"

/* Where a process may run; 0 is this one. Empty if the system will not say. */
cpu_set_t host_affinity(pid_t process);

/* How many cores' worth of time our cgroups grant, rounded up. INT_MAX without a quota. */
int host_core_quota(Arena *a);

/* The host's memory in bytes, or the limit of our cgroups if that is less. */
int64_t host_memory(Arena *a);

/* Whether a name or an address is one of this host's. It may ask the name service. */
bool host_is_ours(const char *name);

/* The number that an environment variable starts with, or -1. */
int host_variable(const char *name);
