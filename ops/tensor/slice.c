/* ONNX's ops that cut a tensor down or pad it out. */
#include "kernels/index.h"
#include "ops/compose.h"
#include "ops/registry.h"
#include "ops/tensor/computed_slice.h"

static int64_t clamp(int64_t x, int64_t least, int64_t most) {
    return min_i64(max_i64(x, least), most);
}

/* The listed axes, or without a list the first `count`. */
static Status axes_or_first(Ctx *cx, const Node *n, Ints list, int count, Axes *out) {
    int rank = n->in[0]->type.rank;
    if (list.at) return normalise_axes(cx, n, list, rank, out);
    *out = axes_range(0, count < rank ? count : rank);
    return STATUS_OK;
}

static Status check_length(Ctx *cx, const Node *n, const char *name, Ints list, int expected) {
    if (list.at && list.n == expected) return STATUS_OK;
    return REFUSE_NODE(cx, n, "%s is %s, but must have %d entries", name,
                       ints_text(&cx->scratch, list), expected);
}

Value *build_range_of(Builder *b, Value *x, int axis, int64_t start, int64_t end, int64_t step) {
    int64_t whole = x->type.dims[axis];
    if (whole == 0) return x;
    step = clamp(step, -whole, whole);
    int64_t length = slice_length(whole, &start, end, step);
    return build_slice_step(b, x, axis, start, length, step);
}

/* Where they are computed, just their number: the lists are zeros. */
static Status read_bounds(Builder *b, const Node *n, bool is_computed, const char *name, int input,
                          Ints *out) {
    if (!is_computed) return require_ints(b, n, name, input, out);
    *out = (Ints){NEW_ARRAY(&b->cx->scratch, int64_t, MAX_RANK),
                  (int)type_elements(&n->in[input]->type)};
    return check_given_once(b->cx, n, name, input);
}

static Status expand_slice(Builder *b, const Node *n, Value **out) {
    Ints starts, ends, list, steps;
    Axes axes;
    SliceBounds bounds[MAX_RANK];
    const bool is_computed = computed_slice_bounds(b, n, bounds);
    TRY(read_bounds(b, n, is_computed, "starts", 1, &starts));
    TRY(read_bounds(b, n, is_computed, "ends", 2, &ends));
    TRY(require_ints(b, n, "axes", 3, &list));
    TRY(require_ints(b, n, "steps", 4, &steps));
    if (!starts.at || !ends.at) return REFUSE_NODE(b->cx, n, "starts and ends must be given");
    TRY(axes_or_first(b->cx, n, list, starts.n, &axes));
    TRY(check_length(b->cx, n, "starts", starts, axes.n));
    TRY(check_length(b->cx, n, "ends", ends, axes.n));
    if (steps.at) TRY(check_length(b->cx, n, "steps", steps, axes.n));
    Value *x = n->in[0];
    for (int i = 0; i < axes.n; i++) {
        int64_t step = steps.at ? steps.at[i] : 1;
        if (step == 0) return REFUSE_NODE(b->cx, n, "a step must not be 0");
        if (!is_computed)
            bounds[i] = (SliceBounds){.constant = true, .start = starts.at[i], .end = ends.at[i]};
        if (bounds[i].constant)
            x = build_range_of(b, x, (int)axes.at[i], bounds[i].start, bounds[i].end, step);
    }
    for (int i = 0; i < axes.n; i++)
        if (!bounds[i].constant)
            TRY(build_computed_slice(b, n, i, (int)axes.at[i], bounds[i].span,
                                     steps.at ? steps.at[i] : 1, &x));
    out[0] = x;
    return STATUS_OK;
}

/* From opset 18 the last parts may be shorter. */
static Status equal_sizes(Ctx *cx, const Node *n, int64_t whole, Ints *out) {
    if (node_int(n, "num_outputs", n->n_out) != n->n_out)
        return REFUSE_NODE(cx, n, "num_outputs is %" PRId64 ", but the node has %d outputs",
                           node_int(n, "num_outputs", 0), n->n_out);
    if (n->opset < 18 && whole % n->n_out)
        return REFUSE_NODE(cx, n, "a length of %" PRId64 " does not split into %d equal parts",
                           whole, n->n_out);
    int64_t *sizes = NEW_ARRAY(&cx->scratch, int64_t, n->n_out), size = ceil_div(whole, n->n_out);
    for (int i = 0; i < n->n_out; i++) sizes[i] = clamp(whole - i * size, 0, size);
    *out = (Ints){sizes, n->n_out};
    return STATUS_OK;
}

static Status expand_split(Builder *b, const Node *n, Value **out) {
    Value *x = n->in[0];
    int axis;
    Ints sizes;
    TRY(node_axis(b->cx, n, 0, x->type.rank, &axis));
    int64_t whole = x->type.dims[axis], start = 0;
    TRY(require_ints(b, n, "split", 1, &sizes));
    if (sizes.n == 0) TRY(equal_sizes(b->cx, n, whole, &sizes));
    TRY(check_length(b->cx, n, "split", sizes, n->n_out));
    int done = 0;
    for (; done < sizes.n && sizes.at[done] >= 0 && sizes.at[done] <= whole - start; done++) {
        out[done] = build_slice(b, x, axis, start, sizes.at[done]);
        start += sizes.at[done];
    }
    if (done == sizes.n && start == whole) return STATUS_OK;
    return REFUSE_NODE(b->cx, n, "the sizes %s do not add up to axis %d of %s",
                       ints_text(&b->cx->scratch, sizes), axis,
                       type_text(&b->cx->scratch, &x->type));
}

typedef enum { PAD_CONSTANT, PAD_EDGE, PAD_REFLECT, PAD_WRAP } PadMode;

static Value *with_int(Builder *b, const OpDef *op, Value *x, int64_t y) {
    return build2(b, op, x, build_int_scalar(b, DTYPE_I64, y));
}

/* Which of `length` elements stands at each position, which may lie outside them. */
static Value *build_source_index(Builder *b, PadMode mode, Value *position, int64_t length) {
    int64_t last = length - 1;
    if (mode == PAD_WRAP) return with_int(b, &op_Mod, position, length);
    if (mode == PAD_EDGE || last == 0)
        return with_int(b, &op_Min, with_int(b, &op_Max, position, 0), last);
    Value *phase = with_int(b, &op_Mod, with_int(b, &op_Add, position, last), 2 * last);
    return build1(b, &op_Abs, with_int(b, &op_Sub, phase, last));
}

/* An edge is repeated by so many operands at most. */
enum { LONGEST_JOINED_EDGE = 8 };

static bool borders_are_slices(PadMode mode, int64_t longest, int64_t length) {
    return mode == PAD_EDGE ? longest <= LONGEST_JOINED_EDGE
                            : longest + (mode != PAD_WRAP) <= length;
}

static void add_border(Builder *b, PadMode mode, Value *x, int axis, bool after, int64_t count,
                       ValueVec *parts) {
    int64_t length = x->type.dims[axis];
    if (count == 0) return;
    Value *border = mode == PAD_EDGE ? build_slice(b, x, axis, after ? length - 1 : 0, 1)
                    : mode == PAD_WRAP
                        ? build_slice(b, x, axis, after ? 0 : length - count, count)
                        : build_slice_step(b, x, axis, after ? length - 2 : count, count, -1);
    for (int64_t i = 0; i < (mode == PAD_EDGE ? count : 1); i++)
        PUSH(&b->cx->scratch, parts, border);
}

/* A negative amount crops, and does so first. */
static Status pad_axis(Builder *b, const Node *n, PadMode mode, Value *fill, int axis,
                       int64_t before, int64_t after, Value **x) {
    int64_t whole = (*x)->type.dims[axis];
    if (before > MAX_ELEMENTS || after > MAX_ELEMENTS || before < -MAX_ELEMENTS ||
        after < -MAX_ELEMENTS || whole + before + after < 0)
        return REFUSE_NODE(b->cx, n, "pads of %" PRId64 " and %" PRId64 " do not fit axis %d of %s",
                           before, after, axis, type_text(&b->cx->scratch, &n->in[0]->type));
    int64_t length = whole + before + after;
    int64_t kept = max_i64(whole + min_i64(before, 0) + min_i64(after, 0), 0);
    *x = build_slice(b, *x, axis, max_i64(-before, 0), kept);
    if (kept == length) return STATUS_OK;
    before = clamp(before, 0, length - kept);
    if (mode == PAD_CONSTANT) {
        *x = build_pad(b, *x, axis, before, length - kept - before, fill);
        return STATUS_OK;
    }
    if (kept == 0)
        return REFUSE_NODE(b->cx, n, "axis %d is empty, so it can only be padded with a constant",
                           axis);
    after = length - kept - before;
    if (borders_are_slices(mode, max_i64(before, after), kept)) {
        ValueVec parts = {0};
        add_border(b, mode, *x, axis, false, before, &parts);
        PUSH(&b->cx->scratch, &parts, *x);
        add_border(b, mode, *x, axis, true, after, &parts);
        *x = build_concat(b, VALUES_OF(parts), axis);
        return STATUS_OK;
    }
    Value *position = with_int(b, &op_Sub, build_iota(b, DTYPE_I64, length, 0, 1), before);
    *x = build_gather(b, *x, build_source_index(b, mode, position, kept), axis);
    return STATUS_OK;
}

static Status expand_pad(Builder *b, const Node *n, Value **out) {
    Value *x = n->in[0], *fill = node_input(n, 2);
    Ints pads, list;
    Axes axes;
    int mode;
    TRY(node_choice(b->cx, n, "mode", CHOICES("constant", "edge", "reflect", "wrap"), &mode));
    TRY(require_ints(b, n, "pads", 1, &pads));
    TRY(require_ints(b, n, "axes", 3, &list));
    TRY(axes_or_first(b->cx, n, list, x->type.rank, &axes));
    TRY(check_length(b->cx, n, "pads", pads, 2 * axes.n));
    TRY(check_same_dtype(b->cx, n, 0, 2));
    TRY(check_scalar(b->cx, n, 2));
    TRY(check_given_once(b->cx, n, "value", 2));
    fill = fill ? build_reshape(b, fill, NO_DIMS)
                : build_scalar(b, x->type.dtype, node_float(n, "value", 0));
    for (int i = axes.n - 1; i >= 0; i--)
        TRY(pad_axis(b, n, (PadMode)mode, fill, (int)axes.at[i], pads.at[i], pads.at[axes.n + i],
                     &x));
    out[0] = x;
    return STATUS_OK;
}

static Status expand_center_crop_pad(Builder *b, const Node *n, Value **out) {
    Value *x = n->in[0], *zero = build_scalar(b, x->type.dtype, 0);
    Ints lengths;
    Axes axes;
    Type wanted;
    TRY(require_ints(b, n, "shape", 1, &lengths));
    TRY(axes_or_first(b->cx, n, node_ints(n, "axes"), x->type.rank, &axes));
    TRY(check_length(b->cx, n, "shape", lengths, axes.n));
    TRY(make_type(b->cx, n, x->type.dtype, lengths, &wanted));
    for (int i = 0; i < axes.n; i++) {
        int64_t added = wanted.dims[i] - x->type.dims[axes.at[i]];
        TRY(pad_axis(b, n, PAD_CONSTANT, zero, (int)axes.at[i], added / 2, added - added / 2, &x));
    }
    out[0] = x;
    return STATUS_OK;
}

DEFINE_OP(Slice, .min_in = 1, .max_in = 5, .attrs = "starts:I ends:I axes:I",
          .limits = "Its other operands decide a shape", .expand = expand_slice, .flags = OP_MOVES);
DEFINE_OP(Split, .min_in = 1, .max_in = 2, .max_out = VARIADIC,
          .attrs = "axis:i split:I num_outputs:i", .expand = expand_split);
DEFINE_OP(Pad, .min_in = 1, .max_in = 4, .attrs = "mode:s pads:I value:f", .expand = expand_pad);
DEFINE_OP(CenterCropPad, .since = 18, .min_in = 2, .max_in = 2, .attrs = "axes:I",
          .expand = expand_center_crop_pad);
