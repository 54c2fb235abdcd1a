/* The weights as f32: a part of kernels/quant/kernel_body.h. */
#pragma once

SPECIALISED void expand_quad(const QuantLayout *l, Ints quad, const Scaling *s, float *to,
                             int64_t stride) {
    UNROLLED
    for (int i = 0; i < 4; i++) {
        const Ints levels = quad >> 8 * i & 255;
        Vec x = vec_of_ints(levels) - s->zero;
        if (l->coding.values) x = vec_look_up(l->coding.values, levels);
        vec_store(to + i * stride, vec_fma(x, s->scale, s->offset));
    }
}

static void expand(const QuantLayout *layout, const uint8_t *panel, QuantCursor at, int64_t n_steps,
                   float *to, int64_t stride) {
    const QuantLayout l = *layout;
    for (int64_t s = 0; s < n_steps; s++, quant_advance(&l, &at), to += QUANT_STEP * stride) {
        prefetch_step(&l, panel, at, QUANT_PREFETCH_BYTES);
#pragma GCC unroll 1
        for (int lane = 0; lane < QUANT_PANEL; lane += LANES) {
            Ints quads[QUANT_QUADS];
            unpack_levels(&l, panel + at.step, lane, quads);
            Scaling scaling = unpack_scaling(&l, l.coding.offset, panel, at, 0, lane);
#pragma GCC unroll 1
            for (ptrdiff_t q = 0; q < QUANT_QUADS; q++) {
                if (q == QUANT_QUADS / 2 && l.groups == 2)
                    scaling = unpack_scaling(&l, l.coding.offset, panel, at, 1, lane);
                expand_quad(&l, quads[q], &scaling, to + 4 * q * stride + lane, stride);
            }
        }
    }
}

/* Level `i` of a quad, less an integer. Put into the low bits of 2^23, or the next byte of 2^15, a
 * level is added to it. `bases` are those two plus the integer. */
SPECIALISED Vec level_less(Ints quad, int i, const Vec bases[2]) {
    const Ints pair = quad >> i / 2 * 16;
    if (i % 2) return (Vec)((pair & 0xff00) | f32_to_bits(0x1p15F)) - bases[1];
    return (Vec)((pair & 0xff) | f32_to_bits(0x1p23F)) - bases[0];
}

/* Adds one step of some lanes to their sums. Without offsets, a group's products are scaled
 * together. */
SPECIALISED void add_row_step(bool offsets, const QuantLayout *l, const uint8_t *panel,
                              QuantCursor at, const float *a, int lane, float *sums) {
    Ints quads[QUANT_QUADS];
    unpack_levels(l, panel + at.step, lane, quads);
    Vec sum = vec_load(sums + lane);
    Scaling s = {0};
    UNROLLED
    for (int half = 0; half < 2; half++) {
        if (half < l->groups) s = unpack_scaling(l, l->coding.offset, panel, at, half, lane);
        if (offsets && half < l->groups && l->coding.zero_point)
            s.offset = -s.zero * s.scale, s.zero = vec_splat(0);
        const Vec bases[2] = {s.zero + 0x1p23F, s.zero + 0x1p15F};
        Vec dots[2] = {0};
        UNROLLED
        for (int k = 16 * half; k < 16 * half + 16; k++) {
            Vec w = level_less(quads[k / 4], k % 4, bases);
            if (offsets) w = vec_fma(w, s.scale, s.offset);
            dots[k % 2] = vec_fma(w, vec_splat(a[k]), dots[k % 2]);
        }
        if (offsets)
            sum += dots[0] + dots[1];
        else
            sum = vec_fma(dots[0] + dots[1], s.scale, sum);
    }
    vec_store(sums + lane, sum);
}

SPECIALISED void add_row(bool offsets, const QuantTile *tile) {
    const QuantTile t = *tile;
    const QuantLayout l = *t.layout;
    const int64_t rounds = quant_rounds(&t);
    for (int64_t round = 0; round < rounds; round++) {
        QuantCursor at = quant_seek(&l, 0);
        for (int64_t s = 0; s < l.steps; s++, quant_advance(&l, &at))
            for (int64_t i = round; i < t.n_panels; i += rounds) {
                const uint8_t *panel = t.panels + i * l.panel_bytes;
                prefetch_step(&l, panel, at, QUANT_PREFETCH_BYTES);
#pragma GCC unroll 1
                for (int lane = 0; lane < QUANT_PANEL; lane += LANES)
                    add_row_step(offsets, &l, panel, at, (const float *)t.a + s * QUANT_STEP, lane,
                                 t.sums + i * QUANT_PANEL);
            }
    }
}

static void multiply_row(const QuantTile *t) {
    const QuantNumber offset = t->layout->coding.offset;
    clear_sums(t);
    /* Zero points that are integers need no offsets. */
    if (offset == QUANT_NONE || offset == QUANT_U8)
        add_row(false, t);
    else
        add_row(true, t);
}
