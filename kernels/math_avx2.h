/* Functions of eight floats, for files that are compiled for AVX2 and FMA.
 *
 * All are within 4 ulp, but for the far negative tails of the GELUs, where the error is below
 * 1e-7 absolutely. NaN gives NaN: min and max return their second operand if either is NaN, so
 * clamps put the argument there. The polynomials are minimax fits, highest power first. */
#pragma once

#include <immintrin.h>

#include "base/arena.h"

static inline __m256 splat8(float x) { return _mm256_set1_ps(x); }
static inline __m256 sign_bit8(__m256 x) { return _mm256_and_ps(splat8(-0.0F), x); }
static inline __m256 abs8(__m256 x) { return _mm256_andnot_ps(splat8(-0.0F), x); }
static inline __m256 relu8(__m256 x) { return _mm256_max_ps(_mm256_setzero_ps(), x); }

/* Selects the first n lanes, for n from 0 to 8. */
static inline __m256i first_lanes8(int64_t n) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

/* Reads only n floats, fewer than 8; the other lanes are `fill`. */
static inline __m256 load_first8(const float *p, int64_t n, float fill) {
    __m256i lanes = first_lanes8(n);
    return _mm256_blendv_ps(splat8(fill), _mm256_maskload_ps(p, lanes), _mm256_castsi256_ps(lanes));
}

/* Writes only n floats, fewer than 8. A masked store takes dozens of cycles on AMD's cores. */
static inline void store_first8(float *p, __m256 x, int64_t n) {
    __m128 part = _mm256_castps256_ps128(x);
    if (n & 4) {
        _mm_storeu_ps(p, part);
        part = _mm256_extractf128_ps(x, 1);
    }
    if (n & 2) {
        _mm_storeu_si64(p + (n & 4), _mm_castps_si128(part));
        part = _mm_movehl_ps(part, part);
    }
    if (n & 1) _mm_store_ss(p + (n & 6), part);
}

static inline float sum_of8(__m256 x) {
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    half += _mm_movehl_ps(half, half);
    return _mm_cvtss_f32(half + _mm_movehdup_ps(half));
}

static inline float max_of8(__m256 x) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ps(half, _mm_movehdup_ps(half)));
}

static inline __m256 polynomial8(__m256 x, const float *coefficients, int n) {
    __m256 sum = splat8(coefficients[0]);
#pragma GCC unroll 16
    for (int i = 1; i < n; i++) sum = _mm256_fmadd_ps(sum, x, splat8(coefficients[i]));
    return sum;
}

/* Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits. */
#define EXPONENT_ROUNDER (0x1.8p23F + 127)

/* 2^n from n + EXPONENT_ROUNDER. It is 0 for n = -127. */
static inline __m256 power_of_two8(__m256 rounded) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(rounded), 23));
}

/* e^x / 2^n, where n is x / ln 2 rounded. ln 2 is in two parts, so the remainder is exact. */
static inline __m256 exp_remainder8(__m256 x, __m256 n) {
    static const float c[] = {
        0.00138144672F, 0.00836878084F, 0.0416683927F, 0.166665196F, 0.49999994F, 1, 1};
    __m256 r = _mm256_fnmadd_ps(n, splat8(0.693359375F), x);
    return polynomial8(_mm256_fnmadd_ps(n, splat8(-2.12194440e-4F), r), c, COUNT_OF(c));
}

/* For x <= 0. Results too small for a normal float may be 0. */
static inline __m256 exp_negative8(__m256 x) {
    x = _mm256_max_ps(splat8(-88), x);
    __m256 rounded = _mm256_fmadd_ps(x, splat8(1.44269504F), splat8(EXPONENT_ROUNDER));
    return exp_remainder8(x, rounded - EXPONENT_ROUNDER) * power_of_two8(rounded);
}

/* 2^x, likewise. */
static inline __m256 exp2_negative8(__m256 x) {
    static const float c[] = {0.00132647273F, 0.00967151299F, 0.0555073358F,
                              0.240222424F,   0.693147004F,   1};
    x = _mm256_max_ps(splat8(-127), x);
    __m256 rounded = x + EXPONENT_ROUNDER;
    return polynomial8(x - (rounded - EXPONENT_ROUNDER), c, COUNT_OF(c)) * power_of_two8(rounded);
}

static inline __m256 exp8(__m256 x) {
    x = _mm256_min_ps(splat8(89), _mm256_max_ps(splat8(-104), x));
    __m256 n = _mm256_round_ps(x * 1.44269504F, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    /* Scaling in two steps lets the result overflow, or become subnormal, as it should. */
    __m256 half = _mm256_floor_ps(n * 0.5F);
    return exp_remainder8(x, n) * power_of_two8(half + EXPONENT_ROUNDER) *
           power_of_two8(n - half + EXPONENT_ROUNDER);
}

static inline __m256 sigmoid8(__m256 x) {
    __m256 e = exp_negative8(_mm256_or_ps(splat8(-0.0F), x));
    return _mm256_blendv_ps(splat8(1), e, x) / (1.0F + e);
}

static inline __m256 silu8(__m256 x) { return x * sigmoid8(x); }

static inline __m256 tanh8(__m256 x) {
    static const float c[] = {-0.00566078862F, 0.0206020065F, -0.0537292287F, 0.133313283F,
                              -0.333332777F};
    __m256 a = abs8(x), square = a * a, e = exp_negative8(a * -2.0F);
    __m256 near = _mm256_fmadd_ps(polynomial8(square, c, COUNT_OF(c)) * square, a, a);
    __m256 is_near = _mm256_cmp_ps(a, splat8(0.625F), _CMP_LT_OQ);
    return _mm256_or_ps(sign_bit8(x), _mm256_blendv_ps((1.0F - e) / (1.0F + e), near, is_near));
}

static inline __m256 erf8(__m256 x) {
    static const float near_c[] = {-0.00060130388F, 0.00499793328F, -0.0267701875F,
                                   0.112819262F,    -0.376125067F,  0.128379151F};
    static const float far_c[] = {
        -1.66231293e-05F, 0.000469817343F, -0.00527126668F, 0.0343150012F,
        -0.153305307F,    -0.916307449F,   -1.62830091F}; /* log2 erfc(a) / a */
    __m256 a = _mm256_min_ps(splat8(4), abs8(x));
    __m256 near = _mm256_fmadd_ps(polynomial8(a * a, near_c, COUNT_OF(near_c)), a, a);
    __m256 far = 1.0F - exp2_negative8(polynomial8(a, far_c, COUNT_OF(far_c)) * a);
    __m256 is_near = _mm256_cmp_ps(a, splat8(0.92F), _CMP_LT_OQ);
    return _mm256_or_ps(sign_bit8(x), _mm256_blendv_ps(far, near, is_near));
}

/* The normal distribution's tail beyond |x| is 2 to a polynomial that falls for ever. Unlike erf
 * it needs no second form near 0. */
static inline __m256 log2_normal_tail8(__m256 x) {
    static const float c[] = {-3.1822573e-08F,
                              9.30749138e-07F,
                              -1.16604879e-05F,
                              7.98793408e-05F,
                              -0.000288847135F,
                              1.30688204e-05F,
                              0.00693826051F,
                              -0.0524399951F,
                              -0.459219992F,
                              -1.15110433F,
                              -1};
    return polynomial8(abs8(x), c, COUNT_OF(c));
}

static inline __m256 gelu_from_tail8(__m256 x, __m256 log2_tail) {
    __m256 tail = exp2_negative8(log2_tail);
    return x * _mm256_blendv_ps(1.0F - tail, tail, x);
}

/* (1 + tanh u) / 2 is the sigmoid of 2u, and 2u is odd in x. */
static inline __m256 gelu_tanh8(__m256 x) {
    __m256 e = exp2_negative8(abs8(x) *
                              _mm256_fmadd_ps(x * x, splat8(-0.102943240F), splat8(-2.30220820F)));
    return x * _mm256_blendv_ps(splat8(1), e, x) / (1.0F + e);
}
