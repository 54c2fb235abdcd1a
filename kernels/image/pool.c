#include "kernels/image/pool.h"

#include <math.h>
#include <string.h>

typedef struct {
    Pool pool;
    int64_t plane_size, rows_per_plane;
    Blocks rows; /* Of the result: all windows along the last spatial axis. */
} PoolJob;

/* Visits the taps of one window that are not padding, over the first `rank` spatial axes. */
typedef struct {
    int rank;
    int64_t offset; /* Of the tap, row-major over those axes. */
    int64_t left;   /* Taps to go, this one included. */
    int64_t index[MAX_RANK], count[MAX_RANK], step[MAX_RANK];
} Taps;

static void taps_start(Taps *t, const Window *w, int rank, int64_t window) {
    t->rank = rank, t->offset = 0, t->left = 1;
    int64_t pitch = 1;
    for (int i = rank - 1; i >= 0 && t->left; i--) {
        const WindowAxis *a = &w->axes[i];
        IndexRange taps = window_taps(a, window % a->out);
        t->index[i] = 0;
        t->count[i] = taps.count;
        t->step[i] = taps.count > 1 ? a->dilation * pitch : 0;
        t->left *= taps.count;
        if (taps.count)
            t->offset += (window_start(a, window % a->out) + taps.first * a->dilation) * pitch;
        window /= a->out;
        pitch *= a->in;
    }
}

static void taps_next(Taps *t) {
    t->left--;
    for (int i = t->rank - 1; i >= 0; i--) {
        t->offset += t->step[i];
        if (++t->index[i] < t->count[i]) return;
        t->offset -= t->step[i] * t->count[i];
        t->index[i] = 0;
    }
}

static void start_values(const Pool *p, void *to, int64_t n) {
    float start = p->kind == POOL_MAX ? -INFINITY : 0;
    if (p->dtype != DTYPE_F32)
        memset(to, p->dtype == DTYPE_I8 ? INT8_MIN : 0, (size_t)n);
    else
        for (int64_t i = 0; i < n; i++) ((float *)to)[i] = start;
}

static inline void merge_strided(PoolKind kind, float *restrict to, const float *restrict from,
                                 int64_t n, int64_t stride) {
    if (kind == POOL_SUM) {
        for (int64_t i = 0; i < n; i++) to[i] += from[i * stride];
        return;
    }
    for (int64_t i = 0; i < n; i++) {
        float next = from[i * stride], larger = next > to[i] ? next : to[i];
        to[i] = next != next ? next : larger;
    }
}

/* With their sign bits flipped, signed bytes compare as unsigned ones. */
static inline void merge_bytes(uint8_t flip, uint8_t *restrict to, const uint8_t *restrict from,
                               int64_t n, int64_t stride) {
    for (int64_t i = 0; i < n; i++) {
        uint8_t next = from[i * stride] ^ flip, best = to[i] ^ flip;
        to[i] = (next > best ? next : best) ^ flip;
    }
}

/* The usual strides are spelt out so that the compiler vectorises them. */
static void merge_values(const Pool *p, void *to, const void *from, int64_t n, int64_t stride) {
    const uint8_t flip = p->dtype == DTYPE_I8 ? 0x80 : 0;
    if (p->dtype != DTYPE_F32 && stride == 1)
        merge_bytes(flip, to, from, n, 1);
    else if (p->dtype != DTYPE_F32)
        merge_bytes(flip, to, from, n, stride);
    else if (stride == 1)
        merge_strided(p->kind, to, from, n, 1);
    else if (stride == 2)
        merge_strided(p->kind, to, from, n, 2);
    else
        merge_strided(p->kind, to, from, n, stride);
}

static void pool_along_row(const Pool *p, const WindowAxis *a, const char *row, char *out) {
    const int64_t pixel = p->inner * dtype_size(p->dtype);
    start_values(p, out, a->out * p->inner);
    for (int64_t k = 0; k < a->kernel; k++) {
        int64_t start = k * a->dilation - a->before;
        IndexRange windows = range_inside(start, a->stride, a->out, a->in);
        if (windows.count == 0) continue;
        const char *from = row + (start + windows.first * a->stride) * pixel;
        char *to = out + windows.first * pixel;
        if (p->inner == 1)
            merge_values(p, to, from, windows.count, a->stride);
        else
            for (int64_t o = 0; o < windows.count; o++)
                merge_values(p, to + o * pixel, from + o * a->stride * pixel, p->inner, 1);
    }
}

/* Both kinds are separable: whole rows are merged first, which needs no strides or edges. */
static bool run_separably(const void *params, const Work *work) {
    const PoolJob *job = params;
    const Pool *p = &job->pool;
    const WindowAxis *last = &p->window.axes[p->window.rank - 1];
    const int64_t width = last->in * p->inner, pixel = p->inner * dtype_size(p->dtype);
    char *merged = work->scratch, *out = work->data[1];
    for (int64_t r = block_begin(job->rows, work); r < block_end(job->rows, work); r++) {
        const char *plane =
            (const char *)work->data[0] + r / job->rows_per_plane * job->plane_size * pixel;
        start_values(p, merged, width);
        Taps t;
        for (taps_start(&t, &p->window, p->window.rank - 1, r); t.left; taps_next(&t))
            merge_values(p, merged, plane + t.offset * last->in * pixel, width, 1);
        pool_along_row(p, last, merged, out + r * last->out * pixel);
    }
    return true;
}

/* The offset in the whole plane of the first element of one of the tile's rows. */
static int64_t row_in_whole(const Pool *p, int64_t row) {
    const int last = p->window.rank - 1;
    int64_t whole = p->origin[last], pitch = p->whole[last];
    for (int i = last - 1; i >= 0; pitch *= p->whole[i--]) {
        whole += (p->origin[i] + row % p->window.axes[i].in) * pitch;
        row /= p->window.axes[i].in;
    }
    return whole;
}

/* Written without branches, since the data would make them unpredictable. */
static inline void offer(double x, int64_t place, double *best, int64_t *where) {
    int64_t wins = (*where < 0) | (!(x <= *best) & (*best == *best));
    *where += (place - *where) & -wins;
    const double either[] = {*best, x};
    *best = either[wins];
}

/* Offers one row of the image, which starts at the index `first`, to one row of windows. */
static void offer_row(const Pool *p, const void *image, int64_t first, int64_t first_place,
                      double *restrict best, int64_t *restrict where) {
    const WindowAxis a = p->window.axes[p->window.rank - 1];
    const int64_t inner = p->inner;
    const bool is_f32 = p->dtype == DTYPE_F32;
    for (int64_t k = 0; k < a.kernel; k++) {
        int64_t start = k * a.dilation - a.before;
        IndexRange windows = range_inside(start, a.stride, a.out, a.in);
        for (int64_t o = windows.first; o < windows.first + windows.count; o++) {
            int64_t column = start + o * a.stride, at = first + column * inner;
            for (int64_t c = 0; c < inner; c++)
                offer(is_f32 ? ((const float *)image)[at + c] : ((const double *)image)[at + c],
                      first_place + column, &best[o * inner + c], &where[o * inner + c]);
        }
    }
}

static bool run_argmax(const void *params, const Work *work) {
    const PoolJob *job = params;
    const Pool *p = &job->pool;
    const WindowAxis *last = &p->window.axes[p->window.rank - 1];
    const int64_t count = last->out * p->inner;
    double *best = work->scratch;
    for (int64_t r = block_begin(job->rows, work); r < block_end(job->rows, work); r++) {
        int64_t *where = (int64_t *)work->data[1] + r * count;
        int64_t plane = r / job->rows_per_plane * job->plane_size;
        for (int64_t i = 0; i < count; i++) best[i] = 0, where[i] = -1;
        Taps t;
        for (taps_start(&t, &p->window, p->window.rank - 1, r); t.left; taps_next(&t))
            offer_row(p, work->data[0], (plane + t.offset * last->in) * p->inner,
                      row_in_whole(p, t.offset), best, where);
    }
    return true;
}

static void pool_one(const PoolJob *job, const Work *work, int64_t window, int64_t plane,
                     int64_t channel) {
    const Pool *p = &job->pool;
    double sum = 0, best = -INFINITY;
    Taps t;
    for (taps_start(&t, &p->window, p->window.rank, window); t.left; taps_next(&t)) {
        int64_t index = (plane * job->plane_size + t.offset) * p->inner + channel;
        double x = element_as_double(p->dtype, work->data[0], index);
        sum += x;
        if (x > best || isnan(x)) best = x;
    }
    element_set_double(p->dtype, work->data[1], window * p->inner + channel,
                       p->kind == POOL_SUM ? sum : best);
}

static bool run_by_window(const void *params, const Work *work) {
    const PoolJob *job = params;
    int64_t per_row = job->pool.window.axes[job->pool.window.rank - 1].out;
    for (int64_t r = block_begin(job->rows, work); r < block_end(job->rows, work); r++)
        for (int64_t o = 0; o < per_row; o++)
            for (int64_t channel = 0; channel < job->pool.inner; channel++)
                pool_one(job, work, r * per_row + o, r / job->rows_per_plane, channel);
    return true;
}

Job pool_job(Arena *a, const Pool *pool) {
    PoolJob *job = NEW(a, PoolJob);
    *job = (PoolJob){.pool = *pool, .plane_size = 1, .rows_per_plane = 1};
    const WindowAxis *last = &pool->window.axes[pool->window.rank - 1];
    int64_t width = last->in * pool->inner, cost = width;
    for (const WindowAxis *axis = pool->window.axes; axis < last; axis++) {
        job->plane_size *= axis->in;
        job->rows_per_plane *= axis->out;
        cost *= min_i64(axis->kernel, axis->in);
    }
    job->plane_size *= last->in;
    Blocks rows = job->rows = blocks_of(pool->planes * job->rows_per_plane, cost);
    if (pool->kind == POOL_ARGMAX)
        return job_in_blocks(run_argmax, job, rows,
                             (size_t)(last->out * pool->inner) * sizeof(double));
    if (pool->dtype == DTYPE_F64) return job_in_blocks(run_by_window, job, rows, 0);
    return job_in_blocks(run_separably, job, rows, (size_t)(width + 1) * sizeof(float));
}
