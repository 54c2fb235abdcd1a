/* Runs a model over a data set, a batch at a time and in order, with bounded memory. */
#pragma once

#include "driver/batches/files.h"
#include "driver/session/session.h"
#include "driver/statistics.h"

typedef struct {
    BatchRequest request;
    const char *folder;  /* For the outputs; may be NULL. */
    EarlierWork earlier; /* A model that carries state cannot be resumed. */
    bool on_any_ranks;   /* The earlier work may have had other ranks, and another split. */
    /* Optional: sees each batch's outputs. Where there are no rows it sees an empty batch. If some
     * are in tiles, and so have no data, it gets the statistics of all. Not with a folder. */
    void (*observe)(void *user, const NamedTensors *outputs, const Statistics *statistics);
    void *user;
} BatchOptions;

typedef struct {
    int64_t rows, batches; /* Run now. */
    int64_t kept_rows;     /* Of an earlier run. */
    double seconds;        /* From the first batch until the outputs were in place. */
    NamedTensors state;    /* The carried outputs of the last batch. */
} BatchReport;

typedef struct BatchRun BatchRun;

/* On every rank. Copies the options. */
BatchRun *batch_run_new(Arena *a, const BatchOptions *options);

/* On rank 0. Borrows the model and what the job has found. May change the model's request, and
 * gives the inputs to load the session for. They are those of the first batch even when resuming,
 * so that the same split is chosen. */
Status batch_run_open(BatchRun *run, Model *m, const MeshConfig *found, NamedTensors *first_inputs);

/* Collective, after that and before the session is made. May change the model's request too. */
Status batch_run_share(BatchRun *run, const World *w, Model *m);

/* Collective, with the session loaded for those inputs. Rank 0 gets the report. */
Status batch_run_all(BatchRun *run, const World *w, Session *s, const ExecutorOptions *options,
                     BatchReport *out);
