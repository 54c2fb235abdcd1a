#include "driver/batches/run.h"

#include <inttypes.h>

#include "base/clock.h"
#include "driver/batches/folder.h"
#include "driver/batches/settings.h"
#include "driver/batches/tiles.h"
#include "launcher/process/lifeline.h"

struct BatchRun {
    Arena *arena;
    BatchOptions options;
    const Model *model;
    Batching batching;
    Batches *batches;
    BatchFiles *files; /* NULL without a folder. */
    BatchTiles *tiles; /* NULL unless the batching `is_tiled`. */
    NamedTensors trimmed, state;
    BatchReport report;
    const MeshConfig *found;

    Session *session;
    const ExecutorOptions *executor_options;
    int64_t kept, offered, finished; /* Counts of batches, from the first. */
    bool unconfirmed;                /* A batch that was kept has come out differently. */
    double start_ms;
    Progress progress;
};

BatchRun *batch_run_new(Arena *a, const BatchOptions *options) {
    BatchRun *run = NEW(a, BatchRun);
    run->arena = a;
    run->options = *options;
    return run;
}

/* A run that is resumed goes on as its journal began, on however many ranks. */
static bool takes_tiles(const BatchRun *run) {
    const BatchOptions *o = &run->options;
    const bool resumes = o->folder && o->earlier == EARLIER_RESUMED;
    const int version = resumes ? work_journal_version(run->arena, o->folder) : 0;
    if (version) return version == JOURNAL_TILED && run->batching.rows > 0;
    return may_tile_files(run->model) && batching_is_large(&run->batching);
}

Status batch_run_open(BatchRun *run, Model *m, const MeshConfig *found,
                      NamedTensors *first_inputs) {
    Arena *a = run->arena;
    const BatchOptions *o = &run->options;
    Batching *batching = &run->batching;
    run->model = m;
    run->found = found;
    TRY(batching_choose(a->cx, m, &o->request, batching));
    if (takes_tiles(run)) TRY(batching_use_tiles(a, batching, m));
    for (int i = 0; i < batching->outputs.n; i++) PUSH(a, &run->trimmed, batching->outputs.at[i]);
    TRY(batches_open(a, batching, &run->batches));
    Batch *first = NULL;
    TRY(batches_take(run->batches, 0, &first));
    first->taken = false;
    *first_inputs = first->inputs;
    return o->folder ? batch_files_open(a, o->folder, batching, o->earlier, &run->files)
                     : STATUS_OK;
}

Status batch_run_share(BatchRun *run, const World *w, Model *m) {
    return file_inputs_share(run->arena, w, &run->batching.files, false, m);
}

static Status start(Ctx *cx, void *batch_run) {
    BatchRun *run = batch_run;
    if (!run->model) return STATUS_OK; /* This is not rank 0. */
    if (run->files) {
        Settings settings;
        TRY(list_settings(run->arena, run->model, session_compiled(run->session), run->found,
                          run->executor_options, &run->batching, &settings));
        if (run->options.on_any_ranks) allow_other_ranks(run->arena, &settings);
        TRY(batch_files_start(run->files, &settings, run->batches, &run->kept));
        lifeline_tell(WORK_BEGUN);
    }
    run->finished = run->kept;
    run->offered = run->kept - (run->files && batch_files_need_confirming(run->files));
    session_set_run_count(run->session, (uint64_t)run->offered);
    int64_t left = run->batching.rows - rows_before_batch(&run->batching, run->kept);
    run->progress = (Progress){"Running", "rows", 0, left};
    ctx_progress(cx, run->progress);
    run->start_ms = clock_ms();
    return STATUS_OK;
}

static Status submit_batch(Ctx *cx, void *batch_run) {
    (void)cx;
    BatchRun *run = batch_run;
    Batch *batch = NULL;
    TRY(batches_take(run->batches, run->offered, &batch));
    run->offered++;
    session_submit(
        run->session,
        (Request){.inputs = batch->inputs, .tag = batch, .runs = 1, .batch = batch->index});
    return STATUS_OK;
}

/* Sets `trimmed`. */
static void drop_padding(const BatchRun *run, const NamedTensors *outputs, int64_t rows) {
    for (int i = 0; i < run->trimmed.n; i++) {
        run->trimmed.at[i].tensor = outputs->at[i].tensor;
        run->trimmed.at[i].tensor.type.dims[0] = rows;
    }
}

/* A state that grows can take other outputs along. */
static Status check_shapes(const BatchRun *run, const Batch *batch, const NamedTensors *outputs) {
    for (int i = 0; i < run->trimmed.n; i++) {
        const Type *first = &run->batching.outputs.at[i].tensor.type,
                   *now = &outputs->at[i].tensor.type;
        Type expected = with_rows(*first, batch->inputs.at[0].tensor.type.dims[0]);
        if (!same_type(now, &expected))
            return FAIL(run->arena->cx, STATUS_FAILED, FILE_LOC(run->model->source->path),
                        "the output \"%s\" was %s and is now %s, so its batches cannot be joined",
                        outputs->at[i].name, type_text(run->arena, first),
                        type_text(run->arena, now));
    }
    return STATUS_OK;
}

static Status accept_batch(BatchRun *run, const Reply *reply) {
    Batch *batch = reply->tag;
    const NamedTensors *outputs = &reply->outputs;
    TRY(reply->status);
    TRY(check_shapes(run, batch, outputs));
    int64_t rows = rows_of_batch(&run->batching, batch->index);
    drop_padding(run, outputs, rows);
    batch->taken = false;
    if (run->tiles) batch->sums = batch_tiles_sums(run->tiles);
    if (batch->index < run->kept) {
        Status status = batch_files_confirm(run->files, batch, &run->trimmed);
        run->unconfirmed = status != STATUS_OK;
        return status;
    }
    if (run->files) TRY(batch_files_append(run->files, batch, &run->trimmed));
    if (run->options.observe)
        run->options.observe(run->options.user, &run->trimmed,
                             run->tiles ? batch_tiles_statistics(run->tiles) : NULL);
    run->finished++;
    lifeline_tell(WORK_ADVANCED);
    ctx_advance(run->arena->cx, &run->progress, rows);
    return STATUS_OK;
}

/* A batch that cannot be read ends the run, once those before it have come out. */
static Status run_batches(Ctx *cx, void *batch_run) {
    BatchRun *run = batch_run;
    const char *read_error = NULL;
    for (;;) {
        bool has_more = !read_error && run->offered < batch_count(&run->batching);
        if (!has_more && session_is_idle(run->session))
            return read_error ? FAIL(cx, STATUS_FAILED, NO_LOC, "%s", read_error) : STATUS_OK;
        if (has_more && session_has_room(run->session) &&
            ctx_guard(cx, submit_batch, run) != STATUS_OK)
            read_error = arena_strdup(run->arena, cx->message);
        const Reply *reply;
        TRY(session_poll(run->session, &reply));
        if (reply) TRY(accept_batch(run, reply));
    }
}

static Status finish(Ctx *cx, void *batch_run) {
    (void)cx;
    BatchRun *run = batch_run;
    TRY(session_gather_state(run->session, run->arena, &run->state));
    if (run->batching.rows == 0 && run->options.observe) {
        drop_padding(run, &run->batching.outputs, 0);
        run->options.observe(run->options.user, &run->trimmed, NULL);
    }
    return run->files ? batch_files_publish(run->files, &run->state) : STATUS_OK;
}

/* Keeps what is finished, and adds to the message where the run stopped. */
static Status explain_failure(Ctx *cx, const BatchRun *run) {
    Text text = {.arena = run->arena};
    text_put(&text, cx->message);
    if (run->finished < batch_count(&run->batching))
        text_printf(&text, "; the run stopped at %s",
                    batch_rows_text(run->arena, &run->batching, run->finished));
    if (run->files && run->finished && !run->batching.carried.n) {
        batch_files_sync(run->files);
        text_printf(&text, "; --resume keeps the %" PRId64 " that are finished",
                    rows_before_batch(&run->batching, run->finished));
    }
    return FAIL(cx, STATUS_FAILED, NO_LOC, "%s", text.data);
}

static Status lead(Ctx *cx, void *batch_run) {
    BatchRun *run = batch_run;
    Status status = ctx_guard(cx, run_batches, run);
    ctx_finish(cx, run->progress);
    if (status == STATUS_OK) status = ctx_guard(cx, finish, run);
    if (status != STATUS_OK) return run->unconfirmed ? status : explain_failure(cx, run);
    run->report = (BatchReport){.rows = run->progress.done,
                                .batches = run->finished - run->kept,
                                .kept_rows = rows_before_batch(&run->batching, run->kept),
                                .seconds = (clock_ms() - run->start_ms) / 1e3,
                                .state = run->state};
    return STATUS_OK;
}

Status batch_run_all(BatchRun *run, const World *w, Session *s, const ExecutorOptions *options,
                     BatchReport *out) {
    run->session = s;
    run->executor_options = options;
    TRY(world_together(run->arena->cx, w, start, run));
    TRY(batch_tiles_open(run->arena, w, &run->batching, run->files, run->kept, &run->tiles));
    TRY(session_lead(s, &(Leader){.body = lead,
                                  .user = run,
                                  .overlaps = true,
                                  .files = run->tiles ? batch_tiles_hooks(run->tiles) : NULL}));
    *out = run->report;
    return STATUS_OK;
}
