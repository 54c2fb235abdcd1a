/* What a summary says of an output's elements. Those of its parts can be joined. */
#pragma once

#include "driver/session/file_runs.h"

enum { SHOWN_ELEMENTS = 8 };

typedef struct {
    double least, most, sum; /* Of those that are not NaN. */
    int64_t n_nan;
    _Alignas(8) char first[SHOWN_ELEMENTS * 8]; /* The first elements; zero where not yet seen. */
} Statistics;

Statistics statistics_of(const Tensor *t);

/* `more` are of elements whose indices begin at `first`. */
void statistics_join(Statistics *s, const Statistics *more, int64_t first, DType dtype);

/* Collective. On rank 0 it gives those of each output, in `a`, whether that is in tiles or not.
 * Rows from `end_row` on are left out. */
Status statistics_gather(Arena *a, const World *w, const FileRun *run, int64_t end_row,
                         Statistics **out);
