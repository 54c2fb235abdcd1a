/* The files that hold a run's inputs and outputs. Formats are told apart by their contents, not
 * by their names. */
#pragma once

#include "base/out_file.h"
#include "formats/stored_tensor.h"

/* Finds the one tensor of an `.npy` or ONNX `.pb` file, which stays open as long as `a`. */
Status tensor_file_open(Arena *a, const char *path, StoredTensor *out);

/* Likewise the tensors of an `.npz` or `.safetensors` file, in the file's order. Refuses a name
 * that the file repeats. */
Status tensor_archive_open(Arena *a, const char *path, StoredTensors *out);

/* The same, read into memory. */
Status tensor_file_read(Arena *a, const char *path, Tensor *out);
Status tensor_archive_read(Arena *a, const char *path, NamedTensors *out);

/* Writes a tensor that is in memory as a whole `.npy` file; the caller commits it. NumPy has no
 * bfloat16, so those are written as float32, which holds each of them exactly. */
Status npy_write(OutFile *file, const Tensor *tensor);

/* Gives the input `name`, which is in memory, the element type that the model declares: silently
 * where no value changes, and from f64 to f32 with a notice. Otherwise refuses, naming `loc` and
 * the first value that would change. DTYPE_UNKNOWN leaves the tensor as it is. */
Status tensor_convert_input(Arena *a, Loc loc, const char *name, DType declared, Tensor *tensor);

/* The same for a part of the input, from its element `first` on: fills `to`, and gives no notice.
 */
Status tensor_convert_part(Ctx *cx, Loc loc, const char *name, int64_t first, const Tensor *from,
                           const Tensor *to);
void notice_if_rounded(Ctx *cx, const char *name, DType given, DType declared);
