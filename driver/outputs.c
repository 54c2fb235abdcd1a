#include "driver/outputs.h"

#include <ctype.h>
#include <errno.h>
#include <libgen.h>
#include <unistd.h>

#include "base/files/lock.h"
#include "base/files/overwrite.h"
#include "base/map.h"
#include "base/text.h"
#include "formats/tensors/npy.h"
#include "formats/tensors/tensor_file.h"

enum { MAX_STEM = 240 }; /* Leaves room for a number and ".npy" in a file name of 255 bytes. */

Status outputs_check_folder(Arena *a, const char *folder) {
    char *path = arena_strdup(a, folder);
    while (access(arena_printf(a, "%s/.", path), W_OK) != 0) {
        if (errno != ENOENT || same_text(path, "."))
            return REFUSE(a->cx, FILE_LOC(folder), "cannot write outputs there: %s",
                          strerror(errno));
        path = arena_strdup(a, dirname(path));
    }
    return STATUS_OK;
}

const char *output_stem(Arena *a, const char *name) {
    Text stem = {.arena = a};
    for (const char *c = name; *c && stem.length < MAX_STEM; c++) {
        unsigned char byte = (unsigned char)*c;
        bool continues_character = (byte & 0xc0) == 0x80;
        if (continues_character) continue;
        text_append(&stem, byte < 0x80 && (isalnum(byte) || strchr("._-", byte)) ? c : "_", 1);
    }
    return stem.length ? stem.data : "_";
}

static bool claim(Arena *a, Map *taken, const char *stem) {
    void **slot = map_slot_name(a, taken, stem);
    if (*slot) return false;
    *slot = (void *)stem;
    return true;
}

/* A name that needs no change has first claim on its file, and a numbered one has last. */
static const char **output_stems(Arena *a, const NamedTensors *outputs) {
    const char **stems = NEW_ARRAY(a, const char *, outputs->n);
    Map taken = {0};
    for (int changed = 0; changed <= 1; changed++)
        for (int i = 0; i < outputs->n; i++) {
            const char *stem = output_stem(a, outputs->at[i].name);
            if (changed != same_text(stem, outputs->at[i].name) && claim(a, &taken, stem))
                stems[i] = stem;
        }
    Map numbers = {0}; /* By stem: the last that was tried. */
    for (int i = 0; i < outputs->n; i++) {
        const char *name = outputs->at[i].name;
        while (!stems[i]) {
            void **number = map_slot_name(a, &numbers, output_stem(a, name));
            if (!*number) *number = COPY_ARRAY(a, int, &(int){1}, 1);
            const char *stem = arena_printf(a, "%s_%d", output_stem(a, name), ++*(int *)*number);
            if (!claim(a, &taken, stem)) continue;
            stems[i] = stem;
            ctx_notice(a->cx, "writing the output \"%s\" to %s.npy, since another takes %s.npy",
                       name, stem, output_stem(a, name));
        }
    }
    return stems;
}

Status output_paths(Arena *a, const char *folder, const NamedTensors *outputs, const char ***out) {
    const char **paths = *out = output_stems(a, outputs);
    for (int i = 0; i < outputs->n; i++) {
        paths[i] = arena_printf(a, "%s/%s.npy", folder, paths[i]);
        TRY(overwrite_check_result(a->cx, paths[i], "--output-dir"));
    }
    return STATUS_OK;
}

typedef struct {
    Arena *arena;
    const World *world;
    const char *folder;
    const NamedTensors *outputs;
    FileTiles tiles;
    OutFile **files; /* On rank 0, by output. */
    /* Where the ranks write each that is in tiles: its file, or for a pipe one that is passed on.
     */
    OutFile **staged;
    VEC(SharedFile *) shared;
} Writer;

static const FileTile *first_tile_of(const Writer *w, int output) {
    for (int i = 0; i < w->tiles.n; i++)
        if (w->tiles.at[i].output == output) return &w->tiles.at[i];
    return NULL;
}

/* Writes all but those that are in tiles. */
static Status create_files(Ctx *cx, void *writer) {
    (void)cx;
    Writer *w = writer;
    Arena *a = w->arena;
    if (w->world->rank != 0) return STATUS_OK;
    TRY(make_folders(a, w->folder));
    const char **paths;
    TRY(output_paths(a, w->folder, w->outputs, &paths));
    w->files = NEW_ARRAY(a, OutFile *, w->outputs->n);
    w->staged = NEW_ARRAY(a, OutFile *, w->outputs->n);
    for (int i = 0; i < w->outputs->n; i++) {
        TRY(out_file_create(a, paths[i], &w->files[i]));
        if (!first_tile_of(w, i)) {
            TRY(npy_write(w->files[i], &w->outputs->at[i].tensor));
            TRY(out_file_finish(w->files[i]));
        } else if (out_file_folder(w->files[i])) {
            w->staged[i] = w->files[i];
        } else {
            const char *name = strrchr(paths[i], '/') + 1;
            TRY(out_file_create(a, arena_printf(a, "%s/.%s", w->folder, name), &w->staged[i]));
        }
    }
    return STATUS_OK;
}

static Status write_tiles(Writer *w, const FileTile *first) {
    Arena *a = w->arena;
    const int rank = w->world->rank;
    Type whole = first->window.whole;
    char header[MAX_NPY_HEADER_WRITTEN];
    TileWriter to = {.start = npy_header(&whole, header)};
    whole.dtype = npy_dtype(whole.dtype);
    TRY(shared_file_create(a, w->world, rank == 0 ? w->staged[first->output] : NULL,
                           to.start + type_bytes(&whole), &to.file));
    PUSH(a, &w->shared, to.file);
    Status status =
        shared_file_write(to.file, (Extents){.bytes = to.start, .count = rank == 0}, header);
    for (const FileTile *t = first; status == STATUS_OK && t < w->tiles.at + w->tiles.n; t++) {
        if (t->output != first->output) continue;
        Window window = t->window;
        window.whole = whole;
        status = tile_visit(a, rank, &t->tensor, &window, tile_write_piece, &to);
    }
    return world_agree(a->cx, w->world, status);
}

static Status sync_tiles(Ctx *cx, void *writer) {
    (void)cx;
    const Writer *w = writer;
    for (int i = 0; i < w->shared.n; i++) TRY(shared_file_sync(w->shared.at[i]));
    return STATUS_OK;
}

static Status commit(Ctx *cx, void *writer) {
    (void)cx;
    const Writer *w = writer;
    if (w->world->rank != 0) return STATUS_OK;
    const int n = w->outputs->n;
    for (int i = 0; i < n; i++)
        if (w->staged[i] && w->staged[i] != w->files[i])
            TRY(out_file_copy(w->files[i], w->staged[i]));
    TRY(out_files_sync(w->files, n));
    TRY(lock_folder(w->arena, w->folder, "--output-dir")); /* So two runs' outputs never mix. */
    return out_files_commit(w->files, n);
}

static Status write_all(Writer *w) {
    Ctx *cx = w->arena->cx;
    TRY(world_together(cx, w->world, create_files, w));
    EACH_ITEM(const FileTile, t, &w->tiles)
        if (first_tile_of(w, t->output) == t) TRY(write_tiles(w, t));
    TRY(world_together(cx, w->world, sync_tiles, w));
    return world_together(cx, w->world, commit, w);
}

Status outputs_write(Arena *a, const World *w, const char *folder, const NamedTensors *outputs,
                     FileTiles tiles) {
    Writer writer = {
        .arena = arena_child(a), .world = w, .folder = folder, .outputs = outputs, .tiles = tiles};
    Status status = write_all(&writer);
    arena_reset(writer.arena);
    return status == STATUS_OK ? STATUS_OK : STATUS_FAILED; /* By now the model has run. */
}
