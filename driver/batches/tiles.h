/* Each rank's part in a data set with large batches: it reads and writes its own tiles of them. */
#pragma once

#include "driver/batches/files.h"
#include "driver/statistics.h"

typedef struct BatchTiles BatchTiles;

/* Collective. The arguments after `w` count on rank 0, where `files` is NULL if the outputs are
 * only summarised. The first `kept` batches are not written again. Gives NULL unless the batching
 * `is_tiled`. */
Status batch_tiles_open(Arena *a, const World *w, Batching *batching, const BatchFiles *files,
                        int64_t kept, BatchTiles **out);

/* For a session whose requests have the batch's number. Before the last batch's reply, all that the
 * ranks have written is on disk. */
const FileHooks *batch_tiles_hooks(const BatchTiles *t);

/* On rank 0, of the batch that has just had its reply: the first with files, the second without. */
BatchSums batch_tiles_sums(const BatchTiles *t);
const Statistics *batch_tiles_statistics(const BatchTiles *t);
