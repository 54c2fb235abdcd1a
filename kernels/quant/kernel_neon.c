/* The kernels on packed weights on 64-bit ARM without the dot products of bytes. */
#include "kernels/quant/kernel.h"

#if defined(__aarch64__) || defined(EMULATED_INTRINSICS)
#include "kernels/quant/bytes_neon.h"

/* A's bytes are never -128, so two products fit in 16 bits. */
static inline Ints ints_dot(Ints sum, Ints w, Ints a) {
    const int8x16_t x = (int8x16_t)w, y = (int8x16_t)a;
    const int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(y)),
                    high = vmull_s8(vget_high_s8(x), vget_high_s8(y));
    return (Ints)vpadalq_s16((int32x4_t)sum, vpaddq_s16(low, high));
}

#include "kernels/quant/kernel_body.h"

const QuantKernel *quant_kernel_neon(void) {
    static const QuantKernel kernel = QUANT_KERNEL;
    return &kernel;
}
#endif
