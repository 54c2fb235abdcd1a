/* The files that a model may refer to: those in its own folder. */
#pragma once

#include "base/map.h"
#include "ir/tensor.h"

/* Tensors up to this size are read at once, since shapes are computed from them. */
enum { SMALL_TENSOR_BYTES = 4096 };

/* Start one as `Folder f = {.arena = a, .model = path}`. */
typedef struct {
    Arena *arena;
    const char *model;
    Map files;
} Folder;

/* Finds a file by its path from the model's folder, and leaves it unopened. Links are followed,
 * but must end below that folder or below the one that the model's own link ends in, as those of
 * the Hugging Face cache do. */
Status folder_find(Folder *f, Loc loc, const char *relative, DataFile **out);

/* Points a tensor, whose type is set, at bytes of a file. Refuses, naming `loc` and `what`, if
 * the file ends too early. */
Status tensor_refer(Loc loc, const char *what, DataFile *file, int64_t offset, Tensor *tensor);

/* Makes every true element of a bool tensor in memory 1, which kernels rely on. */
void tensor_normalise_bools(const Tensor *tensor);
