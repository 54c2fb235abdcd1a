#include "driver/workers/pool.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/files/descriptor.h"
#include "base/local_socket.h"
#include "base/text.h"
#include "driver/workers/pool_state.h"

static bool in_forked_child(const WorkerPool *p) { return getpid() != p->owner; }

static double deadline_in(int timeout_ms) { return timeout_ms < 0 ? -1 : clock_ms() + timeout_ms; }

void pool_stop(WorkerPool *p) {
    if (p->watched && !in_forked_child(p)) watcher_stop(p);
}

static void destroy(void *pool) {
    WorkerPool *p = pool;
    pool_stop(p);
    if (!in_forked_child(p)) free(p->ready.body);
}

WorkerPool *pool_new(Arena *a, const PoolOptions *options) {
    WorkerPool *p = NEW(a, WorkerPool);
    *p = (WorkerPool){.options = *options,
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
    p->options.words = words;
    condition_init(&p->changed);
    arena_defer(a, destroy, p);
    return p;
}

static Status start_ranks(Ctx *cx, void *pool) {
    WorkerPool *p = pool;
    const char *name = local_socket_name(&cx->scratch);
    TRY(local_listen(cx, name, &p->listener));
    TRY(child_start(&cx->scratch, p->options.words.at,
                    arena_printf(&cx->scratch, POOL_SOCKET_VARIABLE "=%s", name), &p->child));
    return watcher_start(cx, p);
}

Status pool_start(Ctx *cx, WorkerPool *p) {
    if (in_forked_child(p)) return pool_check(cx, p);
    if (pool_wait(p, 0) != POOL_DOWN) return STATUS_OK;
    pool_stop(p);
    Ctx brief;
    ctx_init(&brief);
    Status status = ctx_guard(&brief, start_ranks, p);
    ctx_destroy(&brief);
    if (status == STATUS_OK) return STATUS_OK;
    close_once(&p->listener);
    return FAIL(cx, status, NO_LOC, "%s", brief.message);
}

Status pool_attach(Ctx *cx, WorkerPool *p, int socket) {
    pool_stop(p);
    p->child = NO_CHILD;
    p->socket = socket;
    return watcher_start(cx, p);
}

PoolState pool_wait(WorkerPool *p, int timeout_ms) {
    if (in_forked_child(p)) return POOL_DOWN;
    double deadline = deadline_in(timeout_ms);
    pthread_mutex_lock(&p->lock);
    while (p->state == POOL_STARTING && condition_wait(&p->changed, &p->lock, deadline)) continue;
    PoolState state = p->state;
    pthread_mutex_unlock(&p->lock);
    return state;
}

/* Under the lock. */
static Status require_up(Ctx *cx, const WorkerPool *p) {
    if (p->state == POOL_UP) return STATUS_OK;
    if (p->state == POOL_STARTING) return FAIL(cx, STATUS_FAILED, NO_LOC, "the ranks are starting");
    return FAIL(cx, p->status, NO_LOC, "%s", p->message);
}

Status pool_check(Ctx *cx, WorkerPool *p) {
    if (in_forked_child(p))
        return FAIL(cx, STATUS_FAILED, NO_LOC,
                    "these ranks belong to the process that this one was forked from");
    pthread_mutex_lock(&p->lock);
    Status status = require_up(cx, p);
    pthread_mutex_unlock(&p->lock);
    return status;
}

PoolStanding pool_standing(WorkerPool *p) {
    if (in_forked_child(p)) return (PoolStanding){0};
    pthread_mutex_lock(&p->lock);
    PoolStanding standing = p->standing;
    if (p->state != POOL_UP) standing.n_ranks = 0;
    pthread_mutex_unlock(&p->lock);
    return standing;
}

Status pool_count_ranks(Ctx *cx, WorkerPool *p, int *out) {
    if (in_forked_child(p)) return pool_check(cx, p);
    pthread_mutex_lock(&p->lock);
    Status status = require_up(cx, p);
    *out = p->standing.n_ranks;
    if (status == STATUS_OK && !*out) status = FAIL(cx, STATUS_FAILED, NO_LOC, "%s", p->message);
    pthread_mutex_unlock(&p->lock);
    return status;
}

Status pool_signature(Arena *a, WorkerPool *p, Signature *out) {
    if (in_forked_child(p)) return pool_check(a->cx, p);
    pthread_mutex_lock(&p->lock);
    Status status = p->ready.body ? STATUS_OK : require_up(a->cx, p);
    Frame copy = {p->ready.header, arena_try_bulk(a, p->ready.header.body_bytes)};
    if (copy.body && p->ready.body) memcpy(copy.body, p->ready.body, copy.header.body_bytes);
    pthread_mutex_unlock(&p->lock);
    TRY(status);
    if (!copy.body) return FAIL(a->cx, STATUS_FAILED, NO_LOC, "out of memory");
    *out = unpack_signature(a, &copy);
    return STATUS_OK;
}

static Status enqueue(Ctx *cx, WorkerPool *p, Ticket *t) {
    pthread_mutex_lock(&p->lock);
    Status status = require_up(cx, p);
    if (status == STATUS_OK) {
        if (!p->first) p->due_since = clock_ms();
        t->tag = ++p->last_tag;
        *find_ticket(p, t->tag) = t;
        t->owners++;
    }
    pthread_mutex_unlock(&p->lock);
    return status;
}

Status pool_submit(Arena *a, WorkerPool *p, const NamedTensors *inputs, bool afresh, Ticket **out) {
    TRY(pool_check(a->cx, p));
    Pieces request = pack_tensors(a, afresh ? FRAME_FRESH_REQUEST : FRAME_REQUEST, inputs);
    Ticket *t = *out = calloc(1, sizeof *t);
    if (!t) return FAIL(a->cx, STATUS_FAILED, NO_LOC, "out of memory");
    t->arena = a;
    t->owners = 1;
    condition_init(&t->changed);
    arena_defer(a, ticket_release, t);

    pthread_mutex_lock(&p->sending);
    Status status = enqueue(a->cx, p, t);
    /* The watcher then fails the ticket, once it knows why. */
    if (status == STATUS_OK && !wire_send(p->socket, t->tag, request))
        shutdown(p->socket, SHUT_RDWR);
    pthread_mutex_unlock(&p->sending);
    return status;
}

bool pool_poll(WorkerPool *p, Ticket *t, int timeout_ms) {
    if (in_forked_child(p)) return true;
    double deadline = deadline_in(timeout_ms);
    pthread_mutex_lock(&p->lock);
    while (!t->has_ended && condition_wait(&t->changed, &p->lock, deadline)) continue;
    bool has_ended = t->has_ended;
    pthread_mutex_unlock(&p->lock);
    return has_ended;
}

Status pool_collect(WorkerPool *p, Ticket *t, NamedTensors *outputs) {
    Ctx *cx = t->arena->cx;
    if (in_forked_child(p)) return pool_check(cx, p);
    pool_poll(p, t, WAIT_FOR_EVER);
    const Frame *reply = &t->reply;
    if (reply->header.status != STATUS_OK)
        return FAIL(cx, reply->header.status, NO_LOC, "%s",
                    reply->body ? reply->body : "out of memory");
    *outputs = unpack_tensors(t->arena, reply);
    return STATUS_OK;
}

bool pool_read(WorkerPool *p, Ticket *t, void *to, size_t size, int timeout_ms, int64_t *n_read) {
    *n_read = -1;
    if (in_forked_child(p)) return false;
    double deadline = deadline_in(timeout_ms);
    pthread_mutex_lock(&p->lock);
    while (!t->has_ended && !(size ? t->n_unread > 0 : t->is_streaming) &&
           condition_wait(&t->changed, &p->lock, deadline))
        continue;
    size_t n = size < t->n_unread ? size : t->n_unread;
    bool is_open = !t->has_ended || (size ? n > 0 : t->is_streaming);
    if (t->is_streaming) *n_read = (int64_t)n;
    if (n) {
        memcpy(to, t->unread, n);
        memmove(t->unread, t->unread + n, t->n_unread -= n);
    }
    pthread_mutex_unlock(&p->lock);
    return is_open;
}

void pool_cancel(WorkerPool *p, const Ticket *t) {
    if (in_forked_child(p)) return;
    pthread_mutex_lock(&p->sending);
    pthread_mutex_lock(&p->lock);
    bool has_ended = t->has_ended;
    pthread_mutex_unlock(&p->lock);
    if (!has_ended)
        wire_send_text(p->socket, (FrameHeader){.kind = FRAME_CANCEL, .tag = t->tag}, "");
    pthread_mutex_unlock(&p->sending);
}

Fault ticket_fault(const Ticket *t) {
    if (t->reply.header.kind == FRAME_RANKS_LOST) return FAULT_RANKS_LOST;
    return t->reply.header.kind == FRAME_INTERNAL_ERROR ? FAULT_OF_RANKS : FAULT_OF_REQUEST;
}

int64_t pool_merged_requests(const WorkerPool *p) { return p->n_merged; }
