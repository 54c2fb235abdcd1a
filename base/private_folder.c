#include "base/private_folder.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/text.h"

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    remove(path);
    return 0;
}

static void remove_tree(void *folder) {
    nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

const char *make_private_folder(Arena *a, const char *stem) {
    const char *base = getenv("TMPDIR");
    char *folder = arena_printf(a, "%s/%s-XXXXXX", base && *base ? base : "/tmp", stem);
    if (!mkdtemp(folder)) return NULL;
    arena_defer(a, remove_tree, folder);
    return folder;
}
