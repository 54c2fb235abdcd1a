/* Between floats and blocks as files hold them: the jobs of kernels/quant/format.h. */
#include <math.h>

#include "kernels/quant/format.h"
#include "mesh/half.h"

typedef struct {
    const QuantFormat *format;
    Blocks blocks;
    View floats;
} Conversion;

static void dequantise_group(const QuantCoding *c, const QuantBlock *block, int64_t g, float *to) {
    float scale =
        c->factor == QUANT_POWER ? ldexpf(1, block->factor - 128) : f16_to_f32(block->factor);
    float offset = c->offset ? f16_to_f32(block->offset) : 0;
    if (c->multipliers == QUANT_NIBBLES) {
        scale *= (float)(block->multipliers[0][g] & 15);
        offset *= (float)(block->multipliers[0][g] >> 4);
    } else if (c->multipliers == QUANT_BYTES) {
        scale *= (float)(int8_t)block->multipliers[0][g];
        offset *= (float)block->multipliers[1][g];
    }
    const uint8_t *codes = block->codes + g * c->group;
    if (c->table)
        for (int i = 0; i < c->group; i++) to[i] = (float)c->table[codes[i]] * scale;
    else if (c->offset)
        for (int i = 0; i < c->group; i++) to[i] = (float)codes[i] * scale + offset;
    else
        for (int i = 0; i < c->group; i++) to[i] = (float)(codes[i] - c->centre) * scale;
}

static bool run_dequantise(const void *params, const Work *work) {
    const Conversion *p = params;
    const QuantFormat *f = p->format;
    QuantBlock block = {0};
    for (int64_t i = block_begin(p->blocks, work); i < block_end(p->blocks, work); i++) {
        f->decode((const uint8_t *)work->data[0] + i * f->bytes, &block);
        float *to = (float *)work->data[1] + i * f->elements;
        for (int64_t g = 0; g < f->elements / f->coding.group; g++)
            dequantise_group(&f->coding, &block, g, to + g * f->coding.group);
    }
    return true;
}

Job dequantise_job(Arena *a, const QuantFormat *format, int64_t n_blocks) {
    Conversion *p = NEW(a, Conversion);
    *p = (Conversion){.format = format, .blocks = blocks_of(n_blocks, format->elements)};
    return job_in_blocks(run_dequantise, p, p->blocks, 0);
}

static void read_floats(DType dtype, const void *data, int64_t first, int64_t step, int n,
                        float *to) {
    const uint16_t *halves = data;
    if (dtype == DTYPE_F32)
        for (int i = 0; i < n; i++) to[i] = ((const float *)data)[first + i * step];
    else if (dtype == DTYPE_BF16)
        for (int i = 0; i < n; i++) to[i] = bf16_to_f32(halves[first + i * step]);
    else
        for (int i = 0; i < n; i++) to[i] = f16_to_f32(halves[first + i * step]);
}

/* Neighbouring rows take turns, so that a transposed source is read in whole cache lines. */
enum { ROWS_TOGETHER = 32 };

static bool run_quantise(const void *params, const Work *work) {
    const Conversion *p = params;
    const QuantFormat *f = p->format;
    const int last = p->floats.type.rank - 1;
    const int64_t step = p->floats.strides[last], per_row = p->floats.type.dims[last] / f->elements;
    const int64_t first = block_begin(p->blocks, work), rows = block_end(p->blocks, work) - first;
    int64_t starts[ROWS_TOGETHER];
    for (int64_t i = 0; i < rows; i++) starts[i] = view_offset_of(&p->floats, last, first + i);
    for (int64_t b = 0; b < per_row; b++)
        for (int64_t i = 0; i < rows; i++) {
            float x[QUANT_MAX_ELEMENTS];
            read_floats(p->floats.type.dtype, work->data[0], starts[i] + b * f->elements * step,
                        step, f->elements, x);
            f->encode(x, (uint8_t *)work->data[1] + ((first + i) * per_row + b) * f->bytes);
        }
    return true;
}

Job quantise_job(Arena *a, const QuantFormat *format, const View *from) {
    Conversion *p = NEW(a, Conversion);
    *p = (Conversion){
        .format = format,
        .blocks = {dims_product(from->type.dims, 0, from->type.rank - 1), ROWS_TOGETHER},
        .floats = *from};
    return job_in_blocks(run_quantise, p, p->blocks, 0);
}
