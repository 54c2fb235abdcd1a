/* A session's part in runs whose ranks read and write their own tiles of files
 * (lowering/state/file_tiles.h): it says where those lie in memory, and when to move them. */
#pragma once

#include "launcher/run/executor.h"
#include "launcher/run/tile_io.h"

/* Every rank lists the same. An input or output may have several, or none if it is not needed. */
typedef struct {
    const char *name;
    int output;        /* Its place among all the outputs; -1 for an input. */
    DistTensor tensor; /* In the run's memory. */
    Window window;     /* Within the run's input or output. */
} FileTile;

typedef VEC(FileTile) FileTiles;

/* What the hooks get. Its arena is reset after each. */
typedef struct {
    Arena *arena;
    FileTiles tiles;
    int64_t batch; /* The request's. */
    /* On rank 0, after the run: all its outputs. Those that are in tiles have no data. */
    const NamedTensors *outputs;
} FileRun;

typedef struct {
    /* Before each run. Not collective, though rank 0 serves reads (remote_reader.h). */
    Status (*read)(void *user, const FileRun *run);
    /* After each that has succeeded. Collective, and the ranks must agree on the status. */
    Status (*write)(void *user, const FileRun *run);
    void *user;
} FileHooks;

/* What rank 0 tells the others of a run. */
typedef struct {
    int64_t batch;
    bool is_first; /* No other is in flight, so the ranks can wait for each other's reads. */
    bool is_last;  /* Of the model's parts. */
} FileOrder;

typedef struct FileRuns FileRuns;

FileRuns *file_runs_new(Arena *a, const World *w, const FileHooks *hooks);

/* Just before the run starts. Collective if it `is_first`, and then nothing may start after a
 * failure. Otherwise a failure makes the run void, and is told at its end. */
Status file_runs_begin(FileRuns *f, const Module *lowered, Executor *e, int slot, FileOrder order);

/* Collective, when the run has ended with `status`. On rank 0 it adds the tiled outputs to the
 * list, which then lasts until the next call. */
Status file_runs_end(FileRuns *f, const Module *lowered, Executor *e, int slot, Status status,
                     NamedTensors *outputs);
