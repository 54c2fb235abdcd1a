/* A file that is read in pieces with pread, so that only what is asked for becomes resident. */
#pragma once

#include "base/context.h"
#include "base/map.h"

/* `count` runs of `bytes` bytes each, which start `stride` apart and do not overlap. */
typedef struct {
    int64_t offset, bytes, count, stride;
} Extents;

/* Tells one state of a file from another, on one host. All zero while it is unknown. */
typedef struct {
    int64_t device, inode, modified_ns;
} Stamp;

struct stat;
Stamp stamp_of(const struct stat *info);

/* No read gives bytes of another file at the same path, or of a later state of this one. */
typedef struct DataFile DataFile;
struct DataFile {
    const char *path;
    int64_t size;
    /* Optional: XXH3 of each `chunk_bytes` from `checked_from` to the end of the file. A read
     * verifies the chunks that it touches. Without them it verifies the stamp. */
    const uint64_t *checksums;
    int64_t checked_from, chunk_bytes;
    Stamp stamp;
    bool reopens; /* For each read, since a model may have more files than may be open at once. */

    /* Optional: another way to the same bytes, which is taken from the first read that fails. */
    Status (*fetch)(const DataFile *f, Extents runs, char *to, int64_t to_stride);
    void *backing;
    bool fetches;

    Arena *arena;
    int fd; /* Negative until the first read. */
};

typedef struct {
    const char *path;
    uint64_t digest; /* Of the contents. */
} LoggedFile;

/* While `cx->file_log` is set, each file that is opened is read through and noted here, and gets
 * checksums. So all later reads give the very bytes that its digest stands for, or fail. */
typedef struct FileLog {
    Arena *arena; /* Outlives the files. */
    VEC(LoggedFile) files;
    Map checked; /* By path, a DataFile that has the size and the checksums. */
} FileLog;

/* Opens a regular file, which closes with `a`. */
Status data_file_open(Arena *a, const char *path, DataFile **out);

/* Names a file without touching it. The first read opens it, and refuses another size. */
DataFile *data_file_refer(Arena *a, const char *path, int64_t size);

Status data_file_read(DataFile *f, int64_t offset, int64_t bytes, void *to);

/* Puts the runs `to_stride` bytes apart. */
Status data_file_read_extents(DataFile *f, Extents runs, void *to, int64_t to_stride);

/* Opens the file now, unless it `reopens`, so that it stays readable if it is replaced. */
Status data_file_hold(DataFile *f);

enum { CHECKED_CHUNK_BYTES = 256 << 10 };

/* Unless it has checksums, reads the file through and gives it some. */
Status data_file_add_checksums(DataFile *f);

/* Reads a whole file, or a pipe, of at most `limit` bytes. A NUL follows the contents. */
Status read_whole_file(Arena *a, const char *path, int64_t limit, char **data, size_t *length);
