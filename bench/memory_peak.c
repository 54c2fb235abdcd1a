/* Prints the GB/s at which OMP_NUM_THREADS threads read memory that no cache holds: the limit for a
 * decoder, which reads each weight once per token. It is the best of several numbers of streams
 * per thread, on huge pages, since processors differ in how many they need. */
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE_BYTES = 2 << 20, LINES_AT_ONCE = 4, MOST_STREAMS = 6, TRIES = 4 };
static const size_t TOTAL_BYTES = (size_t)1 << 30;

typedef uint64_t Line __attribute__((vector_size(64)));

static uint64_t read_streams(const Line *from, size_t n, size_t streams) {
    const size_t length = n / streams / LINES_AT_ONCE * LINES_AT_ONCE;
    Line sum = {0};
    for (size_t i = 0; i < length; i += LINES_AT_ONCE)
        for (size_t s = 0; s < streams; s++)
            for (size_t k = 0; k < LINES_AT_ONCE; k++) sum += from[s * length + i + k];
    uint64_t total = 0;
    for (size_t lane = 0; lane < sizeof sum / sizeof total; lane++) total += sum[lane];
    return total;
}

int main(void) {
    Line *memory = aligned_alloc(HUGE_PAGE_BYTES, TOTAL_BYTES);
    if (!memory) return 1;
    madvise(memory, TOTAL_BYTES, MADV_HUGEPAGE);
    const size_t threads = (size_t)omp_get_max_threads();
    /* Streams that lay a power of two apart would share their cache sets. */
    const size_t share = TOTAL_BYTES / sizeof(Line) / threads - 1234;
#pragma omp parallel
    memset(memory + share * (size_t)omp_get_thread_num(), 1, share * sizeof(Line));

    static volatile uint64_t sink;
    double best = 0;
    for (int attempt = 0; attempt < TRIES; attempt++) {
        for (size_t streams = 1; streams <= MOST_STREAMS; streams++) {
            uint64_t sum = 0;
            double start = omp_get_wtime();
#pragma omp parallel reduction(+ : sum)
            sum += read_streams(memory + share * (size_t)omp_get_thread_num(), share, streams);
            double rate =
                1e-9 * (double)(threads * share * sizeof(Line)) / (omp_get_wtime() - start);
            if (rate > best) best = rate;
            sink = sink + sum;
        }
    }
    printf("%.1f\n", best);
    free(memory);
    return 0;
}
