/* Kernels that pick as many elements as the data says. Each fills the start of an i64 list that has
 * room for all, zeroes the remainder, and gives the count as an i64. */
#pragma once

#include "kernels/sequence.h"

/* Operands: `n` bools, the indices of those that are true, and their count. */
Job true_indices_job(Arena *a, int64_t n);

/* Finds the distinct items along the lines' axis, in ascending order if `sorted`, else as they
 * first occur. Operands: the input; for each distinct item its first index; for each index its
 * distinct item; how often each distinct item occurs; the count. */
Job unique_job(Arena *a, Lines lines, bool sorted);

typedef struct {
    int64_t images, classes, boxes;
    int64_t most_kept; /* For each class of each image; at most `boxes`. */
    bool centred;      /* A box is its centre and its size, not two corners. */
} Suppression;

/* Non-maximum suppression. Operands: f32 boxes [images, boxes, 4]; f32 scores [images, classes,
 * boxes]; the f32 overlap above which a box is dropped; the f32 score that a box must exceed, or
 * NULL; the result [images * classes, most_kept]. Each of its rows lists flat indices into the
 * scores, best first, and then -1. */
Job suppress_job(Arena *a, Suppression s);

/* Operands: `n` i64, those of them that are not negative, and their count. */
Job compact_job(Arena *a, int64_t n);
