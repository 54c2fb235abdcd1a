#include "base/files/growing_file.h"

#include <aio.h>
#include <fcntl.h>
#include <string.h>

#include "base/files/descriptor.h"

/* After so many more bytes, the file is synced in the background unless that is still going on. It
 * leaves little for growing_file_sync to wait for, also in the disk's own cache. */
enum { WRITE_BACK_BYTES = 2 << 20 };

struct GrowingFile {
    Ctx *cx;
    const char *path;
    int fd;
    int64_t size, written_back;
    struct aiocb sync;
    bool is_syncing;
};

static Status cannot_write(Ctx *cx, const char *path) {
    return FAIL(cx, STATUS_FAILED, FILE_LOC(path), "cannot write: %s", strerror(errno));
}

/* Returns false, and sets errno, if it has failed. No later sync would report that again. */
static bool end_background_sync(GrowingFile *f) {
    if (!f->is_syncing) return true;
    const struct aiocb *const pending[] = {&f->sync};
    while (aio_error(&f->sync) == EINPROGRESS) aio_suspend(pending, 1, NULL);
    const int error = aio_error(&f->sync);
    aio_return(&f->sync);
    f->is_syncing = false;
    errno = error;
    return error == 0 || error == EINVAL;
}

static void close_file(void *file) {
    GrowingFile *f = file;
    end_background_sync(f);
    close_once(&f->fd);
}

Status growing_file_open(Arena *a, const char *path, int64_t kept, GrowingFile **out) {
    GrowingFile *f = *out = NEW(a, GrowingFile);
    *f = (GrowingFile){.cx = a->cx, .path = arena_strdup(a, path), .fd = -1};
    f->size = f->written_back = kept;
    arena_defer(a, close_file, f);
    f->fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666);
    bool is_ready = f->fd >= 0 && ftruncate(f->fd, kept) == 0 && lseek(f->fd, kept, SEEK_SET) >= 0;
    return is_ready ? STATUS_OK : cannot_write(a->cx, path);
}

Status growing_file_append(GrowingFile *f, const void *data, int64_t bytes) {
    if (!write_all(f->fd, data, (size_t)bytes)) return cannot_write(f->cx, f->path);
    f->size += bytes;
    if (f->size - f->written_back < WRITE_BACK_BYTES) return STATUS_OK;
    if (f->is_syncing && aio_error(&f->sync) == EINPROGRESS) return STATUS_OK;
    if (!end_background_sync(f)) return cannot_write(f->cx, f->path);
    f->sync = (struct aiocb){.aio_fildes = f->fd, .aio_sigevent.sigev_notify = SIGEV_NONE};
    f->is_syncing = aio_fsync(O_DSYNC, &f->sync) == 0;
    f->written_back = f->size;
    return STATUS_OK;
}

Status growing_file_skip(GrowingFile *f, int64_t bytes) {
    f->written_back = f->size += bytes;
    return lseek(f->fd, f->size, SEEK_SET) >= 0 ? STATUS_OK : cannot_write(f->cx, f->path);
}

Status growing_file_sync(GrowingFile *f) {
    const bool is_synced = end_background_sync(f) && (fdatasync(f->fd) == 0 || errno == EINVAL);
    return is_synced ? STATUS_OK : cannot_write(f->cx, f->path);
}

Status folder_sync(Ctx *cx, const char *path) {
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* A folder may be writable and not readable, and not every file system syncs one. */
    if (fd < 0) return errno == EACCES ? STATUS_OK : cannot_write(cx, path);
    Status status = fsync(fd) == 0 || errno == EINVAL ? STATUS_OK : cannot_write(cx, path);
    close(fd);
    return status;
}
