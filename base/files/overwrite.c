#include "base/files/overwrite.h"

#include <sys/stat.h>

#include "base/files/out_file.h"
#include "base/map.h"
#include "base/text.h"

typedef struct {
    const char *path, *name;
    const char *option, *place; /* Of a target. */
} Noted;

typedef struct NamedFiles {
    VEC(Noted) reads, targets;
    Map is_read; /* By path. */
} NamedFiles;

static void forget_files(void *cx) { ((Ctx *)cx)->named_files = NULL; }

static Status keep_apart(Ctx *cx, Noted target, Noted read) {
    if (!same_file(target.path, read.path)) return STATUS_OK;
    return FAIL(cx, STATUS_USAGE, NO_LOC, "%s would overwrite %s; name another file", target.name,
                read.name);
}

Status overwrite_note_read(Ctx *cx, const char *path, const char *what) {
    NamedFiles *files = cx->named_files;
    if (!files || map_get_name(&files->is_read, path)) return STATUS_OK;
    Arena *a = &cx->arena;
    Noted read = {.path = arena_strdup(a, path)};
    read.name = what ? arena_strdup(a, what) : arena_printf(a, "%s, which is read", path);
    for (int i = 0; i < files->targets.n; i++) TRY(keep_apart(cx, files->targets.at[i], read));
    PUSH(a, &files->reads, read);
    *map_slot_name(a, &files->is_read, path) = files;
    return STATUS_OK;
}

static Noted as_target(Arena *a, const char *path, const char *option) {
    return (Noted){.path = arena_strdup(a, path),
                   .name = arena_printf(a, "%s %s", option, path),
                   .option = arena_strdup(a, option),
                   .place = resolved_path(a, path)};
}

/* An option may be repeated, or noted by two layers. */
static Status check_sole_writer(Ctx *cx, Noted target) {
    EACH_ITEM(const Noted, other, &cx->named_files->targets)
        if (same_text(other->place, target.place) && !same_text(other->option, target.option))
            return FAIL(cx, STATUS_USAGE, NO_LOC, "%s and %s both write %s; name another file",
                        other->option, target.option, target.path);
    return STATUS_OK;
}

Status overwrite_note_target(Ctx *cx, const char *path, const char *option) {
    if (!cx->named_files) {
        arena_defer(&cx->arena, forget_files, cx);
        cx->named_files = NEW(&cx->arena, NamedFiles);
    }
    NamedFiles *files = cx->named_files;
    struct stat info;
    if (stat(path, &info) == 0 && !S_ISREG(info.st_mode)) return STATUS_OK;
    Arena *a = &cx->arena;
    const Noted target = as_target(a, path, option);
    for (int i = 0; i < files->reads.n; i++) TRY(keep_apart(cx, target, files->reads.at[i]));
    TRY(check_sole_writer(cx, target));
    PUSH(a, &files->targets, target);
    return STATUS_OK;
}

Status overwrite_check_result(Ctx *cx, const char *path, const char *option) {
    if (!cx->named_files) return STATUS_OK;
    return check_sole_writer(cx, as_target(&cx->arena, path, option));
}
