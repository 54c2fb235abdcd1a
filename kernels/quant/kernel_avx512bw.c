/* The kernels on packed weights with AVX-512BW. */
#include "kernels/quant/kernel.h"

#if defined(__x86_64__) || defined(EMULATED_INTRINSICS)
#include "kernels/quant/bytes_avx512.h"

#define PAIRED_DOTS 1
enum { VECS = 1, ROWS = 1, SIGNED_LEVELS = false };

static inline Ints ints_multiply_pairs(Ints w, Ints a) {
    return (Ints)_mm512_maddubs_epi16((__m512i)w, (__m512i)a);
}

static inline Ints ints_add_pairs(Ints x, int16_t weight) {
    return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(weight));
}

#include "kernels/quant/kernel_body.h"

const QuantKernel *quant_kernel_avx512bw(void) {
    static const QuantKernel kernel = QUANT_KERNEL;
    return &kernel;
}
#endif
