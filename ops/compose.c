#include "ops/compose.h"

#include <math.h>

Status check_dims(Ctx *cx, const Node *n, int input, Ints dims) {
    const Value *v = node_input(n, input);
    if (!v) return STATUS_OK;
    Type wanted = {v->type.dtype, dims.n};
    bool fits = v->type.rank == dims.n;
    for (int i = 0; i < dims.n; i++) {
        wanted.dims[i] = dims.at[i];
        fits = fits && (dims.at[i] == ANY_LENGTH || dims.at[i] == v->type.dims[i]);
    }
    REQUIRE(cx, n, fits, "input %d is %s, but must be %s", input, type_text(&cx->scratch, &v->type),
            type_text(&cx->scratch, &wanted));
    return STATUS_OK;
}

Status check_floats(Ctx *cx, const Node *n, Ints inputs) {
    TRY(check_dtype(cx, n, (int)inputs.at[0], FLOAT_TYPES));
    for (int i = 1; i < inputs.n; i++)
        TRY(check_same_dtype(cx, n, (int)inputs.at[0], (int)inputs.at[i]));
    return STATUS_OK;
}

Status check_given(Ctx *cx, const Node *n, Ints inputs) {
    for (int i = 0; i < inputs.n; i++)
        REQUIRE(cx, n, node_input(n, (int)inputs.at[i]), "input %" PRId64 " cannot be omitted",
                inputs.at[i]);
    return STATUS_OK;
}

Status check_omitted(Ctx *cx, const Node *n, int input, const char *name) {
    REQUIRE(cx, n, !node_input(n, input), "the input %s is not supported", name);
    return STATUS_OK;
}

Status node_bounded(Ctx *cx, const Node *n, const char *attr, int64_t otherwise, int64_t least,
                    int64_t most, int64_t *out) {
    *out = node_int(n, attr, otherwise);
    if (*out >= least && *out <= most) return STATUS_OK;
    REQUIRE(cx, n, node_attr(n, attr), "needs the attribute %s", attr);
    return REFUSE_NODE(cx, n, "%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64, attr,
                       *out, least, most);
}

Status require_float(Builder *b, const Node *n, const char *name, int input, double *out) {
    if (!node_input(n, input)) return STATUS_OK;
    TRY(check_dtype(b->cx, n, input, FLOAT_TYPES));
    REQUIRE(b->cx, n, type_elements(&n->in[input]->type) == 1, "%s must be one number", name);
    *out = tensor_double(build_require(b, n->in[input], name), 0);
    return STATUS_OK;
}

Value *build_working_input(Builder *b, const Node *n, int input) {
    Value *v = node_input(n, input);
    return v ? build_cast(b, v, working_dtype(v->type.dtype)) : NULL;
}

Value *build_either(Builder *b, const OpDef *op, Value *x, Value *y) {
    if (x && y) return build2(b, op, x, y);
    return x ? x : y;
}

Value *build_overwrite(Builder *b, Value *x, Value *condition, double number) {
    return build_where(b, condition, build_like(b, x, number), x);
}

Value *build_clamp(Builder *b, Value *x, double least, double most) {
    Value *low = build_like(b, x, least);
    Value *high = build_like(b, x, most);
    return build(b, &op_Clip, VALUES(x, low, high), NO_ATTRS);
}

Value *build_round_to(Builder *b, Value *x, DType to) {
    bool is_signed = dtype_is_signed_int(to);
    double end = ldexp(1, 8 * dtype_size(to) - is_signed);
    return build_cast(b, build_clamp(b, build1(b, &op_Round, x), is_signed ? -end : 0, end - 1),
                      to);
}

Value *build_regroup(Builder *b, Value *x, int from, int to, Ints dims) {
    int64_t *all = NEW_ARRAY(&b->cx->scratch, int64_t, MAX_RANK + dims.n);
    int rank = 0;
    for (int i = 0; i < from; i++) all[rank++] = x->type.dims[i];
    for (int i = 0; i < dims.n; i++) all[rank++] = dims.at[i];
    for (int i = to; i < x->type.rank; i++) all[rank++] = x->type.dims[i];
    return build_reshape(b, x, (Ints){all, rank});
}

Value *build_merge_axes(Builder *b, Value *x, int from, int to) {
    return build_regroup(b, x, from, to, INTS(dims_product(x->type.dims, from, to)));
}

Value *build_along(Builder *b, Value *vector, int axis, int rank) {
    int64_t dims[MAX_RANK];
    for (int i = 0; i < rank; i++) dims[i] = i == axis ? type_elements(&vector->type) : 1;
    return build_reshape(b, vector, (Ints){dims, rank});
}

Value *build_repeat(Builder *b, Value *x, int axis, int64_t times) {
    if (times == 1) return x;
    x = build_unsqueeze(b, x, axis + 1);
    Type repeated = x->type;
    repeated.dims[axis + 1] = times;
    return build_merge_axes(b, build_expand(b, x, DIMS_OF(&repeated)), axis, axis + 2);
}

Value *build_fit(Builder *b, Value *x, int axis, int64_t length, double fill) {
    int64_t missing = length - x->type.dims[axis];
    if (missing <= 0) return build_slice(b, x, axis, 0, length);
    return build_pad(b, x, axis, 0, missing, build_like(b, x, fill));
}

Tensor *table_new(Builder *b, DType dtype, Ints dims) {
    Tensor *t = NEW(b->module->arena, Tensor);
    t->type = (Type){dtype, dims.n};
    for (int i = 0; i < dims.n; i++) t->type.dims[i] = dims.at[i];
    if (!type_is_static(&t->type) || type_elements(&t->type) > MAX_TABLE_ELEMENTS)
        ctx_escape(b->cx, REFUSE(b->cx, b->origin->loc,
                                 "needs a table of shape %s; the limit is %d entries",
                                 ints_text(&b->cx->scratch, dims), MAX_TABLE_ELEMENTS));
    t->data = arena_alloc(b->module->arena, (size_t)type_bytes(&t->type) + 1, 1);
    return t;
}
