/* Files that are written whole or not at all: the bytes go to a temporary file beside the
 * target, which replaces it on commit. Without a commit, the arena removes the temporary. */
#pragma once

#include "base/context.h"

typedef struct OutFile OutFile;

Status out_file_create(Arena *a, const char *path, OutFile **out);
Status out_file_write(OutFile *f, const void *data, size_t bytes);

/* Replaces bytes that were written before, such as a header that depends on what follows it. */
Status out_file_overwrite(OutFile *f, int64_t offset, const void *data, size_t bytes);

const char *out_file_path(const OutFile *f);

/* Where the temporary lies. NULL for a pipe or device, which is written in place. */
const char *out_file_folder(const OutFile *f);

/* For writing the temporary by other means: its descriptor, which can also be read, and a name for
 * it that begins with `prefix`. From then on a kill would leave it behind. */
int out_file_descriptor(const OutFile *f);
Status out_file_name(OutFile *f, const char *prefix, const char **out);

/* Appends all that has been written to another one, which is a regular file. */
Status out_file_copy(OutFile *f, const OutFile *from);

/* For each file of a set, once it is written. Starts its way to the disk, so that the set waits
 * for that together. If descriptors are short, it waits now and closes the file. */
Status out_file_finish(OutFile *f);

/* Waits until all are on disk. */
Status out_files_sync(OutFile *const *files, int n);

/* Puts the files in place, in their order, once all are on disk: a full disk replaces none. */
Status out_files_commit(OutFile *const *files, int n);

static inline Status out_file_commit(OutFile *f) { return out_files_commit(&f, 1); }

/* Refuses now a path that out_file_create would refuse. */
Status out_file_try(Arena *a, const char *path);

Status write_whole_file(Arena *a, const char *path, const void *data, size_t bytes);

/* Like `mkdir -p`. */
Status make_folders(Arena *a, const char *path);

/* Where a write to `path` lands once its folders are made: an absolute path without links. */
const char *resolved_path(Arena *a, const char *path);

/* Whether both paths lead to one file that exists. */
bool same_file(const char *a, const char *b);
