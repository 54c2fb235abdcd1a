/* The loops of attention over pages that each instruction set has. */
#pragma once

#include "kernels/paged/pages.h"
#include "mesh/type.h"

enum {
    COLUMN_UNIT = 16, /* The floats in the widest vector. Rows of values are padded to it. */
    TILE_ROWS = 6,    /* Queries that go through a page together. */
};

/* Queries that share a key-value head, and their softmax so far. Scores are in units of log 2. */
typedef struct {
    int n;
    int64_t depth, width; /* The width is padded. */
    float softcap;
    float *scaled;        /* [n][depth] */
    int32_t *positions;   /* [n], ascending. */
    int64_t window;       /* Not 0. */
    const float **biases; /* [n], or NULL: each one's row of the bias, in natural units. */
    bool bias_by_key;

    float *tops;    /* [n]: the score that has weight 1. No score is far above it. */
    float *totals;  /* [n][COLUMN_UNIT]: terms of the sum of the weights. */
    float *sums;    /* [n][width]: the weighted values. */
    float *widened; /* Room for one head of one page. */
} Queries;

/* One head of one page. */
typedef struct {
    const char *data;
    const char *next; /* The one to prefetch. */
    DType dtype;
    int64_t position; /* Of its first token. */
    uint32_t hidden;
} PageHead;

typedef struct {
    void (*attend)(const Queries *q, PageHead page);
    /* Writes n rounded up to COLUMN_UNIT elements, at most. */
    void (*narrow)(const float *x, int64_t n, DType dtype, void *y);
} PageLoops;

const PageLoops *page_loops_portable(void);
const PageLoops *page_loops_avx2(void);
const PageLoops *page_loops_avx512(void);
