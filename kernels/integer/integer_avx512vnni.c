#include "kernels/integer/integer_kernel.h"

#ifdef __AVX512VNNI__

#include "kernels/integer/bytes_avx512.h"

enum { GROUP = 4 };

static inline Words load_codes(const void *p) { return load_bytes(p); }
static inline Weights load_weights(const void *p) { return _mm512_loadu_si512(p); }

/* With the intrinsic, GCC copies every sum before and after. */
static inline Words dot(Words sums, Words a, Weights b) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

#include "kernels/integer/integer_body.h"

const IntegerKernel *integer_kernel_avx512vnni(void) { return &this_kernel; }

#else

const IntegerKernel *integer_kernel_avx512vnni(void) { return NULL; }

#endif
