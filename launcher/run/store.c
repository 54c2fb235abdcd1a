/* The constants that one program adds lie in one slab, so that they get huge pages. Each has its
 * own count of references, and gives its pages back when that reaches zero. */
#include "launcher/run/store.h"

#include <omp.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bind/identity.h"
#include "launcher/run/memory.h"
#include "launcher/run/parallel_job.h"

enum { ALIGNMENT = 64 };

typedef struct StoreEntry {
    Key key;
    struct StoreEntry *next; /* In its bucket. */
    struct Slab *slab;
    char *data;
    int64_t bytes;
    int references;
} Entry;

/* It lives in its own arena. */
typedef struct Slab {
    Arena arena;
    int n_entries, n_in_use;
    Entry entries[];
} Slab;

struct WeightRefs {
    Arena *arena;
    Store *store;
    const RankProgram *program;
    const Key *keys; /* By buffer id, like the next. */
    Entry **entries; /* NULL for what the store lacks; once filled, for all that is not stored. */
    bool met_data_error;
};

static void free_slab(Slab *slab) {
    Arena arena = slab->arena;
    arena_reset(&arena);
}

static void give_back_pages(char *data, int64_t bytes) {
    int64_t page = sysconf(_SC_PAGESIZE), skipped = (int64_t)(-(uintptr_t)data % page);
    if (bytes - skipped >= page)
        madvise(data + skipped, (size_t)((bytes - skipped) / page * page), MADV_DONTNEED);
}

static Entry **bucket_of(Store *store, Key key) { return &store->buckets[key.low % STORE_BUCKETS]; }

static Entry *find(Store *store, Key key) {
    Entry *e = *bucket_of(store, key);
    while (e && (e->key.low != key.low || e->key.high != key.high)) e = e->next;
    return e;
}

static void release(Store *store, Entry *e) {
    if (--e->references) return;
    Entry **link = bucket_of(store, e->key);
    while (*link != e) link = &(*link)->next;
    *link = e->next;
    store->bytes -= e->bytes;
    if (--e->slab->n_in_use)
        give_back_pages(e->data, e->bytes);
    else
        free_slab(e->slab);
}

static void release_all(void *refs) {
    WeightRefs *r = refs;
    for (int id = 0; id < r->program->buffers.n; id++)
        if (r->entries[id]) release(r->store, r->entries[id]);
}

WeightRefs *weight_refs_new(Arena *a, Store *store, const RankProgram *program) {
    WeightRefs *r = NEW(a, WeightRefs);
    *r = (WeightRefs){.arena = a,
                      .store = store,
                      .program = program,
                      .keys = constant_keys(a, program),
                      .entries = NEW_ARRAY(a, Entry *, program->buffers.n)};
    arena_defer(a, release_all, r);
    for (int id = 0; id < program->buffers.n; id++) {
        if (program->buffers.at[id]->kind == BUFFER_CONSTANT)
            r->entries[id] = find(store, r->keys[id]);
        if (r->entries[id]) r->entries[id]->references++;
    }
    return r;
}

static bool is_missing(const WeightRefs *r, int id) {
    return r->program->buffers.at[id]->stored && !r->entries[id];
}

int64_t weight_refs_missing_bytes(const WeightRefs *r) {
    int64_t bytes = 0;
    for (int id = 0; id < r->program->buffers.n; id++)
        if (is_missing(r, id)) bytes += round_up(r->program->buffers.at[id]->bytes, ALIGNMENT);
    return bytes;
}

char *weight_refs_address(const WeightRefs *r, const Buffer *buffer) {
    return r->entries[buffer->id]->data;
}

/* ---- Making what is missing */

/* Its arrays are by buffer id, but for `runs`. */
typedef struct {
    Arena *arena;
    WeightRefs *refs;
    const RankProgram *program;
    int threads;
    Memory memory;
    bool *runs;           /* By setup kernel. */
    bool *made;           /* In this load, rather than taken from the store. */
    bool *filled;         /* It has its memory, and its tile if it has a source. */
    int *last_use;        /* The last of the kernels that run. */
    Arena **holders;      /* For constants that are freed during the setup. */
    Slab *slab;           /* Until it joins the store. */
    const Kernel *kernel; /* That is about to run. */
    Progress progress;
} Loader;

/* A kernel runs if it writes a buffer that is to be made. It can read one from the store only if
 * a single kernel writes that: otherwise it might want it half-made. */
static void choose_kernels(Loader *l) {
    const RankProgram *p = l->program;
    int *n_writers = NEW_ARRAY(l->arena, int, p->buffers.n);
    for (int id = 0; id < p->buffers.n; id++) l->made[id] = is_missing(l->refs, id);
    for (int k = 0; k < p->setup.n; k++) {
        const Kernel *kernel = &p->setup.at[k];
        for (int i = kernel->n_read; i < kernel->n_operands; i++)
            if (kernel->operands[i].buffer) n_writers[kernel->operands[i].buffer->id]++;
    }
    for (bool changed = true; changed;) {
        changed = false;
        for (int k = p->setup.n - 1; k >= 0; k--) {
            const Kernel *kernel = &p->setup.at[k];
            for (int i = kernel->n_read; i < kernel->n_operands; i++)
                l->runs[k] |= kernel->operands[i].buffer && l->made[kernel->operands[i].buffer->id];
            for (int i = 0; l->runs[k] && i < kernel->n_operands; i++) {
                const Buffer *b = kernel->operands[i].buffer;
                if (!b) continue;
                l->last_use[b->id] = (int)max_i64(l->last_use[b->id], k);
                bool usable = l->refs->entries[b->id] && i < kernel->n_read;
                if (!l->made[b->id] && (!usable || n_writers[b->id] > 1))
                    changed = l->made[b->id] = true;
            }
        }
    }
}

static void abandon_slab(void *loader) {
    const Loader *l = loader;
    if (l->slab) free_slab(l->slab);
}

static Status lay_out_slab(Loader *l) {
    const WeightRefs *r = l->refs;
    const RankProgram *p = l->program;
    size_t n = 0;
    for (int id = 0; id < p->buffers.n; id++) n += is_missing(r, id);
    arena_defer(l->arena, abandon_slab, l);
    Arena own = {.cx = l->arena->cx};
    l->slab = arena_try_bulk(&own, sizeof(Slab) + n * sizeof(Entry));
    if (!l->slab) return FAIL(own.cx, STATUS_FAILED, NO_LOC, "out of memory");
    *l->slab = (Slab){own};
    char *next = NULL;
    TRY(memory_allocate(&l->slab->arena, p->rank, weight_refs_missing_bytes(r), "its weights",
                        &next));
    for (int id = 0; id < p->buffers.n; id++) {
        const Buffer *b = p->buffers.at[id];
        if (l->made[id] && b->source) l->progress.total += b->bytes;
        if (r->entries[id] && !l->made[id]) l->memory.addresses[id] = weight_refs_address(r, b);
        if (!is_missing(r, id)) continue;
        l->memory.addresses[id] = next;
        next += round_up(b->bytes, ALIGNMENT);
    }
    return STATUS_OK;
}

static void add_slab_to_store(Loader *l) {
    WeightRefs *r = l->refs;
    Slab *slab = l->slab;
    for (int id = 0; id < l->program->buffers.n; id++) {
        if (!is_missing(r, id)) continue;
        Entry *e = r->entries[id] = &slab->entries[slab->n_entries++];
        *e = (Entry){.key = r->keys[id],
                     .next = *bucket_of(r->store, r->keys[id]),
                     .slab = slab,
                     .data = l->memory.addresses[id],
                     .bytes = l->program->buffers.at[id]->bytes,
                     .references = 1};
        *bucket_of(r->store, e->key) = e;
        r->store->bytes += e->bytes;
    }
    slab->n_in_use = slab->n_entries;
    if (slab->n_in_use) l->slab = NULL;
}

static bool is_unfilled(const Loader *l, const Buffer *b) {
    return b && l->made[b->id] && !l->filled[b->id];
}

static Status fill(Loader *l, const Buffer *b) {
    if (!is_unfilled(l, b)) return STATUS_OK;
    l->filled[b->id] = true;
    char **address = &l->memory.addresses[b->id];
    if (!*address) {
        l->holders[b->id] = arena_child(l->arena);
        TRY(memory_allocate(l->holders[b->id], l->program->rank, b->bytes, "a weight", address));
    }
    if (!b->source) return STATUS_OK;
    TRY(read_tile(b, *address));
    l->progress.done += b->bytes;
    ctx_progress(l->arena->cx, l->progress);
    return STATUS_OK;
}

static Status fill_operands(Ctx *cx, void *loader) {
    (void)cx;
    Loader *l = loader;
    for (int i = 0; i < l->kernel->n_operands; i++) TRY(fill(l, l->kernel->operands[i].buffer));
    return STATUS_OK;
}

/* While one thread reads, another has the system clear the pages of the kernel's result. Threads
 * that first met a huge page together would each clear one. */
static Status fill_and_touch(Loader *l, const Kernel *kernel) {
    enum { PAGE_BYTES = 4096, LEAST_BYTES = 256 << 10 };
    Ctx *cx = l->arena->cx;
    l->kernel = kernel;
    const Buffer *result = kernel->operands[kernel->n_operands - 1].buffer;
    char *memory =
        is_unfilled(l, result) && !result->source ? l->memory.addresses[result->id] : NULL;
    if (l->threads == 1 || !memory || result->bytes < LEAST_BYTES) return fill_operands(cx, l);
    Status status = STATUS_OK;
#pragma omp parallel num_threads(l->threads)
    {
        const int thread = omp_get_thread_num();
        if (thread == 0) status = ctx_guard(cx, fill_operands, l);
        for (int64_t at = 0; thread == 1 && at < result->bytes; at += PAGE_BYTES) memory[at] = 0;
    }
    return status;
}

static Status run_setup_kernel(const Loader *l, const Kernel *kernel, void **data) {
    char error[JOB_ERROR_BYTES];
    Work work = {.data = data, .scratch = l->memory.scratch, .error = error};
    if (job_run_parallel(&kernel->job, work, l->threads, (size_t)l->memory.scratch_bytes))
        return STATUS_OK;
    l->refs->met_data_error = true;
    return FAIL(l->arena->cx, STATUS_FAILED, node_loc(kernel->node), "on rank %d: %s",
                l->program->rank, error);
}

/* malloc keeps what is freed. That saves the next weight its page faults, but after one that is a
 * large share of all it would add to the peak. */
static void discard(Loader *l, const Buffer *b) {
    enum { LARGE_SHARE = 50 };
    if (b->bytes > l->program->stored_bytes / LARGE_SHARE)
        give_back_pages(l->memory.addresses[b->id], b->bytes);
    arena_reset(l->holders[b->id]);
    l->holders[b->id] = NULL;
}

static Status run_setup(Loader *l) {
    const RankProgram *p = l->program;
    void **data = NEW_ARRAY(l->arena, void *, p->max_operands);
    TRY(memory_allocate(l->arena, p->rank, p->scratch_bytes * l->threads, "its threads",
                        &l->memory.scratch));
    for (int k = 0; k < p->setup.n; k++) {
        const Kernel *kernel = &p->setup.at[k];
        if (!l->runs[k]) continue;
        TRY(fill_and_touch(l, kernel));
        for (int i = 0; i < kernel->n_operands; i++)
            data[i] = memory_at(&l->memory, kernel->operands[i]);
        TRY(run_setup_kernel(l, kernel, data));
        for (int i = 0; i < kernel->n_operands; i++) {
            const Buffer *b = kernel->operands[i].buffer;
            if (b && l->holders[b->id] && l->last_use[b->id] == k) discard(l, b);
        }
    }
    for (int id = 0; id < p->buffers.n; id++) TRY(fill(l, p->buffers.at[id]));
    return STATUS_OK;
}

Status weight_refs_fill(WeightRefs *r, int threads) {
    const RankProgram *p = r->program;
    Arena *a = arena_child(r->arena);
    int n = p->buffers.n;
    Loader *l = NEW(a, Loader);
    *l = (Loader){.arena = a,
                  .refs = r,
                  .program = p,
                  .threads = threads,
                  .memory = {NEW_ARRAY(a, char *, n), .scratch_bytes = p->scratch_bytes},
                  .runs = NEW_ARRAY(a, bool, p->setup.n),
                  .made = NEW_ARRAY(a, bool, n),
                  .filled = NEW_ARRAY(a, bool, n),
                  .last_use = NEW_ARRAY(a, int, n),
                  .holders = NEW_ARRAY(a, Arena *, n),
                  .progress = {"Loading weights"}};
    choose_kernels(l);
    TRY(lay_out_slab(l));
    TRY(run_setup(l));
    add_slab_to_store(l);
    for (int id = 0; id < n; id++) {
        if (p->buffers.at[id]->stored || !r->entries[id]) continue;
        release(r->store, r->entries[id]);
        r->entries[id] = NULL;
    }
    arena_reset(a);
    return STATUS_OK;
}

bool weight_refs_met_data_error(const WeightRefs *r) { return r->met_data_error; }
