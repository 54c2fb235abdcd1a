#include "driver/bench.h"

#include <stdio.h>

#include "cli/report.h"
#include "cli/start.h"

enum { DEFAULT_ITERATIONS = 20 };

typedef struct {
    const Rank *rank;
    int iterations;
    Timing timing;
} Result;

static Status print_text(Ctx *cx, void *result) {
    const Result *r = result;
    int threads = r->rank->share.threads;
    printf("%s, %d thread%s per rank\n",
           distribution_text(&cx->arena, session_compiled(r->rank->session)), threads,
           threads == 1 ? "" : "s");
    printf("median %.4g ms, min %.4g ms, max %.4g ms over %d runs\n", r->timing.median_ms,
           r->timing.min_ms, r->timing.max_ms, r->iterations);
    return STATUS_OK;
}

static Status print_as_json(Ctx *cx, void *result) {
    const Result *r = result;
    const Compiled *compiled = session_compiled(r->rank->session);
    return print_json(cx, json_pack("{sf sf sf si si ss si}", "median_ms", r->timing.median_ms,
                                    "min_ms", r->timing.min_ms, "max_ms", r->timing.max_ms,
                                    "iterations", r->iterations, "threads", r->rank->share.threads,
                                    "split", strategy_text(&cx->arena, compiled->strategy),
                                    "microbatches", compiled->microbatches));
}

static Status time_runs(Ctx *cx, Rank *rank) {
    Result r = {rank, rank->args->iterations ? rank->args->iterations : DEFAULT_ITERATIONS};
    TRY(bench_session(&cx->arena, rank->session, r.iterations, &r.timing));
    return on_rank_0(cx, rank, rank->args->json ? print_as_json : print_text, &r);
}

static Status run(Ctx *cx, const Args *args) { return start_job(cx, args, time_runs); }

const Command bench_command = {"bench", "MODEL", "Time whole runs, after a warm-up",
                               JOB_OPTIONS "--iterations --json ", run};
