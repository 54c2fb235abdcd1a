/* The integer kernel for NEON's dot products on any processor, through SIMDe. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/arm/neon.h>

#define EMULATED_INTRINSICS
#define integer_kernel_neondot emulated_kernel
#include "kernels/integer/integer_neondot.c" // NOLINT(bugprone-suspicious-include)
#include "tests/unit/integer_checks.h"

static void test_emulated_kernel(void **state) { check_integer_kernel(state, emulated_kernel()); }

int main(void) {
    const struct CMUnitTest tests[] = {CONTEXT_TEST(test_emulated_kernel)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
