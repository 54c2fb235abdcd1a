/* The hidden command that a worker pool (driver/workers/pool.h) starts. */
#include "cli/commands/worker.h"

#include <stdlib.h>

#include "base/notices.h"
#include "cli/output/report.h"
#include "driver/generate/serve.h"
#include "driver/model/pins.h"
#include "driver/session/warm_up.h"
#include "driver/workers/child.h"
#include "driver/workers/relay.h"
#include "driver/workers/wire.h"
#include "driver/workers/worker.h"

Status load_for_requests(Ctx *cx, const Rank *rank, Signature *out) {
    TRY(warm_up(cx, rank->session, &rank->model, &rank->inputs, !rank->args->no_guess, out));
    const Compiled *loaded = session_compiled(rank->session);
    int n = rank->world.size;
    out->distribution = loaded ? distribution_text(&cx->arena, loaded)
                               : arena_printf(&cx->arena, "%d rank%s", n, plural(n));
    return STATUS_OK;
}

/* Notices take the way of the replies, so that a caller has a run's notices when it ends. */
typedef struct {
    int socket;           /* Negative unless rank 0 is connected. */
    Notices *early;       /* Those from before that. */
    Generator *generator; /* If the requests are prompts. */
} Caller;

static void notify_caller(void *caller, const char *text) {
    Caller *c = caller;
    if (c->socket >= 0)
        wire_send_text(c->socket, (FrameHeader){.kind = FRAME_NOTICE}, text);
    else
        notices_add(c->early, text);
}

static void print_notices_again(void *cx) { ((Ctx *)cx)->on_notice = report_notice; }

static Status adapt(Ctx *cx, Rank *rank) {
    Caller *c = rank->user;
    if (!rank->args->is_generator) return STATUS_OK;
    return generator_new(&cx->arena, &rank->args->generator, &rank->model, rank->encoder,
                         &rank->inputs, NULL, &c->generator);
}

static Status work(Ctx *cx, Rank *rank) {
    Caller *c = rank->user;
    TRY(worker_connect(&cx->arena, &c->socket));
    wire_send_standing(c->socket, rank->world.size, false, "");
    for (size_t i = 0; notices_at(c->early, i); i++) notify_caller(c, notices_at(c->early, i));
    if (c->generator)
        return generator_serve(cx, c->generator, rank->session, &rank->options, c->socket);
    Signature signature = {0};
    TRY(load_for_requests(cx, rank, &signature));
    return worker_serve(cx, rank->session, c->socket, &signature,
                        rank->args->no_guess ? NULL : &rank->model);
}

static Status check_python_options(Ctx *cx, const Args *args) {
    if (args->is_generator) return STATUS_OK;
    if (args->generator.draft || args->generator.cache_tokens || args->generator.encoder)
        return USAGE(
            cx,
            "--encoder, --draft and --cache-tokens are options of a Generator, not of a session");
    if (args->inputs.files.n || args->inputs.archives.n || args->inputs.random)
        return USAGE(cx, "a session takes no --input, --inputs or --random-inputs; give the inputs "
                         "to run(), and fix their sizes with dims=");
    return STATUS_OK;
}

static Status relay_requests(Ctx *cx, const Args *args, const SurvivalOptions *options) {
    cx->on_notice = report_notice; /* The pool passes them on, and an event may recur. */
    if (!pins_log(&cx->arena)) TRY(pins_create(cx));
    return relay_run(cx, options,
                     args->is_generator ? RELAY_STREAMS
                     : args->no_guess   ? RELAY_UNLOADED_RUNS
                                        : RELAY_RUNS);
}

static Status run(Ctx *cx, const Args *args) {
    if (!launcher_task().size) {
        if (!getenv(POOL_SOCKET_VARIABLE))
            return USAGE(cx, "\"worker\" is for meshc's own use; see \"meshc --help\"");
        child_follow_parent();
    }
    if (args->no_guess) TRY(check_python_options(cx, args));
    Caller *caller = NEW(&cx->arena, Caller);
    *caller = (Caller){.socket = -1, .early = notices_new(&cx->arena)};
    cx->on_notice = notify_caller;
    cx->user = caller;
    arena_defer(&cx->arena, print_notices_again, cx); /* The caller and its socket end with it. */
    return start_job(cx, args,
                     (JobSteps){.adapt = adapt,
                                .lead = work,
                                .survive = relay_requests,
                                .overlaps = true,
                                .user = caller});
}

DEFINE_COMMAND(worker, .operand = "MODEL",
               .options = JOB_OPTIONS
               "--carry --no-guess --generator --encoder --draft --cache-tokens --min-ranks ");
