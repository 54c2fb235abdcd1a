/* This runs after a fork in a process with threads, or when memory is short: so, no arenas. */
#include "launcher/process/teardown.h"

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "base/text.h"
#include "launcher/process/mpirun.h"
#include "launcher/process/process.h"

enum { LOOKS_PER_SECOND = 50, MOST_DESCRIPTORS = 1 << 16 };

void kill_descendants(pid_t root) {
    DIR *all = opendir("/proc");
    for (const struct dirent *entry; all && (entry = readdir(all));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && process_look_at(pid).parent == root) kill_process_tree(pid);
    }
    if (all) closedir(all);
}

void kill_process_tree(pid_t root) {
    kill(root, SIGSTOP); /* So that it neither starts nor loses a child meanwhile. */
    kill_descendants(root);
    kill(root, SIGKILL);
}

/* The process that started this host's ranks for this job alone, or else the rank itself. A
 * scheduler's daemon is not ours to end, nor is a prted, which may serve other jobs, unless meshc
 * started it. */
static pid_t root_of_our_part(void) {
    static const char *const launchers[] = {"mpirun",  "mpirun.openmpi",  "mpiexec", "orterun",
                                            "prterun", "hydra_pmi_proxy", "orted"};
    for (pid_t pid = getppid(); pid > 1; pid = process_look_at(pid).parent) {
        Process p = process_look_at(pid);
        if (same_text(p.name, "prted")) return getenv(LAUNCHED_MARK) ? pid : getpid();
        if (same_text(p.name, "slurmstepd")) break;
        for (int i = 0; i < COUNT_OF(launchers); i++)
            if (same_text(p.name, launchers[i])) return pid;
    }
    return getpid();
}

static _Noreturn void see_out(pid_t root) {
    for (int i = 0; i < TEARDOWN_SECONDS * LOOKS_PER_SECOND; i++) {
        if (!process_look_at(root).parent) _exit(0);
        nanosleep(&(struct timespec){.tv_nsec = 1000000000 / LOOKS_PER_SECOND}, NULL);
    }
    kill_process_tree(root);
    _exit(0);
}

void ensure_teardown(void) {
    pid_t root = root_of_our_part(), child = fork();
    if (child > 0) waitpid(child, NULL, 0);
    if (child != 0) return;
    /* A launcher kills a rank's whole group, and waits for the end of its output. */
    setsid();
    for (int fd = (int)min_i64(sysconf(_SC_OPEN_MAX), MOST_DESCRIPTORS); fd-- > 0;) close(fd);
    if (fork() == 0) see_out(root);
    _exit(0);
}
