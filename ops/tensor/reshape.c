/* ONNX's ops that change a tensor's shape or nothing at all, as views. */
#include "ops/registry.h"
#include "ops/shape.h"

static Status expand_identity(Builder *b, const Node *n, Value **out) {
    (void)b;
    out[0] = n->in[0];
    return STATUS_OK;
}

static Status expand_reshape(Builder *b, const Node *n, Value **out) {
    const Type *in = &n->in[0]->type;
    Ints shape;
    TRY(require_ints(b, n, "shape", 1, &shape));
    int64_t *dims = COPY_ARRAY(&b->cx->scratch, int64_t, shape.at, shape.n);
    for (int i = 0; i < shape.n && !node_int(n, "allowzero", 0); i++) {
        if (dims[i] != 0) continue;
        if (i >= in->rank)
            return REFUSE_NODE(b->cx, n, "the shape %s copies axis %d, which %s does not have",
                               ints_text(&b->cx->scratch, shape), i,
                               type_text(&b->cx->scratch, in));
        dims[i] = in->dims[i];
    }
    out[0] = build_reshape(b, n->in[0], (Ints){dims, shape.n});
    return STATUS_OK;
}

static Status expand_flatten(Builder *b, const Node *n, Value **out) {
    const Type *in = &n->in[0]->type;
    int axis = in->rank;
    if (node_int(n, "axis", 1) != in->rank) TRY(node_axis(b->cx, n, 1, in->rank, &axis));
    out[0] = build_reshape(
        b, n->in[0], INTS(dims_product(in->dims, 0, axis), dims_product(in->dims, axis, in->rank)));
    return STATUS_OK;
}

static Status expand_squeeze(Builder *b, const Node *n, Value **out) {
    const Type *in = &n->in[0]->type;
    Ints list;
    Axes axes;
    TRY(require_ints(b, n, "axes", 1, &list));
    TRY(normalise_axes(b->cx, n, list, in->rank, &axes));
    Type kept = {0};
    for (int i = 0; i < in->rank; i++) {
        if (axes_has(&axes, i) && in->dims[i] != 1)
            return REFUSE_NODE(b->cx, n, "axis %d of %s cannot be removed: its length is not 1", i,
                               type_text(&b->cx->scratch, in));
        if (axes.n ? !axes_has(&axes, i) : in->dims[i] != 1) kept.dims[kept.rank++] = in->dims[i];
    }
    out[0] = build_reshape(b, n->in[0], DIMS_OF(&kept));
    return STATUS_OK;
}

static Status expand_unsqueeze(Builder *b, const Node *n, Value **out) {
    const Type *in = &n->in[0]->type;
    Ints list;
    Axes axes;
    TRY(require_ints(b, n, "axes", 1, &list));
    if (!list.at) return REFUSE_NODE(b->cx, n, "axes must be given");
    Type shape = {.rank = in->rank + list.n};
    if (shape.rank > MAX_RANK)
        return REFUSE_NODE(b->cx, n, "the result would have %d axes; the limit is %d", shape.rank,
                           MAX_RANK);
    TRY(normalise_axes(b->cx, n, list, shape.rank, &axes));
    for (int i = 0, old = 0; i < shape.rank; i++)
        shape.dims[i] = axes_has(&axes, i) ? 1 : in->dims[old++];
    out[0] = build_reshape(b, n->in[0], DIMS_OF(&shape));
    return STATUS_OK;
}

static Status expand_expand(Builder *b, const Node *n, Value **out) {
    const Type *in = &n->in[0]->type;
    Ints dims;
    Type shape;
    TRY(require_ints(b, n, "shape", 1, &dims));
    TRY(make_type(b->cx, n, in->dtype, dims, &shape));
    TRY(broadcast_types(b->cx, n, in, &shape, &shape));
    out[0] = build_expand(b, n->in[0], DIMS_OF(&shape));
    return STATUS_OK;
}

static Value *build_repeat(Builder *b, Value *x, int axis, int64_t times) {
    Type result = x->type;
    x = build_unsqueeze(b, x, axis);
    Type copies = x->type;
    copies.dims[axis] = times;
    x = build_expand(b, x, DIMS_OF(&copies));
    result.dims[axis] *= times;
    return build_reshape(b, x, DIMS_OF(&result));
}

static Status expand_tile(Builder *b, const Node *n, Value **out) {
    Value *x = n->in[0];
    Ints repeats;
    TRY(require_ints(b, n, "repeats", 1, &repeats));
    if (repeats.n != x->type.rank)
        return REFUSE_NODE(b->cx, n, "repeats is %s, but must have one entry per axis of %s",
                           ints_text(&b->cx->scratch, repeats),
                           type_text(&b->cx->scratch, &x->type));
    for (int axis = repeats.n - 1; axis >= 0; axis--)
        if (repeats.at[axis] != 1) x = build_repeat(b, x, axis, repeats.at[axis]);
    out[0] = x;
    return STATUS_OK;
}

/* What DepthToSpace and SpaceToDepth share. `crd`: the channel is outside the block's offsets. */
static Status read_blocks(Ctx *cx, const Node *n, int64_t *size, int *crd) {
    enum { MAX_BLOCK = 1 << 14 };
    TRY(check_rank(cx, n, 0, 4, 4));
    *size = node_int(n, "blocksize", 0);
    if (*size < 1 || *size > MAX_BLOCK)
        return REFUSE_NODE(cx, n, "blocksize is %" PRId64 ", but must be from 1 to %d", *size,
                           MAX_BLOCK);
    return node_choice(cx, n, "mode", CHOICES("DCR", "CRD"), crd);
}

static Status expand_depth_to_space(Builder *b, const Node *n, Value **out) {
    int64_t s;
    int crd;
    TRY(read_blocks(b->cx, n, &s, &crd));
    const int64_t *d = n->in[0]->type.dims;
    if (d[1] % (s * s))
        return REFUSE_NODE(b->cx, n,
                           "%" PRId64 " channels do not make blocks of %" PRId64 " by %" PRId64,
                           d[1], s, s);
    int64_t c = d[1] / (s * s);
    Value *x = build_reshape(
        b, n->in[0], crd ? INTS(d[0], c, s, s, d[2], d[3]) : INTS(d[0], s, s, c, d[2], d[3]));
    x = build_transpose(b, x, crd ? INTS(0, 1, 4, 2, 5, 3) : INTS(0, 3, 4, 1, 5, 2));
    out[0] = build_reshape(b, x, INTS(d[0], c, d[2] * s, d[3] * s));
    return STATUS_OK;
}

static Status expand_space_to_depth(Builder *b, const Node *n, Value **out) {
    int64_t s;
    int crd;
    TRY(read_blocks(b->cx, n, &s, &crd));
    const int64_t *d = n->in[0]->type.dims;
    if (d[2] % s || d[3] % s)
        return REFUSE_NODE(b->cx, n, "the height and width of %s must be multiples of %" PRId64,
                           type_text(&b->cx->scratch, &n->in[0]->type), s);
    Value *x = build_reshape(b, n->in[0], INTS(d[0], d[1], d[2] / s, s, d[3] / s, s));
    x = build_transpose(b, x, crd ? INTS(0, 1, 3, 5, 2, 4) : INTS(0, 3, 5, 1, 2, 4));
    out[0] = build_reshape(b, x, INTS(d[0], d[1] * s * s, d[2] / s, d[3] / s));
    return STATUS_OK;
}

DEFINE_OP(Identity, .min_in = 1, .max_in = 1, .expand = expand_identity, .flags = OP_MOVES);
DEFINE_OP(Reshape, .min_in = 2, .max_in = 2, .attrs = "allowzero:i", .expand = expand_reshape,
          .flags = OP_MOVES);
DEFINE_OP(Flatten, .min_in = 1, .max_in = 1, .attrs = "axis:i", .expand = expand_flatten,
          .flags = OP_MOVES);
DEFINE_OP(Squeeze, .min_in = 1, .max_in = 2, .attrs = "axes:I", .expand = expand_squeeze,
          .flags = OP_MOVES);
DEFINE_OP(Unsqueeze, .min_in = 1, .max_in = 2, .attrs = "axes:I", .expand = expand_unsqueeze,
          .flags = OP_MOVES);
DEFINE_OP(Expand, .since = 8, .min_in = 2, .max_in = 2, .expand = expand_expand, .flags = OP_MOVES);
DEFINE_OP(Tile, .min_in = 2, .max_in = 2, .expand = expand_tile);
DEFINE_OP(DepthToSpace, .min_in = 1, .max_in = 1, .attrs = "blocksize:i! mode:s",
          .expand = expand_depth_to_space);
DEFINE_OP(SpaceToDepth, .min_in = 1, .max_in = 1, .attrs = "blocksize:i! mode:s",
          .expand = expand_space_to_depth);
