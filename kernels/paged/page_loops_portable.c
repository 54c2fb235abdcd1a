/* On the compiler's own vectors of four floats, which are NEON's or SSE's. */
#include <math.h>

#include "kernels/paged/page_loops.h"
#include "mesh/half.h"

#define SPECIALISED static inline __attribute__((always_inline))

typedef float Vec __attribute__((vector_size(16)));
enum { LANES = 4, MOST_VECTORS = 2 };

static inline Vec vec_splat(float x) { return (Vec){x, x, x, x}; }
static inline Vec vec_load(const float *p) { return (Vec){p[0], p[1], p[2], p[3]}; }
static inline void vec_store(float *p, Vec x) { memcpy(p, &x, sizeof x); }
static inline Vec vec_mul_add(Vec a, Vec b, Vec c) { return a * b + c; }

static inline Vec vec_load_first(const float *p, int n) {
    Vec x = {0};
    memcpy(&x, p, (size_t)n * sizeof *p);
    return x;
}

static inline Vec vec_load_f16(const uint16_t *p) {
#ifdef __aarch64__
    __fp16 h[LANES];
    memcpy(h, p, sizeof h);
    return (Vec){h[0], h[1], h[2], h[3]};
#else
    return (Vec){f16_to_f32(p[0]), f16_to_f32(p[1]), f16_to_f32(p[2]), f16_to_f32(p[3])};
#endif
}

static inline Vec vec_load_bf16(const uint16_t *p) {
    return (Vec){bf16_to_f32(p[0]), bf16_to_f32(p[1]), bf16_to_f32(p[2]), bf16_to_f32(p[3])};
}

static inline void vec_store_f16(uint16_t *p, Vec x) {
    for (int i = 0; i < LANES; i++) p[i] = f32_to_f16(x[i]);
}

static inline Vec vec_max(Vec a, Vec b) {
    for (int i = 0; i < LANES; i++) b[i] = a[i] > b[i] ? a[i] : b[i];
    return b;
}

static inline float vec_largest(Vec x) { return fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])); }

static inline Vec vec_exp2_negative(Vec x) {
    return (Vec){exp2f(x[0]), exp2f(x[1]), exp2f(x[2]), exp2f(x[3])};
}

static inline Vec vec_tanh(Vec x) {
    return (Vec){tanhf(x[0]), tanhf(x[1]), tanhf(x[2]), tanhf(x[3])};
}

#include "kernels/paged/page_loops_body.h"

const PageLoops *page_loops_portable(void) { return &loops; }
