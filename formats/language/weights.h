/* The tensors in a language model's files, by name. */
#pragma once

#include "base/map.h"
#include "ir/tensor.h"
#include "kernels/quant/format.h"

enum { MAX_WEIGHTS = 1 << 18, MAX_WEIGHT_FILES = 1 << 10 };

typedef struct {
    const char *name;
    Type shape;                /* Slowest axis first: a layer's matrix is [out, in]. */
    const QuantFormat *format; /* NULL unless it is stored in blocks. */
    Tensor stored;             /* In its file. Blocks are one row of bytes. */
    bool is_used;
} Weight;

/* Start one as `Weights w = {.arena = a}`. */
typedef struct {
    Arena *arena;
    VEC(Weight *) all;
    Map by_name;
    int n_files;
} Weights;

/* Opens one more of the model's files, in `lasting`. */
Status weights_open_file(Weights *w, Arena *lasting, const char *path, DataFile **out);

/* Refuses a repeated name. */
Status weights_add(Weights *w, Weight weight);

/* NULL if there is none. */
static inline Weight *weights_find(const Weights *w, const char *name) {
    return map_get_name(&w->by_name, name);
}
