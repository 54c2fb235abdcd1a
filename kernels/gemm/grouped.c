#include "kernels/gemm/grouped.h"

#include <inttypes.h>
#include <string.h>

/* The rows that are gathered and multiplied at once, and the work that a block aims for. */
enum { PIECE_ROWS = 16 * GEMM_MR, BLOCK_ELEMENTS = 1 << 19, BLOCKS_PER_THREAD = 4 };

Type sorted_choices_type(Choices c) {
    int64_t per_run = sizeof(ChoiceRun) / sizeof(int64_t);
    return (Type){.dtype = DTYPE_I64,
                  .rank = 1,
                  .dims = {most_choice_runs(c) * per_run + c.rows * c.per_row}};
}

static int64_t group_of(const Choices *c, int64_t chosen) {
    return chosen < 0 ? chosen + c->groups : chosen;
}

static bool run_sort(const void *params, const Work *work) {
    const Choices *c = params;
    const int64_t *chosen = work->data[0], n_choices = c->rows * c->per_row;
    ChoiceRun *runs = work->data[1], *end = runs + most_choice_runs(*c);
    int64_t *order = (int64_t *)end, *next = work->scratch;
    memset(next, 0, (size_t)(c->groups + 1) * sizeof *next);
    memset(runs, 0, (size_t)(end - runs) * sizeof *runs);
    for (int64_t i = 0; i < n_choices; i++) {
        if (chosen[i] < -c->groups || chosen[i] >= c->groups)
            return job_fail(work, "the group %" PRId64 " is out of range for %" PRId64 " groups",
                            chosen[i], c->groups);
        next[group_of(c, chosen[i])]++;
    }
    for (int64_t group = 0, first = 0; group < c->groups; group++) {
        const int64_t count = next[group];
        if (count) *runs++ = (ChoiceRun){.group = group, .first = first, .count = count};
        next[group] = first;
        first += count;
    }
    for (int64_t i = 0; i < n_choices; i++) order[next[group_of(c, chosen[i])]++] = i;
    return true;
}

Job sort_choices_job(Arena *a, Choices c) {
    return (Job){.run = run_sort,
                 .params = COPY_ARRAY(a, Choices, &c, 1),
                 .n_blocks = 1,
                 .scratch_bytes = (size_t)(c.groups + 1) * sizeof(int64_t)};
}

typedef struct {
    const GemmKernel *kernel;
    Choices choices;
    GemmProduct product; /* Without addresses, m and n. */
    GemmSchedule thin, tall;
    int64_t b_group; /* The stride of B's matrices. */
    Parts columns;
    size_t a_offset, c_offset; /* In scratch, behind what the nest needs. */
} GroupedPlan;

/* Computes the columns from `column` on for the t->m choices in `order`. */
static void multiply_piece(const GroupedPlan *plan, const Work *work, GemmProduct *p,
                           const int64_t *order, int64_t column) {
    GemmTile *t = &p->tile;
    const int64_t size = gemm_format_bytes(plan->kernel->format), row_bytes = t->k * size;
    char *a = (char *)work->scratch + plan->a_offset, *c = (char *)work->scratch + plan->c_offset;
    for (int64_t i = 0; i < t->m && row_bytes; i++)
        memcpy(a + i * row_bytes,
               (const char *)work->data[0] + order[i] / plan->choices.per_row * row_bytes,
               (size_t)row_bytes);
    t->a = a;
    t->c = c;
    if (t->k)
        gemm_nest(plan->kernel, t->m <= GEMM_THIN_ROWS ? &plan->thin : &plan->tall, p,
                  work->scratch);
    else
        memset(c, 0, (size_t)(t->m * t->n * size));
    for (int64_t i = 0; i < t->m; i++)
        memcpy((char *)work->data[3] + (order[i] * plan->columns.size + column) * size,
               c + i * t->n * size, (size_t)(t->n * size));
}

static bool run_grouped(const void *params, const Work *work) {
    const GroupedPlan *plan = params;
    const ChoiceRun *runs = work->data[2], run = runs[work->block / plan->columns.count];
    if (run.count == 0) return true;
    const int64_t *order = (const int64_t *)(runs + most_choice_runs(plan->choices)) + run.first;
    const int64_t part = work->block % plan->columns.count,
                  column = part_begin(plan->columns, part);

    GemmProduct p = plan->product;
    GemmTile *t = &p.tile;
    t->n = t->c_row = part_begin(plan->columns, part + 1) - column;
    t->b = work->data[1];
    if (t->k) t->b = gemm_b_at(t, run.group * plan->b_group + column * p.b_column);
    const Parts pieces = parts_of(run.count, GEMM_MR, PIECE_ROWS);
    for (int64_t i = 0; i < pieces.count; i++) {
        t->m = part_begin(pieces, i + 1) - part_begin(pieces, i);
        multiply_piece(plan, work, &p, order + part_begin(pieces, i), column);
    }
    return true;
}

/* Raises `*scratch` to what the schedule needs. */
static GemmSchedule schedule_for(const GroupedPlan *plan, int64_t rows, size_t *scratch) {
    const GemmProduct *p = &plan->product;
    const GemmShape shape = {.sizes = {rows, part_begin(plan->columns, 1), p->tile.k},
                             .a_along_k = true,
                             .b_along_k = !p->b_packed && p->tile.b_step == 1,
                             .b_along_n = p->b_packed || p->b_column == 1,
                             .b_packed = p->b_packed,
                             .b_format = p->tile.b_format};
    const GemmConfig config = gemm_default_config(plan->kernel, &shape);
    const GemmSchedule schedule = gemm_schedule(plan->kernel, &config, &shape);
    const size_t needed = gemm_nest_scratch_bytes(plan->kernel, &schedule, shape.sizes);
    if (needed > *scratch) *scratch = needed;
    return schedule;
}

Job grouped_gemm_job(Arena *a, const Target *target, Choices c, const View *b, bool b_packed) {
    const GemmFormat format = gemm_format_of(b->type.dtype);
    const GemmKernel *kernel = gemm_kernel_for(format);
    const int64_t k = b->type.dims[1], n = b->type.dims[2], n_runs = most_choice_runs(c);
    const int64_t size = gemm_format_bytes(kernel->format), panels = ceil_div(n, kernel->nr);
    GroupedPlan *plan = NEW(a, GroupedPlan);
    *plan = (GroupedPlan){.kernel = kernel,
                          .choices = c,
                          .product = {.tile = {.k = k,
                                               .a_row = k,
                                               .a_step = 1,
                                               .b_step = b_packed ? kernel->nr : b->strides[1],
                                               .b_panel = kernel->nr * k,
                                               .b_format = format},
                                      .b_packed = b_packed,
                                      .b_column = b_packed ? k : b->strides[2]},
                          .b_group = b_packed ? k * panels * kernel->nr : b->strides[0]};
    const int64_t widest = max_i64(BLOCK_ELEMENTS / max_i64(k, 256), 4 * (int64_t)GEMM_MAX_NR);
    plan->columns = parts_of(n, kernel->nr, widest);
    const int64_t wanted =
        ceil_div((int64_t)target->threads * BLOCKS_PER_THREAD, max_i64(n_runs, 1));
    if (target->threads > 1)
        plan->columns.count = max_i64(plan->columns.count, min_i64(wanted, panels));

    size_t packing = 0;
    const int64_t height = min_i64(PIECE_ROWS, c.rows * c.per_row);
    plan->thin = schedule_for(plan, min_i64(height, GEMM_THIN_ROWS), &packing);
    plan->tall = schedule_for(plan, height, &packing);
    plan->a_offset = (size_t)round_up((int64_t)packing, 64);
    plan->c_offset = plan->a_offset + (size_t)round_up(height * k * size, 64);
    return (Job){.run = run_grouped,
                 .params = plan,
                 .n_blocks = n_runs * plan->columns.count,
                 .scratch_bytes =
                     plan->c_offset + (size_t)(height * part_begin(plan->columns, 1) * size)};
}
