/* softmax(scale * q k^T + mask) v in f32, a few query rows at a time.
 *
 * Only those rows' scores ever exist, so memory is linear in the length. They are whole rows, so
 * masked and infinite scores come out just as they do from separate ops. */
#pragma once

#include "kernels/job.h"
#include "mesh/view.h"

/* For one block of the keys, the result is not divided by the sum of the weights. That sum and the
 * largest score, to which the weights are relative, are two more results, dense [..., queries]. A
 * row whose weights are NaN has zeros for them, NaN for the sum, and -inf for the score. */
typedef struct {
    View count; /* i64 [..., 1, 1]: how many of the keys count. May be 0. */
    /* With `rounding`, the largest score and the sum over all blocks, [..., queries, 1]. The
     * weights are then the final ones, and the largest score is given as 0. */
    View top, total;
} AttentionBlock;

typedef struct {
    /* [..., queries, depth], [..., keys, depth], [..., keys, width] and [..., queries, width], of
     * one rank, with any strides but 1 for the result's last. A leading axis of k or v may be a
     * divisor of the result's: neighbouring heads then share it. Neither keys nor depth is 0.
     * k and v may be 16-bit floats, if their columns are adjacent. */
    View q, k, v, out;
    float scale;
    /* At most one of these. `mask` has the shape of the scores, and adjacent columns. `adjust` is
     * a formula job of that shape, for formula_update. */
    const View *mask;
    const Job *adjust;
    bool zero_nan;  /* A row whose weights are NaN, as when all is masked, gets zeros for them. */
    DType rounding; /* If not 0, the 16-bit float type to which the weights are rounded. */
    const AttentionBlock *block; /* If not NULL, the keys are only some of all. */
} Attention;

/* Operands: q, k, v, then the mask or the formula's inputs after the first, then a block's
 * count, then its top and total if it has them, then the results. */
Job attention_job(Arena *a, const Target *target, const Attention *attention, int n_inputs);
