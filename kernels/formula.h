/* Formulas: straight-line elementwise programs over strided, broadcast operands.
 *
 * One op and a fused chain of them run the same way. The result is made in pieces that stay in
 * the L1 cache, and each step is one of kernels/simd/loops.h over a piece. A float sum, with its
 * scalar factors, is one step of kernels/simd/sum.h. Every term rounds to its own type, so fusing
 * changes no bit. */
#pragma once

#include "kernels/job.h"
#include "kernels/simd/loops.h"
#include "mesh/view.h"

enum { MAX_FORMULA_INPUTS = 16 };

typedef enum { ARITHMETIC_NONE, ARITHMETIC_ADD, ARITHMETIC_SUB, ARITHMETIC_MUL } Arithmetic;

typedef struct {
    DType dtype;
    Loop loop; /* NULL for an input, and for a conversion that has no loop. */
    int arity; /* 0 for an input. */
    int args[MAX_ARITY];
    Arithmetic arithmetic; /* Only of floats. */
} Term;

/* Start one as `Formula f = {.arena = a}`. Terms are named by their index. */
typedef struct {
    Arena *arena;
    VEC(Term) terms;
    int n_inputs;
    bool may_fuse; /* As in WeightedSum. */
} Formula;

/* All inputs come before any other term. */
int formula_input(Formula *f, DType dtype);

int formula_convert(Formula *f, int term, DType to);

/* Applies a function of kernels/simd/loops.h, "Where", "to_bytes", "from_bytes", or the name of a
 * type to convert to. Returns -1 if there is no such function of that many arguments of those
 * types. */
int formula_apply(Formula *f, const char *function, const int *args, int n_args);

/* Operands: the inputs, then the result. The inputs broadcast to the shape of `out`, which may
 * have any strides. Offsets are ignored. */
Job formula_job(const Formula *f, int result, const View *inputs, const View *out);

/* Runs a formula's job inside another kernel, on its first `n` elements. */
bool formula_run(const Job *job, const Work *w, int64_t n);

/* The same on `n` elements from `begin`. They are in `values`, which is both input 0 and the
 * result; w->data[0] is not used. */
bool formula_update(const Job *job, const Work *w, int64_t begin, int64_t n, void *values);

/* The axes from the largest stride to the smallest. Axes of length 1 stay where they are. */
void view_axis_order(const View *v, int *order);
