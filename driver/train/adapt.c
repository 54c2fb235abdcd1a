/* Before the model is compiled for training: checks the files that will be written, reads the
 * examples, chooses the weights and attaches the loss. */
#include <inttypes.h>
#include <unistd.h>

#include "base/files/lock.h"
#include "base/files/out_file.h"
#include "base/files/overwrite.h"
#include "driver/inputs.h"
#include "driver/train/trainer.h"
#include "formats/onnx/onnx_save.h"

enum { DEFAULT_BATCH_SIZE = 32 };

/* tuned.onnx and head.onnx give tuned.head.onnx. */
static const char *path_beside(Arena *a, const char *output, const char *appended) {
    const char *dot = strrchr(basename(output), '.');
    const int stem = (int)(dot ? (size_t)(dot - output) : strlen(output));
    return arena_printf(a, "%.*s.%s", stem, output, basename(appended));
}

static Status check_target(Trainer *t, SavedModel *saved) {
    TRY(onnx_check_target(t->arena, &saved->from, saved->to));
    EACH_ITEM(SavedModel, other, &t->saved) {
        if (other != saved && same_text(other->to, saved->to))
            return FAIL(t->cx, STATUS_USAGE, NO_LOC,
                        "two graphs of --then would be saved as %s; rename one", saved->to);
    }
    return lock_file(t->arena, saved->to, "-o");
}

static Status check_files(Trainer *t, const Model *model) {
    const TrainOptions *o = t->options;
    t->model_path = model->plan.description ? model->plan.file->path : model->source->path;
    if (!model->onnx.model)
        return REFUSE(t->cx, FILE_LOC(t->model_path),
                      "is no ONNX model, which is all that `train` can save; `run --grad` gives "
                      "the gradients of any program");
    t->model_path = model->onnx.model->path;
    PUSH(t->arena, &t->saved, (SavedModel){.from = model->onnx, .to = o->output});
    for (int i = 0; i < model->appended.n; i++) {
        const OnnxFiles *head = &model->appended.at[i];
        const char *to = path_beside(t->arena, o->output, head->model->path);
        PUSH(t->arena, &t->saved, (SavedModel){.from = *head, .to = to});
        ctx_notice(t->cx, "the trained %s goes to %s; give that to --then", head->model->path, to);
    }
    if (o->checkpoint) {
        TRY(make_folders(t->arena, o->checkpoint));
        TRY(lock_folder(t->arena, o->checkpoint, "--checkpoint"));
        t->state.path = checkpoint_in(t->arena, o->checkpoint);
        TRY(overwrite_note_read(t->cx, t->state.path, "the checkpoint"));
        TRY(overwrite_check_result(t->cx, t->state.path, "--checkpoint"));
    }
    for (int i = 0; i < t->saved.n; i++) TRY(check_target(t, &t->saved.at[i]));
    if (!t->state.path || o->resume || access(t->state.path, F_OK) != 0) return STATUS_OK;
    return REFUSE(t->cx, FILE_LOC(t->state.path),
                  "is there already; go on from it with --resume, or name another folder");
}

static Status set_up_phase(Trainer *t, Phase *phase, const char *path, StringVec trained,
                           Model *model) {
    const TrainOptions *o = t->options;
    TRY(dataset_read(t->arena, model->source, path, o->objective.labels,
                     o->batch_size ? o->batch_size : DEFAULT_BATCH_SIZE, &phase->data));
    TRY(objective_check_labels(t->cx, &o->objective, &phase->data));
    LowerOptions request = *model->options;
    request.gradient_use = phase == &t->train ? GRADIENTS_KEPT : GRADIENTS_SKIPPED;
    request.moments = state_parts(o->optimiser) - 1;
    request.grad = trained;
    request.loss = NULL;
    TRY(model_set_request(t->arena, model, request));
    model->is_edited = true;
    return objective_attach(&o->objective, model->source, phase == &t->eval);
}

static void add_setting(Trainer *t, const char *key, const char *value) {
    PUSH(t->arena, &t->state.checkpoint.settings, (Setting){key, value});
}

Status trainer_adapt(Trainer *t, Model *model, NamedTensors *inputs) {
    const TrainOptions *o = t->options;
    TRY(check_files(t, model));
    if (o->objective.kind == LOSS_OUTPUT && o->objective.labels &&
        !model_input(model->source, o->objective.labels))
        return FAIL(t->cx, STATUS_USAGE, NO_LOC,
                    "--loss %s reads no --labels %s; leave that out, or use cross-entropy or mse",
                    o->objective.output, o->objective.labels);
    TRY(dataset_override_defaults(t->brief, model->source, o->data));
    arena_reset(t->brief);
    NamedTensors savable = {0};
    EACH_ITEM(const SavedModel, file, &t->saved)
        for (int i = 0; i < file->from.initializers.n; i++)
            PUSH(t->brief, &savable, file->from.initializers.at[i]);
    TRY(choose_trainable(model->source, savable, o->train, o->freeze, &t->parameters));
    StringVec trained = model->options->grad;
    EACH_ITEM(const Parameter, p, &t->parameters)
        if (!p->why_left_out) PUSH(t->arena, &trained, p->name);
    TRY(hash_untrained(model->source, trained, &t->state.checkpoint.untrained));
    t->eval_model = *model;
    if (o->eval) t->eval_model.source = module_clone(t->arena, model->source);
    TRY(set_up_phase(t, &t->train, o->data, trained, model));
    if (o->eval) TRY(set_up_phase(t, &t->eval, o->eval, trained, &t->eval_model));
    const Dataset *data = &t->train.data;
    if (data->batch_size < o->batch_size)
        ctx_notice(t->cx, "%s has only %" PRId64 " examples, so each batch holds them all", o->data,
                   data->rows);
    *inputs = data->batch;
    t->steps_per_epoch = data->rows / data->batch_size;
    add_setting(t, "optimizer", o->optimiser == OPTIMISER_SGD ? "sgd" : "adamw");
    add_setting(t, "batch-size", arena_printf(t->arena, "%" PRId64, data->batch_size));
    add_setting(t, "seed", arena_printf(t->arena, "%" PRId64, o->seed));
    add_setting(t, "data-hash", arena_printf(t->arena, "%016" PRIx64, dataset_hash(data)));
    return STATUS_OK;
}
