/* Reads an ONNX model into the IR. Large weights stay in their files, as references. */
#pragma once

#include "formats/folder.h"
#include "ir/ir.h"

/* The very files that a model was read from, whatever has come to be at their paths. */
typedef struct {
    DataFile *model;
    Folder data;
    NamedTensors initializers; /* Of the main graph, under their names in the file. */
} OnnxFiles;

/* Gives a verified FORM_SOURCE module in cx->arena, whose only function is @main. Whatever the
 * model holds that meshc does not support is refused in one message. Call under a ctx_guard.
 *
 * Of the model's multi-device configurations it applies the largest that `n_ranks` can run, which
 * may be none; with `n_ranks` 0, the first. `files` may be NULL. */
Status onnx_import(Ctx *cx, const char *path, int n_ranks, Module **out, OnnxFiles *files);
