#include "kernels/job.h"

#include <stdio.h>

enum { BLOCK_ELEMENTS = 32 << 10 };

bool job_run(const Job *job, Work work) {
    for (; work.block < job->n_blocks; work.block++)
        if (!job->run(job->params, &work)) return false;
    return true;
}

bool job_fail(const Work *work, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(work->error, JOB_ERROR_BYTES, format, args);
    va_end(args);
    return false;
}

Blocks blocks_of(int64_t n_items, int64_t item_cost) {
    return (Blocks){n_items, max_i64(1, BLOCK_ELEMENTS / max_i64(item_cost, 1))};
}
