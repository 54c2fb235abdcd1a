#include "driver/check/compare.h"

#include <inttypes.h>
#include <math.h>

#include "base/text.h"

double dtype_epsilon(DType t) {
    switch (t) {
    case DTYPE_BF16: return 0x1p-7;
    case DTYPE_F16: return 0x1p-10;
    case DTYPE_F32: return 0x1p-23;
    case DTYPE_F64: return 0x1p-52;
    default: return 0;
    }
}

static double distance(const Tensor *actual, const Tensor *expected, int64_t i) {
    double x = tensor_double(actual, i), y = tensor_double(expected, i);
    if (x != y && isnan(x) != isnan(y)) return INFINITY;
    if (x != y) return isnan(x) ? 0 : fabs(x - y);
    /* Large integers can differ by less than a double shows. */
    bool integers = dtype_is_int(actual->type.dtype) && dtype_is_int(expected->type.dtype);
    return integers && tensor_int(actual, i) != tensor_int(expected, i);
}

Difference compare_tensors(const Tensor *actual, const Tensor *expected, Tolerance tolerance) {
    Difference d = {.other_shape = !same_shape(&actual->type, &expected->type)};
    if (d.other_shape) return d;
    double usual = fmax(1e-4, 4 * dtype_epsilon(actual->type.dtype)), worst = 0;
    double rtol = tolerance.rtol < 0 ? usual : tolerance.rtol;
    double atol = tolerance.atol < 0 ? usual : tolerance.atol;
    if (!dtype_is_float(actual->type.dtype)) rtol = atol = 0;
    for (int64_t i = 0, n = type_elements(&actual->type); i < n; i++) {
        double gap = distance(actual, expected, i);
        if (gap == 0) continue;
        d.largest = fmax(d.largest, gap);
        if (isfinite(gap) && gap <= atol + rtol * fabs(tensor_double(expected, i))) continue;
        d.n_beyond++;
        if (gap <= worst) continue;
        worst = gap;
        d.worst_index = i;
        d.worst_actual = tensor_double(actual, i);
        d.worst_expected = tensor_double(expected, i);
    }
    return d;
}

const char *difference_text(Arena *a, const Tensor *actual, const Tensor *expected, Difference d) {
    const Type *type = &actual->type;
    if (d.other_shape)
        return arena_printf(a, "its type is %s instead of %s", type_text(a, type),
                            type_text(a, &expected->type));
    Text t = {.arena = a};
    text_printf(&t, "%" PRId64 " of %" PRId64 " elements differ, the worst at [", d.n_beyond,
                type_elements(type));
    for (int axis = 0; axis < type->rank; axis++)
        text_printf(&t, "%s%" PRId64, axis ? "," : "",
                    d.worst_index / dims_product(type->dims, axis + 1, type->rank) %
                        type->dims[axis]);
    text_printf(&t, "]: %.9g instead of %.9g", d.worst_actual, d.worst_expected);
    return text_string(&t);
}

double rms_distance(const Tensor *actual, const Tensor *expected) {
    if (actual && !same_shape(&actual->type, &expected->type)) return INFINITY;
    const int64_t n = type_elements(&expected->type);
    double sum = 0;
    for (int64_t i = 0; i < n; i++) {
        double size = tensor_double(expected, i);
        double gap = actual ? distance(actual, expected, i) : isfinite(size) ? size : 0;
        sum += gap * gap;
    }
    return sqrt(sum / (double)max_i64(n, 1));
}

Status copy_tensor(Arena *a, const Tensor *from, Tensor *to) {
    const Tensor original = *from;
    TRY(tensor_allocate(a, NO_LOC, &original.type, to));
    return tensor_read(&original, 0, type_bytes(&original.type), to->data);
}
