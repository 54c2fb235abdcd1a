/* rotate(x, cosines, sines) {interleaved}: a rotary embedding, in f32.
 *
 * `x` is [..., heads, size], and the others are [..., pairs]. The first 2 * pairs elements of each
 * head are turned in pairs: neighbours if `interleaved`, and else elements i and pairs + i. */
#include "kernels/rotate.h"
#include "ops/factors.h"
#include "ops/grad/grad.h"
#include "ops/registry.h"

static Status infer(Ctx *cx, const Node *n, Type *out) {
    *out = n->in[0]->type;
    for (int i = 0; i < n->n_in; i++) TRY(check_dtype(cx, n, i, DTYPE_BIT(DTYPE_F32)));
    TRY(check_rank(cx, n, 0, 2, MAX_RANK));
    Type angles = *out;
    angles.dims[--angles.rank - 1] = ANY_LENGTH;
    TRY(check_dims(cx, n, 1, DIMS_OF(&angles)));
    TRY(check_dims(cx, n, 2, DIMS_OF(&n->in[1]->type)));
    const int64_t pairs = n->in[1]->type.dims[angles.rank - 1], size = out->dims[out->rank - 1];
    REQUIRE(cx, n, pairs > 0 && 2 * pairs <= size,
            "cannot rotate %" PRId64 " pairs in a head of %" PRId64, pairs, size);
    return STATUS_OK;
}

static void factors(const Node *n, Factors *f) {
    const int heads = n->in[0]->type.rank - 2;
    for (int axis = 0; axis <= heads; axis++) {
        int factor = factor_pair(n, f, axis, 0, axis);
        for (int i = 1; i < n->n_in && axis < heads; i++) factor_input(f, i, axis, factor);
    }
}

static Status prepare(Call *c) {
    const Type *x = &c->in[0]->view.type;
    const int heads = x->rank - 2;
    const Rotation r = {.tokens = dims_product(x->dims, 0, heads),
                        .heads = x->dims[heads],
                        .size = x->dims[heads + 1],
                        .pairs = c->in[1]->view.type.dims[heads],
                        .interleaved = node_int(c->node, "interleaved", 0)};
    call_job(c, rotate_job(c->arena, r), (Operands){c->in, 3}, OPERANDS(c->out[0]));
    return STATUS_OK;
}

/* The first or second element of each pair. */
static Value *build_members(Builder *b, const Node *n, Value *x, int second) {
    const int last = x->type.rank - 1;
    const int64_t pairs = n->in[1]->type.dims[last - 1];
    return node_int(n, "interleaved", 0) ? build_slice_step(b, x, last, second, pairs, 2)
                                         : build_slice(b, x, last, second * pairs, pairs);
}

static Value *grad(Builder *b, const Node *n, int input, Value *dy) {
    if (input == 0)
        return build(b, &op_rotate, VALUES(dy, n->in[1], build1(b, &op_Neg, n->in[2])),
                     node_attrs(n));
    const int of_sines = input == 2;
    Value *with_u =
        build2(b, &op_Mul, build_members(b, n, n->in[0], 0), build_members(b, n, dy, of_sines));
    Value *with_v =
        build2(b, &op_Mul, build_members(b, n, n->in[0], 1), build_members(b, n, dy, !of_sines));
    return build_sum_along(b, build2(b, of_sines ? &op_Sub : &op_Add, with_u, with_v),
                           dy->type.rank - 2);
}

DEFINE_OP(rotate, .min_in = 3, .max_in = 3, .attrs = "interleaved:i", .infer = infer,
          .factors = factors, .prepare = prepare, .grad = grad);
