/* A launch that runs in a forked process, so that the caller can have many at once, and can give
 * up on one that waits for a dead host. The caller must have no other thread. */
#pragma once

#include <sys/types.h>

#include "launcher/process/mpirun.h"

typedef struct {
    pid_t pid;  /* 0 once it has ended. */
    int output; /* Its standard error, for poll. */
    int code;   /* Once it has ended: its exit status, or 128 and a signal. */
    bool is_killed;

    /* Each line comes with its newline. None comes after a kill. */
    void (*on_line)(void *user, const char *line);
    void *user;
    char line[MESSAGE_BYTES];
    size_t length;
} Subjob;

/* `hosts` is the text of a host file, which stands in for the launch's; or NULL. The ranks get
 * `variable`, a NAME=VALUE whose name starts with MESHC_; or NULL. Set `on_line` and `user`. The
 * subjob ends with this process. */
Status subjob_start(Ctx *cx, Subjob *job, const Launch *launch, const char *hosts,
                    const char *variable);

/* Takes what it has printed, without waiting. Returns whether it has ended. */
bool subjob_poll(Subjob *job);

/* Kills the launcher and all that it has started on this host. The other hosts' parts end when
 * they miss it. subjob_poll tells when it is gone. */
void subjob_kill(Subjob *job);

/* Waits for its end. Unless it has been killed, it is first asked to end in good order. Takes a
 * Subjob, so it suits arena_defer. */
void subjob_stop(void *subjob);
