#include "base/files/lock.h"

#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/files/descriptor.h"
#include "base/files/out_file.h"

enum { WAIT_MS = 3000, POLL_US = 20000 };

typedef struct {
    const char *path;
    int fd;
    bool is_ours;
} Lock;

static void release(void *lock) {
    Lock *l = lock;
    if (l->is_ours) unlink(l->path);
    close_once(&l->fd);
}

/* The last holder may have removed the file between our opening and locking it. */
static bool is_still_linked(const Lock *l) {
    struct stat opened, named;
    return fstat(l->fd, &opened) == 0 && stat(l->path, &named) == 0 &&
           opened.st_ino == named.st_ino;
}

static Status acquire(Arena *a, const char *path, const char *target, const char *option) {
    Lock *l = NEW(a, Lock);
    *l = (Lock){.path = path, .fd = -1};
    arena_defer(a, release, l);
    struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    for (double deadline = clock_ms() + WAIT_MS; clock_ms() < deadline; usleep(POLL_US)) {
        l->fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666);
        if (l->fd < 0) return REFUSE(a->cx, FILE_LOC(path), "cannot write: %s", strerror(errno));
        if (fcntl(l->fd, F_OFD_SETLK, &whole) == 0) {
            l->is_ours = is_still_linked(l);
        } else if (errno != EAGAIN && errno != EACCES && errno != EINTR) {
            ctx_notice(a->cx, "%s: its file system has no locks, so keep other runs out of it",
                       target);
            l->is_ours = true;
        }
        if (l->is_ours) return STATUS_OK;
        release(l);
    }
    return REFUSE(a->cx, FILE_LOC(target), "another run is writing there; give each run its own %s",
                  option);
}

Status lock_folder(Arena *a, const char *folder, const char *option) {
    const char *purpose = option + strspn(option, "-");
    return acquire(a, arena_printf(a, "%s/.meshc-%s.lock", folder, purpose), folder, option);
}

Status lock_file(Arena *a, const char *path, const char *option) {
    struct stat info;
    if (stat(path, &info) == 0 && !S_ISREG(info.st_mode)) return STATUS_OK;
    const char *real = resolved_path(a, path);
    /* Hashed, since the name may already be as long as a name can be. */
    const char *name = basename(arena_strdup(a, real));
    const char *lock =
        arena_printf(a, "%s/.meshc-%016" PRIx64 ".lock", dirname(arena_strdup(a, real)),
                     XXH3_64bits(name, strlen(name)));
    return acquire(a, lock, path, option);
}
