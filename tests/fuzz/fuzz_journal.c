/* The journal of a run over a data set. */
#include "driver/batches/settings.h"
#include "tests/fuzz/fuzz.h"

Status fuzz_file(Ctx *cx, const char *path) {
    Journal journal;
    TRY(journal_open(&cx->arena, path, &journal));
    for (int64_t i = 0; i < journal.n_entries; i++)
        TRY(journal_entry(&journal, i, &(JournalEntry){0}));
    return check_settings(&cx->arena, ".", &journal.settings, &(Settings){0});
}
