/* Formulas and their loop for sums, bit for bit against one operation at a time. */
#include <math.h>
#include <string.h>

#include "kernels/formula.h"
#include "tests/unit/loop_checks.h"

/* The code for AVX-512, in whatever instructions this file is compiled for. */
#define VECTOR_BYTES 64
#define REAL float
#include "kernels/simd/sum_body.h"
#define REAL double
#include "kernels/simd/sum_body.h"

/* An f32 operation done in double and then rounded is rounded correctly. */
static double rounded(DType t, double x) { return t == DTYPE_F32 ? (float)x : x; }

static void *random_array(Arena *a, DType t, int64_t n, uint64_t *seed) {
    void *x = NEW_ARRAY(a, double, n);
    for (int64_t i = 0; i < n; i++)
        element_set_double(t, x, i, random_below(seed, 50) ? random_float(seed) / 0.3 : -0.0);
    return x;
}

static void assert_same(double got, double expected) {
    if (isnan(expected) ? !isnan(got) : got != expected || !signbit(got) != !signbit(expected))
        fail_msg("%a is not %a", got, expected);
}

static double summed(DType t, const WeightedSum *s, int64_t i) {
    double v = 0;
    for (int k = 0; k < s->n_addends; k++) {
        double x = rounded(t, element_as_double(t, s->arrays[k], i) * s->weights[k]);
        v = k ? rounded(t, v + x) : x;
    }
    v = rounded(t, v * s->scale);
    return rounded(t, v + s->offset);
}

static void check_loop(Arena *a, SumLoop loop, DType t) {
    enum { LONGEST = 70, MARGIN = 16 };
    uint64_t seed = 1;
    int64_t size = dtype_size(t);
    char *pool = random_array(a, t, LONGEST + MARGIN, &seed);
    for (int round = 0; round < 3 * LONGEST * (MAX_ADDENDS + 1); round++) {
        int64_t n = round % LONGEST, first = random_below(&seed, MARGIN);
        char *room = random_array(a, t, n + MARGIN + MARGIN, &seed);
        WeightedSum s = {.n_addends = round / LONGEST % (MAX_ADDENDS + 1),
                         .scale = element_as_double(t, room, 0),
                         .offset = element_as_double(t, room, 1)};
        for (int k = 0; k < s.n_addends; k++) {
            int64_t shift = random_below(&seed, MARGIN);
            s.arrays[k] = shift ? pool + shift * size : room + first * size;
            s.weights[k] = element_as_double(t, room, 2 + k);
        }
        double expected[LONGEST + 2 * MARGIN];
        for (int i = 0; i < n + MARGIN + MARGIN; i++)
            expected[i] = i >= first && i < first + n ? summed(t, &s, i - first)
                                                      : element_as_double(t, room, i);
        loop(n, room + first * size, &s);
        for (int i = 0; i < n + MARGIN + MARGIN; i++)
            assert_same(element_as_double(t, room, i), expected[i]);
    }
}

static void sums_take_any_length_and_alignment(void **state) {
    Arena *a = &((Ctx *)*state)->arena;
    check_loop(a, sum_float, DTYPE_F32);
    check_loop(a, sum_double, DTYPE_F64);
    check_loop(a, sum_loop(DTYPE_F32), DTYPE_F32);
    check_loop(a, sum_loop(DTYPE_F64), DTYPE_F64);
}

static Loop double_loop(const char *name) { return function_loop(function_find(name), DTYPE_F64); }

static void double_loops_are_exact(void **state) {
    (void)state;
    check_double_loops(double_loop);
}

typedef struct {
    View view;
    char *data;
    int64_t length;
} Array;

/* A box of `shape` in a larger array. An input may also be broadcast. */
static Array random_box(Arena *a, const Type *shape, bool is_input, uint64_t *seed) {
    Array x = {.view = {*shape}, .length = 1};
    bool scalar = is_input && random_below(seed, 3) == 0, plain = random_below(seed, 3);
    int turn = plain ? 0 : (int)random_below(seed, shape->rank);
    for (int i = shape->rank - 1; i >= 0; i--) {
        int axis = (i + turn) % shape->rank;
        if (scalar || (is_input && !plain && random_below(seed, 4) == 0)) continue;
        int64_t step = plain ? 1 : 1 + random_below(seed, 2), margin = random_below(seed, 2);
        int64_t reach = (shape->dims[axis] - 1) * step;
        bool backwards = !plain && random_below(seed, 4) == 0;
        x.view.strides[axis] = (backwards ? -step : step) * x.length;
        x.view.offset += (margin + (backwards ? reach : 0)) * x.length;
        x.length *= reach + 1 + 2 * margin;
    }
    x.data = random_array(a, shape->dtype, x.length, seed);
    return x;
}

static int64_t place_of(const Array *x, int64_t i) {
    return x->view.offset + view_offset_of(&x->view, x->view.type.rank, i);
}

enum { MOST_INPUTS = 6, MOST_TERMS = 50 };

static void check_formula(Arena *a, const Type *shape, uint64_t *seed) {
    static const char *const names[] = {"Add", "Sub", "Mul", "Div", "Neg"};
    DType t = shape->dtype;
    Formula f = {.arena = a};
    Array arrays[MOST_INPUTS + 1];
    View views[MOST_INPUTS + 1];
    void *data[MOST_INPUTS + 1];
    int n_inputs = 1 + (int)random_below(seed, MOST_INPUTS), functions[MOST_TERMS];
    for (int k = 0; k <= n_inputs; k++) {
        arrays[k] = random_box(a, shape, k < n_inputs, seed);
        views[k] = arrays[k].view;
        data[k] = arrays[k].data + views[k].offset * dtype_size(t);
        if (k < n_inputs) formula_input(&f, t);
    }
    /* Some are one sum, which may be longer than a stage takes. */
    bool long_chain = random_below(seed, 3) == 0;
    int n_terms = long_chain && random_below(seed, 4) == 0 ? MOST_TERMS
                                                           : n_inputs + (int)random_below(seed, 9);
    for (int k = n_inputs; k < n_terms; k++) {
        int args[2], side = long_chain ? 0 : (int)random_below(seed, 2);
        bool follows = long_chain || random_below(seed, 3);
        args[side] = follows ? k - 1 : (int)random_below(seed, n_inputs);
        args[!side] = (int)(long_chain || random_below(seed, 2) ? random_below(seed, n_inputs)
                                                                : max_i64(0, k - 2));
        functions[k] = (int)random_below(seed, long_chain ? 2 : COUNT_OF(names));
        assert_int_equal(formula_apply(&f, names[functions[k]], args, functions[k] < 4 ? 2 : 1), k);
    }
    const Array *out = &arrays[n_inputs];
    double *expected = NEW_ARRAY(a, double, out->length), v[MOST_TERMS];
    for (int64_t i = 0; i < out->length; i++) expected[i] = element_as_double(t, out->data, i);
    for (int64_t i = 0; i < type_elements(shape); i++) {
        for (int k = 0; k < n_inputs; k++)
            v[k] = element_as_double(t, arrays[k].data, place_of(&arrays[k], i));
        for (int k = n_inputs; k < n_terms; k++) {
            double x = v[f.terms.at[k].args[0]], y = v[f.terms.at[k].args[1]];
            v[k] = rounded(t, (const double[]){x + y, x - y, x * y, x / y, -x}[functions[k]]);
        }
        expected[place_of(out, i)] = v[n_terms - 1];
    }
    Job job = formula_job(&f, n_terms - 1, views, &views[n_inputs]);
    Work work = {.data = data, .scratch = arena_try_bulk(a, job.scratch_bytes)};
    assert_true(job_run(&job, work));
    for (int64_t i = 0; i < out->length; i++)
        assert_same(element_as_double(t, out->data, i), expected[i]);
}

static void formulas_write_just_their_box(void **state) {
    static const int64_t shapes[][3] = {{1, 1, 1},   {2, 3, 5},    {1, 1100, 1},
                                        {2, 5, 130}, {1, 3, 96},   {3, 4, 97},
                                        {1, 200, 7}, {1, 2, 2051}, {2, 1, 600}};
    Arena *a = arena_child(&((Ctx *)*state)->arena);
    uint64_t seed = 1;
    for (int round = 0; round < 1400; round++, arena_reset(a)) {
        Type shape = {round % 2 ? DTYPE_F32 : DTYPE_F64, 3};
        const int64_t several_blocks[] = {5, 7, 1001};
        memcpy(shape.dims, round < 30 ? several_blocks : shapes[round % COUNT_OF(shapes)],
               sizeof several_blocks);
        check_formula(a, &shape, &seed);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(sums_take_any_length_and_alignment),
        cmocka_unit_test(double_loops_are_exact),
        CONTEXT_TEST(formulas_write_just_their_box),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
