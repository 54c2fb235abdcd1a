/* The VNNI kernel, with AMX's tiles for the products that fill enough of them.
 *
 * A tile of A wants rows at one stride, and 16 steps of each. So the rows' stretches are first
 * copied end to end. Zeros follow, which cancel what the last tile of B reads beyond its steps. */
#include "kernels/integer/integer_kernel.h"

#if defined(__x86_64__)

#include <immintrin.h>
#include <pthread.h>

#include "base/arena.h"
#include "kernels/simd/tiles.h"

enum { SIDE = 16, LINE = SIDE * STEP_BYTES, ROWS = 2 * SIDE, FEWEST_ROWS = 5, FEWEST_STEPS = 8 };

static _Thread_local TileShapes shapes_before;

static void enter(void) { tiles_enter(&shapes_before); }
static void leave(void) { tiles_leave(&shapes_before); }

static void copy_rows(const IntegerTile *t, char *to, int64_t pitch) {
    for (int i = 0; i < t->m; i++, to += pitch) {
        char *next = to;
        for (const Stretch *s = t->stretches; s < t->stretches + t->n_stretches; s++) {
            const char *from = t->a + t->rows[i] + s->offset;
            int64_t left = s->steps;
            for (; left >= SIDE; left -= SIDE, from += LINE, next += LINE)
                _mm512_storeu_si512(next, _mm512_loadu_si512(from));
            if (left) _mm512_storeu_si512(next, _mm512_maskz_loadu_epi32((1U << left) - 1, from));
            next += left * STEP_BYTES;
        }
        _mm512_storeu_si512(next, _mm512_setzero_si512());
    }
}

/* Tiles 0 to 3 hold sums, 4 and 5 rows of A, and 6 and 7 vectors of B, from `vector` on. */
static inline __attribute__((always_inline)) void multiply_tiles(const IntegerTile *t,
                                                                 const char *a, int64_t pitch,
                                                                 int64_t steps, int vector,
                                                                 const bool tall, const bool wide) {
    const int64_t row = t->vectors * LINE, share = t->prefetch_step * SIDE;
    char *sums = (char *)t->sums + vector * LINE;
    if (t->accumulate) {
        _tile_loadd(0, sums, row);
        if (wide) _tile_loadd(1, sums + LINE, row);
        if (tall) _tile_loadd(2, sums + SIDE * row, row);
        if (tall && wide) _tile_loadd(3, sums + SIDE * row + LINE, row);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    for (int64_t step = 0; step < steps; step += SIDE, a += LINE) {
        const int8_t *b = t->b + step * row + vector * LINE;
        _tile_loadd(4, a, pitch);
        _tile_loadd(6, b, row);
        _tile_dpbusd(0, 4, 6);
        if (wide) _tile_loadd(7, b + LINE, row);
        if (wide) _tile_dpbusd(1, 4, 7);
        if (tall) _tile_loadd(5, a + SIDE * pitch, pitch);
        if (tall) _tile_dpbusd(2, 5, 6);
        if (tall && wide) _tile_dpbusd(3, 5, 7);
        /* Each pair of vectors fetches every other line. */
        for (int64_t at = vector / 2 * LINE; step + SIDE <= steps && at < share; at += 2 * LINE)
            __builtin_prefetch(t->prefetch + step * t->prefetch_step + at, 0, 2);
    }
    _tile_stored(0, sums, row);
    if (wide) _tile_stored(1, sums + LINE, row);
    if (tall) _tile_stored(2, sums + SIDE * row, row);
    if (tall && wide) _tile_stored(3, sums + SIDE * row + LINE, row);
}

static void multiply_by_vnni(const IntegerTile *t, int64_t steps) {
    const IntegerKernel *vnni = integer_kernel_avx512vnni();
    IntegerTile part = *t;
    part.prefetch_step /= ceil_div(t->m, vnni->mr);
    for (int i = 0; i < t->m; i += vnni->mr, part.prefetch += steps * part.prefetch_step) {
        part.m = (int)min_i64(vnni->mr, t->m - i);
        part.rows = t->rows + i;
        part.sums = t->sums + i * t->vectors * SIDE;
        vnni->multiply(&part);
    }
}

static void multiply(const IntegerTile *t) {
    _Alignas(LINE) char a[ROWS * (INTEGER_MAX_STEPS * STEP_BYTES + LINE)];
    int64_t steps = 0;
    for (int64_t i = 0; i < t->n_stretches; i++) steps += t->stretches[i].steps;
    if (t->depthwise || t->m < FEWEST_ROWS || steps < FEWEST_STEPS) {
        multiply_by_vnni(t, steps);
        return;
    }
    const int64_t pitch = round_up(steps * STEP_BYTES, LINE) + LINE;
    copy_rows(t, a, pitch);
    __asm__ volatile("" : : "r"(a) : "memory"); /* GCC does not know what tiles read and write. */
    for (int vector = 0; vector < t->vectors; vector += 2) {
        const bool wide = vector + 1 < t->vectors;
        if (t->m > SIDE && wide)
            multiply_tiles(t, a, pitch, steps, vector, true, true);
        else
            multiply_tiles(t, a, pitch, steps, vector, t->m > SIDE, wide);
    }
    __asm__ volatile("" : : "r"(a) : "memory");
}

static IntegerKernel this_kernel;

static void describe(void) {
    this_kernel = *integer_kernel_avx512vnni();
    this_kernel.mr = ROWS;
    this_kernel.steps_at_once = SIDE;
    this_kernel.enter = enter;
    this_kernel.leave = leave;
    this_kernel.multiply = multiply;
}

const IntegerKernel *integer_kernel_amx(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, describe);
    return &this_kernel;
}

#else

const IntegerKernel *integer_kernel_amx(void) { return NULL; }

#endif
