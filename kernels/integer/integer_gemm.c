/* A block is some rows times some panels. Each panel is cut along its depth into chunks that stay
 * in the L1 cache while all the rows pass, and the chunk after it is fetched meanwhile. */
#include "kernels/integer/integer_gemm.h"

#include <string.h>

#include "kernels/cpu.h"

/* In multiplications: the least that is worth a thread, a block that keeps its own costs small, and
 * one that takes a millisecond or two. */
#define MIN_BLOCK_WORK 4e5
#define FAIR_BLOCK_WORK 1.6e7
#define MAX_BLOCK_WORK 2e8

/* BLOCK_ROWS is a multiple of every kernel's `mr`. */
enum { FEWEST_ROWS = 30, BLOCK_ROWS = 288, BLOCKS_PER_THREAD = 4 };

typedef struct {
    const Stretch *stretches;
    int64_t n_stretches, steps;
} Chunk;

typedef struct {
    const IntegerKernel *kernel;
    DType a_type, b_type, c_type;
    bool depthwise;
    Activation activation;
    int64_t k, c_row, code_bytes;
    IntegerPacking packing;
    View a_rows, a_batch, b_batch, c_batch;
    VEC(Chunk) chunks;
    Parts matrices, rows, columns;
} Plan;

/* A thread's scratch memory. */
typedef struct {
    int32_t sums[BLOCK_ROWS * INTEGER_MAX_NR];
    int32_t row_sums[BLOCK_ROWS * INTEGER_MAX_NR]; /* By tile, as IntegerEpilogue has them. */
    int32_t offsets[INTEGER_MAX_NR], b_zeros[INTEGER_MAX_NR];
    float scale[INTEGER_MAX_NR], bias[INTEGER_MAX_NR];
    int64_t rows[BLOCK_ROWS];
} Scratch;

/* One matrix's part of a block. */
typedef struct {
    const Plan *plan;
    void *const *data;
    Scratch *scratch;
    int64_t m;
    const char *a;
    const int8_t *b;
    int64_t c, channel; /* Of its first row and the matrix's first column. */
    bool has_row_sums;
} Block;

/* What staging and packing have added to a side's bytes, its zero point gets too. */
static int32_t shifted_zero(DType given, const void *zero, bool to_signed) {
    return (zero ? byte_value(given, zero) : 0) + 128 * ((given == DTYPE_I8) - to_signed);
}

static void copy_or_fill(float *to, const float *from, int64_t first, int n, float otherwise) {
    for (int j = 0; j < INTEGER_MAX_NR; j++) to[j] = otherwise;
    if (from) memcpy(to, from + first, (size_t)n * sizeof *to);
}

/* Fills the arrays by column, and returns whether B has zero points there. */
static bool prepare_columns(const Block *x, int64_t column, int n) {
    const Plan *p = x->plan;
    Scratch *s = x->scratch;
    const int64_t first = x->channel + column;
    const uint32_t a_zero =
        shifted_zero(p->a_type, x->data[INTEGER_A_ZERO], p->kernel->signed_codes);
    const uint32_t *column_sums = (const uint32_t *)x->b + column, *given = x->data[INTEGER_OFFSET];
    const uint8_t *b_zeros = x->data[INTEGER_B_ZERO];
    int32_t any = 0;
    for (int j = 0; j < n; j++) {
        any |= s->b_zeros[j] = shifted_zero(p->b_type, b_zeros ? b_zeros + first + j : NULL, true);
        uint32_t centred = column_sums[j] - (uint32_t)p->k * (uint32_t)s->b_zeros[j];
        s->offsets[j] = (int32_t)((given ? given[first + j] : 0) - a_zero * centred);
    }
    copy_or_fill(s->scale, x->data[GEMM_SCALE], first, n, 1);
    copy_or_fill(s->bias, x->data[GEMM_BIAS], first, n, -0.0F);
    return any != 0;
}

static IntegerTile tile_at(const Block *x, int64_t column) {
    return (IntegerTile){.a = x->a + (x->plan->depthwise ? column * x->plan->code_bytes : 0),
                         .depthwise = x->plan->depthwise,
                         .prefetch = x->b};
}

static void use_chunk(IntegerTile *t, const Plan *p, int c) {
    t->stretches = p->chunks.at[c].stretches;
    t->n_stretches = p->chunks.at[c].n_stretches;
    t->accumulate = c > 0;
}

static void use_rows(IntegerTile *t, const Block *x, int64_t first) {
    t->m = (int)min_i64(x->plan->kernel->mr, x->m - first);
    t->rows = x->scratch->rows + first;
}

/* Multiplies the rows by the panel of ones. */
static void sum_rows(const Block *x, int64_t column, int n) {
    const Plan *p = x->plan;
    const IntegerKernel *kernel = p->kernel;
    for (int j = 0; j < (p->depthwise ? n : 1); j += kernel->lanes) {
        IntegerTile t = tile_at(x, column + j);
        t.vectors = 1;
        t.b = x->b + p->packing.ones;
        for (int c = 0; c < p->chunks.n; c++) {
            use_chunk(&t, p, c);
            for (int64_t i = 0; i < x->m; i += kernel->mr) {
                use_rows(&t, x, i);
                t.sums = x->scratch->row_sums + i * INTEGER_MAX_NR + j * kernel->mr;
                kernel->multiply(&t);
            }
            t.b += p->chunks.at[c].steps * kernel->lanes * kernel->group;
        }
    }
}

static void finish_tile(const Block *x, IntegerEpilogue *e, const IntegerTile *t, int64_t row,
                        int64_t column) {
    const int64_t at = x->c + row * e->c_row + column;
    e->m = t->m;
    e->sums = t->sums;
    e->row_sums = x->scratch->row_sums + row * INTEGER_MAX_NR;
    if (x->data[GEMM_RESIDUAL]) e->residual = (const float *)x->data[GEMM_RESIDUAL] + at;
    e->c = (char *)x->data[INTEGER_C] + at * dtype_size(e->dtype);
    x->plan->kernel->finish(e);
}

static void multiply_panel(Block *x, IntegerEpilogue *e, int64_t column) {
    const Plan *p = x->plan;
    const IntegerKernel *kernel = p->kernel;
    e->b_zeros = prepare_columns(x, column, e->n) ? x->scratch->b_zeros : NULL;
    if (e->b_zeros && !x->has_row_sums) {
        sum_rows(x, column, e->n);
        x->has_row_sums = !p->depthwise;
    }
    IntegerTile t = tile_at(x, column);
    t.vectors = (int)ceil_div(e->n, kernel->lanes);
    t.b = x->b + p->packing.panels + column * p->packing.steps * kernel->group;
    const int64_t width = t.vectors * kernel->lanes;
    for (int c = 0; c < p->chunks.n; c++) {
        const Chunk *chunk = &p->chunks.at[c];
        const int8_t *next = t.b + chunk->steps * width * kernel->group;
        const int64_t ahead = min_i64(next - t.b, x->b + p->packing.ones - next);
        use_chunk(&t, p, c);
        t.prefetch_step = ahead / max_i64(1, chunk->steps * ceil_div(x->m, kernel->mr));
        t.prefetch = next;
        for (int64_t i = 0; i < x->m; i += kernel->mr) {
            use_rows(&t, x, i);
            t.sums = x->scratch->sums + (p->chunks.n > 1 ? i * width : 0);
            kernel->multiply(&t);
            t.prefetch += chunk->steps * t.prefetch_step;
            if (c == p->chunks.n - 1) finish_tile(x, e, &t, i, column);
        }
        t.b = next;
    }
}

static IntegerEpilogue epilogue_of(const Plan *p, const Work *w) {
    const Scratch *s = w->scratch;
    IntegerEpilogue e = {.offsets = s->offsets,
                         .row_sums_step = p->depthwise ? p->kernel->mr : 0,
                         .dtype = p->c_type,
                         .scale = s->scale,
                         .bias = s->bias,
                         .clamp = p->activation.clamp,
                         .low = (float)p->activation.low,
                         .high = (float)p->activation.high,
                         .function = p->activation.function,
                         .c_row = p->c_row};
    if (w->data[INTEGER_C_SCALE])
        e.quantiser = quantiser_of(*(const float *)w->data[INTEGER_C_SCALE], e.dtype,
                                   w->data[INTEGER_C_ZERO]);
    return e;
}

static bool run_product(const void *params, const Work *w) {
    const Plan *p = params;
    const int64_t across = w->block % p->columns.count, rest = w->block / p->columns.count;
    const int64_t down = rest % p->rows.count, group = rest / p->rows.count;
    const int64_t row = part_begin(p->rows, down), end = part_begin(p->columns, across + 1);
    Block x = {.plan = p,
               .data = w->data,
               .scratch = w->scratch,
               .m = part_begin(p->rows, down + 1) - row};
    list_offsets(&p->a_rows, row, x.m, x.scratch->rows);
    IntegerEpilogue e = epilogue_of(p, w);
    if (p->kernel->enter) p->kernel->enter();
    for (int64_t i = part_begin(p->matrices, group); i < part_begin(p->matrices, group + 1); i++) {
        const int rank = p->c_batch.type.rank;
        x.a = (const char *)w->data[GEMM_A] + view_offset_of(&p->a_batch, rank, i);
        x.b = (const int8_t *)w->data[GEMM_B] + view_offset_of(&p->b_batch, rank, i);
        x.c = view_offset_of(&p->c_batch, rank, i) + row * p->c_row;
        x.channel = x.c % p->c_row;
        x.has_row_sums = false;
        for (int64_t column = part_begin(p->columns, across); column < end; column += e.n) {
            e.n = (int)min_i64(p->kernel->nr, end - column);
            multiply_panel(&x, &e, column);
        }
    }
    if (p->kernel->leave) p->kernel->leave();
    return true;
}

/* ---- Planning */

/* Long runs are cut evenly, and short ones are taken together. There is at least one chunk. */
static void cut_depth(Arena *a, Plan *p, const View *depth, int64_t run) {
    const IntegerKernel *kernel = p->kernel;
    const int64_t step_bytes =
        min_i64(kernel->nr, p->packing.width) * kernel->group + kernel->mr * STEP_BYTES;
    const int64_t limit = min_i64(INTEGER_MAX_STEPS, cpu()->l1_bytes * 7 / 8 / step_bytes);
    const int64_t n_runs = p->k ? p->k / run : 0;
    const Parts parts =
        parts_of(p->k ? ceil_div(run, kernel->group) : 1, kernel->steps_at_once, limit);
    Stretch *next = NEW_ARRAY(a, Stretch, n_runs * parts.count + 1);
    Chunk chunk = {.stretches = next};
    for (int64_t r = 0; r < n_runs; r++)
        for (int64_t part = 0; part < parts.count; part++, next++) {
            int64_t first = part_begin(parts, part);
            next->offset = view_offset_of(depth, depth->type.rank, r * run) * p->code_bytes +
                           first * STEP_BYTES;
            next->steps = part_begin(parts, part + 1) - first;
            if (chunk.steps + next->steps > limit) {
                PUSH(a, &p->chunks, chunk);
                chunk = (Chunk){.stretches = next};
            }
            chunk.steps += next->steps;
            chunk.n_stretches++;
        }
    PUSH(a, &p->chunks, chunk);
}

static int64_t count_blocks(const Plan *p) {
    return p->matrices.count * p->rows.count * p->columns.count;
}

/* The ops before and after are cut by rows, so blocks of rows keep more in their cores' caches.
 * But each reads all of B, which takes enough rows to hide. */
static bool add_blocks(Plan *p) {
    const bool wide = p->rows.size / (p->rows.count + 1) < FEWEST_ROWS;
    Parts *order[] = {&p->matrices, wide ? &p->columns : &p->rows, wide ? &p->rows : &p->columns};
    for (int i = 0; i < COUNT_OF(order); i++) {
        if (!parts_can_grow(*order[i])) continue;
        order[i]->count++;
        return true;
    }
    return false;
}

static void cut_blocks(Plan *p, int64_t m, int64_t n, int threads) {
    const int64_t n_matrices = type_elements(&p->c_batch.type);
    /* An element's epilogue costs as much as some more depth; with few rows the time goes into
     * reading B, as if there were more. */
    const double per_element = (double)(p->packing.steps * p->kernel->group + 64);
    const double per_matrix = per_element * (double)max_i64(m, 16) * (double)p->packing.width;
    p->rows = parts_of(m, p->kernel->mr, BLOCK_ROWS);
    const double per_column = per_element * (double)max_i64(16, part_begin(p->rows, 1));
    p->columns = parts_of(n, p->kernel->nr, (int64_t)(MAX_BLOCK_WORK / per_column));
    p->matrices = parts_of(n_matrices, 1, (int64_t)(FAIR_BLOCK_WORK / per_matrix));
    const double each = per_matrix * (double)n_matrices / threads;
    if (threads == 1 || each < MIN_BLOCK_WORK) return;
    const int64_t plenty = threads * (int64_t)BLOCKS_PER_THREAD;
    const int64_t wanted = min_i64(plenty, threads * max_i64(1, (int64_t)(each / FAIR_BLOCK_WORK)));
    while (count_blocks(p) < wanted || (count_blocks(p) % threads && count_blocks(p) < 4 * plenty))
        if (!add_blocks(p)) break;
}

static View in_bytes(View v, int64_t size) {
    for (int i = 0; i < v.type.rank; i++) v.strides[i] *= size;
    return v;
}

static View batch_of(const Gemm *g, int operand) {
    View batch = {.type = g->batch};
    memcpy(batch.strides, g->batch_strides[operand], sizeof batch.strides);
    return batch;
}

Job integer_gemm_job(Arena *a, const Target *target, const IntegerGemm *given) {
    const Gemm *g = given->gemm;
    const int64_t code_bytes = STEP_BYTES / given->kernel->group;
    Plan *p = NEW(a, Plan);
    *p = (Plan){.kernel = given->kernel,
                .a_type = given->a_type,
                .b_type = given->b_type,
                .c_type = given->c_type,
                .depthwise = g->depthwise,
                .activation = g->activation,
                .k = type_elements(&g->a_depth.type),
                .c_row = g->c_row,
                .code_bytes = code_bytes,
                .a_rows = in_bytes(g->a_rows, code_bytes),
                .a_batch = in_bytes(batch_of(g, GEMM_A), code_bytes),
                .b_batch = batch_of(g, GEMM_B),
                .c_batch = batch_of(g, GEMM_C)};
    views_coalesce(&p->a_rows, 1);
    p->packing = integer_packing(p->kernel, p->k, given->run, g->n);
    cut_depth(a, p, &g->a_depth, given->run);
    cut_blocks(p, type_elements(&g->a_rows.type), g->n, target->threads);
    return (Job){.run = run_product,
                 .params = p,
                 .n_blocks = count_blocks(p),
                 .scratch_bytes = sizeof(Scratch)};
}
