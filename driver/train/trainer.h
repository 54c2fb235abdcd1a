/* What adapt.c and train.c share. */
#pragma once

#include "driver/train/train.h"
#include "driver/train/training_state.h"

/* A program, and what it runs on. */
typedef struct {
    Dataset data; /* On rank 0. */
    Session *session;
    Weights *weights;
} Phase;

struct Trainer {
    Arena *arena, *brief;
    Ctx *cx;
    const TrainOptions *options;
    const TrainReporter *reporter;
    const World *world;
    Router router;
    int threads;
    int64_t memory_limit; /* As the user states it for this rank; 0 for none. */
    Phase train, eval;
    TrainingState state;

    /* On rank 0: */
    int64_t steps_per_epoch, step; /* `step` counts those that have been taken. */
    Update pending;                /* Not yet applied, unless its step is 0. */
    void *whole;                   /* Of a gather. */
    Score eval_score;
    Model eval_model;
    const char *model_path;
    VEC(SavedModel) saved; /* The model, and then the ONNX models that were appended. */
    Parameters parameters;
    TrainingReport progress;
    int64_t reported_step;
    double reported_at, saved_at, saving_ms;
};

static inline const char *checkpoint_in(Arena *a, const char *folder) {
    return arena_printf(a, "%s/checkpoint.safetensors", folder);
}
