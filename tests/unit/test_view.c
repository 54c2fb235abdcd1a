/* Element types, views and the copy kernel, against plain arithmetic on indices. */
#include <math.h>

#include "kernels/copy.h"
#include "mesh/half.h"
#include "tests/unit/unit.h"

/* From IEEE 754's definition. The largest exponent counts as one more finite binade. */
static double half_value(unsigned bits, int fraction_bits) {
    int exponent = (int)(bits >> fraction_bits), bias = (1 << (14 - fraction_bits)) - 1;
    double fraction = ldexp(bits & ((1U << fraction_bits) - 1), -fraction_bits);
    return exponent ? ldexp(1 + fraction, exponent - bias) : ldexp(fraction, 1 - bias);
}

static uint16_t narrowed(DType dtype, double value) {
    uint16_t bits = 0;
    element_set_double(dtype, &bits, 0, value);
    return bits;
}

static void check_every_half(DType dtype, int fraction_bits) {
    uint16_t infinity = (uint16_t)(0x7fff >> fraction_bits << fraction_bits);
    for (uint16_t bits = 0; bits < infinity; bits++) {
        double value = half_value(bits, fraction_bits);
        double middle = (value + half_value(bits + 1U, fraction_bits)) / 2;
        assert_true(element_as_double(dtype, &bits, 0) == value);
        assert_int_equal(narrowed(dtype, -value), bits | 0x8000);
        assert_int_equal(narrowed(dtype, nextafter(middle, 0)), bits);
        assert_int_equal(narrowed(dtype, middle), bits + bits % 2);
        assert_int_equal(narrowed(dtype, nextafter(middle, INFINITY)), bits + 1);
    }
    assert_true(element_as_double(dtype, &infinity, 0) == INFINITY);
    assert_true(isnan(element_as_double(dtype, &(uint16_t){narrowed(dtype, NAN)}, 0)));
}

static void halves_round_to_nearest_even(void **state) {
    (void)state;
    check_every_half(DTYPE_F16, 10);
    check_every_half(DTYPE_BF16, 7);
    float barely_nan = f32_from_bits(0x7f800001);
    assert_true(isnan(f16_to_f32(f32_to_f16(barely_nan))));
    assert_true(isnan(bf16_to_f32(f32_to_bf16(barely_nan))));
}

static int64_t stored(DType dtype, double value) {
    _Alignas(double) char element[8];
    element_set_double(dtype, element, 0, value);
    return element_as_int(dtype, element, 0);
}

static void floats_saturate_as_integers(void **state) {
    (void)state;
    assert_true(stored(DTYPE_I8, -2.9) == -2 && stored(DTYPE_I8, 128) == 127);
    assert_true(stored(DTYPE_U8, -1) == 0 && stored(DTYPE_I32, NAN) == 0);
    assert_true(stored(DTYPE_I64, -INFINITY) == INT64_MIN &&
                stored(DTYPE_I64, 0x1p63) == INT64_MAX);
    assert_true((uint64_t)stored(DTYPE_U64, 0x1p63) == UINT64_C(1) << 63);
    assert_false(type_is_static(&(Type){DTYPE_U8, 3, {0, INT64_C(1) << 32, INT64_C(1) << 32}}));
}

static Type random_shape(uint64_t *seed, DType dtype, int64_t room) {
    Type type = {dtype, (int)random_below(seed, 5)};
    for (int axis = 0; axis < type.rank; room /= type.dims[axis++])
        type.dims[axis] = 1 + random_below(seed, 1 + random_below(seed, min_i64(room, 90)));
    return type;
}

/* Permuted, with gaps and reversed axes, inside a buffer of *size elements. */
static View random_view(uint64_t *seed, const Type *type, int64_t *size) {
    int order[MAX_RANK] = {0};
    for (int i = 0; i < type->rank; i++) {
        int64_t other = random_below(seed, 3) ? i : random_below(seed, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    View v = {*type};
    *size = 1;
    for (int i = type->rank - 1; i >= 0; i--) {
        int axis = order[i];
        int64_t stride = *size + (random_below(seed, 4) == 0);
        bool reversed = random_below(seed, 6) == 0;
        v.strides[axis] = reversed ? -stride : stride;
        if (reversed) v.offset += stride * (type->dims[axis] - 1);
        *size = stride * type->dims[axis];
    }
    return v;
}

static int64_t place(const View *v, int64_t index) {
    int64_t at = v->offset;
    for (int axis = v->type.rank - 1; axis >= 0; index /= v->type.dims[axis--])
        at += index % v->type.dims[axis] * v->strides[axis];
    return at;
}

static void assert_same_places(const View *a, const View *b) {
    assert_int_equal(type_elements(&a->type), type_elements(&b->type));
    for (int64_t i = 0; i < type_elements(&a->type); i++) {
        assert_int_equal(place(a, i), place(b, i));
        assert_int_equal(place(a, i), b->offset + view_offset_of(b, b->type.rank, i));
    }
}

static Type random_factors(uint64_t *seed, int64_t elements) {
    Type type = {DTYPE_F32, 3};
    for (int axis = 0; axis < 3; elements /= type.dims[axis++]) {
        type.dims[axis] = axis == 2 ? elements : 1 + random_below(seed, elements);
        while (elements % type.dims[axis]) type.dims[axis]--;
    }
    return type;
}

static void reshaped_and_coalesced_views_keep_their_elements(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 4000; round++) {
        int64_t size = 0;
        Type type = random_shape(&seed, DTYPE_F32, 200);
        const View pair[2] = {random_view(&seed, &type, &size), random_view(&seed, &type, &size)};
        View fewer[2] = {pair[0], pair[1]}, reshaped;
        views_coalesce(fewer, 2);
        for (int k = 0; k < 2; k++) assert_same_places(&pair[k], &fewer[k]);
        bool dense = true;
        for (int64_t i = 0; i < type_elements(&type); i++)
            dense &= place(&pair[0], i) == pair[0].offset + i;
        assert_int_equal(view_is_dense(&pair[0]), dense);
        Type other = random_factors(&seed, type_elements(&type));
        if (view_reshape(&pair[0], &other, &reshaped))
            assert_same_places(&pair[0], &reshaped);
        else
            assert_false(dense);
    }
}

static void broadcast_axes_do_not_move(void **state) {
    (void)state;
    View column = view_dense(&(Type){DTYPE_I8, 2, {3, 1}});
    View wide = view_broadcast(&column, &(Type){DTYPE_F32, 3, {2, 3, 4}});
    assert_int_equal(wide.type.dtype, DTYPE_I8);
    for (int i = 0; i < 24; i++) assert_int_equal(place(&wide, i), i / 4 % 3);
}

static void copies_move_each_element_and_no_other(void **state) {
    Arena *a = &((Ctx *)*state)->arena;
    const DType dtypes[] = {DTYPE_U8, DTYPE_F16, DTYPE_F32, DTYPE_I64};
    uint64_t seed = 2;
    for (int round = 0; round < 1500; round++, arena_reset(a)) {
        Type type = random_shape(&seed, dtypes[round % 4], 20000);
        if (round % 100 < 4) type = (Type){type.dtype, 2, {2, 140001}}; /* Rows of many blocks. */
        int64_t n_from = 0, n_to = 0, size = dtype_size(type.dtype);
        View from = random_view(&seed, &type, &n_from), to = random_view(&seed, &type, &n_to);
        if (type.rank && round % 7 == 0) from.strides[random_below(&seed, type.rank)] = 0;
        uint8_t *source = NEW_ARRAY(a, uint8_t, n_from * size);
        uint8_t *actual = NEW_ARRAY(a, uint8_t, n_to * size);
        uint8_t *expected = NEW_ARRAY(a, uint8_t, n_to * size);
        for (int64_t i = 0; i < n_from * size; i++) source[i] = (uint8_t)random_below(&seed, 256);
        for (int64_t i = 0; i < type_elements(&type); i++)
            memcpy(expected + place(&to, i) * size, source + place(&from, i) * size, (size_t)size);
        Job job = copy_job(a, &from, &to);
        void *data[] = {source + from.offset * size, actual + to.offset * size};
        for (int64_t block = job.n_blocks - 1; block >= 0; block--)
            assert_true(job.run(job.params, &(Work){data, block}));
        assert_memory_equal(actual, expected, (size_t)(n_to * size));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(halves_round_to_nearest_even),
        cmocka_unit_test(floats_saturate_as_integers),
        cmocka_unit_test(reshaped_and_coalesced_views_keep_their_elements),
        cmocka_unit_test(broadcast_axes_do_not_move),
        CONTEXT_TEST(copies_move_each_element_and_no_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
