#include <inttypes.h>
#include <stdio.h>
#include <sys/resource.h>

#include "cli/output/summary.h"
#include "cli/start.h"
#include "driver/batches/folder.h"
#include "driver/batches/run.h"
#include "driver/outputs.h"
#include "launcher/process/lifeline.h"

typedef struct {
    Rank *rank;
    InputSources sources;
    bool is_tiled; /* The hooks below deal with the files. */
    FileInputs files;
    Statistics *statistics;
} SingleRun;

static Status open_inputs(Ctx *cx, Rank *r) {
    SingleRun *s = r->user;
    const Args *args = r->args;
    TRY(inputs_gather_tiled(&cx->arena, &r->model, &s->sources, &r->inputs, &s->files));
    s->is_tiled = r->model.options->files.mode == TILING_ON;
    return args->output_dir ? work_guard(&cx->arena, args->output_dir, args->restart) : STATUS_OK;
}

static Status read_own_tiles(void *single_run, const FileRun *run) {
    const SingleRun *s = single_run;
    return file_inputs_read(&s->files, &s->rank->world, run, (RowRange){0});
}

static Status write_own_tiles(void *single_run, const FileRun *run) {
    SingleRun *s = single_run;
    const World *w = &s->rank->world;
    const char *folder = s->rank->args->output_dir;
    if (folder) return outputs_write(run->arena, w, folder, run->outputs, run->tiles);
    return statistics_gather(&run->arena->cx->arena, w, run, INT64_MAX, &s->statistics);
}

static Status lead_once(Ctx *cx, void *single_run) {
    const SingleRun *s = single_run;
    const Rank *r = s->rank;
    const char *folder = r->args->output_dir;
    const Reply *reply;
    session_submit(r->session, (Request){r->inputs, .runs = 1, .records = r->args->trace != NULL});
    TRY(session_wait(r->session, &reply));
    NamedTensors outputs;
    TRY(session_gather_state(r->session, &cx->arena, &outputs));
    for (int i = 0; i < reply->outputs.n; i++) PUSH(&cx->arena, &outputs, reply->outputs.at[i]);
    if (folder && !s->is_tiled)
        TRY(outputs_write(&cx->arena, &(World){.size = 1}, folder, &outputs, (FileTiles){0}));
    if (folder && r->args->restart) TRY(work_discard(&cx->arena, folder));
    if (!folder) {
        Summary summary = {&cx->arena};
        summary_add(&summary, &outputs, s->statistics);
        summary_print(&summary);
    }
    return write_trace_if_asked(cx, r, &reply->record);
}

static Status share_inputs(Ctx *cx, Rank *r) {
    SingleRun *s = r->user;
    s->rank = r;
    TRY(world_share(cx, &r->world, &s->is_tiled, sizeof s->is_tiled));
    return file_inputs_share(&cx->arena, &r->world, &s->files, true, &r->model);
}

static Status run_once(Ctx *cx, Rank *r) {
    (void)cx;
    SingleRun *s = r->user;
    const FileHooks hooks = {.read = read_own_tiles, .write = write_own_tiles, .user = s};
    return session_lead(
        r->session, &(Leader){.body = lead_once, .user = s, .files = s->is_tiled ? &hooks : NULL});
}

static Status run_single(Ctx *cx, const Args *args) {
    SingleRun s = {.sources = args->inputs};
    Args job = *args;
    job.inputs = (InputSources){0}; /* They are not to be read whole. */
    return start_job(cx, &job,
                     (JobSteps){.adapt = open_inputs,
                                .prepare = share_inputs,
                                .on_every_rank = run_once,
                                .loads = true,
                                .user = &s});
}

typedef struct {
    BatchRun *run;
    bool summarises;
    Summary summary;
    BatchReport report;
} DataSet;

static void summarise(void *summary, const NamedTensors *outputs, const Statistics *statistics) {
    summary_add(summary, outputs, statistics);
}

static Status open_data_set(Ctx *cx, Rank *r) {
    (void)cx;
    return batch_run_open(((DataSet *)r->user)->run, &r->model, r->found, &r->inputs);
}

static Status share_data_set(Ctx *cx, Rank *r) {
    (void)cx;
    return batch_run_share(((DataSet *)r->user)->run, &r->world, &r->model);
}

static void print_report(Ctx *cx, const DataSet *d) {
    const BatchReport *r = &d->report;
    Summary state = {&cx->arena};
    if (d->summarises) summary_add(&state, &r->state, NULL);
    summary_print(&d->summary);
    summary_print(&state);
    printf("%" PRId64 " row%s", r->rows, r->rows == 1 ? "" : "s");
    if (r->rows) {
        double rate = (double)r->rows / r->seconds;
        printf(" in %" PRId64 " batch%s and %.3f s: %.*f rows/s", r->batches,
               r->batches == 1 ? "" : "es", r->seconds, rate < 1000 ? 2 : 0, rate);
    }
    if (r->kept_rows) printf(", after %" PRId64 " from an earlier run", r->kept_rows);
    putchar('\n');
}

static Status run_batches(Ctx *cx, Rank *r) {
    DataSet *d = r->user;
    TRY(batch_run_all(d->run, &r->world, r->session, &r->options, &d->report));
    if (r->world.rank == 0) print_report(cx, d);
    return STATUS_OK;
}

static Status run_data_set(Ctx *cx, const Args *args) {
    const char *clash = args->trace             ? "--trace"
                        : args->inputs.random   ? "--random-inputs"
                        : args->lowering.grad.n ? "--grad"
                                                : NULL;
    if (clash) return USAGE(cx, "%s is for one batch; leave out --batch-size and --rows", clash);
    if (args->resume && !args->output_dir) return USAGE(cx, "--resume needs --output-dir DIR");
    if (args->min_ranks && !args->output_dir)
        return USAGE(cx, "--min-ranks needs --output-dir DIR, where finished batches are kept");
    if (args->resume && args->lowering.carry.n)
        return USAGE(cx, "--resume cannot restore the state of --carry; leave one out");
    if (args->per_batch && args->lowering.carry.n)
        return USAGE(
            cx, "--per-batch runs each batch by itself, and --carry joins them; leave one out");
    DataSet d = {.summarises = !args->output_dir, .summary = {&cx->arena}};
    BatchRequest request = {.inputs = args->inputs,
                            .rows = args->rows,
                            .batch_size = args->batch_size,
                            .per_batch = args->per_batch};
    const bool resumes = args->resume || lifeline_facts(&cx->arena).has_begun;
    EarlierWork earlier = resumes         ? EARLIER_RESUMED
                          : args->restart ? EARLIER_DISCARDED
                                          : EARLIER_REFUSED;
    d.run = batch_run_new(&cx->arena, &(BatchOptions){.request = request,
                                                      .folder = args->output_dir,
                                                      .earlier = earlier,
                                                      .on_any_ranks = args->min_ranks > 0,
                                                      .observe = d.summarises ? summarise : NULL,
                                                      .user = &d.summary});
    Args job = *args;
    job.inputs = (InputSources){0}; /* They are not to be read whole. */
    return start_job(cx, &job,
                     (JobSteps){.adapt = open_data_set,
                                .prepare = share_data_set,
                                .on_every_rank = run_batches,
                                .loads = true,
                                .overlaps = true,
                                .user = &d});
}

/* Each input's file stays open, and over a data set each output's too. */
static void allow_many_open_files(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
}

static Status run(Ctx *cx, const Args *args) {
    allow_many_open_files();
    if (args->restart && args->resume)
        return USAGE(cx, "--resume keeps earlier work, and --restart discards it; leave one out");
    if (args->restart && !args->output_dir) return USAGE(cx, "--restart needs --output-dir DIR");
    if (args->batch_size || args->rows.given) return run_data_set(cx, args);
    if (args->resume) return USAGE(cx, "--resume needs --batch-size N");
    if (args->per_batch) return USAGE(cx, "--per-batch needs --batch-size N or --rows A:B");
    return run_single(cx, args);
}

DEFINE_COMMAND(
    run, .operand = "MODEL", .summary = "Run a model once, or over a data set in batches",
    .options = JOB_OPTIONS
    "--carry --output-dir --trace --batch-size --rows --per-batch --resume --restart --min-ranks ");
