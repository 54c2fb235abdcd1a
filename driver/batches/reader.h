/* Reads the batches of a data set into buffers, which are used again once they are given back. */
#pragma once

#include "driver/batches/batching.h"

/* Of the inputs that stay in their files, and of the outputs that are in tiles. */
typedef struct {
    Checksum inputs, outputs;
} BatchSums;

typedef struct {
    NamedTensors inputs;
    int64_t index;  /* -1 while it holds none. */
    uint64_t hash;  /* Of the inputs that are in memory; see JournalEntry. */
    BatchSums sums; /* Set by whoever has run it in tiles. */
    bool taken;
} Batch;

typedef struct Batches Batches;

/* Borrows `batching`. */
Status batches_open(Arena *a, const Batching *batching, Batches **out);

/* The batch is the caller's until it clears `taken`. Where there are no rows, batch 0 is a full one
 * of zeros. */
Status batches_take(Batches *b, int64_t index, Batch **out);
