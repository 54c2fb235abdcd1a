/* A limit on a call that may never return, kept by another thread. */
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>

typedef struct {
    double seconds; /* Time during which the process is suspended does not count. */
    void (*expire)(void *user);
    void *user;

    pthread_t thread;
    sem_t lifted;
    bool running;
} TimeLimit;

/* Set the first three members. If no thread can be had, there is no limit. */
void time_limit_start(TimeLimit *limit);
void time_limit_lift(TimeLimit *limit);
