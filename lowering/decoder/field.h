/* A field is a tensor that is known for all of a decoder's lengths at once: a shape, the positions,
 * a mask. It is in pieces. Each is a set of indices and lengths, given by inequalities, on which
 * the elements are one affine form, or one float.
 *
 * Whatever makes a field gives NULL if the result cannot be written so. */
#pragma once

#include "lowering/decoder/affine.h"
#include "ops/build.h"

/* The lengths for which everything is to hold. */
typedef struct {
    Arena *arena;
    Inequalities known;
} Lengths;

/* A shape, in terms of the lengths. */
typedef struct {
    int rank;
    Affine dims[MAX_FIELD_RANK];
} Extent;

typedef struct {
    Inequalities where;
    Affine value;  /* Of integers and bools. */
    double number; /* Of floats. */
} Piece;

static inline Piece piece_of_one(DType dtype) {
    return dtype_is_float(dtype) ? (Piece){.number = 1} : (Piece){.value = affine_constant(1)};
}

typedef struct {
    DType dtype;
    Extent extent;
    VEC(Piece) pieces; /* None has the index of an axis of length 1. */
    bool reads_mask;
    Affine mask_index; /* Then the flat index of the element that VAR_MASK stands for. */
    bool is_unknown;   /* Only while it is being made. */
} Field;

#define INEQUALITIES(...)                                                                          \
    ((Inequalities){.at = (Affine[]){__VA_ARGS__}, .n = COUNT_OF(((Affine[]){__VA_ARGS__}))})
#define EVERYWHERE ((Inequalities){0})

/* Whether a form in the lengths is at least 0 for all of them. */
bool always_holds(const Lengths *l, Affine form);

/* ---- Extents */

/* The index along an axis; 0 if its length is 1. */
Affine extent_index(const Extent *e, int axis);
Affine extent_flat_index(const Extent *e);
Affine extent_product(const Extent *e, int from, int to);
bool extent_equal(const Extent *a, const Extent *b);

/* NumPy's broadcast. `out` may be either. */
bool extent_broadcast(const Extent *a, const Extent *b, Extent *out);

/* Whether `from` has as many elements. One length of -1 in `to` is worked out. */
bool extent_fit_reshape(const Extent *from, Extent *to);

/* ---- Making fields piece by piece */

Field *field_begin(const Lengths *l, DType dtype, const Extent *e);

/* The piece, as far as it lies `within`. */
void field_add(const Lengths *l, Field *f, Piece piece, Inequalities within);

/* As far as it lies `within`, `f` is `from` at `indices`, which has one form for each axis. */
void field_add_from(const Lengths *l, Field *f, const Field *from, const Affine *indices,
                    Inequalities within);

const Field *field_end(Field *f);

/* ---- Making whole ones */

/* One piece everywhere. */
const Field *field_of(const Lengths *l, DType dtype, const Extent *e, Piece piece);

/* Elements from `from`, at `indices` as above. */
const Field *field_from(const Lengths *l, const Extent *e, const Field *from,
                        const Affine *indices);

enum { MAX_LISTED_ELEMENTS = 32 };

/* From its elements in order, of which there are at most that many. */
const Field *field_of_list(const Lengths *l, DType dtype, const Extent *e, const Piece *elements);

/* Of a tensor in memory that is affine, banded along its last two axes, or small. */
const Field *field_of_tensor(const Lengths *l, const Tensor *t);

const Field *field_expand(const Lengths *l, const Field *f, const Extent *to);

/* If it only regroups axes along which the field is constant. */
const Field *field_reshape(const Lengths *l, const Field *f, const Extent *to);

/* `b` folds the op on constant pieces. */
const Field *field_apply(const Lengths *l, Builder *b, const OpDef *op, Attrs attrs,
                         const Field *const *operands, int n);

/* ---- Questions */

/* False only if it is proved that no element of the piece lies `within`. */
bool field_may_reach(const Lengths *l, const Field *f, const Piece *piece, Inequalities within);

/* Its one piece, if that covers it all; else NULL. */
const Piece *field_single(const Field *f);

/* Whether every element is that form. */
bool field_is(const Lengths *l, const Field *f, Affine form);
