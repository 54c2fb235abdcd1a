/* A file that is read in pieces with pread, so that only what is asked for becomes resident. */
#pragma once

#include "base/context.h"

typedef struct DataFile {
    const char *path;
    int64_t size;
    /* Optional: XXH3 of each `chunk_bytes` from `checked_from` to the end of the file. A read
     * verifies the chunks that it touches, each once. */
    const uint64_t *checksums;
    int64_t checked_from, chunk_bytes;
    bool reopens; /* For each read, since a model may have more files than may be open at once. */

    bool *verified;
    Arena *arena;
    int fd; /* Negative until the first read. */
} DataFile;

/* Opens a regular file, which closes with `a`. */
Status data_file_open(Arena *a, const char *path, DataFile **out);

/* Names a file without touching it. The first read opens it, and refuses another size. */
DataFile *data_file_refer(Arena *a, const char *path, int64_t size);

Status data_file_read(DataFile *f, int64_t offset, int64_t bytes, void *to);

enum { CHECKED_CHUNK_BYTES = 256 << 10 };

/* Unless it has checksums, reads the file through and gives it some. */
Status data_file_add_checksums(DataFile *f);

/* Reads a whole file, or a pipe, of at most `limit` bytes. A NUL follows the contents. */
Status read_whole_file(Arena *a, const char *path, int64_t limit, char **data, size_t *length);
