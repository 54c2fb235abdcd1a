/* Pooling. MaxPool, sum_pool and argmax_pool are core ops on f32 and f64, and MaxPool also on
 * bytes; the rest is built on them and on reductions. */
#include "kernels/image/pool.h"
#include "ops/call.h"
#include "ops/compose.h"
#include "ops/factors.h"
#include "ops/grad/grad.h"
#include "ops/image/window.h"
#include "ops/quant/bytes.h"
#include "ops/registry.h"

#define POOL_ATTRS WINDOW_ATTRS "ceil_mode:i kernel_shape:I! "

/* ---- Core ops */

static Status pool_window(Ctx *cx, const Node *n, Window *w) {
    TRY(check_rank(cx, n, 0, 3, MAX_RANK));
    return window_over(cx, n, spatial_dims(&n->in[0]->type), (Ints){0}, w);
}

static PoolKind pool_kind(const Node *n) {
    if (node_is(n, &op_MaxPool)) return POOL_MAX;
    return node_is(n, &op_sum_pool) ? POOL_SUM : POOL_ARGMAX;
}

static Status infer_pool(Ctx *cx, const Node *n, Type *out) {
    const Type *x = &n->in[0]->type;
    Window w;
    REQUIRE(cx, n, n->n_out == 1, "has one result once shapes are bound");
    DTypeSet bytes = pool_kind(n) == POOL_MAX ? BYTE_TYPES : 0;
    TRY(check_dtype(cx, n, 0, DTYPE_BIT(DTYPE_F32) | DTYPE_BIT(DTYPE_F64) | bytes));
    TRY(pool_window(cx, n, &w));
    DType dtype = pool_kind(n) == POOL_ARGMAX ? DTYPE_I64 : x->dtype;
    return window_result(cx, n, &w, dtype, x->dims[0], x->dims[1], out);
}

static void factors_pool(const Node *n, Factors *f) {
    factor_broadcast_axis(n, f, 0);
    factor_broadcast_axis(n, f, 1);
}

static bool window_pool(const Node *n, int input, int axis, AxisWindow *out) {
    (void)input;
    return axis == 1 || image_window(n, (Ints){0}, axis, out);
}

static bool is_channels_last(const View *v) {
    View moved = view_move_axis(v, 1, v->type.rank - 1);
    return view_is_dense(&moved);
}

static Status prepare_pool(Call *c) {
    const Operand *x = c->in[0];
    const Type *type = &x->view.type;
    Pool pool = {
        .kind = pool_kind(c->node), .dtype = type->dtype, .planes = type->dims[0], .inner = 1};
    TRY(pool_window(c->cx, c->node, &pool.window));
    for (int i = 0; i < pool.window.rank; i++) {
        pool.origin[i] = x->origin[2 + i];
        pool.whole[i] = pool.window.axes[i].in;
    }
    window_on_tiles(c, NULL, &pool.window);
    if (is_channels_last(&x->view)) {
        pool.inner = type->dims[1];
        operand_lay_out_last(c->out[0], 1);
    } else {
        pool.planes *= type->dims[1];
        x = call_dense(c, x);
    }
    call_job(c, pool_job(c->arena, &pool), OPERANDS(x), OPERANDS(c->out[0]));
    return STATUS_OK;
}

/* ---- Windows */

/* A core op with the windows of `n`. */
static Value *build_pool(Builder *b, const Node *n, const OpDef *op, Value *x) {
    const OpDef *core = &op_sum_pool;
    VEC(Attr) attrs = {0};
    for (int i = 0; i < n->n_attrs; i++)
        if (op_attr_kind(core, n->attrs[i].name)) PUSH(&b->cx->scratch, &attrs, n->attrs[i]);
    return build(b, op, VALUES(x), (Attrs){attrs.at, attrs.n});
}

static Value *build_column_major(Builder *b, Value *offsets, Ints image) {
    Value *turned = NULL;
    for (int i = image.n - 1; i >= 0; i--) {
        double length = (double)image.at[i];
        Value *index = build_with(b, &op_Mod, offsets, length);
        turned = turned ? build2(b, &op_Add, build_with(b, &op_Mul, turned, length), index) : index;
        offsets = build_with(b, &op_Div, offsets, length);
    }
    return turned;
}

static Value *build_max_indices(Builder *b, const Node *n, Value *x) {
    const Type *t = &x->type;
    Value *offsets = build_pool(b, n, &op_argmax_pool, x);
    if (node_int(n, "storage_order", 0)) offsets = build_column_major(b, offsets, spatial_dims(t));
    for (int axis = 0; axis < 2; axis++) {
        Value *index = build_iota(b, DTYPE_I64, t->dims[axis], axis, t->rank);
        double pitch = (double)dims_product(t->dims, axis + 1, t->rank);
        offsets = build2(b, &op_Add, offsets, build_with(b, &op_Mul, index, pitch));
    }
    return offsets;
}

static Status expand_max_pool(Builder *b, const Node *n, Value **out) {
    DType dtype = n->in[0]->type.dtype;
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES | BYTE_TYPES));
    if (n->n_out == 1 && !dtype_is_half(dtype)) return STATUS_OK;
    Value *x = build_working_input(b, n, 0), *y = build_pool(b, n, &op_MaxPool, x);
    /* A window that holds only padding gives the type's lowest value. */
    out[0] = dtype_is_int(dtype) ? build_round_to(b, y, dtype) : build_cast(b, y, dtype);
    if (n->n_out > 1) out[1] = build_max_indices(b, n, x);
    return STATUS_OK;
}

/* How many taps each window averages over. What ceil_mode adds beyond the pads never counts. */
static Value *build_tap_counts(Builder *b, const Window *w, DType dtype, bool count_pads) {
    Value *counts = NULL;
    for (int i = 0; i < w->rank; i++) {
        WindowAxis a = w->axes[i];
        if (count_pads) a.in += a.before + a.after, a.before = 0;
        Tensor *table = table_new(b, dtype, INTS(a.out));
        for (int64_t o = 0; o < a.out; o++)
            table_set(table, o, (double)max_i64(1, window_taps(&a, o).count));
        counts =
            build_either(b, &op_Mul, counts, build_along(b, build_tensor(b, table), i, w->rank));
    }
    return counts;
}

static Status expand_average_pool(Builder *b, const Node *n, Value **out) {
    Window w;
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES));
    TRY(pool_window(b->cx, n, &w));
    Value *sums = build_pool(b, n, &op_sum_pool, build_working_input(b, n, 0));
    Value *counts = build_tap_counts(b, &w, sums->type.dtype, node_int(n, "count_include_pad", 0));
    out[0] = build_cast(b, build2(b, &op_Div, sums, counts), n->in[0]->type.dtype);
    return STATUS_OK;
}

static Status expand_lp_pool(Builder *b, const Node *n, Value **out) {
    int64_t p;
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES));
    TRY(check_rank(b->cx, n, 0, 3, MAX_RANK));
    TRY(node_bounded(b->cx, n, "p", 2, 1, INT32_MAX, &p));
    Value *powers =
        build_with(b, &op_Pow, build1(b, &op_Abs, build_working_input(b, n, 0)), (double)p);
    unsigned image = axes_range(2, powers->type.rank).mask;
    Value *sums = node_is(n, &op_LpPool) ? build_pool(b, n, &op_sum_pool, powers)
                                         : build_reduce(b, "sum", powers, image, true);
    out[0] = build_cast(b, build_with(b, &op_Pow, sums, 1 / (double)p), n->in[0]->type.dtype);
    return STATUS_OK;
}

static Status expand_global_pool(Builder *b, const Node *n, Value **out) {
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES));
    TRY(check_rank(b->cx, n, 0, 3, MAX_RANK));
    Value *x = build_working_input(b, n, 0);
    unsigned image = axes_range(2, x->type.rank).mask;
    Value *y = node_is(n, &op_GlobalMaxPool) ? build_reduce(b, "max", x, image, true)
                                             : build_mean(b, x, image, true);
    out[0] = build_cast(b, y, n->in[0]->type.dtype);
    return STATUS_OK;
}

#define CORE_POOL                                                                                  \
    .infer = infer_pool, .factors = factors_pool, .window = window_pool, .prepare = prepare_pool,  \
    .strided = 1

DEFINE_OP(MaxPool, .min_in = 1, .max_in = 1, .max_out = 2, .attrs = POOL_ATTRS "storage_order:i",
          .expand = expand_max_pool, .grad = grad_max_pool, CORE_POOL);
DEFINE_OP(sum_pool, .min_in = 1, .max_in = 1, .attrs = POOL_ATTRS, .grad = grad_sum_pool,
          CORE_POOL);
DEFINE_OP(argmax_pool, .min_in = 1, .max_in = 1, .attrs = POOL_ATTRS, CORE_POOL);
DEFINE_OP(AveragePool, .min_in = 1, .max_in = 1, .attrs = POOL_ATTRS "count_include_pad:i",
          .expand = expand_average_pool);
DEFINE_OP(LpPool, .min_in = 1, .max_in = 1, .attrs = POOL_ATTRS "p:i", .expand = expand_lp_pool);
DEFINE_OP(GlobalAveragePool, .min_in = 1, .max_in = 1, .expand = expand_global_pool);
DEFINE_OP(GlobalMaxPool, .min_in = 1, .max_in = 1, .expand = expand_global_pool);
DEFINE_OP(GlobalLpPool, .min_in = 1, .max_in = 1, .attrs = "p:i", .expand = expand_lp_pool);
