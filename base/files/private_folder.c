#include "base/files/private_folder.h"

#include <dirent.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    remove(path);
    return 0;
}

static void remove_tree(void *folder) {
    nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static const char *base_folder(void) {
    const char *base = getenv("TMPDIR");
    return base && *base ? base : "/tmp";
}

const char *make_private_folder(Arena *a, const char *stem) {
    char *folder = arena_printf(a, "%s/%s-XXXXXX", base_folder(), stem);
    if (!mkdtemp(folder)) return NULL;
    arena_defer(a, remove_tree, folder);
    return folder;
}

bool remove_private_folders(const char *stem) {
    DIR *all = opendir(base_folder());
    bool found = false;
    for (const struct dirent *entry; all && (entry = readdir(all));) {
        char path[PATH_MAX];
        struct stat info;
        snprintf(path, sizeof path, "%s/%s", base_folder(), entry->d_name);
        if (!after_prefix(entry->d_name, stem) || lstat(path, &info) != 0 ||
            !S_ISDIR(info.st_mode) || info.st_uid != geteuid())
            continue;
        remove_tree(path);
        found = true;
    }
    if (all) closedir(all);
    return found;
}
