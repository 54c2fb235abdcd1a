/* Prints the GB/s at which OMP_NUM_THREADS threads read memory that no cache holds: the limit for a
 * decoder, which reads each weight once per token. It is the best of several numbers of streams
 * per thread, on huge pages, since one stream leaves much of a core's bandwidth unused. */
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE_BYTES = 2 << 20, MOST_STREAMS = 8, TRIES = 6 };
static const size_t TOTAL_BYTES = (size_t)1 << 30;

typedef uint64_t Half __attribute__((vector_size(32))); /* Of a cache line. */

static uint64_t read_streams(const Half *from, size_t n, size_t streams) {
    const size_t length = n / streams / 2 * 2;
    Half sum = {0};
    for (size_t i = 0; i < length; i += 2)
        for (size_t s = 0; s < streams; s++) sum += from[s * length + i] ^ from[s * length + i + 1];
    return sum[0] + sum[1] + sum[2] + sum[3];
}

int main(void) {
    Half *memory = aligned_alloc(HUGE_PAGE_BYTES, TOTAL_BYTES);
    if (!memory) return 1;
    madvise(memory, TOTAL_BYTES, MADV_HUGEPAGE);
    const size_t threads = (size_t)omp_get_max_threads();
    /* Streams that lay a power of two apart would share their cache sets. */
    const size_t share = (TOTAL_BYTES / sizeof(Half) / threads - 1234) / 2 * 2;
#pragma omp parallel
    memset(memory + share * (size_t)omp_get_thread_num(), 1, share * sizeof(Half));

    static volatile uint64_t sink;
    double best = 0;
    for (int attempt = 0; attempt < TRIES; attempt++) {
        for (size_t streams = 2; streams <= MOST_STREAMS; streams += 2) {
            uint64_t sum = 0;
            double start = omp_get_wtime();
#pragma omp parallel reduction(+ : sum)
            sum += read_streams(memory + share * (size_t)omp_get_thread_num(), share, streams);
            double rate =
                1e-9 * (double)(threads * share * sizeof(Half)) / (omp_get_wtime() - start);
            if (rate > best) best = rate;
            sink = sink + sum;
        }
    }
    printf("%.1f\n", best);
    free(memory);
    return 0;
}
