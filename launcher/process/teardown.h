/* Ends a job that MPI cannot end by itself. A launcher that has lost touch with a host waits for it
 * for ever, and so does its daemon on that host. */
#pragma once

#include <sys/types.h>

enum { TEARDOWN_SECONDS = 5 }; /* What a launcher gets to end a job in good order. */

/* Kills a process and all its descendants. */
void kill_process_tree(pid_t root);

void kill_descendants(pid_t root);

/* For a rank that is about to abort. Leaves a process behind that kills this host's part of the
 * job, launcher included, unless that ends within TEARDOWN_SECONDS. */
void ensure_teardown(void);
