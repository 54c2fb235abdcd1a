/* The choice of kernels, and products in f32, which run on those of kernels/gemm. */
#include "kernels/quant/kernel.h"

#include <string.h>

#include "kernels/cpu.h"

const QuantKernel *quant_kernel(void) {
#if defined(__x86_64__)
    if (cpu_has(ISA_AVX512VNNI)) return quant_kernel_avx512vnni();
    if (cpu_has(ISA_AVX512BW)) return quant_kernel_avx512bw();
    if (cpu_has(ISA_AVX2)) return quant_kernel_avx2();
#elif defined(__aarch64__)
    if (cpu_has(ISA_NEONDOT)) return quant_kernel_neondot();
    if (cpu_has(ISA_NEON)) return quant_kernel_neon();
#endif
    return quant_kernel_portable();
}

static void copy_row(const QuantLayout *l, const float *row, int64_t i, int64_t m, void *to) {
    (void)m;
    const int64_t padded = l->steps * QUANT_STEP;
    float *copy = (float *)to + i * padded;
    memcpy(copy, row, (size_t)l->k * sizeof *row);
    memset(copy + l->k, 0, (size_t)(padded - l->k) * sizeof *row);
}

/* Few rows want the expanded weights in the first cache, and many want long sums. */
enum { FEW_ROWS_STEPS = 2, MANY_ROWS_STEPS = 8 };

static void multiply_f32(const QuantTile *t) {
    const QuantLayout *l = t->layout;
    const QuantKernel *kernel = quant_kernel();
    if (t->m == 1 && !l->coding.values) {
        kernel->multiply_row(t);
        return;
    }
    const GemmKernel *gemm = gemm_kernel();
    const int64_t width = max_i64(gemm->nr, QUANT_PANEL), together = width / QUANT_PANEL;
    const int64_t depth = t->m <= GEMM_THIN_ROWS ? FEW_ROWS_STEPS : MANY_ROWS_STEPS;
    for (int64_t first = 0; first < t->n_panels; first += together)
        for (int64_t s = 0; s < l->steps; s += depth) {
            const int64_t panels = min_i64(together, t->n_panels - first);
            const QuantCursor at = quant_seek(l, s);
            for (int64_t i = 0; i < panels; i++)
                kernel->expand(l, t->panels + (first + i) * l->panel_bytes, at,
                               min_i64(depth, l->steps - s), (float *)t->scratch + i * QUANT_PANEL,
                               width);
            gemm->multiply(&(GemmTile){.m = t->m,
                                       .n = panels * QUANT_PANEL,
                                       .k = min_i64(depth * QUANT_STEP, l->k - s * QUANT_STEP),
                                       .a = (const float *)t->a + s * QUANT_STEP,
                                       .a_row = l->steps * QUANT_STEP,
                                       .a_step = 1,
                                       .b = t->scratch,
                                       .b_step = width,
                                       .b_panel = gemm->nr,
                                       .accumulate = s > 0,
                                       .c = t->sums + first * QUANT_PANEL,
                                       .c_row = t->sums_row});
        }
}

static const QuantMethod f32_method = {.prepare = copy_row,
                                       .multiply = multiply_f32,
                                       .step_bytes = QUANT_STEP * sizeof(float),
                                       .scratch_bytes = MANY_ROWS_STEPS * QUANT_STEP * GEMM_MAX_NR *
                                                        sizeof(float),
                                       .row_unit = GEMM_MR,
                                       .most_rows = 22 * GEMM_MR,
                                       .most_sums = 64 << 10,
                                       .prepare_cycles = 6,
                                       .row_cycles = 18};

const QuantMethod *quant_method(const QuantLayout *l, int64_t m, bool int8) {
    if (!int8 || l->coding.values) return &f32_method;
#if defined(__x86_64__)
    enum { AMX_ROWS = 12 }; /* From here on it pays to expand the weights. */
    if (m >= AMX_ROWS && cpu_has(ISA_AMX)) return quant_method_amx();
#else
    (void)m;
#endif
    return &quant_kernel()->int8;
}
