/* The intrinsics of AVX-512 on any processor, through SIMDe. */
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

/* Older versions misdefine one name, and lack some conversions, gathers, and the masked moves,
 * which must not touch the lanes that are left out. */
// NOLINTBEGIN(bugprone-reserved-identifier)
#undef _mm512_maskz_loadu_ps
#undef _mm512_mask_storeu_ps
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_i32gather_ps
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_cvtepu8_epi32(x) widened_bytes(x, 0)
#define _mm512_cvtepi8_epi32(x) widened_bytes(x, 128)
#define _mm512_i32gather_ps gathered
#define _mm512_cvtph_ps from_halves
#define _mm512_cvtepu16_epi32 zero_extended
#define _mm512_maskz_loadu_ps masked_load
#define _mm512_mask_storeu_ps masked_store
// NOLINTEND(bugprone-reserved-identifier)

static inline simde__m512 from_halves(simde__m256i x) {
    float lanes[16];
    simde_mm256_storeu_ps(lanes, simde_mm256_cvtph_ps(simde_mm256_extracti128_si256(x, 0)));
    simde_mm256_storeu_ps(lanes + 8, simde_mm256_cvtph_ps(simde_mm256_extracti128_si256(x, 1)));
    return simde_mm512_loadu_ps(lanes);
}

static inline simde__m512i zero_extended(simde__m256i x) {
    uint16_t narrow[16];
    uint32_t wide[16];
    simde_mm256_storeu_si256(narrow, x);
    for (int i = 0; i < 16; i++) wide[i] = narrow[i];
    return simde_mm512_loadu_si512(wide);
}

static inline simde__m512 masked_load(unsigned mask, const float *p) {
    float lanes[16];
    for (int i = 0; i < 16; i++) lanes[i] = mask >> i & 1 ? p[i] : 0;
    return simde_mm512_loadu_ps(lanes);
}

static inline void masked_store(float *p, unsigned mask, simde__m512 x) {
    float lanes[16];
    simde_mm512_storeu_ps(lanes, x);
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) p[i] = lanes[i];
}

static inline simde__m512i widened_bytes(simde__m128i x, int sign_bit) {
    uint8_t narrow[16];
    int32_t wide[16];
    simde_mm_storeu_si128((simde__m128i *)narrow, x);
    for (int i = 0; i < 16; i++) wide[i] = (narrow[i] ^ sign_bit) - sign_bit;
    return simde_mm512_loadu_si512(wide);
}

static inline simde__m512 gathered(simde__m512i x, const float *base, ptrdiff_t scale) {
    int32_t indices[16];
    float lanes[16];
    simde_mm512_storeu_si512(indices, x);
    for (int i = 0; i < 16; i++)
        lanes[i] = *(const float *)((const char *)base + indices[i] * scale);
    return simde_mm512_loadu_ps(lanes);
}
