/* Rows of packed weights: quant_lookup_job of kernels/quant/quant.h. */
#include <inttypes.h>
#include <string.h>

#include "kernels/quant/kernel.h"

typedef struct {
    QuantLookup lookup;
    QuantLayout layout;
    const QuantKernel *kernel;
    Blocks indices;
} Plan;

enum { STEPS_TOGETHER = 4, ELEMENTS_TOGETHER = STEPS_TOGETHER * QUANT_STEP };

/* A row's bytes share their cache lines with the whole panel, so that costs little more. */
static void expand_row(const Plan *p, const uint8_t *packed, int64_t row, float *scratch,
                       float *to) {
    const QuantLayout *l = &p->layout;
    for (int64_t s = 0; s < l->steps; s += STEPS_TOGETHER) {
        p->kernel->expand(l, packed + row / QUANT_PANEL * l->panel_bytes, quant_seek(l, s),
                          min_i64(STEPS_TOGETHER, l->steps - s), scratch, QUANT_PANEL);
        const int64_t first = s * QUANT_STEP, n = min_i64(ELEMENTS_TOGETHER, l->k - first);
        for (int64_t i = 0; i < n; i++)
            to[first + i] = scratch[i * QUANT_PANEL + row % QUANT_PANEL];
    }
}

static bool run_lookup(const void *params, const Work *work) {
    const Plan *p = params;
    const QuantLookup *g = &p->lookup;
    for (int64_t i = block_begin(p->indices, work); i < block_end(p->indices, work); i++) {
        const int64_t index = g->index_type == DTYPE_I32 ? ((const int32_t *)work->data[1])[i]
                                                         : ((const int64_t *)work->data[1])[i];
        const bool valid = index >= -g->rows && index < g->rows;
        if (!valid && !g->forgiving)
            return job_fail(work,
                            "index %" PRId64 " is out of range for an axis of length %" PRId64
                            "; it must be from %" PRId64 " to %" PRId64,
                            index, g->rows, -g->rows, g->rows - 1);
        const int64_t row = valid ? index + (index < 0 ? g->rows : 0) - g->first_row : -1;
        float *to = (float *)work->data[2] + i * g->weights.k;
        if (row >= 0 && row < g->weights.n)
            expand_row(p, work->data[0], row, work->scratch, to);
        else
            memset(to, 0, (size_t)g->weights.k * sizeof *to);
    }
    return true;
}

Job quant_lookup_job(Arena *a, const QuantLookup *lookup) {
    Plan *p = NEW(a, Plan);
    const int64_t k = lookup->weights.k;
    *p = (Plan){.lookup = *lookup,
                .layout = quant_layout(&lookup->weights),
                .kernel = quant_kernel(),
                .indices = blocks_of(k ? lookup->n_indices : 0, 2 * k)};
    return job_in_blocks(run_lookup, p, p->indices,
                         sizeof(float) * ELEMENTS_TOGETHER * QUANT_PANEL);
}
