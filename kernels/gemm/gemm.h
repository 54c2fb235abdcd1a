/* Batches of f32 or f64 matrix products, as jobs: behind MatMul, convolutions and the tuner. */
#pragma once

#include "kernels/gemm/gemm_schedule.h"
#include "kernels/job.h"
#include "mesh/view.h"

/* `size` elements in `count` parts of whole units, which differ by one unit at most. */
typedef struct {
    int64_t size, unit, count;
} Parts;

static inline int64_t part_begin(Parts p, int64_t part) {
    int64_t units = ceil_div(p.size, p.unit);
    return min_i64(p.size, (units / p.count * part + min_i64(part, units % p.count)) * p.unit);
}

/* Of at most about `limit` elements each. */
static inline Parts parts_of(int64_t size, int64_t unit, int64_t limit) {
    return (Parts){.size = size,
                   .unit = unit,
                   .count = ceil_div(ceil_div(size, unit), max_i64(1, limit / unit))};
}

static inline bool parts_can_grow(Parts p) { return p.count < ceil_div(p.size, p.unit); }

/* The offsets of `count` elements of `v` from number `first` on. */
void list_offsets(const View *v, int64_t first, int64_t count, int64_t *offsets);

static inline GemmFormat gemm_format_of(DType t) {
    if (t == DTYPE_F64) return GEMM_F64;
    return t == DTYPE_F16 ? GEMM_F16 : t == DTYPE_BF16 ? GEMM_BF16 : GEMM_F32;
}

/* A job's operands. The scale, bias and residual may be NULL. */
enum { GEMM_A, GEMM_B, GEMM_SCALE, GEMM_BIAS, GEMM_RESIDUAL, GEMM_C, GEMM_OPERANDS };

/* What follows the scale, bias and residual. */
typedef struct {
    bool clamp;
    double low, high;
    GemmActivation *function; /* Optional. */
} Activation;

/* For each index of the batch, c = activation(a * b * scale + bias + residual). */
typedef struct {
    Type batch;
    int64_t batch_strides[GEMM_OPERANDS][MAX_RANK];

    /* A's m and k may each be made of several axes, as those of a convolution's input are. */
    View a_rows, a_depth;
    bool depthwise; /* As in GemmConvolution. */
    int64_t n;
    bool b_packed; /* By gemm_pack_job; the next two then mean nothing. */
    int64_t b_step, b_column;
    GemmFormat b_format;         /* With GEMM_F64, all operands are f64. */
    int64_t c_row, residual_row; /* The columns of the last four operands are adjacent. */
    Activation activation;
} Gemm;

GemmShape gemm_shape(const Gemm *g);

/* `config` may be NULL: the target's tuned one is then used, or else the default. */
Job gemm_job(Arena *a, const Target *target, const Gemm *g, const GemmConfig *config);

/* Packs each matrix of `b`, whatever it will be multiplied by, and keeps its type: f32, f64, f16 or
 * bf16. Its axes are those of the batch, one or more that make up k, and n. Operands: b, and a
 * dense result of type `packed`, which has the batch's axes and one more. */
Job gemm_pack_job(Arena *a, const View *b, int n_batch_axes, Type *packed);
