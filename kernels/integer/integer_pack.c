/* Brings both sides of a product of bytes into the forms that a kernel reads. */
#include <string.h>

#include "kernels/integer/integer_gemm.h"

enum { SIGN_BIT = 0x80 }; /* Flipping it turns a signed byte x into the unsigned x + 128. */

/* ---- A */

/* A line is the last axis, and the one before if that is padded or short. */
typedef struct {
    View a;
    Type padded;
    int64_t before[MAX_RANK];
    int n_outer; /* The axes that count lines. */
    uint8_t flip;
    int64_t code_bytes;
    Blocks lines;
} Staging;

static inline void copy_codes(const Staging *s, const uint8_t *restrict from, int64_t from_step,
                              void *restrict to, int64_t to_step, int64_t n) {
    const uint8_t flip = s->flip;
    if (s->code_bytes == 2)
        for (int64_t i = 0; i < n; i++) ((uint16_t *)to)[i * to_step] = from[i * from_step] ^ flip;
    else if (from_step == 1 && to_step == 1 && !flip)
        memcpy(to, from, (size_t)n);
    else
        for (int64_t i = 0; i < n; i++) ((uint8_t *)to)[i * to_step] = from[i * from_step] ^ flip;
}

static void fill_codes(const Staging *s, uint8_t code, void *to, int64_t n) {
    if (s->code_bytes == 1) memset(to, code, (size_t)n);
    for (int64_t i = 0; s->code_bytes == 2 && i < n; i++) ((uint16_t *)to)[i] = code;
}

/* Along whichever side is adjacent, or else the longer. */
static void copy_pixels(const Staging *s, const uint8_t *from, int64_t pixels, char *to) {
    const int last = s->a.type.rank - 1;
    const int64_t channels = s->a.type.dims[last], step = s->a.strides[last];
    const int64_t pitch = s->n_outer < last ? s->a.strides[last - 1] : 0;
    if (step == 1 && pitch == channels)
        copy_codes(s, from, 1, to, 1, pixels * channels);
    else if (step == 1)
        for (int64_t i = 0; i < pixels; i++)
            copy_codes(s, from + i * pitch, 1, to + i * channels * s->code_bytes, 1, channels);
    else if (pixels == 1)
        copy_codes(s, from, step, to, 1, channels);
    else
        for (int64_t i = 0; i < channels; i++)
            copy_codes(s, from + i * step, pitch, to + i * s->code_bytes, channels, pixels);
}

/* False if the line is all padding. */
static bool find_line(const Staging *s, int64_t line, int64_t *offset) {
    *offset = 0;
    for (int axis = s->n_outer - 1; axis >= 0; line /= s->padded.dims[axis--]) {
        int64_t index = line % s->padded.dims[axis] - s->before[axis];
        if (index < 0 || index >= s->a.type.dims[axis]) return false;
        *offset += index * s->a.strides[axis];
    }
    return true;
}

static bool run_stage(const void *params, const Work *w) {
    const Staging *s = params;
    const int last = s->padded.rank - 1;
    const bool has_pixels = s->n_outer < last;
    const int64_t channels = s->padded.dims[last],
                  pixels = has_pixels ? s->a.type.dims[last - 1] : 1;
    const int64_t length = dims_product(s->padded.dims, s->n_outer, last + 1);
    const uint8_t zero = (w->data[1] ? *(const uint8_t *)w->data[1] : 0) ^ s->flip;
    for (int64_t line = block_begin(s->lines, w); line < block_end(s->lines, w); line++) {
        char *to = (char *)w->data[2] + line * length * s->code_bytes;
        int64_t offset, head = has_pixels ? s->before[last - 1] * channels : 0;
        int64_t end = head + pixels * channels;
        if (end > head && find_line(s, line, &offset))
            copy_pixels(s, (const uint8_t *)w->data[0] + offset, pixels, to + head * s->code_bytes);
        else
            head = end = length;
        fill_codes(s, zero, to, head);
        fill_codes(s, zero, to + end * s->code_bytes, length - end);
    }
    return true;
}

Job integer_stage_job(Arena *arena, const IntegerKernel *kernel, const View *a, const Type *padded,
                      const int64_t *before, Type *room) {
    enum { LONGEST_LINE = 1 << 16 };
    const int last = padded->rank - 1;
    bool takes_pixels = last > 0 && (padded->dims[last - 1] != a->type.dims[last - 1] ||
                                     padded->dims[last - 1] * padded->dims[last] <= LONGEST_LINE);
    *room = (Type){.dtype = integer_code_type(kernel),
                   .rank = 1,
                   .dims = {type_elements(padded) + INTEGER_MAX_NR}};
    Staging *s = NEW(arena, Staging);
    *s = (Staging){.a = *a,
                   .padded = *padded,
                   .n_outer = last - takes_pixels,
                   .flip = kernel->signed_codes == (a->type.dtype == DTYPE_I8) ? 0 : SIGN_BIT,
                   .code_bytes = dtype_size(room->dtype)};
    memcpy(s->before, before, (size_t)padded->rank * sizeof *before);
    const Blocks lines = s->lines = blocks_of(dims_product(padded->dims, 0, s->n_outer),
                                              dims_product(padded->dims, s->n_outer, last + 1) /
                                                  (a->strides[last] == 1 ? 4 : 1));
    return job_in_blocks(run_stage, s, lines, 0);
}

/* ---- B */

IntegerPacking integer_packing(const IntegerKernel *kernel, int64_t k, int64_t run, int64_t n) {
    enum { LINE_BYTES = 64 };
    IntegerPacking p = {.steps = k ? k / run * ceil_div(run, kernel->group) : 0,
                        .width = round_up(n, kernel->lanes)};
    p.panels = round_up(p.width * (int64_t)sizeof(int32_t), LINE_BYTES);
    p.ones = p.panels + p.steps * p.width * kernel->group;
    const int64_t spare = (kernel->steps_at_once - 1) * min_i64(p.width, kernel->nr);
    p.length = round_up(p.ones + (p.steps * kernel->lanes + spare) * kernel->group, LINE_BYTES);
    return p;
}

typedef struct {
    const IntegerKernel *kernel;
    IntegerPacking packing;
    View batch, depth;
    int64_t k, run, n, column; /* The last is a stride. */
    uint8_t flip;
    int64_t n_panels;
    Blocks blocks; /* Of each matrix's panels, and its panel of ones. */
} Packer;

/* `from` is NULL for the panel of ones. */
static void pack_panel(const Packer *p, const uint8_t *from, int64_t n, int8_t *to,
                       uint32_t *sums) {
    const int64_t group = p->kernel->group, width = round_up(n, p->kernel->lanes);
    const int64_t column = p->column, steps_per_run = ceil_div(p->run, group);
    const uint8_t flip = p->flip;
    memset(to, 0, (size_t)(p->packing.steps * width * group));
    for (int64_t k = 0; k < p->k; k++) {
        int64_t within = k % p->run, step = k / p->run * steps_per_run + within / group;
        int8_t *first = to + step * width * group + within % group;
        if (!from) {
            for (int64_t j = 0; j < n; j++) first[j * group] = 1;
            continue;
        }
        const uint8_t *row = from + view_offset_of(&p->depth, p->depth.type.rank, k);
        for (int64_t j = 0; j < n; j++) {
            int8_t value = (int8_t)(row[j * column] ^ flip);
            first[j * group] = value;
            sums[j] += (uint32_t)(int32_t)value;
        }
    }
}

static bool run_pack(const void *params, const Work *w) {
    const Packer *p = params;
    const IntegerPacking *packing = &p->packing;
    for (int64_t i = block_begin(p->blocks, w); i < block_end(p->blocks, w); i++) {
        int64_t matrix = i / (p->n_panels + 1), first = i % (p->n_panels + 1) * p->kernel->nr;
        int8_t *to = (int8_t *)w->data[1] + matrix * packing->length;
        if (first >= p->n) {
            pack_panel(p, NULL, p->kernel->lanes, to + packing->ones, NULL);
            continue;
        }
        int64_t n = min_i64(p->kernel->nr, p->n - first);
        uint32_t sums[INTEGER_MAX_NR] = {0};
        if (p->k)
            pack_panel(p,
                       (const uint8_t *)w->data[0] +
                           view_offset_of(&p->batch, p->batch.type.rank, matrix) +
                           first * p->column,
                       n, to + packing->panels + first * packing->steps * p->kernel->group, sums);
        memcpy(to + first * sizeof *sums, sums,
               (size_t)round_up(n, p->kernel->lanes) * sizeof *sums);
    }
    return true;
}

Job integer_pack_job(Arena *a, const IntegerKernel *kernel, const View *b, int n_batch_axes,
                     int64_t run, Type *packed) {
    const int last = b->type.rank - 1;
    Packer *p = NEW(a, Packer);
    *p = (Packer){.kernel = kernel,
                  .batch = view_axes(b, 0, n_batch_axes),
                  .depth = view_axes(b, n_batch_axes, last),
                  .k = dims_product(b->type.dims, n_batch_axes, last),
                  .run = run,
                  .n = b->type.dims[last],
                  .column = b->strides[last],
                  .flip = b->type.dtype == DTYPE_I8 ? 0 : SIGN_BIT,
                  .n_panels = ceil_div(b->type.dims[last], kernel->nr)};
    p->packing = integer_packing(kernel, p->k, run, p->n);
    const Blocks blocks = p->blocks =
        blocks_of(type_elements(&p->batch.type) * (p->n_panels + 1), p->k * kernel->nr);
    *packed = p->batch.type;
    packed->dtype = DTYPE_I8;
    packed->dims[packed->rank++] = p->packing.length;
    return job_in_blocks(run_pack, p, blocks, 0);
}
