/* The matrix micro-kernels for any processor, on whatever vectors the compiler has there. */
#include <string.h>

#include "kernels/gemm_tile.h"

enum { LANES = 4, VECS = 2 };
typedef float Vec __attribute__((vector_size(LANES * sizeof(float))));

static inline Vec vec_splat(float x) { return (Vec){x, x, x, x}; }
static inline void vec_store(float *p, Vec x) { memcpy(p, &x, sizeof x); }
static inline Vec vec_fma(Vec a, Vec b, Vec c) { return a * b + c; }

static inline Vec vec_load(const float *p) {
    Vec x;
    memcpy(&x, p, sizeof x);
    return x;
}

static inline Vec vec_load_first(const float *p, int n) {
    return (Vec){p[0], n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, n > 3 ? p[3] : 0};
}

static inline void vec_store_first(float *p, Vec x, int n) {
    for (int i = 0; i < n; i++) p[i] = x[i];
}

static inline Vec vec_clamp(Vec x, Vec low, Vec high) {
    typedef int32_t Mask __attribute__((vector_size(sizeof(Vec))));
    Mask below = x < low;
    x = (Vec)(((Mask)low & below) | ((Mask)x & ~below));
    Mask above = x > high;
    return (Vec)(((Mask)high & above) | ((Mask)x & ~above));
}

static inline void vec_transpose(Vec v[LANES]) {
    Vec a = v[0], b = v[1], c = v[2], d = v[3];
    for (int i = 0; i < LANES; i++) v[i] = (Vec){a[i], b[i], c[i], d[i]};
}

#include "kernels/gemm_tile_body.h"

const GemmKernel *gemm_kernel_portable(void) {
    static const GemmKernel kernel = {"6x8_portable", NR, multiply, pack, dots};
    return &kernel;
}
