/* A model: a source program with the options that it is lowered under. Needs no MPI job. */
#pragma once

#include "driver/model/compile.h"
#include "formats/onnx/onnx.h"
#include "formats/plan.h"

typedef struct {
    Module *source;
    bool is_edited;              /* The source is no longer what its file holds. */
    const LowerOptions *options; /* A plan fixes `n_ranks` and `split`. */
    /* The mesh configuration's file, which options->config was read from. */
    char *mesh_file;
    size_t mesh_file_bytes;

    OnnxFiles onnx;          /* Zero unless the model came from those. */
    VEC(OnnxFiles) appended; /* The ONNX models among the graphs of --then. */
    Plan plan;               /* Zero unless the model came from one. */
} Model;

/* Reads an ONNX model, a mesh program or a plan into `cx`, and appends the graphs that `requested`
 * names. `mesh_path` may be NULL. For a plan, what is zero in `requested` stays as it was compiled,
 * and a conflict is refused. */
Status model_open(Ctx *cx, const char *path, const char *mesh_path, const LowerOptions *requested,
                  Model *out);

/* Gives this Model a new request, in `a`. Copies of it, such as a session's, keep the old one. */
Status model_set_request(Arena *a, Model *m, LowerOptions options);

/* For these inputs, which may be none. A plan's sizes stand in for missing ones. */
Shapes model_shapes(Arena *a, const Model *m, const NamedTensors *inputs);

/* The checked program for these inputs, in `cx`: the plan's own if it fits, else a new one, for
 * which `kept` is as for `compile`. */
Status model_lower(Ctx *cx, const Model *m, const NamedTensors *inputs, const Placement *kept,
                   Compiled *out);

/* Whether the inputs have just the names and types of a lowered program's arguments. */
bool inputs_fit(const Module *lowered, const NamedTensors *inputs);

Status model_save_plan(Arena *a, const Model *m, const Compiled *compiled, const char *path);
