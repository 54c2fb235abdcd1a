/* Where a tile's elements lie in a file that holds the whole tensor. */
#pragma once

#include "base/files/data_file.h"
#include "mesh/view.h"

/* Runs of elements that are neighbours in the file, and where they lie in the tile. */
typedef struct {
    int64_t first, step; /* In the file, in elements. */
    View in_tile;        /* A row for each run. */
} Piece;

typedef Status (*PieceTaker)(void *user, const Piece *piece);

/* The views show the same elements, at least one. No piece has more than `most` of them. */
Status cut_into_pieces(View in_file, View in_tile, int64_t most, PieceTaker take, void *user);

/* In bytes from the tensor's start, in a file whose elements have that type. */
Extents piece_extents(const Piece *piece, DType dtype);
