/* The files that hold a run's inputs and outputs. Formats are told apart by their contents, not
 * by their names. */
#pragma once

#include "base/files/out_file.h"
#include "formats/tensors/stored_tensor.h"

/* Finds the one tensor of an `.npy` or ONNX `.pb` file, which stays open as long as `a`. */
Status tensor_file_open(Arena *a, const char *path, StoredTensor *out);

/* Likewise the tensors of an `.npz` or `.safetensors` file, in the file's order. Refuses a name
 * that the file repeats. */
Status tensor_archive_open(Arena *a, const char *path, StoredTensors *out);

/* The tensors of a `.safetensors` file, as references to it. */
Status safetensors_refer(Arena *a, DataFile *file, NamedTensors *out);

/* The first two, read into memory. */
Status tensor_file_read(Arena *a, const char *path, Tensor *out);
Status tensor_archive_read(Arena *a, const char *path, NamedTensors *out);

/* Writes a tensor that is in memory as a whole `.npy` file; the caller commits it. NumPy has no
 * bfloat16, so those are written as float32, which holds each of them exactly. */
Status npy_write(OutFile *file, const Tensor *tensor);
