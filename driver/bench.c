#include "driver/bench.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/compare.h"

/* The first run faults its memory in, and MPI takes a few to set up its connections. */
enum { WARM_UP_RUNS = 3 };

Status bench_session(Arena *a, Session *s, const NamedTensors *inputs, int iterations,
                     Timing *out) {
    double *times = NEW_ARRAY(a, double, iterations);
    const int64_t warm_up = min_i64(WARM_UP_RUNS, iterations);
    const Reply *reply;
    session_submit(s,
                   (Request){.inputs = *inputs, .runs = warm_up + iterations + 1, .records = true});
    for (int i = 0; i < warm_up; i++) TRY(session_wait(s, &reply));
    Progress progress = {.work = "Timing", .unit = "runs", .done = 0, .total = iterations};
    ctx_progress(a->cx, progress);
    for (int i = 0; i < iterations; i++) {
        double start = clock_ms();
        TRY(session_wait(s, &reply));
        times[i] = clock_ms() - start;
        ctx_advance(a->cx, &progress, 1);
    }
    TRY(session_wait(s, &reply));
    qsort(times, (size_t)iterations, sizeof *times, compare_f64);
    *out = (Timing){.median_ms = (times[(iterations - 1) / 2] + times[iterations / 2]) / 2,
                    .min_ms = times[0],
                    .max_ms = times[iterations - 1],
                    .record = reply->record};
    return STATUS_OK;
}
