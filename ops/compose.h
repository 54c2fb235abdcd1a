/* Short forms for writing composite ops, on top of ops/shape.h. */
#pragma once

#include "ops/math/elementwise.h"
#include "ops/math/reduce.h"

/* Returns a refusal that names the node, unless `condition` holds. */
#define REQUIRE(cx, n, condition, ...)                                                             \
    do {                                                                                           \
        if (!(condition)) return REFUSE_NODE(cx, n, __VA_ARGS__);                                  \
    } while (0)

enum { ANY_LENGTH = -1 };

/* The input, unless omitted, has these lengths. */
Status check_dims(Ctx *cx, const Node *n, int input, Ints dims);

/* Those of the inputs that are given have the floating-point type of the first. */
Status check_floats(Ctx *cx, const Node *n, Ints inputs);

/* For required inputs that follow an optional one, which OpDef.min_in cannot say. */
Status check_given(Ctx *cx, const Node *n, Ints inputs);

/* Refuses, by its `name`, an optional input that the op's schema has and we do not support. */
Status check_omitted(Ctx *cx, const Node *n, int input, const char *name);

/* An integer attribute from `least` to `most`. */
Status node_bounded(Ctx *cx, const Node *n, const char *attr, int64_t otherwise, int64_t least,
                    int64_t most, int64_t *out);

/* One float that decides a shape (see build_require). Leaves `out` as it is if omitted. */
Status require_float(Builder *b, const Node *n, const char *name, int input, double *out);

/* The type that a composite computes in, so that 16-bit results are rounded only once. */
static inline DType working_dtype(DType t) { return t == DTYPE_F64 ? DTYPE_F64 : DTYPE_F32; }

/* The input in its working type; NULL if omitted. */
Value *build_working_input(Builder *b, const Node *n, int input);

/* x OP y, or whichever of them is not NULL. */
Value *build_either(Builder *b, const OpDef *op, Value *x, Value *y);

/* `number` where `condition` holds, else `x`. */
Value *build_overwrite(Builder *b, Value *x, Value *condition, double number);

Value *build_clamp(Builder *b, Value *x, double least, double most);

/* Rounds to nearest even, and saturates. */
Value *build_round_to(Builder *b, Value *x, DType to);

static inline Value *build_sum_along(Builder *b, Value *x, int axis) {
    return build_reduce(b, "sum", x, 1U << axis, false);
}

/* Reshapes the axes from `from` up to `to` into `dims`. */
Value *build_regroup(Builder *b, Value *x, int from, int to, Ints dims);
Value *build_merge_axes(Builder *b, Value *x, int from, int to);

/* A vector, along `axis` of `rank` axes whose other lengths are 1. */
Value *build_along(Builder *b, Value *vector, int axis, int rank);

/* a, a, b, b, ...: each entry of an axis `times` times. */
Value *build_repeat(Builder *b, Value *x, int axis, int64_t times);

/* Cuts an axis to `length`, or extends it with `fill`. */
Value *build_fit(Builder *b, Value *x, int axis, int64_t length, double fill);

/* A zeroed constant for the caller to fill and give to build_tensor. Escapes if it would have
 * more than MAX_TABLE_ELEMENTS. */
Tensor *table_new(Builder *b, DType dtype, Ints dims);

enum { MAX_TABLE_ELEMENTS = 1 << 24 };

static inline void table_set(Tensor *t, int64_t index, double value) {
    element_set_double(t->type.dtype, t->data, index, value);
}
