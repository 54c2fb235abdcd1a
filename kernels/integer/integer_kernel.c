#include "kernels/integer/integer_kernel.h"

#include "kernels/cpu.h"

const IntegerKernel *integer_kernel(void) {
    if (cpu_has(ISA_AMX)) return integer_kernel_amx();
    if (cpu_has(ISA_AVX512VNNI)) return integer_kernel_avx512vnni();
    if (cpu_has(ISA_AVX512BW)) return integer_kernel_avx512bw();
    if (cpu_has(ISA_AVX2)) return integer_kernel_avx2();
    if (cpu_has(ISA_NEONDOT)) return integer_kernel_neondot();
    return cpu_has(ISA_NEON) ? integer_kernel_neon() : integer_kernel_portable();
}

Quantiser quantiser_of(float scale, DType dtype, const void *zero) {
    int32_t at = byte_value(dtype, zero), lowest = dtype == DTYPE_I8 ? INT8_MIN : 0;
    bool moderate = scale > 0x1p-60F && scale < 0x1p60F; /* Nothing overflows or underflows. */
    return (Quantiser){.scale = scale,
                       .reciprocal = moderate ? 1 / scale : 0,
                       .least = (float)(lowest - at),
                       .most = (float)(lowest + UINT8_MAX - at),
                       .zero = at};
}
