/* The part of kernels/integer/integer_body.h that converts between integers and floats. */
#pragma once

INLINE Vec floats_of(Words words) { return __builtin_convertvector((Ints)words, Vec); }

/* The first `n` lanes, from 1 to LANES. */
INLINE Vec load_floats(const float *p, int64_t n) {
    if (n >= LANES) return vec_load(p);
    float lanes[LANES] = {0};
    memcpy(lanes, p, (size_t)n * sizeof *p);
    return vec_load(lanes);
}

INLINE void store_words(void *p, Words words, int64_t n) {
    uint32_t lanes[LANES];
    words_store(n >= LANES ? p : lanes, words);
    if (n < LANES) memcpy(p, lanes, (size_t)n * sizeof *lanes);
}

INLINE Words load_values(const uint8_t *p, int64_t n, bool is_signed) {
    uint8_t lanes[LANES] = {0};
    if (n < LANES) memcpy(lanes, p, (size_t)n);
    Words bytes = load_bytes(n >= LANES ? p : lanes);
    return is_signed ? (bytes ^ 0x80) - 0x80 : bytes;
}

INLINE void store_values(uint8_t *p, Words values, int64_t n) {
    uint8_t lanes[LANES];
    store_bytes(n >= LANES ? p : lanes, values);
    if (n < LANES) memcpy(p, lanes, (size_t)n);
}

/* ---- Quantising */

/* A float of this size has no fraction, so adding it rounds to even into the low bits. */
INLINE Words rounded(Vec steps) { return (Words)(steps + vec_splat(0x1.8p23F)); }

INLINE Vec clamped(Vec x, Vec least, Vec most) { return vec_min(vec_max(x, least), most); }

/* The product with the reciprocal, corrected once by its exact remainder, is the correctly rounded
 * quotient, in a third of a division's time. */
INLINE Words quantised(Vec x, const Quantiser *q, const bool divides) {
    Vec scale = vec_splat(q->scale), reciprocal = vec_splat(q->reciprocal);
    Vec least = vec_splat(q->least), most = vec_splat(q->most);
    if (divides) return rounded(clamped(x / scale, least, most)) + (uint32_t)q->zero;
    x = clamped(x, least * scale, most * scale);
    Vec steps = x * reciprocal;
    steps = vec_mul_add(vec_mul_add(steps, -scale, x), reciprocal, steps);
    return rounded(steps) + (uint32_t)q->zero;
}

INLINE void quantise_rows_by(Quantiser q, const bool divides, int64_t m, int64_t n, const float *x,
                             int64_t x_row, uint8_t *out, int64_t out_row) {
    for (; m > 0; m--, x += m ? x_row : 0, out += m ? out_row : 0) {
        int64_t j = 0;
        for (; j + LANES <= n; j += LANES)
            store_bytes(out + j, quantised(vec_load(x + j), &q, divides));
        if (j < n) store_values(out + j, quantised(load_floats(x + j, n - j), &q, divides), n - j);
    }
}

static void quantise_rows(const Quantiser *q, int64_t m, int64_t n, const float *x, int64_t x_row,
                          uint8_t *out, int64_t out_row) {
    if (FUSED_MULTIPLY_ADD && q->reciprocal != 0)
        quantise_rows_by(*q, false, m, n, x, x_row, out, out_row);
    else
        quantise_rows_by(*q, true, m, n, x, x_row, out, out_row);
}

static bool is_uniform(const void *array, int64_t n, size_t size) {
    return n > 0 && memcmp(array, (const char *)array + size, (size_t)(n - 1) * size) == 0;
}

INLINE bool quantise(int64_t n, uint8_t *out, const void *const *in, bool is_signed) {
    const float *x = in[0], *scales = in[1];
    const uint8_t *zeros = in[2];
    if (is_uniform(scales, n, sizeof *scales) && is_uniform(zeros, n, 1)) {
        Quantiser q = quantiser_of(*scales, is_signed ? DTYPE_I8 : DTYPE_U8, zeros);
        quantise_rows(&q, 1, n, x, 0, out, 0);
        return true;
    }
    for (int64_t i = 0; i < n; i += LANES) {
        Words zero = load_values(zeros + i, n - i, is_signed);
        Vec least = vec_splat(is_signed ? INT8_MIN : 0) - floats_of(zero);
        Vec steps = load_floats(x + i, n - i) / load_floats(scales + i, n - i);
        steps = clamped(steps, least, least + vec_splat(UINT8_MAX));
        store_values(out + i, rounded(steps) + zero, n - i);
    }
    return true;
}

INLINE void dequantise_at(int64_t i, int64_t n, float *out, const uint8_t *codes,
                          const float *scales, const uint8_t *zeros, bool is_signed) {
    Words steps = load_values(codes + i, n, is_signed) - load_values(zeros + i, n, is_signed);
    store_words(out + i, (Words)(floats_of(steps) * load_floats(scales + i, n)), n);
}

INLINE bool dequantise(int64_t n, float *out, const void *const *in, bool is_signed) {
    const uint8_t *codes = in[0], *zeros = in[2];
    const float *scales = in[1];
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES)
        dequantise_at(i, LANES, out, codes, scales, zeros, is_signed);
    if (i < n) dequantise_at(i, n - i, out, codes, scales, zeros, is_signed);
    return true;
}

#define DEFINE_BYTE_LOOP(name, function, is_signed)                                                \
    static bool name(int64_t n, void *out, const void *const *in) {                                \
        return function(n, out, in, is_signed);                                                    \
    }
DEFINE_BYTE_LOOP(quantise_unsigned, quantise, false)
DEFINE_BYTE_LOOP(quantise_signed, quantise, true)
DEFINE_BYTE_LOOP(dequantise_unsigned, dequantise, false)
DEFINE_BYTE_LOOP(dequantise_signed, dequantise, true)

/* ---- The epilogue */

/* One vector's columns, from column `j`, of which `n` are in the result. */
INLINE void finish_columns(const IntegerEpilogue *e, int j, int n, int width, bool in_place) {
    const Words offsets = words_load(e->offsets + j);
    const Vec scale = vec_load(e->scale + j), bias = vec_load(e->bias + j);
    const Vec low = vec_splat(e->low), high = vec_splat(e->high);
    for (int i = 0; i < e->m; i++) {
        Words sums = words_load(e->sums + i * width + j) + offsets;
        if (e->b_zeros)
            sums -= words_load(e->b_zeros + j) *
                    words_load(e->row_sums + (e->depthwise ? j * INTEGER_MR : 0) + i * LANES);
        if (e->dtype != DTYPE_I32) {
            Vec x = floats_of(sums) * scale;
            x += bias; /* A statement of its own, which no compiler may fuse with the one before. */
            if (e->residual) x += load_floats(e->residual + i * e->c_row + j, n);
            if (e->clamp) x = vec_min(high, vec_max(low, x));
            sums = (Words)x;
        }
        if (in_place)
            words_store(e->sums + i * width + j, sums);
        else
            store_words((uint32_t *)e->c + i * e->c_row + j, sums, n);
    }
}

static void finish(const IntegerEpilogue *given) {
    const IntegerEpilogue e = *given; /* No store can change a copy. */
    const int width = (int)round_up(e.n, LANES);
    const bool to_bytes = e.dtype == DTYPE_U8 || e.dtype == DTYPE_I8;
    const bool in_place = to_bytes || e.function;
    int j = 0;
    for (; j + LANES <= e.n; j += LANES) finish_columns(&e, j, LANES, width, in_place);
    if (j < e.n) finish_columns(&e, j, e.n - j, width, in_place);
    float *values = (float *)e.sums;
    if (e.function) loop_unary(e.function, e.m * width, values, values);
    if (to_bytes) quantise_rows(&given->quantiser, e.m, e.n, values, width, e.c, e.c_row);
    for (int i = 0; e.function && !to_bytes && i < e.m; i++)
        for (j = 0; j < e.n; j += LANES)
            store_words((float *)e.c + i * e.c_row + j, words_load(values + i * width + j),
                        e.n - j);
}
