/* Keeps a file that the user names as an output from replacing one that is read or written for the
 * same work. Whichever of the two is noted second is refused as wrong usage, so note a target
 * before writing it. base/files/data_file.h notes all that it opens. Links count; pipes and devices
 * do not. */
#pragma once

#include "base/context.h"

/* `what` stands for the file in the refusal, as in "the model". If it is NULL, the path does. */
Status overwrite_note_read(Ctx *cx, const char *path, const char *what);

/* `option` has led to this path. Reads are noted from the first target until cx->arena is reset. */
Status overwrite_note_target(Ctx *cx, const char *path, const char *option);

/* For a file that `option` writes and that may replace one that is read: it must be no target. */
Status overwrite_check_result(Ctx *cx, const char *path, const char *option);
