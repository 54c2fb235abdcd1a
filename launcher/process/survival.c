#include "launcher/process/survival.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/files/descriptor.h"
#include "base/local_socket.h"
#include "base/text.h"
#include "launcher/comm/watch.h"
#include "launcher/process/lifeline.h"
#include "launcher/process/roster.h"
#include "launcher/process/subjob.h"
#include "launcher/process/teardown.h"

enum {
    TICK_MS = 100,
    LONGEST_STEP_MS = 1000, /* More than this between two steps is a suspension, and not counted. */
    LAST_WORDS_MS = 1000,   /* For the launcher of a lost job, which may be waiting for a host. */
    LEAST_START_MS = 3000,  /* Ranks that have not met after the peer timeout, or this, are late. */
    START_ALLOWANCE_MS = 30000, /* On top of that, while all their hosts answer. */
    FIRST_PAUSE_MS = 500,       /* After a failure. It doubles. */
    LONGEST_PAUSE_MS = 30000,
    MOST_FRUITLESS_JOBS = 3,
    NO_VERDICT = -1,
};

/* The one that is running, or else the last. */
typedef struct {
    Subjob process;
    int number, n_ranks;
    bool is_running, has_advanced, is_rejected;
    bool is_trial; /* It has taken hosts back, though the others were enough. */
    bool in_banner;
    int lifeline;
    int verdict; /* A Status. */
    double doubt_at, kill_at;
    char error[MESSAGE_BYTES];
} Job;

struct Survival {
    Ctx *cx;
    Arena *own, *brief;
    SurvivalOptions options;
    Roster *roster;
    const char *socket;
    int listener;
    double now, last_clock;

    Job job;
    bool has_begun;
    int n_fruitless; /* Jobs in a row. */
    bool is_failing; /* So it needs any host that answers. */
    double retry_at, pause_ms;
    int reported_ranks; /* That were too few; or -1. */
    Status status;
};

static const int interrupts[] = {SIGINT, SIGTERM, SIGHUP};
static volatile sig_atomic_t interrupt;

static void take_interrupt(int number) { interrupt = number; }

static void handle_interrupts(void (*handler)(int)) {
    for (int i = 0; i < COUNT_OF(interrupts); i++) {
        struct sigaction now;
        sigaction(interrupts[i], NULL, &now);
        if (now.sa_handler == SIG_IGN) continue; /* As under nohup. */
        sigaction(interrupts[i], &(struct sigaction){.sa_handler = handler}, NULL);
    }
}

/* ---- Following a job */

/* A job that has agreed on its end only has output to deliver and MPI to finalize. */
static void await_end(Survival *s) {
    Job *j = &s->job;
    const double patience = j->verdict == NO_VERDICT ? LAST_WORDS_MS : TEARDOWN_SECONDS * 1e3;
    j->kill_at = fmin(j->kill_at, s->now + patience);
}

static void follow_lifeline(Survival *s) {
    Job *j = &s->job;
    if (j->lifeline < 0) j->lifeline = local_accept(s->listener);
    while (j->lifeline >= 0) {
        char byte;
        const ssize_t got = recv(j->lifeline, &byte, 1, MSG_DONTWAIT);
        if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
        if (got <= 0) {
            close_once(&j->lifeline);
            await_end(s);
        } else if (byte == RANKS_HAVE_MET) {
            j->doubt_at = INFINITY;
            if (!j->error[0]) j->kill_at = INFINITY;
        } else if (byte == WORK_BEGUN) {
            s->has_begun = true;
        } else if (byte == WORK_ADVANCED) {
            survival_advance(s);
        } else {
            j->verdict = (unsigned char)byte;
            await_end(s);
        }
    }
}

/* The error is kept back, with the source that it quotes, since the command may yet succeed. Once
 * the ranks have met, mpirun's banners only say at length that it cannot go on. */
static void take_line(void *survival, const char *line) {
    Survival *s = survival;
    Job *j = &s->job;
    const char *error = after_prefix(line, s->options.launch.error_prefix);
    const size_t used = strlen(j->error);
    const bool is_quote = used && after_prefix(line + strspn(line, " 0123456789"), "| ");
    const bool is_rule = mpirun_is_rule(line);
    j->in_banner ^= is_rule;
    if (error ? used > 0 : (is_rule || j->in_banner) && isinf(j->doubt_at)) return;
    if (!error && !is_quote) {
        s->options.launch.relay(line, strlen(line));
        return;
    }
    const char *text = error ? error : line;
    snprintf(j->error + used, sizeof j->error - used, "%s%.*s", used ? "\n" : "",
             (int)strlen(text) - 1, text);
    follow_lifeline(s);
    await_end(s);
}

static void give_up_on_job(Job *j, const char *cause) {
    if (!j->error[0]) snprintf(j->error, sizeof j->error, "%s", cause);
    subjob_kill(&j->process);
}

/* Until the ranks have met, none of them watches the others. */
static bool follow_job(Survival *s) {
    Job *j = &s->job;
    const bool has_ended = subjob_poll(&j->process);
    follow_lifeline(s);
    if (has_ended) return true;
    if (s->now >= j->doubt_at && roster_is_settled(s->roster)) {
        roster_doubt(s->roster, j->number - 1);
        j->doubt_at = s->now + LEAST_START_MS;
    }
    if (isfinite(j->doubt_at) && roster_misses_used_host(s->roster))
        give_up_on_job(j, "a host stopped answering while the ranks started");
    if (s->now >= j->kill_at)
        give_up_on_job(j, isfinite(j->doubt_at) ? "the ranks have not started" : "a rank has died");
    return false;
}

/* ---- From one job to the next */

static const char *ranks_left_text(const Survival *s, int n) {
    const int all = roster_all_ranks(s->roster);
    return n == all ? arena_printf(s->brief, "%d rank%s", n, plural(n))
                    : arena_printf(s->brief, "%d of %d ranks", n, all);
}

static SurvivalEvent get_stuck(Survival *s, bool has_failed) {
    const Job *j = &s->job;
    s->status = has_failed && j->number == 1 ? (Status)j->verdict : STATUS_FAILED;
    if (!has_failed)
        ctx_fail(s->cx, s->status, NO_LOC,
                 "%d jobs in a row were lost before any work; the last: %s", s->n_fruitless,
                 j->error);
    else if (j->n_ranks < roster_all_ranks(s->roster))
        ctx_fail(s->cx, s->status, NO_LOC, "cannot go on with the %s that are left: %s",
                 ranks_left_text(s, j->n_ranks), j->error);
    else
        ctx_fail(s->cx, s->status, NO_LOC, "%s", j->error);
    s->is_failing = true;
    s->pause_ms = fmin(fmax(2 * s->pause_ms, FIRST_PAUSE_MS), LONGEST_PAUSE_MS);
    s->retry_at = s->now + s->pause_ms;
    return SURVIVAL_STUCK;
}

static SurvivalEvent conclude_job(Survival *s) {
    Job *j = &s->job;
    j->is_running = false;
    close_once(&j->lifeline);
    if (j->verdict == STATUS_OK && j->is_rejected) j->verdict = STATUS_FAILED;
    /* A rank may die after the work is done, and take the report along. The next job gives it. */
    const bool is_clean = j->process.code == 0 || j->process.is_killed;
    if (j->verdict == STATUS_OK && !is_clean && !s->options.is_endless) j->verdict = NO_VERDICT;
    const bool is_lost = j->verdict == NO_VERDICT;
    const bool has_failed = j->verdict > STATUS_OK;
    if (!is_lost && !has_failed && !s->options.is_endless) return SURVIVAL_FINISHED;

    if (!j->error[0]) snprintf(j->error, sizeof j->error, "the ranks have ended");
    s->n_fruitless = j->has_advanced ? 0 : s->n_fruitless + 1;
    /* Other hosts may mend a failure: those that it had before, or those still on probation. */
    const bool falls_back = j->is_trial && !j->has_advanced;
    const bool tries_more =
        has_failed && !falls_back && !s->is_failing && roster_ranks(s->roster, true) > j->n_ranks;
    if (is_lost || (has_failed && (falls_back || tries_more)))
        ctx_notice(s->cx, "job %d %s: %s", j->number, is_lost ? "was lost" : "has failed",
                   j->error);
    if (is_lost) roster_blame(s->roster, watch_silent_rank(j->error), j->has_advanced);
    if (falls_back) roster_dismiss_newcomers(s->roster);
    if (j->verdict != STATUS_OK || j->process.code) roster_doubt(s->roster, j->number);
    s->is_failing |= tries_more;
    if (!falls_back && !tries_more && (has_failed || s->n_fruitless >= MOST_FRUITLESS_JOBS))
        return get_stuck(s, has_failed);
    ctx_fail(s->cx, STATUS_FAILED, NO_LOC, "%s", j->error);
    return SURVIVAL_JOB_ENDED;
}

static Status start_job(Survival *s, bool needed) {
    Arena *a = s->brief;
    Job *j = &s->job;
    const char *missing = roster_missing_text(a, s->roster, needed), *hosts;
    JobFacts facts = {.socket = s->socket,
                      .number = j->number + 1,
                      .has_begun = s->has_begun,
                      .n_all_ranks = roster_all_ranks(s->roster)};
    const Launch launch = roster_take(a, s->roster, needed, &hosts, &facts.ranks);
    if (j->number || *missing)
        ctx_notice(s->cx, "job %d starts on %s%s%s", facts.number,
                   ranks_left_text(s, launch.n_ranks), *missing ? ", without " : "", missing);
    const double late_at = s->now + fmax(s->options.peer_timeout * 1e3, LEAST_START_MS);
    *j = (Job){.process = {.on_line = take_line, .user = s},
               .number = facts.number,
               .n_ranks = launch.n_ranks,
               .is_running = true,
               .is_trial = j->has_advanced && !needed && launch.n_ranks > j->n_ranks,
               .lifeline = -1,
               .verdict = NO_VERDICT,
               .doubt_at = late_at,
               .kill_at = late_at + START_ALLOWANCE_MS};
    s->reported_ranks = -1;
    return subjob_start(s->cx, &j->process, &launch, hosts, lifeline_variable(a, &facts));
}

static Status start_job_if_possible(Survival *s, SurvivalEvent *event) {
    const int least = s->options.min_ranks;
    const bool needed = s->is_failing || roster_ranks(s->roster, false) < least;
    const int n = roster_ranks(s->roster, needed);
    if (n >= least)
        return s->now >= s->retry_at || n > s->job.n_ranks ? start_job(s, needed) : STATUS_OK;
    if (n == s->reported_ranks) return STATUS_OK;
    s->reported_ranks = n;
    *event = SURVIVAL_STUCK;
    s->status = STATUS_FAILED;
    ctx_fail(s->cx, s->status, NO_LOC, "only %s %s left without %s, but --min-ranks is %d",
             ranks_left_text(s, n), n == 1 ? "is" : "are",
             roster_missing_text(s->brief, s->roster, true), least);
    return STATUS_OK;
}

Status survival_step(Survival *s, const struct pollfd callers[2], SurvivalEvent *event) {
    Job *j = &s->job;
    *event = SURVIVAL_GOES_ON;
    struct pollfd waits[4 + MAX_WATCHED_HOSTS];
    int n = roster_waits(s->roster, waits);
    waits[n++] = callers[0];
    waits[n++] = callers[1];
    if (j->is_running) {
        waits[n++] = (struct pollfd){.fd = j->process.output, .events = POLLIN};
        waits[n++] =
            (struct pollfd){.fd = j->lifeline < 0 ? s->listener : j->lifeline, .events = POLLIN};
    }
    if (!interrupt) poll(waits, (nfds_t)n, s->now ? TICK_MS : 0);
    s->cx->message[0] = '\0';
    if (interrupt) return STATUS_FAILED;

    const double clock = clock_ms();
    s->now += fmin(clock - s->last_clock, LONGEST_STEP_MS);
    s->last_clock = clock;
    arena_reset(s->brief);
    if (j->is_running && follow_job(s)) *event = conclude_job(s);
    if (*event == SURVIVAL_FINISHED) return STATUS_OK;
    TRY(roster_step(s->roster, s->now));
    if (j->is_running || *event != SURVIVAL_GOES_ON || !roster_is_settled(s->roster))
        return STATUS_OK;
    return start_job_if_possible(s, event);
}

SurvivalState survival_state(const Survival *s) {
    const Job *j = &s->job;
    return (SurvivalState){.job = j->number,
                           .n_ranks = j->n_ranks,
                           .can_grow = roster_ranks(s->roster, false) > j->n_ranks,
                           .status = s->status};
}

void survival_advance(Survival *s) {
    s->job.has_advanced = true;
    s->is_failing = false;
    s->pause_ms = s->retry_at = 0;
}

void survival_reject(Survival *s, const char *cause) {
    s->job.is_rejected = true;
    snprintf(s->job.error, sizeof s->job.error, "%s", cause);
}

/* ---- The start and the end */

Status survival_open(Arena *a, const SurvivalOptions *options, Survival **out) {
    Survival *s = *out = NEW(a, Survival);
    *s = (Survival){.cx = a->cx,
                    .own = arena_child(a),
                    .brief = arena_child(a),
                    .options = *options,
                    .socket = local_socket_name(a),
                    .job.lifeline = -1,
                    .reported_ranks = -1};
    TRY(local_listen(s->cx, s->socket, &s->listener));
    arena_defer(s->own, close_once, &s->listener);
    TRY(roster_open(s->own,
                    &(RosterOptions){.launch = options->launch,
                                     .min_ranks = options->min_ranks,
                                     .peer_timeout = options->peer_timeout,
                                     .socket = s->socket,
                                     .keeps_asking = options->is_endless},
                    &s->roster));
    s->last_clock = clock_ms();
    handle_interrupts(take_interrupt);
    return STATUS_OK;
}

void survival_close(Survival *s, int patience_ms) {
    Subjob *process = &s->job.process;
    const double due = clock_ms() + patience_ms;
    while (!subjob_poll(process) && !interrupt && clock_ms() < due)
        poll(&(struct pollfd){.fd = process->output, .events = POLLIN}, 1, TICK_MS);
    subjob_stop(process);
    close_once(&s->job.lifeline);
    arena_reset(s->own);
    handle_interrupts(SIG_DFL);
    if (interrupt) raise(interrupt);
}

Status survival_run(Ctx *cx, const SurvivalOptions *options) {
    static const struct pollfd none[2] = {{.fd = -1}, {.fd = -1}};
    Survival *s;
    SurvivalEvent event = SURVIVAL_GOES_ON;
    Status status = survival_open(&cx->arena, options, &s);
    while (status == STATUS_OK && event != SURVIVAL_FINISHED) {
        status = survival_step(s, none, &event);
        if (event != SURVIVAL_STUCK) continue;
        status = s->status;
        if (s->has_begun && s->job.verdict == NO_VERDICT)
            ctx_fail(cx, status, NO_LOC, "%s; --resume keeps the work that is finished",
                     cx->message);
    }
    survival_close(s, 0);
    return status;
}
