/* Threads that work in the background, and waiting for them. */
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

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

static inline void condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

/* The deadline is a time of clock_ms, or negative for none. False once it has passed. */
static inline bool condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock,
                                  double deadline) {
    if (deadline < 0) return pthread_cond_wait(condition, lock) == 0;
    int64_t ns = (int64_t)(deadline * 1e6);
    struct timespec until = {ns / 1000000000, ns % 1000000000};
    return pthread_cond_timedwait(condition, lock, &until) == 0;
}
