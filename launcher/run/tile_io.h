/* Reads a rank's tile of a distributed tensor from a place in a file, and writes it to one. It goes
 * a piece at a time, so it needs a few MiB beside the tile. None of this is collective. */
#pragma once

#include "formats/tensors/stored_tensor.h"
#include "launcher/comm/shared_file.h"
#include "launcher/run/distributed.h"

/* Where a distributed tensor lies within a whole one of the same rank, such as a batch within a
 * data set. Its rows from the whole's `end_row` on are padding. */
typedef struct {
    Type whole;
    int64_t origin[MAX_RANK];
    int64_t end_row;
} Window;

static inline Window window_of_all(const Type *whole) {
    return (Window){.whole = *whole, .end_row = whole->rank ? whole->dims[0] : 1};
}

/* `from` is the whole, and has a stored_file. Converts its elements as an input's. Padding gets the
 * last row before it. */
Status tile_read(Arena *a, int rank, const DistTensor *t, const Window *window,
                 const StoredTensor *from);

/* `where` is in bytes, within the whole in row-major order. `elements` has a row for each run. */
typedef Status (*PieceVisitor)(void *user, Extents where, const Tensor *elements);

/* Visits the part of the rank's tile that it answers for, so that the ranks together visit each
 * element once, but for padding. They have the whole's type, which may be f32 for bf16. */
Status tile_visit(Arena *a, int rank, const DistTensor *t, const Window *window, PieceVisitor visit,
                  void *user);

/* A PieceVisitor's `user`: the whole lies in a file, or is only summed. */
typedef struct {
    SharedFile *file; /* Optional, like `sum`. */
    int64_t start;    /* Of the whole, in the file. */
    Checksum *sum;
    int stream;
} TileWriter;

Status tile_write_piece(void *tile_writer, Extents where, const Tensor *elements);
