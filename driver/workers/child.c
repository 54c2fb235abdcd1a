#include "driver/workers/child.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "base/files/descriptor.h"
#include "base/text.h"

#define PARENT_VARIABLE "MESHC_PARENT"

/* This process may itself be part of an MPI job. Its variables are left out, so that the child and
 * its mpirun start a job of their own. */
static StringVec environment(Arena *a, const char *variable) {
    static const char *const marks[] = {
        "OMPI_COMM_WORLD_", "OMPI_UNIVERSE_SIZE=",   "OMPI_MCA_ess=", "OMPI_MCA_ess_base_",
        "OMPI_MCA_pmix=",   "OMPI_MCA_orte_launch=", "ORTE_SCHIZO_",  "PMIX_NAMESPACE=",
        "PMIX_RANK=",       "PMIX_SERVER_",          "PMIX_DSTORE_",  "PMI_RANK=",
        "SLURM_STEP_ID=",
    };
    StringVec entries = {0};
    PUSH(a, &entries, arena_printf(a, PARENT_VARIABLE "=%d", (int)getpid()));
    if (variable) PUSH(a, &entries, variable);
    const int n_own = entries.n;
    for (char **entry = environ; *entry; entry++) {
        bool dropped = false;
        for (int i = 0; i < n_own; i++)
            dropped |= strncmp(*entry, entries.at[i], strcspn(entries.at[i], "=") + 1) == 0;
        for (int i = 0; i < COUNT_OF(marks); i++) dropped |= after_prefix(*entry, marks[i]) != NULL;
        if (!dropped) PUSH(a, &entries, *entry);
    }
    PUSH(a, &entries, NULL);
    return entries;
}

/* Returns an errno. */
static int spawn(const char *const *words, StringVec variables, int errors, pid_t *pid) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, errors, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    int cause = posix_spawn(pid, words[0], &files, &attributes, (char *const *)words,
                            (char *const *)variables.at);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return cause;
}

Status child_start(Arena *scratch, const char *const *words, const char *variable, Child *out) {
    *out = NO_CHILD;
    StringVec variables = environment(scratch, variable);
    int errors[2] = {-1, -1};
    int cause = pipe2(errors, O_CLOEXEC) ? errno : spawn(words, variables, errors[1], &out->pid);
    close_once(&errors[1]);
    out->errors = errors[0];
    if (!cause) {
        fcntl(out->errors, F_SETFL, O_NONBLOCK);
        return STATUS_OK;
    }
    close_once(&out->errors);
    return FAIL(scratch->cx, STATUS_FAILED, FILE_LOC(words[0]), "cannot start: %s",
                strerror(cause));
}

/* The lines after an error's first, such as a quoted line of source, belong to it. */
static void end_line(Child *c, void (*on_line)(void *, const char *), void *user) {
    c->line[c->line_length] = '\0';
    c->line_length = 0;
    const char *error = after_prefix(c->line, "meshc: error: "),
               *note = after_prefix(c->line, "meshc: note: ");
    size_t used = strlen(c->error);
    if (error || (used && !note))
        snprintf(c->error + used, sizeof c->error - used, "%s%.*s", used ? "\n" : "",
                 MESSAGE_BYTES - 2, error ? error : c->line);
    else if (on_line && c->line[0])
        on_line(user, note ? note : c->line);
}

void child_listen(Child *c, void (*on_line)(void *user, const char *text), void *user) {
    while (c->errors >= 0) {
        char piece[4096];
        ssize_t got = read(c->errors, piece, sizeof piece);
        if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
        for (ssize_t i = 0; i < got; i++)
            if (piece[i] == '\n')
                end_line(c, on_line, user);
            else if (c->line_length + 1 < sizeof c->line)
                c->line[c->line_length++] = piece[i];
        if (got > 0) continue;
        if (c->line_length) end_line(c, on_line, user);
        close_once(&c->errors);
    }
}

bool child_reap(Child *c) {
    if (!c->pid) return true;
    int status = 0;
    pid_t reaped = waitpid(c->pid, &status, WNOHANG);
    if (reaped == 0) return false;
    /* Where SIGCHLD is ignored, the status is lost. */
    c->code = reaped < 0          ? STATUS_FAILED
              : WIFEXITED(status) ? WEXITSTATUS(status)
                                  : 128 + WTERMSIG(status);
    c->pid = 0;
    return true;
}

void child_signal(const Child *c, int number) {
    if (!c->pid) return;
    kill(number == SIGKILL ? -c->pid : c->pid, number);
    kill(-c->pid, SIGCONT);
}

static _Atomic pid_t parent;

static void check_parent(int number) {
    (void)number;
    if (getppid() != parent) kill(getpid(), SIGTERM);
}

/* The kernel also sends its signal when only the parent's starting thread ends, so the handler
 * checks whether the parent has changed. The end of a pipe would not do, since the parent's forked
 * children keep that open. */
void child_follow_parent(void) {
    const char *stated = getenv(PARENT_VARIABLE);
    parent = stated ? (pid_t)strtol(stated, NULL, 10) : getppid();
    /* Writing an error to a parent that has gone must not end this process before it cleans up. */
    signal(SIGPIPE, SIG_IGN);
    sigaction(SIGURG, &(struct sigaction){.sa_handler = check_parent, .sa_flags = SA_RESTART},
              NULL);
    prctl(PR_SET_PDEATHSIG, SIGURG);
    check_parent(SIGURG);
}
