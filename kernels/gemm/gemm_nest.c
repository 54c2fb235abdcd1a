#include "kernels/gemm/gemm_nest.h"

typedef struct {
    const GemmKernel *kernel;
    const GemmSchedule *schedule;
    char *packed_a, *packed_b;
    bool fetches; /* B lies in panels, so a micro-kernel can fetch the next piece. */
} Nest;

/* Some elements further on in an operand of the kernel's type. NULL stays NULL. */
static void *after(const GemmKernel *kernel, const void *start, int64_t elements) {
    return start ? (char *)start + elements * (kernel->format == GEMM_F64 ? 8 : 4) : NULL;
}

static int64_t product_size(const GemmProduct *p, GemmAxis axis) {
    return axis == GEMM_M ? p->tile.m : axis == GEMM_N ? p->tile.n : p->tile.k;
}

/* The elements of the operand with `axis` and k, packed inside `depth` loops. */
static int64_t packed_elements(const GemmSchedule *s, const int64_t sizes[GEMM_AXES], int depth,
                               GemmAxis axis, int width) {
    if (depth == GEMM_IN_PLACE) return 0;
    int64_t left[GEMM_AXES] = {sizes[GEMM_M], sizes[GEMM_N], sizes[GEMM_K]};
    for (int i = 0; i < depth; i++)
        left[s->loops[i].axis] = min_i64(left[s->loops[i].axis], s->loops[i].step);
    return round_up(left[axis], width) * left[GEMM_K];
}

size_t gemm_nest_scratch_bytes(const GemmKernel *kernel, const GemmSchedule *s,
                               const int64_t sizes[GEMM_AXES]) {
    return (size_t)gemm_format_bytes(kernel->format) *
           (size_t)(packed_elements(s, sizes, s->pack_a, GEMM_M, GEMM_MR) +
                    packed_elements(s, sizes, s->pack_b, GEMM_N, kernel->nr));
}

static void pack_left(const Nest *nest, GemmTile *t) {
    nest->kernel->pack(t->a, t->a_step, t->a_row, t->k, t->m, GEMM_MR, nest->packed_a);
    t->a = nest->packed_a;
    t->a_row = 1;
    t->a_step = GEMM_MR;
    t->packing.a_panel = GEMM_MR * t->k;
}

static void pack_right(const Nest *nest, GemmProduct *p) {
    GemmTile *t = &p->tile;
    int nr = nest->kernel->nr;
    if (!gemm_is_half(t->b_format))
        nest->kernel->pack(t->b, t->b_step, p->b_column, t->k, t->n, nr, nest->packed_b);
    for (int64_t panel = 0; gemm_is_half(t->b_format) && panel * nr < t->n; panel++)
        nest->kernel->widen(t->b_format, gemm_b_at(t, panel * t->b_panel), nr * t->k,
                            after(nest->kernel, nest->packed_b, panel * nr * t->k));
    t->b = nest->packed_b;
    t->b_format = nest->kernel->format;
    t->b_step = nr;
    t->b_panel = nr * t->k;
    p->b_packed = true;
}

static const void *right_from(const Nest *nest, const GemmProduct *p, GemmAxis axis, int64_t from) {
    const GemmTile *t = &p->tile;
    if (axis == GEMM_M) return t->b;
    if (axis == GEMM_K) return gemm_b_at(t, from * t->b_step);
    return gemm_b_at(t, p->b_packed ? from / nest->kernel->nr * t->b_panel : from * p->b_column);
}

static void narrow_rows(const GemmKernel *kernel, GemmTile *t, int64_t from, int64_t count) {
    if (t->conv.rows)
        t->conv.rows += from;
    else
        t->a = after(kernel, t->a,
                     t->packing.a_panel ? from / GEMM_MR * t->packing.a_panel : from * t->a_row);
    t->c = after(kernel, t->c, from * t->c_row);
    t->epilogue.residual = after(kernel, t->epilogue.residual, from * t->epilogue.residual_row);
    t->m = count;
}

static void narrow_columns(const GemmKernel *kernel, GemmTile *t, int64_t from, int64_t count) {
    if (t->conv.depthwise) t->a = after(kernel, t->a, from);
    t->c = after(kernel, t->c, from);
    t->epilogue.scale = after(kernel, t->epilogue.scale, from);
    t->epilogue.bias = after(kernel, t->epilogue.bias, from);
    t->epilogue.residual = after(kernel, t->epilogue.residual, from);
    t->n = count;
}

/* Later parts add to earlier ones, and only the last has the epilogue. */
static void narrow_depth(const GemmKernel *kernel, GemmProduct *p, int64_t from, int64_t count) {
    GemmTile *t = &p->tile;
    if (t->conv.runs)
        t->conv.runs += from / t->conv.run;
    else
        t->a = after(kernel, t->a, from * t->a_step);
    t->accumulate |= from > 0;
    if (from + count < t->k) {
        t->epilogue = (GemmEpilogue){0};
        p->activation = NULL;
    }
    t->k = count;
}

static void activate(const GemmKernel *kernel, const GemmProduct *p) {
    const GemmTile *t = &p->tile;
    for (int64_t i = 0; p->activation && i < t->m; i++) {
        void *row = after(kernel, t->c, i * t->c_row);
        p->activation(t->n, row, &(const void *){row});
    }
}

/* Runs a product with k = 0, which reads neither operand. */
void gemm_apply_epilogue(const GemmKernel *kernel, const GemmProduct *p) {
    const GemmTile *t = &p->tile;
    if (gemm_has_epilogue(&t->epilogue))
        kernel->multiply(&(GemmTile){.m = t->m,
                                     .n = t->n,
                                     .a = t->c,
                                     .b = t->c,
                                     .c = t->c,
                                     .c_row = t->c_row,
                                     .accumulate = true,
                                     .epilogue = t->epilogue});
    activate(kernel, p);
}

/* Along the longer side of the result. */
static void multiply_by_dots(const GemmKernel *kernel, const GemmProduct *p) {
    const GemmTile *t = &p->tile;
    if (t->m < t->n) {
        for (int64_t i = 0; i < t->m; i++)
            kernel->dots(t->b, p->b_column, after(kernel, t->a, i * t->a_row), t->n, t->k,
                         after(kernel, t->c, i * t->c_row), 1);
    } else {
        for (int64_t j = 0; j < t->n; j++)
            kernel->dots(t->a, t->a_row, after(kernel, t->b, j * p->b_column), t->m, t->k,
                         after(kernel, t->c, j), t->c_row);
    }
}

static void run_innermost(const Nest *nest, const GemmProduct *p) {
    if (nest->schedule->dots) {
        multiply_by_dots(nest->kernel, p);
        gemm_apply_epilogue(nest->kernel, p);
    } else {
        (nest->schedule->streams ? nest->kernel->stream : nest->kernel->multiply)(&p->tile);
        activate(nest->kernel, p);
    }
}

/* The first loop from `depth` on that runs more than once; n_loops if there is none. */
static int next_real_loop(const GemmSchedule *s, int depth, const GemmProduct *p) {
    while (depth < s->n_loops && s->loops[depth].step >= product_size(p, s->loops[depth].axis))
        depth++;
    return depth;
}

static bool kernel_can_pack(const GemmProduct *p) {
    return (p->b_packed || p->b_column == 1) && p->tile.m >= 2 * (int64_t)GEMM_MR &&
           !p->tile.conv.depthwise && !p->tile.packing.padded;
}

/* Recurses at most GEMM_MAX_LOOPS deep, and may change `p`. */
static void run_loops(const Nest *nest, int entered, GemmProduct *p) {
    const GemmSchedule *s = nest->schedule;
    const int depth = next_real_loop(s, entered, p);
    if (entered <= s->pack_a && s->pack_a <= depth) pack_left(nest, &p->tile);
    if (entered <= s->pack_b && s->pack_b <= depth) {
        if (depth == s->n_loops && kernel_can_pack(p))
            p->tile.packing.b_copy = nest->packed_b;
        else
            pack_right(nest, p);
    }
    if (depth == s->n_loops) {
        run_innermost(nest, p);
        return;
    }
    const GemmLoop loop = s->loops[depth];
    const int64_t size = product_size(p, loop.axis);
    for (int64_t from = 0; from < size; from += loop.step) {
        int64_t count = min_i64(loop.step, size - from);
        GemmProduct part = *p;
        part.tile.b = right_from(nest, p, loop.axis, from);
        /* A B that this nest has packed is in cache, so the prefetch stays on its source. */
        bool copied = s->pack_b != GEMM_IN_PLACE && s->pack_b <= depth;
        if (nest->fetches && !copied && from + count < size)
            part.tile.prefetch.b = right_from(nest, p, loop.axis, from + count);
        if (loop.axis == GEMM_M) narrow_rows(nest->kernel, &part.tile, from, count);
        if (loop.axis == GEMM_N) narrow_columns(nest->kernel, &part.tile, from, count);
        if (loop.axis == GEMM_K) narrow_depth(nest->kernel, &part, from, count);
        run_loops(nest, depth + 1, &part);
    }
}

void gemm_nest(const GemmKernel *kernel, const GemmSchedule *s, const GemmProduct *product,
               void *scratch) {
    GemmProduct p = *product;
    const int64_t sizes[GEMM_AXES] = {p.tile.m, p.tile.n, p.tile.k};
    const int64_t real_bytes = gemm_format_bytes(kernel->format);
    Nest nest = {.kernel = kernel, .schedule = s, .packed_a = scratch, .packed_b = scratch};
    if (s->pack_a != GEMM_IN_PLACE)
        nest.packed_a += real_bytes * packed_elements(s, sizes, s->pack_b, GEMM_N, kernel->nr);
    if (!p.b_packed) p.tile.b_panel = kernel->nr;
    p.tile.packing.padded = s->pad;
    const int64_t per_real = real_bytes / gemm_format_bytes(p.tile.b_format);
    p.tile.prefetch.step = p.tile.b_step / per_real;
    p.tile.prefetch.panel = p.tile.b_panel / per_real;
    nest.fetches = p.b_packed || p.b_column == 1;
    if (!nest.fetches) p.tile.prefetch.b = NULL;
    run_loops(&nest, 0, &p);
}
