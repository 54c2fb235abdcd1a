/* Ranks are timed in pairs, and all pairs at once, so the time does not grow with the job. Each
 * round has other partners. */
#include "driver/probe/probe.h"

#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "launcher/comm/exchange.h"

/* Messages grow until one takes this long, or is as large as most that models send. */
static const double MESSAGE_MS = 5, LATENCIES_PER_MESSAGE = 40;
enum { FIRST_BYTES = 4 << 10, HOST_BYTES = 512 << 10, NETWORK_BYTES = 8 << 20 };
enum { RESULT_BYTES = 1 << 20 };
enum { MIN_SAMPLES = 3, MAX_SAMPLES = 32 };

/* With fewer, a host might meet only slow partners, or none. */
enum { MIN_NETWORK_ROUNDS = 3 };

typedef struct {
    Ctx *cx;
    const World *world;
    char *sent, *received;
    int peer;
    /* Within a host both send at once, as for a sum, since copying takes their time. Between hosts
     * one does: the two ways disturb each other's TCP, by chance more or less. */
    bool sends, receives;
    int most_bytes;
} Pair;

/* A sample has two exchanges, since the ranks may take turns to wait for each other. */
static Status time_two_exchanges(const Pair *p, int bytes, double *each_ms) {
    const int sent = p->sends ? bytes : 0, received = p->receives ? bytes : 0;
    *each_ms = 0;
    for (int i = 0; i < 2; i++) {
        /* As after an op, the cache holds its result, and little of MPI or of the system. */
        if (p->sends && p->receives) memset(p->sent, i, RESULT_BYTES);
        const double start = clock_ms();
        TRY(world_exchange(p->cx, p->world, p->peer, p->sent, sent, p->received, received));
        /* A message may wait in a buffer, so only its receipt tells when it has arrived. */
        if (p->sends != p->receives)
            TRY(world_exchange(p->cx, p->world, p->peer, p->sent, 0, p->received, 0));
        *each_ms += (clock_ms() - start) / 2;
    }
    return STATUS_OK;
}

/* The median of `n` samples. Both ranks get the same answer: the sender's, or of two the
 * lesser, since the other has also waited for its peer's work. */
static Status time_exchanges(const Pair *p, int bytes, int n, double *out_ms) {
    double samples[MAX_SAMPLES], theirs = 0;
    for (int i = 0; i < n; i++) TRY(time_two_exchanges(p, bytes, &samples[i]));
    const double own = median_of(samples, n);
    TRY(world_exchange(p->cx, p->world, p->peer, &own, sizeof own, &theirs, sizeof theirs));
    *out_ms = fmax(!p->receives ? own : !p->sends ? theirs : fmin(own, theirs), 1e-6);
    return STATUS_OK;
}

/* `ms` is an estimate on entry. */
static Status refine(const Pair *p, int bytes, double *ms) {
    const double n = fmin(fmax(MESSAGE_MS / *ms, MIN_SAMPLES), MAX_SAMPLES);
    return time_exchanges(p, bytes, (int)n, ms);
}

static Status time_link(const Pair *p, double *latency_us, double *gbps) {
    Pair both = *p;
    both.sends = both.receives = true;
    double latency_ms = 0, ms = 0;
    TRY(time_exchanges(&both, 1, MIN_SAMPLES, &latency_ms)); /* MPI may have yet to connect them. */
    TRY(refine(&both, 1, &latency_ms));
    int bytes = FIRST_BYTES;
    for (;; bytes *= 2) {
        TRY(time_exchanges(p, bytes, 1, &ms));
        /* A distant link must not be judged by its latency, nor any by one disturbed sample. */
        const double enough_ms = fmax(MESSAGE_MS, LATENCIES_PER_MESSAGE * latency_ms);
        if (ms < enough_ms && bytes < p->most_bytes) continue;
        TRY(refine(p, bytes, &ms));
        if (ms > enough_ms / 2 || bytes == p->most_bytes) break;
    }
    *latency_us = 1e3 * latency_ms;
    *gbps = bytes / ms * 1e-6;
    return STATUS_OK;
}

/* A round-robin tournament: members on a circle meet their mirror images about a fixed one. That
 * one takes the member left over from an even count, and otherwise rests, which gives -1. */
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

static Status time_round(Pair *pair, int peer, Samples *samples) {
    Sample s = {.peer = pair->peer = peer};
    if (peer >= 0) {
        TRY(time_link(pair, &s.latency_us, &s.gbps));
        PUSH(&pair->cx->arena, samples, s);
    }
    return world_agree(pair->cx, pair->world, STATUS_OK);
}

/* The medians of the samples with this peer, or with any if it is negative. */
static Sample typical(Samples samples, int peer) {
    double latencies[MAX_PROBE_ROUNDS], bandwidths[MAX_PROBE_ROUNDS];
    int n = 0;
    EACH_ITEM(const Sample, s, &samples)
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
    memset(p->sent, 0, 2 * (size_t)NETWORK_BYTES);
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
        pair.sends = pair.receives = true, pair.most_bytes = HOST_BYTES;
        TRY(time_round(&pair, partner(neighbours, w->rank, round, n_far), &near));
        const int peer = partner(hosts, w->rank, round, n_far);
        pair.sends = (w->rank < peer) == (round % 2 == 0);
        pair.receives = !pair.sends, pair.most_bytes = NETWORK_BYTES;
        TRY(time_round(&pair, peer, &far));
        if (round < p->rounds) ctx_advance(cx, p->progress, 1);
    }
    Sample within = typical(near, -1);
    own->costs.host_latency_us = within.latency_us;
    own->costs.host_gbps = within.gbps;
    judge_own_link(far, own);
    return STATUS_OK;
}
