#include "launcher/memory.h"

#include <omp.h>
#include <stdatomic.h>
#include <sys/mman.h>

enum { HUGE_PAGE_BYTES = 2 << 20 };

typedef struct {
    Arena *arena;
    const RankProgram *program;
    Memory *memory;
    int threads;
    bool *filled;    /* By buffer id. */
    Arena **holders; /* By buffer id, for constants that are freed during the setup. */
} Loader;

static Status allocate(const Loader *l, Arena *a, int64_t bytes, const char *what, char **out) {
    bool huge = bytes >= 4 * HUGE_PAGE_BYTES;
    *out = arena_try_bulk(a, (size_t)bytes + (huge ? HUGE_PAGE_BYTES : 0));
    if (!*out)
        return FAIL(a->cx, STATUS_FAILED, NO_LOC,
                    "rank %d cannot allocate %s for %s; use more ranks or a smaller batch",
                    l->program->rank, bytes_text(l->arena, (double)bytes), what);
    if (!huge) return STATUS_OK;
    *out += -(uintptr_t)*out & (HUGE_PAGE_BYTES - 1);
    madvise(*out, (size_t)bytes, MADV_HUGEPAGE); /* Only a hint. */
    return STATUS_OK;
}

static Status fill(const Loader *l, const Buffer *b) {
    if (!b || l->filled[b->id]) return STATUS_OK;
    l->filled[b->id] = true;
    char **address = &l->memory->addresses[b->id];
    if (!b->resident) {
        l->holders[b->id] = arena_child(l->arena);
        TRY(allocate(l, l->holders[b->id], b->bytes, "a weight", address));
    }
    return b->source ? read_tile(b, *address) : STATUS_OK;
}

static Status run_setup_kernel(const Loader *l, const Kernel *kernel, void **data) {
    char first_error[JOB_ERROR_BYTES];
    atomic_bool failed = false;
#pragma omp parallel for schedule(dynamic) num_threads(l->threads) if (kernel->job.n_blocks > 1)
    for (int64_t block = 0; block < kernel->job.n_blocks; block++) {
        char error[JOB_ERROR_BYTES];
        Work work = {data, block, memory_scratch(l->memory, omp_get_thread_num()), error};
        if (!kernel->job.run(kernel->job.params, &work) && !atomic_exchange(&failed, true))
            memcpy(first_error, error, sizeof error);
    }
    if (!failed) return STATUS_OK;
    return FAIL(l->arena->cx, STATUS_FAILED, node_loc(kernel->node), "on rank %d: %s",
                l->program->rank, first_error);
}

static Status run_setup(const Loader *l) {
    const RankProgram *p = l->program;
    void **data = NEW_ARRAY(l->arena, void *, p->max_operands);
    for (int k = 0; k < p->setup.n; k++) {
        const Kernel *kernel = &p->setup.at[k];
        for (int i = 0; i < kernel->n_operands; i++) {
            TRY(fill(l, kernel->operands[i].buffer));
            data[i] = memory_at(l->memory, kernel->operands[i]);
        }
        TRY(run_setup_kernel(l, kernel, data));
        for (int i = 0; i < kernel->n_operands; i++) {
            const Buffer *b = kernel->operands[i].buffer;
            if (b && !b->resident && b->last_use == k) arena_reset(l->holders[b->id]);
        }
    }
    for (int id = 0; id < p->buffers.n; id++)
        if (p->buffers.at[id]->resident) TRY(fill(l, p->buffers.at[id]));
    return STATUS_OK;
}

Status memory_load(Arena *a, const RankProgram *program, int threads, Memory *out) {
    int n = program->buffers.n;
    *out = (Memory){NEW_ARRAY(a, char *, n), NULL, program->scratch_bytes};
    Loader l = {a, program, out, threads, NEW_ARRAY(a, bool, n), NEW_ARRAY(a, Arena *, n)};
    char *work = NULL, *resident = NULL;
    TRY(allocate(&l, a, program->scratch_bytes * threads, "its threads", &out->scratch));
    TRY(allocate(&l, a, program->resident_bytes, "its weights", &resident));
    TRY(allocate(&l, a, program->work_bytes, "its values", &work));
    for (int id = 0; id < n; id++) {
        const Buffer *b = program->buffers.at[id];
        if (b->kind == BUFFER_WORK || b->resident)
            out->addresses[id] = (b->resident ? resident : work) + b->offset;
    }
    return run_setup(&l);
}
