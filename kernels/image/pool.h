/* The maximum or sum of each window of an image. Padding takes no part, and NaN wins. */
#pragma once

#include "kernels/image/window.h"
#include "kernels/job.h"

typedef enum {
    POOL_MAX,
    POOL_SUM,
    POOL_ARGMAX, /* As i64: the row-major offset in its plane of the first maximum. */
} PoolKind;

/* The image is [planes, spatial axes, inner], so that channels may come first or last. */
typedef struct {
    PoolKind kind;
    DType dtype; /* f32 or f64; for POOL_MAX also u8 or i8. */
    Window window;
    int64_t planes, inner;
    /* For POOL_ARGMAX: the image is the tile at `origin` of planes whose lengths are `whole`. */
    int64_t origin[MAX_RANK], whole[MAX_RANK];
} Pool;

/* Operands: image, result; both dense. */
Job pool_job(Arena *a, const Pool *pool);
