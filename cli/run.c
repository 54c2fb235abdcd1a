#include <inttypes.h>
#include <stdio.h>

#include "cli/start.h"
#include "cli/summary.h"
#include "driver/batches/run.h"
#include "driver/outputs.h"

typedef struct {
    const Rank *rank;
    NamedTensors outputs; /* At first just the carried ones. */
} Delivery;

static Status deliver(Ctx *cx, void *delivery) {
    const Rank *r = ((Delivery *)delivery)->rank;
    NamedTensors *outputs = &((Delivery *)delivery)->outputs;
    const NamedTensors *others = session_outputs(r->session);
    for (int i = 0; i < others->n; i++) PUSH(&cx->arena, outputs, others->at[i]);
    if (r->args->output_dir) return outputs_write(&cx->arena, r->args->output_dir, outputs);
    Summary summary = {&cx->arena};
    summary_add(&summary, outputs);
    summary_print(&summary);
    return STATUS_OK;
}

static Status run_once(Ctx *cx, Rank *r) {
    Record record;
    TRY(r->args->trace ? session_run_recorded(r->session, &record) : session_run(r->session));
    Delivery delivery = {r};
    TRY(session_gather_state(r->session, &cx->arena, &delivery.outputs));
    TRY(on_rank_0(cx, r, deliver, &delivery));
    return write_trace_if_asked(cx, r, &record);
}

typedef struct {
    BatchRun *run;
    bool summarises;
    Summary summary;
    BatchReport report;
} DataSet;

static void summarise(void *summary, const NamedTensors *outputs) { summary_add(summary, outputs); }

static Status open_data_set(Ctx *cx, Rank *r) {
    (void)cx;
    return batch_run_open(((DataSet *)r->user)->run, &r->model, &r->inputs);
}

static Status print_report(Ctx *cx, void *data_set) {
    const DataSet *d = data_set;
    const BatchReport *r = &d->report;
    Summary state = {&cx->arena};
    if (d->summarises) summary_add(&state, &r->state);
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
    return STATUS_OK;
}

static Status run_batches(Ctx *cx, Rank *r) {
    DataSet *d = r->user;
    TRY(batch_run_all(d->run, &r->world, r->session, &r->options, &d->report));
    return on_rank_0(cx, r, print_report, d);
}

static Status run_data_set(Ctx *cx, const Args *args) {
    const char *clash = args->trace             ? "--trace"
                        : args->inputs.random   ? "--random-inputs"
                        : args->lowering.grad.n ? "--grad"
                                                : NULL;
    if (clash) return USAGE(cx, "%s is for one batch; leave out --batch-size and --rows", clash);
    if (args->resume && !args->output_dir) return USAGE(cx, "--resume needs --output-dir DIR");
    if (args->resume && args->lowering.carry.n)
        return USAGE(cx, "--resume cannot restore the state of --carry; leave one out");
    DataSet d = {.summarises = !args->output_dir, .summary = {&cx->arena}};
    d.run = batch_run_new(&cx->arena, &(BatchOptions){.inputs = args->inputs,
                                                      .rows = args->rows,
                                                      .batch_size = args->batch_size,
                                                      .folder = args->output_dir,
                                                      .resume = args->resume,
                                                      .observe = d.summarises ? summarise : NULL,
                                                      .user = &d.summary});
    Args job = *args;
    job.inputs = (InputSources){0}; /* They are not to be read whole. */
    return start_adapted_job(cx, &job, open_data_set, run_batches, &d);
}

static Status run(Ctx *cx, const Args *args) {
    if (args->batch_size || args->rows.given) return run_data_set(cx, args);
    if (args->resume) return USAGE(cx, "--resume needs --batch-size N");
    return start_job(cx, args, run_once);
}

const Command run_command = {
    "run", "MODEL", "Run a model once, or over a data set in batches",
    JOB_OPTIONS "--carry --output-dir --trace --batch-size --rows --resume ", run};
