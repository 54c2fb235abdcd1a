/* From weights as files hold them to kernels/quant/layout.h: the packing jobs of quant.h. */
#include <string.h>

#include "kernels/quant/layout.h"

typedef struct {
    QuantLayout layout;
    Blocks panels; /* Of all matrices. */
    QuantBlocks blocks;
    QuantParts parts;
} Packing;

typedef uint32_t Quads __attribute__((vector_size(16)));

/* One lane's plane of `width` bits, taken from bit `from` of its codes. */
static inline __attribute__((always_inline)) void put_plane(const Quads halves[2], int from,
                                                            int width, uint8_t *lines) {
    const uint32_t mask = ((1U << width) - 1) * 0x01010101U;
    const Quads four = (halves[0] >> from & mask) | (halves[1] >> from & mask) << 4;
    uint32_t words[4] = {four[0], four[1], four[2], four[3]};
    if (width <= 2) words[0] |= words[2] << 2, words[1] |= words[3] << 2;
    if (width == 1) words[0] |= words[1] << 1;
    for (ptrdiff_t i = 0; i < width; i++) memcpy(lines + i * QUANT_LINE, &words[i], 4);
}

static inline __attribute__((always_inline)) void put_planes(int bits, const uint8_t *codes,
                                                             uint8_t *lines) {
    const int low = quant_low_bits(bits);
    Quads halves[2];
    memcpy(halves, codes, sizeof halves);
    put_plane(halves, 0, low, lines);
    if (bits > low) put_plane(halves, low, bits - low, lines + (ptrdiff_t)low * QUANT_LINE);
}

/* A step's 32 codes. */
static inline void put_codes(int bits, const uint8_t *codes, uint8_t *step, ptrdiff_t lane) {
    uint8_t *lines = step + 4 * lane;
    switch (bits) {
    case 2: put_planes(2, codes, lines); break;
    case 3: put_planes(3, codes, lines); break;
    case 4: put_planes(4, codes, lines); break;
    case 5: put_planes(5, codes, lines); break;
    case 6: put_planes(6, codes, lines); break;
    default:
        for (ptrdiff_t q = 0; q < QUANT_QUADS; q++)
            memcpy(lines + q * QUANT_LINE, codes + 4 * q, 4);
    }
}

/* `panel` counts through all matrices. Gives how many lanes have rows, and clears the others. */
static int64_t begin_panel(const QuantLayout *l, int64_t n, int64_t panel, uint8_t *to) {
    const int64_t lanes = min_i64(QUANT_PANEL, n - panel % l->panels * QUANT_PANEL);
    if (lanes < QUANT_PANEL) memset(to, 0, (size_t)l->panel_bytes);
    return lanes;
}

static Job packing_job(Packing *p, const QuantWeights *w, bool (*run)(const void *, const Work *)) {
    enum { BLOCK_BYTES = 256 << 10 };
    p->layout = quant_layout(w);
    p->panels = (Blocks){.n_items = w->k ? w->matrices * p->layout.panels : 0,
                         .per_block = max_i64(1, BLOCK_BYTES / max_i64(1, p->layout.panel_bytes))};
    return job_in_blocks(run, p, p->panels, 0);
}

/* ---- GGUF */

static inline void put_header(const QuantLayout *l, const QuantBlock *block, uint8_t *header,
                              int64_t lane) {
    if (l->coding.factor == QUANT_POWER)
        header[lane] = (uint8_t)block->factor;
    else
        memcpy(header + 2 * lane, &block->factor, 2);
    if (l->coding.offset) memcpy(header + l->offsets_at + 2 * lane, &block->offset, 2);
}

/* Step `index` of the block. */
static inline void put_step(const QuantLayout *l, const QuantBlock *block, int64_t index,
                            uint8_t *step, int64_t lane) {
    put_codes(l->coding.bits, block->codes + index * QUANT_STEP, step, lane);
    if (!l->multiplier_bytes) return;
    uint8_t *to = step + (ptrdiff_t)l->coding.bits * QUANT_LINE + lane;
    for (int64_t g = index * l->groups; g < (index + 1) * l->groups; g++) {
        to[0] = block->multipliers[0][g];
        if (l->multiplier_bytes > QUANT_PANEL) to[QUANT_PANEL] = block->multipliers[1][g];
        to += l->multiplier_bytes;
    }
}

static bool run_pack_blocks(const void *params, const Work *work) {
    const Packing *p = params;
    const QuantLayout l = p->layout;
    const QuantBlocks b = p->blocks;
    QuantBlock blocks[QUANT_PANEL] = {0};
    for (int64_t i = block_begin(p->panels, work); i < block_end(p->panels, work); i++) {
        const uint8_t *from = (const uint8_t *)work->data[0] + i / l.panels * b.matrix_stride +
                              i % l.panels * QUANT_PANEL * b.row_stride;
        uint8_t *to = (uint8_t *)work->data[1] + i * l.panel_bytes;
        const int64_t lanes = begin_panel(&l, b.n, i, to);
        QuantCursor at = quant_seek(&l, 0);
        for (int64_t s = 0; s < l.steps; s++, quant_advance(&l, &at)) {
            if (at.step == at.header + l.header_bytes) {
                for (int64_t lane = 0; lane < lanes; lane++) {
                    b.format->decode(from + lane * b.row_stride, &blocks[lane]);
                    put_header(&l, &blocks[lane], to + at.header, lane);
                }
                from += b.format->bytes;
            }
            for (int64_t lane = 0; lane < lanes; lane++)
                put_step(&l, &blocks[lane], l.span_steps - at.left, to + at.step, lane);
        }
    }
    return true;
}

Job quant_pack_blocks_job(Arena *a, const QuantBlocks *from, QuantWeights *packed) {
    *packed = (QuantWeights){.coding = from->format->coding,
                             .matrices = from->matrices,
                             .n = from->n,
                             .k = from->k,
                             .span_steps = from->format->elements / QUANT_STEP,
                             .skipped = from->skip / QUANT_STEP};
    Packing *p = NEW(a, Packing);
    p->blocks = *from;
    return packing_job(p, packed, run_pack_blocks);
}

/* ---- ONNX */

static int64_t item_of(const QuantArray *array, int64_t matrix, int64_t row, int64_t i) {
    return array->first + matrix * array->strides[0] + row * array->strides[1] +
           i * array->strides[2];
}

/* Signed integers become unsigned ones when their top bit is flipped. */
static int top_bit_of(const QuantArray *array, int bits) {
    return array->dtype == DTYPE_I8 ? 1 << (bits - 1) : 0;
}

static int integer_at(const uint8_t *data, int bits, int64_t item) {
    const int64_t bit = item * bits;
    return data[bit >> 3] >> (bit & 7) & ((1 << bits) - 1);
}

/* The `n` codes of a step, from item `first` on. The rest are 0. */
static void read_codes(const QuantParts *p, const uint8_t *restrict data, int64_t first, int64_t n,
                       uint8_t *restrict codes) {
    const int bits = p->bits, top = top_bit_of(&p->codes, bits);
    if (n < QUANT_STEP || p->codes.strides[2] != 1 || first * bits % 8) {
        memset(codes, top, QUANT_STEP);
        for (int64_t i = 0; i < n; i++)
            codes[i] = (uint8_t)integer_at(data, bits, first + i * p->codes.strides[2]);
    } else {
        const uint8_t *from = data + first * bits / 8;
        if (bits == 8) memcpy(codes, from, QUANT_STEP);
        for (ptrdiff_t i = 0; bits == 4 && i < 16; i++)
            codes[2 * i] = from[i] & 15, codes[2 * i + 1] = from[i] >> 4;
        for (ptrdiff_t i = 0; bits == 2 && i < 8; i++)
            for (int j = 0; j < 4; j++) codes[4 * i + j] = from[i] >> 2 * j & 3;
    }
    for (int i = 0; i < QUANT_STEP; i++) codes[i] ^= (uint8_t)top;
}

static void copy_number(QuantNumber type, const uint8_t *from, int64_t item, uint8_t *to,
                        int64_t lane) {
    if (type == QUANT_F32)
        memcpy(to + 4 * lane, from + 4 * item, 4);
    else
        memcpy(to + 2 * lane, from + 2 * item, 2);
}

/* The header of the span that starts with step `s`. */
static void put_scales(const Packing *packing, const Work *work, int64_t matrix, int64_t row,
                       int64_t s, uint8_t *header) {
    const QuantLayout *l = &packing->layout;
    const QuantParts *p = &packing->parts;
    const int64_t lane = row % QUANT_PANEL;
    for (int64_t g = 0; g < l->groups; g++) {
        const int64_t element = min_i64(s * QUANT_STEP + g * l->coding.group, p->k - 1);
        const int64_t block = (p->skip + element) / p->block;
        copy_number(l->coding.factor, work->data[1], item_of(&p->scales, matrix, row, block),
                    header + g * l->next_factor, lane);
        if (!l->coding.offset) continue;
        const int64_t item = item_of(&p->zero_points, matrix, row, block);
        uint8_t *to = header + l->offsets_at + g * l->next_offset;
        if (l->coding.offset == QUANT_U8)
            to[lane] = (uint8_t)(integer_at(work->data[2], p->bits, item) ^
                                 top_bit_of(&p->zero_points, p->bits));
        else
            copy_number(l->coding.offset, work->data[2], item, to, lane);
    }
}

static bool run_pack_parts(const void *params, const Work *work) {
    const Packing *packing = params;
    const QuantLayout *l = &packing->layout;
    const QuantParts *p = &packing->parts;
    for (int64_t i = block_begin(packing->panels, work); i < block_end(packing->panels, work);
         i++) {
        uint8_t *to = (uint8_t *)work->data[3] + i * l->panel_bytes;
        const int64_t matrix = i / l->panels, first_row = i % l->panels * QUANT_PANEL;
        const int64_t lanes = begin_panel(l, p->n, i, to);
        QuantCursor at = quant_seek(l, 0);
        for (int64_t s = 0; s < l->steps; s++, quant_advance(l, &at))
            for (int64_t lane = 0; lane < lanes; lane++) {
                if (at.step == at.header + l->header_bytes)
                    put_scales(packing, work, matrix, first_row + lane, s, to + at.header);
                uint8_t codes[QUANT_STEP];
                read_codes(p, work->data[0],
                           item_of(&p->codes, matrix, first_row + lane, s * QUANT_STEP),
                           min_i64(QUANT_STEP, p->k - s * QUANT_STEP), codes);
                put_codes(p->bits, codes, to + at.step, lane);
            }
    }
    return true;
}

static QuantNumber number_of(DType t) {
    switch (t) {
    case DTYPE_UNKNOWN: return QUANT_NONE;
    case DTYPE_F32: return QUANT_F32;
    case DTYPE_F16: return QUANT_F16;
    case DTYPE_BF16: return QUANT_BF16;
    default: return QUANT_U8;
    }
}

Job quant_pack_parts_job(Arena *a, const QuantParts *from, QuantWeights *packed) {
    const QuantNumber offset = number_of(from->zero_points.dtype);
    *packed = (QuantWeights){
        .coding = {.bits = from->bits,
                   .group = QUANT_STEP,
                   .centre = offset ? 0 : from->zero + top_bit_of(&from->codes, from->bits),
                   .factor = number_of(from->scales.dtype),
                   .offset = offset,
                   .zero_point = offset != QUANT_NONE,
                   .values = from->values},
        .matrices = from->matrices,
        .n = from->n,
        .k = from->k,
        .span_steps = 1};
    if (from->skip + from->k <= from->block) {
        packed->span_steps = max_i64(1, ceil_div(from->k, QUANT_STEP));
    } else if (from->block % QUANT_STEP || from->skip % QUANT_STEP) {
        packed->coding.group = QUANT_STEP / 2;
    } else {
        packed->span_steps = from->block / QUANT_STEP;
        packed->skipped = from->skip / QUANT_STEP;
    }
    Packing *p = NEW(a, Packing);
    p->parts = *from;
    return packing_job(p, packed, run_pack_parts);
}
