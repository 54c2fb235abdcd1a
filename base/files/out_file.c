#include "base/files/out_file.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/files/descriptor.h"
#include "base/text.h"

struct OutFile {
    Arena *arena;
    const char *path;   /* As given, for messages. */
    const char *target; /* With links followed. NULL for a pipe or device, written in place. */
    const char *folder;
    const char *temporary; /* NULL while the file has no name, and after the commit. */
    int fd;                /* Negative once closed. */
    bool synced;
};

static void discard(void *file) {
    OutFile *f = file;
    close_once(&f->fd);
    if (f->temporary) unlink(f->temporary);
}

static Status cannot_write(const OutFile *f, Status status) {
    return FAIL(f->arena->cx, status, FILE_LOC(f->path), "cannot write: %s", strerror(errno));
}

static const char *folder_of(Arena *a, const char *path) {
    return strchr(path, '/') ? arena_strndup(a, path, (size_t)(basename(path) - path)) : "./";
}

static const char *descriptor_path(const OutFile *f) {
    return arena_printf(f->arena, "/proc/self/fd/%d", f->fd);
}

static const char *temporary_name(const OutFile *f, const char *prefix, int attempt) {
    return arena_printf(f->arena, "%s%s%ld-%p-%d", f->folder, prefix, (long)getpid(),
                        (const void *)f, attempt);
}

/* Links the open file under an unused name beside the target, or creates one there. */
static bool claim_temporary_name(OutFile *f) {
    const char *unnamed = f->fd >= 0 ? descriptor_path(f) : NULL;
    for (int attempt = 0;; attempt++) {
        const char *name = temporary_name(f, ".meshc-", attempt);
        if (!unnamed) f->fd = open(name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (unnamed ? !linkat(AT_FDCWD, unnamed, AT_FDCWD, name, AT_SYMLINK_FOLLOW) : f->fd >= 0) {
            f->temporary = name;
            return true;
        }
        if (errno != EEXIST) return false;
    }
}

/* A file without a name vanishes even if we are killed. Not every file system offers one. */
static bool open_temporary(OutFile *f) {
    f->fd = open(f->folder, O_RDWR | O_TMPFILE | O_CLOEXEC, 0666);
    if (f->fd >= 0 && access(descriptor_path(f), F_OK) == 0) return true;
    close_once(&f->fd);
    return claim_temporary_name(f);
}

Status out_file_create(Arena *a, const char *path, OutFile **out) {
    OutFile *f = *out = NEW(a, OutFile);
    *f = (OutFile){.arena = a, .path = arena_strdup(a, path), .fd = -1};
    arena_defer(a, discard, f);

    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (!exists && (errno != ENOENT || !*path)) return cannot_write(f, STATUS_REFUSED);
    if (exists && !S_ISREG(old.st_mode)) {
        f->fd = open(path, O_WRONLY | O_CLOEXEC);
        return f->fd >= 0 ? STATUS_OK : cannot_write(f, STATUS_REFUSED);
    }
    char resolved[PATH_MAX];
    f->target = exists && realpath(path, resolved) ? arena_strdup(a, resolved) : f->path;
    f->folder = folder_of(a, f->target);
    if (!open_temporary(f)) return cannot_write(f, STATUS_REFUSED);
    if (exists) fchmod(f->fd, old.st_mode & 0777);
    return STATUS_OK;
}

Status out_file_write(OutFile *f, const void *data, size_t bytes) {
    return write_all(f->fd, data, bytes) ? STATUS_OK : cannot_write(f, STATUS_FAILED);
}

Status out_file_overwrite(OutFile *f, int64_t offset, const void *data, size_t bytes) {
    bool written = lseek(f->fd, offset, SEEK_SET) >= 0 && write_all(f->fd, data, bytes);
    return written && lseek(f->fd, 0, SEEK_END) >= 0 ? STATUS_OK : cannot_write(f, STATUS_FAILED);
}

const char *out_file_path(const OutFile *f) { return f->path; }

const char *out_file_folder(const OutFile *f) { return f->folder; }

int out_file_descriptor(const OutFile *f) { return f->fd; }

Status out_file_name(OutFile *f, const char *prefix, const char **out) {
    if (!f->temporary && !claim_temporary_name(f)) return cannot_write(f, STATUS_FAILED);
    int attempt = 0;
    do *out = temporary_name(f, prefix, attempt++);
    while (access(*out, F_OK) == 0);
    if (rename(f->temporary, *out) != 0) return cannot_write(f, STATUS_FAILED);
    f->temporary = *out;
    return STATUS_OK;
}

Status out_file_copy(OutFile *f, const OutFile *from) {
    /* Opening it anew shows what other hosts have written. */
    int *fd = NEW(f->arena, int);
    *fd = open(from->temporary ? from->temporary : descriptor_path(from), O_RDONLY | O_CLOEXEC);
    arena_defer(f->arena, close_once, fd);
    char piece[1 << 16];
    for (ssize_t got = 1; got != 0;) {
        got = read(*fd, piece, sizeof piece);
        if (got < 0 && errno != EINTR) return cannot_write(f, STATUS_FAILED);
        if (got > 0) TRY(out_file_write(f, piece, (size_t)got));
    }
    return STATUS_OK;
}

static Status sync_once(OutFile *f) {
    if (f->target && !f->synced && fdatasync(f->fd) != 0 && errno != EINVAL)
        return cannot_write(f, STATUS_FAILED);
    f->synced = true;
    return STATUS_OK;
}

/* From here until the rename, a kill would leave the file behind. */
static Status name_and_close(OutFile *f) {
    if (f->fd < 0) return STATUS_OK;
    if (f->target && !f->temporary && !claim_temporary_name(f))
        return cannot_write(f, STATUS_FAILED);
    int closed = close(f->fd);
    f->fd = -1;
    return closed == 0 ? STATUS_OK : cannot_write(f, STATUS_FAILED);
}

Status out_file_finish(OutFile *f) {
    if (f->target && f->fd < sysconf(_SC_OPEN_MAX) / 2) {
        sync_file_range(f->fd, 0, 0, SYNC_FILE_RANGE_WRITE); /* The sync reports any failure. */
        return STATUS_OK;
    }
    TRY(sync_once(f));
    return name_and_close(f);
}

Status out_files_sync(OutFile *const *files, int n) {
    for (int i = 0; i < n; i++) TRY(sync_once(files[i]));
    return STATUS_OK;
}

Status out_files_commit(OutFile *const *files, int n) {
    TRY(out_files_sync(files, n));
    for (int i = 0; i < n; i++) TRY(name_and_close(files[i]));
    for (int i = 0; i < n; i++) {
        OutFile *f = files[i];
        if (f->temporary && rename(f->temporary, f->target) != 0)
            return cannot_write(f, STATUS_FAILED);
        f->temporary = NULL;
    }
    return STATUS_OK;
}

Status out_file_try(Arena *a, const char *path) {
    struct stat old;
    /* Opening and closing a pipe would end its reader's input. */
    if (stat(path, &old) == 0 && S_ISFIFO(old.st_mode)) return STATUS_OK;
    Arena *brief = arena_child(a);
    OutFile *trial = NULL;
    Status status = out_file_create(brief, path, &trial);
    arena_reset(brief);
    return status;
}

Status write_whole_file(Arena *a, const char *path, const void *data, size_t bytes) {
    OutFile *f;
    TRY(out_file_create(a, path, &f));
    TRY(out_file_write(f, data, bytes));
    return out_file_commit(f);
}

static bool make_folder(const char *path) {
    if (mkdir(path, 0777) == 0) return true;
    int cause = errno == EEXIST ? ENOTDIR : errno;
    struct stat info;
    if (stat(path, &info) == 0 && S_ISDIR(info.st_mode)) return true;
    errno = cause;
    return false;
}

Status make_folders(Arena *a, const char *path) {
    size_t length = strlen(path);
    for (size_t end = length ? 1 : 0; end <= length; end++)
        if ((end == length || path[end] == '/') && !make_folder(arena_strndup(a, path, end)))
            return REFUSE(a->cx, FILE_LOC(path), "cannot make this folder: %s", strerror(errno));
    return STATUS_OK;
}

const char *resolved_path(Arena *a, const char *path) {
    const char *at = *path == '/' ? "/" : ".";
    char resolved[PATH_MAX], *rest = arena_printf(a, "./%s", path);
    for (const char *name; (name = strsep(&rest, "/"));) {
        const char *next = arena_printf(a, "%s/%s", at, name);
        if (realpath(next, resolved))
            at = arena_strdup(a, resolved);
        else if (same_text(name, ".."))
            at = arena_strndup(a, at, strlen(folder_of(a, at)) - 1);
        else if (*name && !same_text(name, "."))
            at = next;
    }
    return at;
}

bool same_file(const char *a, const char *b) {
    struct stat x, y;
    return stat(a, &x) == 0 && stat(b, &y) == 0 && x.st_dev == y.st_dev && x.st_ino == y.st_ino;
}
