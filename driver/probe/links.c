/* Ranks are timed in pairs, and all pairs at once, so the time does not grow with the job. Each
 * round has other partners. Both ranks send at the same time, as they do for a sum. */
#include "driver/probe/probe.h"

#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "launcher/comm/exchange.h"

/* Messages grow until one takes this long, or is as large as most that models send. */
static const double MESSAGE_MS = 8, LATENCY_MS = 4;
enum { FIRST_BYTES = 16 << 10, HOST_BYTES = 512 << 10, NETWORK_BYTES = 8 << 20 };
enum { MIN_SAMPLES = 3, MAX_SAMPLES = 64 };

/* With fewer, a host might meet only slow partners, or none. */
enum { MIN_NETWORK_ROUNDS = 3 };

typedef struct {
    Ctx *cx;
    const World *world;
    char *sent, *received;
    int peer;
} Pair;

/* The median time of an exchange, over about `total_ms`. Both ranks get the same answer. */
static Status time_exchanges(const Pair *p, int bytes, double total_ms, double *out_ms) {
    double samples[MAX_SAMPLES];
    int n = 1;
    for (int pass = 0; pass < 2; pass++) { /* The first warms up, and tells how many fit. */
        for (int i = 0; i < n; i++) {
            memset(p->sent, i, (size_t)bytes); /* As from an op, it is in this rank's cache. */
            double start = clock_ms();
            TRY(world_exchange(p->cx, p->world, p->peer, p->sent, p->received, bytes));
            samples[i] = clock_ms() - start;
        }
        /* The ranks may take turns in waiting, so two exchanges make a sample. */
        for (int i = 0; i + 1 < n; i++) samples[i] = (samples[i] + samples[i + 1]) / 2;
        double own = median_of(samples, n > 1 ? n - 1 : 1), theirs = 0;
        TRY(world_exchange(p->cx, p->world, p->peer, &own, &theirs, sizeof own));
        *out_ms = fmax((own + theirs) / 2, 1e-6);
        if (total_ms == 0) break;
        n = (int)fmin(fmax(total_ms / *out_ms, MIN_SAMPLES), MAX_SAMPLES);
    }
    return STATUS_OK;
}

static Status time_link(const Pair *p, int most_bytes, double *latency_us, double *gbps) {
    double latency_ms = 0, ms = 0;
    TRY(time_exchanges(p, 1, 0, &ms)); /* MPI may have yet to connect the two. */
    TRY(time_exchanges(p, 1, LATENCY_MS, &latency_ms));
    int bytes = FIRST_BYTES;
    for (; bytes < most_bytes; bytes *= 2) {
        TRY(time_exchanges(p, bytes, 0, &ms));
        /* The second test keeps a distant link from being judged by its latency alone. */
        if (ms > MESSAGE_MS && ms > 8 * latency_ms) break;
    }
    TRY(time_exchanges(p, bytes, MESSAGE_MS, &ms));
    *latency_us = 1e3 * latency_ms;
    *gbps = bytes / fmax(ms - latency_ms, ms / 2) * 1e-6;
    return STATUS_OK;
}

/* Members i and j meet when i + j is the round's number, modulo their count. One that would meet
 * itself takes the last member of an even count, and otherwise rests. Returns -1 then. */
static int partner(IntVec members, int rank, int round, int n_rounds) {
    int own = 0, odd = (members.n - 1) | 1;
    while (own < members.n && members.at[own] != rank) own++;
    if (own == members.n) return -1;
    int fixed = (int)((int64_t)round * max_i64(odd / n_rounds, 1) % odd);
    int other = own == odd ? fixed : own == fixed ? odd : (2 * fixed + odd - own) % odd;
    return other < members.n ? members.at[other] : -1;
}

typedef struct {
    int peer;
    double latency_us, gbps;
} Sample;

typedef VEC(Sample) Samples;

static Status time_round(Pair *pair, int peer, int most_bytes, Samples *samples) {
    Sample s = {.peer = pair->peer = peer};
    if (peer >= 0) {
        TRY(time_link(pair, most_bytes, &s.latency_us, &s.gbps));
        PUSH(&pair->cx->arena, samples, s);
    }
    return world_agree(pair->cx, pair->world, STATUS_OK);
}

/* The medians of the samples with this peer, or with any if it is negative. */
static Sample typical(Samples samples, int peer) {
    double latencies[MAX_PROBE_ROUNDS], bandwidths[MAX_PROBE_ROUNDS];
    int n = 0;
    for (const Sample *s = samples.at; s && s < samples.at + samples.n; s++)
        if (peer < 0 || s->peer == peer) latencies[n] = s->latency_us, bandwidths[n++] = s->gbps;
    return (Sample){peer, median_of(latencies, n), median_of(bandwidths, n)};
}

/* A pair is as slow as the slower of its two links, so a host's own shows with its best partner. */
static void judge_own_link(Samples samples, RankFigures *own) {
    Costs *c = &own->costs;
    for (int i = 0; i < samples.n; i++) {
        Sample s = typical(samples, samples.at[i].peer);
        c->network_gbps = fmax(c->network_gbps, s.gbps);
        if (i == 0 || s.latency_us < c->network_latency_us) c->network_latency_us = s.latency_us;
        if (i == 0 || s.gbps < own->slowest_gbps)
            own->slowest_gbps = s.gbps, own->slowest_peer = s.peer;
    }
}

static Status allocate(Ctx *cx, void *pair) {
    Pair *p = pair;
    p->sent = arena_try_bulk(&cx->arena, 2 * (size_t)NETWORK_BYTES);
    if (!p->sent) return FAIL(cx, STATUS_FAILED, NO_LOC, "out of memory");
    p->received = p->sent + NETWORK_BYTES;
    return STATUS_OK;
}

Status probe_links(Ctx *cx, const Probe *p, RankFigures *own) {
    const World *w = p->world;
    IntVec neighbours = {0}, hosts = {0};
    for (int rank = 0; rank < w->size; rank++) {
        int first = first_rank_on_host(w, rank);
        if (first == first_rank_on_host(w, w->rank)) PUSH(&cx->arena, &neighbours, rank);
        if (first == rank) PUSH(&cx->arena, &hosts, rank);
    }
    Pair pair = {.cx = cx, .world = w};
    TRY(world_together(cx, w, allocate, &pair));
    Samples near = {0}, far = {0};
    const int n_far = hosts.n > 2 ? (int)max_i64(p->rounds, MIN_NETWORK_ROUNDS) : p->rounds;
    for (int round = 0; round < n_far; round++) {
        TRY(time_round(&pair, partner(neighbours, w->rank, round, n_far), HOST_BYTES, &near));
        TRY(time_round(&pair, partner(hosts, w->rank, round, n_far), NETWORK_BYTES, &far));
        if (round < p->rounds) ctx_advance(cx, p->progress, 1);
    }
    Sample within = typical(near, -1);
    own->costs.host_latency_us = within.latency_us;
    own->costs.host_gbps = within.gbps;
    judge_own_link(far, own);
    return STATUS_OK;
}
