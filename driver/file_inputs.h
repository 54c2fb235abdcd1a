/* Inputs that stay in their files, from which each rank reads its own tiles. */
#pragma once

#include "driver/inputs.h"
#include "driver/session/file_runs.h"

typedef struct {
    StoredTensor stored;
    SharedSource source; /* Once they are shared. */
} FileInput;

typedef VEC(FileInput) FileInputs;

/* Whether the model's runs have any use for tiles of files. */
bool may_tile_files(const Model *m);

/* On rank 0. Adds an input that has a stored_file, and gives it to the request. Returns what stands
 * for it among a run's inputs, where it has that type. */
NamedTensor file_inputs_add(Arena *a, FileInputs *list, LowerOptions *request,
                            const StoredTensor *stored, const Type *type);

/* As inputs_gather, but large inputs stay in their files if the model may tile those. It then gets
 * a request that says so. */
Status inputs_gather_tiled(Arena *a, Model *m, const InputSources *sources, NamedTensors *out,
                           FileInputs *files);

/* Collective. Gives every rank rank 0's list. If the inputs are `read_once`, a rank may read a mere
 * copy of a file, for which rank 0 reads its own through. If rank 0 must send tiles, and has ample
 * memory for a run's inputs, its model gets a request that `broadcasts`. */
Status file_inputs_share(Arena *a, const World *w, FileInputs *list, bool read_once, Model *m);

/* For FileHooks.read. If `rows` are given, the run's inputs are those, with any padding. */
Status file_inputs_read(const FileInputs *list, const World *w, const FileRun *run, RowRange rows);

/* Not collective. Adds this rank's share of the checksum of those rows of all the inputs, as they
 * are stored. Each input is a stream, and so numbered. */
Status file_inputs_checksum(const FileInputs *list, RowRange rows, bool is_alone, Checksum *sum);
