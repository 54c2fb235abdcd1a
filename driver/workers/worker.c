#include "driver/workers/worker.h"

#include <poll.h>
#include <stdlib.h>

#include "base/files/descriptor.h"
#include "base/local_socket.h"
#include "base/pages.h"
#include "driver/workers/merge.h"
#include "driver/workers/wire.h"

enum { IDLE_MS = 250 }; /* How long rank 0 waits on the socket before it checks on its peers. */
enum { MAX_WAITING_BYTES = 16 << 20 }; /* With more, the next request stays in the socket. */

/* Holds one request, and is then used again. */
typedef struct Pending {
    Arena *arena;
    uint64_t tag;
    NamedTensors inputs;
    bool is_fresh;
    int most_merged;      /* It runs in a batch of at most so many requests. */
    struct Pending *next; /* In its batch, or among the free ones. */
} Pending;

typedef struct {
    Arena *arena;
    Session *session;
    Merger *merger; /* NULL if each request runs by itself. */
    int socket;
    VEC(Pending *) waiting;
    Pending *free;
    bool is_open, out_of_memory;
} Worker;

Status worker_connect(Arena *a, int *out) {
    const char *name = getenv(POOL_SOCKET_VARIABLE);
    int *fd = NEW(a, int);
    *out = *fd = name ? local_connect(name) : -1;
    arena_defer(a, close_once, fd);
    if (*fd >= 0) return STATUS_OK;
    return REFUSE(a->cx, NO_LOC,
                  "rank 0 cannot reach the process that started the ranks; both must be on one "
                  "host, so name that host first in the host file");
}

/* Takes in a request, if one comes within the timeout. One that has begun to arrive is being
 * written without a pause, so the rest of it is awaited. */
static bool receive(Worker *w, int timeout_ms) {
    if (!w->is_open || poll(&(struct pollfd){w->socket, POLLIN}, 1, timeout_ms) <= 0) return false;
    Frame f;
    w->is_open = wire_receive(w->socket, &f.header, sizeof f.header);
    if (!w->is_open) return false;
    Pending *p = w->free ? w->free : NEW(w->arena, Pending);
    w->free = p->next;
    *p = (Pending){.arena = p->arena ? p->arena : arena_child(w->arena),
                   .tag = f.header.tag,
                   .is_fresh = f.header.kind == FRAME_FRESH_REQUEST,
                   .most_merged = w->merger ? MAX_MERGED_ROWS : 1};
    f.body = arena_try_pages(p->arena, f.header.body_bytes);
    w->out_of_memory = !f.body;
    w->is_open = f.body && wire_receive(w->socket, f.body, f.header.body_bytes);
    if (!w->is_open) return false;
    p->inputs = unpack_tensors(p->arena, &f);
    PUSH(w->arena, &w->waiting, p);
    return true;
}

static bool takes_more(const Worker *w) {
    int64_t bytes = 0;
    for (int i = 0; i < w->waiting.n; i++)
        for (int k = 0; k < w->waiting.at[i]->inputs.n; k++)
            bytes += type_bytes(&w->waiting.at[i]->inputs.at[k].tensor.type);
    return w->waiting.n < (w->merger ? 2 * MAX_MERGED_ROWS : 1) && bytes < MAX_WAITING_BYTES;
}

/* Fills `batch` with the first request that waits, and those that can run with it. */
static int choose_batch(const Worker *w, Pending **batch) {
    const Pending *first = batch[0] = w->waiting.at[0];
    int64_t rows = request_rows(&first->inputs);
    int n = 1;
    for (int i = 1; rows && i < w->waiting.n && n < first->most_merged; i++) {
        Pending *p = w->waiting.at[i];
        const int64_t more = rows + request_rows(&p->inputs);
        if (more > MAX_MERGED_ROWS || !requests_are_alike(&first->inputs, &p->inputs) ||
            more > merger_most_rows(w->merger, &first->inputs))
            continue;
        batch[n++] = p;
        rows = more;
    }
    for (int i = 0; n > 1 && i < n; i++)
        if (!merger_keeps_answer(w->merger, &batch[i]->inputs, rows)) return 1;
    return n;
}

static void submit_batch(Worker *w) {
    Pending *batch[MAX_MERGED_ROWS];
    NamedTensors requests[MAX_MERGED_ROWS], merged;
    int n = choose_batch(w, batch), kept = 0;
    for (int i = 0; i < n; i++) requests[i] = batch[i]->inputs;
    if (n > 1 && !merge_requests(batch[0]->arena, requests, n, &merged)) n = 1;
    for (int i = 0, taken = 0; i < w->waiting.n; i++) {
        Pending *p = w->waiting.at[i];
        if (taken < n && p == batch[taken])
            p->next = ++taken < n ? batch[taken] : NULL;
        else
            w->waiting.at[kept++] = p;
    }
    w->waiting.n = kept;
    if (batch[0]->is_fresh) session_forget_state(w->session);
    session_submit(
        w->session,
        (Request){.inputs = n > 1 ? merged : batch[0]->inputs, .tag = batch[0], .runs = 1});
}

/* The requests of a batch that has failed come next, in batches of half the size. So a bad one ends
 * up alone, with its own error. */
static void wait_again(Worker *w, Pending *batch) {
    int n = 0;
    for (const Pending *p = batch; p; p = p->next, n++) PUSH(w->arena, &w->waiting, batch);
    Pending **slot = w->waiting.at;
    memmove((void *)(slot + n), (void *)slot, (size_t)(w->waiting.n - n) * sizeof(Pending *));
    for (Pending *p = batch; p; p = p->next) p->most_merged = n / 2, *slot++ = p;
}

static bool send_reply(const Worker *w, const Pending *p, const Reply *reply,
                       const NamedTensors *outputs, bool is_merged) {
    Arena *a = p->arena;
    if (reply->status == STATUS_OK)
        return wire_send(w->socket, p->tag,
                         pack_tensors(a, is_merged ? FRAME_MERGED_REPLY : FRAME_REPLY, outputs));
    const FrameHeader failure = {.kind =
                                     reply->is_internal_error ? FRAME_INTERNAL_ERROR : FRAME_REPLY,
                                 .status = reply->status,
                                 .tag = p->tag};
    return wire_send_text(w->socket, failure, a->cx->message);
}

static Status answer_batch(Worker *w, const Reply *reply) {
    Pending *p = reply->tag;
    const bool is_merged = p->next;
    if (is_merged && reply->status != STATUS_OK) {
        wait_again(w, p);
        return STATUS_OK;
    }
    bool sent = true;
    for (int64_t first = 0; p;) {
        const int64_t rows = request_rows(&p->inputs);
        const NamedTensors own =
            is_merged ? take_rows(p->arena, &reply->outputs, first, rows) : reply->outputs;
        sent &= send_reply(w, p, reply, &own, is_merged);
        first += rows;
        p = p->next;
    }
    /* Only now, since an output may lie in the first request's inputs. */
    for (Pending *next = reply->tag; (p = next); w->free = p) {
        arena_reset(p->arena);
        next = p->next;
        p->next = w->free;
    }
    return sent ? STATUS_OK
                : FAIL(w->arena->cx, STATUS_FAILED, NO_LOC, "the ranks' caller has gone");
}

Status worker_serve(Ctx *cx, Session *s, int socket, const Signature *signature,
                    const Model *merged) {
    Worker w = {.arena = arena_child(&cx->arena), .session = s, .socket = socket, .is_open = true};
    if (merged) w.merger = merger_new(w.arena, merged);
    wire_send(socket, 0, pack_signature(w.arena, signature));
    while (w.is_open || w.waiting.n || !session_is_idle(s)) {
        if (session_has_room(s)) {
            while (takes_more(&w) && receive(&w, session_is_idle(s) && !w.waiting.n ? IDLE_MS : 0))
                continue;
            if (w.waiting.n) submit_batch(&w);
        }
        const Reply *reply;
        TRY(session_poll(s, &reply));
        if (reply) TRY(answer_batch(&w, reply));
    }
    return w.out_of_memory ? FAIL(cx, STATUS_FAILED, NO_LOC, "out of memory for a run's inputs")
                           : STATUS_OK;
}
