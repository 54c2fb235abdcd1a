/* From weights as files hold them to kernels/quant/layout.h: the packing jobs of quant.h. */
#include <string.h>

#include "kernels/quant/layout.h"
#include "kernels/simd/specialise.h"

typedef struct {
    QuantLayout layout;
    Blocks panels; /* Of all matrices. */
    QuantBlocks blocks;
    QuantParts parts;
} Packing;

/* Four quads: of one lane, or the same quad of four lanes. */
typedef uint32_t Quads __attribute__((vector_size(16)));

#if defined(__clang__)
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, (Quads){__VA_ARGS__})
#endif

SPECIALISED void transpose(const uint8_t *from, ptrdiff_t apart, Quads to[4]) {
    Quads x[4];
    for (int i = 0; i < 4; i++) memcpy(&x[i], from + i * apart, sizeof(Quads));
    const Quads low01 = SHUFFLE(x[0], x[1], 0, 4, 1, 5), high01 = SHUFFLE(x[0], x[1], 2, 6, 3, 7);
    const Quads low23 = SHUFFLE(x[2], x[3], 0, 4, 1, 5), high23 = SHUFFLE(x[2], x[3], 2, 6, 3, 7);
    to[0] = SHUFFLE(low01, low23, 0, 1, 4, 5);
    to[1] = SHUFFLE(low01, low23, 2, 3, 6, 7);
    to[2] = SHUFFLE(high01, high23, 0, 1, 4, 5);
    to[3] = SHUFFLE(high01, high23, 2, 3, 6, 7);
}

/* A plane of `width` bits, taken from bit `from` of the codes. */
SPECIALISED void put_plane(const Quads quads[QUANT_QUADS], int from, int width, uint8_t *lines) {
    const uint32_t mask = ((1U << width) - 1) * 0x01010101U;
    for (ptrdiff_t i = 0; i < width; i++) {
        Quads line = {0};
        for (int bit = 0; bit < 8; bit += width) line |= (quads[bit + i] >> from & mask) << bit;
        memcpy(lines + i * QUANT_LINE, &line, sizeof line);
    }
}

SPECIALISED void put_planes(int bits, const uint8_t *codes, ptrdiff_t apart, uint8_t *step) {
    const int low = quant_low_bits(bits);
    for (ptrdiff_t lane = 0; lane < QUANT_PANEL; lane += 4) {
        Quads quads[QUANT_QUADS];
        transpose(codes + lane * apart, apart, quads);
        transpose(codes + lane * apart + sizeof(Quads), apart, quads + 4);
        put_plane(quads, 0, low, step + 4 * lane);
        if (bits > low)
            put_plane(quads, low, bits - low, step + 4 * lane + (ptrdiff_t)low * QUANT_LINE);
    }
}

/* A step's 32 codes for each lane, which lie `apart`. */
static void put_codes(int bits, const uint8_t *codes, ptrdiff_t apart, uint8_t *step) {
    switch (bits) {
    case 2: put_planes(2, codes, apart, step); break;
    case 3: put_planes(3, codes, apart, step); break;
    case 4: put_planes(4, codes, apart, step); break;
    case 5: put_planes(5, codes, apart, step); break;
    case 6: put_planes(6, codes, apart, step); break;
    default: put_planes(8, codes, apart, step);
    }
}

/* `panel` counts through all matrices. Gives how many lanes have rows, and clears the others'
 * scales. */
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

/* Those of step `index` of the block. */
static inline void put_multipliers(const QuantLayout *l, const QuantBlock *block, int64_t index,
                                   uint8_t *step, int64_t lane) {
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
                    const uint8_t *block = from + lane * b.row_stride;
                    /* The rows of a panel are more streams than the hardware follows. */
                    for (int byte = 0; byte < b.format->bytes; byte += QUANT_LINE)
                        __builtin_prefetch(
                            (const void *)((uintptr_t)block +
                                           (uintptr_t)(QUANT_PANEL * b.row_stride + byte)),
                            0, 2);
                    b.format->decode(block, &blocks[lane]);
                    put_header(&l, &blocks[lane], to + at.header, lane);
                }
                from += b.format->bytes;
            }
            const int64_t index = l.span_steps - at.left;
            put_codes(l.coding.bits,
                      (const uint8_t *)blocks + offsetof(QuantBlock, codes) + index * QUANT_STEP,
                      sizeof *blocks, to + at.step);
            for (int64_t lane = 0; l.multiplier_bytes && lane < lanes; lane++)
                put_multipliers(&l, &blocks[lane], index, to + at.step, lane);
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
    uint8_t codes[QUANT_PANEL * QUANT_STEP] = {0};
    for (int64_t i = block_begin(packing->panels, work); i < block_end(packing->panels, work);
         i++) {
        uint8_t *to = (uint8_t *)work->data[3] + i * l->panel_bytes;
        const int64_t matrix = i / l->panels, first_row = i % l->panels * QUANT_PANEL;
        const int64_t lanes = begin_panel(l, p->n, i, to);
        QuantCursor at = quant_seek(l, 0);
        for (int64_t s = 0; s < l->steps; s++, quant_advance(l, &at)) {
            for (int64_t lane = 0; lane < lanes; lane++) {
                if (at.step == at.header + l->header_bytes)
                    put_scales(packing, work, matrix, first_row + lane, s, to + at.header);
                read_codes(p, work->data[0],
                           item_of(&p->codes, matrix, first_row + lane, s * QUANT_STEP),
                           min_i64(QUANT_STEP, p->k - s * QUANT_STEP), codes + lane * QUANT_STEP);
            }
            put_codes(p->bits, codes, QUANT_STEP, to + at.step);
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
