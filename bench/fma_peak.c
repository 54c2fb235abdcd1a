/* Prints the GFLOP/s in f32 of one core that does nothing but fused multiply-adds. */
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
enum { LANES = 16, SUMS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, SUMS = 12 };
#else
enum { LANES = 4, SUMS = 24 };
#endif

enum { STEPS = 4000000, TRIES = 20 };

typedef float Vec __attribute__((vector_size(LANES * sizeof(float))));

static double seconds(void) {
    struct timespec t;
    timespec_get(&t, TIME_UTC);
    return (double)t.tv_sec + (double)t.tv_nsec * 1e-9;
}

int main(void) {
    static volatile float opaque = 0.5F;
    double best = 0;
    for (int attempt = 0; attempt < TRIES; attempt++) {
        Vec sums[SUMS], factor = (Vec){0} + opaque;
        for (int i = 0; i < SUMS; i++) sums[i] = (Vec){0} + opaque;
        double start = seconds();
        for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
            for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + factor;
        }
        for (int i = 0; i < SUMS; i++) opaque = sums[i][i % LANES] / 2;
        double rate = 2e-9 * LANES * SUMS * STEPS / (seconds() - start);
        if (rate > best) best = rate;
    }
    printf("%.1f\n", best);
    return 0;
}
