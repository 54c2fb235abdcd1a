/* The matrix micro-kernels: the product of two pieces that fit in the caches, and packing.
 *
 * Strides count elements. A micro-kernel keeps GEMM_MR rows by `nr` columns of the result in
 * registers. It reads A in place whatever its strides, and B in panels of `nr` adjacent columns,
 * which are either packed or lie in a row-major matrix. */
#pragma once

#include "base/arena.h"

enum { GEMM_MR = 6, GEMM_MAX_NR = 64, GEMM_THIN_ROWS = 2 * GEMM_MR };

/* How the elements of B are stored. Only a packed B can have 16 bits. The other operands and the
 * sums are of the kernel's type: f64 with GEMM_F64, and else f32. */
typedef enum { GEMM_F32, GEMM_F16, GEMM_BF16, GEMM_F64 } GemmFormat;

static inline bool gemm_is_half(GemmFormat format) {
    return format == GEMM_F16 || format == GEMM_BF16;
}

static inline int64_t gemm_format_bytes(GemmFormat format) {
    return gemm_is_half(format) ? 2 : format == GEMM_F32 ? 4 : 8;
}

/* What happens to a sum before it is stored, in this order. Zero does nothing. */
typedef struct {
    const void *scale, *bias; /* By column. */
    const void *residual;     /* Added. Its columns are adjacent. */
    int64_t residual_row;
    bool clamp;
    double low, high;
} GemmEpilogue;

static inline bool gemm_has_epilogue(const GemmEpilogue *f) {
    return f->scale || f->bias || f->residual || f->clamp;
}

/* A convolution's image as A, read in place through tables of offsets. Zero for a plain matrix. */
typedef struct {
    /* If set, row i starts at a[rows[i]]; and p counts anew in each stretch of `run` steps, the
     * r-th of which starts runs[r] further on. `run` divides k. */
    const int64_t *rows, *runs;
    int64_t run;
    bool depthwise; /* Each column j of the result has its own A, which lies j further on. */
} GemmConvolution;

/* What is packed already, or is to be. Zero if A is not packed, and B stays where it is. */
typedef struct {
    int64_t a_panel; /* If not 0, A is packed, and its groups of GEMM_MR rows lie this far apart. */
    /* If set, B is row-major or has 16 bits, m is at least 2 * GEMM_MR, nothing is padded, and the
     * first rows pack B here as they read it, for the others. That hides the packing behind their
     * arithmetic. */
    void *b_copy;
    bool padded; /* A and B are packed: compute whole register tiles at the edges too. */
} GemmPacking;

/* The piece of B that comes next, to be fetched into the cache meanwhile. NULL for none. */
typedef struct {
    const void *b;
    int64_t step, panel; /* As b_step and b_panel, but in the kernel's type, whatever B's format. */
} GemmPrefetch;

/* c[m][n] = a[m][k] * b[k][n]. Only padding lets it read outside those sizes. */
typedef struct {
    int64_t m, n, k;

    /* Element (i, p) is a[i * a_row + p * a_step]. */
    const void *a;
    int64_t a_row, a_step;

    /* Element (p, j) is b[j / nr * b_panel + p * b_step + j % nr]. So a row-major matrix has
     * b_panel = nr, and a packed one has b_step = nr. */
    const void *b;
    int64_t b_step, b_panel;
    GemmFormat b_format;

    bool accumulate; /* Add to what c holds. */
    void *c;
    int64_t c_row;

    GemmConvolution conv;
    GemmPacking packing;
    GemmPrefetch prefetch;
    GemmEpilogue epilogue;
} GemmTile;

static inline const char *gemm_b_at(const GemmTile *t, int64_t element) {
    return (const char *)t->b + element * gemm_format_bytes(t->b_format);
}

typedef struct {
    const char *name; /* The register tile and the instruction set. */
    int nr;
    GemmFormat format; /* Its type: GEMM_F32 or GEMM_F64. */

    /* Without b_copy, B must be of the kernel's type. */
    void (*multiply)(const GemmTile *t);

    /* The same for at most GEMM_THIN_ROWS rows without runs, and a packed B of any format that
     * comes from memory. It reads the padding of B's last panel. */
    void (*stream)(const GemmTile *t);

    /* y[i * y_stride] = the sum over p < k of a[i * a_row + p] * x[p], for i < m. */
    void (*dots)(const void *a, int64_t a_row, const void *x, int64_t m, int64_t k, void *y,
                 int64_t y_stride);

    /* Packs from[p * step + j * stride], for p < k and j < n, as panels[ceil(n / width)][k][width],
     * padded with zeros. `width` is nr for B, and GEMM_MR for A. */
    void (*pack)(const void *from, int64_t step, int64_t stride, int64_t k, int64_t n, int width,
                 void *panels);

    /* This and the next are for f32 only. Converts `n` 16-bit elements, a multiple of nr. */
    void (*widen)(GemmFormat format, const void *from, int64_t n, float *to);

    /* Winograd's transform of weights (kernels/image/winograd.h): from 3 x 3 arrays of `n`
     * elements, a multiple of nr, to 4 x 4 such arrays of floats. */
    void (*spread)(GemmFormat format, const void *taps, int64_t tap_stride, int64_t n,
                   float *points, int64_t point_stride);
} GemmKernel;

/* The best for this processor. */
const GemmKernel *gemm_kernel(void);

/* The same for a B of any format, GEMM_F64 too. */
const GemmKernel *gemm_kernel_for(GemmFormat format);

/* Each is defined only on its own architecture. */
const GemmKernel *gemm_kernel_portable(void);
const GemmKernel *gemm_kernel_neon(void);
const GemmKernel *gemm_kernel_avx2(void);
const GemmKernel *gemm_kernel_avx512(void);
const GemmKernel *gemm_kernel_f64_portable(void);
const GemmKernel *gemm_kernel_f64_neon(void);
const GemmKernel *gemm_kernel_f64_avx2(void);
const GemmKernel *gemm_kernel_f64_avx512(void);
