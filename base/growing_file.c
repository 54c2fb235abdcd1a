#include "base/growing_file.h"

#include <fcntl.h>
#include <string.h>

#include "base/descriptor.h"

/* The disk starts on each such piece at once, which leaves little for a sync to wait for. */
enum { WRITE_BACK_BYTES = 2 << 20 };

struct GrowingFile {
    Ctx *cx;
    const char *path;
    int fd;
    int64_t size, written_back;
};

static Status cannot_write(Ctx *cx, const char *path) {
    return FAIL(cx, STATUS_FAILED, FILE_LOC(path), "cannot write: %s", strerror(errno));
}

Status growing_file_open(Arena *a, const char *path, int64_t kept, GrowingFile **out) {
    GrowingFile *f = *out = NEW(a, GrowingFile);
    *f = (GrowingFile){.cx = a->cx, .path = arena_strdup(a, path), .fd = -1};
    f->size = f->written_back = kept;
    arena_defer(a, close_once, &f->fd);
    f->fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666);
    bool is_ready = f->fd >= 0 && ftruncate(f->fd, kept) == 0 && lseek(f->fd, kept, SEEK_SET) >= 0;
    return is_ready ? STATUS_OK : cannot_write(a->cx, path);
}

Status growing_file_append(GrowingFile *f, const void *data, int64_t bytes) {
    if (!write_all(f->fd, data, (size_t)bytes)) return cannot_write(f->cx, f->path);
    f->size += bytes;
    int64_t whole_pieces = f->size - f->size % WRITE_BACK_BYTES;
    if (whole_pieces > f->written_back) {
        sync_file_range(f->fd, f->written_back, whole_pieces - f->written_back,
                        SYNC_FILE_RANGE_WRITE);
        f->written_back = whole_pieces;
    }
    return STATUS_OK;
}

Status growing_file_skip(GrowingFile *f, int64_t bytes) {
    f->written_back = f->size += bytes;
    return lseek(f->fd, f->size, SEEK_SET) >= 0 ? STATUS_OK : cannot_write(f->cx, f->path);
}

Status growing_file_sync(GrowingFile *f) {
    return fdatasync(f->fd) == 0 || errno == EINVAL ? STATUS_OK : cannot_write(f->cx, f->path);
}

Status folder_sync(Ctx *cx, const char *path) {
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* A folder may be writable and not readable, and not every file system syncs one. */
    if (fd < 0) return errno == EACCES ? STATUS_OK : cannot_write(cx, path);
    Status status = fsync(fd) == 0 || errno == EINVAL ? STATUS_OK : cannot_write(cx, path);
    close(fd);
    return status;
}
