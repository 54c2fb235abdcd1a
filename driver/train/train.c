/* A step is one run of the differentiated program, which leaves each gradient beside its weight,
 * and then an update of each rank's own tiles. So a step that fails changes nothing. */
#include "driver/train/train.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "driver/inputs.h"
#include "driver/train/trainer.h"
#include "launcher/comm/command_queue.h"
#include "lowering/graph.h"

static const double REPORT_MS = 10e3, CHECKPOINT_MS = 300e3;
/* The next checkpoint waits until training has run this many times as long as the last took. */
static const double TRAINING_PER_CHECKPOINT = 10;
static const double CLIP_EPSILON = 1e-6;

/* What rank 0 has every rank do. A step's update travels with the next call, whatever that is, so
 * that it costs no message of its own. */
typedef struct {
    enum { CALL_TAKE_BATCH, CALL_EVALUATE, CALL_GATHER, CALL_SAVE, CALL_LOAD } kind;
    int weight;    /* To gather. */
    Update update; /* Comes first, unless its step is 0. */
} RankCall;

_Static_assert(sizeof(RankCall) <= MAX_CALL_BYTES, "a call travels inside a command");

Trainer *trainer_new(Arena *a, const TrainOptions *options, const TrainReporter *reporter) {
    Trainer t = {
        .arena = a, .brief = arena_child(a), .cx = a->cx, .options = options, .reporter = reporter};
    return COPY_ARRAY(a, Trainer, &t, 1);
}

/* ---- Before the first step */

/* The compiler has counted one program at a time, and no examples. */
static Status check_memory(const Trainer *t) {
    int64_t limit = t->memory_limit, bytes = 0;
    const Phase *phases[] = {&t->train, &t->eval};
    for (int i = 0; i < COUNT_OF(phases) && phases[i]->session; i++) {
        const NamedTensors *examples = &phases[i]->data.all;
        bytes += executor_program(phases[i]->weights->executor)->peak_bytes +
                 phases[i]->weights->moment_bytes;
        for (int k = 0; k < examples->n; k++) bytes += type_bytes(&examples->at[k].tensor.type);
    }
    if (!limit || bytes <= limit) return STATUS_OK;
    return REFUSE(t->cx, FILE_LOC(t->model_path),
                  "rank %d would need %s with the examples%s, above the memory limit of %s; raise "
                  "that, or use more ranks or less data",
                  t->world->rank, bytes_text(t->arena, (double)bytes),
                  t->eval.session ? " and the copy for --eval" : "",
                  bytes_text(t->arena, (double)limit));
}

static Status find_weights(Ctx *cx, void *trainer) {
    Trainer *t = trainer;
    Phase *phases[] = {&t->train, &t->eval};
    for (int i = 0; i < COUNT_OF(phases) && phases[i]->session; i++) {
        Phase *phase = phases[i];
        const Compiled *compiled = session_compiled(phase->session);
        if (compiled->shape_inputs.n)
            return REFUSE(cx, FILE_LOC(t->model_path),
                          "the values of the input \"%s\" decide shapes, but all batches must "
                          "have the same",
                          compiled->shape_inputs.at[0]);
        TRY(weights_new(t->arena, &t->router, compiled->lowered, session_executor(phase->session),
                        t->options->optimiser, &phase->weights));
    }
    for (int i = 0; t->options->clip_norm && i < t->train.weights->all.n; i++) {
        const Weight *w = &t->train.weights->all.at[i];
        if (w->has_gradient && layout_is_listed(&w->parts[0].layout))
            return REFUSE(
                cx, FILE_LOC(t->model_path),
                "--clip-norm cannot count \"%s\", whose tiles may overlap; choose another split",
                w->name);
    }
    training_state_list(t->arena, &t->state, t->train.weights, t->options->optimiser);
    return check_memory(t);
}

static Status call_ranks(Trainer *t, RankCall call, int64_t runs, const Reply **reply) {
    call.update = t->pending;
    t->pending.step = 0;
    session_submit(t->train.session, (Request){.inputs = t->train.data.batch,
                                               .runs = runs,
                                               .call = &call,
                                               .call_bytes = sizeof call});
    return session_wait(t->train.session, reply);
}

static Status gather_weight(void *trainer, const Weight *w, void *whole) {
    Trainer *t = trainer;
    const Reply *reply;
    t->whole = whole;
    RankCall call = {.kind = CALL_GATHER, .weight = (int)(w - t->train.weights->all.at)};
    return call_ranks(t, call, 0, &reply);
}

static Status write_checkpoint(Trainer *t) {
    const Reply *reply;
    t->state.checkpoint.step = t->step;
    return call_ranks(t, (RankCall){.kind = CALL_SAVE}, 0, &reply);
}

static Status read_checkpoint(Trainer *t) {
    const Reply *reply;
    TRY(call_ranks(t, (RankCall){.kind = CALL_LOAD}, 0, &reply));
    t->step = t->state.checkpoint.step;
    return STATUS_OK;
}

static Status begin(Ctx *cx, Trainer *t) {
    if (t->state.checkpoint.tensors.n == 0)
        return REFUSE(cx, FILE_LOC(t->model_path),
                      "the loss depends on none of the chosen weights");
    bool resumes = t->options->resume && access(t->state.path, F_OK) == 0;
    if (resumes) TRY(read_checkpoint(t));
    t->progress.steps = t->steps_per_epoch * t->options->epochs;
    if (t->step > t->progress.steps)
        return REFUSE(cx, FILE_LOC(t->state.path), "is already past epoch %d; raise --epochs",
                      t->options->epochs);
    if (t->options->warmup >= t->progress.steps)
        ctx_notice(cx, "the run ends after %" PRId64 " steps, within its warm-up",
                   t->progress.steps);
    if (resumes)
        ctx_notice(cx, "resuming after step %" PRId64, t->step);
    else if (t->options->resume)
        ctx_notice(cx, "%s holds no checkpoint yet; starting anew", t->options->checkpoint);
    EACH_ITEM(Parameter, p, &t->parameters) {
        const Weight *w = weights_find(t->train.weights, p->name);
        if (!p->why_left_out && !(w && w->has_gradient))
            p->why_left_out = "the loss has no gradient by it";
    }
    t->reporter->begin(t->arena, session_compiled(t->train.session), t->parameters);
    dataset_shuffle(&t->train.data, (uint64_t)t->options->seed, t->step / t->steps_per_epoch);
    session_set_run_count(t->train.session, (uint64_t)t->step);
    t->reported_step = t->step;
    t->reported_at = t->saved_at = clock_ms();
    return STATUS_OK;
}

/* ---- Steps */

static Status evaluate(Ctx *cx, void *trainer) {
    Trainer *t = trainer;
    const Dataset *data = &t->eval.data;
    Progress progress = {.work = "Evaluating", .unit = "rows", .done = 0, .total = data->rows};
    ctx_progress(cx, progress);
    t->eval_score = (Score){0};
    session_set_run_count(t->eval.session, 0); /* Every epoch is scored with the same noise. */
    session_submit(t->eval.session,
                   (Request){data->batch, .runs = ceil_div(data->rows, data->batch_size)});
    for (int64_t first = 0; first < data->rows; first += data->batch_size) {
        const Reply *reply;
        dataset_take(data, first);
        TRY(session_wait(t->eval.session, &reply));
        objective_score(&t->options->objective, data, &reply->outputs,
                        min_i64(data->batch_size, data->rows - first), &t->eval_score);
        ctx_advance(cx, &progress, data->batch_size);
    }
    return STATUS_OK;
}

/* Only after the update, since a gradient may lie in the batch before. */
static void take_batch(Trainer *t) {
    Dataset *data = &t->train.data;
    int64_t batch = t->step % t->steps_per_epoch;
    if (batch == 0) dataset_shuffle(data, (uint64_t)t->options->seed, t->step / t->steps_per_epoch);
    dataset_take(data, batch * data->batch_size);
}

/* Collective. As PyTorch's clip_grad_norm_ does, it scales all gradients by one factor. */
static Status apply_update(Trainer *t, Update update) {
    const double most = t->options->clip_norm;
    double norm = 0;
    if (most) {
        TRY(weights_gradient_norm(t->train.weights, t->threads, &norm));
        update.gradient_scale *= fmin(1, most / (norm * update.gradient_scale + CLIP_EPSILON));
    }
    weights_update(t->train.weights, &update, t->threads);
    return STATUS_OK;
}

static Status on_call(Ctx *cx, void *trainer, const void *rank_call) {
    Trainer *t = trainer;
    const RankCall *call = rank_call;
    const Weights *weights = t->train.weights;
    if (call->update.step) TRY(apply_update(t, call->update));
    if (call->kind == CALL_TAKE_BATCH) {
        if (t->world->rank == 0) take_batch(t);
        return STATUS_OK;
    }
    if (call->kind == CALL_EVALUATE) {
        TRY(weights_copy(weights, t->eval.weights));
        return session_lead(t->eval.session, &(Leader){evaluate, .user = t});
    }
    if (call->kind == CALL_SAVE) return training_state_save(&t->state);
    if (call->kind == CALL_LOAD) return training_state_load(&t->state);
    if (call->weight < 0 || call->weight >= weights->all.n)
        return world_refuse_damaged(cx, t->world, "command");
    return dist_read(&t->router, &weights->all.at[call->weight].parts[0], t->whole);
}

static Status save_checkpoint(Trainer *t) {
    double start = clock_ms();
    TRY(write_checkpoint(t));
    t->saved_at = clock_ms();
    t->saving_ms = t->saved_at - start;
    t->reported_at += t->saving_ms;
    return STATUS_OK;
}

/* After a failure that the weights have no part in: saves them, unless the checkpoint is current,
 * and adds to the message how to go on. */
static Status rescue(Ctx *cx, Trainer *t) {
    const char *cause = arena_strndup(t->arena, cx->message, strcspn(cx->message, ";"));
    const char *folder = t->options->checkpoint;
    if (!folder) folder = mkdtemp(arena_strdup(t->arena, "meshc-checkpoint-XXXXXX"));
    if (!folder) return STATUS_FAILED;
    t->state.path = checkpoint_in(t->arena, folder);
    bool is_saved = t->options->checkpoint && t->state.checkpoint.step == t->step;
    if (!is_saved && write_checkpoint(t) != STATUS_OK) {
        if (!t->options->checkpoint) rmdir(folder);
        return FAIL(cx, STATUS_FAILED, NO_LOC, "%s", cause);
    }
    return FAIL(cx, STATUS_FAILED, NO_LOC,
                "%s; the training is kept: repeat the command with --checkpoint %s --resume", cause,
                folder);
}

static Status report(Trainer *t, bool ends_epoch) {
    TrainingReport *p = &t->progress;
    const Reply *reply;
    p->step = t->step;
    p->epoch = ceil_div(t->step, t->steps_per_epoch);
    p->step_ms = (clock_ms() - t->reported_at) / (double)(t->step - t->reported_step);
    p->eval = ends_epoch && t->eval.session ? &t->eval_score : NULL;
    if (p->eval && call_ranks(t, (RankCall){CALL_EVALUATE}, 0, &reply) != STATUS_OK)
        return rescue(t->cx, t);
    t->reporter->progress(t->options, p);
    *p = (TrainingReport){.steps = p->steps};
    t->reported_step = t->step;
    t->reported_at = clock_ms();
    return STATUS_OK;
}

/* Of the next step. It rises from 0 during the warm-up, and then decays to 0 at the end. */
static double scheduled_rate(const Trainer *t) {
    const TrainOptions *o = t->options;
    if (t->step < o->warmup) return o->rate * (double)t->step / o->warmup;
    const double done = (double)(t->step - o->warmup) / (double)(t->progress.steps - o->warmup);
    return o->rate * (o->decay == DECAY_LINEAR   ? 1 - done
                      : o->decay == DECAY_COSINE ? (1 + cos(M_PI * done)) / 2
                                                 : 1);
}

static Status take_step(Trainer *t) {
    const TrainOptions *o = t->options;
    const Dataset *data = &t->train.data;
    const Reply *reply;
    Score score = {0};
    TRY(call_ranks(t, (RankCall){CALL_TAKE_BATCH}, 1, &reply));
    objective_score(&o->objective, data, &reply->outputs, data->batch_size, &score);
    if (!isfinite(score.loss))
        return FAIL(t->cx, STATUS_FAILED, NO_LOC,
                    "the loss is not finite at step %" PRId64 "; check the data, or lower --lr",
                    t->step + 1);
    const double rate = scheduled_rate(t);
    t->pending = (Update){.optimiser = o->optimiser,
                          .rate = rate,
                          .step = ++t->step,
                          .gradient_scale = 1 / fmax(score.terms, 1)};
    t->progress.score.loss += score.loss;
    t->progress.score.terms += score.terms;

    const double now = clock_ms(), unsaved = now - t->saved_at;
    const bool ends_epoch = t->step % t->steps_per_epoch == 0;
    const bool reports = ends_epoch || now - t->reported_at > REPORT_MS;
    const bool is_due = (ends_epoch || unsaved > CHECKPOINT_MS) &&
                        unsaved >= TRAINING_PER_CHECKPOINT * t->saving_ms;
    if (t->state.path && (is_due || t->step == t->progress.steps)) TRY(save_checkpoint(t));
    return reports ? report(t, ends_epoch) : STATUS_OK;
}

static Status train(Ctx *cx, void *trainer) {
    Trainer *t = trainer;
    TRY(begin(cx, t));
    Progress progress = {
        .work = "Training", .unit = "steps", .done = t->step, .total = t->progress.steps};
    for (ctx_progress(cx, progress); t->step < progress.total; ctx_advance(cx, &progress, 1))
        TRY(take_step(t));
    const Gatherer gatherer = {.gather = gather_weight, .user = t};
    for (int i = 0; i < t->saved.n; i++)
        if (training_state_export(&t->state, t->parameters, &t->saved.at[i], gatherer) != STATUS_OK)
            return rescue(cx, t);
    return STATUS_OK;
}

/* A loss of the whole batch cannot be had for a part of one, so the batches must come out even. */
static Status load_evaluation(Ctx *cx, void *trainer) {
    Trainer *t = trainer;
    Dataset *data = &t->eval.data;
    TRY(session_load(t->eval.session, &data->batch));
    const Type *loss = &main_body(session_compiled(t->eval.session)->lowered)->results.at[0]->type;
    if (objective_is_by_row(loss, data) || data->rows % data->batch_size == 0) return STATUS_OK;
    const Value *input = model_input(t->eval_model.source, data->all.at[0].name);
    if (input->type.rank > 0 && input->type.dims[0] >= 0)
        return REFUSE(cx, FILE_LOC(data->path),
                      "has %" PRId64 " examples, but the model gives one loss for exactly %" PRId64
                      "; give --eval a multiple of that",
                      data->rows, data->batch_size);
    while (data->rows % data->batch_size) data->batch_size--;
    for (int i = 0; i < data->batch.n; i++)
        data->batch.at[i].tensor.type.dims[0] = data->batch_size;
    return session_load(t->eval.session, &data->batch);
}

Status trainer_run(Trainer *t, const World *w, Session *session, const ExecutorOptions *options,
                   int64_t memory_limit) {
    t->world = w;
    t->threads = options->threads;
    t->memory_limit = memory_limit;
    t->train.session = session;
    if (t->options->eval) {
        if (w->rank == 0) {
            LowerOptions request = *t->eval_model.options;
            request.split = session_compiled(session)->placement.split;
            const IntVec shares = session_compiled(session)->placement.shares;
            request.shares = (IntVec){COPY_ARRAY(t->arena, int, shares.at, shares.n), shares.n};
            t->eval_model.options = COPY_ARRAY(t->arena, LowerOptions, &request, 1);
        }
        t->eval.session = session_new(t->arena, w, &t->eval_model, options);
        TRY(session_lead(t->eval.session, &(Leader){load_evaluation, .user = t}));
    }
    TRY(router_open(t->arena, w, &t->router));
    TRY(world_together(t->cx, w, find_weights, t));
    return session_lead(session, &(Leader){.body = train, .on_call = on_call, .user = t});
}
