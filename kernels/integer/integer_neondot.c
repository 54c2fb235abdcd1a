#include "kernels/integer/integer_kernel.h"

#if defined(__ARM_FEATURE_DOTPROD) || defined(EMULATED_INTRINSICS)

#include "kernels/integer/bytes_neon.h"

enum { VECTORS = 4, GROUP = 4, SIGNED_CODES = true };
typedef int8x16_t Weights;

static inline Words load_codes(const void *p) { return load_bytes(p); }
static inline Weights load_weights(const int8_t *p) { return vld1q_s8(p); }

static inline Words dot(Words sums, Words a, Weights b) {
    return (Words)vdotq_s32((int32x4_t)sums, (int8x16_t)a, b);
}

#include "kernels/integer/integer_body.h"

const IntegerKernel *integer_kernel_neondot(void) { return &this_kernel; }

#else

const IntegerKernel *integer_kernel_neondot(void) { return NULL; }

#endif
