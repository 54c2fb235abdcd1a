#include "kernels/image/winograd.h"

#include <math.h>
#include <string.h>

/* A square of results needs a patch of SIDE x SIDE pixels, which becomes POINTS factors. */
enum { SQUARE = 2, SIDE = 4, POINTS = SIDE * SIDE, TAPS = 9, LANES = 4 };
enum { MIN_CHANNELS = 32, MIN_SQUARES = 12, BLOCK_SQUARES = 54, CHUNK_COLUMNS = 128 };

/* Each block transforms 16-bit weights anew, a piece at a time. So such blocks are larger. */
enum { PIECE_DEPTH = 512, PIECE_ELEMENTS = 8192, HALF_BLOCK_SQUARES = 144 };

/* Keeps the matrices of the points out of one another's cache sets. */
enum { POINT_GAP = 16 };

typedef float Quad __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));

bool winograd_suits(const Window *w, int64_t inputs, int64_t outputs) {
    if (w->rank != 2 || min_i64(inputs, outputs) < MIN_CHANNELS || inputs % LANES ||
        outputs % LANES)
        return false;
    for (const WindowAxis *a = w->axes; a < w->axes + 2; a++)
        if (a->kernel != 3 || a->stride != 1 || a->dilation != 1) return false;
    /* Even a single row, such as that beside a halo, takes fewer products than the direct sum. So
     * it uses the same form of the weights as the rest of its tile. */
    int64_t squares = ceil_div(w->axes[0].out, SQUARE) * ceil_div(w->axes[1].out, SQUARE);
    return squares >= MIN_SQUARES;
}

typedef struct {
    int64_t per_panel, per_point;
} WeightSizes;

static bool run_weights(const void *params, const Work *work) {
    const WeightSizes *s = params;
    const int64_t first = work->block * s->per_panel;
    gemm_kernel()->spread(GEMM_F32, (const float *)work->data[0] + TAPS * first, s->per_panel,
                          s->per_panel, (float *)work->data[1] + first, s->per_point);
    return true;
}

Job winograd_weights_job(Arena *a, int64_t inputs, int64_t outputs, Type *points) {
    const int64_t nr = gemm_kernel()->nr;
    const WeightSizes sizes = {inputs * nr, inputs * round_up(outputs, nr)};
    *points = (Type){.dtype = DTYPE_F32, .rank = 2, .dims = {POINTS, sizes.per_point}};
    return (Job){.run = run_weights,
                 .params = COPY_ARRAY(a, WeightSizes, &sizes, 1),
                 .n_blocks = ceil_div(outputs, nr)};
}

typedef struct {
    const GemmKernel *kernel;
    WindowAxis y, x;
    View image;
    int64_t inputs, outputs, squares_down, squares_across;
    Parts squares, columns, depths;
    int64_t piece_columns;
    DType weights;
    Activation activation;
    /* Scratch holds each point's patches, its products, its piece of the weights, and last a pixel
     * of zeros. */
    int64_t patches_per_point, products_per_point, weights_per_point;
} Winograd;

/* Of a square's first result. */
typedef struct {
    int64_t image, y, x;
} Place;

static Place place_of(const Winograd *p, int64_t square) {
    int64_t line = square / p->squares_across;
    return (Place){.image = line / p->squares_down,
                   .y = line % p->squares_down * SQUARE,
                   .x = square % p->squares_across * SQUARE};
}

/* The pixel at (y, x) from the corner of a patch; NULL in the padding. */
static const float *pixel_at(const Winograd *p, const float *image, Place at, int y, int x) {
    const int64_t *strides = p->image.strides;
    const int64_t row = at.y + y - p->y.before, column = at.x + x - p->x.before;
    if (row < 0 || row >= p->y.in || column < 0 || column >= p->x.in) return NULL;
    return image + at.image * strides[0] + row * strides[1] + column * strides[2];
}

/* Of 16-bit weights. */
static const uint16_t *tap_at(const Winograd *p, const Work *work, int64_t tap, int64_t input,
                              int64_t output) {
    const int64_t nr = p->kernel->nr;
    return (const uint16_t *)work->data[GEMM_B] +
           ((output / nr * TAPS + tap) * p->inputs + input) * nr + output % nr;
}

/* Of f32 weights, which were transformed at load. */
static const float *point_at(const Winograd *p, const Work *work, int64_t point, int64_t input,
                             int64_t output) {
    const int64_t nr = p->kernel->nr, panel = point * ceil_div(p->outputs, nr) + output / nr;
    return (const float *)work->data[GEMM_B] + (panel * p->inputs + input) * nr + output % nr;
}

/* Along each axis the outer taps are points, and the middle one is the difference of two. */
static float weight_of(const Winograd *p, const Work *work, int tap, int64_t input,
                       int64_t output) {
    if (p->weights != DTYPE_F32)
        return (float)element_as_double(p->weights, tap_at(p, work, tap, input, output), 0);
    static const int first[] = {0, 1, 3};
    const int y = tap / 3, x = tap % 3;
    float lines[2] = {0};
    for (int i = 0; i <= (y == 1); i++) {
        const int point = (first[y] + i) * SIDE + first[x];
        lines[i] = *point_at(p, work, point, input, output);
        if (x == 1) lines[i] -= *point_at(p, work, point + 1, input, output);
    }
    return lines[0] - lines[1];
}

static void transform_patch(const Winograd *p, const float *image, const float *zeros, Place at,
                            float *points) {
    const int64_t gap = p->patches_per_point, inputs = p->inputs;
    const float *pixels[SIDE][SIDE];
    for (int i = 0; i < POINTS; i++) {
        const float *pixel = pixel_at(p, image, at, i / SIDE, i % SIDE);
        pixels[i / SIDE][i % SIDE] = pixel ? pixel : zeros;
    }
    for (int64_t c = 0; c < inputs; c += LANES) {
        Quad half[SIDE][SIDE];
        for (int x = 0; x < SIDE; x++) {
            Quad d[SIDE];
            for (int y = 0; y < SIDE; y++) d[y] = *(const Quad *)(pixels[y][x] + c);
            half[0][x] = d[0] - d[2];
            half[1][x] = d[1] + d[2];
            half[2][x] = d[2] - d[1];
            half[3][x] = d[1] - d[3];
        }
        for (int64_t y = 0; y < SIDE; y++) {
            float *to = points + y * SIDE * gap + c;
            *(Quad *)to = half[y][0] - half[y][2];
            *(Quad *)(to + gap) = half[y][1] + half[y][2];
            *(Quad *)(to + 2 * gap) = half[y][2] - half[y][1];
            *(Quad *)(to + 3 * gap) = half[y][1] - half[y][3];
        }
    }
}

/* `result` is the square's first pixel. Those past the image's edge are left out. */
static void transform_square(const Winograd *p, const float *points, int64_t n, Place at,
                             float *result) {
    const int64_t gap = p->products_per_point, pixel = p->outputs, line = p->x.out * pixel;
    const int64_t height = min_i64(SQUARE, p->y.out - at.y),
                  width = min_i64(SQUARE, p->x.out - at.x);
    for (int64_t j = 0; j < n; j += LANES) {
        Quad half[SQUARE][SIDE];
        for (int64_t x = 0; x < SIDE; x++) {
            Quad m[SIDE];
            for (int64_t y = 0; y < SIDE; y++)
                m[y] = *(const Quad *)(points + (y * SIDE + x) * gap + j);
            half[0][x] = m[0] + m[1] + m[2];
            half[1][x] = m[1] - m[2] - m[3];
        }
        for (int64_t y = 0; y < SQUARE && y < height; y++) {
            float *to = result + y * line + j;
            *(Quad *)to = half[y][0] + half[y][1] + half[y][2];
            if (width > 1) *(Quad *)(to + pixel) = half[y][1] - half[y][2] - half[y][3];
        }
    }
}

/* The transform turns an infinite pixel into NaN, so each result that uses one is recomputed
 * directly. Only its terms that are not finite matter. */
static void mend_infinities(const Winograd *p, const Work *work, Place at, int64_t column,
                            int64_t n, float *result) {
    bool found = false;
    for (int tap = 0; tap < TAPS; tap++) {
        const float *pixel = pixel_at(p, work->data[GEMM_A], at, tap / 3, tap % 3);
        for (int64_t input = 0; pixel && input < p->inputs; input++) {
            if (isfinite(pixel[input])) continue;
            if (!found) memset(result, 0, (size_t)n * sizeof *result);
            found = true;
            bool settled = true;
            for (int64_t j = 0; j < n; j++) {
                if (isnan(result[j])) continue;
                result[j] += pixel[input] * weight_of(p, work, tap, input, column + j);
                settled = false;
            }
            if (settled) return;
        }
    }
}

/* A pixel that is not finite makes every channel of a result so; checking one is enough. */
static void mend_square(const Winograd *p, const Work *work, Place at, int64_t column, int64_t n,
                        float *square) {
    for (int64_t y = 0; y < SQUARE && at.y + y < p->y.out; y++)
        for (int64_t x = 0; x < SQUARE && at.x + x < p->x.out; x++) {
            float *result = square + (y * p->x.out + x) * p->outputs;
            if (!isfinite(*result))
                mend_infinities(p, work, (Place){.image = at.image, .y = at.y + y, .x = at.x + x},
                                column, n, result);
        }
}

static const float *optional_at(const Work *work, int operand, int64_t offset) {
    return work->data[operand] ? (const float *)work->data[operand] + offset : NULL;
}

/* The epilogue of `n` columns of some pixels in a line, from element `offset` of the result on. */
static void finish_pixels(const Winograd *p, const Work *work, int64_t offset, int64_t n_pixels,
                          int64_t n) {
    const Activation *f = &p->activation;
    const int64_t column = offset % p->outputs;
    gemm_apply_epilogue(
        p->kernel,
        &(GemmProduct){{.m = n_pixels,
                        .n = n,
                        .c = (float *)work->data[GEMM_C] + offset,
                        .c_row = p->outputs,
                        .epilogue = {.scale = optional_at(work, GEMM_SCALE, column),
                                     .bias = optional_at(work, GEMM_BIAS, column),
                                     .residual = optional_at(work, GEMM_RESIDUAL, offset),
                                     .residual_row = p->outputs,
                                     .clamp = f->clamp,
                                     .low = f->low,
                                     .high = f->high}},
                       .activation = f->function});
}

/* Turns the products of `count` squares into results, one line of squares at a time. */
static void write_results(const Winograd *p, const Work *work, const float *products, int64_t first,
                          int64_t count, int64_t column, int64_t n) {
    for (int64_t done = 0; done < count;) {
        const Place start = place_of(p, first + done);
        const int64_t offset =
            ((start.image * p->y.out + start.y) * p->x.out + start.x) * p->outputs + column;
        Place at = start;
        for (; done < count && at.x < p->x.out; done++, at.x += SQUARE) {
            float *square = (float *)work->data[GEMM_C] + offset + (at.x - start.x) * p->outputs;
            transform_square(p, products + done * n, n, at, square);
            mend_square(p, work, at, column, n, square);
        }
        for (int64_t y = 0; y < SQUARE && start.y + y < p->y.out; y++)
            finish_pixels(p, work, offset + y * p->x.out * p->outputs,
                          min_i64(at.x, p->x.out) - start.x, n);
    }
}

/* `t` describes the first point's product; this moves its A and C to another's. */
static void multiply_point(const Winograd *p, GemmTile t, int point, const void *b,
                           const void *next) {
    t.a = (const float *)t.a + point * p->patches_per_point;
    t.c = (float *)t.c + point * p->products_per_point;
    t.b = b;
    t.b_step = p->kernel->nr;
    t.b_panel = p->kernel->nr * t.k;
    t.prefetch.b = next;
    p->kernel->multiply(&t);
}

/* `t` has the patches and the products of the columns from `output` on. */
static void multiply_by_points(const Winograd *p, const Work *work, GemmTile t, int64_t output) {
    t.prefetch.step = p->kernel->nr;
    t.prefetch.panel = t.prefetch.step * t.k;
    const float *after = output + t.n < p->outputs ? point_at(p, work, 0, 0, output + t.n) : NULL;
    for (int point = 0; point < POINTS; point++)
        multiply_point(p, t, point, point_at(p, work, point, 0, output),
                       point + 1 < POINTS ? point_at(p, work, point + 1, 0, output) : after);
}

/* The same with one piece of 16-bit weights, whose points go to the start of scratch. Meanwhile
 * the taps of the next piece are fetched. */
static void multiply_by_piece(const Winograd *p, const Work *work, GemmTile t, int64_t input,
                              int64_t output) {
    const int64_t nr = p->kernel->nr, k = p->inputs;
    float *points = work->scratch;
    for (int64_t j = 0; j < t.n; j += nr)
        p->kernel->spread(gemm_format_of(p->weights), tap_at(p, work, 0, input, output + j), k * nr,
                          t.k * nr, points + j * t.k, p->weights_per_point);
    const int64_t next_input = (input + t.k) % k, next_output = next_input ? output : output + t.n;
    t.prefetch.step = nr / 2;
    t.prefetch.panel = t.prefetch.step * TAPS * k;
    for (int point = 0; point < POINTS; point++) {
        bool fetches = point < TAPS && next_output < p->outputs;
        multiply_point(p, t, point, points + point * p->weights_per_point,
                       fetches ? tap_at(p, work, point, next_input, next_output) : NULL);
    }
}

static void multiply_by_taps(const Winograd *p, const Work *work, GemmTile t, int64_t output) {
    for (int64_t j = 0; j < t.n; j += p->piece_columns)
        for (int64_t depth = 0; depth < p->depths.count; depth++) {
            const int64_t input = part_begin(p->depths, depth);
            GemmTile piece = t;
            piece.n = min_i64(p->piece_columns, t.n - j);
            piece.k = part_begin(p->depths, depth + 1) - input;
            piece.a = (const float *)piece.a + input;
            piece.c = (float *)piece.c + j;
            piece.accumulate = depth > 0;
            multiply_by_piece(p, work, piece, input, output + j);
        }
}

static bool run_winograd(const void *params, const Work *work) {
    const Winograd *p = params;
    const int64_t down = work->block / p->columns.count, across = work->block % p->columns.count;
    const int64_t first = part_begin(p->squares, down),
                  count = part_begin(p->squares, down + 1) - first;
    const int64_t k = p->inputs;
    float *patches = (float *)work->scratch + POINTS * p->weights_per_point;
    float *products = patches + POINTS * p->patches_per_point;
    float *zeros = memset(products + POINTS * p->products_per_point, 0, (size_t)k * sizeof(float));
    for (int64_t i = 0; i < count; i++)
        transform_patch(p, work->data[GEMM_A], zeros, place_of(p, first + i), patches + i * k);

    const int64_t end = part_begin(p->columns, across + 1);
    for (int64_t column = part_begin(p->columns, across); column < end; column += p->columns.unit) {
        const int64_t n = min_i64(p->columns.unit, end - column);
        const GemmTile t = {.m = count,
                            .n = n,
                            .k = k,
                            .a = patches,
                            .a_row = k,
                            .a_step = 1,
                            .c = products,
                            .c_row = n};
        (p->weights == DTYPE_F32 ? multiply_by_points : multiply_by_taps)(p, work, t, column);
        write_results(p, work, products, first, count, column, n);
    }
    return true;
}

Job winograd_job(Arena *a, const Target *target, const Window *w, const View *image, DType weights,
                 int64_t outputs, Activation activation) {
    enum { BLOCKS_PER_THREAD = 4 };
    Winograd *p = NEW(a, Winograd);
    *p = (Winograd){.kernel = gemm_kernel(),
                    .y = w->axes[0],
                    .x = w->axes[1],
                    .image = *image,
                    .inputs = image->type.dims[3],
                    .outputs = outputs,
                    .squares_down = ceil_div(w->axes[0].out, SQUARE),
                    .squares_across = ceil_div(w->axes[1].out, SQUARE),
                    .weights = weights,
                    .activation = activation};
    int64_t n_squares = image->type.dims[0] * p->squares_down * p->squares_across;
    int64_t largest = weights == DTYPE_F32 ? BLOCK_SQUARES : HALF_BLOCK_SQUARES;
    p->squares =
        parts_of(n_squares, GEMM_MR,
                 max_i64(BLOCK_SQUARES, min_i64(largest, n_squares / target->threads + GEMM_MR)));
    /* Each block of columns transforms its patches again, so there are no more than is needed. */
    int64_t wanted = target->threads > 1 ? (int64_t)target->threads * BLOCKS_PER_THREAD : 1;
    int64_t chunks = ceil_div(outputs, CHUNK_COLUMNS);
    p->columns = (Parts){.size = outputs,
                         .unit = CHUNK_COLUMNS,
                         .count = min_i64(chunks, ceil_div(wanted, p->squares.count))};
    int64_t most = part_begin(p->squares, 1);
    p->patches_per_point = most * p->inputs + POINT_GAP;
    p->products_per_point = most * min_i64(outputs, CHUNK_COLUMNS) + POINT_GAP;
    p->depths = parts_of(p->inputs, LANES, PIECE_DEPTH);
    int64_t deepest = part_begin(p->depths, 1), nr = p->kernel->nr;
    p->piece_columns = max_i64(1, PIECE_ELEMENTS / deepest / nr) * nr;
    if (weights != DTYPE_F32) p->weights_per_point = deepest * p->piece_columns + POINT_GAP;
    int64_t floats =
        POINTS * (p->patches_per_point + p->products_per_point + p->weights_per_point) + p->inputs;
    return (Job){.run = run_winograd,
                 .params = p,
                 .n_blocks = p->squares.count * p->columns.count,
                 .scratch_bytes = (size_t)floats * sizeof(float)};
}
