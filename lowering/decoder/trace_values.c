/* What is known of the lengths, and the way from a field to a value of the new graph and back. */
#include "lowering/decoder/trace.h"
#include "ops/compose.h"

void trace_refuse(const Tracer *t, const char *reason) {
    Loc loc = t->node ? node_loc(t->node) : FILE_LOC(t->builder.module->path);
    ctx_escape(t->cx, REFUSE(t->cx, loc, "%s", reason));
}

/* ---- Lengths */

void assume_lengths(Tracer *t, Affine form) { PUSH(t->arena, &t->lengths.known, form); }

void limit_length(Tracer *t, int64_t longest) {
    if (longest >= t->longest) return;
    t->longest = longest;
    Affine length = t->present_past ? t->past : affine_add(t->past, 1, t->added);
    assume_lengths(t, affine_plus(affine_negated(length), longest));
}

static bool is_of_present_past(const Tracer *t, Affine form) {
    form.of[VAR_PAST] = 0;
    return t->present_past && affine_is_constant(form);
}

static bool holds_at_present(const Tracer *t, Affine form) {
    Affine value = affine_add(affine_constant(form.constant), form.of[VAR_PAST],
                              affine_constant(t->present_past));
    trace_require(t, !value.is_unknown, FOLLOWS_LENGTH);
    return value.constant >= 0;
}

/* To the pasts at which the form is at least 0, as it is at present. */
static void narrow_past(Tracer *t, Affine form) {
    const int64_t slope = form.of[VAR_PAST];
    if (slope < 0) limit_length(t, form.constant / -slope);
    if (slope <= 0 || form.constant >= 0) return;
    t->shortest_past = max_i64(t->shortest_past, (-form.constant - 1) / slope + 1);
    assume_lengths(t, form);
}

bool decide(Tracer *t, Affine form) {
    if (affine_is_constant(form)) return form.constant >= 0;
    if (always_holds(&t->lengths, form)) return true;
    if (always_holds(&t->lengths, affine_opposite(form))) return false;
    trace_require(t, is_of_present_past(t, form), "does something else at some lengths");
    bool holds = holds_at_present(t, form);
    narrow_past(t, holds ? form : affine_opposite(form));
    return holds;
}

int64_t typed_length(const Tracer *t, Affine form) {
    if (affine_is_constant(form)) return form.constant;
    const Variable length = form.of[VAR_ENCODED] ? VAR_ENCODED : VAR_TOKENS;
    const int64_t times = form.of[length];
    form.of[length] = 0;
    trace_require(t, affine_is(form, 0) && times == (int32_t)times, FOLLOWS_LENGTH);
    return times * (length == VAR_TOKENS ? MANY_TOKENS : MANY_ENCODED);
}

static Type typed_shape(const Tracer *t, DType dtype, const Extent *e) {
    Type type = {.dtype = dtype, .rank = e->rank};
    for (int axis = 0; axis < e->rank; axis++) type.dims[axis] = typed_length(t, e->dims[axis]);
    return type;
}

Extent extent_of(Tracer *t, const Traced *x) {
    if (x->extent) return *x->extent;
    trace_require(t, x->kind == TRACED_PLAIN, "needs sizes of a cache that are not declared");
    const Type *type = &x->value->type;
    trace_require(t, type->rank <= MAX_FIELD_RANK, "has too many axes to follow");
    Extent e = {.rank = type->rank};
    for (int axis = 0; axis < e.rank; axis++) {
        const int64_t length = type->dims[axis];
        if (!t->present_past && length % MANY_TOKENS == 0)
            e.dims[axis].of[VAR_TOKENS] = length / MANY_TOKENS;
        else if (t->encoded.of[VAR_ENCODED] && length % MANY_ENCODED == 0)
            e.dims[axis].of[VAR_ENCODED] = length / MANY_ENCODED;
        else
            e.dims[axis].constant = length;
    }
    return e;
}

int axis_of(const Tracer *t, Affine axis, int rank) {
    trace_require(t, affine_is_constant(axis) && axis.constant >= -rank && axis.constant < rank,
                  "has no such axis");
    return (int)(axis.constant < 0 ? axis.constant + rank : axis.constant);
}

/* ---- Between fields and values */

Traced *traced_plain(Tracer *t, Value *value) {
    Traced x = {.kind = TRACED_PLAIN, .dtype = value->type.dtype, .value = value};
    return COPY_ARRAY(t->arena, Traced, &x, 1);
}

static const Piece *piece_at_present(Tracer *t, const Field *scalar) {
    for (int i = 0; i < scalar->pieces.n; i++) {
        const Inequalities where = scalar->pieces.at[i].where;
        bool holds = true;
        for (int k = 0; holds && k < where.n; k++)
            holds = is_of_present_past(t, where.at[k]) && holds_at_present(t, where.at[k]);
        for (int k = 0; holds && k < where.n; k++) narrow_past(t, where.at[k]);
        if (holds) return &scalar->pieces.at[i];
    }
    return NULL;
}

/* Returns their number; -1 unless there are few, and each is one piece. */
static int list_elements(Tracer *t, const Field *f, bool may_narrow, Piece *out) {
    const Extent *e = &f->extent;
    const Affine count = extent_product(e, 0, e->rank);
    if (!affine_is_constant(count) || count.constant > MAX_LISTED_ELEMENTS) return -1;
    for (int i = 0; i < count.constant; i++) {
        Affine indices[MAX_FIELD_RANK] = {0};
        for (int64_t axis = e->rank - 1, rest = i; axis >= 0; rest /= e->dims[axis--].constant)
            indices[axis].constant = rest % e->dims[axis].constant;
        const Field *scalar = field_from(&t->lengths, &(Extent){0}, f, indices);
        const Piece *piece = field_single(scalar);
        if (!piece && scalar && may_narrow) piece = piece_at_present(t, scalar);
        if (!piece) return -1;
        out[i] = (Piece){.value = piece->value, .number = piece->number};
    }
    return (int)count.constant;
}

/* NULL unless it is small, and the same at all lengths. */
static Value *build_constant(Tracer *t, const Field *f, bool may_narrow) {
    for (int axis = 0; axis < f->extent.rank; axis++)
        if (!affine_is_constant(f->extent.dims[axis])) return NULL;
    Piece elements[MAX_LISTED_ELEMENTS];
    int count = list_elements(t, f, may_narrow, elements);
    for (int i = 0; i < count; i++)
        if (!affine_is_constant(elements[i].value)) return NULL;
    if (count < 0) return NULL;
    Tensor constant = {.type = typed_shape(t, f->dtype, &f->extent),
                       .data = NEW_ARRAY(t->builder.module->arena, int64_t, count + 1)};
    for (int i = 0; i < count; i++) {
        element_set_int(f->dtype, constant.data, i, elements[i].value.constant);
        if (dtype_is_float(f->dtype))
            element_set_double(f->dtype, constant.data, i, elements[i].number);
    }
    return build_tensor(&t->builder, &constant);
}

Traced *traced_field(Tracer *t, const Field *field) {
    if (!field) return NULL;
    Value *constant = build_constant(t, field, false);
    if (constant) return traced_plain(t, constant);
    Traced x = {
        .kind = TRACED_FIELD, .dtype = field->dtype, .extent = &field->extent, .field = field};
    return COPY_ARRAY(t->arena, Traced, &x, 1);
}

const Field *field_behind(Tracer *t, const Traced *x) {
    if (x->kind != TRACED_PLAIN) return x->field;
    const Tensor *constant = build_peek(&t->builder, x->value);
    return constant ? field_of_tensor(&t->lengths, constant) : NULL;
}

/* Takes `times` the variable out of the form, and adds as many of `term` to the sum. */
static void move_term(Tracer *t, Affine *form, Affine variable, int64_t times, Value *term,
                      Value **sum) {
    Builder *b = &t->builder;
    if (!times) return;
    *form = affine_add(*form, -times, variable);
    if (times != 1) term = build2(b, &op_Mul, term, build_int_scalar(b, DTYPE_I64, times));
    *sum = *sum ? build2(b, &op_Add, *sum, term) : term;
}

/* Where tokens are many, an index along them means something only as part of a position. */
Value *build_form(Tracer *t, const Extent *e, Affine form) {
    Builder *b = &t->builder;
    Value *sum = NULL;
    if (t->present_past) move_term(t, &form, t->past, form.of[VAR_PAST], t->past_length, &sum);
    for (int axis = 0; axis < e->rank; axis++) {
        const Affine index = extent_index(e, axis);
        const int64_t times = form.of[VAR_INDEX + e->rank - 1 - axis];
        if (affine_is_constant(e->dims[axis])) {
            Value *iota = build_iota(b, DTYPE_I64, e->dims[axis].constant, axis, e->rank);
            move_term(t, &form, index, times, iota, &sum);
        } else if (affine_equal(e->dims[axis], affine_variable(VAR_TOKENS))) {
            Value *positions = build_along(b, t->positions, axis, e->rank);
            if (affine_is(t->added, 1))
                move_term(t, &form, t->past, form.of[VAR_PAST], positions, &sum);
            else
                move_term(t, &form, affine_add(t->past, 1, index), times, positions, &sum);
        }
    }
    trace_require(t, affine_is_constant(form), FOLLOWS_LENGTH);
    Value *rest = build_int_scalar(b, DTYPE_I64, form.constant);
    return !sum ? rest : form.constant ? build2(b, &op_Add, sum, rest) : sum;
}

Value *build_table_rows(Tracer *t, Value *table, int axis, Affine first, Affine count) {
    const Extent rows = {.rank = 1, .dims = {count}};
    const Piece row = {.value = affine_add(first, 1, extent_index(&rows, 0))};
    Traced *indices = traced_field(t, field_of(&t->lengths, DTYPE_I64, &rows, row));
    return build_gather(&t->builder, table, value_of(t, indices), axis);
}

Value *value_of(Tracer *t, Traced *x) {
    for (int axis = 0; x->kind == TRACED_PREFIX && axis < x->extent->rank; axis++)
        if (!affine_is_constant(x->extent->dims[axis]))
            return build_table_rows(t, x->value, axis, affine_constant(0), x->extent->dims[axis]);
    trace_require(t, x->kind <= TRACED_FIELD, FOLLOWS_LENGTH);
    if (!x->value) x->value = build_constant(t, x->field, true);
    if (x->value) return x->value;
    const Type type = typed_shape(t, x->dtype, x->extent);
    Piece only[MAX_LISTED_ELEMENTS];
    const Piece *piece = field_single(x->field);
    if (!piece && list_elements(t, x->field, true, only) == 1) piece = only;
    trace_require(t, piece != NULL, FOLLOWS_LENGTH);
    Builder *b = &t->builder;
    Value *narrow = dtype_is_float(x->dtype)
                        ? build_scalar(b, x->dtype, piece->number)
                        : build_cast(b, build_form(t, x->extent, piece->value), x->dtype);
    return x->value = build_expand(b, narrow, DIMS_OF(&type));
}

Traced *operand_at(const Tracer *t, int index) {
    const Value *v = node_input(t->node, index);
    trace_require(t, !v || t->traced[v->id], "takes the weights or scores of another attention");
    return v ? t->traced[v->id] : NULL;
}

Sizes sizes_of(Tracer *t, const char *attr, int input) {
    const Ints stated = attr ? node_ints(t->node, attr) : NO_DIMS;
    const Traced *x = operand_at(t, input);
    Sizes sizes;
    sizes.n = stated.at ? stated.n : -1;
    trace_require(t, sizes.n <= MAX_LISTED_ELEMENTS, "has too many axes to follow");
    for (int i = 0; i < sizes.n; i++) sizes.at[i] = affine_constant(stated.at[i]);
    if (!x) return sizes;
    const Field *f = dtype_is_float(x->dtype) ? NULL : field_behind(t, x);
    Piece elements[MAX_LISTED_ELEMENTS];
    sizes.n = f ? list_elements(t, f, true, elements) : -1;
    trace_require(t, sizes.n >= 0, "has sizes that do not follow from the lengths");
    for (int i = 0; i < sizes.n; i++) sizes.at[i] = elements[i].value;
    return sizes;
}

unsigned axes_mask(const Tracer *t, const Sizes *axes, int rank) {
    unsigned mask = 0;
    for (int i = 0; i < axes->n; i++) {
        unsigned bit = 1U << axis_of(t, axes->at[i], rank);
        trace_require(t, !(mask & bit), "names an axis twice");
        mask |= bit;
    }
    return mask;
}
