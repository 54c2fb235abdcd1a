#include "mesh/type.h"

#include <inttypes.h>
#include <math.h>

#include "base/text.h"
#include "mesh/half.h"

/* clang-format off */
static const struct {
    const char *name; /* Unless the type is coded, the first letter gives the kind. */
    int bits;
} dtypes[DTYPE_END] = {
    [DTYPE_UNKNOWN] = {"?", 0}, [DTYPE_BOOL] = {"bool", 8},
    [DTYPE_U8] = {"u8", 8},     [DTYPE_U16] = {"u16", 16}, [DTYPE_U32] = {"u32", 32}, [DTYPE_U64] = {"u64", 64},
    [DTYPE_I8] = {"i8", 8},     [DTYPE_I16] = {"i16", 16}, [DTYPE_I32] = {"i32", 32}, [DTYPE_I64] = {"i64", 64},
    [DTYPE_BF16] = {"bf16", 16}, [DTYPE_F16] = {"f16", 16}, [DTYPE_F32] = {"f32", 32}, [DTYPE_F64] = {"f64", 64},
    [DTYPE_U2] = {"uint2", 2},  [DTYPE_I2] = {"int2", 2},  [DTYPE_U4] = {"uint4", 4}, [DTYPE_I4] = {"int4", 4},
    [DTYPE_F4E2M1] = {"float4e2m1", 4},     [DTYPE_F8E8M0] = {"float8e8m0", 8},
    [DTYPE_F8E4M3FN] = {"float8e4m3fn", 8}, [DTYPE_F8E4M3FNUZ] = {"float8e4m3fnuz", 8},
    [DTYPE_F8E5M2] = {"float8e5m2", 8},     [DTYPE_F8E5M2FNUZ] = {"float8e5m2fnuz", 8},
};
/* clang-format on */

bool dtype_is_valid(int64_t number) {
    return number > 0 && number <= DTYPE_BF16 && dtypes[number].bits > 0;
}

static bool has_kind(DType t, char kind) { return dtypes[t].name[0] == kind && !dtype_is_coded(t); }

int dtype_size(DType t) { return (dtypes[t].bits + 7) / 8; }
int dtype_bits(DType t) { return dtypes[t].bits; }
const char *dtype_name(DType t) { return dtypes[t].name; }
bool dtype_is_float(DType t) { return has_kind(t, 'f') || t == DTYPE_BF16; }
bool dtype_is_signed_int(DType t) { return has_kind(t, 'i'); }
bool dtype_is_unsigned_int(DType t) { return has_kind(t, 'u'); }

DType dtype_from_name(const char *name) {
    for (int t = 1; t < DTYPE_END; t++)
        if (dtype_is_valid(t) && same_text(dtypes[t].name, name)) return (DType)t;
    return DTYPE_UNKNOWN;
}

static int64_t saturate(double value, DType t) {
    int bits = 8 * dtype_size(t) - dtype_is_signed_int(t);
    double past_largest = ldexp(1, bits);
    uint64_t largest = UINT64_MAX >> (64 - bits);
    if (isnan(value)) return 0;
    if (value >= past_largest) return (int64_t)largest;
    if (dtype_is_unsigned_int(t)) return value <= 0 ? 0 : (int64_t)(uint64_t)value;
    return value <= -past_largest ? -(int64_t)largest - 1 : (int64_t)value;
}

double element_as_double(DType t, const void *data, int64_t index) {
    switch (t) {
    case DTYPE_F32: return ((const float *)data)[index];
    case DTYPE_F64: return ((const double *)data)[index];
    case DTYPE_F16: return f16_to_f32(((const uint16_t *)data)[index]);
    case DTYPE_BF16: return bf16_to_f32(((const uint16_t *)data)[index]);
    case DTYPE_U64: return (double)((const uint64_t *)data)[index];
    default: return (double)element_as_int(t, data, index);
    }
}

int64_t element_as_int(DType t, const void *data, int64_t index) {
    switch (t) {
    case DTYPE_BOOL: return ((const uint8_t *)data)[index] != 0;
    case DTYPE_U8: return ((const uint8_t *)data)[index];
    case DTYPE_I8: return ((const int8_t *)data)[index];
    case DTYPE_U16: return ((const uint16_t *)data)[index];
    case DTYPE_I16: return ((const int16_t *)data)[index];
    case DTYPE_U32: return ((const uint32_t *)data)[index];
    case DTYPE_I32: return ((const int32_t *)data)[index];
    case DTYPE_U64:
    case DTYPE_I64: return ((const int64_t *)data)[index];
    default: return saturate(element_as_double(t, data, index), DTYPE_I64);
    }
}

/* Rounds to odd, so that rounding the result again to 16 bits equals rounding once. */
static float narrow_for_half(double value) {
    float narrow = (float)value;
    if (!isfinite(narrow) || (double)narrow == value) return narrow;
    uint32_t bits = f32_to_bits(narrow);
    return f32_from_bits((fabs((double)narrow) > fabs(value) ? bits - 1 : bits) | 1);
}

void element_set_double(DType t, void *data, int64_t index, double value) {
    switch (t) {
    case DTYPE_F32: ((float *)data)[index] = (float)value; break;
    case DTYPE_F64: ((double *)data)[index] = value; break;
    case DTYPE_F16: ((uint16_t *)data)[index] = f32_to_f16(narrow_for_half(value)); break;
    case DTYPE_BF16: ((uint16_t *)data)[index] = f32_to_bf16(narrow_for_half(value)); break;
    case DTYPE_BOOL: ((uint8_t *)data)[index] = value != 0; break;
    default: element_set_int(t, data, index, saturate(value, t));
    }
}

void element_set_int(DType t, void *data, int64_t index, int64_t value) {
    if (!dtype_is_int(t)) {
        element_set_double(t, data, index, (double)value);
        return;
    }
    switch (dtype_size(t)) {
    case 1: ((uint8_t *)data)[index] = (uint8_t)value; break;
    case 2: ((uint16_t *)data)[index] = (uint16_t)value; break;
    case 4: ((uint32_t *)data)[index] = (uint32_t)value; break;
    default: ((int64_t *)data)[index] = value;
    }
}

bool type_is_static(const Type *t) {
    if (t->dtype == DTYPE_UNKNOWN || t->rank < 0 || t->rank > MAX_RANK) return false;
    int64_t count = 1;
    for (int i = 0; i < t->rank; i++)
        if (t->dims[i] < 0 || __builtin_mul_overflow(count, max_i64(t->dims[i], 1), &count))
            return false;
    return count <= MAX_ELEMENTS;
}

bool same_shape(const Type *a, const Type *b) {
    if (a->rank != b->rank) return false;
    for (int i = 0; i < a->rank; i++)
        if (a->dims[i] != b->dims[i]) return false;
    return true;
}

bool same_type(const Type *a, const Type *b) { return a->dtype == b->dtype && same_shape(a, b); }

const char *foreign_dtype_name(Arena *a, int64_t number) {
    static const char *const names[] = {
        [0] = "undefined",   [8] = "string",      [14] = "complex64",
        [15] = "complex128", [27] = "float6e2m3", [28] = "float6e3m2",
    };
    if (dtype_is_coded(number)) return dtype_name((DType)number);
    if (number >= 0 && number < COUNT_OF(names) && names[number]) return names[number];
    return arena_printf(a, "number %" PRId64, number);
}

bool type_fits(const Type *t, const Type *declared) {
    if (declared->dtype != DTYPE_UNKNOWN && declared->dtype != t->dtype) return false;
    if (declared->rank != RANK_UNKNOWN && declared->rank != t->rank) return false;
    for (int i = 0; i < declared->rank; i++)
        if (declared->dims[i] >= 0 && declared->dims[i] != t->dims[i]) return false;
    return true;
}

int64_t dims_product(const int64_t *dims, int from, int to) {
    int64_t product = 1;
    for (int i = from; i < to; i++) product *= dims[i];
    return product;
}

int64_t type_elements(const Type *t) { return dims_product(t->dims, 0, t->rank); }
int64_t type_bytes(const Type *t) { return type_elements(t) * dtype_size(t->dtype); }

const char *symbolic_type_text(Arena *a, const Type *t, StringVec symbols) {
    Text text = {.arena = a};
    text_printf(&text, "%s[%s", dtype_name(t->dtype), t->rank == RANK_UNKNOWN ? "*" : "");
    for (int i = 0; i < t->rank && i < MAX_RANK; i++) {
        if (i) text_put(&text, ",");
        int symbol = symbol_of_dim(t->dims[i]);
        if (t->dims[i] < 0)
            text_put(&text, symbol >= 0 && symbol < symbols.n ? symbols.at[symbol] : "?");
        else
            text_printf(&text, "%" PRId64, t->dims[i]);
    }
    text_put(&text, "]");
    return text.data;
}

const char *type_text(Arena *a, const Type *t) { return symbolic_type_text(a, t, (StringVec){0}); }
