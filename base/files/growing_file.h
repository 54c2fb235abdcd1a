/* Files that grow in place and outlive a failure, for work that can be taken up again. */
#pragma once

#include "base/context.h"

typedef struct GrowingFile GrowingFile;

/* Opens or creates the file, and drops all but its first `kept` bytes. It closes with `a`. */
Status growing_file_open(Arena *a, const char *path, int64_t kept, GrowingFile **out);

/* From then on the bytes survive the process, and after a sync also the host. */
Status growing_file_append(GrowingFile *f, const void *data, int64_t bytes);

/* Passes over bytes that have been written by other means. */
Status growing_file_skip(GrowingFile *f, int64_t bytes);

Status growing_file_sync(GrowingFile *f);

/* Makes the names in a folder survive the host. */
Status folder_sync(Ctx *cx, const char *path);
