#include "launcher/time_limit.h"

#include <time.h>

#include "base/thread.h"

enum { STEPS_PER_SECOND = 4, NANOSECONDS = 1000000000 };

static void *count_down(void *time_limit) {
    TimeLimit *limit = time_limit;
    for (long long step = 0; (double)step < limit->seconds * STEPS_PER_SECOND; step++) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_nsec += NANOSECONDS / STEPS_PER_SECOND;
        until.tv_sec += until.tv_nsec / NANOSECONDS;
        until.tv_nsec %= NANOSECONDS;
        if (sem_timedwait(&limit->lifted, &until) == 0) return NULL;
    }
    limit->expire(limit->user);
    return NULL;
}

void time_limit_start(TimeLimit *limit) {
    sem_init(&limit->lifted, 0, 0);
    limit->running = !start_background_thread(&limit->thread, "meshc-limit", count_down, limit);
}

void time_limit_lift(TimeLimit *limit) {
    sem_post(&limit->lifted);
    if (limit->running) pthread_join(limit->thread, NULL);
    sem_destroy(&limit->lifted);
}
