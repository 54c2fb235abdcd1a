/* Tensors as the Open Inference Protocol spells them in JSON. */
#pragma once

#include "ir/tensor.h"
#include "service/json_reader.h"

/* "FP32"; empty for DTYPE_UNKNOWN. */
const char *datatype_name(DType t);

/* DTYPE_UNKNOWN if there is none. */
DType datatype_from_name(const char *name);

/* Fills a tensor that has its type and memory, from an array that is flat or nested as its shape.
 * Refuses a value that the element type cannot hold; floats are rounded. */
Status tensor_read_json(JsonReader *r, const Tensor *t);

/* A flat array, in which every element reads back as the same value. */
Status tensor_write_json(Arena *a, const Tensor *t, char **text, size_t *length);
