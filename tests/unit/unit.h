/* What every unit test needs: cmocka, a context, and seeded random numbers. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "base/context.h"

static inline int context_setup(void **state) {
    Ctx *cx = malloc(sizeof *cx);
    if (!cx) return -1;
    ctx_init(cx);
    *state = cx;
    return 0;
}

static inline int context_teardown(void **state) {
    ctx_destroy(*state);
    free(*state);
    return 0;
}

/* A test whose *state is a fresh Ctx. */
#define CONTEXT_TEST(f) cmocka_unit_test_setup_teardown(f, context_setup, context_teardown)

#define assert_ok(cx, call)                                                                        \
    do {                                                                                           \
        if ((call) != STATUS_OK) fail_msg("%s", (cx)->message);                                    \
    } while (0)

/* From 0 to bound - 1. */
static inline int64_t random_below(uint64_t *seed, int64_t bound) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)((*seed >> 24) % (uint64_t)bound);
}

/* From -1 to 1. */
static inline float random_float(uint64_t *seed) {
    return (float)random_below(seed, 1 << 24) * 0x1p-23F - 1;
}
