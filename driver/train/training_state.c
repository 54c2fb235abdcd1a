#include "driver/train/training_state.h"

#include <math.h>

#include "formats/onnx/onnx_save.h"
#include "ops/build.h"

void training_state_list(Arena *a, TrainingState *s, Weights *weights, Optimiser optimiser) {
    static const char *const parts[MAX_STATE_PARTS] = {"value", "m", "v"};
    s->brief = arena_child(a);
    s->weights = weights;
    s->n_parts = state_parts(optimiser);
    s->checkpoint.user = s;
    for (const Weight *w = weights->all.at; w && w < weights->all.at + weights->all.n; w++) {
        if (!w->has_gradient) continue;
        PUSH(a, &s->trained, w);
        for (int part = 0; part < s->n_parts && part < COUNT_OF(parts); part++)
            PUSH(a, &s->checkpoint.tensors,
                 (NamedTensor){arena_printf(a, "%s/%s", parts[part], w->name), {w->value->type}});
    }
}

/* A mask may be infinite from the start. */
static Status was_infinite(const Weight *w, int64_t index, bool *out) {
    const Tensor *first = value_stored(w->value);
    int size = dtype_size(first->type.dtype);
    double element = 0;
    TRY(tensor_read(first, index * size, size, &element));
    *out = isinf(element_as_double(first->type.dtype, &element, 0));
    return STATUS_OK;
}

/* A gradient can overflow while the loss is still finite. Such weights must replace no file. */
static Status read_finite(const TrainingState *s, const Weight *w, int part, void *data) {
    TRY(s->access(s->user, w, part, false, data));
    bool single = w->value->type.dtype == DTYPE_F32;
    for (int64_t i = 0, n = type_elements(&w->value->type); i < n; i++) {
        double x = single ? ((const float *)data)[i] : ((const double *)data)[i];
        if (isfinite(x)) continue;
        bool is_harmless = isinf(x) && part > 0; /* Such a moment only freezes its weight. */
        if (isinf(x) && part == 0) TRY(was_infinite(w, i, &is_harmless));
        if (!is_harmless)
            return FAIL(s->brief->cx, STATUS_FAILED, NO_LOC,
                        "the weight \"%s\" has become %s; check the data, or lower --lr", w->name,
                        isinf(x) ? "infinite" : "NaN");
    }
    return STATUS_OK;
}

static Status fetch_part(void *state, int index, void *data) {
    const TrainingState *s = state;
    return read_finite(s, s->trained.at[index / s->n_parts], index % s->n_parts, data);
}

static Status store_part(void *state, int index, void *data) {
    const TrainingState *s = state;
    return s->access(s->user, s->trained.at[index / s->n_parts], index % s->n_parts, true, data);
}

static Status tidy(const TrainingState *s, Status status) {
    arena_reset(s->brief);
    return status;
}

Status training_state_save(TrainingState *s, int64_t step) {
    s->checkpoint.step = step;
    s->checkpoint.exchange = fetch_part;
    return tidy(s, checkpoint_write(s->brief, s->path, &s->checkpoint));
}

Status training_state_load(TrainingState *s, int64_t *step) {
    s->checkpoint.exchange = store_part;
    TRY(tidy(s, checkpoint_read(s->brief, s->path, &s->checkpoint)));
    *step = s->checkpoint.step;
    return STATUS_OK;
}

typedef struct {
    const TrainingState *state;
    Parameters parameters;
    const OnnxFiles *from;
} Export;

/* Joining graphs puts prefixes before names that clash, so it takes the storage to tell whose an
 * initializer is. NULL unless it is trained. */
static const Weight *weight_of(const Export *e, const char *name) {
    const NamedTensor *stored = named_tensor_find(&e->from->initializers, name);
    const Parameter *found = NULL;
    for (int i = 0; stored && i < e->parameters.n; i++) {
        const Parameter *p = &e->parameters.at[i];
        if (p->tensor.data != stored->tensor.data || p->tensor.file != stored->tensor.file ||
            p->tensor.offset != stored->tensor.offset || strlen(p->name) < strlen(name))
            continue;
        const char *end = p->name + strlen(p->name) - strlen(name);
        if (same_text(end, name) && (end == p->name || (!found && end[-1] == '/'))) found = p;
    }
    const Weight *w = found ? weights_find(e->state->weights, found->name) : NULL;
    return w && w->has_gradient ? w : NULL;
}

static bool is_trained(void *export, const char *name) { return weight_of(export, name) != NULL; }

static Status fetch_value(void *export, const char *name, void *data) {
    const Export *e = export;
    return read_finite(e->state, weight_of(e, name), 0, data);
}

Status training_state_export(TrainingState *s, Parameters parameters, SavedModel *model) {
    Export e = {.state = s, .parameters = parameters, .from = &model->from};
    return tidy(s, onnx_save(s->brief, &model->from, model->to,
                             &(NewValues){.has = is_trained, .fetch = fetch_value, .user = &e}));
}
