/* The hosts of a command that survives losses: which ranks each has, and whether it answers.
 *
 * Each host is asked by a launch of its own, since one launch would wait for all. A host keeps its
 * ranks, so a lost one takes just those with it. Times are milliseconds on the caller's clock. */
#pragma once

#include <poll.h>

#include "launcher/process/mpirun.h"

typedef struct Roster Roster;

enum { MAX_WATCHED_HOSTS = 256 };

typedef struct {
    Launch launch; /* With 0 ranks, each host takes its default. */
    int min_ranks;
    double peer_timeout;
    const char *socket; /* That marks the jobs' processes; see lifeline.h. */
    bool keeps_asking;  /* A lost host is asked from time to time, and not just at each loss. */
} RosterOptions;

/* Starts with all hosts in doubt. What it has started ends with `a`. */
Status roster_open(Arena *a, const RosterOptions *options, Roster **out);

/* Gives at most MAX_WATCHED_HOSTS descriptors to poll. Returns how many. */
int roster_waits(const Roster *r, struct pollfd *out);

/* Takes answers, and asks the hosts that are due. Does not wait. Fails if the hosts turn out not to
 * suit the options. */
Status roster_step(Roster *r, double now);

/* Asks all hosts anew, which also kills what is left of the jobs up to that number. */
void roster_doubt(Roster *r, int ended_job);

/* Whether it is known which hosts the next job can have. */
bool roster_is_settled(const Roster *r);

/* The ranks of the hosts that can be used. One that has been lost must first answer for a while,
 * longer after each loss, unless it is `needed`. None without the first host. */
int roster_ranks(const Roster *r, bool needed);
int roster_all_ranks(const Roster *r);

/* Whether a host of the job that was last made has turned out to be lost. */
bool roster_misses_used_host(const Roster *r);

/* Makes a job of those hosts. Gives its host file's text, and each rank's number among all. */
Launch roster_take(Arena *a, Roster *r, bool needed, const char **hosts, IntVec *ranks);

/* "host b (no answer for 4 s), host c (...)": those that cannot be used. */
const char *roster_missing_text(Arena *a, const Roster *r, bool needed);

/* The hosts that the last job had and the one before it lacked count as lost again. */
void roster_dismiss_newcomers(Roster *r);

/* After a loss. A host may answer its launcher and still be cut off from other ranks, so one that
 * is blamed twice counts as lost. `silent_rank` is of the last job, or -1 if unknown; a job that
 * did no work is then put down to the same host as the one before it. */
void roster_blame(Roster *r, int silent_rank, bool did_work);
