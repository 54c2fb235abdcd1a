/* ONNX's convolutions, in terms of the core op `conv`. */
#include "ops/conv.h"
#include "ops/elementwise.h"
#include "ops/registry.h"

/* A transposed convolution's weights have two axes for each, and three more. */
enum { MAX_SPATIAL_AXES = 4 };

/* The micro-kernels have no f64, so its patches are gathered for MatMul. */
static Value *build_conv_by_patches(Builder *b, const ConvShape *shape, Value *x, Value *w) {
    const Window *window = &shape->window;
    for (int i = 0; i < window->rank; i++)
        x = build_pad(b, x, 2 + i, window->axes[i].before, window->axes[i].after,
                      build_like(b, x, 0));
    const int64_t *dims = x->type.dims;
    x = build_reshape(b, x, INTS(dims[0], dims[1], dims_product(dims, 2, x->type.rank)));
    return build_patch_product(b, shape, build_gather(b, x, build_window_offsets(b, window), 2), w);
}

Value *build_conv(Builder *b, const ConvShape *shape, Value *x, Value *w, bool direct) {
    if (x->type.dtype != DTYPE_F32) return build_conv_by_patches(b, shape, x, w);
    int rank = shape->window.rank;
    int64_t strides[MAX_RANK], dilations[MAX_RANK], pads[2 * MAX_RANK];
    for (int i = 0; i < rank; i++) {
        const WindowAxis *a = &shape->window.axes[i];
        strides[i] = a->stride;
        dilations[i] = a->dilation;
        pads[i] = a->before;
        pads[rank + i] = a->after;
    }
    const Attr attrs[] = {INTS_ATTR("dilations", dilations, rank),
                          INTS_ATTR("pads", pads, 2 * rank), INTS_ATTR("strides", strides, rank),
                          INT_ATTR("direct", 1)};
    return build(b, "conv", VALUES(x, w), (Attrs){attrs, COUNT_OF(attrs) - !direct});
}

static Status check_operands(Ctx *cx, const Node *n) {
    TRY(check_dtype(cx, n, 0, FLOAT_TYPES));
    TRY(check_same_dtype(cx, n, 1, 0));
    TRY(check_same_dtype(cx, n, 2, 0));
    TRY(check_rank(cx, n, 0, 3, 2 + MAX_SPATIAL_AXES));
    return check_rank(cx, n, 1, n->in[0]->type.rank, n->in[0]->type.rank);
}

/* The bias is an Add of its own, so that it is added once however the sum is split. */
static Status finish_conv(Builder *b, const Node *n, Value *y, Value **out) {
    Value *bias = node_input(n, 2);
    if (bias && (bias->type.rank != 1 || bias->type.dims[0] != y->type.dims[1]))
        return REFUSE_NODE(b->cx, n, "the bias is %s, but there are %" PRId64 " output channels",
                           type_text(&b->cx->scratch, &bias->type), y->type.dims[1]);
    if (bias) {
        int64_t dims[MAX_RANK];
        for (int i = 0; i < y->type.rank - 1; i++) dims[i] = i ? 1 : y->type.dims[1];
        y = build2(b, "Add", y,
                   build_reshape(b, build_widened(b, bias), (Ints){dims, y->type.rank - 1}));
    }
    *out = build_cast(b, y, n->in[0]->type.dtype);
    return STATUS_OK;
}

static Status expand_conv(Builder *b, const Node *n, Value **out) {
    ConvShape shape;
    TRY(check_operands(b->cx, n));
    TRY(conv_shape(b->cx, n, 0, 1, &shape));
    Value *x = build_widened(b, n->in[0]), *w = build_widened(b, n->in[1]);
    return finish_conv(b, n, build_conv(b, &shape, x, w, false), out);
}

/* A transposed convolution adds input i times tap t to position i * stride + t * dilation, of
 * which `out` from `before` on are kept. */
static Status lay_transposed(Ctx *cx, const Node *n, Window *w) {
    const Type *x = &n->in[0]->type;
    Ints extra = node_ints(n, "output_padding"), wanted = node_ints(n, "output_shape");
    int pad;
    enum { EXPLICIT, VALID, SAME_UPPER, SAME_LOWER };
    TRY(window_read(cx, n, x->rank - 2, spatial_dims(&n->in[1]->type), w));
    TRY(node_choice(cx, n, "auto_pad", CHOICES("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
                    &pad));
    if (wanted.n == x->rank) wanted = (Ints){wanted.at + 2, w->rank};
    if ((extra.n && extra.n != w->rank) || (wanted.n && wanted.n != w->rank))
        return REFUSE_NODE(cx, n, "output_padding and output_shape must have %d entries", w->rank);
    for (int i = 0; i < w->rank; i++) {
        WindowAxis *a = &w->axes[i];
        a->in = x->dims[2 + i];
        int64_t added = extra.n ? extra.at[i] : 0;
        if (added < 0 || added > MAX_ELEMENTS || a->in > MAX_ELEMENTS / a->stride)
            return REFUSE_NODE(cx, n, "output_padding or strides is out of range");
        int64_t full = (a->in - 1) * a->stride + (a->kernel - 1) * a->dilation + 1 + added;
        if (pad == VALID) a->before = a->after = 0;
        a->out = wanted.n            ? wanted.at[i]
                 : pad >= SAME_UPPER ? a->in * a->stride
                                     : full - a->before - a->after;
        if (a->in == 0 || a->out <= 0 || a->out > MAX_ELEMENTS)
            return REFUSE_NODE(cx, n,
                               "spatial axis %d would go from length %" PRId64 " to %" PRId64
                               "; check pads and output_shape",
                               i, a->in, a->out);
        int64_t cut = max_i64(0, full - a->out);
        if (wanted.n || pad >= SAME_UPPER) a->before = pad == SAME_UPPER ? cut / 2 : cut - cut / 2;
    }
    return STATUS_OK;
}

/* The positions with one remainder by the stride, a phase, come from an ordinary convolution with
 * some of the taps. This is that convolution, over all positions that are kept. */
static WindowAxis phase_window(const WindowAxis *t, int64_t *first_position) {
    bool spread = t->stride > 1;
    WindowAxis a = {t->in,
                    .kernel = spread ? (t->kernel - 1) * t->dilation / t->stride + 1 : t->kernel,
                    .stride = 1, .dilation = spread ? 1 : t->dilation};
    int64_t reach = (a.kernel - 1) * a.dilation;
    int64_t first = min_i64(reach, t->before / t->stride),
            last = (t->before + t->out - 1) / t->stride;
    a.before = reach - first;
    a.after = max_i64(0, last - (t->in - 1));
    a.out = a.before + a.in + a.after - reach;
    *first_position = first * t->stride;
    return a;
}

/* Replaces the taps along `axis` by [phase, its taps], with zeros where a phase has fewer. */
static Status spread_taps(Builder *b, const Node *n, const WindowAxis *t, const WindowAxis *phase,
                          int axis, Value **weights) {
    Type type;
    Tensor table;
    TRY(make_type(b->cx, n, DTYPE_I64, INTS(t->stride, phase->kernel), &type));
    if (type_bytes(&type) > MAX_EVALUATED_BYTES)
        return REFUSE_NODE(b->cx, n, "its dilated kernel is longer than %d",
                           MAX_EVALUATED_BYTES / 8);
    TRY(tensor_allocate(b->module->arena, node_loc(n), &type, &table));
    for (int64_t i = 0; i < type_elements(&type); i++) {
        int64_t back = (phase->kernel - 1 - i % phase->kernel) * phase->dilation;
        int64_t at = back * t->stride + i / phase->kernel;
        ((int64_t *)table.data)[i] =
            at % t->dilation ? t->kernel : min_i64(at / t->dilation, t->kernel);
    }
    Value *with_zero = build_pad(b, *weights, axis, 0, 1, build_like(b, *weights, 0));
    *weights = build_gather(b, with_zero, build_tensor(b, &table), axis);
    return STATUS_OK;
}

/* [inputs, outputs of a group, (phase, taps)...] as [outputs x phases, inputs of a group, taps...].
 */
static Value *build_phase_weights(Builder *b, Value *w, int64_t groups) {
    int rank = (w->type.rank - 2) / 2;
    int64_t dims[MAX_RANK] = {groups, w->type.dims[0] / groups}, perm[MAX_RANK] = {0, 2};
    memcpy(dims + 2, w->type.dims + 1, (size_t)(w->type.rank - 1) * sizeof *dims);
    perm[2 + rank] = 1;
    for (int i = 0; i < rank; i++) perm[2 + i] = 3 + 2 * i, perm[3 + rank + i] = 4 + 2 * i;
    w = build_transpose(b, build_reshape(b, w, (Ints){dims, 3 + 2 * rank}),
                        (Ints){perm, 3 + 2 * rank});
    dims[0] = dims_product(w->type.dims, 0, 2 + rank);
    memcpy(dims + 1, w->type.dims + 2 + rank, (size_t)(rank + 1) * sizeof *dims);
    return build_reshape(b, w, (Ints){dims, 2 + rank});
}

/* [batch, channels x phases, ...] as [batch, channels, ...], with the phases innermost. */
static Value *build_interleaved(Builder *b, Value *y, int64_t channels, const Window *t) {
    int rank = t->rank;
    int64_t apart[MAX_RANK] = {y->type.dims[0], channels}, perm[MAX_RANK] = {0, 1};
    int64_t joined[MAX_RANK] = {y->type.dims[0], channels};
    for (int i = 0; i < rank; i++) {
        apart[2 + i] = t->axes[i].stride;
        apart[2 + rank + i] = y->type.dims[2 + i];
        perm[2 + 2 * i] = 2 + rank + i;
        perm[3 + 2 * i] = 2 + i;
        joined[2 + i] = y->type.dims[2 + i] * t->axes[i].stride;
    }
    y = build_transpose(b, build_reshape(b, y, (Ints){apart, 2 + 2 * rank}),
                        (Ints){perm, 2 + 2 * rank});
    return build_reshape(b, y, (Ints){joined, 2 + rank});
}

/* One convolution computes every phase as channels, so no zeros are put between the pixels. */
static Status expand_conv_transpose(Builder *b, const Node *n, Value **out) {
    Window t;
    TRY(check_operands(b->cx, n));
    TRY(lay_transposed(b->cx, n, &t));
    Value *x = build_widened(b, n->in[0]), *w = build_widened(b, n->in[1]);
    ConvShape shape = {{t.rank}, node_int(n, "group", 1)};
    if (shape.groups < 1 || x->type.dims[1] != w->type.dims[0] || x->type.dims[1] % shape.groups ||
        shape.groups > max_i64(1, x->type.dims[1]))
        return REFUSE_NODE(b->cx, n,
                           "the weights %s do not fit %" PRId64 " channels in %" PRId64 " groups",
                           type_text(&b->cx->scratch, &w->type), x->type.dims[1], shape.groups);
    int64_t channels = shape.groups * w->type.dims[1], first[MAX_RANK];
    for (int i = t.rank - 1; i >= 0; i--) {
        shape.window.axes[i] = phase_window(&t.axes[i], &first[i]);
        TRY(spread_taps(b, n, &t.axes[i], &shape.window.axes[i], 2 + i, &w));
    }
    w = build_phase_weights(b, w, shape.groups);
    TRY(window_result(b->cx, n, &shape.window, x->type.dtype, x->type.dims[0], w->type.dims[0],
                      &shape.result));
    Value *y = build_interleaved(b, build_conv(b, &shape, x, w, false), channels, &t);
    for (int i = 0; i < t.rank; i++)
        y = build_slice(b, y, 2 + i, t.axes[i].before - first[i], t.axes[i].out);
    return finish_conv(b, n, y, out);
}

#define CONV_ATTRS WINDOW_ATTRS "group:i kernel_shape:I"
#define CONV_LIMITS "At most 4 spatial axes"

const OpDef conv_onnx_ops[] = {
    {"Conv", .min_in = 2, .max_in = 3, .attrs = CONV_ATTRS, .limits = CONV_LIMITS,
     .expand = expand_conv},
    {"ConvTranspose", .min_in = 2, .max_in = 3,
     .attrs = CONV_ATTRS " output_padding:I output_shape:I", .limits = CONV_LIMITS,
     .expand = expand_conv_transpose},
    {0},
};
