#include "kernels/quant/format.h"

#include <math.h>

#include "mesh/half.h"

static uint16_t half_at(const uint8_t *p) { return (uint16_t)(p[0] | p[1] << 8); }

/* `n` bytes hold 2n codes: first the low nibbles, then the high ones. */
static inline void split_nibbles(const uint8_t *restrict from, int n, uint8_t *restrict codes) {
    for (int i = 0; i < n; i++) codes[i] = from[i] & 15;
    for (int i = 0; i < n; i++) codes[n + i] = from[i] >> 4;
}

/* Adds a plane of 256 fields of `width` bits to the codes, at bit `to`. Each 32 bytes of the plane
 * hold as many runs of 32 fields as fit, from the low bits up. */
static inline void add_plane(const uint8_t *restrict plane, int width, int to,
                             uint8_t *restrict codes) {
#pragma GCC unroll 8
    for (int run = 0; run < 8; run++, codes += 32) {
        const uint8_t *from = plane + (ptrdiff_t)(run * width / 8) * 32;
        const int shift = run * width % 8, mask = (1 << width) - 1;
        for (int i = 0; i < 32; i++)
            codes[i] = (uint8_t)((to ? codes[i] : 0) | (from[i] >> shift & mask) << to);
    }
}

/* Bit i of four bytes is the fifth bit of code i. */
static inline void add_fifth_bits(const uint8_t *restrict from, uint8_t *restrict codes) {
    const uint64_t ones = 0x0101010101010101U;
    for (int i = 0; i < 4; i++, codes += 8) {
        /* Byte j keeps bit j alone, which the addition carries to its top. */
        uint64_t eight, tops = (from[i] * ones & 0x8040201008040201U) + 0x7f * ones;
        memcpy(&eight, codes, sizeof eight);
        eight |= tops >> 3 & 16 * ones;
        memcpy(codes, &eight, sizeof eight);
    }
}

static void decode_q4_0(const uint8_t *restrict from, QuantBlock *restrict to) {
    to->factor = half_at(from);
    split_nibbles(from + 2, 16, to->codes);
}

static void decode_q4_1(const uint8_t *restrict from, QuantBlock *restrict to) {
    to->factor = half_at(from);
    to->offset = half_at(from + 2);
    split_nibbles(from + 4, 16, to->codes);
}

static void decode_q5_0(const uint8_t *restrict from, QuantBlock *restrict to) {
    to->factor = half_at(from);
    split_nibbles(from + 6, 16, to->codes);
    add_fifth_bits(from + 2, to->codes);
}

static void decode_q5_1(const uint8_t *restrict from, QuantBlock *restrict to) {
    to->factor = half_at(from);
    to->offset = half_at(from + 2);
    split_nibbles(from + 8, 16, to->codes);
    add_fifth_bits(from + 4, to->codes);
}

static void decode_q8_0(const uint8_t *restrict from, QuantBlock *restrict to) {
    to->factor = half_at(from);
    for (int i = 0; i < 32; i++) to->codes[i] = from[2 + i] ^ 128;
}

static void decode_mxfp4(const uint8_t *restrict from, QuantBlock *restrict to) {
    to->factor = from[0];
    split_nibbles(from + 1, 16, to->codes);
}

/* The K formats subtract their offset. */
static uint16_t negated_half_at(const uint8_t *p) { return half_at(p) ^ 0x8000; }

static void decode_q2_k(const uint8_t *restrict from, QuantBlock *restrict to) {
    memcpy(to->multipliers[0], from, 16);
    add_plane(from + 16, 2, 0, to->codes);
    to->factor = half_at(from + 80);
    to->offset = negated_half_at(from + 82);
}

static void decode_q3_k(const uint8_t *restrict from, QuantBlock *restrict to) {
    add_plane(from + 32, 2, 0, to->codes);
    add_plane(from, 1, 2, to->codes);
    const uint8_t *s = from + 96;
#pragma GCC unroll 16
    for (int j = 0; j < 16; j++) {
        int low = s[j % 8] >> j / 8 * 4 & 15, high = s[8 + j % 4] >> j / 4 * 2 & 3;
        to->multipliers[0][j] = (uint8_t)(low + 16 * high - 32);
    }
    to->factor = half_at(from + 108);
}

/* The first 16 bytes of Q4_K and Q5_K. */
static inline void decode_six_bit_pairs(const uint8_t *restrict from, QuantBlock *restrict to) {
    to->factor = half_at(from);
    to->offset = negated_half_at(from + 2);
    const uint8_t *s = from + 4;
    for (int g = 0; g < 4; g++) {
        to->multipliers[0][g] = s[g] & 63;
        to->multipliers[1][g] = s[g + 4] & 63;
        to->multipliers[0][g + 4] = (uint8_t)((s[g + 8] & 15) + 16 * (s[g] >> 6));
        to->multipliers[1][g + 4] = (uint8_t)((s[g + 8] >> 4) + 16 * (s[g + 4] >> 6));
    }
}

static void decode_q4_k(const uint8_t *restrict from, QuantBlock *restrict to) {
    decode_six_bit_pairs(from, to);
    add_plane(from + 16, 4, 0, to->codes);
}

static void decode_q5_k(const uint8_t *restrict from, QuantBlock *restrict to) {
    decode_six_bit_pairs(from, to);
    add_plane(from + 48, 4, 0, to->codes);
    add_plane(from + 16, 1, 4, to->codes);
}

static void decode_q6_k(const uint8_t *restrict from, QuantBlock *restrict to) {
    split_nibbles(from, 64, to->codes);
    split_nibbles(from + 64, 64, to->codes + 128);
    add_plane(from + 128, 2, 4, to->codes);
    memcpy(to->multipliers[0], from + 192, 16);
    to->factor = half_at(from + 208);
}

static void decode_iq4_xs(const uint8_t *restrict from, QuantBlock *restrict to) {
    to->factor = half_at(from);
    for (ptrdiff_t g = 0; g < 8; g++) {
        int low = from[4 + g / 2] >> g % 2 * 4 & 15, high = half_at(from + 2) >> 2 * g & 3;
        to->multipliers[0][g] = (uint8_t)(low + 16 * high - 32);
        split_nibbles(from + 8 + 16 * g, 16, to->codes + 32 * g);
    }
}

/* The bits of the greatest magnitude among 32 elements. A NaN is greater than all numbers. */
static int32_t greatest_bits(const float *x) {
    int32_t greatest = 0;
    for (int i = 0; i < 32; i++) {
        int32_t bits = (int32_t)(f32_to_bits(x[i]) & INT32_MAX);
        greatest = bits > greatest ? bits : greatest;
    }
    return greatest;
}

/* Stores the factor, and divides the elements by it. If it or its inverse is not finite they become
 * zeros, so the block stands for NaNs or for zeros. */
static void divide_by_factor(const float *restrict from, float factor, uint8_t *restrict block,
                             float *restrict quotients) {
    const uint16_t half = f32_to_f16(factor);
    memcpy(block, &half, sizeof half);
    const float inverse = factor == 0 ? 0 : 1 / factor;
    const bool finite = isfinite(factor) && isfinite(inverse);
    for (int i = 0; i < 32; i++) quotients[i] = finite ? from[i] * inverse : 0;
}

static void encode_q8_0(const float *restrict from, uint8_t *restrict to) {
    float x[32];
    divide_by_factor(from, f32_from_bits((uint32_t)greatest_bits(from)) / 127, to, x);
    /* Halves round away from zero. */
    for (int i = 0; i < 32; i++) to[2 + i] = (uint8_t)((int)(2 * x[i]) - (int)x[i]);
}

/* The first element of the greatest magnitude gets the code 0. */
static void encode_q4_0(const float *restrict from, uint8_t *restrict to) {
    const uint32_t greatest = (uint32_t)greatest_bits(from);
    int at = 0;
    while ((f32_to_bits(from[at]) & INT32_MAX) != greatest) at++;
    float x[32];
    divide_by_factor(from, from[at] / -8, to, x);
    for (int i = 0; i < 16; i++) {
        int low = (int)(x[i] + 8.5F), high = (int)(x[i + 16] + 8.5F);
        to[2 + i] = (uint8_t)((low < 15 ? low : 15) | (high < 15 ? high : 15) << 4);
    }
}

static const int8_t non_linear[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
static const int8_t doubled_e2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* The arguments after `centre` are further fields of the coding. */
#define FORMAT(name_, id, elements_, bytes_, decode_, encode_, bits_, group_, centre_, ...)        \
    {                                                                                              \
        .name = (name_), .gguf_type = (id), .elements = (elements_), .bytes = (bytes_),            \
        .decode = (decode_), .encode = (encode_), .coding = {                                      \
            .bits = (bits_),                                                                       \
            .group = (group_),                                                                     \
            .centre = (centre_),                                                                   \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    }
#define FACTOR .factor = QUANT_F16
#define OFFSET .factor = QUANT_F16, .offset = QUANT_F16
#define BYTES .multipliers = QUANT_BYTES

const QuantFormat quant_formats[N_QUANT_FORMATS] = {
    FORMAT("q4_0", 2, 32, 18, decode_q4_0, encode_q4_0, 4, 32, 8, FACTOR),
    FORMAT("q4_1", 3, 32, 20, decode_q4_1, NULL, 4, 32, 0, OFFSET),
    FORMAT("q5_0", 6, 32, 22, decode_q5_0, NULL, 5, 32, 16, FACTOR),
    FORMAT("q5_1", 7, 32, 24, decode_q5_1, NULL, 5, 32, 0, OFFSET),
    FORMAT("q8_0", 8, 32, 34, decode_q8_0, encode_q8_0, 8, 32, 128, FACTOR),
    FORMAT("q2_k", 10, 256, 84, decode_q2_k, NULL, 2, 16, 0, OFFSET, .multipliers = QUANT_NIBBLES),
    FORMAT("q3_k", 11, 256, 110, decode_q3_k, NULL, 3, 16, 4, FACTOR, BYTES),
    FORMAT("q4_k", 12, 256, 144, decode_q4_k, NULL, 4, 32, 0, OFFSET, BYTES),
    FORMAT("q5_k", 13, 256, 176, decode_q5_k, NULL, 5, 32, 0, OFFSET, BYTES),
    FORMAT("q6_k", 14, 256, 210, decode_q6_k, NULL, 6, 16, 32, FACTOR, BYTES),
    FORMAT("iq4_nl", 20, 32, 18, decode_q4_0, NULL, 4, 32, 0, FACTOR, .table = non_linear),
    FORMAT("iq4_xs", 23, 256, 136, decode_iq4_xs, NULL, 4, 32, 0, FACTOR, BYTES,
           .table = non_linear),
    FORMAT("mxfp4", 39, 32, 17, decode_mxfp4, NULL, 4, 32, 0, .factor = QUANT_POWER,
           .table = doubled_e2m1),
};

const QuantFormat *quant_format_named(const char *name) {
    for (int i = 0; i < N_QUANT_FORMATS; i++)
        if (strcmp(quant_formats[i].name, name) == 0) return &quant_formats[i];
    return NULL;
}

const QuantFormat *quant_format_of_gguf(int64_t type) {
    for (int i = 0; i < N_QUANT_FORMATS; i++)
        if (quant_formats[i].gguf_type == type) return &quant_formats[i];
    return NULL;
}
