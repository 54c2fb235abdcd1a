/* ONNX's tensors, wherever they keep their values. */
#pragma once

#include "formats/folder.h"
#include "proto/onnx.pb-c.h"

enum { ONNX_LOCATION_EXTERNAL = 1 }; /* As a tensor's data_location. */

/* NULL if there is none. */
const char *onnx_entry(Onnx__Entry *const *entries, size_t n, const char *key);

/* Converts a tensor that wire_read took from `file`. Large ones become references, and the rest
 * are copied to the folder's arena. */
Status onnx_tensor(Folder *folder, DataFile *file, Loc loc, const Onnx__Tensor *proto, Tensor *out);

/* The same for a tensor of a model, which may have a coded type. That one is given as a vector of
 * the bytes that hold it. */
Status onnx_weight(Folder *folder, DataFile *file, Loc loc, const Onnx__Tensor *proto, Tensor *out);
