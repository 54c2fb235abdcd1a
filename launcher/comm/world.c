#include "launcher/comm/world_mpi.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <time.h>

#include "base/build.h"
#include "base/clock.h"
#include "base/map.h"
#include "base/text.h"
#include "launcher/comm/remote_reader.h"
#include "launcher/comm/watch.h"

enum { PIECE_BYTES = 1 << 30 }; /* MPI counts are ints. */

/* A wait longer than this is for a rank that compiles, reads files or is idle: no core should spin.
 * The naps then grow to a thousandth of the wait. */
static const double SPIN_BUDGET_MS = 20, SHORTEST_NAP_MS = 0.1, LONGEST_NAP_MS = 2;

static void rest(const World *w, double waited_ms) {
    double nap_ms = fmin(fmax(waited_ms / 1000, SHORTEST_NAP_MS), LONGEST_NAP_MS);
    if (waited_ms > SPIN_BUDGET_MS)
        nanosleep(&(struct timespec){.tv_nsec = (long)(nap_ms * 1e6)}, NULL);
    else if (w->oversubscribed)
        sched_yield();
}

void world_await(const World *w, int peer, const Node *node) {
    if (w->watch) watch_await(w->watch, peer, node);
}

Status world_loss(Ctx *cx, const World *w) {
    const char *verdict = w->watch ? watch_verdict(w->watch) : NULL;
    if (verdict) return FAIL(cx, STATUS_FAILED, NO_LOC, "%s", verdict);
    if (cx->message[0]) return STATUS_FAILED;
    return FAIL(cx, STATUS_FAILED, NO_LOC, "rank %d has lost touch with the others", w->rank);
}

Status world_refuse_damaged(Ctx *cx, const World *w, const char *what) {
    world_lose(w);
    return FAIL(cx, STATUS_FAILED, NO_LOC, "rank %d got a damaged %s", w->rank, what);
}

Status world_wait(Ctx *cx, const World *w, int peer, int code, MPI_Request *request) {
    for (double start = clock_ms(); code == MPI_SUCCESS; rest(w, clock_ms() - start)) {
        if (world_is_lost(w)) return world_loss(cx, w);
        int done = 0;
        code = MPI_Test(request, &done, MPI_STATUS_IGNORE);
        if (done && code == MPI_SUCCESS) return STATUS_OK;
        world_await(w, peer, NULL);
        bool served = false;
        if (w->rank == 0 && peer == ANY_PEER && w->reader) TRY(remote_reader_serve(cx, w, &served));
        if (served) start = clock_ms();
    }
    world_lose(w);
    char cause[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, cause, &length);
    return FAIL(cx, STATUS_FAILED, NO_LOC, "rank %d lost touch with the others: %s", w->rank,
                cause);
}

Status world_duplicate(Ctx *cx, const World *w, int *comm) {
    if (world_is_lost(w)) return world_loss(cx, w);
    MPI_Comm copy;
    MPI_Request request;
    int code = MPI_Comm_idup(MPI_Comm_f2c(w->comm), &copy, &request);
    TRY(world_wait(cx, w, ANY_PEER, code, &request));
    MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN);
    *comm = MPI_Comm_c2f(copy);
    return STATUS_OK;
}

/* The first thing that ranks exchange. Its layout is the same in every version, for ever. */
typedef struct {
    char build[64];
    HostName host;
    double peer_timeout;
    int64_t may_watch;
} Card;

static Card own_card(const WorldOptions *options) {
    Card card = {.peer_timeout = options->peer_timeout};
    char host[MPI_MAX_PROCESSOR_NAME] = "";
    int length, level;
    MPI_Get_processor_name(host, &length);
    MPI_Query_thread(&level);
    snprintf(card.build, sizeof card.build, "%s", this_build);
    snprintf(card.host.text, HOST_NAME_BYTES, "%.*s", HOST_NAME_BYTES - 1, host);
    card.may_watch = level == MPI_THREAD_MULTIPLE;
    return card;
}

static Status exchange_cards(Arena *a, const World *w, const WorldOptions *options, Card **out) {
    Card *cards = *out = NEW_ARRAY(a, Card, w->size);
    cards[w->rank] = own_card(options);
    MPI_Request request;
    int code = MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, cards, sizeof(Card), MPI_BYTE,
                              MPI_Comm_f2c(w->comm), &request);
    TRY(world_wait(a->cx, w, ANY_PEER, code, &request));
    for (Card *c = cards; c < cards + w->size; c++)
        c->build[sizeof c->build - 1] = c->host.text[HOST_NAME_BYTES - 1] = '\0';
    for (int rank = 1; rank < w->size; rank++)
        if (!same_text(cards[rank].build, cards[0].build))
            return REFUSE(a->cx, NO_LOC,
                          "rank 0 on host %s runs meshc %s, but rank %d on host %s runs %s; "
                          "install the same on every host",
                          cards[0].host.text, cards[0].build, rank, cards[rank].host.text,
                          cards[rank].build);
    return STATUS_OK;
}

static Status start_watch(Arena *a, World *w, const Card *cards, WorldOptions options) {
    HostName *hosts = NEW_ARRAY(a, HostName, w->size);
    for (int rank = 0; rank < w->size; rank++) {
        if (!cards[rank].may_watch) return STATUS_OK;
        hosts[rank] = cards[rank].host;
    }
    options.peer_timeout = cards[0].peer_timeout > 0 ? cards[0].peer_timeout : DEFAULT_PEER_TIMEOUT;
    int comm = 0;
    TRY(world_duplicate(a->cx, w, &comm));
    Status status = watch_start(a, w, comm, hosts, &options, &w->watch);
    if (status != STATUS_OK) world_lose(w);
    return status;
}

static void number_hosts(Arena *a, World *w, const Card *cards) {
    Map first_cards = {0};
    for (int rank = 0; rank < w->size; rank++) {
        void **first = map_slot_name(a, &first_cards, cards[rank].host.text);
        if (!*first) *first = (void *)&cards[rank];
        PUSH(a, &w->hosts, (int)((const Card *)*first - cards));
    }
}

Status world_open(Arena *a, int comm, const WorldOptions *options, World *w) {
    *w = (World){.comm = comm};
    MPI_Comm_rank(MPI_Comm_f2c(comm), &w->rank);
    MPI_Comm_size(MPI_Comm_f2c(comm), &w->size);
    if (w->size == 1) return STATUS_OK;
    w->lost = NEW(a, atomic_bool);
    TRY(world_duplicate(a->cx, w, &w->comm));
    Card *cards;
    TRY(exchange_cards(a, w, options, &cards));
    for (int rank = 1; rank < w->size; rank++)
        w->several_hosts |= !same_text(cards[rank].host.text, cards[0].host.text);
    if (w->several_hosts) number_hosts(a, w, cards);
    w->reader = remote_reader_new(a);
    return start_watch(a, w, cards, *options);
}

Status world_close(Ctx *cx, World *w) {
    if (w->size == 1) return STATUS_OK;
    if (w->watch) {
        world_agree(cx, w, STATUS_OK); /* It fails only if the world is lost. */
        watch_end(w->watch);
    }
    if (world_is_lost(w)) return world_loss(cx, w);
    MPI_Comm comm = MPI_Comm_f2c(w->comm);
    MPI_Comm_free(&comm);
    *w = (World){.size = 1};
    return STATUS_OK;
}

static Status broadcast_from(Ctx *cx, const World *w, int root, void *data, size_t bytes) {
    if (world_is_lost(w)) return world_loss(cx, w);
    for (size_t done = 0; done < bytes; done += PIECE_BYTES) {
        int count = (int)min_i64((int64_t)(bytes - done), PIECE_BYTES);
        MPI_Request request;
        int code =
            MPI_Ibcast((char *)data + done, count, MPI_BYTE, root, MPI_Comm_f2c(w->comm), &request);
        TRY(world_wait(cx, w, ANY_PEER, code, &request));
    }
    return STATUS_OK;
}

/* What a rank says of its files or its memory is true of its own host alone. */
static void name_host(Ctx *cx, Status status) {
    char host[MPI_MAX_PROCESSOR_NAME] = "";
    int length;
    MPI_Get_processor_name(host, &length);
    ctx_fail(cx, status, NO_LOC, "%s (host %s)", cx->message, host);
}

static Status reduce(Ctx *cx, const World *w, void *number, MPI_Datatype type, MPI_Op op) {
    if (w->size == 1) return STATUS_OK;
    if (world_is_lost(w)) return world_loss(cx, w);
    MPI_Request request;
    int code = MPI_Iallreduce(MPI_IN_PLACE, number, 1, type, op, MPI_Comm_f2c(w->comm), &request);
    return world_wait(cx, w, ANY_PEER, code, &request);
}

Status world_least(Ctx *cx, const World *w, int *number) {
    return reduce(cx, w, number, MPI_INT, MPI_MIN);
}

Status world_sum(Ctx *cx, const World *w, uint64_t *number) {
    return reduce(cx, w, number, MPI_UINT64_T, MPI_SUM);
}

Status world_gather(Ctx *cx, const World *w, const void *own, int bytes, void *all) {
    if (w->size == 1) {
        memcpy(all, own, (size_t)bytes);
        return STATUS_OK;
    }
    if (world_is_lost(w)) return world_loss(cx, w);
    MPI_Request request;
    int code =
        MPI_Igather(own, bytes, MPI_BYTE, all, bytes, MPI_BYTE, 0, MPI_Comm_f2c(w->comm), &request);
    return world_wait(cx, w, ANY_PEER, code, &request);
}

void world_name_rank(Ctx *cx, const World *w) {
    if (w->size > 1 && after_prefix(cx->message, "out of memory"))
        ctx_fail(cx, STATUS_FAILED, NO_LOC, "rank %d is %s", w->rank, cx->message);
}

Status world_agree(Ctx *cx, const World *w, Status status) {
    if (w->size == 1) return status;
    /* The smallest vote is that of the lowest rank that failed, and carries its status. */
    enum { STATUSES = STATUS_DIFFERS + 1 };
    int vote = (status == STATUS_OK ? w->size : w->rank) * STATUSES + (int)status;
    TRY(world_least(cx, w, &vote));
    if (vote / STATUSES == w->size) return STATUS_OK;
    if (vote / STATUSES == w->rank) world_name_rank(cx, w);
    if (vote / STATUSES == w->rank && w->rank != 0 && w->several_hosts) name_host(cx, status);
    TRY(broadcast_from(cx, w, vote / STATUSES, cx->message, sizeof cx->message));
    cx->message[MESSAGE_BYTES - 1] = '\0';
    return (Status)(vote % STATUSES);
}

typedef struct {
    Status (*body)(Ctx *, void *); /* NULL once it has returned. */
    void *argument;
} Attempt;

static Status make_attempt(Ctx *cx, void *attempt) {
    Attempt *a = attempt;
    Status status = a->body(cx, a->argument);
    a->body = NULL;
    return status;
}

Status world_guard(Ctx *cx, const World *w, Status (*body)(Ctx *, void *), void *argument) {
    Attempt attempt = {body, argument};
    Status status = ctx_guard(cx, make_attempt, &attempt);
    if (attempt.body) world_lose(w);
    return status;
}

Status world_together(Ctx *cx, const World *w, Status (*body)(Ctx *, void *), void *argument) {
    return world_agree(cx, w, ctx_guard(cx, body, argument));
}

Status world_share(Ctx *cx, const World *w, void *data, size_t bytes) {
    return w->size == 1 ? STATUS_OK : broadcast_from(cx, w, 0, data, bytes);
}

Status world_broadcast(Arena *a, const World *w, const void **data, size_t *bytes) {
    if (w->size == 1) return STATUS_OK;
    Ctx *cx = a->cx;
    TRY(world_share(cx, w, bytes, sizeof *bytes));
    void *buffer = w->rank == 0 ? (void *)*data : arena_try_bulk(a, *bytes);
    Status room = STATUS_OK;
    if (w->rank != 0 && !buffer)
        room = FAIL(cx, STATUS_FAILED, NO_LOC, "rank %d is out of memory", w->rank);
    TRY(world_agree(cx, w, room));
    *data = buffer;
    return world_share(cx, w, buffer, *bytes);
}

Status world_share_texts(Arena *a, const World *w, StringVec *texts) {
    Text all = {.arena = a};
    for (int i = 0; i < texts->n; i++) text_append(&all, texts->at[i], strlen(texts->at[i]) + 1);
    const void *bytes = text_string(&all);
    TRY(world_broadcast(a, w, &bytes, &all.length));
    const char *text = bytes, *end = text + all.length;
    if (text < end && end[-1]) return world_refuse_damaged(a->cx, w, "list of names");
    for (*texts = (StringVec){0}; text < end; text += strlen(text) + 1) PUSH(a, texts, text);
    return STATUS_OK;
}
