/* Threads that work in the background. */
#pragma once

#include <pthread.h>
#include <signal.h>

/* Starts a thread that takes none of the process's signals. Returns 0 or an errno. */
static inline int start_background_thread(pthread_t *thread, const char *name,
                                          void *(*body)(void *), void *argument) {
    sigset_t all, old;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    int cause = pthread_create(thread, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    if (!cause) pthread_setname_np(*thread, name);
    return cause;
}
