/* The core op `layer_norm`, and ONNX's normalisations.
 *
 * layer_norm(x, scale, bias) {axis, epsilon, rms} normalises over the axes from `axis` on. The
 * scale and bias are optional, and have the shape of those axes. */
#include "kernels/simd/rows.h"
#include "ops/factors.h"
#include "ops/grad/grad.h"
#include "ops/math/elementwise.h"
#include "ops/math/reduce.h"
#include "ops/registry.h"
#include "ops/tensor/stacked_tiles.h"

#define DEFAULT_EPSILON ((double)1e-5F)

static unsigned axes_from(const Value *x, int axis) { return axes_range(axis, x->type.rank).mask; }

static bool has_trailing_shape(const Type *t, const Type *x, int axis) {
    return t->rank == x->rank - axis &&
           memcmp(t->dims, x->dims + axis, (size_t)t->rank * sizeof *t->dims) == 0;
}

static Value *build_affine(Builder *b, Value *x, Value *scale, Value *bias) {
    if (scale) x = build2(b, &op_Mul, x, scale);
    return bias ? build2(b, &op_Add, x, bias) : x;
}

typedef struct {
    Value *mean, *centred, *variance;
} Moments;

static Moments build_moments(Builder *b, Value *x, unsigned axes, bool centre) {
    Moments m = {.centred = x};
    if (centre) {
        m.mean = build_mean(b, x, axes, true);
        m.centred = build2(b, &op_Sub, x, m.mean);
    }
    m.variance = build_mean(b, build2(b, &op_Mul, m.centred, m.centred), axes, true);
    return m;
}

static Value *build_deviation(Builder *b, const Node *n, Value *variance) {
    return build1(b, &op_Sqrt,
                  build_with(b, &op_Add, variance, node_float(n, "epsilon", DEFAULT_EPSILON)));
}

static Status infer(Ctx *cx, const Node *n, Type *out) {
    int axis = 0;
    *out = n->in[0]->type;
    TRY(check_dtype(cx, n, 0, FLOAT_TYPES));
    TRY(core_axis(cx, n, out->rank, &axis));
    for (int i = 1; i < n->n_in; i++) {
        TRY(check_same_dtype(cx, n, i, 0));
        if (n->in[i] && !has_trailing_shape(&n->in[i]->type, out, axis))
            return REFUSE_NODE(
                cx, n, "input %d is %s, but must have the shape of %s from axis %d on", i,
                type_text(&cx->scratch, &n->in[i]->type), type_text(&cx->scratch, out), axis);
    }
    return STATUS_OK;
}

static Value *spell_out(Builder *b, const Node *n, Value *x) {
    Moments m =
        build_moments(b, x, axes_from(x, (int)node_int(n, "axis", 0)), !node_int(n, "rms", 0));
    Value *y = build2(b, &op_Div, m.centred, build_deviation(b, n, m.variance));
    return build_affine(b, y, build_widened(b, node_input(n, 1)),
                        build_widened(b, node_input(n, 2)));
}

/* The kernel is for f32, so f64 is spelt out. */
static Status expand_core(Builder *b, const Node *n, Value **out) {
    Value *x = n->in[0];
    if (x->type.dtype != DTYPE_F64) return STATUS_OK;
    Type checked;
    TRY(infer(b->cx, n, &checked));
    *out = spell_out(b, n, x);
    return STATUS_OK;
}

static void distribute(Builder *b, const Node *n, const Layout *layouts, Value **out) {
    unsigned axes = axes_from(n->in[0], (int)node_int(n, "axis", 0));
    Value *x = build_if_split(b, n->in[0], &layouts[0], axes);
    if (x) *out = build_cast(b, spell_out(b, n, build_widened(b, x)), x->type.dtype);
}

static Status prepare(Call *c) {
    const Node *n = c->node;
    const Operand *in[3] = {0};
    for (int i = 0; i < n->n_in; i++)
        if (c->in[i]) in[i] = call_converted(c, c->in[i], DTYPE_F32);
    const Operand *y = call_result_as(c, c->out[0], DTYPE_F32);
    const Type *type = &y->view.type;
    int axis = (int)node_int(n, "axis", 0);
    Job job = layer_norm_job(
        c->arena, dims_product(type->dims, 0, axis), dims_product(type->dims, axis, type->rank),
        (float)node_float(n, "epsilon", DEFAULT_EPSILON), node_int(n, "rms", 0));
    call_job(c, job, (Operands){in, COUNT_OF(in)}, OPERANDS(y));
    call_convert_result(c, y, c->out[0]);
    return STATUS_OK;
}

/* ---- ONNX's ops */

static Value *build_norm(Builder *b, const Node *n, Values in, int axis) {
    return build(b, &op_layer_norm, in,
                 ATTRS(INT_ATTR("axis", axis),
                       FLOAT_ATTR("epsilon", node_float(n, "epsilon", DEFAULT_EPSILON)),
                       INT_ATTR("rms", node_is(n, &op_RMSNormalization))));
}

static Status expand_layer_norm(Builder *b, const Node *n, Value **out) {
    Value *x = n->in[0], *scale = n->in[1], *bias = node_input(n, 2);
    Arena *scratch = &b->cx->scratch;
    int axis = 0;
    DType stash = DTYPE_F32;
    TRY(node_axis(b->cx, n, -1, x->type.rank, &axis));
    TRY(node_dtype(b->cx, n, "stash_type", DTYPE_F32, &stash));
    bool fits_kernel = true;
    for (int i = 1; i < n->n_in; i++) {
        if (!n->in[i]) continue;
        const Type *t = &n->in[i]->type;
        if (!broadcasts_to(t, &x->type))
            return REFUSE_NODE(b->cx, n, "input %d is %s, which does not broadcast to %s", i,
                               type_text(scratch, t), type_text(scratch, &x->type));
        fits_kernel &= t->dtype == x->type.dtype && has_trailing_shape(t, &x->type, axis);
    }
    if (fits_kernel) {
        out[0] = build_norm(b, n, node_inputs(n), axis);
    } else {
        Value *y = build_norm(b, n, VALUES(build_widened(b, x)), axis);
        out[0] = build_affine(b, build_cast(b, y, scale->type.dtype), scale, bias);
    }
    if (n->n_out == 1) return STATUS_OK;
    Moments m = build_moments(b, build_widened(b, x), axes_from(x, axis), true);
    out[1] = build_cast(b, m.mean, stash);
    if (n->n_out > 2)
        out[2] = build_cast(b, build1(b, &op_Reciprocal, build_deviation(b, n, m.variance)), stash);
    return STATUS_OK;
}

/* The inputs after the first each hold `count` floats. */
static Status check_channel_inputs(Ctx *cx, const Node *n, int64_t count) {
    for (int i = 0; i < n->n_in; i++) {
        TRY(check_dtype(cx, n, i, FLOAT_TYPES));
        if (i > 0 && type_elements(&n->in[i]->type) != count)
            return REFUSE_NODE(cx, n, "input %d is %s, but must have %" PRId64 " elements", i,
                               type_text(&cx->scratch, &n->in[i]->type), count);
    }
    return STATUS_OK;
}

/* `v` with the element type of `x`, shaped to meet its axes from 1 to `end` - 1. */
static Value *along_channels(Builder *b, Value *v, const Value *x, int end) {
    int64_t dims[MAX_RANK] = {0};
    for (int i = 1; i < x->type.rank; i++) dims[i - 1] = i < end ? x->type.dims[i] : 1;
    int rank = x->type.rank > 1 ? x->type.rank - 1 : 0;
    return build_reshape(b, build_cast(b, v, x->type.dtype), (Ints){dims, rank});
}

static Value *scale_channels(Builder *b, const Node *n, Value *x) {
    Value *scale = along_channels(b, n->in[1], x, 2);
    return build_affine(b, x, scale, along_channels(b, n->in[2], x, 2));
}

static Status expand_instance_norm(Builder *b, const Node *n, Value **out) {
    const Type *type = &n->in[0]->type;
    TRY(check_rank(b->cx, n, 0, 3, MAX_RANK));
    TRY(check_channel_inputs(b->cx, n, type->dims[1]));
    Value *y = build_norm(b, n, VALUES(build_widened(b, n->in[0])), 2);
    *out = build_cast(b, scale_channels(b, n, y), type->dtype);
    return STATUS_OK;
}

/* Before opset 21 the scale and bias are by group, not by channel. */
static Status expand_group_norm(Builder *b, const Node *n, Value **out) {
    const Type *type = &n->in[0]->type;
    int64_t groups = node_int(n, "num_groups", 0);
    bool by_group = n->opset < 21;
    TRY(check_rank(b->cx, n, 0, 2, MAX_RANK));
    if (groups < 1 || type->dims[1] % groups != 0)
        return REFUSE_NODE(b->cx, n, "%" PRId64 " groups do not divide %" PRId64 " channels",
                           groups, type->dims[1]);
    TRY(check_channel_inputs(b->cx, n, by_group ? groups : type->dims[1]));
    Value *y = build_reshape(
        b, build_widened(b, n->in[0]),
        INTS(type->dims[0], groups, dims_product(type->dims, 1, type->rank) / groups));
    y = build_norm(b, n, VALUES(y), 2);
    if (by_group) y = scale_channels(b, n, y);
    y = build_reshape(b, y, DIMS_OF(type));
    *out = build_cast(b, by_group ? y : scale_channels(b, n, y), type->dtype);
    return STATUS_OK;
}

static Value *running_average(Builder *b, const Node *n, Value *before, Value *current) {
    double momentum = node_float(n, "momentum", 0.9);
    Value *kept = build_with(b, &op_Mul, build_cast(b, before, current->type.dtype), momentum);
    Value *added =
        build_with(b, &op_Mul, build_reshape(b, current, DIMS_OF(&before->type)), 1 - momentum);
    return build_cast(b, build2(b, &op_Add, kept, added), before->type.dtype);
}

/* For inference this is x * factor + offset, with two expressions of the weights alone, which a
 * convolution before it can take in. */
static Status expand_batch_norm(Builder *b, const Node *n, Value **out) {
    const Type *type = &n->in[0]->type;
    TRY(check_rank(b->cx, n, 0, 1, MAX_RANK));
    int end = node_int(n, "spatial", 1) && type->rank > 1 ? 2 : type->rank;
    TRY(check_channel_inputs(b->cx, n, dims_product(type->dims, 1, end)));
    bool training = node_int(n, "training_mode", 0);
    if (n->n_out > (training ? 3 : 1))
        return REFUSE_NODE(b->cx, n,
                           "the running mean and variance are results only with "
                           "training_mode = 1, of opset 14; export the model for inference");
    Value *x = build_widened(b, n->in[0]);
    Value *scale = along_channels(b, n->in[1], x, end), *bias = along_channels(b, n->in[2], x, end);
    if (training) {
        Moments m = build_moments(b, x, axes_from(x, end) | 1U, true);
        scale = build2(b, &op_Div, scale, build_deviation(b, n, m.variance));
        x = m.centred;
        if (n->n_out > 1) out[1] = running_average(b, n, n->in[3], m.mean);
        if (n->n_out > 2) out[2] = running_average(b, n, n->in[4], m.variance);
    } else {
        Value *mean = along_channels(b, n->in[3], x, end);
        scale =
            build2(b, &op_Div, scale, build_deviation(b, n, along_channels(b, n->in[4], x, end)));
        bias = build2(b, &op_Sub, bias, build2(b, &op_Mul, mean, scale));
    }
    out[0] = build_cast(b, build_affine(b, x, scale, bias), type->dtype);
    return STATUS_OK;
}

static Status expand_lp_norm(Builder *b, const Node *n, Value **out) {
    int64_t p = node_int(n, "p", 2), axes[1];
    int axis = 0;
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES));
    TRY(node_axis(b->cx, n, -1, n->in[0]->type.rank, &axis));
    if (p != 1 && p != 2) return REFUSE_NODE(b->cx, n, "p is %" PRId64 ", but must be 1 or 2", p);
    axes[0] = axis;
    Value *x = build_widened(b, n->in[0]);
    Value *norm = build2(b, p == 1 ? &op_ReduceL1 : &op_ReduceL2, x, build_ints(b, axes, 1));
    Value *is_zero = build_with(b, &op_Equal, norm, 0);
    Value *y = build_where(b, is_zero, norm, build2(b, &op_Div, x, norm));
    *out = build_cast(b, y, n->in[0]->type.dtype);
    return STATUS_OK;
}

static Status expand_mean_variance_norm(Builder *b, const Node *n, Value **out) {
    const Type *type = &n->in[0]->type;
    Axes axes = {0};
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES));
    TRY(normalise_axes(b->cx, n, node_attr(n, "axes") ? node_ints(n, "axes") : INTS(0, 2, 3),
                       type->rank, &axes));
    Value *x = build_widened(b, n->in[0]);
    Moments m = build_moments(b, x, axes.n ? axes.mask : axes_from(x, 0), true);
    Value *deviation =
        build_with(b, &op_Add, build1(b, &op_Sqrt, m.variance), node_float(n, "epsilon", 1e-9));
    *out = build_cast(b, build2(b, &op_Div, m.centred, deviation), type->dtype);
    return STATUS_OK;
}

/* For each channel, the sum of `width` channels from it on. Doubling the width at each step keeps
 * the count of ops logarithmic. */
static Value *window_sums(Builder *b, Value *x, int64_t width) {
    if (width == 1) return x;
    int64_t half = width / 2, length = x->type.dims[1] - width + 1;
    Value *halves = window_sums(b, x, half), *first = build_slice(b, halves, 1, 0, length);
    Value *sums = build2(b, &op_Add, first, build_slice(b, halves, 1, half, length));
    return width % 2 ? build2(b, &op_Add, sums, build_slice(b, x, 1, width - 1, length)) : sums;
}

static Status expand_lrn(Builder *b, const Node *n, Value **out) {
    const Type *type = &n->in[0]->type;
    int64_t size = node_int(n, "size", 0);
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES));
    TRY(check_rank(b->cx, n, 0, 2, MAX_RANK));
    if (size < 1) return REFUSE_NODE(b->cx, n, "size is %" PRId64 ", but must be positive", size);
    int64_t before = min_i64((size - 1) / 2, type->dims[1]),
            after = min_i64(size / 2, type->dims[1]);
    Value *x = build_widened(b, n->in[0]), *squares = build2(b, &op_Mul, x, x);
    Value *sums = window_sums(b, build_pad(b, squares, 1, before, after, build_like(b, x, 0)),
                              before + after + 1);
    Value *scaled = build_with(b, &op_Mul, sums, node_float(n, "alpha", 1e-4) / (double)size);
    Value *base = build_with(b, &op_Add, scaled, node_float(n, "bias", 1));
    Value *y = build2(b, &op_Div, x, build_with(b, &op_Pow, base, node_float(n, "beta", 0.75)));
    *out = build_cast(b, y, type->dtype);
    return STATUS_OK;
}

DEFINE_OP(layer_norm, .min_in = 1, .max_in = 3, .attrs = "axis:i! epsilon:f rms:i",
          .expand = expand_core, .infer = infer, .factors = factors_from_axis,
          .distribute = distribute, .grad = grad_layer_norm, .prepare = prepare,
          .strided = ALL_STRIDED);
DEFINE_OP(BatchNormalization, .min_in = 5, .max_in = 5, .max_out = 5,
          .attrs = "epsilon:f momentum:f spatial:i training_mode:i",
          .limits = "no training before opset 14", .expand = expand_batch_norm);
DEFINE_OP(GroupNormalization, .since = 18, .min_in = 3, .max_in = 3,
          .attrs = "epsilon:f num_groups:i! stash_type:i", .expand = expand_group_norm);
DEFINE_OP(InstanceNormalization, .min_in = 3, .max_in = 3, .attrs = "epsilon:f",
          .expand = expand_instance_norm);
DEFINE_OP(LRN, .min_in = 1, .max_in = 1, .attrs = "alpha:f beta:f bias:f size:i!",
          .expand = expand_lrn);
/* ONNX has it from opset 17, and ONNX Runtime writes it into files of any opset. */
DEFINE_OP(LayerNormalization, .min_in = 2, .max_in = 3, .max_out = 3,
          .attrs = "axis:i epsilon:f stash_type:i", .expand = expand_layer_norm);
DEFINE_OP(LpNormalization, .min_in = 1, .max_in = 1, .attrs = "axis:i p:i",
          .expand = expand_lp_norm);
DEFINE_OP(MeanVarianceNormalization, .since = 9, .min_in = 1, .max_in = 1,
          .attrs = "axes:I epsilon:f", .expand = expand_mean_variance_norm);
DEFINE_OP(RMSNormalization, .since = 23, .min_in = 2, .max_in = 2,
          .attrs = "axis:i epsilon:f stash_type:i", .expand = expand_layer_norm);
