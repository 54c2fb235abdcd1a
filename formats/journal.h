/* The journal of a run over a data set: what it was started with, and the batches it has finished.
 *
 *   "meshc journal 1\n", or 2
 *   for each setting: its key, a tab, its value, a newline; a digest begins with `#`
 *   a newline
 *   for each batch, in order: a JournalEntry, as two little-endian numbers of 8 bytes
 *
 * Entries are appended without a sync, so after a crash the last ones may be torn, or describe
 * bytes that never reached the disk. One counts only if the outputs match it. The version rises
 * only when an older reader would misread a file; tests/data holds a sample of each. */
#pragma once

#include "base/files/data_file.h"
#include "formats/setting.h"

/* Version 2 is for batches that the ranks read and write in tiles. Neither depends on the ranks. */
enum { JOURNAL_WHOLE = 1, JOURNAL_TILED = 2 };

/* In version 1 each is XXH3 of the batch's rows of one tensor after another, the hash so far being
 * the seed.
 *
 * In version 2 that covers only the inputs that are not read in tiles, and is then the seed for the
 * checksum_hash (base/files/checksum.h) of the batch's rows of the others, as they are stored.
 * `outputs` is the checksum_hash of those of all outputs. Each tensor is a stream that begins at
 * its first element, and they are numbered in their order. */
typedef struct {
    uint64_t inputs;  /* As the model gets them. The first seed is the batch's number. */
    uint64_t outputs; /* As they are stored. The first seed is `inputs`. */
} JournalEntry;

typedef struct {
    int version;
    Settings settings;
    int64_t header_bytes, n_entries;
    DataFile *file;
} Journal;

/* Reads the settings. The file stays open as long as `a`. */
Status journal_open(Arena *a, const char *path, Journal *out);
Status journal_entry(const Journal *j, int64_t index, JournalEntry *out);

/* All that comes before the entries. */
const char *journal_header(Arena *a, int version, const Settings *settings);

/* NULL if there is none. */
const char *setting_value(const Settings *settings, const char *key);
