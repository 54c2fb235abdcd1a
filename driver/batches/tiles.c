#include "driver/batches/tiles.h"

#include "base/clock.h"
#include "formats/tensors/npy.h"

typedef struct {
    Type type;     /* Of a full batch. */
    int64_t start; /* Of the elements, in the file. */
    SharedFile *file;
} TiledOutput;

struct BatchTiles {
    Arena *of_batch;
    const World *world;
    FileHooks hooks;
    FileInputs *inputs;
    Batching rows; /* Has only the numbers. */
    int64_t kept;
    bool has_files;
    TiledOutput *outputs;
    int n_outputs;
    double synced_ms;

    BatchSums sums;
    Statistics *statistics;
};

static Status read_batch(void *batch_tiles, const FileRun *run) {
    const BatchTiles *t = batch_tiles;
    if (run->batch < 0 || run->batch >= batch_count(&t->rows))
        return world_refuse_damaged(run->arena->cx, t->world, "command");
    return file_inputs_read(t->inputs, t->world, run, batch_range(&t->rows, run->batch));
}

/* An output of another shape is left alone, and rank 0 then fails the run for it. */
static Status write_tile(BatchTiles *t, const FileRun *run, const FileTile *tile) {
    if (tile->output >= t->n_outputs) return STATUS_OK;
    const Batching *b = &t->rows;
    const TiledOutput *o = &t->outputs[tile->output];
    const int64_t first = rows_before_batch(b, run->batch), rows = rows_of_batch(b, run->batch);
    const Type expected = with_rows(o->type, b->padded ? b->size : rows);
    if (!same_type(&tile->window.whole, &expected)) return STATUS_OK;
    Window window = tile->window;
    window.whole = with_rows(o->type, b->rows);
    window.whole.dtype = npy_dtype(o->type.dtype);
    window.origin[0] += first;
    window.end_row = first + rows;
    TileWriter writer = {.file = run->batch < t->kept ? NULL : o->file,
                         .start = o->start,
                         .sum = &t->sums.outputs,
                         .stream = tile->output};
    return tile_visit(run->arena, t->world->rank, &tile->tensor, &window, tile_write_piece,
                      &writer);
}

static Status write_own_tiles(BatchTiles *t, const FileRun *run) {
    t->sums = (BatchSums){0};
    for (int i = 0; i < run->tiles.n; i++) TRY(write_tile(t, run, &run->tiles.at[i]));
    TRY(file_inputs_checksum(t->inputs, batch_range(&t->rows, run->batch), false, &t->sums.inputs));
    const bool is_last = run->batch == batch_count(&t->rows) - 1;
    if (!is_last && clock_ms() - t->synced_ms < SYNC_SECONDS * 1e3) return STATUS_OK;
    for (int i = 0; i < t->n_outputs; i++)
        if (t->outputs[i].file) TRY(shared_file_sync(t->outputs[i].file));
    t->synced_ms = clock_ms();
    return STATUS_OK;
}

static Status write_batch(void *batch_tiles, const FileRun *run) {
    BatchTiles *t = batch_tiles;
    const World *w = t->world;
    arena_reset(t->of_batch);
    if (!t->has_files)
        return statistics_gather(t->of_batch, w, run, rows_of_batch(&t->rows, run->batch),
                                 &t->statistics);
    TRY(world_agree(run->arena->cx, w, write_own_tiles(t, run)));
    TRY(checksum_gather(run->arena, w, &t->sums.inputs));
    return checksum_gather(run->arena, w, &t->sums.outputs);
}

static Status open_output(Arena *a, BatchTiles *t, const Batching *batching,
                          const BatchFiles *files, int index) {
    const World *w = t->world;
    TiledOutput *o = &t->outputs[index];
    if (w->rank == 0) o->type = batching->outputs.at[index].tensor.type;
    TRY(world_share(a->cx, w, &o->type, sizeof o->type));
    Type all = with_rows(o->type, t->rows.rows);
    if (!type_is_static(&all)) return world_refuse_damaged(a->cx, w, "type of an output");
    if (!is_worth_tiles(&o->type) || t->kept == batch_count(&t->rows)) return STATUS_OK;
    char header[MAX_NPY_HEADER_WRITTEN];
    o->start = npy_header(&all, header);
    all.dtype = npy_dtype(all.dtype);
    return shared_file_open(a, w, w->rank == 0 ? batch_files_part(files, index) : NULL,
                            o->start + type_bytes(&all), &o->file);
}

Status batch_tiles_open(Arena *a, const World *w, Batching *batching, const BatchFiles *files,
                        int64_t kept, BatchTiles **out) {
    struct {
        int64_t first, rows, size, kept;
        int n_outputs;
        bool is_tiled, padded, has_files;
    } facts = {.first = batching->first,
               .rows = batching->rows,
               .size = batching->size,
               .kept = kept,
               .n_outputs = batching->outputs.n,
               .is_tiled = batching->is_tiled,
               .padded = batching->padded,
               .has_files = files != NULL};
    *out = NULL;
    TRY(world_share(a->cx, w, &facts, sizeof facts));
    if (!facts.is_tiled) return STATUS_OK;
    if (facts.size < 1 || facts.n_outputs < 0)
        return world_refuse_damaged(a->cx, w, "description of a data set");
    BatchTiles *t = *out = NEW(a, BatchTiles);
    *t = (BatchTiles){.of_batch = arena_child(a),
                      .world = w,
                      .hooks = {.read = read_batch, .write = write_batch, .user = t},
                      .inputs = &batching->files,
                      .rows = {.first = facts.first,
                               .rows = facts.rows,
                               .size = facts.size,
                               .padded = facts.padded},
                      .kept = facts.kept,
                      .has_files = facts.has_files,
                      .outputs = NEW_ARRAY(a, TiledOutput, facts.n_outputs),
                      .n_outputs = facts.n_outputs,
                      .synced_ms = clock_ms()};
    for (int i = 0; t->has_files && i < t->n_outputs; i++)
        TRY(open_output(a, t, batching, files, i));
    return STATUS_OK;
}

const FileHooks *batch_tiles_hooks(const BatchTiles *t) { return &t->hooks; }

BatchSums batch_tiles_sums(const BatchTiles *t) { return t->sums; }

const Statistics *batch_tiles_statistics(const BatchTiles *t) { return t->statistics; }
