#include "service/routes.h"

#include <sys/eventfd.h>

#include "base/clock.h"
#include "driver/model/pins.h"
#include "formats/json.h"
#include "service/inference.h"
#include "service/lower.h"
#include "service/redact.h"
#include "service/triton.h"

enum { MAX_LOWERINGS = 4, MAX_LOWERING_SECONDS = 60 };

static Status answer_json(Exchange *x, const char *text) {
    exchange_add_header(x, "Content-Type", "application/json");
    exchange_add_text(x, text);
    return STATUS_OK;
}

/* Makes a message of the ranks' fit for a client. */
static const char *redacted(const Service *s, Exchange *x, const char *message) {
    Arena *a = x->arena;
    message = arena_strdup(a, message);
    StringVec paths = {0};
    for (int i = 0; i < s->options.paths.n; i++) PUSH(a, &paths, s->options.paths.at[i]);
    if (pins_paths(a, &paths) != STATUS_OK) return "the service cannot tell the cause";
    return redact_paths(a, message, s->options.model_path, s->options.settings.name, paths);
}

static Status refuse_unready(const Service *s, Exchange *x, const char *cause) {
    if (!*cause || !access_is_authorised(&s->access, x))
        return ANSWER_FAILURE(x, HTTP_UNAVAILABLE, "the model is not ready; try again soon");
    return ANSWER_FAILURE(x, HTTP_UNAVAILABLE, "the model is not ready: %s", redacted(s, x, cause));
}

static Status require_pool(Service *s, Exchange *x) {
    Ctx *cx = x->arena->cx;
    if (!s->pool || pool_check(cx, s->pool) == STATUS_OK) return STATUS_OK;
    pthread_mutex_lock(&s->lock);
    memcpy(cx->message, s->outage, MESSAGE_BYTES);
    pthread_mutex_unlock(&s->lock);
    return refuse_unready(s, x, cx->message);
}

static Status refuse_ending(Exchange *x) {
    exchange_add_header(x, "Connection", "close");
    return ANSWER_FAILURE(x, HTTP_UNAVAILABLE, "the service is ending");
}

static Status live(Service *s, Exchange *x) {
    (void)s;
    return answer_json(x, "{\"live\":true}");
}

/* A pool that is replacing its ranks takes requests, but they would wait. */
static Status require_ranks(Service *s, Exchange *x, int *n_ranks) {
    TRY(s->asked_to_end ? refuse_ending(x) : require_pool(s, x));
    Ctx *cx = x->arena->cx;
    *n_ranks = 0;
    if (!s->pool || pool_count_ranks(cx, s->pool, n_ranks) == STATUS_OK) return STATUS_OK;
    return refuse_unready(s, x, cx->message);
}

static Status ready(Service *s, Exchange *x) {
    int n_ranks = 0;
    TRY(require_ranks(s, x, &n_ranks));
    return answer_json(x, arena_printf(x->arena, "{\"ready\":true,\"ranks\":%d}", n_ranks));
}

static Status model_ready(Service *s, Exchange *x) {
    int n_ranks = 0;
    TRY(require_ranks(s, x, &n_ranks));
    return answer_json(x, arena_printf(x->arena, "{\"name\":%s,\"ready\":true}",
                                       json_quoted(x->arena, s->options.settings.name)));
}

static Status server_metadata(Service *s, Exchange *x) {
    (void)s;
    return answer_json(x, "{\"name\":\"meshc\",\"version\":\"" MESHC_VERSION
                          "\",\"extensions\":[\"binary_tensor_data\","
                          "\"model_configuration\",\"statistics\"]}");
}

static Status require_signature(Service *s, Exchange *x, Signature *out) {
    if (pool_signature(x->arena, s->pool, out) == STATUS_OK) return STATUS_OK;
    return ANSWER_FAILURE(x, HTTP_UNAVAILABLE, "the model is loading; try again soon");
}

static Status model_metadata(Service *s, Exchange *x) {
    Signature signature;
    TRY(require_signature(s, x, &signature));
    answer_model_metadata(x, s->options.settings.name, &signature);
    return STATUS_OK;
}

static Status model_config(Service *s, Exchange *x) {
    Signature signature;
    TRY(require_signature(s, x, &signature));
    return answer_json(x, triton_config(x->arena, s->options.settings.name, &signature));
}

static Status statistics(Service *s, Exchange *x) {
    struct Counts counts = metrics_counts(&s->metrics);
    return answer_json(x, triton_statistics(x->arena, s->options.settings.name, &counts));
}

static bool is_up(Service *s) {
    return s->pool && !s->asked_to_end && pool_standing(s->pool).n_ranks;
}

static Status repository_index(Service *s, Exchange *x) {
    const char *text = NULL;
    TRY(triton_index(x, s->options.settings.name, is_up(s), &text));
    return answer_json(x, text);
}

static Status metrics(Service *s, Exchange *x) {
    const PoolStanding standing = s->pool ? pool_standing(s->pool) : (PoolStanding){0};
    Text text = {.arena = x->arena};
    metrics_write(&s->metrics,
                  &(Gauges){.model = s->options.settings.name,
                            .ready = is_up(s),
                            .queued = s->queued,
                            .ranks = standing.n_ranks,
                            .restarts = s->restarts + standing.n_restarts,
                            .merged = s->pool ? pool_merged_requests(s->pool) : 0},
                  &text);
    exchange_add_header(x, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
    exchange_add_text(x, text.data);
    return STATUS_OK;
}

static void leave(void *counter) { --*(_Atomic int *)counter; }

/* Takes one of `limit` places, until `stay` is reset. */
static Status enter(Exchange *x, Arena *stay, _Atomic int *counter, int limit, const char *what) {
    int place = ++*counter;
    arena_defer(stay, leave, (void *)counter);
    if (place <= limit) return STATUS_OK;
    return ANSWER_FAILURE(x, HTTP_TOO_MANY, "%s are at their limit of %d; try again soon", what,
                          limit);
}

static Status run_inference(Service *s, Exchange *x, double start) {
    TRY(require_pool(s, x));
    Signature signature;
    TRY(pool_signature(x->arena, s->pool, &signature));
    Inference request;
    TRY(inference_read(x, &signature, &request));
    const char *name = s->options.settings.name;
    if (request.model && *request.model && !same_text(request.model, name))
        return ANSWER_FAILURE(x, HTTP_BAD_REQUEST, "the model_name is \"%s\", but this is \"%s\"",
                              request.model, name);
    const double submitted = clock_ms();
    Ticket *ticket = NULL;
    NamedTensors outputs;
    Status status = pool_submit(x->arena, s->pool, &request.inputs, false, &ticket);
    bool sent = status == STATUS_OK;
    if (sent) status = pool_collect(s->pool, ticket, &outputs);
    if (status != STATUS_OK) {
        static const int codes[] = {[FAULT_OF_REQUEST] = HTTP_BAD_REQUEST,
                                    [FAULT_OF_RANKS] = HTTP_INTERNAL_ERROR,
                                    [FAULT_RANKS_LOST] = HTTP_UNAVAILABLE};
        x->code = codes[sent ? ticket_fault(ticket) : FAULT_RANKS_LOST];
        Ctx *cx = x->arena->cx;
        /* The other ranks' failures come through an agreement, which names the rank. */
        const char *who = after_prefix(cx->message, "out of memory") ? "rank 0 is " : "";
        return FAIL(cx, status, NO_LOC, "%s%s", who, redacted(s, x, cx->message));
    }
    const double collected = clock_ms();
    TRY(inference_answer(x, name, &request, &outputs));
    metrics_time_inference(&s->metrics, (Phases){.reading = (submitted - start) / 1e3,
                                                 .running = (collected - submitted) / 1e3,
                                                 .answering = (clock_ms() - collected) / 1e3});
    return STATUS_OK;
}

static Status infer(Service *s, Exchange *x) {
    const double start = clock_ms();
    Arena *stay = arena_child(x->arena);
    Status status = enter(x, stay, &s->queued, s->options.settings.max_queue, "queued requests");
    if (status == STATUS_OK) status = run_inference(s, x, start);
    if (status != STATUS_OK) metrics_time_failure(&s->metrics, (clock_ms() - start) / 1e3);
    arena_reset(stay);
    return status;
}

static Status lower(Service *s, Exchange *x) {
    Arena *stay = arena_child(x->arena);
    double seconds = (double)min_i64(s->options.settings.request_timeout, MAX_LOWERING_SECONDS);
    /* Without a model, these are all the requests that --max-queue can count. */
    const int places = s->options.model_path
                           ? MAX_LOWERINGS
                           : (int)min_i64(MAX_LOWERINGS, s->options.settings.max_queue);
    Status status = enter(x, stay, &s->lowerings, places, "lowerings under way");
    if (status == STATUS_OK)
        status = answer_lower(x, s->options.program, s->options.upload_stem, seconds);
    arena_reset(stay);
    return status;
}

enum {
    PUBLIC = 1,   /* Needs no token. */
    OF_MODEL = 2, /* Its path follows /v2/models/NAME, or that and /versions/1. */
    WORK = 4,     /* A POST, which an ending service refuses, or else finishes. */
    QUERY = 8,    /* Takes parameters in its URL. */
};

typedef struct {
    const char *path, *label;
    Status (*answer)(Service *, Exchange *);
    unsigned flags;
} Route;

static const Route routes[] = {
    {"/v2/health/live", "live", live, PUBLIC},
    {"/v2/health/ready", "ready", ready, PUBLIC},
    {"/v2", "metadata", server_metadata},
    {"/v2/", "metadata", server_metadata},
    {"", "metadata", model_metadata, OF_MODEL},
    {"/ready", "ready", model_ready, OF_MODEL},
    {"/config", "metadata", model_config, OF_MODEL},
    {"/stats", "metrics", statistics, OF_MODEL},
    {"/v2/models/stats", "metrics", statistics},
    {"/v2/repository/index", "metadata", repository_index, WORK},
    {"/infer", "infer", infer, OF_MODEL | WORK},
    {"/v1/lower", "lower", lower, WORK | QUERY},
    {"/metrics", "metrics", metrics},
};

static const Route *find_route(const Service *s, const char *path) {
    const char *name = s->options.settings.name, *in_models = after_prefix(path, "/v2/models/");
    const char *in_model = name && in_models ? after_prefix(in_models, name) : NULL;
    const char *in_version = in_model ? after_prefix(in_model, "/versions/" MODEL_VERSION) : NULL;
    const char *rest = in_version ? in_version : in_model ? in_model : path;
    for (const Route *r = routes; r < routes + COUNT_OF(routes); r++)
        if (r->flags & OF_MODEL ? in_model && same_text(r->path, rest) : same_text(r->path, path))
            return r;
    return NULL;
}

static Status refuse_path(const Service *s, Exchange *x) {
    const char *name = s->options.settings.name;
    return ANSWER_FAILURE(
        x, HTTP_NOT_FOUND, "there is nothing at %s; this service has %s", x->path,
        name ? arena_printf(x->arena, "the model \"%s\", in version " MODEL_VERSION, name)
             : "no model, and offers POST /v1/lower");
}

typedef struct {
    const Route *route; /* NULL if there is none. */
    bool accepted;
} Visit;

Status route_admit(void *service, Exchange *x, void **state) {
    Service *s = service;
    Visit *visit = *state = NEW(x->arena, Visit);
    const Route *r = visit->route = find_route(s, x->path);
    TRY(access_check(&s->access, x, r && r->flags & PUBLIC));
    if (!r) return refuse_path(s, x);
    const char *method = r->flags & WORK ? "POST" : "GET";
    if (!same_text(same_text(x->method, "HEAD") ? "GET" : x->method, method)) {
        exchange_add_header(x, "Allow", r->flags & WORK ? "POST" : "GET, HEAD");
        return ANSWER_FAILURE(x, HTTP_BAD_METHOD, "%s takes %s, not %s", x->path, method,
                              x->method);
    }
    if (x->query.n && !(r->flags & QUERY))
        return ANSWER_FAILURE(x, HTTP_BAD_REQUEST, "%s takes no query, so leave out \"%s\"",
                              x->path, x->query.at[0].name);
    if (!(r->flags & WORK)) return STATUS_OK;
    s->accepted++; /* First, so that service_run cannot miss it. */
    visit->accepted = !s->asked_to_end;
    if (visit->accepted) return STATUS_OK;
    s->accepted--;
    eventfd_write(s->wake, 1);
    return refuse_ending(x);
}

Status route_answer(void *service, Exchange *x, void *state) {
    return ((const Visit *)state)->route->answer(service, x);
}

void route_finish(void *service, const Exchange *x, void *state) {
    Service *s = service;
    const Visit *visit = state;
    if (!visit) return;
    if (visit->accepted && --s->accepted == 0 && s->asked_to_end) eventfd_write(s->wake, 1);
    if (x->code)
        metrics_count_request(&s->metrics, visit->route ? visit->route->label : "other", x->code);
}
