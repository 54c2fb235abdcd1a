#include "kernels/rotate.h"

#include <string.h>

typedef struct {
    Rotation r;
    Blocks blocks;
} RotatePlan;

/* Pair i is elements i * step and i * step + apart. */
static inline void rotate_head(int64_t pairs, int64_t step, int64_t apart, const float *restrict x,
                               const float *restrict cosines, const float *restrict sines,
                               float *restrict y) {
    for (int64_t i = 0; i < pairs; i++) {
        const float u = x[i * step], v = x[i * step + apart];
        y[i * step] = u * cosines[i] - v * sines[i];
        y[i * step + apart] = u * sines[i] + v * cosines[i];
    }
}

static bool run_rotate(const void *params, const Work *work) {
    const RotatePlan *plan = params;
    const Rotation r = plan->r;
    const int64_t rotated = 2 * r.pairs;
    for (int64_t token = block_begin(plan->blocks, work); token < block_end(plan->blocks, work);
         token++) {
        const float *cosines = (const float *)work->data[1] + token * r.pairs;
        const float *sines = (const float *)work->data[2] + token * r.pairs;
        for (int64_t head = token * r.heads; head < (token + 1) * r.heads; head++) {
            const float *x = (const float *)work->data[0] + head * r.size;
            float *y = (float *)work->data[3] + head * r.size;
            if (r.interleaved)
                rotate_head(r.pairs, 2, 1, x, cosines, sines, y);
            else
                rotate_head(r.pairs, 1, r.pairs, x, cosines, sines, y);
            if (rotated < r.size)
                memcpy(y + rotated, x + rotated, (size_t)(r.size - rotated) * sizeof *y);
        }
    }
    return true;
}

Job rotate_job(Arena *a, Rotation r) {
    const RotatePlan plan = {.r = r, .blocks = blocks_of(r.tokens, r.heads * r.size)};
    return job_in_blocks(run_rotate, COPY_ARRAY(a, RotatePlan, &plan, 1), plan.blocks, 0);
}
