#include "kernels/gemm/gemm.h"

#include <string.h>

#include "kernels/gemm/gemm_tuning.h"
#include "kernels/simd/sum.h"

/* The least work that is worth a thread, a block that keeps its own costs small, and one that
 * takes a millisecond or two. An operation in f64 counts twice. */
#define MIN_BLOCK_FLOPS 2e5
#define FAIR_BLOCK_FLOPS 8e6
#define MAX_BLOCK_FLOPS 1.5e8

enum { BLOCK_ROWS = 192, PACKING_BLOCK_ROWS = 768, PACKING_BLOCK_COLUMNS = 256 };
enum { BLOCKS_PER_THREAD = 6, DEEP = 256 /* A k that outweighs reading and writing C. */ };

/* Of a row of B that is read in place. The hardware fetches ahead only within such stretches. */
enum { SHORTEST_STRETCH_BYTES = 2048, FAIR_STRETCH_BYTES = 8192 };

typedef struct {
    const GemmKernel *kernel;
    GemmSchedule schedule;
    GemmProduct product; /* Without addresses. */
    View batch[GEMM_OPERANDS], a_rows;
    Parts matrices, rows, columns;
    SumLoop sum_rows;    /* If set, A is one row, and this takes the place of the schedule. */
    size_t table_offset; /* Where in scratch the table of A's rows lies. */
} GemmPlan;

void list_offsets(const View *v, int64_t first, int64_t count, int64_t *offsets) {
    int last = v->type.rank - 1;
    for (int64_t done = 0; done < count;) {
        int64_t offset = view_offset_of(v, v->type.rank, first + done);
        int64_t in_line = v->type.dims[last] - (first + done) % v->type.dims[last];
        for (int64_t end = min_i64(count, done + in_line); done < end; offset += v->strides[last])
            offsets[done++] = offset;
    }
}

static void *operand_at(const GemmPlan *plan, const Work *work, int operand, int64_t matrix,
                        int64_t offset) {
    const View *batch = &plan->batch[operand];
    char *data = work->data[operand];
    int64_t size =
        gemm_format_bytes(operand == GEMM_B ? plan->product.tile.b_format : plan->kernel->format);
    return data ? data + (view_offset_of(batch, batch->type.rank, matrix) + offset) * size : NULL;
}

/* One row times B is a weighted sum of B's rows. */
static void multiply_row(const GemmPlan *plan, const GemmProduct *p) {
    const GemmTile *t = &p->tile;
    for (int64_t k = 0; k < t->k;) {
        WeightedSum sum = {.may_fuse = true, .scale = 1};
        const bool adds = k > 0;
        for (; k < t->k && sum.n_addends < MAX_ADDENDS - 1; k++) {
            sum.arrays[sum.n_addends] = gemm_b_at(t, k * t->b_step);
            sum.weights[sum.n_addends++] = ((const double *)t->a)[k * t->a_step];
        }
        if (adds) {
            sum.arrays[sum.n_addends] = t->c;
            sum.weights[sum.n_addends++] = 1;
        }
        plan->sum_rows(t->n, t->c, &sum);
    }
    gemm_apply_epilogue(plan->kernel, p);
}

static bool run_gemm(const void *params, const Work *work) {
    const GemmPlan *plan = params;
    /* Neighbours share their rows of A. */
    int64_t across = work->block % plan->columns.count, rest = work->block / plan->columns.count;
    int64_t down = rest % plan->rows.count, group = rest / plan->rows.count;
    int64_t row = part_begin(plan->rows, down), column = part_begin(plan->columns, across);
    /* This is likely to be where the thread goes on. */
    int64_t next_column = part_begin(plan->columns, (across + 1) % plan->columns.count);

    GemmProduct p = plan->product;
    GemmTile *t = &p.tile;
    t->m = part_begin(plan->rows, down + 1) - row;
    t->n = part_begin(plan->columns, across + 1) - column;
    if (plan->a_rows.type.rank > 1) {
        int64_t *table = (int64_t *)((char *)work->scratch + plan->table_offset);
        list_offsets(&plan->a_rows, row, t->m, table);
        t->conv.rows = table;
    }
    for (int64_t i = part_begin(plan->matrices, group); i < part_begin(plan->matrices, group + 1);
         i++) {
        t->a = operand_at(plan, work, GEMM_A, i,
                          (t->conv.rows ? 0 : row * t->a_row) + (t->conv.depthwise ? column : 0));
        t->b = operand_at(plan, work, GEMM_B, i, column * p.b_column);
        t->c = operand_at(plan, work, GEMM_C, i, row * t->c_row + column);
        t->epilogue.scale = operand_at(plan, work, GEMM_SCALE, i, column);
        t->epilogue.bias = operand_at(plan, work, GEMM_BIAS, i, column);
        t->epilogue.residual =
            operand_at(plan, work, GEMM_RESIDUAL, i, row * t->epilogue.residual_row + column);
        if (next_column != column)
            t->prefetch.b = operand_at(plan, work, GEMM_B, i, next_column * p.b_column);
        if (plan->sum_rows)
            multiply_row(plan, &p);
        else
            gemm_nest(plan->kernel, &plan->schedule, &p, work->scratch);
    }
    return true;
}

static View coalesced(View v) {
    views_coalesce(&v, 1);
    return v;
}

/* A's k axes, coalesced; a single axis if k is 0. */
static View depth_of(const Gemm *g) {
    if (type_elements(&g->a_depth.type) > 0) return coalesced(g->a_depth);
    return (View){{.dtype = DTYPE_F32, .rank = 1, .dims = {0}}};
}

GemmShape gemm_shape(const Gemm *g) {
    View rows = coalesced(g->a_rows), depth = depth_of(g);
    int last = depth.type.rank - 1;
    GemmShape shape = {.sizes = {type_elements(&rows.type), g->n, type_elements(&depth.type)},
                       .a_along_k = depth.strides[last] == 1,
                       .b_along_k = !g->b_packed && g->b_step == 1,
                       .b_along_n = g->b_packed || g->b_column == 1 || g->n == 1,
                       .b_packed = g->b_packed,
                       .b_format = g->b_format};
    if (rows.type.rank > 1 || g->depthwise) shape.run = 1;
    if (last > 0) shape.run = depth.type.dims[last];
    return shape;
}

static GemmProduct product_of(Arena *a, const GemmKernel *kernel, const Gemm *g) {
    View depth = depth_of(g);
    int last = depth.type.rank - 1;
    int64_t k = type_elements(&depth.type);
    const Activation *f = &g->activation;
    GemmProduct p = {.tile = {.k = k,
                              .a_row = coalesced(g->a_rows).strides[0],
                              .a_step = depth.strides[last],
                              .conv = {.depthwise = g->depthwise},
                              .b_step = g->b_packed ? kernel->nr : g->b_step,
                              .b_panel = kernel->nr * k,
                              .c_row = g->c_row,
                              .epilogue = {.residual_row = g->residual_row,
                                           .clamp = f->clamp,
                                           .low = f->low,
                                           .high = f->high},
                              .b_format = g->b_format},
                     .b_packed = g->b_packed,
                     .b_column = g->b_packed ? k
                                 : k         ? g->b_column
                                             : 0,
                     .activation = f->function};
    if (last == 0) return p;
    p.tile.conv.run = depth.type.dims[last];
    int64_t *runs = NEW_ARRAY(a, int64_t, k / p.tile.conv.run);
    for (int64_t r = 0; r < k / p.tile.conv.run; r++) runs[r] = view_offset_of(&depth, last, r);
    p.tile.conv.runs = runs;
    return p;
}

static int64_t count_blocks(const GemmPlan *plan) {
    return plan->matrices.count * plan->rows.count * plan->columns.count;
}

/* The outermost tile along an axis, which a block should not cut. */
static int64_t outer_step(const GemmSchedule *s, GemmAxis axis) {
    int loop = 0;
    while (s->loops[loop].axis != axis) loop++;
    return s->loops[loop].step;
}

/* Several for each thread, so that a late one holds nobody up; but in a small product, no more
 * than one each. */
static int64_t blocks_wanted(double flops, int threads) {
    if (flops < MIN_BLOCK_FLOPS * threads) return (int64_t)(flops / MIN_BLOCK_FLOPS);
    double each = flops / FAIR_BLOCK_FLOPS / threads;
    return threads * (each < 1 ? 1 : each < BLOCKS_PER_THREAD ? (int64_t)each : BLOCKS_PER_THREAD);
}

/* Each block of rows reads all of B again; each block of columns reads all of A again, and shares
 * the rows of C with others. So the deeper the product, the narrower its blocks may be. */
static Parts *side_to_cut(GemmPlan *plan) {
    Parts *rows = &plan->rows, *columns = &plan->columns;
    int64_t k = plan->product.tile.k, height = rows->size / rows->count;
    int64_t narrowest = k < 64                                        ? 4 * height
                        : k >= DEEP && height <= BLOCK_ROWS + GEMM_MR ? height / 4
                                                                      : height;
    return columns->size / columns->count >= narrowest ? columns : rows;
}

/* A deep B that is not packed yet is packed again by each block of rows, and read in shorter
 * stretches by narrower blocks. So blocks stay about square, and large unless they must be cut. */
static Parts *side_to_cut_when_packing(GemmPlan *plan, bool must) {
    Parts *rows = &plan->rows, *columns = &plan->columns;
    int64_t height = rows->size / (rows->count + 1), width = columns->size / (columns->count + 1);
    if (height >= width || columns->size < 2 * (int64_t)plan->kernel->nr)
        return must || height >= BLOCK_ROWS ? rows : NULL;
    return must || width >= PACKING_BLOCK_COLUMNS ? columns : NULL;
}

static bool add_blocks(GemmPlan *plan, bool must) {
    Parts *cut = parts_can_grow(plan->matrices) ? &plan->matrices
                 : plan->product.b_packed || plan->product.tile.k < DEEP
                     ? side_to_cut(plan)
                     : side_to_cut_when_packing(plan, must);
    if (cut && !parts_can_grow(*cut)) cut = cut == &plan->rows ? &plan->columns : &plan->rows;
    if (!cut || !parts_can_grow(*cut)) return false;
    cut->count++;
    return true;
}

/* Starts from blocks that suit the caches, and makes more while some thread could be left idle. */
static void cut_blocks(GemmPlan *plan, const GemmShape *shape, int threads) {
    const int64_t m = shape->sizes[GEMM_M], n = shape->sizes[GEMM_N], nr = plan->kernel->nr;
    const int64_t n_matrices = type_elements(&plan->batch[GEMM_C].type);
    /* With few rows the time goes into reading B, as if there were more. */
    const double per_element =
        (shape->b_format == GEMM_F64 ? 4 : 2) * (double)max_i64(1, shape->sizes[GEMM_K]);
    const double per_matrix = per_element * (double)max_i64(m, 8) * (double)max_i64(n, nr);

    plan->rows = parts_of(m, GEMM_MR,
                          plan->schedule.pack_b == GEMM_IN_PLACE ? BLOCK_ROWS : PACKING_BLOCK_ROWS);
    double per_column = per_element * (double)max_i64(8, part_begin(plan->rows, 1));
    int64_t tile = min_i64(outer_step(&plan->schedule, GEMM_N), round_up(n, nr));
    plan->columns = parts_of(n, tile, (int64_t)(MAX_BLOCK_FLOPS / per_column));
    plan->matrices = parts_of(n_matrices, 1, (int64_t)(FAIR_BLOCK_FLOPS / per_matrix));
    if (threads <= 1) return;

    /* A few blocks must be equal, and share out evenly. */
    int64_t wanted = blocks_wanted(per_matrix * (double)n_matrices, threads);
    if (plan->sum_rows) {
        int64_t stretches = ceil_div(n * gemm_format_bytes(shape->b_format), FAIR_STRETCH_BYTES);
        wanted = min_i64(wanted, max_i64(threads, n_matrices * stretches));
    }
    const int64_t plenty = wanted < threads ? 0 : 2 * (int64_t)threads * BLOCKS_PER_THREAD;
    if (count_blocks(plan) < plenty || count_blocks(plan) < wanted)
        plan->columns.unit = !shape->b_packed && n > 2 * nr && n < 8 * nr ? nr / 2 : nr;
    while (count_blocks(plan) < wanted ||
           (count_blocks(plan) % threads && count_blocks(plan) < min_i64(plenty, 4 * wanted)))
        if (!add_blocks(plan, count_blocks(plan) % threads != 0)) break;
}

/* In f32 the tuner chooses among schedules, so those products keep to them. */
static bool is_row_times_wide_matrix(const GemmShape *shape) {
    return shape->b_format == GEMM_F64 && shape->sizes[GEMM_M] == 1 && shape->sizes[GEMM_K] > 0 &&
           !shape->run && !shape->b_packed && shape->b_along_n &&
           shape->sizes[GEMM_N] * gemm_format_bytes(shape->b_format) >= SHORTEST_STRETCH_BYTES;
}

Job gemm_job(Arena *a, const Target *target, const Gemm *g, const GemmConfig *config) {
    GemmPlan *plan = NEW(a, GemmPlan);
    const GemmKernel *kernel = plan->kernel = gemm_kernel_for(g->b_format);
    GemmShape shape = gemm_shape(g);
    if (!config) config = gemm_tuned_config(target->tuning, type_elements(&g->batch), &shape);
    GemmConfig chosen = config ? *config : gemm_default_config(kernel, &shape);
    plan->schedule = gemm_schedule(kernel, &chosen, &shape);
    if (is_row_times_wide_matrix(&shape)) plan->sum_rows = sum_loop(DTYPE_F64);
    plan->product = product_of(a, kernel, g);
    plan->a_rows = coalesced(g->a_rows);
    for (int i = 0; i < GEMM_OPERANDS; i++) {
        plan->batch[i].type = g->batch;
        memcpy(plan->batch[i].strides, g->batch_strides[i], sizeof plan->batch[i].strides);
    }
    views_coalesce(plan->batch, GEMM_OPERANDS);
    cut_blocks(plan, &shape, target->threads);

    const int64_t largest[GEMM_AXES] = {part_begin(plan->rows, 1), part_begin(plan->columns, 1),
                                        shape.sizes[GEMM_K]};
    int64_t packing = (int64_t)gemm_nest_scratch_bytes(kernel, &plan->schedule, largest);
    plan->table_offset = (size_t)round_up(packing, sizeof(int64_t));
    return (Job){.run = run_gemm,
                 .params = plan,
                 .n_blocks = count_blocks(plan),
                 .scratch_bytes = plan->table_offset + (size_t)largest[GEMM_M] * sizeof(int64_t)};
}
