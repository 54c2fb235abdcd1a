#include "driver/bench.h"

#include <stdlib.h>

#include "base/clock.h"

/* The first run faults its memory in, and MPI takes a few to set up its connections. */
enum { WARM_UP_RUNS = 3 };

static int ascending(const void *left, const void *right) {
    double x = *(const double *)left, y = *(const double *)right;
    return (x > y) - (x < y);
}

Status bench_session(Arena *a, Session *s, int iterations, Timing *out) {
    double *times = NEW_ARRAY(a, double, iterations);
    for (int i = 0; i < min_i64(WARM_UP_RUNS, iterations); i++) TRY(session_run(s));
    Progress progress = {"Timing", "runs", 0, iterations};
    ctx_progress(a->cx, progress);
    for (int i = 0; i < iterations; i++) {
        double start = clock_ms();
        TRY(session_run(s));
        times[i] = clock_ms() - start;
        ctx_advance(a->cx, &progress, 1);
    }
    qsort(times, (size_t)iterations, sizeof *times, ascending);
    *out = (Timing){.median_ms = (times[(iterations - 1) / 2] + times[iterations / 2]) / 2,
                    .min_ms = times[0],
                    .max_ms = times[iterations - 1]};
    return session_run_recorded(s, &out->record);
}
