/* A run's results as files: DIR/NAME.npy. */
#pragma once

#include "driver/session/file_runs.h"

/* Refuses, before anything has run, a folder that could not be made or written in. */
Status outputs_check_folder(Arena *a, const char *folder);

/* The name with `_` for each character but ASCII letters, digits, `.`, `_` and `-`. */
const char *output_stem(Arena *a, const char *name);

/* For each output its file, with a number and a notice where several have the same stem. Refuses
 * one that another option writes. */
Status output_paths(Arena *a, const char *folder, const NamedTensors *outputs, const char ***out);

/* Collective. The folder and the outputs count on rank 0, and those that are among the `tiles` have
 * no data there. Replaces no earlier file unless all the new ones are complete. */
Status outputs_write(Arena *a, const World *w, const char *folder, const NamedTensors *outputs,
                     FileTiles tiles);
