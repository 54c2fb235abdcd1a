#include "launcher/process/mpirun.h"

#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "base/clock.h"
#include "base/files/descriptor.h"
#include "base/files/private_folder.h"
#include "base/text.h"
#include "launcher/process/mpi_settings.h"
#include "launcher/process/teardown.h"

/* A signal from a terminal reaches mpirun by itself, and a second one would make it skip its
 * clean-up. So it gets one from us only if it is still there after a while. */
enum { FORWARD_AFTER_MS = 500, KILL_AFTER_MS = 1000 * TEARDOWN_SECONDS };

/* After a rank's error. If a host is cut off and mpirun's own has no rank, nothing else ends it. */
enum { GIVE_UP_AFTER_MS = 20000 };

typedef struct {
    const Launch *launch;
    Arena *arena;
    pid_t pid;
    int signals, errors; /* Descriptors: our blocked signals, and the job's standard error. */
    sigset_t old_mask;
    int interrupt; /* The signal that asked us to stop, or 0. */

    /* mpirun ignores a failure to write the job's standard output, so that passes through here. */
    int results;
    char unwritten[PIPE_BUF];
    size_t n_unwritten;
    int write_error;

    Text line, banners; /* mpirun sets its messages between rows of dashes. */
    bool in_banner, explained;
} Supervisor;

Status mpirun_split_words(Arena *a, const char *text, StringVec *words) {
    while (*(text += strspn(text, " \t\n"))) {
        Text word = {.arena = a};
        char quote = 0;
        for (; *text && (quote || !isspace((unsigned char)*text)); text++) {
            if (*text == quote) {
                quote = 0;
            } else if (!quote && (*text == '\'' || *text == '"')) {
                quote = *text;
            } else {
                if (*text == '\\' && quote != '\'' && text[1]) text++;
                text_append(&word, text, 1);
            }
        }
        if (quote) return FAIL(a->cx, STATUS_USAGE, NO_LOC, "--mpirun-args has an open %c", quote);
        PUSH(a, words, text_string(&word));
        if (*text) text++;
    }
    return STATUS_OK;
}

static void push_pair(Arena *a, StringVec *words, const char *flag, const char *value) {
    PUSH(a, words, flag);
    PUSH(a, words, value);
}

/* Open MPI hands ranks on other hosts only the variables that it is told to. It refuses -x beside
 * mca_base_env_list, so where the user has such a list, ours go at its start. */
static void export_settings(Arena *a, const MpiSettings *mpi, StringVec extra, StringVec *words) {
    static const char *const prefixes[] = {"MESHC_", "OMP_", "KMP_"};
    if (!is_open_mpi) return;
    const char **argument = NULL;
    for (int i = 1; i < extra.n; i++)
        if (same_text(extra.at[i - 1], "mca_base_env_list")) argument = &extra.at[i];
    Text list = {.arena = a};
    for (char **entry = environ; *entry; entry++)
        for (int i = 0; i < COUNT_OF(prefixes); i++) {
            if (!after_prefix(*entry, prefixes[i])) continue;
            const char *name = arena_strndup(a, *entry, strcspn(*entry, "="));
            text_printf(&list, "%s%s", name, mpi->env_list_delimiter);
            if (!argument && !*mpi->env_list) push_pair(a, words, "-x", name);
        }
    text_put(&list, argument ? *argument : mpi->env_list);
    if (argument)
        *argument = list.data;
    else if (*mpi->env_list)
        setenv("OMPI_MCA_mca_base_env_list", list.data, true);
}

/* MPICH starts no rank on a host that lacks the working directory, which only rank 0 needs. */
static void leave_folder_to_ranks(Arena *a, const char *extra, StringVec *words) {
    char folder[PATH_MAX];
    if (is_open_mpi || (extra && strstr(extra, "-wdir")) || !getcwd(folder, sizeof folder)) return;
    setenv(FOLDER_MARK, folder, true);
    push_pair(a, words, "-wdir", "/");
}

Status own_program(Arena *a, const char **out) {
    char path[PATH_MAX];
    if (!realpath("/proc/self/exe", path))
        return FAIL(a->cx, STATUS_FAILED, NO_LOC, "cannot find meshc's own file: %s",
                    strerror(errno));
    *out = arena_strdup(a, path);
    return STATUS_OK;
}

static Status command_line(Arena *a, const Launch *l, const MpiSettings *mpi, StringVec *words) {
    const char *program = NULL;
    TRY(own_program(a, &program));
    if (l->hostfile && access(l->hostfile, R_OK) != 0)
        return REFUSE(a->cx, FILE_LOC(l->hostfile), "cannot open: %s", strerror(errno));
    PUSH(a, words, "mpirun");
    if (l->n_ranks) push_pair(a, words, "-np", arena_printf(a, "%d", l->n_ranks));
    if (l->hostfile) push_pair(a, words, "-hostfile", l->hostfile);
    if (l->ranks_per_host)
        push_pair(a, words, is_open_mpi ? "-N" : "-ppn", arena_printf(a, "%d", l->ranks_per_host));
    StringVec extra = {0};
    if (l->extra) TRY(mpirun_split_words(a, l->extra, &extra));
    export_settings(a, mpi, extra, words);
    leave_folder_to_ranks(a, l->extra, words);
    for (int i = 0; i < extra.n; i++) PUSH(a, words, extra.at[i]);
    PUSH(a, words, program);
    for (int i = 0; i < l->arguments.n; i++) PUSH(a, words, l->arguments.at[i]);
    PUSH(a, words, NULL);
    return STATUS_OK;
}

static bool asks_for_binding(const char *extra, const MpiSettings *mpi) {
    static const char *const hints[] = {"bind", "pe=", "cpu", "rankfile", "-rf"};
    for (int i = 0; extra && i < COUNT_OF(hints); i++)
        if (strcasestr(extra, hints[i])) return true;
    return mpi->chooses_binding || getenv("OMPI_MCA_hwloc_base_binding_policy") ||
           getenv("PRTE_MCA_hwloc_default_binding_policy");
}

/* Within a step of Slurm's, such as an interactive shell, the ranks are a job of their own. */
static void leave_slurm_step(Arena *a) {
    static const char *const marks[] = {
        "PMI_", "PMIX_NAMESPACE=", "PMIX_RANK=", "PMIX_SERVER_", "PMIX_DSTORE_", "SLURM_STEP_ID="};
    if (!getenv("SLURM_STEP_NUM_TASKS")) return;
    StringVec names = {0};
    for (char **entry = environ; *entry; entry++)
        for (int i = 0; i < COUNT_OF(marks); i++)
            if (after_prefix(*entry, marks[i]))
                PUSH(a, &names, arena_strndup(a, *entry, strcspn(*entry, "=")));
    for (int i = 0; i < names.n; i++) unsetenv(names.at[i]);
    /* mpirun reaches other hosts through srun, which would wait for the step's processors. */
    setenv("SLURM_OVERLAP", "1", false);
}

/* As variables, these lose to the user's own, and mean nothing to another MPI. */
static void set_defaults(const Launch *l, const MpiSettings *mpi) {
    static const char *const defaults[][2] = {
        {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
        {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
        /* Without "slot", Open MPI 5 would fill the first host's cores, whatever its slots. */
        {"PRTE_MCA_rmaps_default_mapping_policy", "slot:oversubscribe"},
        /* Ranks have nothing to tidy up, and the default adds seconds to every failure. */
        {"OMPI_MCA_odls_base_sigkill_timeout", "0"},
    };
    for (int i = 0; i < COUNT_OF(defaults); i++) setenv(defaults[i][0], defaults[i][1], false);
    if (!mpi->forbids_oversubscribing) setenv("OMPI_MCA_rmaps_base_oversubscribe", "1", false);
    setenv(LAUNCHED_MARK, "1", true);
    if (asks_for_binding(l->extra, mpi)) return;
    setenv("OMPI_MCA_hwloc_base_binding_policy", "none", false);
    setenv("PRTE_MCA_hwloc_default_binding_policy", "none", false);
    setenv(UNBOUND_MARK, "1", true);
}

/* Jobs that share Open MPI's session folder can remove it under one another, and one that is
 * killed leaves its part behind. */
static void use_private_folder(Arena *a) {
    const char *folder = make_private_folder(a, "meshc");
    if (folder) setenv("TMPDIR", folder, true);
}

static _Noreturn void become_mpirun(const Supervisor *s, const StringVec *words, int results,
                                    int errors) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    sigprocmask(SIG_SETMASK, &s->old_mask, NULL);
    /* Else mpirun would swallow the input of the script that called us. */
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    /* A terminal is never full, and a write to it can block whatever poll has said. */
    if (!isatty(STDOUT_FILENO)) dup2(results, STDOUT_FILENO);
    dup2(errors, STDERR_FILENO);
    execvp(words->at[0], (char *const *)words->at);
    dprintf(STDERR_FILENO, "%scannot start mpirun: %s; install MPI, or put it on the PATH\n",
            s->launch->error_prefix, strerror(errno));
    _exit(STATUS_FAILED);
}

static void stop_watching(void *supervisor) {
    Supervisor *s = supervisor;
    close_once(&s->results);
    close_once(&s->errors);
    close_once(&s->signals);
    sigprocmask(SIG_SETMASK, &s->old_mask, NULL);
}

static Status spawn(Supervisor *s, const StringVec *words) {
    static const int interrupts[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    sigset_t watched;
    sigemptyset(&watched);
    for (int i = 0; i < COUNT_OF(interrupts); i++) {
        struct sigaction now;
        sigaction(interrupts[i], NULL, &now);
        if (now.sa_handler != SIG_IGN) sigaddset(&watched, interrupts[i]); /* As under nohup. */
    }
    signal(SIGCHLD, SIG_DFL);
    sigaddset(&watched, SIGCHLD);
    sigprocmask(SIG_BLOCK, &watched, &s->old_mask);
    arena_defer(s->arena, stop_watching, s);

    int results[2] = {-1, -1}, errors[2] = {-1, -1};
    s->signals = signalfd(-1, &watched, SFD_CLOEXEC);
    bool ready = s->signals >= 0 && !pipe2(results, O_CLOEXEC) && !pipe2(errors, O_CLOEXEC);
    s->pid = ready ? fork() : -1;
    if (s->pid == 0) become_mpirun(s, words, results[1], errors[1]);
    int cause = errno;
    s->results = results[0];
    s->errors = errors[0];
    close_once(&results[1]);
    close_once(&errors[1]);
    if (s->pid > 0) return STATUS_OK;
    return FAIL(s->arena->cx, STATUS_FAILED, NO_LOC, "cannot start mpirun: %s", strerror(cause));
}

bool mpirun_is_rule(const char *line) { return strspn(line, "-") >= 40; }

/* mpirun and the login that it starts both set the login's process group. mpirun warns if it comes
 * second, and goes on. The warning would pass for the reason why a host does not answer. */
static bool is_harmless(const char *line) { return strstr(line, "sh: Warning: setpgid("); }

static void end_line(Supervisor *s) {
    const char *line = text_string(&s->line), *prefix = s->launch->error_prefix;
    bool is_rule = mpirun_is_rule(line), is_error = strncmp(line, prefix, strlen(prefix)) == 0;
    if (is_rule) s->in_banner = !s->in_banner;
    /* Ranks that cannot confer may each report the same fault. */
    if (is_rule || (s->in_banner && !is_error))
        text_put(&s->banners, line);
    else if (is_error ? !s->explained : !is_harmless(line))
        s->launch->relay(line, s->line.length);
    if (is_error) s->explained = true;
    s->line.length = 0;
}

static void read_errors(Supervisor *s) {
    char piece[4096];
    ssize_t got = read(s->errors, piece, sizeof piece);
    for (ssize_t i = 0; i < got; i++) {
        text_append(&s->line, &piece[i], 1);
        if (piece[i] == '\n') end_line(s);
    }
    if (got <= 0) close_once(&s->errors);
}

/* A piece is so small that writing it never blocks once poll has allowed it. */
static struct pollfd results_wait(const Supervisor *s) {
    return s->n_unwritten ? (struct pollfd){STDOUT_FILENO, POLLOUT}
                          : (struct pollfd){s->results, POLLIN};
}

static void move_results(Supervisor *s) {
    if (s->n_unwritten) {
        ssize_t put = write(STDOUT_FILENO, s->unwritten, s->n_unwritten);
        if (put < 0 && errno != EINTR && errno != EAGAIN) s->write_error = errno;
        size_t done = s->write_error ? s->n_unwritten : (size_t)max_i64(put, 0);
        memmove(s->unwritten, s->unwritten + done, s->n_unwritten -= done);
        return;
    }
    ssize_t got = read(s->results, s->unwritten, sizeof s->unwritten);
    if (got > 0 && !s->write_error) s->n_unwritten = (size_t)got;
    if (got <= 0) close_once(&s->results);
}

/* Whether it is the first that asks us to stop. */
static bool take_signal(Supervisor *s) {
    struct signalfd_siginfo caught;
    if (read(s->signals, &caught, sizeof caught) <= 0 || caught.ssi_signo == SIGCHLD ||
        s->interrupt)
        return false;
    s->interrupt = (int)caught.ssi_signo;
    return true;
}

/* Takes what the job has left, and waits for no process that may have outlived mpirun. */
static void drain(Supervisor *s) {
    while (poll(&(struct pollfd){s->errors, POLLIN}, 1, 0) > 0) read_errors(s);
    if (s->line.length) end_line(s);
    for (;;) {
        struct pollfd ready[] = {results_wait(s), {s->signals, POLLIN}};
        if (poll(ready, COUNT_OF(ready), s->n_unwritten && !s->interrupt ? -1 : 0) == 0) return;
        if (ready[0].revents) move_results(s);
        if (ready[1].revents) take_signal(s);
    }
}

/* Returns mpirun's wait status. */
static int supervise(Supervisor *s) {
    double term_at = INFINITY, kill_at = INFINITY;
    int status = 0;
    while (waitpid(s->pid, &status, WNOHANG) == 0) {
        struct pollfd ready[] = {{s->errors, POLLIN}, {s->signals, POLLIN}, results_wait(s)};
        poll(ready, COUNT_OF(ready), isfinite(kill_at) ? 50 : -1);
        if (ready[0].revents) read_errors(s);
        if (ready[2].revents) move_results(s);
        double now = clock_ms();
        if (ready[1].revents && take_signal(s)) {
            term_at = now + FORWARD_AFTER_MS;
            kill_at = term_at + KILL_AFTER_MS;
        }
        if (s->explained) kill_at = fmin(kill_at, now + GIVE_UP_AFTER_MS);
        if (now >= term_at) kill(s->pid, SIGTERM), term_at = INFINITY;
        if (now >= kill_at) kill_process_tree(s->pid), kill_at = INFINITY;
    }
    drain(s);
    return status;
}

static Status conclude(Ctx *cx, const Supervisor *s, int wait_status) {
    int code = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
    if (!is_open_mpi && code == SIGKILL) code += 128; /* MPICH gives the signal's number. */
    cx->message[0] = '\0';
    if (s->interrupt && code) return STATUS_FAILED;
    if (s->explained) return code >= 1 && code <= STATUS_DIFFERS ? (Status)code : STATUS_FAILED;
    s->launch->relay(text_string(&s->banners), s->banners.length);
    if (code == 0 && s->write_error)
        return FAIL(cx, STATUS_FAILED, NO_LOC, "cannot write to standard output: %s",
                    strerror(s->write_error));
    if (code == 0) return STATUS_OK;
    if (code > 128 && code < 128 + SIGRTMIN)
        return FAIL(cx, STATUS_FAILED, NO_LOC, "the job was ended by signal %d (%s)%s", code - 128,
                    strsignal(code - 128),
                    code - 128 == SIGKILL ? "; if memory ran out, use more hosts" : "");
    return FAIL(cx, STATUS_FAILED, NO_LOC, "mpirun failed with status %d", code);
}

Status mpirun_launch(Ctx *cx, const Launch *launch) {
    Arena *a = arena_child(&cx->arena);
    StringVec words = {0};
    leave_slurm_step(a);
    MpiSettings mpi = mpi_settings(a);
    set_defaults(launch, &mpi);
    TRY(command_line(a, launch, &mpi, &words));
    use_private_folder(a);

    Supervisor *s = NEW(a, Supervisor);
    *s = (Supervisor){launch,        a,           .signals = -1, .errors = -1,
                      .results = -1, .line = {a}, .banners = {a}};
    TRY(spawn(s, &words));
    Status status = conclude(cx, s, supervise(s));
    int interrupt = s->interrupt;
    arena_reset(a);
    if (interrupt) raise(interrupt);
    return status;
}
