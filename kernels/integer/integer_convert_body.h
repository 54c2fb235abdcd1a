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

INLINE bool must_divide(const Quantiser *q) { return !FUSED_MULTIPLY_ADD || q->reciprocal == 0; }

INLINE void quantise_by(Quantiser q, const bool divides, int64_t n, const float *x, uint8_t *out) {
    int64_t i = 0;
#pragma GCC unroll 2
    for (; i + LANES <= n; i += LANES)
        store_bytes(out + i, quantised(vec_load(x + i), &q, divides));
    if (i < n) store_values(out + i, quantised(load_floats(x + i, n - i), &q, divides), n - i);
}

static void quantise_all(const Quantiser *q, int64_t n, const float *x, uint8_t *out) {
    if (must_divide(q))
        quantise_by(*q, true, n, x, out);
    else
        quantise_by(*q, false, n, x, out);
}

/* Whether `n` elements of `size` bytes, enough to fill a vector, are all the same. */
INLINE bool is_uniform(const void *array, int64_t n, int64_t size) {
    const char *bytes = array;
    const int64_t last = n * size - (int64_t)sizeof(Words);
    if (last < 0) return false;
    const Words first =
        size == 1 ? (Words){0} + *(const uint8_t *)array * 0x01010101U : words_splat(array);
    Words differences = words_load(bytes + last) ^ first;
#pragma GCC unroll 4
    for (int64_t i = 0; i < last; i += sizeof(Words)) differences |= words_load(bytes + i) ^ first;
    uint32_t any = 0;
    for (int i = 0; i < LANES; i++) any |= differences[i];
    return !any;
}

INLINE bool quantise(int64_t n, uint8_t *out, const void *const *in, bool is_signed) {
    const float *x = in[0], *scales = in[1];
    const uint8_t *zeros = in[2];
    if (is_uniform(scales, n, sizeof *scales) && is_uniform(zeros, n, 1)) {
        Quantiser q = quantiser_of(*scales, is_signed ? DTYPE_I8 : DTYPE_U8, zeros);
        quantise_all(&q, n, x, out);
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
#pragma GCC unroll 2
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

typedef enum { STORE_WORDS, STORE_BYTES, STORE_IN_PLACE } Store;

/* One vector's columns, from column `j`, of which `n` are in the result. `has_rows` is false if
 * the epilogue has neither row sums nor a residual. */
INLINE void finish_columns(const IntegerEpilogue *e, int j, int n, int width, const Store store,
                           const bool has_rows) {
    const Words offsets = words_load(e->offsets + j);
    const Vec scale = vec_load(e->scale + j), bias = vec_load(e->bias + j);
    const Vec low = vec_splat(e->low), high = vec_splat(e->high);
    const Quantiser q = e->quantiser;
    const bool to_floats = store != STORE_WORDS || e->dtype != DTYPE_I32, clamp = e->clamp;
    const int64_t m = e->m, c_row = e->c_row;
    int32_t *const all = e->sums + j;
    void *const c = e->c;
    for (int64_t i = 0; i < m; i++) {
        Words sums = words_load(all + i * width) + offsets;
        if (has_rows && e->b_zeros)
            sums -= words_load(e->b_zeros + j) *
                    words_load(e->row_sums + j * e->row_sums_step + i * LANES);
        Vec x = floats_of(sums) * scale;
        x += bias; /* A statement of its own, which no compiler may fuse with the one before. */
        if (has_rows && e->residual) x += load_floats(e->residual + i * c_row + j, n);
        if (clamp) x = vec_min(high, vec_max(low, x));
        if (store == STORE_BYTES)
            store_values((uint8_t *)c + i * c_row + j, quantised(x, &q, false), n);
        else if (store == STORE_WORDS)
            store_words((uint32_t *)c + i * c_row + j, to_floats ? (Words)x : sums, n);
        else
            words_store(all + i * width, (Words)x);
    }
}

INLINE void finish_by(const IntegerEpilogue *e, int width, const Store store) {
    const int whole = e->n / LANES * LANES;
    if (e->b_zeros || e->residual)
        for (int j = 0; j < whole; j += LANES) finish_columns(e, j, LANES, width, store, true);
    else
        for (int j = 0; j < whole; j += LANES) finish_columns(e, j, LANES, width, store, false);
    if (whole < width) finish_columns(e, whole, e->n - whole, width, store, true);
}

/* A function, and a division, each take a further pass over the tile. */
static void finish(const IntegerEpilogue *e) {
    const int width = (int)round_up(e->n, LANES);
    const bool to_bytes = e->dtype == DTYPE_U8 || e->dtype == DTYPE_I8;
    if (!e->function && !to_bytes) {
        finish_by(e, width, STORE_WORDS);
        return;
    }
    if (!e->function && !must_divide(&e->quantiser)) {
        finish_by(e, width, STORE_BYTES);
        return;
    }
    finish_by(e, width, STORE_IN_PLACE);
    float *values = (float *)e->sums;
    if (e->function) loop_unary(e->function, e->m * width, values, values);
    for (int i = 0, n = e->n; i < e->m; i++, values += width) {
        char *row = (char *)e->c + i * e->c_row * (to_bytes ? 1 : sizeof *values);
        if (to_bytes) quantise_all(&e->quantiser, n, values, (uint8_t *)row);
        for (int j = 0; !to_bytes && j < n; j += LANES)
            store_words((float *)row + j, words_load(values + j), n - j);
    }
}
