/* The kernels on packed weights for any processor, on the compiler's vectors. */
#include "kernels/quant/kernel.h"
#include "mesh/half.h"

#define PAIRED_DOTS 1
enum { LANES = 4, VECS = 1, ROWS = 1, SIGNED_LEVELS = false };

typedef float Vec __attribute__((vector_size(16)));
typedef uint32_t Ints __attribute__((vector_size(16)));

static inline Vec vec_splat(float x) { return (Vec){x, x, x, x}; }
static inline Vec vec_load(const float *p) { return (Vec){p[0], p[1], p[2], p[3]}; }
static inline void vec_store(float *p, Vec x) { memcpy(p, &x, sizeof x); }
static inline Vec vec_fma(Vec a, Vec b, Vec c) { return a * b + c; }

static __attribute__((noinline)) Vec vec_load_f16(const uint16_t *p) {
    return (Vec){f16_to_f32(p[0]), f16_to_f32(p[1]), f16_to_f32(p[2]), f16_to_f32(p[3])};
}

static inline Vec vec_load_bf16(const uint16_t *p) {
    return (Vec)((Ints){p[0], p[1], p[2], p[3]} << 16);
}

static inline Vec vec_look_up(const float *table, Ints x) {
    return (Vec){table[x[0]], table[x[1]], table[x[2]], table[x[3]]};
}

static inline Ints ints_load_u8(const uint8_t *p) { return (Ints){p[0], p[1], p[2], p[3]}; }
static inline Ints ints_load_i8(const uint8_t *p) { return (ints_load_u8(p) ^ 128) - 128; }

static __attribute__((noinline)) Ints ints_look_up(const uint8_t table[16], Ints x) {
    uint8_t bytes[sizeof x];
    memcpy(bytes, &x, sizeof x);
    for (size_t i = 0; i < sizeof x; i++) bytes[i] = table[bytes[i]];
    memcpy(&x, bytes, sizeof x);
    return x;
}

static inline Ints ints_multiply_pairs(Ints w, Ints a) {
    typedef int16_t Pairs __attribute__((vector_size(16)));
    const Pairs even = (Pairs)(a << 8 & 0xff00ff00U) >> 8, odd = (Pairs)a >> 8;
    return (Ints)(((Pairs)w & 255) * even + ((Pairs)w >> 8) * odd);
}

static inline Ints ints_add_pairs(Ints x, int16_t weight) {
    typedef int32_t Signed __attribute__((vector_size(16)));
    return (Ints)((((Signed)(x << 16) >> 16) + ((Signed)x >> 16)) * weight);
}

#include "kernels/quant/kernel_body.h"

const QuantKernel *quant_kernel_portable(void) {
    static const QuantKernel kernel = QUANT_KERNEL;
    return &kernel;
}
