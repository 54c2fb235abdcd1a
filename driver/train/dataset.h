/* The examples of a training run, in rank 0's memory, and the batch that is cut from them. */
#pragma once

#include "ir/ir.h"

typedef struct {
    const char *path;
    NamedTensors all, batch; /* The same names in the same order. Axis 0 counts the examples. */
    int64_t rows, batch_size;
    int64_t *order; /* In which the rows are taken. */
} Dataset;

/* An input that has a default loses it if the file has that input: it is data, and no weight. */
Status dataset_override_defaults(Arena *a, Module *source, const char *path);

/* Reads the model's inputs, and `labels` unless that is NULL, from an archive of tensors. A batch
 * has `batch_size` rows, or all if there are fewer. */
Status dataset_read(Arena *a, const Module *source, const char *path, const char *labels,
                    int64_t batch_size, Dataset *out);

/* The order depends on nothing else, so a resumed run finds it again. */
void dataset_shuffle(Dataset *d, uint64_t seed, int64_t epoch);

/* Fills the batch from place `first` of the order on, going round past its end. */
void dataset_take(const Dataset *d, int64_t first);

uint64_t dataset_hash(const Dataset *d);
