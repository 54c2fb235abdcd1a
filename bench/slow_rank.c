/* Preloaded into a process, makes its first thread run at about half speed: a timer interrupts it
 * many times a millisecond, and the handler spins. A competing process would instead stop it for
 * milliseconds at a time, which no slower processor does.
 *
 * SLOW_RANK is the MPI rank to slow; a process that mpirun did not start counts as rank 0.
 * SLOW_PERIOD_US and SLOW_SPIN_US give the timer's period, and the spinning in each. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static int64_t spin_ns;

static int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

static void spin(int signal) {
    (void)signal;
    for (const int64_t end = now_ns() + spin_ns; now_ns() < end;) continue;
}

static double setting(const char *name, double otherwise) {
    const char *text = getenv(name);
    return text ? strtod(text, NULL) : otherwise;
}

__attribute__((constructor)) static void start_timer(void) {
    if (setting("OMPI_COMM_WORLD_RANK", 0) != setting("SLOW_RANK", -1)) return;
    spin_ns = (int64_t)(1e3 * setting("SLOW_SPIN_US", 50));
    const struct timespec period = {.tv_nsec = (long)(1e3 * setting("SLOW_PERIOD_US", 100))};
    struct sigaction action = {.sa_handler = spin, .sa_flags = SA_RESTART};
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGRTMIN};
    event._sigev_un._tid = gettid();
    timer_t timer;
    if (sigaction(SIGRTMIN, &action, NULL) || timer_create(CLOCK_MONOTONIC, &event, &timer) ||
        timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL)) {
        perror("slow_rank");
        _exit(1);
    }
}
