#include "kernels/winograd.h"

#include <string.h>

/* A square of results needs a patch of SIDE x SIDE pixels, which becomes POINTS factors. */
enum { SQUARE = 2, SIDE = 4, POINTS = SIDE * SIDE, LANES = 4 };
enum { MIN_CHANNELS = 32, MIN_SQUARES = 12, BLOCK_SQUARES = 48, CHUNK_COLUMNS = 128 };

/* Keeps the matrices of the points out of one another's cache sets. */
enum { POINT_GAP = 16 };

typedef float Quad __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));

bool winograd_suits(const Window *w, int64_t inputs, int64_t outputs) {
    if (w->rank != 2 || min_i64(inputs, outputs) < MIN_CHANNELS || inputs % LANES ||
        outputs % LANES)
        return false;
    for (const WindowAxis *a = w->axes; a < w->axes + 2; a++)
        if (a->kernel != 3 || a->stride != 1 || a->dilation != 1 || a->out < SIDE) return false;
    return ceil_div(w->axes[0].out, SQUARE) * ceil_div(w->axes[1].out, SQUARE) >= MIN_SQUARES;
}

static void spread_taps(float first, float middle, float last, float *out, int64_t stride) {
    out[0] = first;
    out[stride] = (first + last + middle) / 2;
    out[2 * stride] = (first + last - middle) / 2;
    out[3 * stride] = last;
}

/* One block is one panel of every point's matrix. */
static bool run_weights(const void *params, const Work *work) {
    const View *w = params;
    const int64_t nr = gemm_kernel()->nr, outputs = w->type.dims[0], inputs = w->type.dims[1];
    const int64_t per_point = round_up(outputs, nr) * inputs, down = w->strides[2];
    for (int64_t input = 0; input < inputs; input++) {
        float points[POINTS * GEMM_MAX_NR] = {0};
        for (int64_t j = 0, output = work->block * nr; j < nr && output < outputs; j++, output++) {
            const float *taps =
                (const float *)work->data[0] + output * w->strides[0] + input * w->strides[1];
            float half[SIDE * 3];
            for (int x = 0; x < 3; x++) {
                const float *top = taps + x * w->strides[3];
                spread_taps(top[0], top[down], top[2 * down], half + x, 3);
            }
            for (int64_t y = 0; y < SIDE; y++)
                spread_taps(half[3 * y], half[3 * y + 1], half[3 * y + 2],
                            points + y * SIDE * GEMM_MAX_NR + j, GEMM_MAX_NR);
        }
        float *to = (float *)work->data[1] + (work->block * inputs + input) * nr;
        for (int64_t point = 0; point < POINTS; point++)
            memcpy(to + point * per_point, points + point * GEMM_MAX_NR,
                   (size_t)nr * sizeof(float));
    }
    return true;
}

Job winograd_weights_job(Arena *a, const View *weights, Type *packed) {
    const int64_t *dims = weights->type.dims, nr = gemm_kernel()->nr;
    *packed = (Type){DTYPE_F32, 2, {POINTS, round_up(dims[0], nr) * dims[1]}};
    return (Job){run_weights, COPY_ARRAY(a, View, weights, 1), ceil_div(dims[0], nr)};
}

typedef struct {
    const GemmKernel *kernel;
    WindowAxis y, x;
    View image;
    int64_t inputs, outputs, squares_down, squares_across;
    Parts squares, columns;
    Activation activation;
    /* Scratch holds each point's patches, then each point's products, then a pixel of zeros. */
    int64_t patches_per_point, products_per_point;
} Winograd;

/* Of a square's first result. */
typedef struct {
    int64_t image, y, x;
} Place;

static Place place_of(const Winograd *p, int64_t square) {
    int64_t line = square / p->squares_across;
    return (Place){line / p->squares_down, line % p->squares_down * SQUARE,
                   square % p->squares_across * SQUARE};
}

static void transform_patch(const Winograd *p, const float *image, const float *zeros, Place at,
                            float *points) {
    const int64_t *strides = p->image.strides, gap = p->patches_per_point, inputs = p->inputs;
    const float *pixels[SIDE][SIDE];
    for (int i = 0; i < POINTS; i++) {
        int64_t y = at.y + i / SIDE - p->y.before, x = at.x + i % SIDE - p->x.before;
        bool inside = y >= 0 && y < p->y.in && x >= 0 && x < p->x.in;
        pixels[i / SIDE][i % SIDE] =
            inside ? image + at.image * strides[0] + y * strides[1] + x * strides[2] : zeros;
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

static const float *optional_at(const Work *work, int operand, int64_t offset) {
    return work->data[operand] ? (const float *)work->data[operand] + offset : NULL;
}

/* The epilogue of `n` columns of some pixels in a line, from element `offset` of the result on. */
static void finish_pixels(const Winograd *p, const Work *work, int64_t offset, int64_t n_pixels,
                          int64_t n) {
    const Activation *f = &p->activation;
    const int64_t column = offset % p->outputs;
    gemm_finish(p->kernel, &(GemmProduct){{n_pixels, n, .c = (float *)work->data[GEMM_C] + offset,
                                           .c_row = p->outputs,
                                           .finish = {optional_at(work, GEMM_SCALE, column),
                                                      optional_at(work, GEMM_BIAS, column),
                                                      optional_at(work, GEMM_RESIDUAL, offset),
                                                      p->outputs, f->clamp, f->low, f->high}},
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
        for (; done < count && at.x < p->x.out; done++, at.x += SQUARE)
            transform_square(p, products + done * n, n, at,
                             (float *)work->data[GEMM_C] + offset + (at.x - start.x) * p->outputs);
        for (int64_t y = 0; y < SQUARE && start.y + y < p->y.out; y++)
            finish_pixels(p, work, offset + y * p->x.out * p->outputs,
                          min_i64(at.x, p->x.out) - start.x, n);
    }
}

static bool run_winograd(const void *params, const Work *work) {
    const Winograd *p = params;
    const int64_t down = work->block / p->columns.count, across = work->block % p->columns.count;
    const int64_t first = part_begin(p->squares, down),
                  count = part_begin(p->squares, down + 1) - first;
    const int64_t k = p->inputs, nr = p->kernel->nr, per_point = round_up(p->outputs, nr) * k;
    float *patches = work->scratch, *products = patches + POINTS * p->patches_per_point;
    float *zeros = memset(products + POINTS * p->products_per_point, 0, (size_t)k * sizeof(float));
    for (int64_t i = 0; i < count; i++)
        transform_patch(p, work->data[GEMM_A], zeros, place_of(p, first + i), patches + i * k);

    const int64_t end = part_begin(p->columns, across + 1);
    for (int64_t column = part_begin(p->columns, across); column < end; column += p->columns.unit) {
        const int64_t n = min_i64(p->columns.unit, end - column);
        const float *weights = (const float *)work->data[GEMM_B] + column * k;
        for (int point = 0; point < POINTS; point++) {
            const float *b = weights + point * per_point;
            const float *next = point + 1 < POINTS ? b + per_point
                                : column + n < end ? weights + n * k
                                                   : NULL;
            p->kernel->multiply(&(GemmTile){count, n, k, patches + point * p->patches_per_point, k,
                                            1, .b = b, nr, nr * k, .next = next, nr, nr * k,
                                            products + point * p->products_per_point, n});
        }
        write_results(p, work, products, first, count, column, n);
    }
    return true;
}

Job winograd_job(Arena *a, const Target *target, const Window *w, const View *image,
                 int64_t outputs, Activation activation) {
    enum { BLOCKS_PER_THREAD = 4 };
    Winograd *p = NEW(a, Winograd);
    *p = (Winograd){gemm_kernel(),
                    w->axes[0],
                    w->axes[1],
                    *image,
                    image->type.dims[3],
                    outputs,
                    ceil_div(w->axes[0].out, SQUARE),
                    ceil_div(w->axes[1].out, SQUARE),
                    .activation = activation};
    int64_t n_squares = image->type.dims[0] * p->squares_down * p->squares_across;
    p->squares = parts_of(n_squares, GEMM_MR, BLOCK_SQUARES);
    /* Each block of columns transforms its patches again, so there are no more than is needed. */
    int64_t wanted = target->threads > 1 ? (int64_t)target->threads * BLOCKS_PER_THREAD : 1;
    int64_t chunks = ceil_div(outputs, CHUNK_COLUMNS);
    p->columns =
        (Parts){outputs, CHUNK_COLUMNS, min_i64(chunks, ceil_div(wanted, p->squares.count))};
    int64_t most = part_begin(p->squares, 1);
    p->patches_per_point = most * p->inputs + POINT_GAP;
    p->products_per_point = most * min_i64(outputs, CHUNK_COLUMNS) + POINT_GAP;
    int64_t floats = POINTS * (p->patches_per_point + p->products_per_point) + p->inputs;
    return (Job){run_winograd, p, p->squares.count * p->columns.count,
                 (size_t)floats * sizeof(float)};
}
