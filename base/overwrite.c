#include "base/overwrite.h"

#include <pthread.h>
#include <sys/stat.h>

#include "base/map.h"
#include "base/out_file.h"

typedef struct {
    const char *path, *name;
} Noted;

typedef struct Watch {
    Ctx *cx;
    VEC(Noted) reads, targets;
    Map is_read; /* By path. */
    struct Watch *next;
} Watch;

/* One for each context that has a target. The lock guards only the list's links. */
static Watch *watches;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Watch **link_to(const Ctx *cx) {
    Watch **link = &watches;
    while (*link && (*link)->cx != cx) link = &(*link)->next;
    return link;
}

static Watch *watch_of(const Ctx *cx) {
    pthread_mutex_lock(&lock);
    Watch *w = *link_to(cx);
    pthread_mutex_unlock(&lock);
    return w;
}

static void end_watch(void *watch) {
    const Watch *w = watch;
    pthread_mutex_lock(&lock);
    *link_to(w->cx) = w->next;
    pthread_mutex_unlock(&lock);
}

static Watch *start_watch(Ctx *cx) {
    Watch *w = NEW(&cx->arena, Watch);
    w->cx = cx;
    pthread_mutex_lock(&lock);
    *link_to(cx) = w;
    pthread_mutex_unlock(&lock);
    arena_defer(&cx->arena, end_watch, w);
    return w;
}

static Status keep_apart(Ctx *cx, Noted target, Noted read) {
    if (!same_file(target.path, read.path)) return STATUS_OK;
    return FAIL(cx, STATUS_USAGE, NO_LOC, "%s would overwrite %s; name another file", target.name,
                read.name);
}

Status overwrite_note_read(Ctx *cx, const char *path, const char *what) {
    Watch *w = watch_of(cx);
    if (!w || map_get_name(&w->is_read, path)) return STATUS_OK;
    Arena *a = &cx->arena;
    Noted read = {.path = arena_strdup(a, path)};
    read.name = what ? arena_strdup(a, what) : arena_printf(a, "%s, which is read", path);
    for (int i = 0; i < w->targets.n; i++) TRY(keep_apart(cx, w->targets.at[i], read));
    PUSH(a, &w->reads, read);
    *map_slot_name(a, &w->is_read, path) = w;
    return STATUS_OK;
}

Status overwrite_note_target(Ctx *cx, const char *path, const char *option) {
    Watch *w = watch_of(cx);
    if (!w) w = start_watch(cx);
    struct stat info;
    if (stat(path, &info) != 0 || !S_ISREG(info.st_mode)) return STATUS_OK;
    Arena *a = &cx->arena;
    const Noted target = {arena_strdup(a, path), arena_printf(a, "%s %s", option, path)};
    for (int i = 0; i < w->reads.n; i++) TRY(keep_apart(cx, target, w->reads.at[i]));
    PUSH(a, &w->targets, target);
    return STATUS_OK;
}
