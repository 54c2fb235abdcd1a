/* The unit in which kernels are run.
 *
 * A job is cut into independent blocks, which the launcher's threads take in any order, and
 * between which it moves messages. So kernels hold no OpenMP, and allocate nothing. Aim for
 * blocks of 20 microseconds to 1 millisecond, and where there is enough work, several per thread.
 * The result must not depend on which thread ran which block. */
#pragma once

#include "base/arena.h"

enum { JOB_ERROR_BYTES = 200 };

typedef struct {
    void *const *data; /* Each operand's first element, in the order that the kernel documents. */
    int64_t block;
    void *scratch; /* The thread's own, 64-byte aligned. Holds nothing from block to block. */
    char *error;   /* JOB_ERROR_BYTES. */
} Work;

typedef struct {
    /* Returns false, with the cause in work->error, on bad data such as an index out of range. */
    bool (*run)(const void *params, const Work *work);
    const void *params; /* Holds no operand's address: those are only known later. */
    int64_t n_blocks;
    size_t scratch_bytes;
} Job;

/* What jobs are planned for. */
typedef struct Target {
    int threads;
    const struct GemmTuning *tuning; /* Optional; see kernels/gemm/gemm_tuning.h. */
} Target;

/* Runs block `work.block` and those after it, and stops at the first that fails. */
bool job_run(const Job *job, Work work);

/* Writes work->error and returns false. */
bool job_fail(const Work *work, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* `n_items` equal items, cut into blocks that are each worth a thread's while. */
typedef struct {
    int64_t n_items, per_block;
} Blocks;

/* `item_cost` is roughly the number of elements that one item touches. */
Blocks blocks_of(int64_t n_items, int64_t item_cost);

static inline int64_t blocks_count(Blocks b) { return ceil_div(b.n_items, b.per_block); }
static inline int64_t block_begin(Blocks b, const Work *w) { return w->block * b.per_block; }
static inline int64_t block_end(Blocks b, const Work *w) {
    return min_i64(b.n_items, (w->block + 1) * b.per_block);
}

static inline Job job_in_blocks(bool (*run)(const void *, const Work *), const void *params,
                                Blocks blocks, size_t scratch_bytes) {
    return (Job){.run = run,
                 .params = params,
                 .n_blocks = blocks_count(blocks),
                 .scratch_bytes = scratch_bytes};
}
