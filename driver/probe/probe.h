/* Measures a job's ranks and links, and states the result as a mesh configuration. */
#pragma once

#include "launcher/process/share.h"
#include "mesh/config.h"

enum { DEFAULT_PROBE_ROUNDS = 5, MAX_PROBE_ROUNDS = 100 };

/* Each figure is measured in each of `rounds`, so that one busy spell does not decide it. */
typedef struct {
    const World *world;
    Share share;
    int rounds;
    Progress *progress; /* Advanced PROBE_STEPS_PER_ROUND times in each round. */
} Probe;

enum { PROBE_STEPS_PER_ROUND = 2 };

/* Products that are so much faster set a host apart from the others, or a rank from its host. */
#define HOSTS_DIFFER 1.15
#define RANKS_DIFFER 1.3

/* What one rank has found. A figure that it has not measured is 0. */
typedef struct {
    Costs costs;
    /* The worst bandwidth that it had with another host, and that host's first rank. */
    double slowest_gbps;
    int slowest_peer;
} RankFigures;

/* Collective. Sets the figures of arithmetic and memory, for which all ranks are busy at once. */
Status probe_speeds(Ctx *cx, const Probe *p, RankFigures *own);

/* Collective. Sets those of the links. Only each host's first rank measures the network. */
Status probe_links(Ctx *cx, const Probe *p, RankFigures *own);

/* On rank 0: the text of a mesh configuration, from what the job has `found` of its hosts and from
 * every rank's figures. */
const char *probe_config_text(Arena *a, const MeshConfig *found, const RankFigures *ranks);

static inline int first_rank_on_host(const World *w, int rank) {
    return w->hosts.n ? w->hosts.at[rank] : 0;
}

/* The upper one of two. Sorts the samples. 0 if there are none. */
double median_of(double *samples, int n);
