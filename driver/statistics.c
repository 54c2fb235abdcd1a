#include "driver/statistics.h"

#include <math.h>

static const Statistics none = {.least = INFINITY, .most = -INFINITY};

/* A PieceVisitor. */
static Status add_piece(void *statistics, Extents where, const Tensor *elements) {
    Statistics *s = statistics;
    const int64_t shown = SHOWN_ELEMENTS * dtype_size(elements->type.dtype);
    for (int64_t i = 0, at = where.offset; i < where.count && at < shown; i++, at += where.stride)
        memcpy(s->first + at, (const char *)elements->data + i * where.bytes,
               (size_t)min_i64(where.bytes, shown - at));
    for (int64_t i = 0, n = type_elements(&elements->type); i < n; i++) {
        double x = tensor_double(elements, i);
        s->least = x < s->least ? x : s->least;
        s->most = x > s->most ? x : s->most;
        s->sum += isnan(x) ? 0 : x;
        s->n_nan += isnan(x) != 0;
    }
    return STATUS_OK;
}

Statistics statistics_of(const Tensor *t) {
    Statistics s = none;
    const int64_t bytes = type_bytes(&t->type);
    add_piece(&s, (Extents){.bytes = bytes, .count = bytes > 0}, t);
    return s;
}

void statistics_join(Statistics *s, const Statistics *more, int64_t first, DType dtype) {
    s->least = more->least < s->least ? more->least : s->least;
    s->most = more->most > s->most ? more->most : s->most;
    s->sum += more->sum;
    s->n_nan += more->n_nan;
    const int64_t size = dtype_size(dtype);
    for (int64_t i = 0; i < (SHOWN_ELEMENTS - first) * size; i++)
        s->first[first * size + i] = (char)(s->first[first * size + i] | more->first[i]);
}

Status statistics_gather(Arena *a, const World *w, const FileRun *run, int64_t end_row,
                         Statistics **out) {
    const int n_outputs = w->rank == 0 ? run->outputs->n : 0;
    Statistics *all = *out = NEW_ARRAY(a, Statistics, n_outputs);
    for (int i = 0; i < n_outputs; i++) {
        Tensor t = run->outputs->at[i].tensor;
        if (t.type.rank) t.type.dims[0] = min_i64(t.type.dims[0], end_row);
        all[i] = t.data ? statistics_of(&t) : none;
    }
    Statistics *by_rank = NEW_ARRAY(run->arena, Statistics, w->size);
    EACH_ITEM(const FileTile, t, &run->tiles) {
        Statistics own = none;
        Window window = t->window;
        window.end_row = min_i64(window.end_row, end_row);
        tile_visit(run->arena, w->rank, &t->tensor, &window, add_piece, &own);
        TRY(world_gather(a->cx, w, &own, sizeof own, by_rank));
        for (int rank = 0; w->rank == 0 && rank < w->size; rank++)
            statistics_join(&all[t->output], &by_rank[rank], 0, t->tensor.type.dtype);
    }
    return STATUS_OK;
}
