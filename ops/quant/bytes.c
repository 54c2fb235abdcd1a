#include "ops/quant/bytes.h"

/* Whether a zero point has one value, or else one for each index of `axis` of the codes. */
static bool varies_at_most_along(const Value *zero, int axis) {
    return !zero || is_single(zero) || zero->type.dims[axis] == type_elements(&zero->type);
}

/* Such a zero point as the core ops take it. */
static Value *build_core_zero(Builder *b, Value *zero) {
    if (!zero) return NULL;
    return is_single(zero) ? build_single(b, zero) : build_merge_axes(b, zero, 0, zero->type.rank);
}

/* A zero point that the core op cannot take is left out, and makes a term of its own: times the
 * product with a row or a column of ones. */
static Value *build_sums(Builder *b, Quantised x, Quantised y) {
    const int64_t depth = x.codes->type.dims[x.codes->type.rank - 1];
    Quantised x_ones = x, y_ones = y;
    Value *zero = NULL;
    if (x.zero && !is_single(x.zero)) {
        x_ones = (Quantised){.codes = build_full(b, DTYPE_U8, INTS(1, depth), 1)};
        zero = x.zero, x.zero = NULL;
    } else if (!varies_at_most_along(y.zero, y.codes->type.rank - 1)) {
        y_ones = (Quantised){.codes = build_full(b, DTYPE_I8, INTS(depth, 1), 1)};
        zero = y.zero, y.zero = NULL;
    } else {
        Value *x_zero = build_core_zero(b, x.zero), *y_zero = build_core_zero(b, y.zero);
        return build(b, &op_integer_matmul, VALUES(x.codes, y.codes, x_zero, y_zero), NO_ATTRS);
    }
    Value *sums = build_sums(b, x, y), *totals = build_sums(b, x_ones, y_ones);
    return build2(b, &op_Sub, sums, build2(b, &op_Mul, totals, build_cast(b, zero, DTYPE_I32)));
}

/* Takes away the axis that a vector was given: the last but `back`. */
static void squeeze_product(Builder *b, ScaledSums *s, int back) {
    s->sums = build_squeeze(b, s->sums, s->sums->type.rank - 1 - back);
    if (s->scale && s->scale->type.rank > back)
        s->scale = build_squeeze(b, s->scale, s->scale->type.rank - 1 - back);
}

ScaledSums build_integer_matmul(Builder *b, Quantised x, Quantised y) {
    const bool is_row = x.codes->type.rank == 1, is_column = y.codes->type.rank == 1;
    if (is_row) x.codes = build_unsqueeze(b, x.codes, 0);
    if (is_column) y.codes = build_unsqueeze(b, y.codes, 1);
    ScaledSums s = {.sums = build_sums(b, x, y)};
    s.scale = build_either(b, &op_Mul, x.scale, y.scale);
    if (is_row) squeeze_product(b, &s, 1);
    if (is_column) squeeze_product(b, &s, 0);
    return s;
}

ScaledSums build_integer_conv(Builder *b, Quantised x, Quantised w, Attrs attrs) {
    Value *x_zero = build_core_zero(b, x.zero), *w_zero = build_core_zero(b, w.zero);
    ScaledSums s = {
        .sums = build(b, &op_integer_conv, VALUES(x.codes, w.codes, x_zero, w_zero), attrs)};
    s.scale = build_either(b, &op_Mul, x.scale, w.scale);
    if (s.scale) s.scale = build_along(b, s.scale, 1, s.sums->type.rank);
    return s;
}
