/* Large inputs and outputs that the ranks read from files, and write to them, each its own tiles.
 * Such a tile lies in the working memory of a run, and only for as long as the run needs it. */
#pragma once

#include "ir/ir.h"

/* A smaller tensor passes through rank 0, which is cheaper. */
enum { LEAST_TILED_BYTES = 1 << 20 };

static inline bool is_worth_tiles(const Type *t) { return type_bytes(t) >= LEAST_TILED_BYTES; }

typedef enum {
    TILING_OFF,
    TILING_ON, /* For the inputs that are listed, and for large outputs. */
    /* Where nothing runs: as if all large inputs were listed, provided that they and the large
     * outputs take more than a quarter of `memory_limit`. */
    TILING_IF_NEEDED,
} TilingMode;

typedef struct {
    TilingMode mode;
    /* Each has a `file` of its own and no data. A lowering knows them by that, since an input that
     * crosses a cut has another name. */
    NamedTensors inputs;
    int64_t memory_limit; /* Rank 0's, if one is stated. */
    /* What several ranks need of an input stays a transfer, which reaches each host only once. */
    bool broadcasts;
} FileTiling;

/* Whether the module's arguments and results, as they are before any are tiled, call for tiles. */
bool wants_file_tiles(const Module *m, const FileTiling *tiling);

/* Equal for two runs' inputs if the same of them are the same files. 0 if none is. */
uint64_t file_inputs_key(const NamedTensors *inputs);

/* Whether `n` is a `tile_input` or `tile_output` of a file. Its result is the part of the tensor
 * `name`, whose shape is `whole`, from `origin` on. An output's `argument` is its place among all
 * the outputs. */
bool is_file_tile(const Node *n);

/* Those of a lowered program. */
NodeVec file_tile_nodes(Arena *a, const Module *lowered);
