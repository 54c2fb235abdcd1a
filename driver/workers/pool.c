#include "driver/workers/pool.h"

#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/local_socket.h"
#include "base/text.h"
#include "base/thread.h"
#include "driver/workers/child.h"
#include "driver/workers/wire.h"

enum {
    TICK_MS = 250,        /* Between checks for a timeout or an exit, which poll cannot report. */
    REAP_TICK_MS = 5,     /* The same while the ranks are ending. */
    TERM_AFTER_MS = 5000, /* For ranks that should be ending by themselves. */
    KILL_AFTER_MS = 8000, /* From SIGTERM on. The child needs 5.5 s to give up on mpirun. */
};

struct Ticket {
    Ticket *next;
    uint64_t tag;
    Arena *arena;
    _Atomic int owners; /* The arena, and the pool's queue. */
    pthread_cond_t changed;
    bool has_ended;
    Frame reply;

    bool is_streaming;
    char *unread;
    size_t n_unread;
};

struct WorkerPool {
    PoolOptions options;
    pid_t owner;
    _Atomic int64_t n_merged;

    pthread_mutex_t sending; /* Taken before `lock`. Keeps `socket` open, and frames whole. */
    pthread_mutex_t lock;    /* For all down to `message`. */
    pthread_cond_t changed;
    PoolState state;
    bool stopping;
    Ticket *first; /* Those that await their reply, the oldest first. */
    uint64_t last_tag;
    double due_since; /* The last reply, or the start of the wait for one. */
    Frame ready;
    PoolStanding standing;
    Status status; /* Why it is down, or has no ranks. */
    char message[MESSAGE_BYTES];

    /* The watcher's, while there is one. */
    bool watched;
    pthread_t watcher;
    Child child;
    int listener, socket, wake;
    FrameReader incoming;
    char verdict[256]; /* Why the pool itself gave up on the ranks. */
};

static bool in_forked_child(const WorkerPool *c) { return getpid() != c->owner; }

static double deadline_in(int timeout_ms) { return timeout_ms < 0 ? -1 : clock_ms() + timeout_ms; }

static void release(void *ticket) {
    Ticket *t = ticket;
    if (--t->owners) return;
    pthread_cond_destroy(&t->changed);
    free(t->reply.body);
    free(t->unread);
    free(t);
}

/* Under the lock. The end of the list if there is none. */
static Ticket **find_ticket(WorkerPool *c, uint64_t tag) {
    Ticket **link = &c->first;
    while (*link && (*link)->tag != tag) link = &(*link)->next;
    return link;
}

/* Under the lock. */
static void end_ticket(WorkerPool *c, Ticket **link, Frame reply) {
    Ticket *t = *link;
    *link = t->next;
    c->due_since = clock_ms();
    t->reply = reply;
    t->has_ended = true;
    pthread_cond_broadcast(&t->changed);
    release(t);
}

static void announce(WorkerPool *c) {
    pthread_cond_broadcast(&c->changed);
    if (c->options.on_change) c->options.on_change(c->options.user);
}

static bool give_up(WorkerPool *c, const char *why) {
    snprintf(c->verdict, sizeof c->verdict, "%s", why);
    return false;
}

static bool extend_stream(WorkerPool *c, Frame frame) {
    const size_t bytes = frame.header.body_bytes;
    pthread_mutex_lock(&c->lock);
    Ticket *t = *find_ticket(c, frame.header.tag);
    char *unread = realloc(t->unread, t->n_unread + bytes + 1);
    if (unread) {
        memcpy(unread + t->n_unread, frame.body, bytes);
        t->unread = unread;
        t->n_unread += bytes;
        t->is_streaming = true;
        c->due_since = clock_ms();
        pthread_cond_broadcast(&t->changed);
    }
    pthread_mutex_unlock(&c->lock);
    free(frame.body);
    return unread || give_up(c, "out of memory for a stream");
}

static bool take_standing(WorkerPool *c, Frame frame) {
    pthread_mutex_lock(&c->lock);
    c->standing.n_ranks = (int)frame.header.tag;
    c->standing.n_restarts += (int)frame.header.n_items;
    snprintf(c->message, sizeof c->message, "%s", frame.body);
    pthread_mutex_unlock(&c->lock);
    free(frame.body);
    return true;
}

static bool deliver(WorkerPool *c, Frame frame) {
    if (frame.header.kind == FRAME_STANDING) return take_standing(c, frame);
    if (frame.header.kind == FRAME_STREAM) return extend_stream(c, frame);
    if (frame.header.kind == FRAME_NOTICE) {
        if (c->options.on_notice) c->options.on_notice(c->options.user, frame.body);
        free(frame.body);
        return true;
    }
    pthread_mutex_lock(&c->lock);
    if (frame.header.kind == FRAME_READY) {
        free(c->ready.body);
        c->ready = frame;
        c->state = POOL_UP;
    } else {
        c->n_merged += frame.header.kind == FRAME_MERGED_REPLY;
        end_ticket(c, find_ticket(c, frame.header.tag), frame);
    }
    pthread_mutex_unlock(&c->lock);
    if (frame.header.kind == FRAME_READY) announce(c);
    return true;
}

/* Reads what has arrived, without waiting. False at the end of the ranks. */
static bool receive(WorkerPool *c) {
    Frame frame;
    const Arrival arrival = wire_receive_some(c->socket, &c->incoming, &frame);
    if (arrival == ARRIVAL_WHOLE) return deliver(c, frame);
    if (arrival == ARRIVAL_PENDING || arrival == ARRIVAL_CLOSED) return arrival == ARRIVAL_PENDING;
    return give_up(c, arrival_failure(arrival));
}

static void accept_rank_0(WorkerPool *c) {
    c->socket = local_accept(c->listener);
    if (c->socket >= 0) close_once(&c->listener);
}

static bool is_overdue(WorkerPool *c) {
    pthread_mutex_lock(&c->lock);
    bool overdue = c->first && clock_ms() - c->due_since > c->options.run_timeout * 1e3;
    pthread_mutex_unlock(&c->lock);
    if (overdue)
        snprintf(c->verdict, sizeof c->verdict, "the ranks gave no reply for %g s, and were ended",
                 c->options.run_timeout);
    return overdue;
}

/* Returns when the ranks have ended, or must be ended. */
static void follow_ranks(WorkerPool *c) {
    for (;;) {
        bool timed = c->options.run_timeout > 0, connected = c->socket >= 0;
        struct pollfd ready[] = {{connected ? c->socket : c->listener, POLLIN},
                                 {c->child.errors, POLLIN},
                                 {c->wake, POLLIN}};
        int tick = !connected && c->child.errors < 0 ? REAP_TICK_MS : TICK_MS;
        poll(ready, COUNT_OF(ready), timed || !connected ? tick : -1);
        if (ready[1].revents) child_listen(&c->child, c->options.on_notice, c->options.user);
        if (ready[0].revents && connected && !receive(c)) return;
        if (ready[0].revents && !connected) accept_rank_0(c);
        if (ready[2].revents || (timed && is_overdue(c))) return;
        if (c->socket < 0 && child_reap(&c->child)) return;
    }
}

/* Signals come late unless `at_once`: idle ranks end by themselves when the socket shuts, and
 * failing ones need time to print their error. */
static void await_child_exit(WorkerPool *c, bool at_once) {
    double due = clock_ms() + (at_once ? 0 : TERM_AFTER_MS);
    for (int next_signal = SIGTERM; !child_reap(&c->child);) {
        if (clock_ms() >= due) {
            child_signal(&c->child, next_signal);
            next_signal = SIGKILL;
            due += KILL_AFTER_MS;
        }
        poll(&(struct pollfd){c->child.errors, POLLIN}, 1, REAP_TICK_MS);
        child_listen(&c->child, c->options.on_notice, c->options.user);
    }
    child_listen(&c->child, c->options.on_notice, c->options.user);
    close_once(&c->child.errors);
}

/* Under the lock. */
static void record_reason(WorkerPool *c) {
    int code = c->child.code;
    bool refused = c->child.error[0] && (code == STATUS_REFUSED || code == STATUS_USAGE);
    c->status = refused && c->state == POOL_STARTING ? (Status)code : STATUS_FAILED;
    const char *said = c->verdict[0]       ? c->verdict
                       : c->stopping       ? "the ranks have been stopped"
                       : c->child.error[0] ? c->child.error
                                           : NULL;
    if (said)
        snprintf(c->message, sizeof c->message, "%s", said);
    else if (code > 128)
        snprintf(c->message, sizeof c->message, "the ranks were ended by signal %d (%s)",
                 code - 128, strsignal(code - 128));
    else if (code)
        snprintf(c->message, sizeof c->message, "the ranks have ended, with status %d", code);
    else
        snprintf(c->message, sizeof c->message, "the ranks have ended");
}

static void *watch(void *pool) {
    WorkerPool *c = pool;
    follow_ranks(c);
    if (c->socket >= 0) shutdown(c->socket, SHUT_RDWR); /* Which also frees a blocked sender. */
    pthread_mutex_lock(&c->lock);
    bool busy = c->first || c->state == POOL_STARTING, unwanted = c->stopping && busy;
    pthread_mutex_unlock(&c->lock);
    await_child_exit(c, unwanted || c->verdict[0]);

    pthread_mutex_lock(&c->sending);
    pthread_mutex_lock(&c->lock);
    close_once(&c->socket);
    close_once(&c->listener);
    frame_reader_reset(&c->incoming);
    record_reason(c);
    const FrameHeader lost = {.kind = FRAME_RANKS_LOST, .status = STATUS_FAILED};
    while (c->first) end_ticket(c, &c->first, (Frame){lost, strdup(c->message)});
    c->state = POOL_DOWN;
    pthread_mutex_unlock(&c->lock);
    pthread_mutex_unlock(&c->sending);
    announce(c);
    return NULL;
}

void pool_stop(WorkerPool *c) {
    if (!c->watched || in_forked_child(c)) return;
    pthread_mutex_lock(&c->lock);
    c->stopping = true;
    pthread_mutex_unlock(&c->lock);
    eventfd_write(c->wake, 1);
    pthread_join(c->watcher, NULL);
    c->watched = false;
    close_once(&c->wake);
}

static void destroy(void *pool) {
    WorkerPool *c = pool;
    pool_stop(c);
    if (!in_forked_child(c)) free(c->ready.body);
}

WorkerPool *pool_new(Arena *a, const PoolOptions *options) {
    WorkerPool *c = NEW(a, WorkerPool);
    *c = (WorkerPool){.options = *options,
                      .owner = getpid(),
                      .sending = PTHREAD_MUTEX_INITIALIZER,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .status = STATUS_FAILED,
                      .message = "the ranks have not been started",
                      .listener = -1,
                      .socket = -1,
                      .wake = -1};
    StringVec words = {0};
    PUSH(a, &words, options->program ? arena_strdup(a, options->program) : "");
    PUSH(a, &words, "worker");
    for (int i = 0; i < options->words.n; i++)
        PUSH(a, &words, arena_strdup(a, options->words.at[i]));
    PUSH(a, &words, NULL);
    c->options.words = words;
    condition_init(&c->changed);
    arena_defer(a, destroy, c);
    return c;
}

static void set_state(WorkerPool *c, PoolState state) {
    pthread_mutex_lock(&c->lock);
    c->state = state;
    c->stopping = false;
    pthread_mutex_unlock(&c->lock);
}

static Status start_watcher(Ctx *cx, WorkerPool *c) {
    c->verdict[0] = '\0';
    set_state(c, POOL_STARTING);
    c->wake = eventfd(0, EFD_CLOEXEC);
    int cause = c->wake < 0 ? errno : start_background_thread(&c->watcher, "meshc-pool", watch, c);
    c->watched = cause == 0;
    if (c->watched) return STATUS_OK;
    await_child_exit(c, true);
    close_once(&c->wake);
    close_once(&c->socket);
    set_state(c, POOL_DOWN);
    return FAIL(cx, STATUS_FAILED, NO_LOC, "cannot watch the ranks: %s", strerror(cause));
}

static Status start_ranks(Ctx *cx, void *pool) {
    WorkerPool *c = pool;
    const char *name = local_socket_name(&cx->scratch);
    TRY(local_listen(cx, name, &c->listener));
    TRY(child_start(&cx->scratch, c->options.words.at,
                    arena_printf(&cx->scratch, POOL_SOCKET_VARIABLE "=%s", name), &c->child));
    return start_watcher(cx, c);
}

Status pool_start(Ctx *cx, WorkerPool *c) {
    if (in_forked_child(c)) return pool_check(cx, c);
    if (pool_wait(c, 0) != POOL_DOWN) return STATUS_OK;
    pool_stop(c);
    Ctx brief;
    ctx_init(&brief);
    Status status = ctx_guard(&brief, start_ranks, c);
    ctx_destroy(&brief);
    if (status == STATUS_OK) return STATUS_OK;
    close_once(&c->listener);
    return FAIL(cx, status, NO_LOC, "%s", brief.message);
}

Status pool_attach(Ctx *cx, WorkerPool *c, int socket) {
    pool_stop(c);
    c->child = NO_CHILD;
    c->socket = socket;
    return start_watcher(cx, c);
}

PoolState pool_wait(WorkerPool *c, int timeout_ms) {
    if (in_forked_child(c)) return POOL_DOWN;
    double deadline = deadline_in(timeout_ms);
    pthread_mutex_lock(&c->lock);
    while (c->state == POOL_STARTING && condition_wait(&c->changed, &c->lock, deadline)) continue;
    PoolState state = c->state;
    pthread_mutex_unlock(&c->lock);
    return state;
}

/* Under the lock. */
static Status require_up(Ctx *cx, const WorkerPool *c) {
    if (c->state == POOL_UP) return STATUS_OK;
    if (c->state == POOL_STARTING) return FAIL(cx, STATUS_FAILED, NO_LOC, "the ranks are starting");
    return FAIL(cx, c->status, NO_LOC, "%s", c->message);
}

Status pool_check(Ctx *cx, WorkerPool *c) {
    if (in_forked_child(c))
        return FAIL(cx, STATUS_FAILED, NO_LOC,
                    "these ranks belong to the process that this one was forked from");
    pthread_mutex_lock(&c->lock);
    Status status = require_up(cx, c);
    pthread_mutex_unlock(&c->lock);
    return status;
}

PoolStanding pool_standing(WorkerPool *c) {
    if (in_forked_child(c)) return (PoolStanding){0};
    pthread_mutex_lock(&c->lock);
    PoolStanding standing = c->standing;
    if (c->state != POOL_UP) standing.n_ranks = 0;
    pthread_mutex_unlock(&c->lock);
    return standing;
}

Status pool_count_ranks(Ctx *cx, WorkerPool *c, int *out) {
    if (in_forked_child(c)) return pool_check(cx, c);
    pthread_mutex_lock(&c->lock);
    Status status = require_up(cx, c);
    *out = c->standing.n_ranks;
    if (status == STATUS_OK && !*out) status = FAIL(cx, STATUS_FAILED, NO_LOC, "%s", c->message);
    pthread_mutex_unlock(&c->lock);
    return status;
}

Status pool_signature(Arena *a, WorkerPool *c, Signature *out) {
    if (in_forked_child(c)) return pool_check(a->cx, c);
    pthread_mutex_lock(&c->lock);
    Status status = c->ready.body ? STATUS_OK : require_up(a->cx, c);
    Frame copy = {c->ready.header, arena_try_bulk(a, c->ready.header.body_bytes)};
    if (copy.body && c->ready.body) memcpy(copy.body, c->ready.body, copy.header.body_bytes);
    pthread_mutex_unlock(&c->lock);
    TRY(status);
    if (!copy.body) return FAIL(a->cx, STATUS_FAILED, NO_LOC, "out of memory");
    *out = unpack_signature(a, &copy);
    return STATUS_OK;
}

static Status enqueue(Ctx *cx, WorkerPool *c, Ticket *t) {
    pthread_mutex_lock(&c->lock);
    Status status = require_up(cx, c);
    if (status == STATUS_OK) {
        if (!c->first) c->due_since = clock_ms();
        t->tag = ++c->last_tag;
        *find_ticket(c, t->tag) = t;
        t->owners++;
    }
    pthread_mutex_unlock(&c->lock);
    return status;
}

Status pool_submit(Arena *a, WorkerPool *c, const NamedTensors *inputs, bool afresh, Ticket **out) {
    TRY(pool_check(a->cx, c));
    Pieces request = pack_tensors(a, afresh ? FRAME_FRESH_REQUEST : FRAME_REQUEST, inputs);
    Ticket *t = *out = calloc(1, sizeof *t);
    if (!t) return FAIL(a->cx, STATUS_FAILED, NO_LOC, "out of memory");
    t->arena = a;
    t->owners = 1;
    condition_init(&t->changed);
    arena_defer(a, release, t);

    pthread_mutex_lock(&c->sending);
    Status status = enqueue(a->cx, c, t);
    /* The watcher then fails the ticket, once it knows why. */
    if (status == STATUS_OK && !wire_send(c->socket, t->tag, request))
        shutdown(c->socket, SHUT_RDWR);
    pthread_mutex_unlock(&c->sending);
    return status;
}

bool pool_poll(WorkerPool *c, Ticket *t, int timeout_ms) {
    if (in_forked_child(c)) return true;
    double deadline = deadline_in(timeout_ms);
    pthread_mutex_lock(&c->lock);
    while (!t->has_ended && condition_wait(&t->changed, &c->lock, deadline)) continue;
    bool has_ended = t->has_ended;
    pthread_mutex_unlock(&c->lock);
    return has_ended;
}

Status pool_collect(WorkerPool *c, Ticket *t, NamedTensors *outputs) {
    Ctx *cx = t->arena->cx;
    if (in_forked_child(c)) return pool_check(cx, c);
    pool_poll(c, t, WAIT_FOR_EVER);
    const Frame *reply = &t->reply;
    if (reply->header.status != STATUS_OK)
        return FAIL(cx, reply->header.status, NO_LOC, "%s",
                    reply->body ? reply->body : "out of memory");
    *outputs = unpack_tensors(t->arena, reply);
    return STATUS_OK;
}

bool pool_read(WorkerPool *c, Ticket *t, void *to, size_t size, int timeout_ms, int64_t *n_read) {
    *n_read = -1;
    if (in_forked_child(c)) return false;
    double deadline = deadline_in(timeout_ms);
    pthread_mutex_lock(&c->lock);
    while (!t->has_ended && !(size ? t->n_unread > 0 : t->is_streaming) &&
           condition_wait(&t->changed, &c->lock, deadline))
        continue;
    size_t n = size < t->n_unread ? size : t->n_unread;
    bool is_open = !t->has_ended || (size ? n > 0 : t->is_streaming);
    if (t->is_streaming) *n_read = (int64_t)n;
    if (n) {
        memcpy(to, t->unread, n);
        memmove(t->unread, t->unread + n, t->n_unread -= n);
    }
    pthread_mutex_unlock(&c->lock);
    return is_open;
}

void pool_cancel(WorkerPool *c, const Ticket *t) {
    if (in_forked_child(c)) return;
    pthread_mutex_lock(&c->sending);
    pthread_mutex_lock(&c->lock);
    bool has_ended = t->has_ended;
    pthread_mutex_unlock(&c->lock);
    if (!has_ended)
        wire_send_text(c->socket, (FrameHeader){.kind = FRAME_CANCEL, .tag = t->tag}, "");
    pthread_mutex_unlock(&c->sending);
}

Fault ticket_fault(const Ticket *t) {
    if (t->reply.header.kind == FRAME_RANKS_LOST) return FAULT_RANKS_LOST;
    return t->reply.header.kind == FRAME_INTERNAL_ERROR ? FAULT_OF_RANKS : FAULT_OF_REQUEST;
}

int64_t pool_merged_requests(const WorkerPool *c) { return c->n_merged; }
