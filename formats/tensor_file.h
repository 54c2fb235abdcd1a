/* The files that hold a run's inputs and outputs. Formats are told apart by their contents, not
 * by their names. Every tensor that is read ends up in memory, in `a`. */
#pragma once

#include "base/out_file.h"
#include "ir/tensor.h"

/* Reads the one tensor of an `.npy` or ONNX `.pb` file. */
Status tensor_file_read(Arena *a, const char *path, Tensor *out);

/* Appends the tensors of an `.npz` or `.safetensors` file, in the file's order. Refuses a name
 * that the file repeats or that `list` already has. */
Status tensor_archive_read(Arena *a, const char *path, NamedTensors *list);

/* Writes a tensor that is in memory as a whole `.npy` file; the caller commits it. NumPy has no
 * bfloat16, so those are written as float32, which holds each of them exactly. */
Status npy_write(OutFile *file, const Tensor *tensor);

/* Gives the input `name`, which is in memory, the element type that the model declares: silently
 * where no value changes, and from f64 to f32 with a notice. Otherwise refuses, naming `loc` and
 * the first value that would change. DTYPE_UNKNOWN leaves the tensor as it is. */
Status tensor_convert_input(Arena *a, Loc loc, const char *name, DType declared, Tensor *tensor);
