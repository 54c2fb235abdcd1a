/* Batches of exact products of bytes, as jobs: behind integer_matmul and integer_conv.
 *
 * The sums are those of (a - a_zero) (b - b_zero). The kernel multiplies the bytes as they are, and
 * the epilogue corrects that by the sums of B's columns and of A's rows. All of it wraps, so a
 * result that fits 32 bits is right. */
#pragma once

#include "kernels/gemm/gemm.h"
#include "kernels/integer/integer_kernel.h"

/* ---- A */

/* Whether the kernel can read such bytes where they lie, in runs of `run` adjacent ones. */
static inline bool integer_reads_in_place(const IntegerKernel *kernel, DType dtype, int64_t run) {
    return kernel->group == STEP_BYTES && kernel->signed_codes == (dtype == DTYPE_I8) && run > 0 &&
           run % STEP_BYTES == 0;
}

/* The type of A's elements in the kernel's own form. */
static inline DType integer_code_type(const IntegerKernel *kernel) {
    return kernel->group != STEP_BYTES ? DTYPE_U16 : kernel->signed_codes ? DTYPE_I8 : DTYPE_U8;
}

/* Copies `a` into that form, as the part from `before` on of a dense tensor of the shape `padded`.
 * The rest gets the zero point. The last axis is not padded. Operands: a, its optional zero point,
 * and a result of type `*room`: a vector, with some elements to spare for the kernel's last loads.
 */
Job integer_stage_job(Arena *arena, const IntegerKernel *kernel, const View *a, const Type *padded,
                      const int64_t *before, Type *room);

/* ---- B */

/* A packed matrix is the sums of its columns, its panels, and a panel of one vector of ones, with
 * which the kernel sums A's rows. Its depth is in runs, each padded with zeros to whole steps. */
typedef struct {
    int64_t steps, width;         /* The width is of whole vectors. */
    int64_t panels, ones, length; /* In bytes from its start. */
} IntegerPacking;

IntegerPacking integer_packing(const IntegerKernel *kernel, int64_t k, int64_t run, int64_t n);

/* Takes `b` and gives `packed` as gemm_pack_job does. `run` divides k, and is 0 only if k is. */
Job integer_pack_job(Arena *a, const IntegerKernel *kernel, const View *b, int n_batch_axes,
                     int64_t run, Type *packed);

/* ---- Products */

/* A job's operands: those of a Gemm up to its residual, these, and the result. All but A and B may
 * be NULL. B's zero points and the offsets, which are added to the sums, are by column. A result of
 * bytes is quantised with the last two. */
enum {
    INTEGER_A_ZERO = GEMM_C,
    INTEGER_B_ZERO,
    INTEGER_OFFSET,
    INTEGER_C_SCALE,
    INTEGER_C_ZERO,
    INTEGER_C,
    INTEGER_OPERANDS
};

typedef struct {
    const IntegerKernel *kernel;
    /* A is in the kernel's form, and B is packed. Operands by column follow the columns of C, whose
     * rows are dense. */
    const Gemm *gemm;
    int64_t run;          /* As in B's packing. So many elements of A's depth are adjacent. */
    DType a_type, b_type; /* Those of the zero points. */
    DType c_type;         /* i32, f32 or bytes. */
} IntegerGemm;

Job integer_gemm_job(Arena *a, const Target *target, const IntegerGemm *g);
