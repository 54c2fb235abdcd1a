/* What kernels/quant/kernel_body.h needs on 64-bit ARM, except the dot product. */
#pragma once

#ifndef EMULATED_INTRINSICS
#include <arm_neon.h>
#endif
#include <stdbool.h>
#include <string.h>

#define PAIRED_DOTS 0
enum { LANES = 4, VECS = 2, ROWS = 2, SIGNED_LEVELS = true };

typedef float32x4_t Vec;
typedef uint32_t Ints __attribute__((vector_size(16)));

static inline Vec vec_splat(float x) { return vdupq_n_f32(x); }
static inline Vec vec_load(const float *p) { return vld1q_f32(p); }
static inline void vec_store(float *p, Vec x) { vst1q_f32(p, x); }
static inline Vec vec_fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

static inline Vec vec_load_f16(const uint16_t *p) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p)));
}

static inline Vec vec_load_bf16(const uint16_t *p) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vmovl_u16(vld1_u16(p)), 16));
}

static inline uint32x2_t load_four_bytes(const uint8_t *p) {
    uint32_t bytes;
    memcpy(&bytes, p, sizeof bytes);
    return vdup_n_u32(bytes);
}

static inline Vec vec_look_up(const float *table, Ints x) {
    return (Vec){table[x[0]], table[x[1]], table[x[2]], table[x[3]]};
}

static inline Ints ints_load_u8(const uint8_t *p) {
    return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(load_four_bytes(p)))));
}

static inline Ints ints_load_i8(const uint8_t *p) {
    return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(load_four_bytes(p)))));
}

static inline Ints ints_look_up(const uint8_t table[16], Ints x) {
    return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)x);
}
