/* Element types and shapes. */
#pragma once

#include "base/arena.h"

/* The numbers are ONNX's. */
typedef enum {
    DTYPE_UNKNOWN = 0,
    DTYPE_F32 = 1,
    DTYPE_U8 = 2,
    DTYPE_I8 = 3,
    DTYPE_U16 = 4,
    DTYPE_I16 = 5,
    DTYPE_I32 = 6,
    DTYPE_I64 = 7,
    DTYPE_BOOL = 9,
    DTYPE_F16 = 10,
    DTYPE_F64 = 11,
    DTYPE_U32 = 12,
    DTYPE_U64 = 13,
    DTYPE_BF16 = 16,
    /* The coded types. They exist only while a program is typed (ops/quant/codes.h). */
    DTYPE_F8E4M3FN = 17,
    DTYPE_F8E4M3FNUZ = 18,
    DTYPE_F8E5M2 = 19,
    DTYPE_F8E5M2FNUZ = 20,
    DTYPE_U4 = 21,
    DTYPE_I4 = 22,
    DTYPE_F4E2M1 = 23,
    DTYPE_F8E8M0 = 24,
    DTYPE_U2 = 25,
    DTYPE_I2 = 26,
    DTYPE_END
} DType;

static inline bool dtype_is_coded(int64_t number) {
    return number > DTYPE_BF16 && number < DTYPE_END;
}

/* Whether a number from a file is one of the above, and is not coded. */
bool dtype_is_valid(int64_t number);
int dtype_size(DType t);
int dtype_bits(DType t); /* In a file. */
const char *dtype_name(DType t);

/* "string", "float8e4m3fn": ONNX's name for an element type that is not valid. */
const char *foreign_dtype_name(Arena *a, int64_t number);

DType dtype_from_name(const char *name); /* DTYPE_UNKNOWN if there is none. */
bool dtype_is_float(DType t);
static inline bool dtype_is_half(DType t) { return t == DTYPE_F16 || t == DTYPE_BF16; }
bool dtype_is_signed_int(DType t);
bool dtype_is_unsigned_int(DType t);
static inline bool dtype_is_int(DType t) {
    return dtype_is_signed_int(t) || dtype_is_unsigned_int(t);
}

/* One element at a time, for code that is not hot. Floats round to nearest even; a float that
 * is stored as an integer is truncated and saturates, and NaN gives 0; integers wrap. */
double element_as_double(DType t, const void *data, int64_t index);
int64_t element_as_int(DType t, const void *data, int64_t index);
void element_set_double(DType t, void *data, int64_t index, double value);
void element_set_int(DType t, void *data, int64_t index, int64_t value);

enum { MAX_RANK = 12, RANK_UNKNOWN = -1 };

/* Bounds the product of a shape's non-zero dimensions, so that byte counts cannot overflow. */
#define MAX_ELEMENTS (INT64_C(1) << 48)

/* Until shapes are bound, a dimension may be unknown, or one of its module's symbols. */
enum { DIM_UNKNOWN = -1 };
static inline int64_t dim_of_symbol(int symbol) { return -2 - (int64_t)symbol; }
static inline int symbol_of_dim(int64_t dim) { return dim < DIM_UNKNOWN ? (int)(-2 - dim) : -1; }

typedef struct {
    DType dtype;
    int rank;
    int64_t dims[MAX_RANK];
} Type;

#define UNKNOWN_TYPE ((Type){.rank = RANK_UNKNOWN})

/* Everything is known, and the size is within MAX_ELEMENTS. */
bool type_is_static(const Type *t);
bool same_shape(const Type *a, const Type *b);
bool same_type(const Type *a, const Type *b);

/* Whether a static type agrees with all that is known of a declared one. */
bool type_fits(const Type *t, const Type *declared);

/* Of a static type. */
int64_t type_elements(const Type *t);
int64_t type_bytes(const Type *t);

/* The product of dims[from] to dims[to - 1]. */
int64_t dims_product(const int64_t *dims, int from, int to);

/* "f32[3,5]"; "?" stands for what is unknown or symbolic, "[*]" for an unknown rank. */
const char *type_text(Arena *a, const Type *t);

/* "i64[batch,128]", with the names of the symbols. */
const char *symbolic_type_text(Arena *a, const Type *t, StringVec symbols);
