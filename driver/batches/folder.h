/* DIR/.meshc, where a run over a data set keeps its work until the outputs are complete. It holds a
 * lock, the journal, and output number I as I.part, which in the end becomes DIR/NAME.npy. The
 * journal stays, so that a finished run is known as one. */
#pragma once

#include "base/context.h"

const char *work_folder(Arena *a, const char *folder);
const char *work_journal(Arena *a, const char *folder);
const char *work_part(Arena *a, const char *folder, int output);

/* Whether a run that has not ended has left finished batches there, or may have. */
bool work_is_unfinished(Arena *a, const char *folder);

/* Of the journal there; 0 if there is none that can be read. */
int work_journal_version(Arena *a, const char *folder);

void work_remove_parts(Arena *a, const char *folder);

/* The next two are for a run that is not over a data set, and refuse a folder that is locked. */

/* Refuses unfinished work, unless it is to be discarded. */
Status work_guard(Arena *a, const char *folder, bool discards);

Status work_discard(Arena *a, const char *folder);
