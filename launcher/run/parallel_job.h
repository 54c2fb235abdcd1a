/* Shares a job's blocks among threads. */
#pragma once

#include <stdatomic.h>

#include "kernels/job.h"

enum { CACHE_LINE = 64 };

/* Each thread has a stretch of the blocks, and helps with the others' once that is done. So it
 * mostly finds in its own cache the rows that it wrote in the job before. */
typedef struct {
    _Atomic int64_t next;
    char padding[CACHE_LINE - sizeof(int64_t)];
} Stretch;

/* Takes one of `count` blocks for `thread`, or gives `count` if none is left. Stretches that start
 * at zero can serve job after job, if `before` counts the blocks of the earlier ones. */
int64_t take_block(Stretch *stretches, int threads, int thread, int64_t before, int64_t count);

/* As job_run, from block 0, outside any run: at load, in tuning, for an optimiser. Each thread's
 * scratch memory lies `scratch_stride` bytes after the last one's. `work.error` gets the first
 * cause of a failure. */
bool job_run_parallel(const Job *job, Work work, int threads, size_t scratch_stride);
