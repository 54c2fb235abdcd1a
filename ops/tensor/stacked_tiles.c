/* The op that sees a tensor's tiles, and the stacks that are built of it.
 *
 * retile(x) {fill}: each device's tile of the result is its tile of x, cut or padded at the end of
 * each axis. Shapes are aligned at their last axes. */
#include "ops/tensor/stacked_tiles.h"

#include "kernels/reduce.h"
#include "ops/call.h"

static Status infer_retile(Ctx *cx, const Node *n, Type *out) {
    return declared_shape(cx, n, n->in[0]->type.dtype, out);
}

/* What of `in` lies within a tile of `shape`. */
static View kept_part(const View *in, const Type *shape) {
    View kept = {*shape, .offset = in->offset};
    for (int axis = 0; axis < shape->rank; axis++) {
        int own = axis + in->type.rank - shape->rank;
        int64_t length = type_elements(&in->type) == 0 ? 0 : own < 0 ? 1 : in->type.dims[own];
        kept.type.dims[axis] = min_i64(shape->dims[axis], length);
        kept.strides[axis] = own < 0 ? 0 : in->strides[own];
    }
    return kept;
}

static void fill_part(Call *c, const View *part) {
    if (type_elements(&part->type) == 0) return;
    const Operand *fill = call_temporary(c, &(Type){part->type.dtype});
    Reduction none = {.dtype = part->type.dtype, .outer = 1, .length = 0, .inner = 1};
    call_job(c, reduce_job(c->arena, &none, NULL, node_float(c->node, "fill", 0)), OPERANDS(NULL),
             OPERANDS(fill));
    View everywhere = view_broadcast(&fill->view, &part->type);
    call_copy(c, call_view(c, fill, &everywhere), call_view(c, c->out[0], part));
}

static Status prepare_retile(Call *c) {
    View place = c->out[0]->view, kept = kept_part(&c->in[0]->view, &place.type);
    if (type_elements(&c->in[0]->view.type) == 0) {
        fill_part(c, &place);
        return STATUS_OK;
    }
    if (same_shape(&kept.type, &place.type)) {
        call_alias(c, 0, c->in[0], &kept);
        return STATUS_OK;
    }
    for (int axis = 0; axis < place.type.rank; axis++) {
        View padding = place;
        padding.type.dims[axis] -= kept.type.dims[axis];
        padding.offset += kept.type.dims[axis] * place.strides[axis];
        fill_part(c, &padding);
        place.type.dims[axis] = kept.type.dims[axis];
    }
    call_copy(c, call_view(c, c->in[0], &kept), call_view(c, c->out[0], &place));
    return STATUS_OK;
}

DEFINE_OP(retile, .min_in = 1, .max_in = 1, .attrs = "fill:f",
          .flags = OP_LOWERED | OP_ON_TILES | OP_VIEW, .infer = infer_retile,
          .prepare = prepare_retile, .strided = ALL_STRIDED);

/* ---- Building */

unsigned dims_splitting(const Layout *l, const Value *x, unsigned axes) {
    unsigned dims = 0;
    for (int d = 0; d < l->mesh->n_dims && type_elements(&x->type); d++) {
        const Split *s = &l->splits[d];
        if (s->kind == SPLIT_AXIS && (axes >> s->axis & 1) && l->mesh->dims[d].size > 1)
            dims |= 1U << d;
    }
    return dims;
}

static const Layout *kept_layout(Builder *b, Layout l) {
    l.stated_rank = 0;
    return COPY_ARRAY(b->module->arena, Layout, &l, 1);
}

Value *build_in_layout(Builder *b, Value *x, const Layout *l) {
    return build_transfer(b, x, kept_layout(b, *l));
}

Value *build_if_split(Builder *b, Value *x, const Layout *l, unsigned axes) {
    return can_stack(x, dims_splitting(l, x, axes)) ? build_in_layout(b, x, l) : NULL;
}

static Value *build_retiled(Builder *b, Value *x, const Type *type, const Layout *to, double fill) {
    Value *y = build_typed(b, &op_retile, VALUES(x), ATTRS(FLOAT_ATTR("fill", fill)), type);
    y->layout = kept_layout(b, *to);
    return y;
}

Value *build_stacked(Builder *b, Value *x, const Layout *l, unsigned dims, double fill) {
    int n = count_dims(dims);
    Type type = {x->type.dtype, n + x->type.rank}, largest = largest_tile(l, &x->type);
    memcpy(type.dims + n, x->type.dims, (size_t)x->type.rank * sizeof *type.dims);
    Layout stacked = *l;
    for (int d = 0; d < l->mesh->n_dims; d++) {
        Split *s = &stacked.splits[d];
        bool splits = s->kind == SPLIT_AXIS;
        if (dims >> d & 1) type.dims[stack_axis(dims, d)] = splits ? l->mesh->dims[d].size : 1;
        if (splits && (dims >> d & 1)) {
            type.dims[n + s->axis] = largest.dims[s->axis];
            *s = (Split){.kind = SPLIT_AXIS, .axis = stack_axis(dims, d), .outer = 1, .inner = 1};
        } else if (splits) {
            s->axis += n;
        }
    }
    return build_retiled(b, build_in_layout(b, x, l), &type, &stacked, fill);
}

Value *build_unstacked(Builder *b, Value *x, const Layout *stacked, Ints shape, const Layout *to) {
    Type type = {x->type.dtype, shape.n};
    memcpy(type.dims, shape.at, (size_t)shape.n * sizeof *type.dims);
    return build_retiled(b, build_in_layout(b, x, stacked), &type, to, 0);
}

Value *build_spread(Builder *b, Value *x, const Type *shape, const Layout *l) {
    Type type = *shape;
    type.dtype = x->type.dtype;
    Value *spread = build_typed(b, &op_expand, VALUES(x), NO_ATTRS, &type);
    spread->layout = kept_layout(b, *l);
    return spread;
}

Value *build_shifted(Builder *b, Value *x, const Layout *stacked, int dim, int distance,
                     const double *fill) {
    int n = stacked->mesh->dims[dim].size;
    RangeVec *lists = NEW_ARRAY(&b->cx->scratch, RangeVec, n);
    for (int part = 0; part < n; part++) {
        int from = fill ? part - distance : (part - distance + n) % n;
        if (from >= 0 && from < n) PUSH(&b->cx->scratch, &lists[part], (Range){from, from + 1});
    }
    Layout moved = *stacked;
    moved.splits[dim] =
        split_listed(moved.splits[dim].axis, part_ranges_new(b->module->arena, lists, n));
    return build_retiled(b, build_in_layout(b, x, &moved), &x->type, stacked, fill ? *fill : 0);
}

Value *build_stacked_indices(Builder *b, const Value *x, const Layout *l, int axis, unsigned dims,
                             double fill) {
    Layout along = {.mesh = l->mesh};
    for (int d = 0; d < l->mesh->n_dims; d++)
        if (dims_splitting(l, x, 1U << axis) >> d & 1) along.splits[d] = l->splits[d];
    Value *indices = build_iota(b, DTYPE_I64, x->type.dims[axis], axis, x->type.rank);
    return build_stacked(b, indices, &along, dims, fill);
}
