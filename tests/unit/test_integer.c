/* The integer kernels of every instruction set that this processor has. */
#include "tests/unit/integer_checks.h"

#include "kernels/cpu.h"

#define KERNEL_TEST(name, isa)                                                                     \
    static void test_##name(void **state) {                                                        \
        if (!cpu_has(isa)) skip();                                                                 \
        check_integer_kernel(state, integer_kernel_##name());                                      \
    }

KERNEL_TEST(portable, ISA_PORTABLE)
KERNEL_TEST(neon, ISA_NEON)
KERNEL_TEST(neondot, ISA_NEONDOT)
KERNEL_TEST(avx2, ISA_AVX2)
KERNEL_TEST(avx512bw, ISA_AVX512BW)
KERNEL_TEST(avx512vnni, ISA_AVX512VNNI)
KERNEL_TEST(amx, ISA_AMX)

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(test_portable), CONTEXT_TEST(test_neon),     CONTEXT_TEST(test_neondot),
        CONTEXT_TEST(test_avx2),     CONTEXT_TEST(test_avx512bw), CONTEXT_TEST(test_avx512vnni),
        CONTEXT_TEST(test_amx),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
