/* The kernels on packed weights for AVX-512 VNNI, on any processor, through SIMDe. */
#include "tests/unit/emulated_avx512.h"

#define EMULATED_INTRINSICS
#define quant_kernel_avx512vnni emulated_kernel
#include "kernels/quant/kernel_avx512vnni.c" // NOLINT(bugprone-suspicious-include)
#include "tests/unit/quant_checks.h"

static void test_emulated_kernel(void **state) {
    check_kernel(&((Ctx *)*state)->arena, emulated_kernel());
}

int main(void) {
    const struct CMUnitTest tests[] = {CONTEXT_TEST(test_emulated_kernel)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
