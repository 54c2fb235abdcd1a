#include "lowering/decoder/field.h"

#include "ops/shape.h"

enum { MAX_PIECES = 128 };

bool always_holds(const Lengths *l, Affine form) {
    return !may_hold((Inequalities[]){l->known, INEQUALITIES(affine_opposite(form))}, 2);
}

/* ---- Extents */

static int variable_of(const Extent *e, int axis) { return VAR_INDEX + e->rank - 1 - axis; }

Affine extent_index(const Extent *e, int axis) {
    return affine_is(e->dims[axis], 1) ? affine_constant(0) : affine_variable(variable_of(e, axis));
}

Affine extent_product(const Extent *e, int from, int to) {
    Affine product = affine_constant(1);
    for (int axis = from; axis < to; axis++) product = affine_times(product, e->dims[axis]);
    return product;
}

Affine extent_flat_index(const Extent *e) {
    Affine flat = affine_constant(0);
    for (int axis = 0; axis < e->rank; axis++)
        flat = affine_add(affine_times(flat, e->dims[axis]), 1, extent_index(e, axis));
    return flat;
}

bool extent_equal(const Extent *a, const Extent *b) {
    bool equal = a->rank == b->rank;
    for (int axis = 0; equal && axis < a->rank; axis++)
        equal = affine_equal(a->dims[axis], b->dims[axis]);
    return equal;
}

bool extent_broadcast(const Extent *a, const Extent *b, Extent *out) {
    Extent wide = a->rank >= b->rank ? *a : *b;
    const Extent *narrow = a->rank >= b->rank ? b : a;
    for (int axis = 0; axis < narrow->rank; axis++) {
        Affine *dim = &wide.dims[wide.rank - narrow->rank + axis];
        if (affine_is(narrow->dims[axis], 1)) continue;
        if (!affine_is(*dim, 1) && !affine_equal(*dim, narrow->dims[axis])) return false;
        *dim = narrow->dims[axis];
    }
    *out = wide;
    return true;
}

bool extent_fit_reshape(const Extent *from, Extent *to) {
    Extent left = *from;
    Affine wanted = affine_constant(1), *open = NULL;
    for (Affine *dim = to->dims; dim < to->dims + to->rank; dim++) {
        int same = 0;
        while (same < left.rank && !affine_equal(left.dims[same], *dim)) same++;
        if (same < left.rank)
            left.dims[same] = affine_constant(1);
        else if (affine_is(*dim, -1) && !open)
            open = dim;
        else
            wanted = affine_times(wanted, *dim);
    }
    Affine rest = extent_product(&left, 0, left.rank);
    if (!open) return affine_equal(rest, wanted) || (rest.is_unknown && wanted.is_unknown);
    *open = affine_over(rest, wanted.constant);
    return affine_is_constant(wanted) && (!open->is_unknown || rest.is_unknown);
}

/* ---- Piece by piece */

bool field_may_reach(const Lengths *l, const Field *f, const Piece *piece, Inequalities within) {
    Affine rows[3 * MAX_FIELD_RANK];
    Inequalities inside = {.at = rows};
    for (int axis = 0; axis < f->extent.rank; axis++) {
        int variable = variable_of(&f->extent, axis);
        Affine index = affine_variable(variable);
        rows[inside.n++] = index;
        rows[inside.n++] = affine_opposite(affine_minus(index, f->extent.dims[axis]));
        rows[inside.n++] = affine_variable(variable - VAR_INDEX + VAR_INDEX_TIMES_PAST);
    }
    return may_hold((Inequalities[]){piece->where, within, inside, l->known}, 4);
}

Field *field_begin(const Lengths *l, DType dtype, const Extent *e) {
    Field *f = NEW(l->arena, Field);
    f->dtype = dtype;
    f->extent = *e;
    return f;
}

/* A form in the indices of `e`, at `indices`, which are by axis. */
static Affine at_indices(Affine form, const Extent *e, const Affine *indices) {
    Affine by_variable[MAX_FIELD_RANK] = {0};
    for (int axis = 0; axis < e->rank; axis++) by_variable[e->rank - 1 - axis] = indices[axis];
    return affine_substitute(form, by_variable);
}

static Affine without_unit_axes(const Field *f, Affine form) {
    for (int axis = 0; axis < f->extent.rank; axis++) {
        int variable = variable_of(&f->extent, axis);
        if (affine_is(f->extent.dims[axis], 1))
            form.of[variable] = form.of[variable - VAR_INDEX + VAR_INDEX_TIMES_PAST] = 0;
    }
    return form;
}

void field_add(const Lengths *l, Field *f, Piece piece, Inequalities within) {
    Piece kept = {.value = without_unit_axes(f, piece.value), .number = piece.number};
    for (int i = 0; i < piece.where.n + within.n && !f->is_unknown; i++) {
        Affine row =
            without_unit_axes(f, i < within.n ? within.at[i] : piece.where.at[i - within.n]);
        f->is_unknown = row.is_unknown;
        if (affine_is_constant(row) && row.constant < 0) return;
        bool is_new = !affine_is_constant(row);
        for (int k = 0; is_new && k < kept.where.n; k++)
            is_new = !affine_equal(kept.where.at[k], row);
        if (is_new && field_may_reach(l, f, &(Piece){0}, INEQUALITIES(affine_opposite(row))))
            PUSH(l->arena, &kept.where, row);
    }
    if (f->is_unknown || (kept.where.n && !field_may_reach(l, f, &kept, EVERYWHERE))) return;
    PUSH(l->arena, &f->pieces, kept);
    f->is_unknown = f->pieces.n > MAX_PIECES;
}

static void read_mask_at(Field *f, Affine index) {
    index = without_unit_axes(f, index);
    f->is_unknown |= index.is_unknown || (f->reads_mask && !affine_equal(f->mask_index, index));
    f->reads_mask = true;
    f->mask_index = index;
}

void field_add_from(const Lengths *l, Field *f, const Field *from, const Affine *indices,
                    Inequalities within) {
    int n_before = f->pieces.n;
    for (int i = 0; i < from->pieces.n; i++) {
        Piece piece = from->pieces.at[i];
        piece.value = at_indices(piece.value, &from->extent, indices);
        piece.where.at = COPY_ARRAY(l->arena, Affine, piece.where.at, piece.where.n);
        for (int k = 0; k < piece.where.n; k++)
            piece.where.at[k] = at_indices(piece.where.at[k], &from->extent, indices);
        field_add(l, f, piece, within);
    }
    if (from->reads_mask && f->pieces.n > n_before)
        read_mask_at(f, at_indices(from->mask_index, &from->extent, indices));
}

const Field *field_end(Field *f) {
    if (f->is_unknown) return NULL;
    for (int i = 1; i < f->pieces.n; i++)
        if (!affine_equal(f->pieces.at[i].value, f->pieces.at[0].value) ||
            f->pieces.at[i].number != f->pieces.at[0].number)
            return f;
    if (f->pieces.n) f->pieces.n = 1, f->pieces.at[0].where = EVERYWHERE;
    f->reads_mask = false;
    return f;
}

/* ---- Whole fields */

const Field *field_of(const Lengths *l, DType dtype, const Extent *e, Piece piece) {
    Field *f = field_begin(l, dtype, e);
    field_add(l, f, piece, EVERYWHERE);
    return field_end(f);
}

const Field *field_from(const Lengths *l, const Extent *e, const Field *from,
                        const Affine *indices) {
    Field *f = field_begin(l, from->dtype, e);
    field_add_from(l, f, from, indices, EVERYWHERE);
    return field_end(f);
}

static void add_between(const Lengths *l, Field *f, Piece piece, Affine form, int64_t least,
                        int64_t most) {
    field_add(l, f, piece,
              INEQUALITIES(affine_plus(form, -least), affine_plus(affine_negated(form), most)));
}

const Field *field_of_list(const Lengths *l, DType dtype, const Extent *e, const Piece *elements) {
    Field *f = field_begin(l, dtype, e);
    int64_t count = extent_product(e, 0, e->rank).constant;
    for (int64_t i = 0; i < count; i++) add_between(l, f, elements[i], extent_flat_index(e), i, i);
    return field_end(f);
}

static Piece piece_at(const Tensor *t, int64_t index) {
    if (dtype_is_float(t->type.dtype)) return (Piece){.number = tensor_double(t, index)};
    return (Piece){.value = affine_constant(tensor_int(t, index))};
}

static const Field *affine_field(const Lengths *l, const Tensor *t, const Extent *e) {
    const Type *type = &t->type;
    if (!dtype_is_int(type->dtype)) return NULL;
    Affine form = affine_constant(tensor_int(t, 0));
    uint64_t first = (uint64_t)form.constant, steps[MAX_FIELD_RANK] = {0};
    for (int axis = 0; axis < type->rank; axis++) {
        if (type->dims[axis] == 1) continue;
        Affine next = piece_at(t, dims_product(type->dims, axis + 1, type->rank)).value;
        Affine step = affine_minus(next, affine_constant(form.constant));
        if (step.is_unknown || step.constant != (int32_t)step.constant) return NULL;
        steps[axis] = (uint64_t)step.constant;
        form.of[variable_of(e, axis)] = step.constant;
    }
    for (int64_t i = 0, count = type_elements(type); i < count; i++) {
        uint64_t expected = first;
        for (int64_t axis = type->rank - 1, rest = i; axis >= 0; rest /= type->dims[axis--])
            expected += steps[axis] * (uint64_t)(rest % type->dims[axis]);
        if (expected != (uint64_t)tensor_int(t, i)) return NULL;
    }
    return field_of(l, type->dtype, e, (Piece){.value = form});
}

/* One matrix, repeated, each of whose diagonals is constant. A run of equal ones is a piece. */
static const Field *banded_field(const Lengths *l, const Tensor *t, const Extent *e) {
    const int rank = e->rank;
    const int64_t columns = rank > 0 ? t->type.dims[rank - 1] : 1;
    const int64_t rows = rank > 1 ? t->type.dims[rank - 2] : 1;
    const int64_t size = dtype_size(t->type.dtype), row_bytes = columns * size;
    const char *data = t->data;
    for (int64_t row = 1; row < type_elements(&t->type) / columns; row++) {
        const char *own = data + row * row_bytes;
        if (row < rows ? memcmp(own + size, own - row_bytes, (size_t)(row_bytes - size)) != 0
                       : memcmp(own, own - rows * row_bytes, (size_t)row_bytes) != 0)
            return NULL;
    }
    Field *f = field_begin(l, t->type.dtype, e);
    Affine diagonal = rank > 0 ? extent_index(e, rank - 1) : affine_constant(0);
    if (rank > 1) diagonal = affine_minus(diagonal, extent_index(e, rank - 2));
    for (int64_t first = 1 - rows, d = first; d < columns && !f->is_unknown; d++) {
        int64_t own = d < 0 ? -d * columns : d, next = d < 0 ? own - columns : own + 1;
        if (d + 1 < columns && memcmp(data + own * size, data + next * size, (size_t)size) == 0)
            continue;
        add_between(l, f, piece_at(t, own), diagonal, first, d);
        first = d + 1;
    }
    return field_end(f);
}

const Field *field_of_tensor(const Lengths *l, const Tensor *t) {
    if (t->type.rank > MAX_FIELD_RANK) return NULL;
    Extent e = {.rank = t->type.rank};
    for (int axis = 0; axis < e.rank; axis++) e.dims[axis] = affine_constant(t->type.dims[axis]);
    int64_t count = type_elements(&t->type);
    const Field *f = count ? affine_field(l, t, &e) : NULL;
    if (!f && count) f = banded_field(l, t, &e);
    if (f || count > MAX_LISTED_ELEMENTS) return f;
    Piece elements[MAX_LISTED_ELEMENTS];
    for (int64_t i = 0; i < count; i++) elements[i] = piece_at(t, i);
    return field_of_list(l, t->type.dtype, &e, elements);
}

const Field *field_expand(const Lengths *l, const Field *f, const Extent *to) {
    Field *wide = COPY_ARRAY(l->arena, Field, f, 1);
    return extent_broadcast(&f->extent, to, &wide->extent) ? wide : NULL;
}

/* Axes are paired from the last, as far as they are equal. The other indices become unknown. */
const Field *field_reshape(const Lengths *l, const Field *f, const Extent *to) {
    const Extent *from = &f->extent;
    Affine indices[MAX_FIELD_RANK] = {0};
    bool is_paired = true;
    for (int axis = from->rank - 1, own = to->rank - 1; axis >= 0; axis--) {
        if (affine_is(from->dims[axis], 1)) continue;
        while (own >= 0 && affine_is(to->dims[own], 1)) own--;
        is_paired = is_paired && own >= 0 && affine_equal(from->dims[axis], to->dims[own]);
        indices[axis] = is_paired ? extent_index(to, own--) : (Affine){.is_unknown = true};
    }
    Field source = *f, *result = field_begin(l, f->dtype, to);
    if (f->reads_mask && affine_equal(f->mask_index, extent_flat_index(from))) {
        source.reads_mask = false;
        read_mask_at(result, extent_flat_index(to));
    }
    field_add_from(l, result, &source, indices, EVERYWHERE);
    for (int i = 0; i < result->pieces.n; i++)
        result->is_unknown |= result->pieces.at[i].value.is_unknown;
    return field_end(result);
}

/* ---- Elementwise ops */

enum { MAX_OPERANDS = 3 };

typedef struct {
    const Lengths *lengths;
    Builder *builder;
    const OpDef *op;
    Attrs attrs;
    const Field *const *operands;
    int n;
    Piece chosen[MAX_OPERANDS]; /* One of each operand. */
    Field *result;
} Application;

static Value *build_on_constants(const Application *x) {
    Value *in[MAX_OPERANDS];
    for (int i = 0; i < x->n; i++) {
        DType dtype = x->operands[i]->dtype;
        in[i] = dtype_is_float(dtype)
                    ? build_scalar(x->builder, dtype, x->chosen[i].number)
                    : build_int_scalar(x->builder, dtype, x->chosen[i].value.constant);
    }
    return build(x->builder, x->op, (Values){in, x->n}, x->attrs);
}

/* For an op whose result is `values[0]`, `[1]` or `[2]` as a - b is below 0, 0, or above. */
static void add_by_sign(const Application *x, Inequalities where, Affine a, Affine b,
                        const Affine values[3]) {
    Affine difference = affine_minus(a, b);
    for (int first = 0, last; first < 3; first = last + 1) {
        for (last = first; last < 2 && affine_equal(values[last + 1], values[first]);) last++;
        Affine rows[2];
        Inequalities sign = {.at = rows};
        if (first > 0) rows[sign.n++] = affine_plus(difference, 1 - first);
        if (last < 2) rows[sign.n++] = affine_plus(affine_negated(difference), last - 1);
        field_add(x->lengths, x->result, (Piece){.where = where, .value = values[first]}, sign);
    }
}

static bool add_comparison(const Application *x, Inequalities where, Affine a, Affine b) {
    const Affine no = affine_constant(0), yes = affine_constant(1);
    const struct {
        const OpDef *op;
        Affine values[3];
    } rules[] = {{&op_Less, {yes, no, no}},
                 {&op_LessOrEqual, {yes, yes, no}},
                 {&op_Greater, {no, no, yes}},
                 {&op_GreaterOrEqual, {no, yes, yes}},
                 {&op_Equal, {no, yes, no}},
                 {&op_Cast, {yes, no, yes}},
                 {&op_Min, {a, a, b}},
                 {&op_Max, {b, a, a}},
                 {&op_Abs, {affine_negated(a), a, a}}};
    bool fits = x->op == &op_Cast ? x->result->dtype == DTYPE_BOOL : x->n == 2 || x->op == &op_Abs;
    for (int i = 0; fits && i < COUNT_OF(rules); i++) {
        if (rules[i].op != x->op) continue;
        add_by_sign(x, where, a, b, rules[i].values);
        return true;
    }
    return false;
}

/* Narrower integers than those of indices might wrap. */
static bool find_arithmetic(const Application *x, Affine a, Affine b, Affine *out) {
    if (!(DTYPE_BIT(x->result->dtype) & INDEX_TYPES)) return false;
    if (x->op == &op_Cast) return *out = a, true;
    if (x->op == &op_Add) return *out = affine_add(a, 1, b), true;
    if (x->op == &op_Sub) return *out = affine_minus(a, b), true;
    if (x->op == &op_Neg) return *out = affine_negated(a), true;
    if (x->op == &op_Mul) return *out = affine_times(a, b), true;
    *out = affine_over(a, b.constant);
    return x->op == &op_Div && affine_is_constant(b) && !out->is_unknown;
}

static void add_chosen(const Application *x, Inequalities where) {
    bool all_constant = true;
    for (int i = 0; i < x->n; i++) all_constant &= affine_is_constant(x->chosen[i].value);
    Affine a = x->chosen[0].value, b = x->n > 1 ? x->chosen[1].value : affine_constant(0);
    Piece piece = {0};
    if (x->op == &op_Where) {
        piece = x->chosen[a.constant ? 1 : 2];
    } else if (all_constant) {
        const Tensor *folded = build_peek(x->builder, build_on_constants(x));
        x->result->is_unknown |= !folded;
        if (folded) piece = piece_at(folded, 0);
    } else if (!find_arithmetic(x, a, b, &piece.value)) {
        if (!add_comparison(x, where, a, b)) x->result->is_unknown = true;
        return;
    }
    piece.where = where;
    field_add(x->lengths, x->result, piece, EVERYWHERE);
}

static void choose_pieces(Application *x, int operand, Inequalities where) {
    if (operand == x->n || operand == MAX_OPERANDS) { /* The second is for the compiler. */
        add_chosen(x, where);
        return;
    }
    const Field *f = x->operands[operand];
    for (int i = 0; i < f->pieces.n && !x->result->is_unknown; i++) {
        const Piece *piece = &f->pieces.at[i];
        if (where.n && piece->where.n && !field_may_reach(x->lengths, x->result, piece, where))
            continue;
        Inequalities both = {0};
        for (int k = 0; k < where.n; k++) PUSH(x->lengths->arena, &both, where.at[k]);
        for (int k = 0; k < piece->where.n; k++) PUSH(x->lengths->arena, &both, piece->where.at[k]);
        x->chosen[operand] = *piece;
        choose_pieces(x, operand + 1, both);
    }
}

const Field *field_apply(const Lengths *l, Builder *b, const OpDef *op, Attrs attrs,
                         const Field *const *operands, int n) {
    if (n > MAX_OPERANDS) return NULL;
    Application x = {
        .lengths = l, .builder = b, .op = op, .attrs = attrs, .operands = operands, .n = n};
    Extent e = {0};
    for (int i = 0; i < n; i++) {
        if (!operands[i] || !extent_broadcast(&e, &operands[i]->extent, &e)) return NULL;
        x.chosen[i] = (Piece){.value = affine_constant(1), .number = 1};
    }
    x.result = field_begin(l, build_on_constants(&x)->type.dtype, &e);
    for (int i = 0; i < n; i++)
        if (operands[i]->reads_mask) read_mask_at(x.result, operands[i]->mask_index);
    choose_pieces(&x, 0, EVERYWHERE);
    return field_end(x.result);
}

/* ---- Questions */

const Piece *field_single(const Field *f) { return f && f->pieces.n == 1 ? f->pieces.at : NULL; }

bool field_is(const Lengths *l, const Field *f, Affine form) {
    for (int i = 0; f && i < f->pieces.n; i++) {
        const Piece *piece = &f->pieces.at[i];
        Affine excess = affine_minus(piece->value, form);
        if (field_may_reach(l, f, piece, INEQUALITIES(affine_plus(excess, -1))) ||
            field_may_reach(l, f, piece, INEQUALITIES(affine_opposite(excess))))
            return false;
    }
    return f && !dtype_is_float(f->dtype);
}
