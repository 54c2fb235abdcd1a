#include "launcher/lone_job.h"

#include <stdatomic.h>

static size_t scratch_per_thread(const Job *job) {
    return (size_t)round_up((int64_t)job->scratch_bytes + 1, 4096);
}

size_t lone_job_scratch_bytes(const Job *job, int threads) {
    return scratch_per_thread(job) * (size_t)threads;
}

void run_lone_job(const Job *job, void *const *data, int threads, void *scratch) {
    if (threads == 1 || job->n_blocks == 1) {
        for (Work work = {data, 0, scratch}; work.block < job->n_blocks; work.block++)
            job->run(job->params, &work);
        return;
    }
    atomic_size_t n_joined = 0;
    _Atomic int64_t n_taken = 0;
#pragma omp parallel num_threads(threads)
    {
        Work work = {data, 0, (char *)scratch + n_joined++ * scratch_per_thread(job)};
        while ((work.block = n_taken++) < job->n_blocks) job->run(job->params, &work);
    }
}
