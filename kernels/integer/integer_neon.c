#include "kernels/integer/integer_kernel.h"

#if defined(__aarch64__) || defined(EMULATED_INTRINSICS)

#include "kernels/integer/bytes_neon.h"

enum { VECTORS = 3, GROUP = 2, SIGNED_CODES = false };

/* The first and the second element of each column. */
typedef struct {
    int16x4_t first, second;
} Weights;

static inline Words load_codes(const void *p) {
    return (Words)vmovl_u16(vld1_u16((const uint16_t *)p));
}

static inline Weights load_weights(const int8_t *p) {
    int32x4_t pairs = vreinterpretq_s32_s16(vmovl_s8(vld1_s8(p)));
    return (Weights){.first = vmovn_s32(pairs), .second = vshrn_n_s32(pairs, 16)};
}

static inline Words dot(Words sums, Words a, Weights b) {
    int32x4_t half = vmlal_s16((int32x4_t)sums, vmovn_s32((int32x4_t)a), b.first);
    return (Words)vmlal_s16(half, vshrn_n_s32((int32x4_t)a, 16), b.second);
}

#include "kernels/integer/integer_body.h"

const IntegerKernel *integer_kernel_neon(void) { return &this_kernel; }

#else

const IntegerKernel *integer_kernel_neon(void) { return NULL; }

#endif
