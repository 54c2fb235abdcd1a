#include "launcher/comm/shared_file.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "base/files/descriptor.h"
#include "base/text.h"
#include "launcher/comm/remote_reader.h"
#include "launcher/process/leftovers.h"

/* ---- The proof */

#define FIRST_MARK (INT64_C(1) << 61)
#define WRITERS_MARK                                                                               \
    (FIRST_MARK - 1) /* Locked by each rank that has the file open for writing.                    \
                      */

/* What rank 0 says of a file. */
typedef struct {
    int64_t mark; /* The byte that it has locked; 0 if the file system has no locks. */
    int64_t size, index;
    int64_t process, descriptor;
    Stamp stamp;
} Claim;

static bool set_lock(int fd, int command, short type, int64_t start, int64_t length) {
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
    while (fcntl(fd, command, &range) != 0)
        if (errno != EINTR) return false;
    return true;
}

/* The lock lasts as long as the file is open. */
static Claim claim_file(int fd, int64_t size) {
    Claim c = {.size = size, .process = getpid(), .descriptor = fd};
    struct stat info;
    uint64_t bits = 0;
    if (fstat(fd, &info) == 0) c.stamp = stamp_of(&info);
    if (getrandom(&bits, sizeof bits, 0) != sizeof bits) return c;
    c.mark = FIRST_MARK + (int64_t)(bits % FIRST_MARK);
    if (!set_lock(fd, F_OFD_SETLK, F_RDLCK, c.mark, 1)) c.mark = 0;
    return c;
}

static bool sees_mark(int fd, const Claim *c) {
    struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = c->mark, .l_len = 1};
    return c->mark && fcntl(fd, F_OFD_GETLK, &range) == 0 && range.l_type == F_RDLCK &&
           range.l_start == c->mark && range.l_len == 1;
}

static bool is_beside_rank_0(const World *w) { return !w->hosts.n || w->hosts.at[w->rank] == 0; }

static int open_regular(const char *path, int access, struct stat *info) {
    if (stat(path, info) != 0 || !S_ISREG(info->st_mode)) return -1;
    int fd = open(path, access | O_CLOEXEC | O_NONBLOCK);
    if (fd >= 0 && fstat(fd, info) != 0) close_once(&fd);
    return fd;
}

/* Opens rank 0's very file under one of `paths`, or gives -1. On rank 0's host the file needs no
 * name, and to be read it needs no lock. */
static int find_file(Arena *a, const World *w, const Claim *c, StringVec paths, int access) {
    const bool is_near = is_beside_rank_0(w);
    for (int i = is_near ? -1 : 0; i < paths.n; i++) {
        const char *path =
            i >= 0 ? paths.at[i]
                   : arena_printf(a, "/proc/%ld/fd/%ld", (long)c->process, (long)c->descriptor);
        struct stat info;
        const bool has_inode = is_near && stat(path, &info) == 0 &&
                               stamp_of(&info).device == c->stamp.device &&
                               stamp_of(&info).inode == c->stamp.inode;
        if (i < 0 && !has_inode) continue;
        /* To open for writing may already copy a file, as an overlay does. */
        int fd = open_regular(path, O_RDONLY, &info);
        if (fd >= 0 && access != O_RDONLY && sees_mark(fd, c)) {
            close(fd);
            fd = open_regular(path, access, &info);
            /* Before the proof, so that the lock is there by the time that rank 0 is gone. */
            if (fd >= 0 && !set_lock(fd, F_OFD_SETLK, F_RDLCK, WRITERS_MARK, 1)) close_once(&fd);
        }
        if (fd >= 0 && (sees_mark(fd, c) || (has_inode && access == O_RDONLY))) return fd;
        close_once(&fd);
    }
    return -1;
}

/* Gives every rank rank 0's claim, and the path as it was given and from the root. */
static Status share_claim(Arena *a, const World *w, const char *path, Claim *c, StringVec *paths) {
    char whole[PATH_MAX];
    *paths = (StringVec){0};
    if (w->rank == 0 && path) {
        PUSH(a, paths, path);
        if (realpath(path, whole) && !same_text(path, whole))
            PUSH(a, paths, arena_strdup(a, whole));
    }
    TRY(world_share(a->cx, w, c, sizeof *c));
    return world_share_texts(a, w, paths);
}

/* ---- Reading */

static void take_file(DataFile *f, int fd, const Claim *c) {
    struct stat info;
    f->fd = fd;
    if (fd >= 0 && fstat(fd, &info) == 0) f->stamp = stamp_of(&info);
    f->fetches = fd < 0 || f->stamp.modified_ns != c->stamp.modified_ns;
}

static Status use_copies(Arena *a, const World *w, DataFile *f, StringVec paths) {
    struct stat info;
    for (int i = 0; f->fetches && f->fd < 0 && i < paths.n; i++) {
        f->fd = open_regular(paths.at[i], O_RDONLY, &info);
        if (f->fd >= 0 && info.st_size != f->size) close_once(&f->fd);
    }
    const bool has_copy = f->fetches && f->fd >= 0;
    int none_has = !has_copy;
    TRY(world_least(a->cx, w, &none_has));
    if (none_has) return STATUS_OK;
    DataFile summed = *f; /* So that rank 0's own reads are not verified too. */
    summed.checksums = NULL;
    TRY(world_agree(a->cx, w, w->rank == 0 ? data_file_add_checksums(&summed) : STATUS_OK));
    const size_t bytes = (size_t)ceil_div(f->size, CHECKED_CHUNK_BYTES) * sizeof(uint64_t);
    uint64_t *checksums = w->rank == 0 ? (uint64_t *)summed.checksums : arena_alloc(a, bytes, 1);
    TRY(world_share(a->cx, w, checksums, bytes));
    if (!has_copy) return STATUS_OK;
    f->checksums = checksums;
    f->chunk_bytes = CHECKED_CHUNK_BYTES;
    f->fetches = false;
    return STATUS_OK;
}

Status shared_source_open(Arena *a, const World *w, DataFile *original, bool tries_copies,
                          SharedSource *out) {
    *out = (SharedSource){.file = original, .n_readers = 1};
    if (w->size == 1) return STATUS_OK;
    Claim c = {0};
    StringVec paths;
    if (w->rank == 0) {
        c = claim_file(original->fd, original->size);
        c.stamp = original->stamp;
        c.index = remote_reader_offer(a, w, original);
    }
    TRY(share_claim(a, w, w->rank == 0 ? original->path : NULL, &c, &paths));
    if (!paths.n || c.size < 0) return world_refuse_damaged(a->cx, w, "name of a file");
    if (w->rank != 0) {
        out->file = data_file_refer(a, paths.at[0], c.size);
        take_file(out->file, find_file(a, w, &c, paths, O_RDONLY), &c);
        remote_reader_attach(w, out->file, c.index);
    }
    if (tries_copies) TRY(use_copies(a, w, out->file, paths));
    bool *fetch = NEW_ARRAY(a, bool, w->size);
    TRY(world_gather(a->cx, w, &out->file->fetches, sizeof *fetch, fetch));
    TRY(world_share(a->cx, w, fetch, (size_t)w->size * sizeof *fetch));
    out->n_readers = 0;
    for (int rank = 0; rank < w->size; rank++) {
        if (rank == w->rank) out->reader = fetch[rank] ? -1 : out->n_readers;
        out->n_readers += !fetch[rank];
    }
    return STATUS_OK;
}

Status shared_source_checksum(const SharedSource *s, Checksum *sum, int stream, Extents runs,
                              int64_t start) {
    if (s->reader < 0) return STATUS_OK;
    const bool by_runs = runs.count > 1;
    int64_t *divided = by_runs ? &runs.count : &runs.bytes;
    const int64_t each = ceil_div(*divided, s->n_readers);
    const int64_t first = min_i64(each * s->reader, *divided);
    *divided = min_i64(each, *divided - first);
    runs.offset += first * (by_runs ? runs.stride : 1);
    return checksum_add_file(sum, stream, runs, s->file, start);
}

Status checksum_gather(Arena *a, const World *w, Checksum *sum) {
    Checksum *all = NEW_ARRAY(a, Checksum, w->size);
    TRY(world_gather(a->cx, w, sum, sizeof *sum, all));
    for (int rank = 1; w->rank == 0 && rank < w->size; rank++) checksum_join(sum, all[rank]);
    return STATUS_OK;
}

/* ---- Writing */

/* Runs that are this short and this close are set into what the file holds, a span at a time. */
enum { SHORT_RUN_BYTES = 512, CLOSE_STRIDE = 4096, SPAN_BYTES = 256 << 10 };

#define SHARED_PREFIX ".meshc-shared-"

struct SharedFile {
    Arena *arena;
    const World *world;
    const char *path; /* For messages. */
    int fd;           /* Negative if rank 0 writes for this rank. */
    Claim claim;
    char *span; /* Made when first needed. */
};

static Status cannot_write(const SharedFile *f) {
    return FAIL(f->arena->cx, STATUS_FAILED, FILE_LOC(f->path), "cannot write: %s",
                strerror(errno));
}

static bool write_at(int fd, const char *data, int64_t bytes, int64_t offset) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t put = pwrite(fd, data + done, (size_t)(bytes - done), offset + done);
        if (put < 0 && errno != EINTR) return false;
        if (put > 0) done += put;
    }
    return true;
}

/* What lies beyond the file's end is zeros. */
static bool read_at(int fd, char *data, int64_t bytes, int64_t offset) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t got = pread(fd, data + done, (size_t)(bytes - done), offset + done);
        if (got < 0 && errno != EINTR) return false;
        if (got == 0) memset(data + done, 0, (size_t)(bytes - done));
        if (got >= 0) done = got ? done + got : bytes;
    }
    return true;
}

/* Each write holds a lock on its span: alone if it writes back the bytes between its runs. On NFS
 * that also makes a client drop what it has cached, send just the bytes that were written rather
 * than whole pages, and flush them when it lets go. Without locks, rank 0 is the only writer. */
static Status write_span(SharedFile *f, Extents runs, const char *data, bool merges) {
    const int64_t span = (runs.count - 1) * runs.stride + runs.bytes;
    if (f->claim.mark &&
        !set_lock(f->fd, F_OFD_SETLKW, merges ? F_WRLCK : F_RDLCK, runs.offset, span))
        return cannot_write(f);
    bool done = !merges || read_at(f->fd, f->span, span, runs.offset);
    for (int64_t i = 0; done && i < runs.count; i++, data += runs.bytes)
        if (merges)
            memcpy(f->span + i * runs.stride, data, (size_t)runs.bytes);
        else
            done = write_at(f->fd, data, runs.bytes, runs.offset + i * runs.stride);
    if (merges) done = done && write_at(f->fd, f->span, span, runs.offset);
    Status status = done ? STATUS_OK : cannot_write(f);
    if (f->claim.mark && !set_lock(f->fd, F_OFD_SETLK, F_UNLCK, runs.offset, span) && done)
        status = cannot_write(f);
    /* The disk starts at once, which leaves little for the sync, and that reports any failure. */
    if (runs.count == 1 && span >= SPAN_BYTES)
        sync_file_range(f->fd, runs.offset, span, SYNC_FILE_RANGE_WRITE);
    return status;
}

static Status write_here(void *file, Extents runs, const void *data) {
    SharedFile *f = file;
    if (runs.count == 1 || runs.bytes >= SHORT_RUN_BYTES || runs.stride > CLOSE_STRIDE)
        return write_span(f, runs, data, false);
    if (!f->span) f->span = arena_try_bulk(f->arena, SPAN_BYTES);
    if (!f->span) return FAIL(f->arena->cx, STATUS_FAILED, NO_LOC, "out of memory");
    const int64_t together = SPAN_BYTES / runs.stride;
    for (int64_t i = 0; i < runs.count; i += together) {
        Extents some = runs;
        some.offset += i * runs.stride;
        some.count = min_i64(runs.count - i, together);
        TRY(write_span(f, some, (const char *)data + i * runs.bytes, true));
    }
    return STATUS_OK;
}

Status shared_file_write(SharedFile *f, Extents runs, const void *data) {
    if (runs.count == 0 || runs.bytes == 0) return STATUS_OK;
    if (f->fd >= 0) return write_here(f, runs, data);
    return remote_write(f->arena->cx, f->world, f->claim.index, runs, data);
}

Status shared_file_sync(SharedFile *f) {
    return f->fd < 0 || fdatasync(f->fd) == 0 || errno == EINVAL ? STATUS_OK : cannot_write(f);
}

static SharedFile *shared_file_new(Arena *a, const World *w) {
    SharedFile *f = NEW(a, SharedFile);
    *f = (SharedFile){.arena = a, .world = w, .fd = -1};
    arena_defer(a, close_once, &f->fd);
    return f;
}

/* On rank 0. Takes the descriptor, which is negative after a failure. */
static Status offer(SharedFile *f, const char *path, int fd, int64_t size) {
    f->path = path;
    f->fd = fd;
    if (fd < 0) return cannot_write(f);
    f->claim = claim_file(fd, size);
    if (f->world->size > 1)
        f->claim.index = remote_reader_accept(f->arena, f->world,
                                              (Sink){.size = size, .write = write_here, .user = f});
    return STATUS_OK;
}

/* The ranks that have not found the file look for it under `path`, which may be NULL. */
static Status join(SharedFile *f, const char *path) {
    Arena *a = f->arena;
    StringVec paths, shown = {0};
    TRY(share_claim(a, f->world, path, &f->claim, &paths));
    if (f->fd < 0) f->fd = find_file(a, f->world, &f->claim, paths, O_RDWR);
    if (f->world->rank == 0) PUSH(a, &shown, f->path);
    TRY(world_share_texts(a, f->world, &shown));
    if (!shown.n) return world_refuse_damaged(a->cx, f->world, "name of a file");
    f->path = shown.at[0];
    return STATUS_OK;
}

Status shared_file_open(Arena *a, const World *w, const char *path, int64_t size,
                        SharedFile **out) {
    SharedFile *f = *out = shared_file_new(a, w);
    Status status = STATUS_OK;
    if (w->rank == 0) status = offer(f, path, open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW), size);
    TRY(world_agree(a->cx, w, status));
    return join(f, path);
}

static bool is_locked(int fd) {
    struct flock any = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    return fcntl(fd, F_OFD_GETLK, &any) == 0 && any.l_type != F_UNLCK;
}

static Status replace_by_copy(Arena *a, DataFile *old, int64_t kept) {
    OutFile *copy;
    TRY(out_file_create(a, old->path, &copy));
    char *piece = arena_alloc(a, SPAN_BYTES, 1);
    for (int64_t at = 0; at < kept; at += SPAN_BYTES) {
        const int64_t bytes = min_i64(kept - at, SPAN_BYTES);
        TRY(data_file_read(old, at, bytes, piece));
        TRY(out_file_write(copy, piece, (size_t)bytes));
    }
    return out_file_commit(copy);
}

Status shared_file_shut_out_writers(Arena *a, const char *path, int64_t kept) {
    Arena *brief = arena_child(a);
    DataFile *file;
    TRY(data_file_open(brief, path, &file));
    if (is_locked(file->fd)) {
        ctx_notice(a->cx, "%s: a rank of an earlier job still has it open; going on in a copy",
                   path);
        TRY(replace_by_copy(brief, file, kept));
    }
    arena_reset(brief);
    return STATUS_OK;
}

/* Those of jobs that were killed. A job that lives has a lock on its own. */
static void remove_leftovers(const char *folder) {
    DIR *all = opendir(folder);
    for (const struct dirent *e; all && (e = readdir(all));) {
        if (!after_prefix(e->d_name, SHARED_PREFIX)) continue;
        int fd = openat(dirfd(all), e->d_name, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW);
        struct flock any = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
        if (fd >= 0 && fcntl(fd, F_OFD_GETLK, &any) == 0 && any.l_type == F_UNLCK)
            unlinkat(dirfd(all), e->d_name, 0);
        close_once(&fd);
    }
    if (all) closedir(all);
}

static Status offer_out_file(SharedFile *f, OutFile *file, int64_t size) {
    TRY(offer(f, out_file_path(file), fcntl(out_file_descriptor(file), F_DUPFD_CLOEXEC, 0), size));
    return ftruncate(f->fd, size) == 0 ? STATUS_OK : cannot_write(f);
}

static Status join_by_name(SharedFile *f, OutFile *file) {
    const char *name = NULL;
    Status status = f->world->rank == 0 ? out_file_name(file, SHARED_PREFIX, &name) : STATUS_OK;
    if (name && status == STATUS_OK) leftover_add(f->arena, name);
    TRY(world_agree(f->arena->cx, f->world, status));
    return join(f, name);
}

/* A file without a name vanishes even if the job is killed. So it gets one only if a rank that has
 * not found it does find an empty one beside it. */
static Status would_name_help(const SharedFile *f, int *helps) {
    const World *w = f->world;
    Arena *a = arena_child(f->arena);
    SharedFile *trial = shared_file_new(a, w);
    OutFile *empty = NULL;
    Status status = w->rank == 0 ? out_file_create(a, f->path, &empty) : STATUS_OK;
    if (empty && status == STATUS_OK) status = offer_out_file(trial, empty, 0);
    TRY(world_agree(a->cx, w, status));
    TRY(join_by_name(trial, empty));
    int is_useless = f->fd >= 0 || trial->fd < 0;
    close_once(&trial->fd);
    status = world_least(a->cx, w, &is_useless);
    *helps = !is_useless;
    arena_reset(a);
    return status;
}

Status shared_file_create(Arena *a, const World *w, OutFile *file, int64_t size, SharedFile **out) {
    SharedFile *f = *out = shared_file_new(a, w);
    if (w->rank == 0) remove_leftovers(out_file_folder(file));
    TRY(world_agree(a->cx, w, w->rank == 0 ? offer_out_file(f, file, size) : STATUS_OK));
    TRY(join(f, NULL));
    int is_settled = f->fd >= 0 || !f->claim.mark, helps = false;
    TRY(world_least(a->cx, w, &is_settled));
    if (!is_settled) TRY(would_name_help(f, &helps));
    return helps ? join_by_name(f, file) : STATUS_OK;
}
