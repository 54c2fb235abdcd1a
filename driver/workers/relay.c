#include "driver/workers/relay.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/files/descriptor.h"
#include "base/local_socket.h"
#include "driver/workers/wire.h"
#include "driver/workers/worker.h"

/* A request fails with the third job that is lost under it, since it may be the cause. It is sent
 * to that job alone, so that it takes no other along. */
enum { MOST_LOSSES = 3 };

/* New requests wait so long for the others to finish. If that is not enough, they are let through
 * for four times as long, and the next wait is doubled. */
enum { FIRST_HOLD_MS = 15000, LONGEST_HOLD_MS = 120000, OPEN_PER_HOLD = 4 };

enum { ENDING_MS = 3000 }; /* For ranks whose pool has shut the socket. */

typedef struct Held {
    struct Held *next;
    Frame frame;  /* A request, or the cancelling of one that has been sent. */
    bool is_sent; /* To this job, at least in part. */
    bool has_streamed, is_cancelled;
    int n_losses;
} Held;

typedef enum {
    RANKS_AWAITED,
    RANKS_LOADING, /* They are running `first`. */
    RANKS_READY,
    RANKS_ENDING,
} RanksState;

typedef struct {
    Ctx *cx;
    Arena *brief;
    RelayKind kind;
    Survival *survival;
    int pool, listener, ranks; /* Sockets. */
    FrameReader from_pool, from_ranks;
    bool is_done;

    RanksState state;
    Frame ready;
    int n_ready;                /* Jobs that have been. */
    bool is_switching;          /* The last was ended in order to take a host back. */
    char outage[MESSAGE_BYTES]; /* Why requests fail at once; or empty. */
    double hold_from, hold_ms;

    Held *held;    /* The oldest first. */
    Held *first;   /* For RELAY_UNLOADED_RUNS: the first request that has succeeded. */
    Held *sending; /* Of which `n_sent` bytes have gone. */
    size_t n_sent;
} Relay;

static bool is_cancel(const Held *h) { return h->frame.header.kind == FRAME_CANCEL; }

static void free_held(Held *h) {
    if (h) free(h->frame.body);
    free(h);
}

/* The end of the list if there is none. */
static Held **find_request(Relay *r, uint64_t tag) {
    Held **link = &r->held;
    while (*link && (is_cancel(*link) || (*link)->frame.header.tag != tag)) link = &(*link)->next;
    return link;
}

static Held *unlink_held(Held **link) {
    Held *h = *link;
    *link = h->next;
    return h;
}

/* ---- To the pool, which always reads. If it has gone, the next read tells. */

/* `failure` is NULL for one that was cancelled. */
static void end_request(Relay *r, Held **link, const char *failure) {
    const FrameHeader header = {.kind = failure ? FRAME_RANKS_LOST : FRAME_REPLY,
                                .status = failure ? STATUS_FAILED : STATUS_OK,
                                .tag = (*link)->frame.header.tag};
    wire_send_text(r->pool, header, failure ? failure : "");
    free_held(unlink_held(link));
}

static void become_ready(Relay *r) {
    const SurvivalState now = survival_state(r->survival);
    survival_advance(r->survival);
    const char *split = strchr(unpack_signature(r->brief, &r->ready).distribution, ',');
    if (now.job > 1)
        ctx_notice(r->cx, "job %d is ready on %d rank%s%s", now.job, now.n_ranks,
                   now.n_ranks == 1 ? "" : "s", split ? split : "");
    wire_send_standing(r->pool, now.n_ranks, r->n_ready++ > 0, "");
    wire_send_bytes(r->pool, r->ready.header, r->ready.body);
    r->state = RANKS_READY;
    r->is_switching = false;
    r->outage[0] = '\0';
    r->hold_from = 0;
    r->hold_ms = FIRST_HOLD_MS;
}

/* ---- To the ranks, which read only when they have room */

static void close_ranks(Relay *r) {
    close_once(&r->ranks);
    frame_reader_reset(&r->from_ranks);
    r->sending = NULL;
    if (r->state == RANKS_READY && !r->is_switching)
        wire_send_standing(r->pool, 0, false, "the ranks were lost, and are starting again");
    r->state = RANKS_ENDING;
}

static bool holds_for_host(Relay *r) {
    if (!survival_state(r->survival).can_grow) return false;
    const double now = clock_ms();
    if (!r->hold_from) r->hold_from = now;
    if (now > r->hold_from + r->hold_ms) {
        r->hold_from = now + OPEN_PER_HOLD * r->hold_ms;
        r->hold_ms = fmin(2 * r->hold_ms, LONGEST_HOLD_MS);
    }
    return now >= r->hold_from;
}

static bool is_suspect(const Held *h) { return h->n_losses + 1 >= MOST_LOSSES && !h->has_streamed; }

static Held *next_to_send(Relay *r) {
    bool is_busy = false, is_closed = holds_for_host(r);
    for (const Held *h = r->held; h; h = h->next) {
        is_busy |= h->is_sent;
        is_closed |= h->is_sent && is_suspect(h);
    }
    for (Held *h = r->held; h; h = h->next) {
        if (h->is_sent) continue;
        if (is_cancel(h) || (r->kind == RELAY_STREAMS && !h->frame.header.n_items)) return h;
        is_closed |= is_busy && is_suspect(h);
        if (!is_closed) return h;
    }
    return NULL;
}

static void begin_sending(Relay *r, Held *h) {
    r->sending = h;
    r->n_sent = 0;
    if (h) h->is_sent = true;
}

static void send_requests(Relay *r) {
    for (;;) {
        if (!r->sending && r->state == RANKS_READY) begin_sending(r, next_to_send(r));
        /* If the ranks have gone, reading tells, after the replies that they have left. */
        if (!r->sending || !wire_send_some(r->ranks, &r->sending->frame, &r->n_sent)) return;
        Held **link = &r->held;
        while (*link && *link != r->sending) link = &(*link)->next;
        if (*link && is_cancel(*link)) free_held(unlink_held(link));
        r->sending = NULL;
    }
}

static void switch_if_idle(Relay *r) {
    const SurvivalState now = survival_state(r->survival);
    if (r->state != RANKS_READY || !now.can_grow) return;
    for (const Held *h = r->held; h; h = h->next)
        if (h->is_sent) return;
    ctx_notice(r->cx, "job %d ends, since a host answers again", now.job);
    r->is_switching = true;
    close_ranks(r);
}

/* ---- Frames that arrive. These take the body. */

static Status take_request(Relay *r, Frame frame) {
    Held **cancelled = frame.header.kind == FRAME_CANCEL ? find_request(r, frame.header.tag) : NULL;
    if (cancelled && !(*cancelled && (*cancelled)->is_sent)) {
        if (*cancelled) end_request(r, cancelled, NULL);
        free(frame.body);
        return STATUS_OK;
    }
    if (cancelled) (*cancelled)->is_cancelled = true;
    Held **end = &r->held;
    while (*end) end = &(*end)->next;
    *end = malloc(sizeof **end);
    if (!*end) {
        free(frame.body);
        return FAIL(r->cx, STATUS_FAILED, NO_LOC, "out of memory for a run's inputs");
    }
    **end = (Held){.frame = frame};
    if (r->outage[0]) end_request(r, end, r->outage);
    return STATUS_OK;
}

static void take_ready(Relay *r, Frame frame) {
    free(r->ready.body);
    r->ready = frame;
    r->state = RANKS_LOADING;
    if (r->first)
        begin_sending(r, r->first);
    else
        become_ready(r);
}

static void take_reply(Relay *r, const Frame *reply) {
    const bool is_good = reply->header.status == STATUS_OK;
    Held **link = find_request(r, reply->header.tag);
    if (r->state == RANKS_LOADING && is_good) {
        become_ready(r);
    } else if (r->state == RANKS_LOADING) {
        survival_reject(r->survival, reply->body);
        close_ranks(r);
    } else if (*link) {
        wire_send_bytes(r->pool, reply->header, reply->body);
        if (reply->header.kind == FRAME_STREAM)
            (*link)->has_streamed |= reply->header.body_bytes > 0;
        else if (r->kind == RELAY_UNLOADED_RUNS && is_good && !r->first)
            r->first = unlink_held(link);
        else
            free_held(unlink_held(link));
    }
}

static Status read_ranks(Relay *r) {
    if (r->ranks < 0 && r->state == RANKS_AWAITED) r->ranks = local_accept(r->listener);
    while (r->ranks >= 0) {
        Frame frame;
        const Arrival arrival = wire_receive_some(r->ranks, &r->from_ranks, &frame);
        if (arrival == ARRIVAL_PENDING) break;
        if (arrival == ARRIVAL_CLOSED) {
            close_ranks(r);
        } else if (arrival != ARRIVAL_WHOLE) {
            return FAIL(r->cx, STATUS_FAILED, NO_LOC, "%s", arrival_failure(arrival));
        } else if (frame.header.kind == FRAME_READY) {
            take_ready(r, frame);
        } else {
            if (frame.header.kind == FRAME_NOTICE)
                wire_send_bytes(r->pool, frame.header, frame.body);
            else if (frame.header.kind != FRAME_STANDING)
                take_reply(r, &frame);
            free(frame.body);
            break; /* So that a flow of tokens does not keep requests waiting. */
        }
    }
    return STATUS_OK;
}

static Status read_pool(Relay *r) {
    Frame frame;
    const Arrival arrival = wire_receive_some(r->pool, &r->from_pool, &frame);
    r->is_done = arrival == ARRIVAL_CLOSED;
    if (arrival == ARRIVAL_PENDING || r->is_done) return STATUS_OK;
    if (arrival == ARRIVAL_WHOLE) return take_request(r, frame);
    return FAIL(r->cx, STATUS_FAILED, NO_LOC, "%s", arrival_failure(arrival));
}

/* ---- Between jobs */

static void settle_requests(Relay *r, const char *cause) {
    for (Held **link = &r->held; *link;) {
        Held *h = *link;
        h->n_losses += h->is_sent;
        h->is_sent = false;
        if (is_cancel(h))
            free_held(unlink_held(link));
        else if (h->is_cancelled)
            end_request(r, link, NULL);
        else if (r->outage[0])
            end_request(r, link, r->outage);
        else if (h->has_streamed)
            end_request(r, link,
                        arena_printf(r->brief, "the ranks were lost during the stream: %s", cause));
        else if (h->n_losses >= MOST_LOSSES)
            end_request(r, link,
                        arena_printf(r->brief,
                                     "the ranks were lost %d times under this request, which is "
                                     "not run again: %s",
                                     h->n_losses, cause));
        else
            link = &h->next;
    }
}

static Status take_event(Relay *r, SurvivalEvent event) {
    if (event == SURVIVAL_STUCK && !r->n_ready) return survival_state(r->survival).status;
    const char *cause = arena_strdup(r->brief, r->cx->message);
    /* Rank 0 has ended, and may have left replies. */
    while (r->ranks >= 0 && poll(&(struct pollfd){.fd = r->ranks, .events = POLLIN}, 1, 0) > 0)
        TRY(read_ranks(r));
    close_ranks(r);
    for (int late; (late = local_accept(r->listener)) >= 0;) close(late);
    r->state = RANKS_AWAITED;
    if (event == SURVIVAL_STUCK) {
        ctx_notice(r->cx, "after job %d: %s; trying again", survival_state(r->survival).job, cause);
        snprintf(r->outage, sizeof r->outage, "%s", cause);
        wire_send_standing(r->pool, 0, false, cause);
    }
    settle_requests(r, cause);
    return STATUS_OK;
}

static Status relay(Ctx *cx, void *argument) {
    (void)cx;
    Relay *r = argument;
    while (!r->is_done) {
        const int ranks = r->ranks >= 0 || r->state != RANKS_AWAITED ? r->ranks : r->listener;
        const struct pollfd waits[] = {
            {.fd = r->pool, .events = POLLIN},
            {.fd = ranks, .events = (short)(POLLIN | (r->sending ? POLLOUT : 0))}};
        SurvivalEvent event;
        arena_reset(r->brief);
        TRY(survival_step(r->survival, waits, &event));
        if (event != SURVIVAL_GOES_ON) TRY(take_event(r, event));
        TRY(read_ranks(r));
        switch_if_idle(r);
        TRY(read_pool(r));
        send_requests(r);
    }
    return STATUS_OK;
}

Status relay_run(Ctx *cx, const SurvivalOptions *options, RelayKind kind) {
    Arena *a = &cx->arena;
    Relay *r = NEW(a, Relay);
    *r = (Relay){.cx = cx, .brief = arena_child(a), .kind = kind, .ranks = -1};
    TRY(worker_connect(a, &r->pool));
    const char *name = local_socket_name(a);
    TRY(local_listen(cx, name, &r->listener));
    setenv(POOL_SOCKET_VARIABLE, name, true);
    SurvivalOptions endless = *options;
    endless.is_endless = true;
    Status status = survival_open(a, &endless, &r->survival);
    if (status == STATUS_OK) status = ctx_guard(cx, relay, r);
    close_once(&r->listener);
    close_once(&r->ranks);
    survival_close(r->survival, r->is_done && r->state == RANKS_READY ? ENDING_MS : 0);
    while (r->held) free_held(unlink_held(&r->held));
    free_held(r->first);
    free(r->ready.body);
    frame_reader_reset(&r->from_pool);
    frame_reader_reset(&r->from_ranks);
    return status;
}
