/* In the compiler's own vectors, which it turns into whatever the processor has. */
#include <string.h>

#include "kernels/integer/integer_kernel.h"

enum { LANES = 4, VECTORS = 1, GROUP = 2, SIGNED_CODES = false, FUSED_MULTIPLY_ADD = false };
typedef float Vec __attribute__((vector_size(16)));
typedef uint32_t Words __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));

/* The first and the second element of each column. */
typedef struct {
    Ints first, second;
} Weights;

static inline Vec vec_splat(float x) { return (Vec){x, x, x, x}; }
static inline Vec vec_mul_add(Vec a, Vec b, Vec c) { return a * b + c; }
static inline Vec choose(Ints mask, Vec a, Vec b) {
    return (Vec)(((Ints)a & mask) | ((Ints)b & ~mask));
}
static inline Vec vec_max(Vec a, Vec b) { return choose(a > b, a, b); }
static inline Vec vec_min(Vec a, Vec b) { return choose(a < b, a, b); }

static inline Vec vec_load(const void *p) {
    Vec x;
    memcpy(&x, p, sizeof x);
    return x;
}

static inline Words load_bytes(const uint8_t *p) { return (Words){p[0], p[1], p[2], p[3]}; }

static inline void store_bytes(uint8_t *p, Words x) {
    for (int i = 0; i < LANES; i++) p[i] = (uint8_t)x[i];
}

static inline Words load_codes(const void *p) {
    const uint16_t *codes = p;
    return (Words){codes[0], codes[1], codes[2], codes[3]};
}

static inline Weights load_weights(const int8_t *p) {
    return (Weights){.first = {p[0], p[2], p[4], p[6]}, .second = {p[1], p[3], p[5], p[7]}};
}

static inline Words dot(Words sums, Words a, Weights b) {
    return sums + (a & 0xffff) * (Words)b.first + (a >> 16) * (Words)b.second;
}

#include "kernels/integer/integer_body.h"

const IntegerKernel *integer_kernel_portable(void) { return &this_kernel; }
