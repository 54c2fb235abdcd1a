#include "kernels/formula.h"

#include "base/text.h"
#include "kernels/integer/integer_kernel.h"

static int add_term(Formula *f, Term term) {
    PUSH(f->arena, &f->terms, term);
    return f->terms.n - 1;
}

static DType dtype_of(const Formula *f, int term) { return f->terms.at[term].dtype; }

int formula_input(Formula *f, DType dtype) {
    f->n_inputs++;
    return add_term(f, (Term){dtype});
}

int formula_convert(Formula *f, int term, DType to) {
    DType from = dtype_of(f, term), wide = dtype_widened(from);
    if (from == to) return term;
    Loop loop = conversion_loop(from, to);
    if (!loop && wide != from) return formula_convert(f, formula_convert(f, term, wide), to);
    return add_term(f, (Term){.dtype = to, .loop = loop, .arity = 1, .args = {term}});
}

static int apply_where(Formula *f, const int *args) {
    DType dtype = dtype_of(f, args[1]);
    if (dtype_of(f, args[0]) != DTYPE_BOOL || dtype_of(f, args[2]) != dtype) return -1;
    return add_term(f, (Term){.dtype = dtype,
                              .loop = select_loop(dtype_size(dtype)),
                              .arity = 3,
                              .args = {args[0], args[1], args[2]}});
}

/* Of a value, an f32 scale and a zero point, which has the type of the bytes. */
static int apply_quantisation(Formula *f, const int *args, bool to_bytes) {
    const IntegerKernel *kernel = integer_kernel();
    DType bytes = dtype_of(f, args[2]);
    if ((bytes != DTYPE_U8 && bytes != DTYPE_I8) || dtype_of(f, args[1]) != DTYPE_F32 ||
        dtype_of(f, args[0]) != (to_bytes ? DTYPE_F32 : bytes))
        return -1;
    const Loop *loops = to_bytes ? kernel->quantise : kernel->dequantise;
    return add_term(f, (Term){.dtype = to_bytes ? bytes : DTYPE_F32,
                              .loop = loops[bytes == DTYPE_I8],
                              .arity = 3,
                              .args = {args[0], args[1], args[2]}});
}

static Arithmetic arithmetic_of(const char *function) {
    if (same_text(function, "Add")) return ARITHMETIC_ADD;
    if (same_text(function, "Sub")) return ARITHMETIC_SUB;
    return same_text(function, "Mul") ? ARITHMETIC_MUL : ARITHMETIC_NONE;
}

int formula_apply(Formula *f, const char *function, const int *args, int n_args) {
    const Function *found = function_find(function);
    if (!found) {
        if (same_text(function, "Where")) return n_args == 3 ? apply_where(f, args) : -1;
        if (same_text(function, "to_bytes") || same_text(function, "from_bytes"))
            return n_args == 3 ? apply_quantisation(f, args, same_text(function, "to_bytes")) : -1;
        DType to = dtype_from_name(function);
        return to != DTYPE_UNKNOWN && n_args == 1 ? formula_convert(f, args[0], to) : -1;
    }
    if (n_args != found->arity) return -1;
    DType dtype = dtype_of(f, args[0]), wide = dtype_widened(dtype);
    Term term = {.dtype = found->predicate ? DTYPE_BOOL : wide,
                 .loop = function_loop(found, dtype),
                 .arity = n_args};
    if (!term.loop) return -1;
    if (dtype_is_float(wide)) term.arithmetic = arithmetic_of(function);
    for (int i = 0; i < n_args; i++) {
        if (dtype_of(f, args[i]) != dtype) return -1;
        term.args[i] = formula_convert(f, args[i], wide);
    }
    int result = add_term(f, term);
    return found->predicate ? result : formula_convert(f, result, dtype);
}
