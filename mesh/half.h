/* Conversions of the two 16-bit float formats. Narrowing rounds to nearest even. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline uint32_t f32_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float bf16_to_f32(uint16_t half) { return f32_from_bits((uint32_t)half << 16); }

static inline uint16_t f32_to_bf16(float value) {
    uint32_t bits = f32_to_bits(value);
    if ((bits & 0x7fffffffU) > 0x7f800000U) return (uint16_t)(bits >> 16 | 0x40); /* NaN */
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float f16_to_f32(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fffU;
    if (rest >= 0x7c00) return f32_from_bits(sign | 0x7f800000U | rest << 13);
    if (rest < 0x400) return f32_from_bits(sign | f32_to_bits((float)rest * 0x1p-24F));
    return f32_from_bits(sign | ((rest << 13) + (112U << 23)));
}

static inline uint16_t f32_to_f16(float value) {
    uint32_t bits = f32_to_bits(value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffffU;
    if (rest > 0x7f800000U) return (uint16_t)(sign | 0x7e00);
    if (rest >= 0x47800000U) return (uint16_t)(sign | 0x7c00);
    /* Subnormal: beside 0.5 a float's last place is 2^-24, so the addition does the rounding. */
    if (rest < 0x38800000U)
        return (uint16_t)(sign | (f32_to_bits(f32_from_bits(rest) + 0.5F) - f32_to_bits(0.5F)));
    return (uint16_t)(sign | (rest - (112U << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}
