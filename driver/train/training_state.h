/* Moves trained weights between the ranks' tiles and files. For rank 0. */
#pragma once

#include "driver/train/trainable.h"
#include "driver/train/weights.h"
#include "formats/checkpoint.h"
#include "formats/onnx/onnx.h"

/* One of the ONNX files that make up the model, and where its trained copy goes. */
typedef struct {
    OnnxFiles from;
    const char *to;
} SavedModel;

typedef struct {
    const char *path;      /* Of the checkpoint. */
    Checkpoint checkpoint; /* The caller sets its settings. */
    /* The caller sets these too. It reads or writes one of a weight's parts, as a whole tensor. */
    Status (*access)(void *user, const Weight *weight, int part, bool writes, void *whole);
    void *user;
    Arena *brief;
    Weights *weights;
    int n_parts;
    VEC(const Weight *) trained; /* The weights that have a gradient. */
} TrainingState;

/* Fills in the rest. */
void training_state_list(Arena *a, TrainingState *s, Weights *weights, Optimiser optimiser);

Status training_state_save(TrainingState *s, int64_t step);
Status training_state_load(TrainingState *s, int64_t *step);

/* Writes the file with those of the trained weights that came from it. */
Status training_state_export(TrainingState *s, Parameters parameters, SavedModel *model);
