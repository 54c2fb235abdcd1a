/* The core ops that rearrange elements. All but Concat give a view of their input. */
#include "ops/call.h"
#include "ops/factors.h"
#include "ops/grad/grad.h"
#include "ops/registry.h"
#include "ops/shape.h"

/* ---- reshape */

static Status infer_reshape(Ctx *cx, const Node *n, Type *out) {
    const Type *in = &n->in[0]->type;
    TRY(declared_shape(cx, n, in->dtype, out));
    if (type_elements(in) == type_elements(out)) return STATUS_OK;
    return REFUSE_NODE(cx, n, "%s cannot be reshaped to %s", type_text(&cx->scratch, in),
                       type_text(&cx->scratch, out));
}

/* A place in one of reshape's two shapes, which are factored from the outside in. */
typedef struct {
    const Type *type;
    void (*add)(Factors *f, int operand, int axis, int factor);
    int axis;
    int64_t left; /* Of that axis. */
    int64_t done; /* The product of all factors before the place. */
} Cursor;

static bool at_end(const Cursor *c) { return c->axis == c->type->rank; }

static void next_axis(Cursor *c) {
    c->axis++;
    c->left = at_end(c) ? 1 : c->type->dims[c->axis];
}

static void take_factor(Cursor *c, Factors *f, int factor) {
    c->add(f, 0, c->axis, factor);
    c->left /= f->sizes[factor];
    c->done *= f->sizes[factor];
    if (c->left == 1) next_axis(c);
}

static void factors_reshape(const Node *n, Factors *f) {
    if (type_elements(&n->in[0]->type) == 0) return;
    Cursor in = {.type = &n->in[0]->type, .add = factor_input, .axis = -1, .done = 1};
    Cursor out = {.type = &n->out[0]->type, .add = factor_result, .axis = -1, .done = 1};
    next_axis(&in), next_axis(&out);
    while (!at_end(&in) && !at_end(&out)) {
        int64_t common = greatest_common_divisor(in.left, out.left);
        if (common > 1 || in.left == out.left) {
            int factor = factor_new(f, common, FACTOR_FREE);
            take_factor(&in, f, factor), take_factor(&out, f, factor);
        } else if (in.left == 1 || out.left == 1) {
            next_axis(in.left == 1 ? &in : &out);
        } else {
            /* The shapes interleave, as [2,3] and [3,2] do, until they meet again. */
            do {
                Cursor *behind = in.done <= out.done ? &in : &out;
                take_factor(behind, f, factor_new(f, behind->left, FACTOR_WHOLE));
            } while (in.done != out.done);
        }
    }
}

static Status prepare_reshape(Call *c) {
    const Operand *in = c->in[0];
    View view;
    if (view_reshape(&in->view, &c->out[0]->view.type, &view)) {
        call_alias(c, 0, in, &view);
        return STATUS_OK;
    }
    view = view_dense(&in->view.type);
    view.offset = c->out[0]->view.offset;
    call_copy(c, in, call_view(c, c->out[0], &view));
    return STATUS_OK;
}

/* ---- expand */

static Status infer_expand(Ctx *cx, const Node *n, Type *out) {
    const Type *in = &n->in[0]->type;
    TRY(declared_shape(cx, n, in->dtype, out));
    if (broadcasts_to(in, out)) return STATUS_OK;
    return REFUSE_NODE(cx, n, "%s cannot be broadcast to %s", type_text(&cx->scratch, in),
                       type_text(&cx->scratch, out));
}

static Status prepare_expand(Call *c) {
    View view = view_broadcast(&c->in[0]->view, &c->out[0]->view.type);
    call_alias(c, 0, c->in[0], &view);
    return STATUS_OK;
}

/* ---- slice */

static bool slice_fits(int64_t start, int64_t step, int64_t length, int64_t whole) {
    if (length == 0) return true;
    if (start < 0 || start >= whole || step == 0 || step < -whole || step > whole) return false;
    return length - 1 <= (step > 0 ? (whole - 1 - start) / step : start / -step);
}

static Status infer_slice(Ctx *cx, const Node *n, Type *out) {
    const Type *in = &n->in[0]->type;
    Ints starts = node_ints(n, "starts"), steps = node_ints(n, "steps");
    TRY(declared_shape(cx, n, in->dtype, out));
    bool fits = out->rank == in->rank && starts.n == in->rank && steps.n == in->rank;
    for (int i = 0; fits && i < in->rank; i++)
        fits = slice_fits(starts.at[i], steps.at[i], out->dims[i], in->dims[i]);
    if (fits) return STATUS_OK;
    Arena *a = &cx->scratch;
    return REFUSE_NODE(cx, n, "a slice %s from %s in steps of %s does not lie inside %s",
                       type_text(a, out), ints_text(a, starts), ints_text(a, steps),
                       type_text(a, in));
}

/* k if the slice is one of k equal parts of the axis, else 0. */
static int64_t equal_parts(const Node *n, int axis) {
    int64_t whole = n->in[0]->type.dims[axis], length = n->out[0]->type.dims[axis];
    if (length == 0 || node_ints(n, "steps").at[axis] != 1) return 0;
    bool aligned = whole % length == 0 && node_ints(n, "starts").at[axis] % length == 0;
    return aligned ? whole / length : 0;
}

static void factors_slice(const Node *n, Factors *f) {
    const Type *out = &n->out[0]->type;
    for (int axis = 0; axis < out->rank; axis++) {
        int64_t parts = equal_parts(n, axis);
        if (parts == 0 || (parts > 1 && out->dims[axis] == 1)) continue;
        if (parts > 1) factor_input(f, 0, axis, factor_new(f, parts, FACTOR_WHOLE));
        factor_pair(n, f, axis, 0, axis);
    }
}

static bool window_slice(const Node *n, int input, int axis, AxisWindow *out) {
    (void)input;
    bool several = n->out[0]->type.dims[axis] > 1;
    *out = window_shifted(node_ints(n, "starts").at[axis],
                          several ? node_ints(n, "steps").at[axis] : 1);
    return true;
}

static Status prepare_slice(Call *c) {
    const Node *n = c->node;
    const Operand *in = c->in[0], *out = c->out[0];
    View view = in->view;
    view.type = out->view.type;
    for (int axis = 0; axis < view.type.rank; axis++) {
        AxisWindow w;
        node_window(n, 0, axis, &w);
        int64_t start = w.offset + out->origin[axis] * w.stride - in->origin[axis];
        /* Split by its factors, a tile holds its share of every part. */
        int64_t parts = equal_parts(n, axis), share = view.type.dims[axis];
        if (parts > 1 && in->view.type.dims[axis] == parts * share)
            start = w.offset / n->out[0]->type.dims[axis] * share;
        view.offset += start * view.strides[axis];
        if (share > 1) view.strides[axis] *= w.stride;
    }
    call_alias(c, 0, in, &view);
    return STATUS_OK;
}

/* ---- Transpose */

static Status infer_transpose(Ctx *cx, const Node *n, Type *out) {
    const Type *in = &n->in[0]->type;
    Ints perm = node_ints(n, "perm");
    unsigned seen = 0;
    for (int i = 0; i < perm.n; i++)
        if (perm.at[i] >= 0 && perm.at[i] < in->rank) seen |= 1U << perm.at[i];
    if (perm.n != in->rank || seen != axes_range(0, in->rank).mask)
        return REFUSE_NODE(cx, n, "perm is %s, but must list each axis of %s once",
                           ints_text(&cx->scratch, perm), type_text(&cx->scratch, in));
    *out = *in;
    for (int i = 0; i < in->rank; i++) out->dims[i] = in->dims[perm.at[i]];
    return STATUS_OK;
}

static Status expand_transpose(Builder *b, const Node *n, Value **out) {
    Value *x = n->in[0];
    int rank = x->type.rank;
    Ints perm = node_ints(n, "perm");
    if (!perm.at) {
        int64_t reversed[MAX_RANK];
        for (int i = 0; i < rank; i++) reversed[i] = rank - 1 - i;
        out[0] = build_transpose(b, x, (Ints){reversed, rank});
        return STATUS_OK;
    }
    bool identity = perm.n == rank;
    for (int i = 0; i < perm.n; i++) identity &= perm.at[i] == i;
    if (identity) out[0] = x;
    return STATUS_OK;
}

static void factors_transpose(const Node *n, Factors *f) {
    Ints perm = node_ints(n, "perm");
    for (int axis = 0; axis < perm.n; axis++) factor_pair(n, f, axis, 0, (int)perm.at[axis]);
}

static Status prepare_transpose(Call *c) {
    Ints perm = node_ints(c->node, "perm");
    const View *in = &c->in[0]->view;
    View view = {c->out[0]->view.type, .offset = in->offset};
    for (int axis = 0; axis < perm.n; axis++) view.strides[axis] = in->strides[perm.at[axis]];
    call_alias(c, 0, c->in[0], &view);
    return STATUS_OK;
}

/* ---- Concat */

static Status join_type(Ctx *cx, const Node *n, const Type *part, int axis, Type *joined) {
    Type widened = *part;
    widened.dims[axis] = joined->dims[axis];
    if (!same_type(&widened, joined))
        return REFUSE_NODE(cx, n, "%s cannot be joined to %s along axis %d",
                           type_text(&cx->scratch, part), type_text(&cx->scratch, joined), axis);
    widened.dims[axis] += part->dims[axis];
    return make_type(cx, n, widened.dtype, DIMS_OF(&widened), joined);
}

static Status infer_concat(Ctx *cx, const Node *n, Type *out) {
    int axis;
    *out = n->in[0]->type;
    TRY(core_axis(cx, n, out->rank, &axis));
    for (int i = 1; i < n->n_in; i++) TRY(join_type(cx, n, &n->in[i]->type, axis, out));
    return STATUS_OK;
}

/* PyTorch lets a tensor of shape [0] join any other, and exports it so. */
static bool is_empty_list(const Type *t) { return t->rank == 1 && t->dims[0] == 0; }

static Status expand_concat(Builder *b, const Node *n, Value **out) {
    Value *model = n->in[0];
    for (int i = 1; i < n->n_in && is_empty_list(&model->type); i++) model = n->in[i];
    int axis;
    TRY(node_axis(b->cx, n, 0, model->type.rank, &axis));
    Type joined = model->type;
    joined.dims[axis] = 0;
    ValueVec parts = {0};
    for (int i = 0; i < n->n_in; i++) {
        if (is_empty_list(&n->in[i]->type)) continue;
        TRY(join_type(b->cx, n, &n->in[i]->type, axis, &joined));
        if (n->in[i]->type.dims[axis]) PUSH(&b->cx->scratch, &parts, n->in[i]);
    }
    if (parts.n <= 1)
        out[0] = parts.n ? parts.at[0] : model;
    else if (parts.n < n->n_in || axis != node_int(n, "axis", 0))
        out[0] = build_concat(b, VALUES_OF(parts), axis);
    return STATUS_OK;
}

static void factors_concat(const Node *n, Factors *f) {
    int axis = (int)node_int(n, "axis", 0);
    for (int i = 0; i < n->out[0]->type.rank; i++)
        if (i != axis) factor_broadcast_axis(n, f, i);
    /* Equal parts can all be split alike, which undoes what `slice` allows. */
    int64_t length = n->in[0]->type.dims[axis];
    for (int i = 0; i < n->n_in; i++)
        if (n->in[i]->type.dims[axis] != length || length <= 1) return;
    factor_result(f, 0, axis, factor_new(f, n->n_in, FACTOR_WHOLE));
    int factor = factor_new(f, length, FACTOR_FREE);
    factor_result(f, 0, axis, factor);
    for (int i = 0; i < n->n_in; i++) factor_input(f, i, axis, factor);
}

/* Finding an input's place takes a walk over those before it. */
enum { MOST_INPUTS_WITH_WINDOWS = 256 };

static bool window_concat(const Node *n, int input, int axis, AxisWindow *out) {
    if (axis != node_int(n, "axis", 0)) return true;
    if (n->n_in > MOST_INPUTS_WITH_WINDOWS) return false;
    for (int i = 0; i < input; i++) out->offset -= n->in[i]->type.dims[axis];
    return true;
}

static Status prepare_concat(Call *c) {
    int64_t axis = node_int(c->node, "axis", 0);
    View place = c->out[0]->view;
    for (int i = 0; i < c->node->n_in; i++) {
        place.type = c->in[i]->view.type;
        if (place.type.dims[axis]) call_copy(c, c->in[i], call_view(c, c->out[0], &place));
        place.offset += place.type.dims[axis] * place.strides[axis];
    }
    return STATUS_OK;
}

#define UNARY_VIEW .min_in = 1, .max_in = 1, .flags = OP_VIEW, .strided = ALL_STRIDED

DEFINE_OP(reshape, UNARY_VIEW, .infer = infer_reshape, .factors = factors_reshape,
          .grad = grad_reshape, .prepare = prepare_reshape);
DEFINE_OP(expand, UNARY_VIEW, .infer = infer_expand, .factors = factors_elementwise,
          .grad = grad_expand, .prepare = prepare_expand);
DEFINE_OP(slice, UNARY_VIEW, .attrs = "starts:I! steps:I!", .infer = infer_slice,
          .factors = factors_slice, .window = window_slice, .grad = grad_slice,
          .prepare = prepare_slice);
DEFINE_OP(Transpose, UNARY_VIEW, .attrs = "perm:I", .expand = expand_transpose,
          .infer = infer_transpose, .factors = factors_transpose, .grad = grad_transpose,
          .prepare = prepare_transpose);
DEFINE_OP(Concat, .min_in = 1, .max_in = VARIADIC, .attrs = "axis:i!", .flags = OP_MOVES,
          .expand = expand_concat, .infer = infer_concat, .factors = factors_concat,
          .window = window_concat, .grad = grad_concat, .prepare = prepare_concat,
          .strided = ALL_STRIDED);
