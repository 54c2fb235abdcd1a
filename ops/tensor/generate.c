/* Ops whose results follow from shapes and positions: counts, fills, ranges and masks. */
#include <math.h>

#include "kernels/sequence.h"
#include "ops/call.h"
#include "ops/factors.h"
#include "ops/registry.h"
#include "ops/shape.h"

/* ---- iota: each element is its own index along `axis` */

static Status infer_iota(Ctx *cx, const Node *n, Type *out) {
    int axis;
    TRY(declared_shape(cx, n, DTYPE_I64, out));
    return core_axis(cx, n, out->rank, &axis);
}

static void factors_iota(const Node *n, Factors *f) {
    for (int axis = 0; axis < n->out[0]->type.rank; axis++)
        if (axis != node_int(n, "axis", 0)) factor_broadcast_axis(n, f, axis);
}

/* What a split leaves of an axis to the tile that starts at `origin`. */
static Stripes stripes_of(Split s, int64_t length, const MeshDim *dim, int64_t origin) {
    int64_t period = length / s.outer, units = period / s.inner, first = origin % period / s.inner;
    const Range own = dealt_units(dim, units, part_with_unit(dim, units, first));
    return (Stripes){
        .period = period, .start = first * s.inner, .length = range_length(own) * s.inner};
}

/* `partition` may split the axis too, so that no device counts through all of it. */
static Status prepare_iota(Call *c) {
    const Value *result = c->node->out[0];
    int axis = (int)node_int(c->node, "axis", 0), n = 0;
    Stripes stripes[MAX_MESH_DIMS];
    for (int d = 0; result->layout && d < result->layout->mesh->n_dims; d++) {
        Split s = result->layout->splits[d];
        if (s.kind != SPLIT_AXIS || s.axis != axis || result->layout->mesh->dims[d].size == 1)
            continue;
        Stripes own = stripes_of(s, result->type.dims[axis], &result->layout->mesh->dims[d],
                                 c->out[0]->origin[axis]);
        int at = n++;
        for (; at > 0 && stripes[at - 1].period > own.period; at--) stripes[at] = stripes[at - 1];
        stripes[at] = own;
    }
    call_job(c, iota_job(c->arena, lines_of(&c->out[0]->view.type, axis), stripes, n), NO_OPERANDS,
             OPERANDS(c->out[0]));
    return STATUS_OK;
}

/* ---- Shapes and fills */

static int64_t clamp_axis(int64_t axis, int rank) {
    return axis < 0 ? max_i64(axis + rank, 0) : min_i64(axis, rank);
}

static Status expand_shape(Builder *b, const Node *n, Value **out) {
    const Type *in = &n->in[0]->type;
    int64_t start = clamp_axis(node_int(n, "start", 0), in->rank);
    int64_t end = clamp_axis(node_int(n, "end", in->rank), in->rank);
    out[0] = build_ints(b, in->dims + start, max_i64(end - start, 0));
    return STATUS_OK;
}

static Status expand_size(Builder *b, const Node *n, Value **out) {
    out[0] = build_int_scalar(b, DTYPE_I64, type_elements(&n->in[0]->type));
    return STATUS_OK;
}

static Status expand_constant_of_shape(Builder *b, const Node *n, Value **out) {
    const Attr *value = node_attr(n, "value");
    Ints dims;
    TRY(require_ints(b, n, "the shape", 0, &dims));
    if (value && type_elements(&value->tensor->type) != 1)
        return REFUSE_NODE(b->cx, n, "value is %s, but must have one element",
                           type_text(&b->cx->scratch, &value->tensor->type));
    Value *fill = value ? build_tensor(b, value->tensor) : build_scalar(b, DTYPE_F32, 0);
    out[0] = build_expand(b, build_reshape(b, fill, NO_DIMS), dims);
    return STATUS_OK;
}

/* ---- Range */

/* Exact for every int64, and for a delta other than 0. */
static double count_ints(int64_t start, int64_t limit, int64_t delta) {
    if (delta > 0 ? limit <= start : limit >= start) return 0;
    uint64_t span =
        delta > 0 ? (uint64_t)limit - (uint64_t)start : (uint64_t)start - (uint64_t)limit;
    uint64_t count = (span - 1) / (delta > 0 ? (uint64_t)delta : -(uint64_t)delta) + 1;
    return (double)count;
}

static double count_floats(DType dtype, double start, double limit, double delta) {
    double span = dtype == DTYPE_F64 ? limit - start : (float)(limit - start);
    double count = ceil(span / delta);
    return count < 0 ? 0 : count;
}

static Status expand_range(Builder *b, const Node *n, Value **out) {
    static const char *const names[] = {"start", "limit", "delta"};
    DType dtype = n->in[0]->type.dtype;
    double real[3];
    int64_t whole[3];
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES | SIGNED_TYPES));
    for (int i = 0; i < 3; i++) {
        TRY(check_same_dtype(b->cx, n, 0, i));
        TRY(check_scalar(b->cx, n, i));
        const Tensor *t = build_require(b, n->in[i], names[i]);
        real[i] = tensor_double(t, 0), whole[i] = tensor_int(t, 0);
    }
    if (real[2] == 0) return REFUSE_NODE(b->cx, n, "delta must not be 0");
    bool is_float = dtype_is_float(dtype);
    double count = is_float ? count_floats(dtype, real[0], real[1], real[2])
                            : count_ints(whole[0], whole[1], whole[2]);
    if (!(count <= (double)MAX_ELEMENTS))
        return REFUSE_NODE(b->cx, n, "the range from %g to %g by %g has more than 2^48 elements",
                           real[0], real[1], real[2]);
    DType wide = is_float ? DTYPE_F64 : DTYPE_I64;
    Value *start = is_float ? build_scalar(b, wide, real[0]) : build_int_scalar(b, wide, whole[0]);
    Value *delta = is_float ? build_scalar(b, wide, real[2]) : build_int_scalar(b, wide, whole[2]);
    Value *x = build_iota(b, wide, (int64_t)count, 0, 1);
    if (real[2] != 1) x = build2(b, &op_Mul, x, delta);
    if (real[0] != 0) x = build2(b, &op_Add, x, start);
    out[0] = build_cast(b, x, dtype);
    return STATUS_OK;
}

/* ---- Masks */

/* Column minus row, over the last two axes of a shape. */
static Value *build_diagonals(Builder *b, const Type *shape) {
    const int64_t *dims = shape->dims + shape->rank - 2;
    Value *rows = build_iota(b, DTYPE_I64, dims[0], 0, 2);
    return build2(b, &op_Sub, build_iota(b, DTYPE_I64, dims[1], 1, 2), rows);
}

static Status expand_eye_like(Builder *b, const Node *n, Value **out) {
    DType dtype;
    TRY(check_rank(b->cx, n, 0, 2, 2));
    TRY(node_dtype(b->cx, n, "dtype", n->in[0]->type.dtype, &dtype));
    Value *k = build_int_scalar(b, DTYPE_I64, node_int(n, "k", 0));
    out[0] = build_cast(b, build2(b, &op_Equal, build_diagonals(b, &n->in[0]->type), k), dtype);
    return STATUS_OK;
}

static Status expand_trilu(Builder *b, const Node *n, Value **out) {
    Value *x = n->in[0], *k = node_input(n, 1);
    TRY(check_rank(b->cx, n, 0, 2, MAX_RANK));
    TRY(check_dtype(b->cx, n, 1, DTYPE_BIT(DTYPE_I64)));
    TRY(check_scalar(b->cx, n, 1));
    k = k ? build_reshape(b, k, NO_DIMS) : build_int_scalar(b, DTYPE_I64, 0);
    const OpDef *outside = node_int(n, "upper", 1) ? &op_Less : &op_Greater;
    Value *dropped = build2(b, outside, build_diagonals(b, &x->type), k);
    out[0] = build(b, &op_Where, VALUES(dropped, build_scalar(b, x->type.dtype, 0), x), NO_ATTRS);
    return STATUS_OK;
}

static Status expand_one_hot(Builder *b, const Node *n, Value **out) {
    int rank = n->in[0]->type.rank + 1, axis;
    TRY(check_dtype(b->cx, n, 0, NUMBER_TYPES));
    TRY(check_scalar(b->cx, n, 1));
    TRY(node_axis(b->cx, n, -1, rank, &axis));
    if (type_elements(&n->in[2]->type) != 2)
        return REFUSE_NODE(b->cx, n, "values is %s, but must hold two: off and on",
                           type_text(&b->cx->scratch, &n->in[2]->type));
    int64_t depth = tensor_int(build_require(b, n->in[1], "depth"), 0);
    Value *index = build_unsqueeze(b, build_cast(b, n->in[0], DTYPE_I64), axis);
    Value *classes = build_iota(b, DTYPE_I64, depth, axis, rank);
    Value *from_end = build2(b, &op_Sub, classes, build_int_scalar(b, DTYPE_I64, depth));
    Value *hot = build2(b, &op_Equal, index, classes);
    if (n->opset >= 11) hot = build2(b, &op_Or, hot, build2(b, &op_Equal, index, from_end));
    Value *values = build_reshape(b, n->in[2], INTS(2));
    Value *off = build_select(b, values, 0, 0), *on = build_select(b, values, 0, 1);
    out[0] = build(b, &op_Where, VALUES(hot, on, off), NO_ATTRS);
    return STATUS_OK;
}

DEFINE_OP(iota, .attrs = "axis:i!", .infer = infer_iota, .factors = factors_iota,
          .prepare = prepare_iota);
DEFINE_OP(Shape, .min_in = 1, .max_in = 1, .attrs = "start:i end:i", .expand = expand_shape,
          .flags = OP_READS_SHAPE);
DEFINE_OP(Size, .min_in = 1, .max_in = 1, .expand = expand_size, .flags = OP_READS_SHAPE);
DEFINE_OP(ConstantOfShape, .since = 9, .min_in = 1, .max_in = 1, .attrs = "value:t",
          .expand = expand_constant_of_shape);
DEFINE_OP(Range, .since = 11, .min_in = 3, .max_in = 3, .attrs = "stash_type:i",
          .expand = expand_range);
DEFINE_OP(EyeLike, .since = 9, .min_in = 1, .max_in = 1, .attrs = "dtype:i k:i",
          .expand = expand_eye_like);
DEFINE_OP(Trilu, .since = 14, .min_in = 1, .max_in = 2, .attrs = "upper:i", .expand = expand_trilu);
DEFINE_OP(OneHot, .since = 9, .min_in = 3, .max_in = 3, .attrs = "axis:i",
          .expand = expand_one_hot);
