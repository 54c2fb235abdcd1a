#include "kernels/simd/loops.h"

#include <math.h>

#include "base/text.h"
#include "kernels/cpu.h"
#include "kernels/simd/loops_vector.h"
#include "mesh/half.h"

/* A loop whose result is an expression of the operands a, b and c. */
#define LOOP(name, arity, In, Out, expression)                                                     \
    static bool name(int64_t n, void *out, const void *const *in) {                                \
        const In *x = in[0], *y = in[(arity) > 1], *z = in[(arity)-1];                             \
        for (int64_t i = 0; i < n; i++) {                                                          \
            __attribute__((unused)) In a = x[i], b = y[i], c = z[i];                               \
            ((Out *)out)[i] = (Out)(expression);                                                   \
        }                                                                                          \
        return true;                                                                               \
    }

/* One that fails where `by_zero` holds. */
#define DIVIDING_LOOP(name, T, by_zero, expression)                                                \
    static bool name(int64_t n, void *out, const void *const *in) {                                \
        for (int64_t i = 0; i < n; i++) {                                                          \
            T a = ((const T *)in[0])[i], b = ((const T *)in[1])[i];                                \
            if (by_zero) return false;                                                             \
            ((T *)out)[i] = (T)(expression);                                                       \
        }                                                                                          \
        return true;                                                                               \
    }

#define SELECT_LOOP(name, T)                                                                       \
    static bool name(int64_t n, void *out, const void *const *in) {                                \
        const uint8_t *condition = in[0];                                                          \
        const T *x = in[1], *y = in[2];                                                            \
        for (int64_t i = 0; i < n; i++) {                                                          \
            T a = x[i], b = y[i];                                                                  \
            ((T *)out)[i] = condition[i] ? a : b;                                                  \
        }                                                                                          \
        return true;                                                                               \
    }

#define FLOAT_LOOPS(name, arity, expression)                                                       \
    LOOP(name##_f32, arity, float, float, expression)                                              \
    LOOP(name##_f64, arity, double, double, expression)

#define INT_LOOPS(name, arity, expression)                                                         \
    LOOP(name##_i64, arity, int64_t, int64_t, expression)                                          \
    LOOP(name##_u64, arity, uint64_t, uint64_t, expression)

/* Unsigned arithmetic wraps, and gives the same bits for signed operands. */
#define WRAPPING_LOOP(name, arity, expression)                                                     \
    LOOP(name##_int, arity, uint64_t, uint64_t, expression)

#define COMPARISON_LOOPS(name, expression)                                                         \
    LOOP(name##_f32, 2, float, uint8_t, expression)                                                \
    LOOP(name##_f64, 2, double, uint8_t, expression)                                               \
    LOOP(name##_i64, 2, int64_t, uint8_t, expression)                                              \
    LOOP(name##_u64, 2, uint64_t, uint8_t, expression)

#define LIBM_LOOPS(name)                                                                           \
    LOOP(name##_f32, 1, float, float, name##f(a))                                                  \
    LOOP(name##_f64, 1, double, double, name(a))

#define FLOAT_MAX(a, b) (isnan(a) || (a) > (b) ? (a) : (b))
#define FLOAT_MIN(a, b) (isnan(a) || (a) < (b) ? (a) : (b))
#define INT_MAX_OF(a, b) ((a) > (b) ? (a) : (b))
#define INT_MIN_OF(a, b) ((a) < (b) ? (a) : (b))

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double softplus(double x) { return fmax(x, 0) + log1p(exp(-fabs(x))); }

/* With the sign of the divisor. */
static double floored_remainder(double a, double b) {
    double r = fmod(a, b);
    if (r == 0) return copysign(0, b);
    return (r < 0) != (b < 0) ? r + b : r;
}

/* The most negative number divided by -1 would trap. */
static int64_t truncated_remainder_int(int64_t a, int64_t b) { return b == -1 ? 0 : a % b; }

static int64_t floored_remainder_int(int64_t a, int64_t b) {
    int64_t r = truncated_remainder_int(a, b);
    return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

static uint64_t power_int(uint64_t base, uint64_t exponent) {
    uint64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

static int64_t shift_right_signed(int64_t a, int64_t b) {
    int64_t count = b < 0 || b > 63 ? 63 : b;
    return a < 0 ? ~(~a >> count) : a >> count;
}

/* clang-format off */
FLOAT_LOOPS(add, 2, a + b)
FLOAT_LOOPS(sub, 2, a - b)
FLOAT_LOOPS(mul, 2, a * b)
FLOAT_LOOPS(div, 2, a / b)
FLOAT_LOOPS(mod, 2, floored_remainder(a, b))
FLOAT_LOOPS(fmod, 2, fmod((double)a, b))
LOOP(pow_f32, 2, float, float, powf(a, b))
LOOP(pow_f64, 2, double, double, pow(a, b))
FLOAT_LOOPS(maximum, 2, FLOAT_MAX(a, b))
FLOAT_LOOPS(minimum, 2, FLOAT_MIN(a, b))
FLOAT_LOOPS(clip, 3, FLOAT_MIN(FLOAT_MAX(a, b), c))
FLOAT_LOOPS(neg, 1, -a)
FLOAT_LOOPS(sign, 1, isnan(a) ? a : (a > 0) - (a < 0))
FLOAT_LOOPS(reciprocal, 1, 1 / a)
FLOAT_LOOPS(relu, 1, a < 0 ? 0 : a)
FLOAT_LOOPS(sigmoid, 1, sigmoid(a))
FLOAT_LOOPS(swish, 1, a * sigmoid(a))
FLOAT_LOOPS(softplus, 1, softplus(a))
FLOAT_LOOPS(gelu, 1, 0.5 * a * erfc(-a * M_SQRT1_2))
FLOAT_LOOPS(gelu_tanh, 1, a * sigmoid(2 * M_2_SQRTPI * M_SQRT1_2 * a * (1 + 0.044715 * a * a)))
LOOP(is_nan_f32, 1, float, uint8_t, a != a)
LOOP(is_nan_f64, 1, double, uint8_t, a != a)
LIBM_LOOPS(fabs) LIBM_LOOPS(floor) LIBM_LOOPS(ceil) LIBM_LOOPS(rint) LIBM_LOOPS(sqrt)
LIBM_LOOPS(exp) LIBM_LOOPS(expm1) LIBM_LOOPS(log) LIBM_LOOPS(log1p) LIBM_LOOPS(erf)
LIBM_LOOPS(sin) LIBM_LOOPS(cos) LIBM_LOOPS(tan) LIBM_LOOPS(asin) LIBM_LOOPS(acos) LIBM_LOOPS(atan)
LIBM_LOOPS(sinh) LIBM_LOOPS(cosh) LIBM_LOOPS(tanh)
LIBM_LOOPS(asinh) LIBM_LOOPS(acosh) LIBM_LOOPS(atanh)

WRAPPING_LOOP(add, 2, a + b)
WRAPPING_LOOP(sub, 2, a - b)
WRAPPING_LOOP(mul, 2, a * b)
WRAPPING_LOOP(neg, 1, -a)
WRAPPING_LOOP(and, 2, a & b)
WRAPPING_LOOP(or, 2, a | b)
WRAPPING_LOOP(xor, 2, a ^ b)
WRAPPING_LOOP(not, 1, ~a)
WRAPPING_LOOP(shift_left, 2, b < 64 ? a << b : 0)
LOOP(shift_right_i64, 2, int64_t, int64_t, shift_right_signed(a, b))
LOOP(shift_right_u64, 2, uint64_t, uint64_t, b < 64 ? a >> b : 0)
DIVIDING_LOOP(div_i64, int64_t, b == 0, b == -1 ? (int64_t)-(uint64_t)a : a / b)
DIVIDING_LOOP(div_u64, uint64_t, b == 0, a / b)
DIVIDING_LOOP(mod_i64, int64_t, b == 0, floored_remainder_int(a, b))
DIVIDING_LOOP(fmod_i64, int64_t, b == 0, truncated_remainder_int(a, b))
DIVIDING_LOOP(mod_u64, uint64_t, b == 0, a % b)
DIVIDING_LOOP(pow_i64, int64_t, a == 0 && b < 0,
              b < 0 && a != 1 && a != -1 ? 0 : power_int((uint64_t)a, (uint64_t)b))
LOOP(pow_u64, 2, uint64_t, uint64_t, power_int(a, b))
INT_LOOPS(maximum, 2, INT_MAX_OF(a, b))
INT_LOOPS(minimum, 2, INT_MIN_OF(a, b))
INT_LOOPS(clip, 3, INT_MIN_OF(INT_MAX_OF(a, b), c))
LOOP(abs_i64, 1, int64_t, int64_t, a < 0 ? -(uint64_t)a : (uint64_t)a)
LOOP(abs_u64, 1, uint64_t, uint64_t, a)
LOOP(sign_i64, 1, int64_t, int64_t, (a > 0) - (a < 0))
LOOP(sign_u64, 1, uint64_t, uint64_t, a > 0)
LOOP(relu_i64, 1, int64_t, int64_t, a < 0 ? 0 : a)

COMPARISON_LOOPS(equal, a == b)
COMPARISON_LOOPS(less, a < b)
COMPARISON_LOOPS(less_or_equal, a <= b)
COMPARISON_LOOPS(greater, a > b)
COMPARISON_LOOPS(greater_or_equal, a >= b)

/* Any byte but 0 is true. */
LOOP(and_bool, 2, uint8_t, uint8_t, (a != 0) & (b != 0))
LOOP(or_bool, 2, uint8_t, uint8_t, (a | b) != 0)
LOOP(xor_bool, 2, uint8_t, uint8_t, !a != !b)
LOOP(equal_bool, 2, uint8_t, uint8_t, !a == !b)
LOOP(not_bool, 1, uint8_t, uint8_t, !a)

SELECT_LOOP(select_8, uint8_t)
SELECT_LOOP(select_16, uint16_t)
SELECT_LOOP(select_32, uint32_t)
SELECT_LOOP(select_64, uint64_t)

#define FLOATS(name) name##_f32, name##_f64
#define NUMBERS(name) FLOATS(name), name##_i64, name##_u64
#define WRAPPING(name) name##_int, name##_int

static const Function functions[] = {
    {.name = "Add", .arity = 2, .portable = {FLOATS(add), WRAPPING(add)}},
    {.name = "Sub", .arity = 2, .portable = {FLOATS(sub), WRAPPING(sub)}},
    {.name = "Mul", .arity = 2, .portable = {FLOATS(mul), WRAPPING(mul)}},
    {.name = "Div", .arity = 2, .portable = {NUMBERS(div)}},
    {.name = "Mod", .arity = 2, .portable = {NUMBERS(mod)}},
    {.name = "FMod", .arity = 2, .portable = {FLOATS(fmod), fmod_i64, mod_u64}},
    {.name = "Pow", .arity = 2, .portable = {NUMBERS(pow)}},
    {.name = "Max", .arity = 2, .portable = {NUMBERS(maximum), or_bool}},
    {.name = "Min", .arity = 2, .portable = {NUMBERS(minimum), and_bool}},
    {.name = "Clip", .arity = 3, .portable = {NUMBERS(clip)}},
    {.name = "Neg", .arity = 1, .portable = {FLOATS(neg), WRAPPING(neg)}},
    {.name = "Abs", .arity = 1, .portable = {FLOATS(fabs), abs_i64, abs_u64}},
    {.name = "Sign", .arity = 1, .portable = {NUMBERS(sign)}},
    {.name = "Relu", .arity = 1, .portable = {FLOATS(relu), relu_i64, abs_u64}},
    {.name = "Floor", .arity = 1, .portable = {FLOATS(floor)}},
    {.name = "Ceil", .arity = 1, .portable = {FLOATS(ceil)}},
    {.name = "Round", .arity = 1, .portable = {FLOATS(rint)}},
    {.name = "Reciprocal", .arity = 1, .portable = {FLOATS(reciprocal)}},
    {.name = "Sqrt", .arity = 1, .portable = {FLOATS(sqrt)}},
    {.name = "Exp", .arity = 1, .portable = {FLOATS(exp)}},
    {.name = "Expm1", .arity = 1, .portable = {FLOATS(expm1)}},
    {.name = "Log", .arity = 1, .portable = {FLOATS(log)}},
    {.name = "Log1p", .arity = 1, .portable = {FLOATS(log1p)}},
    {.name = "Erf", .arity = 1, .portable = {FLOATS(erf)}},
    {.name = "Sin", .arity = 1, .portable = {FLOATS(sin)}},
    {.name = "Cos", .arity = 1, .portable = {FLOATS(cos)}},
    {.name = "Tan", .arity = 1, .portable = {FLOATS(tan)}},
    {.name = "Asin", .arity = 1, .portable = {FLOATS(asin)}},
    {.name = "Acos", .arity = 1, .portable = {FLOATS(acos)}},
    {.name = "Atan", .arity = 1, .portable = {FLOATS(atan)}},
    {.name = "Sinh", .arity = 1, .portable = {FLOATS(sinh)}},
    {.name = "Cosh", .arity = 1, .portable = {FLOATS(cosh)}},
    {.name = "Tanh", .arity = 1, .portable = {FLOATS(tanh)}},
    {.name = "Asinh", .arity = 1, .portable = {FLOATS(asinh)}},
    {.name = "Acosh", .arity = 1, .portable = {FLOATS(acosh)}},
    {.name = "Atanh", .arity = 1, .portable = {FLOATS(atanh)}},
    {.name = "Sigmoid", .arity = 1, .portable = {FLOATS(sigmoid)}},
    {.name = "Swish", .arity = 1, .portable = {FLOATS(swish)}},
    {.name = "Softplus", .arity = 1, .portable = {FLOATS(softplus)}},
    {.name = "Gelu", .arity = 1, .portable = {FLOATS(gelu)}},
    {.name = "GeluTanh", .arity = 1, .portable = {FLOATS(gelu_tanh)}},
    {.name = "IsNaN", .arity = 1, .portable = {FLOATS(is_nan)}, .predicate = true},
    {.name = "Equal", .arity = 2, .portable = {NUMBERS(equal), equal_bool}, .predicate = true},
    {.name = "Less", .arity = 2, .portable = {NUMBERS(less)}, .predicate = true},
    {.name = "LessOrEqual", .arity = 2, .portable = {NUMBERS(less_or_equal)}, .predicate = true},
    {.name = "Greater", .arity = 2, .portable = {NUMBERS(greater)}, .predicate = true},
    {.name = "GreaterOrEqual", .arity = 2, .portable = {NUMBERS(greater_or_equal)},
     .predicate = true},
    {.name = "And", .arity = 2, .portable = {[COMPUTE_BOOL] = and_bool}},
    {.name = "Or", .arity = 2, .portable = {[COMPUTE_BOOL] = or_bool}},
    {.name = "Xor", .arity = 2, .portable = {[COMPUTE_BOOL] = xor_bool}},
    {.name = "Not", .arity = 1, .portable = {[COMPUTE_BOOL] = not_bool}},
    {.name = "BitwiseAnd", .arity = 2, .portable = {[COMPUTE_I64] = WRAPPING(and)}},
    {.name = "BitwiseOr", .arity = 2, .portable = {[COMPUTE_I64] = WRAPPING(or)}},
    {.name = "BitwiseXor", .arity = 2, .portable = {[COMPUTE_I64] = WRAPPING(xor)}},
    {.name = "BitwiseNot", .arity = 1, .portable = {[COMPUTE_I64] = WRAPPING(not)}},
    {.name = "ShiftLeft", .arity = 2, .portable = {[COMPUTE_I64] = WRAPPING(shift_left)}},
    {.name = "ShiftRight", .arity = 2,
     .portable = {[COMPUTE_I64] = shift_right_i64, shift_right_u64}},
};
/* clang-format on */

const Function *function_find(const char *name) {
    for (int i = 0; i < COUNT_OF(functions); i++)
        if (*functions[i].name == *name && same_text(functions[i].name, name)) return &functions[i];
    return NULL;
}

static ComputeType compute_type_of(DType t) {
    switch (t) {
    case DTYPE_F64: return COMPUTE_F64;
    case DTYPE_U64: return COMPUTE_U64;
    case DTYPE_BOOL: return COMPUTE_BOOL;
    default: return dtype_is_float(t) ? COMPUTE_F32 : COMPUTE_I64;
    }
}

DType dtype_widened(DType t) {
    static const DType types[N_COMPUTE_TYPES] = {DTYPE_F32, DTYPE_F64, DTYPE_I64, DTYPE_U64,
                                                 DTYPE_BOOL};
    return types[compute_type_of(t)];
}

static Loop vector_loop(const char *function, bool doubles) {
    if (cpu_has(ISA_AVX512)) return (doubles ? double_loop_avx512 : float_loop_avx512)(function);
    return cpu_has(ISA_AVX2) ? (doubles ? double_loop_avx2 : float_loop_avx2)(function) : NULL;
}

Loop function_loop(const Function *f, DType t) {
    ComputeType compute = compute_type_of(t);
    Loop fast = dtype_is_float(t) ? vector_loop(f->name, compute == COMPUTE_F64) : NULL;
    return fast ? fast : f->portable[compute];
}

Loop select_loop(int size) {
    Loop fast = size == sizeof(float) ? vector_loop("Where", false) : NULL;
    if (fast) return fast;
    switch (size) {
    case 1: return select_8;
    case 2: return select_16;
    case 4: return select_32;
    default: return select_64;
    }
}

static inline int64_t saturated(double x, int64_t least, int64_t most) {
    if (isnan(x)) return 0;
    if (x <= (double)least) return least;
    return x >= (double)most ? most : (int64_t)x;
}

#define CONVERSIONS(F)                                                                             \
    F(F16, uint16_t, F32, float, f16_to_f32(a))                                                    \
    F(F32, float, F16, uint16_t, f32_to_f16(a))                                                    \
    F(BF16, uint16_t, F32, float, bf16_to_f32(a))                                                  \
    F(F32, float, BF16, uint16_t, f32_to_bf16(a))                                                  \
    F(F32, float, F64, double, a)                                                                  \
    F(F64, double, F32, float, a)                                                                  \
    F(I8, int8_t, I64, int64_t, a)                                                                 \
    F(U8, uint8_t, I64, int64_t, a)                                                                \
    F(I16, int16_t, I64, int64_t, a)                                                               \
    F(U16, uint16_t, I64, int64_t, a)                                                              \
    F(I32, int32_t, I64, int64_t, a)                                                               \
    F(U32, uint32_t, I64, int64_t, a)                                                              \
    F(BOOL, uint8_t, I64, int64_t, a != 0)                                                         \
    F(I64, int64_t, I8, uint8_t, a)                                                                \
    F(I64, int64_t, U8, uint8_t, a)                                                                \
    F(I64, int64_t, I16, uint16_t, a)                                                              \
    F(I64, int64_t, U16, uint16_t, a)                                                              \
    F(I64, int64_t, I32, uint32_t, a)                                                              \
    F(I64, int64_t, U32, uint32_t, a)                                                              \
    F(I64, int64_t, BOOL, uint8_t, a != 0)                                                         \
    F(I8, int8_t, F32, float, a)                                                                   \
    F(U8, uint8_t, F32, float, a)                                                                  \
    F(I32, int32_t, F32, float, a)                                                                 \
    F(I64, int64_t, F32, float, a)                                                                 \
    F(BOOL, uint8_t, F32, float, a != 0)                                                           \
    F(F32, float, I8, int8_t, saturated(a, INT8_MIN, INT8_MAX))                                    \
    F(F32, float, U8, uint8_t, saturated(a, 0, UINT8_MAX))                                         \
    F(F32, float, I32, int32_t, saturated(a, INT32_MIN, INT32_MAX))                                \
    F(F32, float, I64, int64_t, saturated(a, INT64_MIN, INT64_MAX))                                \
    F(F64, double, I32, int32_t, saturated(a, INT32_MIN, INT32_MAX))                               \
    F(F64, double, I64, int64_t, saturated(a, INT64_MIN, INT64_MAX))                               \
    F(I64, int64_t, F64, double, a)                                                                \
    F(F32, float, I16, int16_t, saturated(a, INT16_MIN, INT16_MAX))                                \
    F(F32, float, U16, uint16_t, saturated(a, 0, UINT16_MAX))                                      \
    F(F32, float, BOOL, uint8_t, a != 0)

#define DEFINE_CONVERSION(from, From, to, To, expression)                                          \
    LOOP(from##_to_##to, 1, From, To, expression)
CONVERSIONS(DEFINE_CONVERSION)

Loop conversion_loop(DType from, DType to) {
#define TABLE_ENTRY(from, From, to, To, expression) [DTYPE_##from][DTYPE_##to] = from##_to_##to,
    static const Loop loops[DTYPE_END][DTYPE_END] = {CONVERSIONS(TABLE_ENTRY)};
    Loop fast = cpu_has(ISA_AVX2) ? conversion_loop_avx2(from, to) : NULL;
    return fast ? fast : loops[from][to];
}
