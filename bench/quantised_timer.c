/* Times products with block-quantised weights for bench/quantised.py, on OMP_NUM_THREADS threads:
 *
 *   quantised_timer ROWS N K MEGABYTES REPEATS FORMAT...
 *
 * A FORMAT is one of GGUF's, with ":f32" for A in f32; or "f32" for plain weights. Each gets as
 * many random matrices [N][K] as fill the megabytes, and one at least. The formats take turns. A
 * line for each gives its name, the bytes of a matrix in a file and packed, the seconds that
 * packing one takes, and for each repeat, the seconds of one product. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/context.h"
#include "kernels/quant/quant.h"

enum { HUGE_PAGE_BYTES = 2 << 20, SCRATCH_BYTES = 4 << 20, MOST_REPEATS = 100 };

typedef struct {
    const char *name;
    QuantJobs jobs;
    int weights_operand;
    void *operands[QUANT_OPERANDS];
    char *weights;
    int64_t matrices, file_bytes, packed_bytes;
    double packing, seconds[MOST_REPEATS];
} Trial;

static char *scratch;

static void *allocate(int64_t bytes) {
    const size_t size = (size_t)round_up(bytes + 1, HUGE_PAGE_BYTES);
    void *memory = aligned_alloc(HUGE_PAGE_BYTES, size);
    if (!memory) exit(1);
    madvise(memory, size, MADV_HUGEPAGE);
    return memory;
}

static uint32_t random_bits(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 32);
}

static float *random_floats(int64_t n) {
    float *x = allocate(n * 4);
    for (int64_t i = 0; i < n; i++) x[i] = (float)random_bits() * 0x1p-31F - 1;
    return x;
}

static void run(const Job *job, void *const *operands) {
    _Atomic int64_t next = omp_get_max_threads();
    if (job->scratch_bytes > SCRATCH_BYTES) exit(1);
#pragma omp parallel
    {
        const int64_t thread = omp_get_thread_num();
        Work work = {.data = operands, .scratch = scratch + thread * SCRATCH_BYTES};
        for (work.block = thread; work.block < job->n_blocks; work.block = next++)
            if (!job->run(job->params, &work)) break;
    }
}

static void pack(Trial *t, const Job *job, void *source, int64_t megabytes) {
    t->matrices = max_i64(1, megabytes * 1000000 / t->file_bytes);
    t->weights = allocate(t->matrices * t->packed_bytes);
    const double start = omp_get_wtime();
    for (int64_t i = 0; i < t->matrices; i++)
        run(job, (void *[]){source, t->weights + i * t->packed_bytes});
    t->packing = (omp_get_wtime() - start) / (double)t->matrices;
    free(source);
}

static void plan_f32(Arena *a, const Target *target, const int64_t sizes[4], Trial *t) {
    const int64_t m = sizes[0], n = sizes[1], k = sizes[2];
    Type packed;
    const View b = {.type = {.dtype = DTYPE_F32, .rank = 2, .dims = {k, n}}, .strides = {1, k}};
    const Job job = gemm_pack_job(a, &b, 0, &packed);
    t->file_bytes = n * k * 4;
    t->packed_bytes = type_elements(&packed) * 4;
    pack(t, &job, random_floats(n * k), sizes[3]);
    const Gemm g = {
        .batch = {.dtype = DTYPE_F32},
        .a_rows = {.type = {.dtype = DTYPE_F32, .rank = 1, .dims = {m}}, .strides = {k}},
        .a_depth = {.type = {.dtype = DTYPE_F32, .rank = 1, .dims = {k}}, .strides = {1}},
        .n = n,
        .b_packed = true,
        .c_row = n};
    t->jobs = (QuantJobs){.at = {gemm_job(a, target, &g, NULL)}, .n = 1};
    t->weights_operand = GEMM_B;
    t->operands[GEMM_A] = random_floats(m * k);
    t->operands[GEMM_C] = random_floats(m * n);
}

static void plan_quantised(Arena *a, const Target *target, const int64_t sizes[4], Trial *t) {
    const int64_t m = sizes[0], n = sizes[1], k = sizes[2];
    const size_t length = strcspn(t->name, ":");
    const QuantFormat *format = quant_format_named(arena_strndup(a, t->name, length));
    if (!format || k % format->elements) {
        fprintf(stderr, "%s is no format for rows of that length\n", t->name);
        exit(2);
    }
    QuantProduct p = {.m = m, .a_row = k, .c_row = n, .int8 = !t->name[length]};
    const int64_t row_bytes = k / format->elements * format->bytes;
    const Job job = quant_pack_blocks_job(
        a, &(QuantBlocks){.format = format, .matrices = 1, .n = n, .k = k, .row_stride = row_bytes},
        &p.weights);
    t->file_bytes = n * row_bytes;
    t->packed_bytes = quant_packed_bytes(&p.weights);
    /* Wherever a factor lies, it is a normal number. */
    uint8_t *blocks = allocate(t->file_bytes);
    for (int64_t i = 0; i < t->file_bytes; i++)
        blocks[i] = (uint8_t)((random_bits() & 0x9f) | 0x20);
    pack(t, &job, blocks, sizes[3]);
    t->jobs = quant_product_jobs(a, target, &p);
    t->weights_operand = QUANT_WEIGHTS;
    t->operands[QUANT_A] = random_floats(m * k);
    t->operands[QUANT_WORK] = allocate(t->jobs.work_bytes);
    t->operands[QUANT_C] = random_floats(m * n);
}

/* The mean over all matrices, and over at least some milliseconds. */
static double time_product(Trial *t) {
    const double start = omp_get_wtime();
    int64_t done = 0;
    for (; done < t->matrices || omp_get_wtime() - start < 0.005; done++) {
        t->operands[t->weights_operand] = t->weights + done % t->matrices * t->packed_bytes;
        for (int i = 0; i < t->jobs.n; i++) run(&t->jobs.at[i], t->operands);
    }
    return (omp_get_wtime() - start) / (double)done;
}

int main(int argc, char **argv) {
    enum { FIRST_FORMAT = 6 };
    if (argc <= FIRST_FORMAT) return 2;
    int64_t sizes[4];
    for (int i = 0; i < 4; i++) sizes[i] = atoll(argv[1 + i]);
    const int64_t repeats = min_i64(atoll(argv[5]), MOST_REPEATS), n = argc - FIRST_FORMAT;
    static Ctx cx;
    ctx_init(&cx);
    Arena *a = &cx.arena;
    const Target target = {.threads = omp_get_max_threads()};
    scratch = allocate((int64_t)target.threads * SCRATCH_BYTES);
    Trial *trials = NEW_ARRAY(a, Trial, n);
    for (Trial *t = trials; t < trials + n; t++) {
        t->name = argv[FIRST_FORMAT + (t - trials)];
        (strcmp(t->name, "f32") == 0 ? plan_f32 : plan_quantised)(a, &target, sizes, t);
    }
    for (int64_t r = 0; r < repeats; r++)
        for (Trial *t = trials; t < trials + n; t++) t->seconds[r] = time_product(t);
    for (const Trial *t = trials; t < trials + n; t++) {
        printf("%s %lld %lld %g", t->name, (long long)t->file_bytes, (long long)t->packed_bytes,
               t->packing);
        for (int64_t r = 0; r < repeats; r++) printf(" %g", t->seconds[r]);
        printf("\n");
    }
    return 0;
}
