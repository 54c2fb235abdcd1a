/* A run's results as files: DIR/NAME.npy. */
#pragma once

#include "ir/tensor.h"

/* Refuses, before anything has run, a folder that could not be made or written in. */
Status outputs_check_folder(Arena *a, const char *folder);

/* The name with `_` for each character but ASCII letters, digits, `.`, `_` and `-`. */
const char *output_stem(Arena *a, const char *name);

/* For each output its stem, with a number and a notice where several have the same. */
const char **output_stems(Arena *a, const NamedTensors *outputs);

/* Replaces no earlier file unless all the new ones are complete. */
Status outputs_write(Arena *a, const char *folder, const NamedTensors *outputs);
