#include "kernels/random.h"

#include <math.h>

#include "base/random.h"

typedef struct {
    RandomFill fill;
    Blocks blocks;
} Params;

/* Box and Muller's transform. */
static float normal_f32(uint64_t bits) {
    float radius = sqrtf(-2 * logf(((float)(int64_t)(bits >> 24) + 1) * 0x1p-40F));
    return radius * cosf((float)(2 * M_PI * 0x1p-24) * (float)(int32_t)(bits & 0xffffff));
}

static double uniform_f64(uint64_t bits) { return (double)(int64_t)(bits >> 11) * 0x1p-53; }

static double normal_f64(uint64_t bits) {
    return sqrt(-2 * log(1 - uniform_f64(bits))) * cos(2 * M_PI * uniform_f64(random_at(bits, 0)));
}

static bool run_random(const void *params, const Work *w) {
    const Params *p = params;
    const RandomFill *f = &p->fill;
    const uint64_t key = random_at(random_at(*(const uint64_t *)w->data[0], 0), f->stream);
    const uint64_t *rows = w->data[1], *columns = w->data[2];
    const int64_t begin = block_begin(p->blocks, w), end = block_end(p->blocks, w);
    for (int64_t i = begin, row = i / f->columns, column = i % f->columns; i < end; i++) {
        const uint64_t bits = random_at(key, rows[row] + columns[column]);
        if (f->dtype == DTYPE_F64)
            ((double *)w->data[3])[i] = f->is_normal ? normal_f64(bits) : uniform_f64(bits);
        else
            ((float *)w->data[3])[i] =
                f->is_normal ? normal_f32(bits) : (float)(int32_t)(bits >> 40) * 0x1p-24F;
        if (++column == f->columns) column = 0, row++;
    }
    return true;
}

Job random_job(Arena *a, RandomFill fill) {
    enum { UNIFORM_COST = 4, NORMAL_COST = 32 };
    Params *p = NEW(a, Params);
    *p = (Params){
        .fill = fill,
        .blocks = blocks_of(fill.rows * fill.columns, fill.is_normal ? NORMAL_COST : UNIFORM_COST)};
    return job_in_blocks(run_random, p, p->blocks, 0);
}
