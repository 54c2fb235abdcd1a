#include "base/data_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/text.h"

static void close_file(void *file) {
    const DataFile *f = file;
    if (f->fd >= 0) close(f->fd);
}

static Status refuse_errno(const DataFile *f, const char *action) {
    return REFUSE(f->arena->cx, FILE_LOC(f->path), "cannot %s: %s", action, strerror(errno));
}

DataFile *data_file_refer(Arena *a, const char *path, int64_t size) {
    DataFile *f = NEW(a, DataFile);
    *f = (DataFile){.path = arena_strdup(a, path), .size = size, .arena = a, .fd = -1};
    arena_defer(a, close_file, f);
    return f;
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
    return STATUS_OK;
}

Status data_file_open(Arena *a, const char *path, DataFile **out) {
    *out = data_file_refer(a, path, 0);
    return open_regular(*out, &(*out)->size);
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

/* `data` holds the bytes just read; a chunk that reaches past them is read again, whole. */
static Status verify_chunks(DataFile *f, int64_t offset, int64_t bytes, const char *data) {
    if (!f->verified)
        f->verified =
            NEW_ARRAY(f->arena, bool, ceil_div(f->size - f->checked_from, f->chunk_bytes));
    Arena spare = {.cx = f->arena->cx};
    Status status = STATUS_OK;
    for (int64_t i = max_i64(offset - f->checked_from, 0) / f->chunk_bytes; !status; i++) {
        int64_t start = f->checked_from + i * f->chunk_bytes;
        if (start >= offset + bytes) break;
        if (f->verified[i]) continue;
        int64_t length = min_i64(f->chunk_bytes, f->size - start);
        bool inside = start >= offset && start + length <= offset + bytes;
        char *copy = inside ? NULL : NEW_ARRAY(&spare, char, length);
        if (copy) status = read_exactly(f, start, length, copy);
        const char *chunk = copy ? copy : data + (start - offset);
        f->verified[i] = !status && XXH3_64bits(chunk, (size_t)length) == f->checksums[i];
        if (!status && !f->verified[i])
            status = REFUSE(spare.cx, FILE_LOC(f->path),
                            "is damaged or stale: the checksum of bytes %" PRId64 " to %" PRId64
                            " is wrong; copy or compile it again",
                            start, start + length);
        arena_reset(&spare);
    }
    return status;
}

static Status open_and_read(DataFile *f, int64_t offset, int64_t bytes, void *to) {
    Ctx *cx = f->arena->cx;
    if (f->fd < 0) {
        int64_t size = 0;
        TRY(open_regular(f, &size));
        if (size != f->size)
            return REFUSE(cx, FILE_LOC(f->path),
                          "has %" PRId64 " bytes where %" PRId64
                          " were expected; every host needs the same file",
                          size, f->size);
    }
    if (offset < 0 || bytes < 0 || offset > f->size || bytes > f->size - offset)
        return REFUSE(cx, FILE_LOC(f->path),
                      "is truncated: it has %" PRId64 " bytes, but %" PRId64
                      " are needed at offset %" PRId64,
                      f->size, bytes, offset);
    TRY(read_exactly(f, offset, bytes, to));
    return f->checksums && bytes ? verify_chunks(f, offset, bytes, to) : STATUS_OK;
}

Status data_file_read(DataFile *f, int64_t offset, int64_t bytes, void *to) {
    if (!f->reopens) return open_and_read(f, offset, bytes, to);
    DataFile once = *f;
    Status status = open_and_read(&once, offset, bytes, to);
    close_file(&once);
    return status;
}

Status data_file_add_checksums(DataFile *f) {
    if (f->checksums) return STATUS_OK;
    int64_t n_chunks = ceil_div(f->size, CHECKED_CHUNK_BYTES);
    uint64_t *checksums = NEW_ARRAY(f->arena, uint64_t, n_chunks);
    Arena *work = arena_child(f->arena);
    char *chunk = NEW_ARRAY(work, char, CHECKED_CHUNK_BYTES);
    Progress progress = {"Checksumming weights", NULL, 0, f->size};
    ctx_progress(work->cx, progress);
    for (int64_t i = 0; i < n_chunks; i++) {
        int64_t start = i * CHECKED_CHUNK_BYTES;
        int64_t length = min_i64(CHECKED_CHUNK_BYTES, f->size - start);
        TRY(data_file_read(f, start, length, chunk));
        checksums[i] = XXH3_64bits(chunk, (size_t)length);
        ctx_advance(work->cx, &progress, length);
    }
    arena_reset(work);
    f->checksums = checksums;
    f->checked_from = 0;
    f->chunk_bytes = CHECKED_CHUNK_BYTES;
    return STATUS_OK;
}

Status read_whole_file(Arena *a, const char *path, int64_t limit, char **data, size_t *length) {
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
    close(f->fd);
    f->fd = -1;
    *data = text.data;
    *length = text.length;
    return STATUS_OK;
}
