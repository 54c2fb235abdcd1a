#include "driver/batches/folder.h"

#include <dirent.h>
#include <unistd.h>

#include "base/files/lock.h"
#include "base/names.h"
#include "formats/journal.h"

const char *work_folder(Arena *a, const char *folder) {
    return arena_printf(a, "%s/.meshc", folder);
}

const char *work_journal(Arena *a, const char *folder) {
    return arena_printf(a, "%s/journal", work_folder(a, folder));
}

const char *work_part(Arena *a, const char *folder, int output) {
    return arena_printf(a, "%s/%d.part", work_folder(a, folder), output);
}

static int count_parts(Arena *a, const char *folder, bool removing) {
    int count = 0;
    DIR *work = opendir(work_folder(a, folder));
    for (const struct dirent *e; work && (e = readdir(work));) {
        if (!glob_matches("*.part", e->d_name)) continue;
        if (removing) unlinkat(dirfd(work), e->d_name, 0);
        count++;
    }
    if (work) closedir(work);
    return count;
}

void work_remove_parts(Arena *a, const char *folder) { count_parts(a, folder, true); }

bool work_is_unfinished(Arena *a, const char *folder) {
    if (count_parts(a, folder, false) == 0) return false;
    Arena *brief = arena_child(a);
    Journal journal;
    bool is_empty = journal_open(brief, work_journal(brief, folder), &journal) == STATUS_OK &&
                    journal.n_entries == 0;
    arena_reset(brief);
    a->cx->message[0] = '\0';
    return !is_empty;
}

int work_journal_version(Arena *a, const char *folder) {
    Arena *brief = arena_child(a);
    Journal journal;
    bool is_sound = journal_open(brief, work_journal(brief, folder), &journal) == STATUS_OK;
    arena_reset(brief);
    a->cx->message[0] = '\0';
    return is_sound ? journal.version : 0;
}

/* The lock is taken again for writing the outputs. */
Status work_guard(Arena *a, const char *folder, bool discards) {
    if (access(work_folder(a, folder), F_OK) != 0) return STATUS_OK;
    Arena *brief = arena_child(a);
    TRY(lock_folder(brief, folder, "--output-dir"));
    arena_reset(brief);
    if (discards || !work_is_unfinished(a, folder)) return STATUS_OK;
    return REFUSE(a->cx, FILE_LOC(folder),
                  "holds the finished batches of a run over a data set that has not ended; choose "
                  "another --output-dir, or add --restart to discard them");
}

Status work_discard(Arena *a, const char *folder) {
    TRY(lock_folder(a, folder, "--output-dir"));
    work_remove_parts(a, folder);
    return STATUS_OK;
}
