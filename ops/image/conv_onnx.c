/* ONNX's convolutions, in terms of the core op `conv`. */
#include "ops/compose.h"
#include "ops/image/conv.h"
#include "ops/registry.h"

/* A transposed convolution's weights have two axes for each, and three more. */
enum { MAX_SPATIAL_AXES = 4 };

Attrs conv_attrs(Arena *a, const Window *w) {
    const int rank = w->rank;
    int64_t *strides = NEW_ARRAY(a, int64_t, rank), *dilations = NEW_ARRAY(a, int64_t, rank);
    int64_t *pads = NEW_ARRAY(a, int64_t, 2 * rank);
    for (int i = 0; i < rank; i++) {
        strides[i] = w->axes[i].stride;
        dilations[i] = w->axes[i].dilation;
        pads[i] = w->axes[i].before;
        pads[rank + i] = w->axes[i].after;
    }
    const Attr attrs[] = {INTS_ATTR("dilations", dilations, rank),
                          INTS_ATTR("pads", pads, 2 * rank), INTS_ATTR("strides", strides, rank)};
    return (Attrs){COPY_ARRAY(a, Attr, attrs, COUNT_OF(attrs)), COUNT_OF(attrs)};
}

static Value *build_conv(Builder *b, const ConvShape *shape, Value *x, Value *w) {
    return build(b, &op_conv, VALUES(x, w), conv_attrs(&b->cx->scratch, &shape->window));
}

static Status check_operands(Ctx *cx, const Node *n) {
    TRY(check_dtype(cx, n, 0, FLOAT_TYPES));
    TRY(check_same_dtype(cx, n, 1, 0));
    TRY(check_same_dtype(cx, n, 2, 0));
    TRY(check_rank(cx, n, 0, 3, 2 + MAX_SPATIAL_AXES));
    return check_rank(cx, n, 1, n->in[0]->type.rank, n->in[0]->type.rank);
}

/* The bias is an Add of its own, so that it is added once however the sum is split. */
static Value *build_biased(Builder *b, Value *y, Value *bias) {
    return bias ? build2(b, &op_Add, y, build_along(b, bias, 0, y->type.rank - 1)) : y;
}

/* Sets NULL if there is none. */
static Status read_bias(Builder *b, const Node *n, int64_t channels, Value **out) {
    Value *bias = node_input(n, 2);
    if (bias && (bias->type.rank != 1 || bias->type.dims[0] != channels))
        return REFUSE_NODE(b->cx, n, "the bias is %s, but there are %" PRId64 " output channels",
                           type_text(&b->cx->scratch, &bias->type), channels);
    *out = bias ? build_widened(b, bias) : NULL;
    return STATUS_OK;
}

static Status expand_conv(Builder *b, const Node *n, Value **out) {
    ConvShape shape;
    TRY(check_operands(b->cx, n));
    TRY(conv_shape(b->cx, n, 0, 1, &shape));
    Value *x = build_widened(b, n->in[0]), *w = build_widened(b, n->in[1]);
    Value *y = build_conv(b, &shape, x, w), *bias = NULL;
    TRY(read_bias(b, n, y->type.dims[1], &bias));
    *out = build_cast(b, build_biased(b, y, bias), n->in[0]->type.dtype);
    return STATUS_OK;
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

/* Neighbouring phases along one axis whose convolutions have the same window. A phase is all the
 * positions with one remainder by the stride; it comes from an ordinary convolution with some of
 * the taps. Filling other phases up with zero taps would turn an infinite pixel into NaN. */
typedef struct {
    int64_t first, count;
    int64_t n_taps, delay; /* Its first tap reads the input so many strides back. */
} Phases;

typedef struct {
    int64_t first, count;      /* The strides that hold positions which are kept. */
    int64_t tap_step;          /* Between the taps of a phase. */
    const int64_t *first_taps; /* By phase. */
    VEC(Phases) runs;
} PhasedAxis;

typedef struct {
    const Node *node;
    Window window;
    PhasedAxis axes[MAX_RANK];
    Value *x, *bias;
    int64_t groups, channels;
    const Phases *chosen[MAX_RANK];
} Transposed;

static Status find_phases(Ctx *cx, const Node *n, const WindowAxis *t, PhasedAxis *a) {
    enum { MAX_STRIDE = 1 << 23 };
    if (t->stride > MAX_STRIDE) return REFUSE_NODE(cx, n, "a stride is longer than %d", MAX_STRIDE);
    int64_t *first_taps = NEW_ARRAY(&cx->scratch, int64_t, t->stride);
    *a = (PhasedAxis){t->before / t->stride, .first_taps = first_taps};
    a->count = (t->before + t->out - 1) / t->stride - a->first + 1;
    for (int64_t phase = 0; phase < t->stride; phase++) first_taps[phase] = t->kernel;
    do {
        first_taps[a->tap_step * (t->dilation % t->stride) % t->stride] =
            min_i64(a->tap_step, t->kernel);
    } while (++a->tap_step * (t->dilation % t->stride) % t->stride);
    Phases run = {0};
    for (int64_t phase = 0; phase < t->stride; phase++, run.count++) {
        int64_t n_taps = ceil_div(t->kernel - first_taps[phase], a->tap_step);
        int64_t delay = n_taps ? first_taps[phase] * t->dilation / t->stride : 0;
        if (n_taps == run.n_taps && delay == run.delay) continue;
        if (run.count) PUSH(&cx->scratch, &a->runs, run);
        run = (Phases){.first = phase, .count = 0, .n_taps = n_taps, .delay = delay};
    }
    PUSH(&cx->scratch, &a->runs, run);
    return STATUS_OK;
}

/* It may give more than the strides that are kept, which start at `skipped`. */
static WindowAxis phase_window(const WindowAxis *t, const PhasedAxis *axis, const Phases *run,
                               int64_t *skipped) {
    WindowAxis a = {.in = t->in,
                    .kernel = run->n_taps,
                    .stride = 1,
                    .dilation = run->n_taps > 1 ? axis->tap_step * t->dilation / t->stride : 1};
    int64_t reach = (a.kernel - 1) * a.dilation, start = axis->first - run->delay;
    a.before = max_i64(0, reach - start);
    a.after = max_i64(0, start + axis->count - t->in);
    a.out = padded_length(&a) - reach;
    *skipped = max_i64(0, start - reach);
    return a;
}

/* Replaces the taps along `axis` by [phase, its taps in reverse]. */
static Value *build_phase_taps(Builder *b, Value *w, int axis, const PhasedAxis *a,
                               const Phases *run) {
    Tensor *table = table_new(b, DTYPE_I64, INTS(run->count, run->n_taps));
    for (int64_t i = 0; i < run->count * run->n_taps; i++)
        ((int64_t *)table->data)[i] = a->first_taps[run->first + i / run->n_taps] +
                                      (run->n_taps - 1 - i % run->n_taps) * a->tap_step;
    return build_gather(b, w, build_tensor(b, table), axis);
}

/* A convolution's channels are adjacent. With the phases outside them, those of one position stay
 * so, and along one axis the phases interleave without a copy. Groups must be outermost. */
static bool has_phases_outside(const Transposed *t) {
    return t->groups == 1 && t->window.rank == 1;
}

/* [inputs, outputs of a group, (phase, taps)...] as [outputs x phases, inputs of a group, taps...],
 * or with phases x outputs. */
static Value *build_phase_weights(Builder *b, const Transposed *t, Value *w) {
    const int64_t groups = t->groups;
    int rank = (w->type.rank - 2) / 2;
    int64_t dims[MAX_RANK] = {groups, w->type.dims[0] / groups}, perm[MAX_RANK] = {0, 2};
    memcpy(dims + 2, w->type.dims + 1, (size_t)(w->type.rank - 1) * sizeof *dims);
    perm[2 + rank] = 1;
    for (int i = 0; i < rank; i++) perm[2 + i] = 3 + 2 * i, perm[3 + rank + i] = 4 + 2 * i;
    if (has_phases_outside(t)) perm[1] = 3, perm[2] = 2;
    w = build_transpose(b, build_reshape(b, w, (Ints){dims, 3 + 2 * rank}),
                        (Ints){perm, 3 + 2 * rank});
    dims[0] = dims_product(w->type.dims, 0, 2 + rank);
    memcpy(dims + 1, w->type.dims + 2 + rank, (size_t)(rank + 1) * sizeof *dims);
    return build_reshape(b, w, (Ints){dims, 2 + rank});
}

/* For each channel of the convolution, so that it can be added there. */
static Value *build_phase_bias(Builder *b, const Transposed *t, int64_t n_phases) {
    if (!t->bias) return NULL;
    const int axis = has_phases_outside(t);
    int64_t dims[2] = {n_phases, n_phases};
    dims[axis] = t->channels;
    return build_expand(b, build_along(b, t->bias, axis, 2), (Ints){dims, 2});
}

/* One convolution computes the chosen phases as channels, so no zeros are put between the pixels.
 * The result is [batch, channels, (strides, phases)...]. */
static Status build_chosen_phases(Builder *b, const Transposed *t, Value *w, Value **out) {
    const int rank = t->window.rank;
    ConvShape shape = {{rank}, t->groups};
    int64_t skipped[MAX_SPATIAL_AXES], perm[MAX_RANK] = {0, 1};
    int64_t apart[MAX_RANK] = {t->x->type.dims[0], t->channels};
    for (int i = rank - 1; i >= 0; i--) {
        shape.window.axes[i] =
            phase_window(&t->window.axes[i], &t->axes[i], t->chosen[i], &skipped[i]);
        w = build_phase_taps(b, w, 2 + i, &t->axes[i], t->chosen[i]);
        apart[2 + i] = t->chosen[i]->count;
        apart[2 + rank + i] = shape.window.axes[i].out;
        perm[2 + 2 * i] = 2 + rank + i;
        perm[3 + 2 * i] = 2 + i;
    }
    w = build_phase_weights(b, t, w);
    TRY(window_result(b->cx, t->node, &shape.window, w->type.dtype, apart[0], w->type.dims[0],
                      &shape.result));
    Value *bias = build_phase_bias(b, t, dims_product(apart, 2, 2 + rank));
    Value *y = build_biased(b, build_conv(b, &shape, t->x, w), bias);
    if (has_phases_outside(t))
        apart[1] = apart[2], apart[2] = t->channels, perm[1] = 2, perm[3] = 1;
    y = build_reshape(b, y, (Ints){apart, 2 + 2 * rank});
    for (int i = 0; i < rank; i++)
        y = build_slice(b, y, 2 + rank + i, skipped[i], t->axes[i].count);
    *out = build_transpose(b, y, (Ints){perm, 2 + 2 * rank});
    return STATUS_OK;
}

/* The same with every phase of the axes from `axis` on. */
static Status build_phases(Builder *b, Transposed *t, int axis, Value *w, Value **out) {
    if (axis > 0 && t->chosen[axis - 1]->n_taps == 0) {
        int64_t dims[MAX_RANK] = {t->x->type.dims[0], t->channels};
        for (int i = 0; i < t->window.rank; i++) {
            dims[2 + 2 * i] = t->axes[i].count;
            dims[3 + 2 * i] = i < axis ? t->chosen[i]->count : t->window.axes[i].stride;
        }
        Value *zeros = build_full(b, w->type.dtype, (Ints){dims, 2 + 2 * t->window.rank}, 0);
        *out = build_biased(b, zeros, t->bias);
        return STATUS_OK;
    }
    if (axis == t->window.rank) return build_chosen_phases(b, t, w, out);
    const PhasedAxis *a = &t->axes[axis];
    Value **parts = NEW_ARRAY(&b->cx->scratch, Value *, a->runs.n);
    for (int i = 0; i < a->runs.n; i++) {
        t->chosen[axis] = &a->runs.at[i];
        TRY(build_phases(b, t, axis + 1, w, &parts[i]));
    }
    *out = build_concat(b, (Values){parts, a->runs.n}, 3 + 2 * axis);
    return STATUS_OK;
}

static Status expand_conv_transpose(Builder *b, const Node *n, Value **out) {
    Transposed t = {n, .groups = node_int(n, "group", 1)};
    TRY(check_operands(b->cx, n));
    TRY(lay_transposed(b->cx, n, &t.window));
    const Type *x = &n->in[0]->type, *w = &n->in[1]->type;
    if (t.groups < 1 || x->dims[1] != w->dims[0] || x->dims[1] % t.groups ||
        t.groups > max_i64(1, x->dims[1]))
        return REFUSE_NODE(b->cx, n,
                           "the weights %s do not fit %" PRId64 " channels in %" PRId64 " groups",
                           type_text(&b->cx->scratch, w), x->dims[1], t.groups);
    t.x = build_widened(b, n->in[0]);
    t.channels = t.groups * w->dims[1];
    TRY(read_bias(b, n, t.channels, &t.bias));
    for (int i = 0; i < t.window.rank; i++)
        TRY(find_phases(b->cx, n, &t.window.axes[i], &t.axes[i]));
    Value *y;
    TRY(build_phases(b, &t, 0, build_widened(b, n->in[1]), &y));
    for (int i = 0; i < t.window.rank; i++) {
        const WindowAxis *a = &t.window.axes[i];
        y = build_slice(b, build_merge_axes(b, y, 2 + i, 4 + i), 2 + i, a->before % a->stride,
                        a->out);
    }
    *out = build_cast(b, y, n->in[0]->type.dtype);
    return STATUS_OK;
}

#define CONV_LIMITS "At most 4 spatial axes"

DEFINE_OP(Conv, .min_in = 2, .max_in = 3, .attrs = ONNX_CONV_ATTRS, .limits = CONV_LIMITS,
          .expand = expand_conv, .flags = OP_PRODUCT);
DEFINE_OP(ConvTranspose, .min_in = 2, .max_in = 3,
          .attrs = ONNX_CONV_ATTRS " output_padding:I output_shape:I", .limits = CONV_LIMITS,
          .expand = expand_conv_transpose, .flags = OP_PRODUCT);
