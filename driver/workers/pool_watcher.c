/* A worker pool's thread: hands each reply to its ticket, and sees the ranks out when they end. */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/files/descriptor.h"
#include "base/local_socket.h"
#include "driver/workers/pool_state.h"

enum {
    TICK_MS = 250,        /* Between checks for a timeout or an exit, which poll cannot report. */
    REAP_TICK_MS = 5,     /* The same while the ranks are ending. */
    TERM_AFTER_MS = 5000, /* For ranks that should be ending by themselves. */
    KILL_AFTER_MS = 8000, /* From SIGTERM on. The child needs 5.5 s to give up on mpirun. */
};

/* Under the lock. */
static void end_ticket(WorkerPool *p, Ticket **link, Frame reply) {
    Ticket *t = *link;
    *link = t->next;
    p->due_since = clock_ms();
    t->reply = reply;
    t->has_ended = true;
    pthread_cond_broadcast(&t->changed);
    ticket_release(t);
}

static void announce(WorkerPool *p) {
    pthread_cond_broadcast(&p->changed);
    if (p->options.on_change) p->options.on_change(p->options.user);
}

static bool give_up(WorkerPool *p, const char *why) {
    snprintf(p->verdict, sizeof p->verdict, "%s", why);
    return false;
}

static bool extend_stream(WorkerPool *p, Frame frame) {
    const size_t bytes = frame.header.body_bytes;
    pthread_mutex_lock(&p->lock);
    Ticket *t = *find_ticket(p, frame.header.tag);
    char *unread = realloc(t->unread, t->n_unread + bytes + 1);
    if (unread) {
        memcpy(unread + t->n_unread, frame.body, bytes);
        t->unread = unread;
        t->n_unread += bytes;
        t->is_streaming = true;
        p->due_since = clock_ms();
        pthread_cond_broadcast(&t->changed);
    }
    pthread_mutex_unlock(&p->lock);
    free(frame.body);
    return unread || give_up(p, "out of memory for a stream");
}

static bool take_standing(WorkerPool *p, Frame frame) {
    pthread_mutex_lock(&p->lock);
    p->standing.n_ranks = (int)frame.header.tag;
    p->standing.n_restarts += (int)frame.header.n_items;
    snprintf(p->message, sizeof p->message, "%s", frame.body);
    pthread_mutex_unlock(&p->lock);
    free(frame.body);
    return true;
}

static bool deliver(WorkerPool *p, Frame frame) {
    if (frame.header.kind == FRAME_STANDING) return take_standing(p, frame);
    if (frame.header.kind == FRAME_STREAM) return extend_stream(p, frame);
    if (frame.header.kind == FRAME_NOTICE) {
        if (p->options.on_notice) p->options.on_notice(p->options.user, frame.body);
        free(frame.body);
        return true;
    }
    pthread_mutex_lock(&p->lock);
    if (frame.header.kind == FRAME_READY) {
        free(p->ready.body);
        p->ready = frame;
        p->state = POOL_UP;
    } else {
        p->n_merged += frame.header.kind == FRAME_MERGED_REPLY;
        end_ticket(p, find_ticket(p, frame.header.tag), frame);
    }
    pthread_mutex_unlock(&p->lock);
    if (frame.header.kind == FRAME_READY) announce(p);
    return true;
}

/* Reads what has arrived, without waiting. False at the end of the ranks. */
static bool receive(WorkerPool *p) {
    Frame frame;
    const Arrival arrival = wire_receive_some(p->socket, &p->incoming, &frame);
    if (arrival == ARRIVAL_WHOLE) return deliver(p, frame);
    if (arrival == ARRIVAL_PENDING || arrival == ARRIVAL_CLOSED) return arrival == ARRIVAL_PENDING;
    return give_up(p, arrival_failure(arrival));
}

static void accept_rank_0(WorkerPool *p) {
    p->socket = local_accept(p->listener);
    if (p->socket >= 0) close_once(&p->listener);
}

static bool is_overdue(WorkerPool *p) {
    pthread_mutex_lock(&p->lock);
    bool overdue = p->first && clock_ms() - p->due_since > p->options.run_timeout * 1e3;
    pthread_mutex_unlock(&p->lock);
    if (overdue)
        snprintf(p->verdict, sizeof p->verdict, "the ranks gave no reply for %g s, and were ended",
                 p->options.run_timeout);
    return overdue;
}

/* Returns when the ranks have ended, or must be ended. */
static void follow_ranks(WorkerPool *p) {
    for (;;) {
        bool timed = p->options.run_timeout > 0, connected = p->socket >= 0;
        struct pollfd ready[] = {{connected ? p->socket : p->listener, POLLIN},
                                 {p->child.errors, POLLIN},
                                 {p->wake, POLLIN}};
        int tick = !connected && p->child.errors < 0 ? REAP_TICK_MS : TICK_MS;
        poll(ready, COUNT_OF(ready), timed || !connected ? tick : -1);
        if (ready[1].revents) child_listen(&p->child, p->options.on_notice, p->options.user);
        if (ready[0].revents && connected && !receive(p)) return;
        if (ready[0].revents && !connected) accept_rank_0(p);
        if (ready[2].revents || (timed && is_overdue(p))) return;
        if (p->socket < 0 && child_reap(&p->child)) return;
    }
}

/* Signals come late unless `at_once`: idle ranks end by themselves when the socket shuts, and
 * failing ones need time to print their error. */
static void await_child_exit(WorkerPool *p, bool at_once) {
    double due = clock_ms() + (at_once ? 0 : TERM_AFTER_MS);
    for (int next_signal = SIGTERM; !child_reap(&p->child);) {
        if (clock_ms() >= due) {
            child_signal(&p->child, next_signal);
            next_signal = SIGKILL;
            due += KILL_AFTER_MS;
        }
        poll(&(struct pollfd){p->child.errors, POLLIN}, 1, REAP_TICK_MS);
        child_listen(&p->child, p->options.on_notice, p->options.user);
    }
    child_listen(&p->child, p->options.on_notice, p->options.user);
    close_once(&p->child.errors);
}

/* Under the lock. */
static void record_reason(WorkerPool *p) {
    int code = p->child.code;
    bool refused = p->child.error[0] && (code == STATUS_REFUSED || code == STATUS_USAGE);
    p->status = refused && p->state == POOL_STARTING ? (Status)code : STATUS_FAILED;
    const char *said = p->verdict[0]       ? p->verdict
                       : p->stopping       ? "the ranks have been stopped"
                       : p->child.error[0] ? p->child.error
                                           : NULL;
    if (said)
        snprintf(p->message, sizeof p->message, "%s", said);
    else if (code > 128)
        snprintf(p->message, sizeof p->message, "the ranks were ended by signal %d (%s)",
                 code - 128, strsignal(code - 128));
    else if (code)
        snprintf(p->message, sizeof p->message, "the ranks have ended, with status %d", code);
    else
        snprintf(p->message, sizeof p->message, "the ranks have ended");
}

static void *watch(void *pool) {
    WorkerPool *p = pool;
    follow_ranks(p);
    if (p->socket >= 0) shutdown(p->socket, SHUT_RDWR); /* Which also frees a blocked sender. */
    pthread_mutex_lock(&p->lock);
    bool busy = p->first || p->state == POOL_STARTING, unwanted = p->stopping && busy;
    pthread_mutex_unlock(&p->lock);
    await_child_exit(p, unwanted || p->verdict[0]);

    pthread_mutex_lock(&p->sending);
    pthread_mutex_lock(&p->lock);
    close_once(&p->socket);
    close_once(&p->listener);
    frame_reader_reset(&p->incoming);
    record_reason(p);
    const FrameHeader lost = {.kind = FRAME_RANKS_LOST, .status = STATUS_FAILED};
    while (p->first) end_ticket(p, &p->first, (Frame){lost, strdup(p->message)});
    p->state = POOL_DOWN;
    pthread_mutex_unlock(&p->lock);
    pthread_mutex_unlock(&p->sending);
    announce(p);
    return NULL;
}

static void set_state(WorkerPool *p, PoolState state) {
    pthread_mutex_lock(&p->lock);
    p->state = state;
    p->stopping = false;
    pthread_mutex_unlock(&p->lock);
}

Status watcher_start(Ctx *cx, WorkerPool *p) {
    p->verdict[0] = '\0';
    set_state(p, POOL_STARTING);
    p->wake = eventfd(0, EFD_CLOEXEC);
    int cause = p->wake < 0 ? errno : start_background_thread(&p->watcher, "meshc-pool", watch, p);
    p->watched = cause == 0;
    if (p->watched) return STATUS_OK;
    await_child_exit(p, true);
    close_once(&p->wake);
    close_once(&p->socket);
    set_state(p, POOL_DOWN);
    return FAIL(cx, STATUS_FAILED, NO_LOC, "cannot watch the ranks: %s", strerror(cause));
}

void watcher_stop(WorkerPool *p) {
    pthread_mutex_lock(&p->lock);
    p->stopping = true;
    pthread_mutex_unlock(&p->lock);
    eventfd_write(p->wake, 1);
    pthread_join(p->watcher, NULL);
    p->watched = false;
    close_once(&p->wake);
}
