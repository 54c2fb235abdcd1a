/* Temporary files with a name, which a process that does not end by itself should still remove. */
#pragma once

#include "base/context.h"

/* Until `a` ends, the file is removed if SIGINT, SIGTERM or SIGHUP end the process. For the program
 * alone, and its main thread. */
void leftover_add(Arena *a, const char *path);

/* Removes them now, before an abort. Any thread may call it. */
void leftovers_remove(void);
