/* How packed weights lie in memory. It is the same for every instruction set.
 *
 * A matrix is a run of panels of 16 rows, the last padded with scales of zero. Each row of a panel
 * is a lane: whatever is stored is stored for the 16 lanes side by side. A panel is a run of spans,
 * and a span is a header and then steps of 32 elements.
 *
 *   header   the factors, then the offsets if any. There are two of each where a span is one step
 *            whose two groups have their own.
 *   step     the codes, then for each group its multipliers: of the factor, and of the offset.
 *
 * Codes take `bits` lines of 64 bytes. A lane has 4 bytes of a line, which stand for a quad: 4
 * adjacent elements. Of the 8 quads of a step, quad q has
 *
 *   8 bits                   in line q;
 *   a plane of 4 bits        in its line q % 4, at bit q / 4 * 4;
 *   a plane of 2 bits        in its line q % 2, at bit q / 2 * 2;
 *   a plane of 1 bit         at bit q.
 *
 * Codes of 3, 5 and 6 bits have two planes. The wider comes first, and holds the low bits. */
#pragma once

#include "kernels/quant/quant.h"

enum { QUANT_PANEL = 16, QUANT_STEP = 32, QUANT_QUADS = 8, QUANT_LINE = 64 };

typedef struct {
    QuantCoding coding;
    int64_t k, steps, span_steps, skipped, panels;
    int groups; /* Of a step. */
    /* How far into a header lie the offsets, and how far behind the first group's the second
     * group's factors and offsets. */
    int offsets_at, next_factor, next_offset;
    int multiplier_bytes; /* Of a group. */
    int header_bytes, step_bytes;
    int64_t panel_bytes;
    /* Kernels multiply by unsigned levels: the codes, or what `levels` has for them where the
     * coding has a table. Level `centre` stands for zero. */
    int centre, highest_level;
    uint8_t levels[16];
} QuantLayout;

QuantLayout quant_layout(const QuantWeights *w);

/* Sets the fields from `groups` to `step_bytes`, which follow from the coding alone. */
static inline __attribute__((always_inline)) void quant_lay_out_step(QuantLayout *l) {
    const QuantCoding *c = &l->coding;
    const int factor = QUANT_PANEL * quant_number_bytes(c->factor),
              offset = QUANT_PANEL * quant_number_bytes(c->offset);
    l->groups = QUANT_STEP / c->group;
    l->multiplier_bytes = l->next_factor = l->next_offset = 0;
    if (c->multipliers)
        l->multiplier_bytes = QUANT_PANEL * (c->multipliers == QUANT_BYTES && offset ? 2 : 1);
    else if (l->groups == 2)
        l->next_factor = factor, l->next_offset = offset;
    l->offsets_at = factor + l->next_factor;
    l->header_bytes = l->offsets_at + offset + l->next_offset;
    l->step_bytes = c->bits * QUANT_LINE + l->groups * l->multiplier_bytes;
}

/* A step of any panel. */
typedef struct {
    int64_t header, step; /* Offsets from the panel's start. */
    int64_t left;         /* The steps that its span still has, with this one. */
} QuantCursor;

static inline QuantCursor quant_seek(const QuantLayout *l, int64_t step) {
    const int64_t span = (step + l->skipped) / l->span_steps;
    const int64_t first = span * l->span_steps - l->skipped;
    return (QuantCursor){.header = span * l->header_bytes + max_i64(first, 0) * l->step_bytes,
                         .step = (span + 1) * l->header_bytes + step * l->step_bytes,
                         .left = first + l->span_steps - step};
}

static inline void quant_advance(const QuantLayout *l, QuantCursor *at) {
    at->step += l->step_bytes;
    if (--at->left) return;
    *at = (QuantCursor){
        .header = at->step, .step = at->step + l->header_bytes, .left = l->span_steps};
}

/* The width of the first plane of codes of so many bits. */
static inline int quant_low_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
