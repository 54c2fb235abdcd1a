/* Rank 0's files, opened on every rank for reading or writing any part of them.
 *
 * A path may lead to another file on another host, so a rank uses what it finds there only after a
 * proof. Rank 0 locks one byte at a random place far beyond the file's end, and the rank must see
 * that very lock. This takes no reading and no right to write. Without a proof, the rank's bytes go
 * through rank 0 in pieces (remote_reader.h), which must then wait in a collective call or serve.
 *
 * Calls that take a World are collective, and the ranks agree on their status. */
#pragma once

#include "base/files/checksum.h"
#include "base/files/out_file.h"
#include "launcher/comm/world.h"

typedef struct {
    DataFile *file;
    int n_readers; /* The ranks that read it themselves. */
    int reader;    /* This rank's number among those, or -1. */
} SharedSource;

/* `original` counts on rank 0, and must outlive `a`. With `tries_copies`, a rank that has another
 * file of that size reads it as long as it matches checksums, for which rank 0 reads all of its
 * own. */
Status shared_source_open(Arena *a, const World *w, DataFile *original, bool tries_copies,
                          SharedSource *out);

/* Not collective. As checksum_add_file, for this rank's share of the bytes. */
Status shared_source_checksum(const SharedSource *s, Checksum *sum, int stream, Extents runs,
                              int64_t start);

/* Gives rank 0 the sum of all the ranks' sums. */
Status checksum_gather(Arena *a, const World *w, Checksum *sum);

typedef struct SharedFile SharedFile;

/* The arguments after `w` count on rank 0. This one is for a regular file that is still to be
 * committed, and makes it `size` bytes long. */
Status shared_file_create(Arena *a, const World *w, OutFile *file, int64_t size, SharedFile **out);

/* For a file that exists, and may grow to `size` bytes. */
Status shared_file_open(Arena *a, const World *w, const char *path, int64_t size, SharedFile **out);

/* Not collective, and before that. A rank of an earlier job may be frozen or cut off with the file
 * open: it would hold up writers with its locks, and write again when it wakes. If there is one,
 * a copy of the first `kept` bytes takes the file's place. */
Status shared_file_shut_out_writers(Arena *a, const char *path, int64_t kept);

/* Not collective. In `data` the runs follow each other, and they have at most MAX_PIECE_BYTES. No
 * two ranks may write the same byte. */
Status shared_file_write(SharedFile *f, Extents runs, const void *data);

/* Not collective. Waits until what this rank has written itself is on disk. */
Status shared_file_sync(SharedFile *f);
