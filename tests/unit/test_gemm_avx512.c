/* The AVX-512 micro-kernels on any processor, through SIMDe. */
#include "tests/unit/emulated_avx512.h"

#define EMULATED_INTRINSICS
#define gemm_kernel_avx512 emulated_kernel
#include "kernels/gemm/gemm_avx512.c" // NOLINT(bugprone-suspicious-include)
#include "tests/unit/gemm_checks.h"

static void test_emulated_kernel(void **state) {
    (void)state;
    check_kernel(emulated_kernel());
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_emulated_kernel)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
