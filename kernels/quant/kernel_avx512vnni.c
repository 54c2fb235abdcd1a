/* The kernels on packed weights with AVX-512 VNNI. Of 32 registers, 16 hold weights and 8 sums. */
#include "kernels/quant/kernel.h"

#if defined(__x86_64__) || defined(EMULATED_INTRINSICS)
#include "kernels/quant/bytes_avx512.h"

#define PAIRED_DOTS 0
enum { VECS = 2, ROWS = 4, SIGNED_LEVELS = false };

static inline Ints ints_dot(Ints sum, Ints w, Ints a) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)a);
}

#include "kernels/quant/kernel_body.h"

const QuantKernel *quant_kernel_avx512vnni(void) {
    static const QuantKernel kernel = QUANT_KERNEL;
    return &kernel;
}
#endif
