/* Files that grow in place and outlive a failure, for work that can be taken up again. */
#pragma once

#include "base/context.h"

typedef struct GrowingFile GrowingFile;

/* Opens or creates the file, and drops all but its first `kept` bytes. It closes with `a`. */
Status growing_file_open(Arena *a, const char *path, int64_t kept, GrowingFile **out);

/* From then on the bytes survive the process, and after a sync also the host. */
Status growing_file_append(GrowingFile *f, const void *data, int64_t bytes);
Status growing_file_sync(GrowingFile *f);

/* Makes the names in a folder survive the host. */
Status folder_sync(Ctx *cx, const char *path);

typedef enum { LOCK_HELD, LOCK_TAKEN, LOCK_UNSUPPORTED } LockResult;

/* Locks a file, which it creates, until `a` or the process ends. Waits a few seconds for another
 * holder, which may have been killed just now. */
Status lock_file(Arena *a, const char *path, LockResult *out);
