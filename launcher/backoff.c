#include "launcher/backoff.h"

#include <sched.h>
#include <time.h>

enum { SPINS_BEFORE_YIELDING = 4000, NAP_NANOSECONDS = 50000 };

/* A nap may delay the wake-up by a tenth of a millisecond, which is little after this long. */
static const double NAP_AFTER_SECONDS = 0.05, SHARED_NAP_AFTER_SECONDS = 0.001;

void backoff(Backoff *b) {
    if (!b->shares_core && b->spins < SPINS_BEFORE_YIELDING) {
        b->spins++;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
        return;
    }
    if (b->since == 0) b->since = now_seconds();
    if (now_seconds() - b->since < (b->shares_core ? SHARED_NAP_AFTER_SECONDS : NAP_AFTER_SECONDS))
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
}
