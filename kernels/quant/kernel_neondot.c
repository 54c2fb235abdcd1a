/* The kernels on packed weights on 64-bit ARM with the dot products of bytes. */
#include "kernels/quant/kernel.h"

#if defined(__aarch64__) || defined(EMULATED_INTRINSICS)
#include "kernels/quant/bytes_neon.h"

static inline Ints ints_dot(Ints sum, Ints w, Ints a) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)a);
}

#include "kernels/quant/kernel_body.h"

const QuantKernel *quant_kernel_neondot(void) {
    static const QuantKernel kernel = QUANT_KERNEL;
    return &kernel;
}
#endif
