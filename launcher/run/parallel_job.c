#include "launcher/run/parallel_job.h"

#include <string.h>

#include "mesh/config.h"

int64_t take_block(Stretch *stretches, int threads, int thread, int64_t before, int64_t count) {
    for (int i = 0; i < threads; i++) {
        const int owner = (thread + i) % threads;
        const int64_t first = before + count * owner / threads;
        const int64_t end = before + count * (owner + 1) / threads;
        _Atomic int64_t *next = &stretches[owner].next;
        for (int64_t seen = *next, block; (block = max_i64(seen, first)) < end;)
            if (atomic_compare_exchange_weak(next, &seen, block + 1)) return block - before;
    }
    return count;
}

bool job_run_parallel(const Job *job, Work work, int threads, size_t scratch_stride) {
    const int64_t count = job->n_blocks;
    if (threads == 1 || count <= 1) return job_run(job, work);
    Stretch stretches[MAX_THREADS];
    const bool shares = count > threads;
    if (shares) memset(stretches, 0, (size_t)threads * sizeof *stretches);
    _Atomic int n_failed = 0;
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (int thread = 0; thread < threads; thread++) {
        char error[JOB_ERROR_BYTES];
        Work own = {.data = work.data, .error = error};
        if (work.scratch) own.scratch = (char *)work.scratch + (size_t)thread * scratch_stride;
        own.block = shares ? take_block(stretches, threads, thread, 0, count) : thread;
        while (own.block < count && job->run(job->params, &own))
            own.block = shares ? take_block(stretches, threads, thread, 0, count) : count;
        if (own.block < count && n_failed++ == 0 && work.error)
            memcpy(work.error, error, sizeof error);
    }
    return n_failed == 0;
}
