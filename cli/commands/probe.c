#include "driver/probe/probe.h"

#include <stdio.h>

#include "base/files/out_file.h"
#include "cli/output/report.h"
#include "cli/start.h"

typedef struct {
    const Rank *rank;
    RankFigures *all; /* On rank 0. */
} Report;

static Status check_target(Ctx *cx, void *report) {
    const Rank *r = ((const Report *)report)->rank;
    return r->world.rank == 0 && r->args->plan ? out_file_try(&cx->arena, r->args->plan)
                                               : STATUS_OK;
}

static Status write_config(Ctx *cx, void *report) {
    const Report *r = report;
    if (r->rank->world.rank != 0) return STATUS_OK;
    const char *text = probe_config_text(&cx->arena, r->rank->found, r->all);
    if (r->rank->args->plan)
        return write_whole_file(&cx->arena, r->rank->args->plan, text, strlen(text));
    fputs(text, stdout);
    return STATUS_OK;
}

static Status measure(Ctx *cx, Rank *rank) {
    const World *w = &rank->world;
    const int rounds = rank->args->iterations ? rank->args->iterations : DEFAULT_PROBE_ROUNDS;
    Progress progress = {
        .work = "Measuring", .unit = "steps", .total = (int64_t)rounds * PROBE_STEPS_PER_ROUND};
    const Probe probe = {.world = w, .share = rank->share, .rounds = rounds, .progress = &progress};
    Report report = {rank, NEW_ARRAY(&cx->arena, RankFigures, w->rank == 0 ? w->size : 0)};
    RankFigures own = {0};
    TRY(world_together(cx, w, check_target, &report));
    if (w->rank != 0) cx->on_progress = NULL;
    ctx_progress(cx, progress);
    TRY(probe_speeds(cx, &probe, &own));
    TRY(probe_links(cx, &probe, &own));
    TRY(world_gather(cx, w, &own, sizeof own, report.all));
    return world_together(cx, w, write_config, &report);
}

static Status run(Ctx *cx, const Args *args) {
    if (args->iterations > MAX_PROBE_ROUNDS)
        return USAGE(cx, "--iterations %d: expected at most %d", args->iterations,
                     MAX_PROBE_ROUNDS);
    return start_job(cx, args, (JobSteps){.on_every_rank = measure, .without_model = true});
}

static void explain_rounds(void) {
    printf("\nHere --iterations is how often each figure is measured (default: %d).\n"
           "Without -o, the configuration goes to standard output.\n",
           DEFAULT_PROBE_ROUNDS);
}

DEFINE_COMMAND(probe, .summary = "Measure a job's hosts and links, and write a mesh configuration",
               .options = "-o --iterations -n --threads --hostfile --ranks-per-host --mpirun-args "
                          "--peer-timeout ",
               .more_help = explain_rounds);
