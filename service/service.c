#include "service/service.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/files/descriptor.h"
#include "service/connections.h"
#include "service/routes.h"
#include "service/token.h"

enum { FIRST_PAUSE_MS = 500, LONGEST_PAUSE_MS = 30000, DRAIN_TICK_MS = 100, LAST_WORDS_MS = 2000 };

static ServiceSettings with_defaults(ServiceSettings s) {
    if (!s.host) s.host = "127.0.0.1";
    if (!s.port) s.port = "8000";
    if (!s.max_body) s.max_body = 256 << 20;
    if (!s.max_queue) s.max_queue = 128;
    if (!s.request_timeout) s.request_timeout = 300;
    if (!s.idle_timeout) s.idle_timeout = 60;
    return s;
}

static void wake(void *service) { eventfd_write(((Service *)service)->wake, 1); }

static void pass_notice(void *service, const char *text) {
    const ServiceOptions *options = &((Service *)service)->options;
    options->on_notice(options->user, text);
}

static void stop_pool(void *pool) { pool_stop(pool); }

Status service_open(Arena *a, const ServiceOptions *options, Service **out) {
    Service *s = *out = NEW(a, Service);
    s->options = *options;
    ServiceSettings settings = s->options.settings = with_defaults(options->settings);
    if (settings.max_queue > MAX_CONNECTIONS)
        return FAIL(a->cx, STATUS_USAGE, NO_LOC, "--max-queue can be at most %d", MAX_CONNECTIONS);
    s->access.host = settings.host;
    if (settings.token_file) TRY(token_read(a, settings.token_file, &s->access.token));
    Listener *listener = NULL;
    TRY(listener_open(a, settings.host, settings.port, s->access.token != NULL, &listener));
    s->url = listener->url;
    pthread_mutex_init(&s->lock, NULL);
    pthread_mutex_init(&s->metrics.lock, NULL);
    s->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (s->wake < 0) return FAIL(a->cx, STATUS_FAILED, NO_LOC, "no eventfd: %s", strerror(errno));
    arena_defer(a, close_once, &s->wake);
    if (settings.name)
        s->pool = pool_new(a, &(PoolOptions){.program = options->program,
                                             .words = options->words,
                                             .run_timeout = settings.request_timeout,
                                             .on_notice = pass_notice,
                                             .on_change = wake,
                                             .user = s});
    TRY(http_start(a, listener,
                   &(HttpOptions){settings.max_body, settings.idle_timeout,
                                  settings.request_timeout, route_admit, route_answer, route_finish,
                                  s}));
    /* Runs first, and so frees the threads that the server's end waits for. */
    if (s->pool) arena_defer(a, stop_pool, s->pool);
    return STATUS_OK;
}

Status service_attach(Ctx *cx, Service *s, int socket) { return pool_attach(cx, s->pool, socket); }

void service_ask_to_end(Service *s) {
    s->asked_to_end++;
    wake(s);
}

static void doze(const Service *s, int timeout_ms) {
    poll(&(struct pollfd){s->wake, POLLIN}, 1, timeout_ms);
    eventfd_read(s->wake, &(eventfd_t){0});
}

static Status come_up(Ctx *cx, Service *s) {
    Signature signature = {0};
    if (s->pool) {
        if (s->options.words.n) TRY(pool_start(cx, s->pool));
        while (!s->asked_to_end && pool_wait(s->pool, 0) == POOL_STARTING) doze(s, WAIT_FOR_EVER);
        if (s->asked_to_end) return STATUS_OK;
        TRY(pool_signature(&cx->arena, s->pool, &signature));
    }
    s->options.on_ready(s->options.user, s->url, signature.distribution);
    return STATUS_OK;
}

static void set_outage(Service *s, const char *cause) {
    pthread_mutex_lock(&s->lock);
    snprintf(s->outage, sizeof s->outage, "%s", cause);
    pthread_mutex_unlock(&s->lock);
}

/* Ranks that had come up are started again at once, and others after a pause that doubles. */
static Status keep_ranks_up(Ctx *cx, Service *s) {
    int pause = 0;
    while (!s->asked_to_end) {
        PoolState state = s->pool ? pool_wait(s->pool, 0) : POOL_UP;
        if (state == POOL_UP && pause) ctx_notice(cx, "the ranks are up again");
        if (state == POOL_UP) {
            pause = 0;
            set_outage(s, "");
        }
        if (state != POOL_DOWN) {
            doze(s, WAIT_FOR_EVER);
            continue;
        }
        pool_check(cx, s->pool);
        set_outage(s, cx->message);
        if (!s->options.words.n) return STATUS_FAILED;
        ctx_notice(cx, "starting the ranks again%s: %s", pause ? ", after a pause" : "",
                   cx->message);
        for (double due = clock_ms() + pause; !s->asked_to_end && clock_ms() < due;)
            doze(s, (int)max_i64((int64_t)(due - clock_ms()), 1));
        pause = pause ? (int)min_i64(2 * (int64_t)pause, LONGEST_PAUSE_MS) : FIRST_PAUSE_MS;
        if (s->asked_to_end) break;
        s->restarts++;
        if (pool_start(cx, s->pool) != STATUS_OK) ctx_notice(cx, "%s", cx->message);
    }
    return STATUS_OK;
}

/* A client that takes its response ever so slowly must not keep the service for good. */
static void drain(const Service *s) {
    double patience = s->options.settings.request_timeout * 1e3, last_work = clock_ms();
    while (s->accepted && s->asked_to_end < 2 && clock_ms() - last_work < patience) {
        bool has_work = s->queued || s->lowerings;
        doze(s, DRAIN_TICK_MS);
        if (has_work || s->queued || s->lowerings) last_work = clock_ms();
    }
}

Status service_run(Ctx *cx, Service *s) {
    Status status = come_up(cx, s);
    if (status == STATUS_OK) status = keep_ranks_up(cx, s);
    if (status != STATUS_OK) s->asked_to_end += 2;
    drain(s);
    if (s->pool) pool_stop(s->pool);
    for (double due = clock_ms() + LAST_WORDS_MS; s->accepted && clock_ms() < due;)
        doze(s, DRAIN_TICK_MS);
    return status;
}
