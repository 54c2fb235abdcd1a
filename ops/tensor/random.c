#include "ops/tensor/random.h"

#include "base/random.h"
#include "kernels/random.h"
#include "ops/call.h"
#include "ops/compose.h"
#include "ops/factors.h"
#include "ops/half.h"

/* ---- random(key, rows, columns) {stream, normal}
 *
 * `rows` has the result's shape, but for a last axis of 1, and `columns` is a list. Their sum is
 * each element's index in the whole tensor, so the op splits as an elementwise one does. */

enum { KEY, ROWS, COLUMNS };

static Status infer_random(Ctx *cx, const Node *n, Type *out) {
    for (int i = KEY; i <= COLUMNS; i++) TRY(check_dtype(cx, n, i, DTYPE_BIT(DTYPE_I64)));
    TRY(check_rank(cx, n, KEY, 0, 0));
    TRY(check_rank(cx, n, ROWS, 1, MAX_RANK));
    TRY(check_rank(cx, n, COLUMNS, 1, 1));
    Type type = n->in[ROWS]->type;
    REQUIRE(cx, n, type.dims[type.rank - 1] == 1, "its rows must have a last axis of 1");
    type.dims[type.rank - 1] = n->in[COLUMNS]->type.dims[0];
    return make_type(cx, n, node_int(n, "double", 0) ? DTYPE_F64 : DTYPE_F32, DIMS_OF(&type), out);
}

static Status prepare_random(Call *c) {
    RandomFill fill = {.dtype = c->out[0]->view.type.dtype,
                       .rows = type_elements(&c->in[ROWS]->view.type),
                       .columns = type_elements(&c->in[COLUMNS]->view.type),
                       .stream = (uint64_t)node_int(c->node, "stream", 0),
                       .is_normal = node_int(c->node, "normal", 0)};
    call_job(c, random_job(c->arena, fill), OPERANDS(c->in[KEY], c->in[ROWS], c->in[COLUMNS]),
             OPERANDS(c->out[0]));
    return STATUS_OK;
}

/* Each trip of the loops around the op gets a key of its own. */
static Value *build_key(Builder *b) {
    if (!b->randomness)
        ctx_escape(b->cx, REFUSE(b->cx, b->origin->loc, "a random op cannot be used here"));
    if (!b->randomness->key)
        b->randomness->key = region_add_arg(b->module, &module_main(b->module)->body,
                                            &(Type){.dtype = DTYPE_I64}, RANDOM_KEY_INPUT);
    Value *key = b->randomness->key;
    uint64_t depth = 0;
    for (const Trips *loop = b->trips; loop; loop = loop->outer) {
        if (!loop->counter)
            ctx_escape(b->cx, REFUSE(b->cx, b->origin->loc,
                                     "a random op needs a loop that counts its trips; use Loop or "
                                     "Scan in place of `while`"));
        Value *odd = build_int_scalar(b, DTYPE_I64, (int64_t)(random_at(0, depth++) | 1));
        key = build2(b, &op_Add, key, build2(b, &op_Mul, loop->counter, odd));
    }
    return key;
}

static Value *build_random(Builder *b, const Node *n, DType dtype, Ints dims, bool is_normal) {
    Type type;
    Status status = make_type(b->cx, n, dtype, dims, &type);
    if (status != STATUS_OK) ctx_escape(b->cx, status);
    if (type.rank == 0) type = (Type){.dtype = dtype, .rank = 1, .dims = {1}};
    const int64_t columns = type.dims[type.rank - 1];
    type.dims[type.rank - 1] = 1;
    Value *key = build_key(b), *rows = build_iota(b, DTYPE_I64, type_elements(&type), 0, 1);
    rows = build2(b, &op_Mul, rows, build_int_scalar(b, DTYPE_I64, columns));
    const Attr *seed = node_attr(n, "seed");
    uint64_t stream = random_at(seed ? (uint64_t)seed->i : 0, (uint64_t)b->randomness->n_streams++);
    Value *x = build(b, &op_random,
                     VALUES(key, build_reshape(b, rows, DIMS_OF(&type)),
                            build_iota(b, DTYPE_I64, columns, 0, 1)),
                     ATTRS(INT_ATTR("stream", (int64_t)(stream >> 1)),
                           INT_ATTR("normal", is_normal), INT_ATTR("double", dtype == DTYPE_F64)));
    return build_reshape(b, x, dims);
}

static Value *build_uniform(Builder *b, const Node *n, DType dtype, Ints dims) {
    return build_random(b, n, dtype, dims, false);
}

/* ---- ONNX's ops */

static Status expand_distribution(Builder *b, const Node *n, Value **out) {
    const bool is_normal = NODE_IS_ANY(n, &op_RandomNormal, &op_RandomNormalLike);
    const Value *like = node_input(n, 0);
    DType dtype;
    TRY(node_dtype(b->cx, n, "dtype", like ? like->type.dtype : DTYPE_F32, &dtype));
    REQUIRE(b->cx, n, FLOAT_TYPES & DTYPE_BIT(dtype), "gives floats, so dtype cannot be %s",
            dtype_name(dtype));
    const DType working = working_dtype(dtype);
    const double shift = node_float(n, is_normal ? "mean" : "low", 0);
    const double scale = is_normal ? node_float(n, "scale", 1) : node_float(n, "high", 1) - shift;
    Value *x =
        build_random(b, n, working, like ? DIMS_OF(&like->type) : node_ints(n, "shape"), is_normal);
    if (scale != 1) x = build2(b, &op_Mul, x, build_scalar(b, working, scale));
    if (shift != 0) x = build2(b, &op_Add, x, build_scalar(b, working, shift));
    out[0] = build_cast(b, x, dtype);
    return STATUS_OK;
}

static Status expand_bernoulli(Builder *b, const Node *n, Value **out) {
    DType dtype;
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES));
    TRY(node_dtype(b->cx, n, "dtype", n->in[0]->type.dtype, &dtype));
    Value *p = build_widened(b, n->in[0]);
    Value *u = build_uniform(b, n, p->type.dtype, DIMS_OF(&p->type));
    out[0] = build_cast(b, build2(b, &op_Less, u, p), dtype);
    return STATUS_OK;
}

/* A sample is the number of classes whose running total of weights is at most a uniform share of
 * the sum. That share is below the sum, so a class of weight 0 is never taken. */
static Status expand_multinomial(Builder *b, const Node *n, Value **out) {
    DType dtype;
    int64_t n_samples = 1;
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES));
    TRY(check_rank(b->cx, n, 0, 2, 2));
    TRY(node_dtype(b->cx, n, "dtype", DTYPE_I32, &dtype));
    TRY(node_bounded(b->cx, n, "sample_size", 1, 0, MAX_ELEMENTS, &n_samples));
    REQUIRE(b->cx, n, INDEX_TYPES & DTYPE_BIT(dtype), "dtype must be int32 or int64");
    const int64_t rows = n->in[0]->type.dims[0], classes = n->in[0]->type.dims[1];
    REQUIRE(b->cx, n, classes > 0, "has no classes to choose from");
    Value *logits = build_cast(b, n->in[0], DTYPE_F64);
    Value *largest = build_reduce(b, "max", logits, 1U << 1, true);
    Value *weights = build1(b, &op_Exp, build2(b, &op_Sub, logits, largest));
    Value *totals = build2(b, &op_CumSum, weights, build_int_scalar(b, DTYPE_I64, 1));
    Value *shares = build2(b, &op_Mul, build_uniform(b, n, DTYPE_F64, INTS(rows, n_samples)),
                           build_slice(b, totals, 1, classes - 1, 1));
    Value *passed =
        build2(b, &op_LessOrEqual, build_unsqueeze(b, build_slice(b, totals, 1, 0, classes - 1), 1),
               build_unsqueeze(b, shares, 2));
    out[0] = build_sum_along(b, build_cast(b, passed, dtype), 2);
    return STATUS_OK;
}

static Status require_number(Builder *b, const Node *n, int input, const char *what, double *out) {
    Value *v = node_input(n, input);
    if (!v) return STATUS_OK;
    TRY(check_scalar(b->cx, n, input));
    *out = tensor_double(build_require(b, v, what), 0);
    return STATUS_OK;
}

static Status expand_dropout(Builder *b, const Node *n, Value **out) {
    Value *x = n->in[0];
    double training = 0, ratio = 0.5;
    TRY(require_number(b, n, 2, "training_mode", &training));
    TRY(check_dtype(b->cx, n, 1, FLOAT_TYPES));
    TRY(check_scalar(b->cx, n, 1));
    if (training != 0) {
        TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES));
        TRY(require_number(b, n, 1, "ratio", &ratio));
        REQUIRE(b->cx, n, ratio >= 0 && ratio < 1, "ratio is %g, but must be from 0 up to 1",
                ratio);
    }
    if (training != 0 && ratio != 0) {
        Value *u = build_uniform(b, n, DTYPE_F32, DIMS_OF(&x->type));
        Value *kept = build2(b, &op_GreaterOrEqual, u, build_scalar(b, DTYPE_F32, ratio));
        Value *wide = build_working_input(b, n, 0);
        Value *scale = build2(b, &op_Mul, build_cast(b, kept, wide->type.dtype),
                              build_scalar(b, wide->type.dtype, 1 / (1 - ratio)));
        out[0] = build_cast(b, build2(b, &op_Mul, wide, scale), x->type.dtype);
        if (n->n_out > 1) out[1] = kept;
        return STATUS_OK;
    }
    out[0] = x;
    if (n->n_out > 1)
        out[1] = build_full(b, n->opset < 10 ? x->type.dtype : DTYPE_BOOL, DIMS_OF(&x->type), 1);
    return STATUS_OK;
}

DEFINE_OP(Dropout, .min_in = 1, .max_in = 3, .max_out = 2, .attrs = "ratio:f seed:i",
          .expand = expand_dropout);
DEFINE_OP(random, .min_in = 3, .max_in = 3, .attrs = "stream:i! normal:i double:i",
          .flags = OP_LOWERED, .infer = infer_random, .factors = factors_elementwise,
          .prepare = prepare_random);
DEFINE_OP(RandomNormal, .attrs = "dtype:i mean:f scale:f seed:f shape:I!",
          .expand = expand_distribution);
DEFINE_OP(RandomUniform, .attrs = "dtype:i high:f low:f seed:f shape:I!",
          .expand = expand_distribution);
DEFINE_OP(RandomNormalLike, .min_in = 1, .max_in = 1, .attrs = "dtype:i mean:f scale:f seed:f",
          .expand = expand_distribution);
DEFINE_OP(RandomUniformLike, .min_in = 1, .max_in = 1, .attrs = "dtype:i high:f low:f seed:f",
          .expand = expand_distribution);
DEFINE_OP(Bernoulli, .since = 15, .min_in = 1, .max_in = 1, .attrs = "dtype:i seed:f",
          .expand = expand_bernoulli);
DEFINE_OP(Multinomial, .min_in = 1, .max_in = 1, .attrs = "dtype:i sample_size:i seed:f",
          .expand = expand_multinomial);
