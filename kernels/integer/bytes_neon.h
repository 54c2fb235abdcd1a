/* What the NEON files share of the calls of kernels/integer/integer_body.h. */
#pragma once

#ifndef EMULATED_INTRINSICS
#include <arm_neon.h>
#endif
#include <string.h>

enum { LANES = 4 };
#ifdef EMULATED_INTRINSICS
enum { FUSED_MULTIPLY_ADD = false }; /* An emulated one may round twice. */
#else
enum { FUSED_MULTIPLY_ADD = true };
#endif
typedef float32x4_t Vec;
typedef uint32_t Words __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));

static inline Vec vec_splat(float x) { return vdupq_n_f32(x); }
static inline Vec vec_load(const void *p) {
    return vreinterpretq_f32_u8(vld1q_u8((const uint8_t *)p));
}
static inline Vec vec_mul_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
static inline Vec vec_max(Vec a, Vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
static inline Vec vec_min(Vec a, Vec b) { return vbslq_f32(vcltq_f32(a, b), a, b); }

static inline Words load_bytes(const void *p) {
    uint32_t four;
    memcpy(&four, p, sizeof four);
    return (Words)vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(four)))));
}

static inline void store_bytes(void *p, Words x) {
    uint16x4_t halves = vmovn_u32((uint32x4_t)x);
    uint32_t four = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0);
    memcpy(p, &four, sizeof four);
}
