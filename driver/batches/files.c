#include "driver/batches/files.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/files/growing_file.h"
#include "base/files/lock.h"
#include "base/files/out_file.h"
#include "base/hash.h"
#include "driver/batches/folder.h"
#include "driver/batches/settings.h"
#include "driver/outputs.h"
#include "formats/tensors/npy.h"
#include "formats/tensors/tensor_file.h"
#include "launcher/comm/shared_file.h"
#include "mesh/half.h"

typedef struct {
    const char *part, *target;
    char header[MAX_NPY_HEADER_WRITTEN];
    int header_bytes;
    int64_t row_bytes; /* As stored. */
    DataFile *earlier; /* While an earlier run's is checked: the part, or else the target. */
    bool published;
    GrowingFile *file;
} OutputFile;

struct BatchFiles {
    Ctx *cx;
    Arena *arena;
    const Batching *batching;
    const char *folder, *own_folder, *journal_path;
    EarlierWork earlier;
    const char *other_version; /* That began the run, if batches of it are kept. */
    JournalEntry last_kept;
    OutputFile *outputs;
    int n_outputs;
    const char **paths; /* Of the outputs, and then of the carried ones. */
    GrowingFile *journal;
    Tensor widened; /* Room for a batch of any bf16 output as f32. */
    double synced_ms;
};

static bool exists(const char *path) { return access(path, F_OK) == 0; }

static int64_t bytes_before_batch(const BatchFiles *f, const OutputFile *o, int64_t index) {
    return o->header_bytes + rows_before_batch(f->batching, index) * o->row_bytes;
}

/* Counted from the output's first element. */
static Extents extents_of_batch(const BatchFiles *f, const OutputFile *o, int64_t index) {
    return (Extents){.offset = rows_before_batch(f->batching, index) * o->row_bytes,
                     .bytes = rows_of_batch(f->batching, index) * o->row_bytes,
                     .count = 1};
}

static int journal_version(const BatchFiles *f) {
    return f->batching->is_tiled ? JOURNAL_TILED : JOURNAL_WHOLE;
}

static uint64_t with_sum(const BatchFiles *f, uint64_t hash, Checksum sum) {
    return f->batching->is_tiled ? checksum_hash(sum, hash) : hash;
}

static Status describe_outputs(BatchFiles *f) {
    Arena *a = f->arena;
    const NamedTensors *outputs = &f->batching->outputs;
    NamedTensors names = {0};
    for (int i = 0; i < outputs->n; i++) PUSH(a, &names, outputs->at[i]);
    for (int i = 0; i < f->batching->carried.n; i++)
        PUSH(a, &names, (NamedTensor){f->batching->carried.at[i].output});
    TRY(output_paths(a, f->folder, &names, &f->paths));
    Type widened = {DTYPE_F32, 1};
    for (int i = 0; i < outputs->n; i++) {
        OutputFile *o = &f->outputs[i];
        const Type *batch = &outputs->at[i].tensor.type;
        Type all = with_rows(*batch, f->batching->rows);
        o->part = work_part(a, f->folder, i);
        o->target = f->paths[i];
        struct stat info;
        if (stat(o->target, &info) == 0 && !S_ISREG(info.st_mode))
            return REFUSE(f->cx, FILE_LOC(o->target), "is in the way: it is no regular file");
        if (!type_is_static(&all))
            return REFUSE(f->cx, FILE_LOC(o->target), "would pass the limit of 2^48 elements");
        o->header_bytes = npy_header(&all, o->header);
        o->row_bytes = dtype_size(npy_dtype(all.dtype)) * dims_product(all.dims, 1, all.rank);
        if (all.dtype == DTYPE_BF16)
            widened.dims[0] = max_i64(widened.dims[0], type_elements(batch));
    }
    return tensor_allocate(a, FILE_LOC(f->folder), &widened, &f->widened);
}

Status batch_files_open(Arena *a, const char *folder, const Batching *batching, EarlierWork earlier,
                        BatchFiles **out) {
    BatchFiles *f = *out = NEW(a, BatchFiles);
    *f = (BatchFiles){.cx = a->cx,
                      .arena = a,
                      .batching = batching,
                      .folder = folder,
                      .own_folder = work_folder(a, folder),
                      .journal_path = work_journal(a, folder),
                      .earlier = earlier};
    f->n_outputs = batching->outputs.n;
    f->outputs = NEW_ARRAY(a, OutputFile, f->n_outputs);
    TRY(describe_outputs(f));
    TRY(make_folders(a, f->own_folder));
    TRY(lock_folder(a, folder, "--output-dir"));
    if (earlier != EARLIER_REFUSED || !work_is_unfinished(a, folder)) return STATUS_OK;
    return REFUSE(a->cx, FILE_LOC(folder),
                  "holds the finished batches of a run that has not ended; add %s--restart to "
                  "discard them",
                  batching->carried.n ? "" : "--resume to keep them, or ");
}

/* ---- What an earlier run has left */

/* `*usable` is whether every output is there, with its header. */
static Status open_earlier_outputs(BatchFiles *f, Arena *a, bool *usable) {
    *usable = false;
    for (OutputFile *o = f->outputs; o < f->outputs + f->n_outputs; o++) {
        o->published = !exists(o->part);
        if (o->published && !exists(o->target)) return STATUS_OK;
        TRY(data_file_open(a, o->published ? o->target : o->part, &o->earlier));
        int64_t complete = bytes_before_batch(f, o, batch_count(f->batching));
        if (o->published ? o->earlier->size != complete : o->earlier->size < o->header_bytes)
            return STATUS_OK;
        char header[MAX_NPY_HEADER_WRITTEN];
        TRY(data_file_read(o->earlier, 0, o->header_bytes, header));
        if (memcmp(header, o->header, (size_t)o->header_bytes) != 0) return STATUS_OK;
    }
    *usable = true;
    return STATUS_OK;
}

static Status outputs_match_entry(const BatchFiles *f, int64_t index, JournalEntry entry,
                                  void *buffer, bool *agree) {
    *agree = false;
    uint64_t hash = entry.inputs;
    Checksum sum = {0};
    for (const OutputFile *o = f->outputs; o < f->outputs + f->n_outputs; o++) {
        int64_t start = bytes_before_batch(f, o, index), end = bytes_before_batch(f, o, index + 1);
        if (end > o->earlier->size) return STATUS_OK;
        if (f->batching->is_tiled) {
            TRY(checksum_add_file(&sum, (int)(o - f->outputs), extents_of_batch(f, o, index),
                                  o->earlier, o->header_bytes));
            continue;
        }
        TRY(data_file_read(o->earlier, start, end - start, buffer));
        hash = hash_long(buffer, (size_t)(end - start), hash);
    }
    *agree = with_sum(f, hash, sum) == entry.outputs;
    return STATUS_OK;
}

static Status check_inputs(const BatchFiles *f, Batches *batches, int64_t index, uint64_t hash) {
    Batch *batch = NULL;
    TRY(batches_take(batches, index, &batch));
    batch->taken = false;
    Checksum sum = {0};
    TRY(file_inputs_checksum(&f->batching->files, batch_range(f->batching, index), true, &sum));
    if (with_sum(f, batch->hash, sum) == hash) return STATUS_OK;
    return refuse_to_resume(f->cx, f->folder,
                            arena_printf(f->arena, "the inputs have changed in %s",
                                         batch_rows_text(f->arena, f->batching, index)));
}

static Status count_sound_batches(BatchFiles *f, Arena *a, const Journal *journal, Batches *batches,
                                  int64_t *count) {
    const int64_t listed = min_i64(journal->n_entries, batch_count(f->batching));
    Type room = {DTYPE_U8, 1};
    for (int i = 0; !f->batching->is_tiled && i < f->n_outputs; i++)
        room.dims[0] = max_i64(room.dims[0], f->outputs[i].row_bytes * f->batching->size);
    Tensor buffer;
    TRY(tensor_allocate(a, FILE_LOC(f->folder), &room, &buffer));
    Progress progress = {.work = "Checking finished work",
                         .unit = "rows",
                         .done = 0,
                         .total = rows_before_batch(f->batching, listed)};
    ctx_progress(f->cx, progress);
    for (*count = 0; *count < listed; ++*count) {
        JournalEntry entry;
        bool agree = false;
        TRY(journal_entry(journal, *count, &entry));
        TRY(outputs_match_entry(f, *count, entry, buffer.data, &agree));
        if (!agree) break;
        TRY(check_inputs(f, batches, *count, entry.inputs));
        f->last_kept = entry;
        ctx_advance(f->cx, &progress, rows_of_batch(f->batching, *count));
    }
    ctx_finish(f->cx, progress);
    return STATUS_OK;
}

/* A published file is never written again, so it counts only if nothing is missing. */
static Status take_up(BatchFiles *f, Arena *a, const Journal *journal, Batches *batches,
                      int64_t *kept, bool *goes_on) {
    TRY(open_earlier_outputs(f, a, goes_on));
    if (*goes_on) TRY(count_sound_batches(f, a, journal, batches, kept));
    for (int i = 0; i < f->n_outputs; i++)
        *goes_on &= !f->outputs[i].published || *kept == batch_count(f->batching);
    if (*goes_on) return STATUS_OK;
    *kept = 0;
    if (journal->n_entries && !work_is_unfinished(a, f->folder))
        ctx_notice(f->cx, "%s: the earlier run's outputs are gone or changed; starting again",
                   f->folder);
    return STATUS_OK;
}

/* ---- Writing */

static Status start_afresh(BatchFiles *f, const char *header) {
    if (f->earlier != EARLIER_DISCARDED && work_is_unfinished(f->arena, f->folder))
        return refuse_to_resume(f->cx, f->folder, "some of its files are gone or changed");
    work_remove_parts(f->arena, f->folder);
    TRY(write_whole_file(f->arena, f->journal_path, header, strlen(header)));
    for (OutputFile *o = f->outputs; o < f->outputs + f->n_outputs; o++) {
        o->published = false;
        TRY(growing_file_open(f->arena, o->part, 0, &o->file));
        TRY(growing_file_append(o->file, o->header, o->header_bytes));
    }
    TRY(folder_sync(f->cx, f->own_folder));
    return folder_sync(f->cx, f->folder);
}

static Status go_on_after(BatchFiles *f, int64_t kept) {
    for (OutputFile *o = f->outputs; o < f->outputs + f->n_outputs; o++) {
        if (o->published) continue;
        const int64_t bytes = bytes_before_batch(f, o, kept);
        if (f->batching->is_tiled) TRY(shared_file_shut_out_writers(f->arena, o->part, bytes));
        TRY(growing_file_open(f->arena, o->part, bytes, &o->file));
    }
    return folder_sync(f->cx, f->own_folder);
}

static void notice_if_short_of_room(const BatchFiles *f, int64_t kept) {
    double needed = 0;
    for (int i = 0; i < f->n_outputs; i++)
        needed += (double)f->outputs[i].row_bytes *
                  (double)(f->batching->rows - rows_before_batch(f->batching, kept));
    struct statvfs disk;
    if (statvfs(f->own_folder, &disk) != 0 || disk.f_blocks == 0) return;
    double room = (double)disk.f_bavail * (double)disk.f_frsize;
    if (needed > room)
        ctx_notice(f->cx, "%s: the outputs need %s, but only %s are free", f->folder,
                   bytes_text(f->arena, needed), bytes_text(f->arena, room));
}

Status batch_files_start(BatchFiles *f, const Settings *settings, Batches *batches, int64_t *kept) {
    *kept = 0;
    bool goes_on = false;
    const char *header = journal_header(f->arena, journal_version(f), settings);
    int64_t header_bytes = (int64_t)strlen(header);
    if (f->earlier == EARLIER_RESUMED && exists(f->journal_path)) {
        Arena *brief = arena_child(f->arena);
        Journal journal;
        TRY(journal_open(brief, f->journal_path, &journal));
        TRY(check_settings(brief, f->folder, &journal.settings, settings));
        if (journal.version != journal_version(f))
            return refuse_to_resume(f->cx, f->folder, "its journal has just been replaced");
        TRY(take_up(f, brief, &journal, batches, kept, &goes_on));
        if (goes_on) header_bytes = journal.header_bytes;
        const char *version = *kept ? other_version(&journal.settings) : NULL;
        if (version) f->other_version = arena_strdup(f->arena, version);
        arena_reset(brief);
    }
    TRY(goes_on ? go_on_after(f, *kept) : start_afresh(f, header));
    notice_if_short_of_room(f, *kept);
    f->synced_ms = clock_ms();
    return growing_file_open(f->arena, f->journal_path,
                             header_bytes + *kept * (int64_t)sizeof(JournalEntry), &f->journal);
}

static const void *as_stored(const BatchFiles *f, const Tensor *t) {
    if (t->type.dtype != DTYPE_BF16) return t->data;
    const uint16_t *halves = t->data;
    float *floats = f->widened.data;
    for (int64_t i = 0, n = type_elements(&t->type); i < n; i++) floats[i] = bf16_to_f32(halves[i]);
    return floats;
}

static JournalEntry entry_for(const BatchFiles *f, const Batch *batch,
                              const NamedTensors *outputs) {
    const uint64_t inputs = with_sum(f, batch->hash, batch->sums.inputs);
    uint64_t hash = inputs;
    Checksum sum = batch->sums.outputs;
    for (int i = 0; i < f->n_outputs; i++) {
        const Tensor *t = &outputs->at[i].tensor;
        const Extents rows = extents_of_batch(f, &f->outputs[i], batch->index);
        if (!f->batching->is_tiled)
            hash = hash_long(as_stored(f, t), (size_t)rows.bytes, hash);
        else if (t->data)
            checksum_add(&sum, i, rows, as_stored(f, t));
    }
    return (JournalEntry){.inputs = inputs, .outputs = with_sum(f, hash, sum)};
}

const char *batch_files_part(const BatchFiles *f, int output) { return f->outputs[output].part; }

bool batch_files_need_confirming(const BatchFiles *f) { return f->other_version != NULL; }

Status batch_files_confirm(const BatchFiles *f, const Batch *batch, const NamedTensors *outputs) {
    if (entry_for(f, batch, outputs).outputs == f->last_kept.outputs) return STATUS_OK;
    return REFUSE(f->cx, FILE_LOC(f->folder),
                  "cannot resume the run there: meshc %s began it, and this one, " MESHC_VERSION
                  ", gives other values for %s; finish it with that version, or use --restart to "
                  "start again",
                  f->other_version, batch_rows_text(f->arena, f->batching, batch->index));
}

Status batch_files_append(BatchFiles *f, const Batch *batch, const NamedTensors *outputs) {
    for (int i = 0; i < f->n_outputs; i++) {
        const Tensor *t = &outputs->at[i].tensor;
        const int64_t bytes = extents_of_batch(f, &f->outputs[i], batch->index).bytes;
        TRY(t->data ? growing_file_append(f->outputs[i].file, as_stored(f, t), bytes)
                    : growing_file_skip(f->outputs[i].file, bytes));
    }
    JournalEntry entry = entry_for(f, batch, outputs);
    TRY(growing_file_append(f->journal, &entry, sizeof entry));
    return clock_ms() - f->synced_ms < SYNC_SECONDS * 1e3 ? STATUS_OK : batch_files_sync(f);
}

Status batch_files_sync(BatchFiles *f) {
    for (int i = 0; i < f->n_outputs; i++)
        if (!f->outputs[i].published) TRY(growing_file_sync(f->outputs[i].file));
    TRY(growing_file_sync(f->journal));
    f->synced_ms = clock_ms();
    return STATUS_OK;
}

static Status write_state(const BatchFiles *f, const NamedTensors *state, OutFile **files) {
    const CarryPairs *carried = &f->batching->carried;
    for (int i = 0; i < state->n; i++) {
        const int pair = (int)(carried_output(*carried, state->at[i].name) - carried->at);
        TRY(out_file_create(f->arena, f->paths[f->n_outputs + pair], &files[i]));
        TRY(npy_write(files[i], &state->at[i].tensor));
        TRY(out_file_finish(files[i]));
    }
    return STATUS_OK;
}

Status batch_files_publish(BatchFiles *f, const NamedTensors *state) {
    OutFile **state_files = NEW_ARRAY(f->arena, OutFile *, state->n);
    TRY(batch_files_sync(f));
    TRY(write_state(f, state, state_files));
    TRY(out_files_commit(state_files, state->n));
    for (const OutputFile *o = f->outputs; o < f->outputs + f->n_outputs; o++) {
        if (o->published) continue;
        struct stat old;
        if (stat(o->target, &old) == 0) chmod(o->part, old.st_mode & 0777);
        if (rename(o->part, o->target) != 0)
            return FAIL(f->cx, STATUS_FAILED, FILE_LOC(o->target), "cannot write: %s",
                        strerror(errno));
    }
    return folder_sync(f->cx, f->folder);
}
