#include "launcher/process/subjob.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "base/files/descriptor.h"
#include "base/text.h"
#include "launcher/process/host_list.h"
#include "launcher/process/teardown.h"

enum { STOP_TICK_MS = 20 };

typedef struct {
    Launch launch;
    const char *hosts, *variable;
} Order;

static void write_to_caller(const char *text, size_t length) {
    write_all(STDERR_FILENO, text, length);
}

/* The caller's peers would not see it close a socket of which this process held a copy. */
static void close_inherited(void) {
    DIR *all = opendir("/proc/self/fd");
    for (const struct dirent *entry; all && (entry = readdir(all));) {
        const int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd > STDERR_FILENO && fd != dirfd(all)) close(fd);
    }
    if (all) closedir(all);
}

static Status carry_out(Ctx *cx, void *order) {
    Order *o = order;
    if (o->variable) putenv(arena_strdup(&cx->arena, o->variable));
    if (o->hosts) TRY(host_list_use(&cx->arena, o->hosts, &o->launch));
    o->launch.relay = write_to_caller;
    return mpirun_launch(cx, &o->launch);
}

/* Signals are blocked until the caller's handlers are gone. */
static _Noreturn void be_subjob(Order *order, pid_t caller, int output, const sigset_t *mask) {
    static const int interrupts[] = {SIGINT, SIGHUP};
    for (int i = 0; i < COUNT_OF(interrupts); i++)
        if (signal(interrupts[i], SIG_DFL) == SIG_IGN) signal(interrupts[i], SIG_IGN);
    signal(SIGTERM, SIG_DFL);
    sigprocmask(SIG_SETMASK, mask, NULL);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != caller) _exit(STATUS_FAILED);
    dup2(output, STDERR_FILENO);
    close_inherited();
    Ctx cx;
    ctx_init(&cx);
    const Status status = ctx_guard(&cx, carry_out, order);
    if (status != STATUS_OK && cx.message[0])
        dprintf(STDERR_FILENO, "%s%s\n", order->launch.error_prefix, cx.message);
    _exit((int)status);
}

Status subjob_start(Ctx *cx, Subjob *job, const Launch *launch, const char *hosts,
                    const char *variable) {
    int ends[2] = {-1, -1};
    sigset_t all, mask;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &mask);
    signal(SIGCHLD, SIG_DFL); /* Where it is ignored, the status is lost. */
    Order order = {.launch = *launch, .hosts = hosts, .variable = variable};
    const pid_t caller = getpid(), pid = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (pid == 0) be_subjob(&order, caller, ends[1], &mask);
    const int cause = errno;
    sigprocmask(SIG_SETMASK, &mask, NULL);
    close_once(&ends[1]);
    if (pid < 0) {
        close_once(&ends[0]);
        return FAIL(cx, STATUS_FAILED, NO_LOC, "cannot start mpirun: %s", strerror(cause));
    }
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    job->pid = pid;
    job->output = ends[0];
    job->is_killed = false;
    job->length = 0;
    return STATUS_OK;
}

static void end_line(Subjob *job) {
    memcpy(job->line + job->length, "\n", 2);
    job->length = 0;
    if (!job->is_killed) job->on_line(job->user, job->line);
}

bool subjob_poll(Subjob *job) {
    while (job->pid) {
        char piece[4096];
        const ssize_t got = read(job->output, piece, sizeof piece);
        if (got < 0 && (errno == EAGAIN || errno == EINTR)) break;
        for (ssize_t i = 0; i < got; i++)
            if (piece[i] == '\n')
                end_line(job);
            else if (job->length + 2 < sizeof job->line)
                job->line[job->length++] = piece[i];
        if (got > 0) continue;
        if (job->length) end_line(job);
        close_once(&job->output);
        int status = 0;
        while (waitpid(job->pid, &status, 0) < 0 && errno == EINTR) continue;
        job->code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
        job->pid = 0;
    }
    /* The launcher may not have been there yet. */
    if (job->pid && job->is_killed) kill_descendants(job->pid);
    return !job->pid;
}

/* The forked process is spared, so that it removes the launcher's folder. */
void subjob_kill(Subjob *job) {
    if (!job->pid) return;
    job->is_killed = true;
    kill_descendants(job->pid);
    kill(job->pid, SIGCONT);
}

void subjob_stop(void *subjob) {
    Subjob *job = subjob;
    if (job->pid && !job->is_killed) kill(job->pid, SIGTERM);
    while (!subjob_poll(job))
        poll(&(struct pollfd){.fd = job->output, .events = POLLIN}, 1, STOP_TICK_MS);
}
