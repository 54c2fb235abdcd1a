#include "driver/train/training_state.h"

#include <math.h>

#include "formats/onnx/onnx_save.h"
#include "launcher/run/tile_io.h"
#include "ops/build.h"

void training_state_list(Arena *a, TrainingState *s, Weights *weights, Optimiser optimiser) {
    static const char *const parts[MAX_STATE_PARTS] = {"value", "m", "v"};
    s->brief = arena_child(a);
    s->weights = weights;
    s->n_parts = state_parts(optimiser);
    EACH_ITEM(const Weight, w, &weights->all) {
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
static Status check_finite(Ctx *cx, const Weight *w, int part, Extents where, const void *data) {
    const bool single = w->value->type.dtype == DTYPE_F32;
    const int64_t size = dtype_size(w->value->type.dtype), length = where.bytes / size;
    for (int64_t i = 0; i < where.count * length; i++) {
        double x = single ? ((const float *)data)[i] : ((const double *)data)[i];
        if (isfinite(x)) continue;
        const int64_t index = (where.offset + i / length * where.stride) / size + i % length;
        bool is_harmless = isinf(x) && part > 0; /* Such a moment only freezes its weight. */
        if (isinf(x) && part == 0) TRY(was_infinite(w, index, &is_harmless));
        if (!is_harmless)
            return FAIL(cx, STATUS_FAILED, NO_LOC,
                        "the weight \"%s\" has become %s; check the data, or lower --lr", w->name,
                        isinf(x) ? "infinite" : "NaN");
    }
    return STATUS_OK;
}

static const World *world_of(const TrainingState *s) { return s->weights->router->world; }

/* Tensor `index` of the checkpoint. */
static const DistTensor *part_at(const TrainingState *s, int index) {
    return &s->trained.at[index / s->n_parts]->parts[index % s->n_parts];
}

static Status tidy(const TrainingState *s, Status status) {
    arena_reset(s->brief);
    return status;
}

/* ---- Saving a checkpoint */

typedef struct {
    const TrainingState *state;
    OutFile *file; /* On rank 0, like the next. */
    Text header;
    TileWriter writer;
    Checksum sum;
    int index;      /* Of the tensor that is being written, */
    int64_t before; /* and the bytes of those before it. */
} Saver;

static Status create_file(Ctx *cx, void *saver) {
    Saver *v = saver;
    const TrainingState *s = v->state;
    if (world_of(s)->rank != 0) return STATUS_OK;
    TRY(checkpoint_header(s->brief, &s->checkpoint, v->sum, &v->header));
    v->writer.start = (int64_t)v->header.length;
    TRY(out_file_create(s->brief, s->path, &v->file));
    if (out_file_folder(v->file)) return STATUS_OK;
    return FAIL(cx, STATUS_FAILED, FILE_LOC(s->path), "cannot write: it is no regular file");
}

static Status save_piece(void *saver, Extents where, const Tensor *elements) {
    Saver *v = saver;
    const TrainingState *s = v->state;
    TRY(check_finite(s->brief->cx, s->trained.at[v->index / s->n_parts], v->index % s->n_parts,
                     where, elements->data));
    where.offset += v->before;
    return tile_write_piece(&v->writer, where, elements);
}

static Status save_tiles(Ctx *cx, void *saver) {
    (void)cx;
    Saver *v = saver;
    const TrainingState *s = v->state;
    for (v->index = 0; v->index < s->checkpoint.tensors.n; v->index++) {
        const DistTensor *t = part_at(s, v->index);
        const Window all = window_of_all(&t->type);
        TRY(tile_visit(s->brief, world_of(s)->rank, t, &all, save_piece, v));
        v->before += type_bytes(&t->type);
    }
    return world_of(s)->rank == 0 ? STATUS_OK : shared_file_sync(v->writer.file);
}

static Status commit_file(Ctx *cx, void *saver) {
    (void)cx;
    Saver *v = saver;
    const TrainingState *s = v->state;
    if (world_of(s)->rank != 0) return STATUS_OK;
    TRY(checkpoint_header(s->brief, &s->checkpoint, v->sum, &v->header));
    TRY(shared_file_write(v->writer.file, (Extents){.bytes = v->writer.start, .count = 1},
                          v->header.data));
    return out_file_commit(v->file);
}

static Status save(const TrainingState *s) {
    const World *w = world_of(s);
    Ctx *cx = s->brief->cx;
    Saver v = {.state = s};
    v.writer.sum = &v.sum;
    TRY(world_together(cx, w, create_file, &v));
    TRY(world_share(cx, w, &v.writer.start, sizeof v.writer.start));
    int64_t size = v.writer.start;
    for (int i = 0; i < s->checkpoint.tensors.n; i++) size += type_bytes(&part_at(s, i)->type);
    TRY(shared_file_create(s->brief, w, v.file, size, &v.writer.file));
    TRY(world_together(cx, w, save_tiles, &v));
    TRY(checksum_gather(s->brief, w, &v.sum));
    return world_together(cx, w, commit_file, &v);
}

Status training_state_save(TrainingState *s) { return tidy(s, save(s)); }

/* ---- Loading one */

typedef struct {
    TrainingState *state;
    CheckpointFile file; /* Other ranks than 0 get its numbers. */
    SharedSource source;
} Loader;

static Status open_file(Ctx *cx, void *loader) {
    (void)cx;
    Loader *l = loader;
    TrainingState *s = l->state;
    if (world_of(s)->rank == 0) return checkpoint_open(s->brief, s->path, &s->checkpoint, &l->file);
    l->file.offsets = NEW_ARRAY(s->brief, int64_t, s->checkpoint.tensors.n);
    return STATUS_OK;
}

static Status verify(const Loader *l) {
    const TrainingState *s = l->state;
    const World *w = world_of(s);
    Ctx *cx = s->brief->cx;
    Checksum sum = {0};
    const Extents all = {.bytes = l->source.file->size - l->file.start, .count = 1};
    TRY(world_agree(cx, w, shared_source_checksum(&l->source, &sum, 0, all, l->file.start)));
    TRY(checksum_gather(s->brief, w, &sum));
    return world_agree(
        cx, w, w->rank ? STATUS_OK : checkpoint_verify(s->brief, &s->checkpoint, &l->file, sum));
}

static Status load_tiles(Ctx *cx, void *loader) {
    (void)cx;
    const Loader *l = loader;
    const TrainingState *s = l->state;
    for (int i = 0; i < s->checkpoint.tensors.n; i++) {
        const DistTensor *t = part_at(s, i);
        const Window all = window_of_all(&t->type);
        const StoredTensor stored = {
            .type = t->type, .source = bytes_of_file(l->source.file), .offset = l->file.offsets[i]};
        TRY(tile_read(s->brief, world_of(s)->rank, t, &all, &stored));
    }
    return STATUS_OK;
}

static Status load(TrainingState *s) {
    const World *w = world_of(s);
    Ctx *cx = s->brief->cx;
    Loader l = {.state = s};
    TRY(world_together(cx, w, open_file, &l));
    TRY(world_share(cx, w, &l.file.start, sizeof l.file.start));
    TRY(world_share(cx, w, &l.file.is_verified, sizeof l.file.is_verified));
    TRY(world_share(cx, w, l.file.offsets, (size_t)s->checkpoint.tensors.n * sizeof(int64_t)));
    TRY(shared_source_open(s->brief, w, l.file.file, false, &l.source));
    if (!l.file.is_verified) TRY(verify(&l));
    return world_together(cx, w, load_tiles, &l);
}

Status training_state_load(TrainingState *s) { return tidy(s, load(s)); }

/* ---- Saving the model */

typedef struct {
    const TrainingState *state;
    Parameters parameters;
    const OnnxFiles *from;
    Gatherer gatherer;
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
    const Weight *w = weight_of(e, name);
    TRY(e->gatherer.gather(e->gatherer.user, w, data));
    const Extents all = {.bytes = type_bytes(&w->value->type), .count = 1};
    return check_finite(e->state->brief->cx, w, 0, all, data);
}

Status training_state_export(const TrainingState *s, Parameters parameters, SavedModel *model,
                             Gatherer gatherer) {
    Export e = {.state = s, .parameters = parameters, .from = &model->from, .gatherer = gatherer};
    return tidy(s, onnx_save(s->brief, &model->from, model->to,
                             &(NewValues){.has = is_trained, .fetch = fetch_value, .user = &e}));
}
