/* Each rank has a thread that does nothing but probe other ranks and answer their probes, so a rank
 * that is merely busy still answers. A probe is an empty synchronous send: it completes once the
 * other watch has taken it.
 *
 * A rank has two probes. One goes to the next rank of a ring, which finds any stopped rank and any
 * cut that parts the job. The other goes round the peers that the rank is waiting for, which finds
 * a fault between just two hosts. So the traffic is linear in the ranks.
 *
 * Time is counted in the watch's own ticks. While the whole job is suspended, none passes.
 *
 * A watch that finds a peer silent tells all the others. Those that know which transfer is held up
 * add their accounts, and a few ticks later all take the best one as the verdict. */
#include "launcher/comm/watch.h"

#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"
#include "ir/ir.h"

enum { TAG_PROBE, TAG_ACCOUNT };
enum { PROBE_RING, PROBE_AWAITED, PROBE_SHUTDOWN, N_PROBES };
enum { TICKS_PER_TIMEOUT = 10, TICKS_TO_CONFER = 4, TICKS_TO_FORGET = 3 };
enum { WAIT_TEXT_BYTES = 400, ACCOUNT_TEXT_BYTES = 800 };

static const double LONGEST_TICK_MS = 250, SHORTEST_NAP_MS = 0.25;
static const double IDLE_POLL_MS = 0.2; /* Of CPU time. A longer poll has moved data. */

typedef struct {
    int peer;
    MPI_Request request;
    bool open, broken; /* A broken one stays open. */
    double silent_ms;
} Probe;

/* What the rank's own thread last waited for from one peer. */
typedef struct {
    atomic_llong tick;
    char text[WAIT_TEXT_BYTES]; /* Empty outside a run. */
} Wait;

/* The better an account, the more it says. */
typedef enum { DETAIL_NONE, DETAIL_SOME_WAIT, DETAIL_THAT_WAIT } Detail;

typedef struct {
    int author, silent;
    Detail detail;
    char text[ACCOUNT_TEXT_BYTES];
} Account;

struct Watch {
    World world;
    WorldOptions options;
    const HostName *hosts;
    MPI_Comm comm;
    pthread_t thread;
    bool running;

    atomic_llong tick;
    pthread_mutex_t mutex; /* For the waits' texts, and for waking the thread. */
    pthread_cond_t wake;
    Wait *waits; /* By rank, and from index ANY_PEER. */
    atomic_bool ending, decided;

    Probe probes[N_PROBES];
    bool parting;       /* The shutdown has begun. */
    long long alarm_at; /* The tick of the first account, or 0. */
    Account own, best;
};

void watch_await(Watch *w, int peer, const Node *node) {
    Wait *wait = &w->waits[peer];
    long long tick = atomic_load_explicit(&w->tick, memory_order_relaxed);
    if (atomic_load_explicit(&wait->tick, memory_order_relaxed) == tick) return;
    const char *key = node ? node_string(node, "key", NULL) : NULL;
    Loc loc = node ? node_loc(node) : NO_LOC;
    pthread_mutex_lock(&w->mutex);
    if (key)
        snprintf(wait->text, WAIT_TEXT_BYTES, "for transfer \"%.300s\"", key);
    else if (loc.file && loc.line)
        snprintf(wait->text, WAIT_TEXT_BYTES, "at %.300s:%d", loc.file, loc.line);
    else
        wait->text[0] = '\0';
    wait->tick = tick;
    pthread_mutex_unlock(&w->mutex);
}

static bool is_awaited(const Watch *w, int peer) {
    long long tick = w->waits[peer].tick;
    return tick && w->tick - tick <= TICKS_TO_FORGET;
}

/* ---- Accounts */

/* The silent peer if it is awaited, else some peer whose transfer is, else ANY_PEER. */
static int telling_wait(const Watch *w, int silent) {
    if (is_awaited(w, silent)) return silent;
    for (int peer = 0; peer < w->world.size; peer++)
        if (is_awaited(w, peer) && w->waits[peer].text[0]) return peer;
    return ANY_PEER;
}

static Account describe(Watch *w, int silent) {
    Account account = {w->world.rank, silent};
    char who[2 * HOST_NAME_BYTES] = "a rank", doing[WAIT_TEXT_BYTES + 64] = "";
    if (silent != ANY_PEER)
        snprintf(who, sizeof who, "rank %d on host %s", silent, w->hosts[silent].text);
    pthread_mutex_lock(&w->mutex);
    int peer = telling_wait(w, silent);
    const char *what = w->waits[peer].text;
    if (is_awaited(w, peer) && *what) {
        account.detail = peer == silent ? DETAIL_THAT_WAIT : DETAIL_SOME_WAIT;
        int n = sprintf(doing, " while rank %d waited %s", w->world.rank, what);
        if (peer != silent && peer != ANY_PEER) sprintf(doing + n, " with rank %d", peer);
    } else if (is_awaited(w, peer)) {
        sprintf(doing, " while rank %d waited for all ranks to meet", w->world.rank);
    }
    pthread_mutex_unlock(&w->mutex);
    snprintf(account.text, sizeof account.text,
             "%s has been silent for %g s%s; check that host and its network, or raise the peer "
             "timeout",
             who, w->options.peer_timeout, doing);
    return account;
}

int watch_silent_rank(const char *verdict) {
    const char *number = after_prefix(verdict, "rank ");
    return number && strstr(number, " has been silent for ") ? (int)strtol(number, NULL, 10) : -1;
}

static void weigh(Watch *w, const Account *account) {
    if (!w->alarm_at || account->detail > w->best.detail ||
        (account->detail == w->best.detail && account->author < w->best.author))
        w->best = *account;
    if (!w->alarm_at) w->alarm_at = w->tick;
}

/* Once at most, and only if it adds to what has been said. */
static void give_account(Watch *w, int silent) {
    if (w->own.text[0]) return;
    Account account = describe(w, silent);
    if (w->alarm_at && account.detail <= w->best.detail) return;
    w->own = account;
    weigh(w, &w->own);
    for (int peer = 0; peer < w->world.size; peer++) {
        MPI_Request request;
        if (peer != w->world.rank && peer != silent &&
            MPI_Isend(&w->own, sizeof w->own, MPI_BYTE, peer, TAG_ACCOUNT, w->comm, &request) ==
                MPI_SUCCESS)
            MPI_Request_free(&request);
    }
}

static void give_up(Watch *w) {
    if (w->options.on_silence) w->options.on_silence(w->best.text, w->best.author == w->world.rank);
    w->decided = true;
    world_lose(&w->world);
}

/* ---- Probes */

static void take_messages(Watch *w) {
    /* A call that finds nothing may still bring something in for the next one. */
    for (int misses = 0; misses < 2;) {
        int found = 0;
        MPI_Status from;
        if (MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, w->comm, &found, &from) != MPI_SUCCESS) return;
        misses += !found;
        if (!found) continue;
        Account account = {0};
        if (MPI_Recv(&account, sizeof account, MPI_BYTE, from.MPI_SOURCE, from.MPI_TAG, w->comm,
                     MPI_STATUS_IGNORE) != MPI_SUCCESS)
            return;
        if (from.MPI_TAG != TAG_ACCOUNT || account.silent < ANY_PEER ||
            account.silent >= w->world.size)
            continue;
        account.text[ACCOUNT_TEXT_BYTES - 1] = '\0';
        weigh(w, &account);
        give_account(w, account.silent);
    }
}

static void send_probe(Watch *w, Probe *p, int peer) {
    *p = (Probe){peer, .open = true};
    int code = peer == ANY_PEER
                   ? MPI_Ibarrier(w->comm, &p->request)
                   : MPI_Issend(NULL, 0, MPI_BYTE, peer, TAG_PROBE, w->comm, &p->request);
    p->broken = code != MPI_SUCCESS;
}

/* Returns whether any is still open. */
static bool test_probes(Watch *w) {
    bool any = false;
    for (Probe *p = w->probes; p < w->probes + N_PROBES; p++) {
        int done = 0;
        if (p->open && !p->broken)
            p->broken = MPI_Test(&p->request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS;
        if (done && !p->broken) p->open = false;
        any |= p->open;
    }
    return any;
}

/* A collective may be held up by the link to any other host. */
static void probe_next_awaited(Watch *w, Probe *p) {
    bool collective = is_awaited(w, ANY_PEER);
    const char *own_host = w->hosts[w->world.rank].text;
    for (int i = 1; !p->open && i <= w->world.size; i++) {
        int peer = (p->peer + i) % w->world.size;
        if (is_awaited(w, peer) || (collective && !same_text(w->hosts[peer].text, own_host)))
            send_probe(w, p, peer);
    }
}

static void on_tick(Watch *w, double elapsed_ms) {
    w->tick++;
    for (Probe *p = w->probes; p < w->probes + N_PROBES; p++) {
        if (p->open) p->silent_ms += elapsed_ms;
        if (p->open && p->silent_ms >= w->options.peer_timeout * 1e3) give_account(w, p->peer);
    }
    if (w->alarm_at && w->tick - w->alarm_at >= TICKS_TO_CONFER) give_up(w);
    if (w->ending || w->alarm_at) return;
    if (!w->probes[PROBE_RING].open)
        send_probe(w, &w->probes[PROBE_RING], (w->world.rank + 1) % w->world.size);
    probe_next_awaited(w, &w->probes[PROBE_AWAITED]);
}

/* ---- The thread */

static double thread_cpu_ms(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (double)used.tv_sec * 1e3 + (double)used.tv_nsec * 1e-6;
}

static void nap_until(Watch *w, double ms, bool was_ending) {
    pthread_mutex_lock(&w->mutex);
    if (w->ending == was_ending) condition_wait(&w->wake, &w->mutex, ms);
    pthread_mutex_unlock(&w->mutex);
}

/* Whether a probe or an account may need several calls to get through, as a new connection does. */
static bool is_pressed(const Watch *w) {
    for (const Probe *p = w->probes; p < w->probes + N_PROBES; p++)
        if (p->open && p->silent_ms > 0) return true;
    return w->alarm_at;
}

static void *keep_watch(void *watch) {
    Watch *w = watch;
    double tick_ms = fmin(w->options.peer_timeout * 1e3 / TICKS_PER_TIMEOUT, LONGEST_TICK_MS);
    double last_tick = clock_ms(), nap_ms = tick_ms;
    while (!world_is_lost(&w->world)) {
        bool ending = w->ending;
        double before = thread_cpu_ms();
        take_messages(w);
        bool all_answered = !test_probes(w);
        /* A probe can be queued behind a large message, which a busy rank leaves for us to move. */
        bool hurry = ending || thread_cpu_ms() - before > IDLE_POLL_MS;
        nap_ms = hurry ? SHORTEST_NAP_MS : fmin(4 * nap_ms, is_pressed(w) ? tick_ms / 8 : tick_ms);

        /* When all have joined this barrier, no probe is left anywhere. */
        if (ending && all_answered && !w->alarm_at) {
            if (w->parting) break;
            w->parting = true;
            send_probe(w, &w->probes[PROBE_SHUTDOWN], ANY_PEER);
        }
        double now = clock_ms();
        if (now >= last_tick + tick_ms) {
            on_tick(w, fmin(now - last_tick, 2 * tick_ms));
            last_tick = now;
        }
        nap_until(w, fmin(now + nap_ms, last_tick + tick_ms), ending);
    }
    return NULL;
}

void watch_end(Watch *w) {
    if (!w->running) return;
    pthread_mutex_lock(&w->mutex);
    w->ending = true;
    pthread_cond_signal(&w->wake);
    pthread_mutex_unlock(&w->mutex);
    pthread_join(w->thread, NULL);
    w->running = false;
    if (!world_is_lost(&w->world)) MPI_Comm_free(&w->comm);
}

static void abandon(void *watch) {
    Watch *w = watch;
    if (w->running) world_lose(&w->world);
    watch_end(w);
    pthread_cond_destroy(&w->wake);
    pthread_mutex_destroy(&w->mutex);
}

Status watch_start(Arena *a, const World *world, int comm, const HostName *hosts,
                   const WorldOptions *options, Watch **out) {
    Watch *w = NEW(a, Watch);
    *w = (Watch){.world = *world,
                 .options = *options,
                 .hosts = hosts,
                 .comm = MPI_Comm_f2c(comm),
                 .tick = 1,
                 .waits = NEW_ARRAY(a, Wait, world->size + 1) - ANY_PEER};
    w->probes[PROBE_AWAITED].peer = world->rank;
    condition_init(&w->wake);
    pthread_mutex_init(&w->mutex, NULL);
    arena_defer(a, abandon, w);
    int cause = start_background_thread(&w->thread, "meshc-watch", keep_watch, w);
    if (cause)
        return FAIL(a->cx, STATUS_FAILED, NO_LOC, "rank %d cannot start a thread: %s", world->rank,
                    strerror(cause));
    w->running = true;
    *out = w;
    return STATUS_OK;
}

const char *watch_verdict(const Watch *w) { return w->decided ? w->best.text : NULL; }
