#include "base/files/data_file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "base/files/descriptor.h"
#include "base/files/overwrite.h"
#include "base/hash.h"
#include "base/text.h"

static Status refuse_errno(const DataFile *f, const char *action) {
    return REFUSE(f->arena->cx, FILE_LOC(f->path), "cannot %s: %s", action, strerror(errno));
}

/* Gives a file the checksums that the log has for it. False if there are none. */
static bool take_logged_checksums(DataFile *f) {
    const FileLog *log = f->arena->cx->file_log;
    const DataFile *first = log ? map_get_name(&log->checked, f->path) : NULL;
    if (!first || first->size != f->size) return false;
    f->checksums = first->checksums;
    f->chunk_bytes = first->chunk_bytes;
    return true;
}

static void log_file(FileLog *log, const char *path, const void *contents, size_t bytes) {
    LoggedFile entry = {arena_strdup(log->arena, path), hash_long(contents, bytes, 0)};
    PUSH(log->arena, &log->files, entry);
}

static Status log_checksums(FileLog *log, DataFile *f) {
    if (take_logged_checksums(f)) return STATUS_OK;
    f->checksums = NULL;
    TRY(data_file_add_checksums(f));
    int64_t n_chunks = ceil_div(f->size, f->chunk_bytes);
    DataFile *kept = NEW(log->arena, DataFile);
    *kept = (DataFile){.size = f->size,
                       .checksums = COPY_ARRAY(log->arena, uint64_t, f->checksums, n_chunks),
                       .chunk_bytes = f->chunk_bytes};
    *map_slot_name(log->arena, &log->checked, arena_strdup(log->arena, f->path)) = kept;
    log_file(log, f->path, f->checksums, (size_t)n_chunks * sizeof *f->checksums);
    return STATUS_OK;
}

DataFile *data_file_refer(Arena *a, const char *path, int64_t size) {
    DataFile *f = NEW(a, DataFile);
    *f = (DataFile){.path = arena_strdup(a, path), .size = size, .arena = a, .fd = -1};
    arena_defer(a, close_once, &f->fd);
    take_logged_checksums(f);
    return f;
}

Stamp stamp_of(const struct stat *info) {
    return (Stamp){.device = (int64_t)info->st_dev,
                   .inode = (int64_t)info->st_ino,
                   .modified_ns = (int64_t)((uint64_t)info->st_mtim.tv_sec * 1000000000 +
                                            (uint64_t)info->st_mtim.tv_nsec)};
}

static Status open_regular(DataFile *f, int64_t *size) {
    struct stat info;
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    f->fd = open(f->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (f->fd < 0 || fstat(f->fd, &info) != 0) return refuse_errno(f, "open");
    if (!S_ISREG(info.st_mode))
        return REFUSE(f->arena->cx, FILE_LOC(f->path), "is %s, not a regular file",
                      S_ISDIR(info.st_mode) ? "a folder" : "a pipe or device");
    *size = info.st_size;
    if (!f->stamp.inode) f->stamp = stamp_of(&info);
    return STATUS_OK;
}

Status data_file_open(Arena *a, const char *path, DataFile **out) {
    *out = data_file_refer(a, path, 0);
    TRY(overwrite_note_read(a->cx, path, NULL));
    TRY(open_regular(*out, &(*out)->size));
    return a->cx->file_log ? log_checksums(a->cx->file_log, *out) : STATUS_OK;
}

static Status read_exactly(const DataFile *f, int64_t offset, int64_t bytes, char *to) {
    while (bytes > 0) {
        ssize_t got = pread(f->fd, to, (size_t)bytes, offset);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return refuse_errno(f, "read");
        if (got == 0) return REFUSE(f->arena->cx, FILE_LOC(f->path), "shrank while being read");
        to += got, offset += got, bytes -= got;
    }
    return STATUS_OK;
}

static Status verify_stamp(const DataFile *f) {
    struct stat info;
    if (fstat(f->fd, &info) != 0) return refuse_errno(f, "read");
    Stamp now = stamp_of(&info);
    if (memcmp(&now, &f->stamp, sizeof now) == 0) return STATUS_OK;
    return REFUSE(f->arena->cx, FILE_LOC(f->path),
                  "has changed since meshc first opened it; start again");
}

static Status read_chunk(const DataFile *f, int64_t index, char *to) {
    int64_t start = f->checked_from + index * f->chunk_bytes;
    int64_t length = min_i64(f->chunk_bytes, f->size - start);
    TRY(read_exactly(f, start, length, to));
    if (hash_long(to, (size_t)length, 0) == f->checksums[index]) return STATUS_OK;
    TRY(verify_stamp(f)); /* That would be the better explanation. */
    return REFUSE(f->arena->cx, FILE_LOC(f->path),
                  "is damaged or stale: the checksum of bytes %" PRId64 " to %" PRId64
                  " is wrong; copy or compile it again",
                  start, start + length);
}

/* The last chunk of which only a part was wanted. The next run often lies in it too. */
typedef struct {
    Arena arena;
    char *bytes;
    int64_t index;
} SpareChunk;

/* Every byte that it gives has itself been hashed, so a file that changes meanwhile is caught. */
static Status read_verified(const DataFile *f, int64_t offset, int64_t bytes, char *to,
                            SpareChunk *spare) {
    for (int64_t taken = 0; bytes > 0; offset += taken, to += taken, bytes -= taken) {
        if (offset < f->checked_from) {
            taken = min_i64(bytes, f->checked_from - offset);
            TRY(read_exactly(f, offset, taken, to));
            continue;
        }
        int64_t index = (offset - f->checked_from) / f->chunk_bytes;
        int64_t skipped = (offset - f->checked_from) % f->chunk_bytes;
        taken = min_i64(bytes, f->chunk_bytes - skipped);
        if (taken == f->chunk_bytes) {
            TRY(read_chunk(f, index, to));
            continue;
        }
        if (!spare->bytes) spare->bytes = arena_try_bulk(&spare->arena, (size_t)f->chunk_bytes);
        if (!spare->bytes) return FAIL(f->arena->cx, STATUS_FAILED, NO_LOC, "out of memory");
        if (spare->index != index) TRY(read_chunk(f, index, spare->bytes));
        spare->index = index;
        memcpy(to, spare->bytes + skipped, (size_t)taken);
    }
    return STATUS_OK;
}

static Status open_expected(DataFile *f) {
    if (f->fd >= 0) return STATUS_OK;
    int64_t size = 0;
    Status status = open_regular(f, &size);
    if (status == STATUS_OK && size != f->size)
        status = REFUSE(f->arena->cx, FILE_LOC(f->path),
                        "has %" PRId64 " bytes where %" PRId64 " were expected", size, f->size);
    if (status != STATUS_OK) close_once(&f->fd);
    return status;
}

Status data_file_hold(DataFile *f) { return f->reopens ? STATUS_OK : open_expected(f); }

/* Short runs that lie close together are picked out of longer reads, which saves system calls. */
enum { SHORT_RUN_BYTES = 128, CLOSE_STRIDE = 2048, SPAN_BYTES = 32 << 10 };

static Status read_in_spans(const DataFile *f, Extents runs, char *to, int64_t to_stride) {
    char span[SPAN_BYTES];
    for (int64_t i = 0; i < runs.count;) {
        const int64_t n = min_i64(runs.count - i, SPAN_BYTES / runs.stride);
        TRY(read_exactly(f, runs.offset + i * runs.stride, (n - 1) * runs.stride + runs.bytes,
                         span));
        for (int64_t k = 0; k < n; k++, i++)
            memcpy(to + i * to_stride, span + k * runs.stride, (size_t)runs.bytes);
    }
    return STATUS_OK;
}

static Status read_own_copy(DataFile *f, Extents runs, char *to, int64_t to_stride) {
    TRY(open_expected(f));
    SpareChunk spare = {{.cx = f->arena->cx}, .index = -1};
    const bool in_spans = !f->checksums && runs.bytes < SHORT_RUN_BYTES &&
                          runs.stride >= runs.bytes && runs.stride <= CLOSE_STRIDE;
    Status status = in_spans ? read_in_spans(f, runs, to, to_stride) : STATUS_OK;
    for (int64_t i = 0; !in_spans && status == STATUS_OK && i < runs.count; i++) {
        int64_t offset = runs.offset + i * runs.stride;
        status = f->checksums ? read_verified(f, offset, runs.bytes, to + i * to_stride, &spare)
                              : read_exactly(f, offset, runs.bytes, to + i * to_stride);
    }
    arena_reset(&spare.arena);
    if (status == STATUS_OK && !f->checksums) status = verify_stamp(f);
    if (f->reopens) close_once(&f->fd);
    return status;
}

Status data_file_read_extents(DataFile *f, Extents runs, void *to, int64_t to_stride) {
    Ctx *cx = f->arena->cx;
    if (runs.count == 0) return STATUS_OK;
    int64_t last = runs.offset + (runs.count - 1) * runs.stride;
    if (runs.offset < 0 || runs.bytes < 0 || last > f->size || runs.bytes > f->size - last)
        return REFUSE(cx, FILE_LOC(f->path),
                      "is truncated: it has %" PRId64 " bytes, but %" PRId64
                      " are needed at offset %" PRId64,
                      f->size, runs.bytes, last);
    if (runs.bytes == 0) return STATUS_OK;
    if (!f->fetches) {
        Status status = read_own_copy(f, runs, to, to_stride);
        if (status == STATUS_OK || !f->fetch) return status;
        cx->message[0] = '\0';
        f->fetches = true;
    }
    return f->fetch(f, runs, to, to_stride);
}

Status data_file_read(DataFile *f, int64_t offset, int64_t bytes, void *to) {
    return data_file_read_extents(f, (Extents){offset, bytes, 1}, to, 0);
}

Status data_file_add_checksums(DataFile *f) {
    if (f->checksums) return STATUS_OK;
    int64_t n_chunks = ceil_div(f->size, CHECKED_CHUNK_BYTES);
    uint64_t *checksums = NEW_ARRAY(f->arena, uint64_t, n_chunks);
    Arena *work = arena_child(f->arena);
    char *chunk = NEW_ARRAY(work, char, CHECKED_CHUNK_BYTES);
    Progress progress = {"Checksumming files", NULL, 0, f->size};
    ctx_progress(work->cx, progress);
    for (int64_t i = 0; i < n_chunks; i++) {
        int64_t start = i * CHECKED_CHUNK_BYTES;
        int64_t length = min_i64(CHECKED_CHUNK_BYTES, f->size - start);
        TRY(data_file_read(f, start, length, chunk));
        checksums[i] = hash_long(chunk, (size_t)length, 0);
        ctx_advance(work->cx, &progress, length);
    }
    arena_reset(work);
    f->checksums = checksums;
    f->checked_from = 0;
    f->chunk_bytes = CHECKED_CHUNK_BYTES;
    return STATUS_OK;
}

Status read_whole_file(Arena *a, const char *path, int64_t limit, char **data, size_t *length) {
    TRY(overwrite_note_read(a->cx, path, NULL));
    DataFile *f = data_file_refer(a, path, 0);
    f->fd = open(path, O_RDONLY | O_CLOEXEC);
    struct stat info;
    if (f->fd < 0 || fstat(f->fd, &info) != 0) return refuse_errno(f, "open");
    Text text = {.arena = a};
    char piece[1 << 16];
    for (ssize_t got = 1; got != 0;) {
        if (info.st_size > limit || (int64_t)text.length > limit)
            return REFUSE(a->cx, FILE_LOC(path), "is larger than the limit of %s",
                          bytes_text(a, (double)limit));
        got = read(f->fd, piece, sizeof piece);
        if (got < 0 && errno != EINTR) return refuse_errno(f, "read");
        if (got >= 0) text_append(&text, piece, (size_t)got);
    }
    close_once(&f->fd);
    if (a->cx->file_log) log_file(a->cx->file_log, path, text.data, text.length);
    *data = text.data;
    *length = text.length;
    return STATUS_OK;
}
