#include "service/janitor.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/files/private_folder.h"
#include "base/text.h"

enum { SWEEPS = 20, SWEEP_PAUSE_US = 50000 };

/* It keeps standard error, so whoever reads that to its end knows that all is tidy. */
static _Noreturn void sweep_after(int lifeline, const char *stem) {
    prctl(PR_SET_NAME, "upload-janitor");
    signal(SIGTERM, SIG_IGN);
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    while (read(lifeline, &(char){0}, 1) < 0 && errno == EINTR) continue;
    /* A compiler that is ending may still add a file. */
    for (int i = 0; i < SWEEPS && remove_private_folders(stem); i++) usleep(SWEEP_PAUSE_US);
    _exit(0);
}

Status janitor_start(Arena *a, const char **stem) {
    uint64_t unique = 0;
    int lifeline[2]; /* The writing end stays open until this process ends. */
    bool ready = getrandom(&unique, sizeof unique, 0) > 0 && pipe2(lifeline, O_CLOEXEC) == 0;
    *stem = arena_printf(a, "meshc-upload-%016" PRIx64, unique);
    pid_t child = ready ? fork() : -1;
    if (child < 0)
        return FAIL(a->cx, STATUS_FAILED, NO_LOC, "cannot start a process: %s", strerror(errno));
    if (child == 0) {
        /* Out of reach of a signal to the service's group or to its children. */
        close(lifeline[1]);
        setsid();
        if (fork() == 0) sweep_after(lifeline[0], *stem);
        _exit(0);
    }
    close(lifeline[0]);
    waitpid(child, NULL, 0);
    return STATUS_OK;
}
