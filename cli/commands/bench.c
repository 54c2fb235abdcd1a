#include "driver/bench.h"

#include <stdio.h>

#include "cli/output/report.h"
#include "cli/start.h"

enum { DEFAULT_ITERATIONS = 20 };

typedef struct {
    const Rank *rank;
    int iterations;
    Timing timing;
} Result;

static Status print_text(Ctx *cx, const Result *r) {
    int fewest = MAX_THREADS, most = 1;
    for (int rank = 0; rank < r->rank->world.size; rank++) {
        fewest = (int)min_i64(fewest, r->rank->found->sites.at[rank].threads);
        most = (int)max_i64(most, r->rank->found->sites.at[rank].threads);
    }
    printf("%s, ", distribution_text(&cx->arena, session_compiled(r->rank->session)));
    if (fewest < most) printf("%d to ", fewest);
    printf("%d thread%s per rank\n", most, plural(most));
    printf("median %.4g ms, min %.4g ms, max %.4g ms over %d runs\n", r->timing.median_ms,
           r->timing.min_ms, r->timing.max_ms, r->iterations);
    printf("\n%6s %12s %12s %12s\n", "rank", "compute ms", "transfer ms", "waiting ms");
    for (int rank = 0; rank < r->rank->world.size; rank++) {
        RankTimes t = r->timing.record.times[rank];
        printf("%6d %12.3f %12.3f %12.3f\n", rank, t.compute * 1e3, t.transfer * 1e3,
               t.waiting * 1e3);
    }
    return STATUS_OK;
}

static Status print_as_json(Ctx *cx, const Result *r) {
    const Compiled *compiled = session_compiled(r->rank->session);
    json_t *ranks = json_array();
    for (int rank = 0; rank < r->rank->world.size; rank++) {
        RankTimes t = r->timing.record.times[rank];
        const int threads = r->rank->found->sites.at[rank].threads;
        json_array_append_new(ranks, json_pack("{si si sf sf sf}", "rank", rank, "threads", threads,
                                               "compute_ms", t.compute * 1e3, "transfer_ms",
                                               t.transfer * 1e3, "waiting_ms", t.waiting * 1e3));
    }
    return print_json(cx,
                      json_pack("{sf sf sf si si ss si so}", "median_ms", r->timing.median_ms,
                                "min_ms", r->timing.min_ms, "max_ms", r->timing.max_ms,
                                "iterations", r->iterations, "threads", r->rank->share.threads,
                                "split", strategy_text(&cx->arena, compiled->placement.split),
                                "microbatches", compiled->placement.microbatches, "ranks", ranks));
}

static Status time_runs(Ctx *cx, Rank *rank) {
    Result r = {rank, rank->args->iterations ? rank->args->iterations : DEFAULT_ITERATIONS};
    TRY(bench_session(&cx->arena, rank->session, &rank->inputs, r.iterations, &r.timing));
    TRY(rank->args->json ? print_as_json(cx, &r) : print_text(cx, &r));
    return write_trace_if_asked(cx, rank, &r.timing.record);
}

static Status run(Ctx *cx, const Args *args) {
    return start_job(cx, args, (JobSteps){.lead = time_runs, .loads = true});
}

DEFINE_COMMAND(bench, .operand = "MODEL", .summary = "Time whole runs, after a warm-up",
               .options = JOB_OPTIONS "--carry --iterations --json --trace ");
