#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cli/commands/text.h"
#include "cli/commands/worker.h"
#include "cli/output/report.h"
#include "driver/model/pins.h"
#include "driver/workers/wire.h"
#include "driver/workers/worker.h"
#include "launcher/process/mpirun.h"
#include "service/janitor.h"

#define SERVICE_OPTIONS                                                                            \
    "--api --port --host --name --token-file --max-body --max-queue --request-timeout "            \
    "--idle-timeout "

static Service *_Atomic signalled_service;

static void end_service(int number) {
    (void)number;
    int before = errno;
    Service *s = signalled_service;
    if (s) service_ask_to_end(s);
    errno = before;
}

/* Without a service they do nothing, which is what the ranks behind rank 0 need. */
static void catch_signals(Service *s) {
    static const int numbers[] = {SIGTERM, SIGINT, SIGHUP};
    signalled_service = s;
    for (int i = 0; i < COUNT_OF(numbers); i++) {
        struct sigaction now;
        sigaction(numbers[i], NULL, &now);
        if (now.sa_handler == SIG_IGN) continue; /* As under nohup. */
        sigaction(numbers[i],
                  &(struct sigaction){.sa_handler = end_service, .sa_flags = SA_RESTART}, NULL);
    }
}

static void announce(void *name, const char *url, const char *distribution) {
    if (distribution)
        printf("Serving \"%s\" on %s at %s\n", (const char *)name, distribution, url);
    else
        printf("Serving /v1/lower at %s\n", url);
    fflush(stdout);
}

/* A folder has no extension, and may be given as "." or with a slash at its end. */
static const char *stem(Arena *a, const char *path) {
    char folder[PATH_MAX];
    if (realpath(arena_printf(a, "%s/.", path), folder)) return arena_strdup(a, basename(folder));
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    const char *dot = strrchr(name, '.');
    return dot && dot > name ? arena_strndup(a, name, (size_t)(dot - name)) : name;
}

/* The command's words without its name, and without the service's own options. */
static StringVec words_for_ranks(Arena *a, const Args *args) {
    StringVec words = {0};
    for (int i = 1; i < args->words.n; i++) {
        const char *word = args->words.at[i];
        if (!strstr(" " SERVICE_OPTIONS, arena_printf(a, " %s ", option_name(a, word))))
            PUSH(a, &words, word);
    }
    return words;
}

/* The values of options, of which some are paths. */
static StringVec named_paths(Arena *a, const Args *args, const char *program) {
    StringVec paths = {0};
    PUSH(a, &paths, program);
    for (int i = 1; i < args->words.n; i++)
        for (const char *at = args->words.at[i]; at; at = strchr(at, '=')) {
            at += *at == '=';
            PUSH(a, &paths, at);
        }
    return paths;
}

static Status open_service(Arena *a, const Args *args, StringVec words, const char *upload_stem,
                           Service **out) {
    const char *program = NULL;
    TRY(own_program(a, &program));
    ServiceOptions options = {.settings = args->service,
                              .program = program,
                              .words = words,
                              .model_path = args->operand,
                              .paths = named_paths(a, args, program),
                              .upload_stem = upload_stem,
                              .on_ready = announce,
                              .on_notice = report_notice};
    if (args->operand && !options.settings.name) options.settings.name = stem(a, args->operand);
    if (args->operand) options.user = (void *)printable(a, options.settings.name);
    signal(SIGPIPE, SIG_IGN); /* A log that nobody reads must not end the service. */
    return service_open(a, &options, out);
}

/* Rank 0 under plain mpirun: the service runs on a thread, and its pool is this very job. */
typedef struct {
    const Rank *rank;
    Signature signature;
    Service *service;
    int socket; /* The ranks' end. */
    Ctx cx;
    pthread_t thread;
    _Atomic bool work_has_ended;
} Front;

static Status run_service(Ctx *cx, void *service) { return service_run(cx, service); }

static void *run_front(void *front) {
    Front *f = front;
    if (ctx_guard(&f->cx, run_service, f->service) == STATUS_OK || f->work_has_ended) return NULL;
    /* The service has given up on ranks that are stuck, this one among them. */
    report_error(&f->cx);
    _exit(STATUS_FAILED);
}

static Status start_front(Ctx *cx, void *front) {
    Front *f = front;
    TRY(open_service(&cx->arena, f->rank->args, (StringVec){0}, f->rank->user, &f->service));
    TRY(load_for_requests(cx, f->rank, &f->signature));
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return FAIL(cx, STATUS_FAILED, NO_LOC, "cannot make a socket: %s", strerror(errno));
    f->socket = ends[0];
    wire_send_standing(f->socket, f->rank->world.size, false, "");
    TRY(service_attach(cx, f->service, ends[1]));
    ctx_init(&f->cx);
    int cause = pthread_create(&f->thread, NULL, run_front, f);
    return cause ? FAIL(cx, STATUS_FAILED, NO_LOC, "cannot start a thread: %s", strerror(cause))
                 : STATUS_OK;
}

static Status work(Ctx *cx, void *front) {
    Front *f = front;
    return worker_serve(cx, f->rank->session, f->socket, &f->signature, &f->rank->model);
}

static Status serve_as_rank(Ctx *cx, Rank *rank) {
    Front *f = NEW(&cx->arena, Front);
    f->rank = rank;
    TRY(session_lead(rank->session, &(Leader){start_front, .user = f, .overlaps = true}));
    catch_signals(f->service);
    Status status = session_lead(rank->session, &(Leader){work, .user = f, .overlaps = true});
    if (!f->service) return status;
    f->work_has_ended = true;
    close(f->socket);
    pthread_join(f->thread, NULL);
    signalled_service = NULL;
    ctx_destroy(&f->cx);
    return status;
}

static Status run(Ctx *cx, const Args *args) {
    if (args->api && same_text(args->api, "openai"))
        return args->operand ? run_in_python(cx, args) : USAGE(cx, "--api openai needs a MODEL");
    if (args->api && !same_text(args->api, "kserve"))
        return USAGE(cx, "--api %s: expected kserve or openai", args->api);
    StringVec words = words_for_ranks(&cx->arena, args);
    const char *for_model = words.n              ? option_name(&cx->arena, words.at[0])
                            : args->service.name ? "--name"
                                                 : NULL;
    if (!args->operand && for_model)
        return USAGE(cx, "%s needs a MODEL; see \"meshc serve --help\"", for_model);
    if (!args->operand && launcher_task().size > 1)
        return USAGE(cx, "without a MODEL there is nothing for ranks to do; leave mpirun out");
    const char *upload_stem = NULL;
    if (launcher_task().rank == 0) TRY(janitor_start(&cx->arena, &upload_stem));
    if (launcher_task().rank == 0 && args->operand) TRY(pins_create(cx));
    if (args->operand && launcher_task().size)
        return start_job(cx, args,
                         (JobSteps){.on_every_rank = serve_as_rank, .user = (void *)upload_stem});
    cx->on_notice = report_notice; /* They are its log, in which an event may recur. */
    Service *service = NULL;
    TRY(open_service(&cx->arena, args, words, upload_stem, &service));
    catch_signals(service);
    Status status = service_run(cx, service);
    signalled_service = NULL;
    return status;
}

DEFINE_COMMAND(serve, .operand = "[MODEL]", .summary = "Keep a model loaded, and answer over HTTP",
               .options = SERVICE_OPTIONS JOB_OPTIONS POOLING_OPTIONS
               "--draft --cache-tokens --min-ranks ");
