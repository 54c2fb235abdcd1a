/* Fine-tunes an ONNX model on the ranks of a job. */
#pragma once

#include "driver/session/session.h"
#include "driver/train/objective.h"
#include "driver/train/trainable.h"
#include "kernels/optimiser.h"

typedef enum { DECAY_NONE, DECAY_LINEAR, DECAY_COSINE } Decay;

typedef struct {
    const char *data, *eval; /* Files; `eval` may be NULL. */
    Objective objective;
    Optimiser optimiser;
    double rate; /* The highest. */
    int warmup;  /* In steps. */
    Decay decay;
    double clip_norm; /* 0 for none. */
    int batch_size;   /* 0 for the default. */
    int epochs;
    int64_t seed;
    StringVec train, freeze; /* Globs. */
    const char *checkpoint;  /* A folder, or NULL. */
    bool resume;
    const char *output;
} TrainOptions;

/* Since the report before, or the start of the epoch. */
typedef struct {
    int64_t epoch, step, steps; /* From 1, and of the whole run. */
    Score score;
    double step_ms;
    const Score *eval; /* At the end of an epoch, if there is such data. */
} TrainingReport;

/* Called on rank 0. */
typedef struct {
    void (*begin)(Arena *a, const Compiled *compiled, Parameters parameters);
    void (*progress)(const TrainOptions *options, const TrainingReport *progress);
} TrainReporter;

typedef struct Trainer Trainer;

/* Not collective. Borrows all its arguments. */
Trainer *trainer_new(Arena *a, const TrainOptions *options, const TrainReporter *reporter);

/* On rank 0. Reads the data, and turns the model into the one that a training step runs, with
 * `inputs` for its inputs. */
Status trainer_adapt(Trainer *t, Model *model, NamedTensors *inputs);

/* Collective, with a session that is loaded for those. Trains, and saves the model. */
Status trainer_run(Trainer *t, const World *w, Session *session, const ExecutorOptions *options,
                   int64_t memory_limit);
