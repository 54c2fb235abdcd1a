/* Moves trained weights between the ranks' tiles and files. */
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
    const char *path;      /* Of the checkpoint, on rank 0. */
    Checkpoint checkpoint; /* Rank 0 sets its settings and step. */
    Arena *brief;
    Weights *weights;
    int n_parts;
    VEC(const Weight *) trained; /* The weights that have a gradient. */
} TrainingState;

/* On every rank. Fills in the rest. */
void training_state_list(Arena *a, TrainingState *s, Weights *weights, Optimiser optimiser);

/* Collective. Each rank writes or reads its own tiles. A checkpoint is whole or absent. */
Status training_state_save(TrainingState *s);
Status training_state_load(TrainingState *s);

/* Brings a weight's value to rank 0, whole. */
typedef struct {
    Status (*gather)(void *user, const Weight *weight, void *whole);
    void *user;
} Gatherer;

/* On rank 0. Writes the file with those of the trained weights that came from it. */
Status training_state_export(const TrainingState *s, Parameters parameters, SavedModel *model,
                             Gatherer gatherer);
