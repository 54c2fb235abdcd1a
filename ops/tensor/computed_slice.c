#include "ops/tensor/computed_slice.h"

#include "kernels/index.h"
#include "mesh/view.h"
#include "ops/call.h"
#include "ops/compose.h"
#include "ops/defer.h"
#include "ops/evaluate.h"

enum { STARTS = 1, ENDS };

/* Of the ops that are followed back from one start or end. */
enum { MAX_FOLLOWED = 1024 };

static bool can_be_evaluated(const Builder *b, const Value *v) {
    return evaluator_dependence(b->evaluator, v) != DEPENDS_ON_DATA;
}

/* Outside loops, a cut serves any bounds. */
static bool bounds_can_be_known(const Builder *b, const Node *slice) {
    return (b->deferral && !b->trips) ||
           (can_be_evaluated(b, slice->in[STARTS]) && can_be_evaluated(b, slice->in[ENDS]));
}

static bool bounds_are_open(Builder *b, const Node *slice) {
    if (!node_input(slice, STARTS) || !node_input(slice, ENDS)) return false;
    if (!b->assumes_unclamped && bounds_can_be_known(b, slice)) return false;
    return evaluator_dependence(b->evaluator, slice->in[STARTS]) > DEPENDS_ON_INPUTS ||
           evaluator_dependence(b->evaluator, slice->in[ENDS]) > DEPENDS_ON_INPUTS;
}

/* ---- The size
 *
 * Starts and ends are polynomials in the values that only a run knows. They are evaluated modulo
 * 2^64 at two scrambled points, and a difference that is the same at both is taken to be constant.
 * Nothing rests on that guess: slice_indices checks the real start and end in every run. */

typedef struct {
    Builder *builder;
    uint64_t seed;
    Dependence
        known; /* Up to this, values count as constants, and the lowering is specific to them. */
    int budget;
} Probe;

static uint64_t scramble(uint64_t x) {
    for (int round = 0; round < 3; round++) x = (x ^ x >> 31) * UINT64_C(0x9e3779b97f4a7c15) + 1;
    return x ^ x >> 29;
}

static uint64_t unknown(const Probe *p, const Value *v, int64_t element) {
    return scramble(scramble(p->seed + (uint64_t)v->id) + (uint64_t)element);
}

static uint64_t probe(Probe *p, Value *v, int64_t element);

static uint64_t probe_view(Probe *p, Value *v, const View *view, int64_t element) {
    return probe(p, v, view->offset + view_offset_of(view, view->type.rank, element));
}

static uint64_t probe_operand(Probe *p, const Node *n, int input, int64_t element) {
    View dense = view_dense(&n->in[input]->type), view = view_broadcast(&dense, &n->out[0]->type);
    return probe_view(p, n->in[input], &view, element);
}

static uint64_t probe_slice(Probe *p, const Node *n, int64_t element) {
    View view = view_dense(&n->in[0]->type);
    view.type = n->out[0]->type;
    for (int axis = 0; axis < view.type.rank; axis++) {
        view.offset += node_ints(n, "starts").at[axis] * view.strides[axis];
        view.strides[axis] *= node_ints(n, "steps").at[axis];
    }
    return probe_view(p, n->in[0], &view, element);
}

static uint64_t probe_concat(Probe *p, const Node *n, int64_t element) {
    const Type *type = &n->out[0]->type;
    int axis = (int)node_int(n, "axis", 0), i = 0;
    int64_t inner = dims_product(type->dims, axis + 1, type->rank), row = type->dims[axis] * inner;
    int64_t within = element % row;
    for (; within >= n->in[i]->type.dims[axis] * inner; i++)
        within -= n->in[i]->type.dims[axis] * inner;
    return probe(p, n->in[i], element / row * n->in[i]->type.dims[axis] * inner + within);
}

static const Tensor *known_value(const Probe *p, Value *v) {
    Dependence dependence = evaluator_dependence(p->builder->evaluator, v);
    return dependence > DEPENDS_ON_CONSTANTS && dependence <= p->known &&
                   type_elements(&v->type) <= MAX_RANK
               ? build_require(p->builder, v, "the size of the slice")
               : build_peek(p->builder, v);
}

static uint64_t probe(Probe *p, Value *v, int64_t element) {
    const Tensor *known = known_value(p, v);
    if (known) return (uint64_t)tensor_int(known, element);
    const Node *n = v->def;
    if (!n || p->budget-- <= 0) return unknown(p, v, element);
    if (NODE_IS_ANY(n, &op_Add, &op_Sub, &op_Mul) && n->n_in == 2) {
        uint64_t x = probe_operand(p, n, 0, element), y = probe_operand(p, n, 1, element);
        return node_is(n, &op_Add) ? x + y : node_is(n, &op_Sub) ? x - y : x * y;
    }
    if (node_is(n, &op_Neg)) return 0 - probe(p, n->in[0], element);
    if (NODE_IS_ANY(n, &op_reshape, &op_transfer, &op_Cast) && dtype_is_int(n->in[0]->type.dtype))
        return probe(p, n->in[0], element);
    if (node_is(n, &op_expand)) return probe_operand(p, n, 0, element);
    if (node_is(n, &op_slice)) return probe_slice(p, n, element);
    if (node_is(n, &op_Concat)) return probe_concat(p, n, element);
    return unknown(p, v, element);
}

static bool find_bounds(Builder *b, const Node *slice, int entry, Dependence known,
                        SliceBounds *out) {
    uint64_t at[2][2]; /* By point, the start and the end. */
    for (int point = 0; point < 2; point++)
        for (int i = 0; i < 2; i++) {
            Probe p = {.builder = b,
                       .seed = (uint64_t)point << 32,
                       .known = known,
                       .budget = MAX_FOLLOWED};
            at[point][i] = probe(&p, slice->in[STARTS + i], entry);
        }
    *out = (SliceBounds){.constant = at[0][0] == at[1][0],
                         .start = (int64_t)at[0][0],
                         .end = (int64_t)at[0][1],
                         .span = (int64_t)(at[0][1] - at[0][0])};
    return at[0][1] - at[0][0] == at[1][1] - at[1][0];
}

bool computed_slice_bounds(Builder *b, const Node *slice, SliceBounds *out) {
    if (!bounds_are_open(b, slice)) return false;
    const Type *starts = &slice->in[STARTS]->type, *ends = &slice->in[ENDS]->type;
    if (!(INDEX_TYPES & DTYPE_BIT(starts->dtype)) || !same_type(starts, ends) || starts->rank > 1 ||
        type_elements(starts) > MAX_RANK)
        return false;
    const Dependence most = b->deferral ? DEPENDS_ON_INPUTS : DEPENDS_ON_WORK;
    for (int i = 0; i < type_elements(starts); i++)
        for (Dependence known = DEPENDS_ON_CONSTANTS; !find_bounds(b, slice, i, known, &out[i]);
             known++)
            if (known == most) return false;
    return true;
}

Status build_computed_slice(Builder *b, const Node *slice, int entry, int axis, int64_t span,
                            int64_t step, Value **x) {
    int64_t whole = (*x)->type.dims[axis];
    bool bounded = span >= -2 * MAX_ELEMENTS && span <= 2 * MAX_ELEMENTS;
    step = min_i64(max_i64(step, -2 * MAX_ELEMENTS), 2 * MAX_ELEMENTS);
    int64_t length = !bounded ? 0 : step > 0 ? ceil_div(span, step) : ceil_div(-span, -step);
    const bool fits = length > 0 && (length - 1) * (step > 0 ? step : -step) < whole;
    if (!fits && bounds_can_be_known(b, slice)) {
        const int64_t start = tensor_int(build_require(b, slice->in[STARTS], "starts"), entry);
        const int64_t end = tensor_int(build_require(b, slice->in[ENDS], "ends"), entry);
        *x = build_range_of(b, *x, axis, start, end, step);
        return STATUS_OK;
    }
    REQUIRE(b->cx, slice, fits,
            "a slice that ends %" PRId64 " after its computed start, in steps of %" PRId64
            ", is empty or does not fit an axis of length %" PRId64,
            span, step, whole);
    if (bounds_can_be_known(b, slice)) *b->assumes_unclamped = true;
    Value *bounds[2];
    for (int i = 0; i < 2; i++) {
        Value *list = build_reshape(b, slice->in[STARTS + i], INTS(-1));
        bounds[i] = build_cast(b, build_select(b, list, 0, entry), DTYPE_I64);
    }
    Value *indices = build_typed(b, &op_slice_indices, (Values){bounds, 2},
                                 ATTRS(INT_ATTR("step", step), INT_ATTR("whole", whole)),
                                 &(Type){.dtype = DTYPE_I64, .rank = 1, .dims = {length}});
    *x = build_gather(b, *x, indices, axis);
    return STATUS_OK;
}

/* ---- slice_indices(start, end) {step, whole} */

static Status infer_slice_indices(Ctx *cx, const Node *n, Type *out) {
    for (int i = 0; i < 2; i++) {
        TRY(check_dtype(cx, n, i, DTYPE_BIT(DTYPE_I64)));
        TRY(check_scalar(cx, n, i));
    }
    int64_t step = 0, whole = 0;
    TRY(node_bounded(cx, n, "step", 1, -2 * MAX_ELEMENTS, 2 * MAX_ELEMENTS, &step));
    TRY(node_bounded(cx, n, "whole", 1, 1, MAX_ELEMENTS, &whole));
    TRY(declared_shape(cx, n, DTYPE_I64, out));
    REQUIRE(cx, n, step != 0 && out->rank == 1, "needs a step, and gives a list");
    return STATUS_OK;
}

static Status prepare_slice_indices(Call *c) {
    Job job = slice_indices_job(c->arena, node_int(c->node, "whole", 1),
                                node_int(c->node, "step", 1), c->out[0]->view.type.dims[0]);
    call_job(c, job, OPERANDS(c->in[0], c->in[1]), OPERANDS(c->out[0]));
    return STATUS_OK;
}

DEFINE_OP(slice_indices, .min_in = 2, .max_in = 2, .attrs = "step:i! whole:i!", .flags = OP_LOWERED,
          .infer = infer_slice_indices, .prepare = prepare_slice_indices);

/* ---- In loops */

/* Takes a carried value for a counter if its first value is one. Inputs of integers pass too. */
static bool follows_from_counters(const Value *v, int *budget, bool *counts) {
    if (--*budget < 0) return false;
    const Node *n = v->def, *loop = n ? NULL : v->region->owner;
    if (loop) {
        *counts = true;
        return node_is(loop, &op_while) &&
               follows_from_counters(loop->in[1 + v->index], budget, counts);
    }
    if (!n) return dtype_is_int(v->type.dtype);
    for (int i = 0; i < n->n_in; i++)
        if (n->in[i] && !follows_from_counters(n->in[i], budget, counts)) return false;
    return n->op->prepare && !node_has(n, OP_EFFECT | OP_OPAQUE);
}

bool slices_at_counter(const Node *loop) {
    if (!node_is(loop, &op_while)) return false;
    EACH_NESTED_NODE(n, loop->regions[0]) {
        int budget = MAX_FOLLOWED;
        bool counts = false;
        if (node_is(n, &op_slice_indices) && follows_from_counters(n->in[0], &budget, &counts) &&
            counts)
            return true;
    }
    return false;
}
