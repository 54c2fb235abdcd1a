/* Products in which each row chooses its matrices from a stack, as in a mixture of experts.
 *
 * The choices are first sorted by matrix. Then each chosen matrix is read where it lies, for all
 * the rows that chose it together, and no other matrix is read at all. */
#pragma once

#include "kernels/gemm/gemm.h"

/* A choice is numbered row * per_row + its place in the row, and gives that row of the result. */
typedef struct {
    int64_t rows, per_row, groups;
} Choices;

/* The choices of one matrix: order[first] to order[first + count - 1]. */
typedef struct {
    int64_t group, first, count;
} ChoiceRun;

/* Sorted choices are this many runs, of which the last may be empty, and then `order`. */
static inline int64_t most_choice_runs(Choices c) { return min_i64(c.groups, c.rows * c.per_row); }

Type sorted_choices_type(Choices c);

/* Operands: the chosen groups, as dense i64, and the sorted choices. A negative group counts from
 * the end. Fails on one that does not exist. */
Job sort_choices_job(Arena *a, Choices c);

/* `b` is [groups, k, n], in f32, f64 or, if it is packed, 16 bits. With `b_packed`, the operand
 * is the result of gemm_pack_job for that view.
 * Operands: a dense A of [rows, k]; B; the sorted choices; the dense result. */
Job grouped_gemm_job(Arena *a, const Target *target, Choices c, const View *b, bool b_packed);
