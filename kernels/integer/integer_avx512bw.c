#include "kernels/integer/integer_kernel.h"

#ifdef __AVX512BW__

#include "kernels/integer/bytes_avx512.h"

enum { GROUP = 2 };

static inline Words load_codes(const void *p) {
    return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p));
}

static inline Weights load_weights(const void *p) {
    return _mm512_cvtepi8_epi16(_mm256_loadu_si256(p));
}

/* The empty statement keeps each addition beside its product; else products wait in memory. */
static inline Words dot(Words sums, Words a, Weights b) {
    sums += (Words)_mm512_madd_epi16((__m512i)a, b);
    __asm__ volatile("" : "+v"(sums));
    return sums;
}

#include "kernels/integer/integer_body.h"

const IntegerKernel *integer_kernel_avx512bw(void) { return &this_kernel; }

#else

const IntegerKernel *integer_kernel_avx512bw(void) { return NULL; }

#endif
