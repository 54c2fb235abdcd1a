#include "driver/tune/tune.h"

#include <math.h>
#include <stdio.h>

#include "base/files/lock.h"
#include "base/files/out_file.h"
#include "cli/output/report.h"
#include "cli/start.h"
#include "driver/tune/trial.h"
#include "formats/size_list.h"
#include "formats/tuning.h"

typedef struct {
    const Args *args;
    TuneOptions options;
    GemmProblems problems;
    GemmTuning given, winners;
    double log_gain; /* Summed over the winners. */
} Tuner;

static Status list_sizes(Ctx *cx, Tuner *t) {
    const Args *args = t->args;
    StringVec specs = args->specs;
    int mode = args->compile_mode ? mode_from_name(args->compile_mode) : MODE_STATIC;
    if (mode < 0)
        return USAGE(cx, "--compile %s: expected static, partially-dynamic or fully-dynamic",
                     args->compile_mode);
    if (!specs.n) PUSH(&cx->arena, &specs, spec_name(SPEC_MK_KN));
    GemmProblems sizes = {0};
    TRY(size_list_read(&cx->arena, args->sizes, &(GemmProblem){.mode = (GemmMode)mode}, &sizes));
    for (int i = 0; i < sizes.n * specs.n; i++) {
        int spec = spec_from_name(specs.at[i % specs.n]);
        if (spec < 0)
            return USAGE(cx, "--spec %s: expected mk,kn or km,kn or mk,nk", specs.at[i % specs.n]);
        GemmProblem p = sizes.at[i / specs.n];
        p.spec = (GemmSpec)spec;
        problems_add(&cx->arena, &t->problems, &p);
    }
    return STATUS_OK;
}

static Status list_configs(Ctx *cx, Tuner *t) {
    TRY(tuning_read(&cx->arena, t->args->configs, &t->given));
    for (int i = 0; i < t->given.configs.n; i++)
        problems_add(&cx->arena, &t->problems, &t->given.configs.at[i].problem);
    return STATUS_OK;
}

static Status list_model(Ctx *cx, Tuner *t) {
    Model model;
    NamedTensors inputs;
    TRY(start_alone(cx, t->args, &model, &inputs));
    LowerOptions request = *model.options;
    request.threads = rank_threads(&request, 0);
    TRY(model_set_request(&cx->arena, &model, request));
    t->options.threads = request.threads;
    TRY(tune_model_problems(cx, &model, &inputs, &t->problems));
    if (t->problems.n) return STATUS_OK;
    return REFUSE(cx, FILE_LOC(t->args->operand), "has no f32 matrix product to tune");
}

static Status list_problems(Ctx *cx, Tuner *t) {
    const Args *args = t->args;
    if (!!args->operand + !!args->sizes + !!args->configs != 1)
        return USAGE(cx, "give one of MODEL, --sizes FILE and --configs DIR");
    if (args->iterations > MAX_SAMPLES)
        return USAGE(cx, "--iterations %d: expected at most %d", args->iterations, MAX_SAMPLES);
    return args->sizes     ? list_sizes(cx, t)
           : args->configs ? list_configs(cx, t)
                           : list_model(cx, t);
}

static void print_report(const TuneReport *r) {
    const GemmConfig *config = &r->best.config;
    printf("%.1f GFLOP/s with %s", r->best.gflops, gemm_strategy_name(config->strategy));
    for (const GemmLevel *l = config->levels; l < config->levels + config->n_levels; l++)
        printf(" %d,%d,%d", (int)l->sizes[GEMM_M], (int)l->sizes[GEMM_N], (int)l->sizes[GEMM_K]);
    printf(" (untuned %.1f; %d tried)\n", r->untuned_gflops, r->n_candidates);
    for (GemmStrategy i = 0; r->n_candidates > 1 && i < GEMM_STRATEGIES; i++)
        if (r->by_strategy[i] > 0)
            printf("    %-28s %6.1f\n", gemm_strategy_name(i), r->by_strategy[i]);
}

/* Everything is saved before the next problem starts, so an interruption loses only that one. */
static Status tune_one(Ctx *cx, Tuner *t, int index) {
    const Args *args = t->args;
    const GemmProblem *p = &t->problems.at[index];
    Arena *scratch = &cx->scratch;
    TuneReport report;
    TRY(args->configs ? tune_replay(cx, p, &t->given, &t->options, &report)
                      : tune_search(cx, p, &t->options, &report));
    PUSH(&cx->arena, &t->winners.configs, report.best);
    t->log_gain += log(report.best.gflops / report.untuned_gflops);
    if (args->save_dir) {
        TRY(tuning_save(scratch, args->save_dir, &report.best, !args->configs));
        TRY(tuning_save_results(scratch, args->save_dir, &t->winners, args->configs != NULL));
    }
    printf("[%d/%d] %s %s %s%s: ", index + 1, t->problems.n, problem_sizes_text(scratch, p),
           spec_name(p->spec), mode_name(p->mode), p->packed ? ", weights packed" : "");
    print_report(&report);
    TRY(flush_output(cx));
    if (args->object_dir) TRY(tune_write_object(scratch, args->object_dir, &report.best));
    arena_reset(scratch);
    return STATUS_OK;
}

static Status take_folder(Arena *a, const char *folder, const char *option) {
    TRY(make_folders(a, folder));
    return lock_folder(a, folder, option);
}

static Status run(Ctx *cx, const Args *args) {
    Tuner t = {args, {args->lowering.threads ? args->lowering.threads : 1, args->iterations}};
    TRY(list_problems(cx, &t));
    if (args->save_dir) TRY(take_folder(&cx->arena, args->save_dir, "--save-dir"));
    if (args->object_dir) TRY(take_folder(&cx->arena, args->object_dir, "--object-dir"));
    Progress progress = {
        .work = "Tuning", .unit = "steps", .done = 0, .total = (int64_t)t.problems.n * TUNE_STEPS};
    t.options.progress = &progress;
    ctx_progress(cx, progress);
    for (int i = 0; i < t.problems.n; i++) {
        TRY(tune_one(cx, &t, i));
        progress.done = (int64_t)(i + 1) * TUNE_STEPS;
        ctx_progress(cx, progress);
    }
    printf("%.2f times the untuned speed (geometric mean), on %d thread%s with the %s kernel\n",
           exp(t.log_gain / t.problems.n), t.options.threads, t.options.threads > 1 ? "s" : "",
           gemm_kernel()->name);
    if (!args->save_dir && !args->configs && !args->object_dir)
        ctx_notice(cx, "nothing was saved; --save-dir DIR keeps the winners for --tuning DIR");
    return STATUS_OK;
}

DEFINE_COMMAND(tune, .operand = "[MODEL]",
               .summary = "Find the fastest settings of matrix products on this machine",
               .options = "--sizes --configs --save-dir --object-dir --spec --compile "
                          "--iterations " LOWERING_OPTIONS);
