/* ONNX's coded types: integers of 2 and 4 bits, and floats of 4 and 8.
 *
 * No kernel knows them. While a program is typed, a value of such a type is the result of `coded`,
 * whose input holds one code in each byte. Ops that only move elements are built on those bytes.
 * Cast, QuantizeLinear and DequantizeLinear compute codes from numbers, and numbers from codes. Any
 * other use is refused, so `coded` is dead once the program has its types. */
#pragma once

#include "ops/compose.h"

enum {
    CODED_INT_TYPES =
        DTYPE_BIT(DTYPE_U4) | DTYPE_BIT(DTYPE_I4) | DTYPE_BIT(DTYPE_U2) | DTYPE_BIT(DTYPE_I2),
    SMALL_FLOAT_TYPES = DTYPE_BIT(DTYPE_F8E4M3FN) | DTYPE_BIT(DTYPE_F8E4M3FNUZ) |
                        DTYPE_BIT(DTYPE_F8E5M2) | DTYPE_BIT(DTYPE_F8E5M2FNUZ) |
                        DTYPE_BIT(DTYPE_F4E2M1),
};

static inline bool dtype_is_small_float(DType t) { return SMALL_FLOAT_TYPES & DTYPE_BIT(t); }

/* What each of the type's codes stands for. */
float *code_values(Arena *a, DType coded);

/* The u8 codes of a value of a coded type; any other value itself. */
Value *value_codes(Value *v);

/* The same, but i8 too is seen as u8. */
Value *build_code_bytes(Builder *b, Value *x);

/* Splits each byte of the last axis into its codes, from the low bits up. */
Value *build_unpacked(Builder *b, Value *bytes, int bits);

/* A value of a coded type in f32; any other value itself. */
Value *build_decoded(Builder *b, Value *x);

/* The nearest numbers of a coded type, ties to even. An integer always saturates. */
Value *build_encoded(Builder *b, Value *x, DType to, bool saturate);

/* A Cast to or from a coded type. */
Status expand_coded_cast(Builder *b, const Node *n, Value **out);

/* Returns `v`, or leaves by ctx_escape. */
Value *check_not_coded(Builder *b, Value *v);

/* For the builder. `n` is a core op in no region. If an input has a coded type, builds the op on
 * its codes, fills `out` and returns true; or leaves by ctx_escape. */
bool build_on_codes(Builder *b, const Node *n, Value **out);
