/* Follows a bias of the scores that depends on a key's distance, as T5's does, or on its position,
 * as BLOOM's does. The model's own ops are built on a table with a row for each distance. */
#include "lowering/decoder/trace.h"
#include "ops/compose.h"
#include "ops/half.h"

#define NO_BIAS "adds to the scores what depends on more than a key's distance or position"

static Traced *traced_table(Tracer *t, DType dtype, const Extent *e, Table table) {
    const Traced x = {.kind = TRACED_TABLE,
                      .dtype = dtype,
                      .extent = COPY_ARRAY(t->arena, Extent, e, 1),
                      .table = COPY_ARRAY(t->arena, Table, &table, 1)};
    return COPY_ARRAY(t->arena, Traced, &x, 1);
}

static int64_t columns_of(const Table *table) { return table->values->type.dims[1]; }

static const Field *index_field(Tracer *t, const Traced *x) {
    return field_of(&t->lengths, DTYPE_I64, x->extent, (Piece){.value = x->table->index});
}

/* ---- From a field to a table */

/* No value of the new graph can have such an extent. */
static bool has_keys_axis(const Extent *e) {
    int n_open = 0;
    for (int axis = 0; axis < e->rank; axis++)
        n_open += e->dims[axis].of[VAR_PAST] ? 2 : !affine_is_constant(e->dims[axis]);
    return n_open > 1;
}

/* The one form that the field follows, if there is one: the key, or what grows as that falls. */
static Affine row_form(const Field *f) {
    Affine form = f->pieces.at[0].where.n ? f->pieces.at[0].where.at[0] : f->pieces.at[0].value;
    const Affine key = affine_variable(VAR_INDEX);
    form.constant = 0;
    if (!form.of[VAR_INDEX]) return (Affine){.is_unknown = true};
    if (form.of[VAR_INDEX] < 0) form = affine_negated(form);
    form = affine_over(form, form.of[VAR_INDEX]);
    return affine_equal(form, key) ? key : affine_negated(form);
}

/* As i64[TABLE_ROWS, 1]. */
static Value *tabulate_form(Tracer *t, Affine form, Affine row) {
    Builder *b = &t->builder;
    int v = 0;
    while (v < N_VARIABLES - 1 && !row.of[v]) v++;
    const int64_t times = row.of[v] ? form.of[v] / row.of[v] : 0;
    form = affine_add(form, -times, row);
    trace_require(t, affine_is_constant(form) && times == (int32_t)times, NO_BIAS);
    Value *rows = build_iota(b, DTYPE_I64, TABLE_ROWS, 0, 2);
    return build2(b, &op_Add, build2(b, &op_Mul, rows, build_int_scalar(b, DTYPE_I64, times)),
                  build_int_scalar(b, DTYPE_I64, form.constant));
}

static Value *tabulate(Tracer *t, const Field *f, Affine row) {
    Builder *b = &t->builder;
    Value *table = NULL;
    trace_require(t, f->pieces.n > 0, NO_BIAS);
    EACH_ITEM(const Piece, piece, &f->pieces) {
        Value *own = dtype_is_float(f->dtype) ? build_scalar(b, f->dtype, piece->number)
                     : affine_is_constant(piece->value)
                         ? build_int_scalar(b, f->dtype, piece->value.constant)
                         : build_cast(b, tabulate_form(t, piece->value, row), f->dtype);
        for (int k = 0; k < piece->where.n; k++) {
            Value *fails = build_with(b, &op_Less, tabulate_form(t, piece->where.at[k], row), 0);
            if (table) own = build_where(b, fails, table, own);
        }
        table = own;
    }
    return table;
}

/* ---- Ops */

/* If the op adds a mask to a table, or chooses between that and a number that hides: the mask as it
 * would be added. Else NULL. */
static const Field *mask_of_table(Tracer *t) {
    const Node *n = t->node;
    if (!NODE_IS_ANY(n, &op_Add, &op_Where) || n->n_in != 2 + node_is(n, &op_Where)) return NULL;
    const int own = n->n_in - 1 - !operand_at(t, n->n_in - 1)->table;
    const Traced *x = operand_at(t, own), *other = operand_at(t, 2 * n->n_in - 3 - own);
    const Field *f = x->table && !x->table->mask ? field_behind(t, other) : NULL;
    if (!f || !dtype_is_float(f->dtype)) return NULL;
    for (int i = 0; i < f->pieces.n; i++) {
        const double number = f->pieces.at[i].number;
        if (!(number <= HIDDEN_SCORE) && (number != 0 || node_is(n, &op_Where))) return NULL;
    }
    if (node_is(n, &op_Add)) return f->pieces.n > 1 ? f : NULL;
    const Field *operands[] = {field_behind(t, operand_at(t, 0)), f, f};
    operands[own] = field_of(&t->lengths, f->dtype, &(Extent){0}, (Piece){0});
    return field_apply(&t->lengths, &t->folder, &op_Where, NO_ATTRS, operands, COUNT_OF(operands));
}

/* `lead` is an operand's table, or else has just the index of a row. An operand that is a constant
 * with several elements gives the result its columns. */
static Traced *elementwise(Tracer *t, Table lead) {
    const Node *n = t->node;
    Builder *b = &t->builder;
    const bool has_columns = lead.values && columns_of(&lead) > 1;
    Extent e = {0};
    for (int i = 0; i < n->n_in; i++) {
        if (!n->in[i]) return NULL;
        const Extent own = extent_of(t, operand_at(t, i));
        trace_require(t, extent_broadcast(&e, &own, &e), NO_BIAS);
    }
    const Field *mask = mask_of_table(t);
    if (mask) {
        lead.mask = field_expand(&t->lengths, mask, &e);
        return traced_table(t, mask->dtype, &e, lead);
    }
    Table result = {.index = lead.index};
    Value **in = NEW_ARRAY(t->arena, Value *, n->n_in);
    for (int i = 0; i < n->n_in; i++) {
        Traced *x = operand_at(t, i);
        if (x->table) {
            trace_require(t, !x->table->mask && affine_equal(x->table->index, lead.index), NO_BIAS);
            in[i] = x->table->values;
        } else if (x->field) {
            in[i] = tabulate(t, x->field, has_columns ? affine_constant(0) : lead.index);
        } else {
            const Extent own = extent_of(t, x);
            trace_require(t, build_peek(b, value_of(t, x)) != NULL, NO_BIAS);
            in[i] = build_reshape(b, x->value, INTS(1, -1));
            const Affine columns = affine_constant(in[i]->type.dims[1]);
            if (affine_is(columns, 1)) continue;
            trace_require(t, !has_columns && affine_equal(result.index, lead.index), NO_BIAS);
            result.index = affine_add(extent_flat_index(&own), columns.constant, lead.index);
        }
    }
    Value *values = build(b, n->op, (Values){in, n->n_in}, node_attrs(n));
    const int64_t columns = values->type.rank ? values->type.dims[1] : 1;
    result.values = build_expand(b, values, INTS(TABLE_ROWS, columns));
    return traced_table(t, values->type.dtype, &e, result);
}

static Traced *gather(Tracer *t, Table lead) {
    Builder *b = &t->builder;
    const Traced *indices = operand_at(t, 1);
    Value *data = value_of(t, operand_at(t, 0));
    Extent e = extent_of(t, indices);
    if (!lead.values) lead.values = tabulate(t, indices->field, lead.index);
    trace_require(t,
                  type_elements(&lead.values->type) == TABLE_ROWS && data->type.rank == 2 &&
                      node_int(t->node, "axis", 0) == 0 && e.rank < MAX_FIELD_RANK &&
                      dtype_is_int(indices->dtype),
                  NO_BIAS);
    Value *rows = build_reshape(b, lead.values, INTS(TABLE_ROWS));
    const Tensor *known = build_peek(b, rows);
    const int64_t length = data->type.dims[0], columns = data->type.dims[1];
    for (int64_t i = 0; i < TABLE_ROWS; i++)
        trace_require(t, known && tensor_int(known, i) >= -length && tensor_int(known, i) < length,
                      "looks a bias up in a table that has no row for some distances");
    const Field *before = field_of(&t->lengths, DTYPE_I64, &e, (Piece){.value = lead.index});
    Affine own[MAX_FIELD_RANK];
    e.dims[e.rank++] = affine_constant(columns);
    for (int axis = 0; axis < e.rank; axis++) own[axis] = extent_index(&e, axis);
    const Piece *row = field_single(field_from(&t->lengths, &e, before, own));
    trace_require(t, row != NULL, NO_BIAS);
    return traced_table(t, operand_at(t, 0)->dtype, &e,
                        (Table){.values = build_gather(b, data, rows, 0),
                                .index = affine_add(own[e.rank - 1], columns, row->value)});
}

/* What the op, which only moves elements, makes of a field in place of its first operand. */
static const Field *moved(Tracer *t, const Field *f) {
    Traced **slot = &t->traced[t->node->in[0]->id], *table = *slot;
    *slot = &(Traced){.kind = TRACED_FIELD, .dtype = f->dtype, .extent = &f->extent, .field = f};
    const Traced *result = trace_on_fields(t);
    *slot = table;
    trace_require(t, result && result->field, NO_BIAS);
    return result->field;
}

static Traced *view(Tracer *t, const Traced *x) {
    Table table = *x->table;
    const Field *index = moved(t, index_field(t, x));
    trace_require(t, field_single(index) != NULL, NO_BIAS);
    table.index = field_single(index)->value;
    if (table.mask) table.mask = moved(t, table.mask);
    return traced_table(t, x->dtype, &index->extent, table);
}

Traced *trace_on_tables(Tracer *t) {
    const Node *n = t->node;
    const Traced *lead = NULL;
    for (int i = 0; i < n->n_in; i++) {
        const Traced *x = operand_at(t, i);
        const bool varies = x && x->field && x->field->pieces.n && has_keys_axis(x->extent) &&
                            !row_form(x->field).is_unknown;
        if (x && (x->table ? !lead || !lead->table : varies && !lead)) lead = x;
    }
    if (!lead) return NULL;
    const Table table = lead->table ? *lead->table : (Table){.index = row_form(lead->field)};
    if (node_has(n, OP_ELEMENTWISE)) return elementwise(t, table);
    if (node_is(n, &op_Gather) && lead == operand_at(t, 1)) return gather(t, table);
    const bool is_view = NODE_IS_ANY(n, &op_Reshape, &op_Flatten, &op_Squeeze, &op_Unsqueeze,
                                     &op_Transpose, &op_Slice, &op_Expand);
    return is_view && lead->table && lead == operand_at(t, 0) ? view(t, lead) : NULL;
}

Value *table_as_bias(Tracer *t, const Traced *x, const Extent *scores, int64_t heads,
                     bool *by_key) {
    Builder *b = &t->builder;
    const int64_t columns = columns_of(x->table);
    Extent wide;
    trace_require(t, extent_broadcast(x->extent, scores, &wide) && extent_equal(&wide, scores),
                  NO_BIAS);
    Affine rows = x->table->index;
    if (columns > 1) {
        const int axis = scores->rank - 3;
        trace_require(t, columns == heads && axis >= 0 && affine_is(scores->dims[axis], heads),
                      NO_BIAS);
        rows = affine_over(affine_minus(rows, extent_index(scores, axis)), columns);
    }
    *by_key = affine_equal(rows, extent_index(scores, scores->rank - 1));
    trace_require(t, *by_key || affine_equal(rows, distance_behind(t, scores)), NO_BIAS);
    limit_length(t, TABLE_ROWS - (t->present_past ? t->added.constant : 0));
    Value *values = build_cast(b, build_widened(b, x->table->values), DTYPE_F32);
    return build_expand(b, build_move_axis(b, values, 1, 0), INTS(heads, TABLE_ROWS));
}
