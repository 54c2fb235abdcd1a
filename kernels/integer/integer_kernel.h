/* The micro-kernels of exact products of bytes, and the loops between bytes and floats.
 *
 * A step of a product multiplies 32 bits of a row of A by as many elements of each column of B, and
 * adds into 32-bit sums, which wrap. With an instruction for dot products of bytes, those bits are
 * four bytes. Elsewhere they are two 16-bit elements, since the instructions that multiply pairs of
 * bytes saturate. B always has signed bytes. */
#pragma once

#include "kernels/simd/loops.h"

enum { INTEGER_MAX_NR = 64, INTEGER_MAX_STEPS = 256, STEP_BYTES = 4 };

/* So many steps, whose elements are adjacent in each row of A, `offset` bytes from its start. */
typedef struct {
    int64_t offset, steps;
} Stretch;

/* Up to `mr` rows of A times up to INTEGER_MAX_STEPS steps of one panel of B. */
typedef struct {
    int m, vectors;
    const char *a;
    const int64_t *rows; /* Where each starts, in bytes. */
    const Stretch *stretches;
    int64_t n_stretches;
    bool
        depthwise; /* Each column has its own A, one element further on, for the first of a step. */
    const int8_t *b;        /* [steps][vectors * lanes][group] */
    const int8_t *prefetch; /* Fetched into the cache meanwhile, `prefetch_step` bytes a step. */
    int64_t prefetch_step;
    bool accumulate;
    int32_t *sums; /* [mr][vectors * lanes] */
} IntegerTile;

/* QuantizeLinear with one scale and zero point. NaN gives the type's lowest value. */
typedef struct {
    float scale, reciprocal; /* The reciprocal is 0 where only a division is exact. */
    float least, most;       /* The type's range, less the zero point. */
    int32_t zero;
} Quantiser;

Quantiser quantiser_of(float scale, DType dtype, const void *zero);

/* What becomes of a tile's sums, in the order of the fields. Arrays by column have whole vectors.
 * Each operation rounds as the op that it stands for does, so fusing changes no bit. */
typedef struct {
    int m, n;
    int32_t *sums;          /* As in IntegerTile. They are overwritten. */
    const int32_t *offsets; /* By column. Added. */
    /* Optional: B's zero points by column, which are multiplied by the sums of A's rows and
     * subtracted. Those are [m][lanes] for each vector, `row_sums_step` * lanes apart. */
    const int32_t *b_zeros, *row_sums;
    int row_sums_step;

    DType dtype;               /* Of c. With i32, nothing below is applied. */
    const float *scale, *bias; /* By column. */
    const float *residual;     /* Optional. Its rows lie as those of c. */
    bool clamp;
    float low, high;
    Loop function;       /* Optional. */
    Quantiser quantiser; /* If c has bytes. */
    void *c;
    int64_t c_row;
} IntegerEpilogue;

typedef struct {
    int mr;            /* The rows of a tile. */
    int steps_at_once; /* It may read B up to the next multiple of so many steps. */
    int lanes, nr;     /* The columns of a vector, and of a panel. */
    int group;         /* The elements of a step: 4 or 2. */
    bool signed_codes; /* Of A. */

    void (*enter)(void), (*leave)(void); /* Optional: called round a thread's products. */
    void (*multiply)(const IntegerTile *t);
    void (*finish)(const IntegerEpilogue *e);

    /* Operands: (x, scale, zero) and (codes, scale, zero). By whether the bytes are signed. */
    Loop quantise[2], dequantise[2];
} IntegerKernel;

/* The best for this processor. */
const IntegerKernel *integer_kernel(void);

/* Each gives NULL on other architectures. */
const IntegerKernel *integer_kernel_portable(void);
const IntegerKernel *integer_kernel_neon(void);
const IntegerKernel *integer_kernel_neondot(void);
const IntegerKernel *integer_kernel_avx2(void);
const IntegerKernel *integer_kernel_avx512bw(void);
const IntegerKernel *integer_kernel_avx512vnni(void);
const IntegerKernel *integer_kernel_amx(void);

static inline int32_t byte_value(DType dtype, const void *byte) {
    return dtype == DTYPE_I8 ? *(const int8_t *)byte : *(const uint8_t *)byte;
}
