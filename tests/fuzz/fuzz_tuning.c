/* Lists of sizes, and the tuner's configurations. */
#include <stdio.h>
#include <unistd.h>

#include "base/files/out_file.h"
#include "base/text.h"
#include "formats/size_list.h"
#include "formats/tuning.h"
#include "tests/fuzz/fuzz.h"

static void remove_path(void *path) { remove(path); }

/* Configurations are read by the folder, so the file gets one of its own. */
static Status read_configuration(Arena *a, const char *path) {
    char *folder = arena_printf(a, "%s.d", path), *link_path = arena_printf(a, "%s/a.json", folder);
    arena_defer(a, remove_path, folder);
    TRY(make_folders(a, folder));
    arena_defer(a, remove_path, link_path);
    if (link(path, link_path) != 0) return REFUSE(a->cx, FILE_LOC(link_path), "cannot be made");
    return tuning_read(a, folder, &(GemmTuning){0});
}

/* What is no size from its first character on may be JSON. */
Status fuzz_file(Ctx *cx, const char *path) {
    Status status = size_list_read(&cx->arena, path, &(GemmProblem){0}, &(GemmProblems){0});
    return status != STATUS_OK && strstr(cx->message, ":1:1: ")
               ? read_configuration(&cx->arena, path)
               : status;
}
