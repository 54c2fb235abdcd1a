/* Reading the steps of kernels/quant/layout.h, written once for every instruction set.
 *
 * The including file defines `Vec` of LANES floats, `Ints` of as many uint32_t, both with the
 * compiler's vector operators, and these functions, whose addresses have any alignment:
 *   vec_splat, vec_load, vec_store
 *   vec_load_f16, vec_load_bf16    widen LANES 16-bit floats
 *   vec_fma(a, b, c)               a * b + c
 *   ints_load_u8, ints_load_i8     widen LANES bytes
 *   ints_look_up(table, x)         replaces each byte, from 0 to 15, by one of 16
 *   vec_look_up(table, x)          the floats at those indices
 * Functions marked SPECIALISED are called with constant counts, so that their loops unroll and
 * their arrays become registers. */
#pragma once

#include <string.h>

#include "kernels/quant/kernel.h"
#include "kernels/simd/specialise.h"

typedef int32_t SignedInts __attribute__((vector_size(sizeof(Ints))));

static inline Vec vec_of_ints(Ints x) { return __builtin_convertvector((SignedInts)x, Vec); }

static inline Ints ints_load(const uint8_t *p) {
    Ints x;
    memcpy(&x, p, sizeof x);
    return x;
}

/* The bits that quad `q` has in a plane of `width` lines, moved to bit `to` of each byte. */
SPECIALISED Ints plane_quad(const uint8_t *plane, int width, int q, int to) {
    const Ints line = ints_load(plane + (ptrdiff_t)(q % width) * QUANT_LINE);
    const int from = q / width * width;
    return (from >= to ? line >> (from - to) : line << (to - from)) &
           (((1U << width) - 1) << to) * 0x01010101U;
}

SPECIALISED void unpack_planes(int bits, const uint8_t *lines, Ints quads[QUANT_QUADS]) {
    const int low = quant_low_bits(bits);
    UNROLLED
    for (int q = 0; q < QUANT_QUADS; q++) {
        quads[q] = plane_quad(lines, low, q, 0);
        if (bits > low)
            quads[q] |= plane_quad(lines + (ptrdiff_t)low * QUANT_LINE, bits - low, q, low);
    }
}

/* The levels of a step, a byte each, for the lanes from `lane` on. */
SPECIALISED void unpack_levels(const QuantLayout *l, const uint8_t *step, ptrdiff_t lane,
                               Ints quads[QUANT_QUADS]) {
    const uint8_t *lines = step + 4 * lane;
    const int bits = l->coding.bits;
    if (bits == 4) {
        unpack_planes(4, lines, quads);
        if (!l->coding.table) return;
        UNROLLED
        for (int q = 0; q < QUANT_QUADS; q++) quads[q] = ints_look_up(l->levels, quads[q]);
    } else if (bits == 8) {
        unpack_planes(8, lines, quads);
    } else if (bits == 6) {
        unpack_planes(6, lines, quads);
    } else if (bits == 5) {
        unpack_planes(5, lines, quads);
    } else if (bits == 3) {
        unpack_planes(3, lines, quads);
    } else {
        unpack_planes(2, lines, quads);
    }
}

SPECIALISED Vec load_numbers(QuantNumber type, const uint8_t *from, ptrdiff_t lane) {
    if (type == QUANT_F16) return vec_load_f16((const uint16_t *)from + lane);
    if (type == QUANT_F32) return vec_load((const float *)from + lane);
    if (type == QUANT_BF16) return vec_load_bf16((const uint16_t *)from + lane);
    const Ints bytes = ints_load_u8(from + lane);
    if (type == QUANT_U8) return vec_of_ints(bytes);
    /* Two powers of two that are both normal numbers. */
    return (Vec)(((bytes >> 1) + 63) << 23) * (Vec)((bytes - (bytes >> 1) + 63) << 23);
}

/* A group's elements are (level - zero) * scale + offset. */
typedef struct {
    Vec zero, scale, offset;
} Scaling;

/* `offsets` is whether the coding has them. */
SPECIALISED Scaling unpack_scaling(const QuantLayout *l, bool offsets, const uint8_t *panel,
                                   QuantCursor at, ptrdiff_t group, ptrdiff_t lane) {
    const QuantCoding *c = &l->coding;
    const uint8_t *header = panel + at.header;
    Scaling s = {.zero = vec_splat((float)l->centre),
                 .scale = load_numbers(c->factor, header + group * l->next_factor, lane),
                 .offset = vec_splat(-0.0F)};
    if (offsets) {
        const Vec x =
            load_numbers(c->offset, header + l->offsets_at + group * l->next_offset, lane);
        if (c->zero_point)
            s.zero = x;
        else
            s.offset = x;
    }
    if (!c->multipliers) return s;
    const uint8_t *bytes =
        panel + at.step + (ptrdiff_t)c->bits * QUANT_LINE + group * l->multiplier_bytes + lane;
    if (offsets && c->multipliers == QUANT_NIBBLES) {
        s.scale *= vec_of_ints(ints_load_u8(bytes) & 15);
        s.offset *= vec_of_ints(ints_load_u8(bytes) >> 4);
    } else {
        s.scale *= vec_of_ints(ints_load_i8(bytes));
        if (offsets) s.offset *= vec_of_ints(ints_load_u8(bytes + QUANT_PANEL));
    }
    return s;
}

/* Asks for what lies `ahead` bytes behind a step, perhaps beyond the weights. */
SPECIALISED void prefetch_step(const QuantLayout *l, const uint8_t *panel, QuantCursor at,
                               int64_t ahead) {
    const uintptr_t first = (uintptr_t)panel + (uintptr_t)(at.step + ahead);
    for (int i = 0; i < l->step_bytes + l->header_bytes; i += QUANT_LINE)
        __builtin_prefetch((const void *)(first + (uintptr_t)i));
}

static inline void clear_sums(const QuantTile *t) {
    for (int64_t i = 0; i < t->m; i++)
        memset(t->sums + i * t->sums_row, 0, (size_t)t->n_panels * QUANT_PANEL * sizeof *t->sums);
}

/* If the layout's coding has the shape of `usual`, tells the compiler so. */
SPECIALISED bool assume_coding(QuantLayout *l, QuantCoding usual) {
    const QuantCoding *c = &l->coding;
    if (c->bits != usual.bits || c->group != usual.group || c->factor != usual.factor ||
        c->offset != usual.offset || c->multipliers != usual.multipliers || c->zero_point ||
        c->table || c->values)
        return false;
    usual.centre = c->centre;
    l->coding = usual;
    l->highest_level = (1 << usual.bits) - 1;
    quant_lay_out_step(l);
    return true;
}

/* With few rows, taking a step apart is most of the work. So the usual codings get loops of their
 * own: those of Q4_0, Q5_0, Q8_0, Q4_K and Q6_K, and ONNX Runtime's. Gives whether one of these
 * calls of `function(tile, coding)` did. */
#define WITH_USUAL_CODING(function, tile)                                                          \
    (function(tile, (QuantCoding){.bits = 4, .group = 32, .factor = QUANT_F16}) ||                 \
     function(tile, (QuantCoding){.bits = 5, .group = 32, .factor = QUANT_F16}) ||                 \
     function(tile, (QuantCoding){.bits = 8, .group = 32, .factor = QUANT_F16}) ||                 \
     function(tile, (QuantCoding){.bits = 4,                                                       \
                                  .group = 32,                                                     \
                                  .factor = QUANT_F16,                                             \
                                  .offset = QUANT_F16,                                             \
                                  .multipliers = QUANT_BYTES}) ||                                  \
     function(tile,                                                                                \
              (QuantCoding){                                                                       \
                  .bits = 6, .group = 16, .factor = QUANT_F16, .multipliers = QUANT_BYTES}) ||     \
     function(tile, (QuantCoding){.bits = 4, .group = 32, .factor = QUANT_F32}))
