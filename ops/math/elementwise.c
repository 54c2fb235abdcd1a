/* The core elementwise ops. Each is a formula of one step; `elementwise` is one of several. */
#include "ops/math/elementwise.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "ops/factors.h"
#include "ops/grad/grad.h"
#include "ops/quant/codes.h"
#include "ops/registry.h"

static Status infer(Ctx *cx, const Node *n, Type *out);

const char *elementwise_function(const Node *n) {
    if (n->op->infer != infer || node_is(n, &op_elementwise)) return NULL;
    if (node_attr(n, "to")) return dtype_name((DType)node_int(n, "to", DTYPE_F32));
    if (node_int(n, "fmod", 0)) return "FMod";
    if (same_text(node_string(n, "approximate", "none"), "tanh")) return "GeluTanh";
    if (node_is(n, &op_BitShift))
        return same_text(node_string(n, "direction", ""), "LEFT") ? "ShiftLeft" : "ShiftRight";
    return n->op->name;
}

static int apply_step(Formula *f, const char *step, const int *terms, int n_terms) {
    size_t length = strcspn(step, " ");
    int args[MAX_ARITY] = {0}, n_args = 0;
    for (const char *rest = step + length; *rest;) {
        char *end = NULL;
        long index = strtol(rest, &end, 10);
        if (end == rest || index < 0 || index >= n_terms || n_args == MAX_ARITY) return -1;
        args[n_args++] = terms[index];
        rest = end;
    }
    return formula_apply(f, arena_strndup(f->arena, step, length), args, n_args);
}

int formula_apply_steps(Formula *f, const Attr *steps) {
    int n = f->n_inputs, *terms = NEW_ARRAY(f->arena, int, n + steps->n), result = -1;
    for (int i = 0; i < n; i++) terms[i] = i;
    for (int i = 0; i < steps->n; i++) {
        result = terms[n + i] = apply_step(f, steps->strings[i], terms, n + i);
        if (result < 0) break;
    }
    return result;
}

/* Returns the result's term, or -1 if the node is ill-formed. */
static int node_formula(const Node *n, Formula *f) {
    for (int i = 0; i < n->n_in; i++) {
        if (!n->in[i]) return -1;
        formula_input(f, n->in[i]->type.dtype);
    }
    const Attr *steps = node_attr(n, "steps");
    if (steps) return formula_apply_steps(f, steps);
    return formula_apply(f, elementwise_function(n), (const int[MAX_ARITY]){0, 1, 2}, n->n_in);
}

static Status refuse_operands(Ctx *cx, const Node *n) {
    Text types = {.arena = &cx->scratch};
    for (int i = 0; i < n->n_in; i++)
        text_printf(&types, "%s%s", i ? ", " : "",
                    n->in[i] ? dtype_name(n->in[i]->type.dtype) : "nothing");
    return REFUSE_NODE(cx, n, "%s is not defined for inputs of type %s; convert them with Cast",
                       n->op->name, text_string(&types));
}

static Status check_attrs(Ctx *cx, const Node *n) {
    DType to = DTYPE_F32;
    int choice = 0;
    if (n->n_attrs == 0) return STATUS_OK;
    if (node_is(n, &op_Swish) && node_float(n, "alpha", 1) != 1)
        return REFUSE_NODE(cx, n, "a core Swish has alpha = 1");
    TRY(node_dtype(cx, n, "to", DTYPE_F32, &to));
    TRY(node_choice(cx, n, "approximate", CHOICES("none", "tanh"), &choice));
    return node_choice(cx, n, "direction", CHOICES("LEFT", "RIGHT"), &choice);
}

static Status infer(Ctx *cx, const Node *n, Type *out) {
    TRY(check_attrs(cx, n));
    Formula f = {.arena = &cx->scratch};
    int result = node_formula(n, &f);
    if (result < 0) return refuse_operands(cx, n);
    *out = n->in[0]->type;
    for (int i = 1; i < n->n_in; i++) TRY(broadcast_types(cx, n, out, &n->in[i]->type, out));
    out->dtype = f.terms.at[result].dtype;
    return STATUS_OK;
}

void operand_lay_out(Operand *result, const int *order) {
    int64_t stride = 1;
    for (int i = result->view.type.rank - 1; i >= 0; i--) {
        result->view.strides[order[i]] = stride;
        stride *= result->view.type.dims[order[i]];
    }
}

void operand_lay_out_last(Operand *result, int axis) {
    int rank = result->view.type.rank, order[MAX_RANK] = {0};
    for (int i = 0; i < rank; i++) order[i] = i == rank - 1 ? axis : i + (i >= axis);
    operand_lay_out(result, order);
}

static bool fills_shape(const View *v, const Type *shape) {
    if (!same_shape(&v->type, shape)) return false;
    for (int i = 0; i < shape->rank; i++)
        if (shape->dims[i] > 1 && v->strides[i] <= 0) return false;
    return true;
}

/* The result follows the memory order of its first whole input, so a transpose passes through at
 * no cost, to a consumer that may take it as it is. */
static void follow_inputs(Call *c) {
    for (int i = 0; i < c->node->n_in; i++) {
        if (!fills_shape(&c->in[i]->view, &c->out[0]->view.type)) continue;
        int order[MAX_RANK];
        view_axis_order(&c->in[i]->view, order);
        operand_lay_out(c->out[0], order);
        return;
    }
}

static Status prepare(Call *c) {
    const Node *n = c->node;
    Formula f = {.arena = c->arena};
    int result = node_formula(n, &f);
    View inputs[MAX_FORMULA_INPUTS];
    for (int i = 0; i < n->n_in; i++) inputs[i] = c->in[i]->view;
    if (c->destination)
        call_alias(c, 0, c->destination, &c->destination->view);
    else
        follow_inputs(c);
    call_job(c, formula_job(&f, result, inputs, &c->out[0]->view), (Operands){c->in, n->n_in},
             OPERANDS(c->out[0]));
    return STATUS_OK;
}

static Job conversion_job(Call *c, const View *from, const View *to) {
    Formula f = {.arena = c->arena};
    int result = formula_convert(&f, formula_input(&f, from->type.dtype), to->type.dtype);
    return formula_job(&f, result, from, to);
}

const Operand *call_converted(Call *c, const Operand *from, DType dtype) {
    if (from->view.type.dtype == dtype) return call_dense(c, from);
    View to = view_dense(&from->view.type);
    to.type.dtype = dtype;
    return call_derive(c, dtype_name(dtype), conversion_job(c, &from->view, &to), from, &to.type);
}

const Operand *call_result_as(Call *c, const Operand *to, DType dtype) {
    if (to->view.type.dtype == dtype) return to;
    View view = to->view;
    view.type.dtype = dtype;
    view.offset = 0;
    return call_view(c, call_temporary(c, &view.type), &view);
}

void call_convert_result(Call *c, const Operand *computed, const Operand *to) {
    if (computed != to)
        call_job(c, conversion_job(c, &computed->view, &to->view), OPERANDS(computed),
                 OPERANDS(to));
}

/* ---- Forms that are rewritten first */

static Value *build_chain(Builder *b, const OpDef *op, const Node *n) {
    Value *result = n->in[0];
    for (int i = 1; i < n->n_in; i++) result = build2(b, op, result, n->in[i]);
    return result;
}

static Status expand_extremum(Builder *b, const Node *n, Value **out) {
    if (n->n_in != 2) *out = build_chain(b, n->op, n);
    return STATUS_OK;
}

static Status expand_sum(Builder *b, const Node *n, Value **out) {
    for (int i = 1; i < n->n_in; i++) TRY(check_same_dtype(b->cx, n, i, 0));
    *out = build_chain(b, &op_Add, n);
    if (node_is(n, &op_Mean)) *out = build_with(b, &op_Div, *out, n->n_in);
    return STATUS_OK;
}

/* Before opset 11 the bounds are attributes, whose defaults are finite. */
static Value *clip_bound(Builder *b, const Node *n, int input, const char *name) {
    bool has_default = n->opset < 11 && n->n_in == 1 && dtype_is_float(n->in[0]->type.dtype);
    if (!has_default && !node_attr(n, name)) return node_input(n, input);
    return build_like(b, n->in[0], node_float(n, name, input == 1 ? -FLT_MAX : FLT_MAX));
}

static Status expand_clip(Builder *b, const Node *n, Value **out) {
    if (node_input(n, 1) && node_input(n, 2) && n->n_attrs == 0) return STATUS_OK;
    TRY(check_given_once(b->cx, n, "min", 1));
    TRY(check_given_once(b->cx, n, "max", 2));
    Value *x = n->in[0], *low = clip_bound(b, n, 1, "min"), *high = clip_bound(b, n, 2, "max");
    if (low && high)
        *out = build(b, &op_Clip, VALUES(x, low, high), NO_ATTRS);
    else
        *out = low || high ? build2(b, low ? &op_Max : &op_Min, x, low ? low : high) : x;
    return STATUS_OK;
}

static Status expand_pow(Builder *b, const Node *n, Value **out) {
    TRY(check_dtype(b->cx, n, 0, NUMBER_TYPES));
    TRY(check_dtype(b->cx, n, 1, NUMBER_TYPES));
    Value *x = n->in[0], *y = n->in[1];
    DType base = x->type.dtype, exponent = y->type.dtype;
    bool scalar = type_elements(&y->type) == 1 && y->type.rank <= x->type.rank;
    const Tensor *known = scalar ? build_peek(b, y) : NULL;
    double power = known ? tensor_double(known, 0) : NAN;
    if (power == 2) {
        *out = build2(b, &op_Mul, x, x);
    } else if (power == 3) {
        *out = build2(b, &op_Mul, build2(b, &op_Mul, x, x), x);
    } else if (base != exponent) {
        DType common = dtype_is_int(base) && dtype_is_int(exponent) ? DTYPE_I64 : DTYPE_F64;
        *out = build_cast(b, build2(b, &op_Pow, build_cast(b, x, common), build_cast(b, y, common)),
                          base);
    }
    return STATUS_OK;
}

static Status expand_swish(Builder *b, const Node *n, Value **out) {
    double alpha = node_float(n, "alpha", 1);
    if (alpha == 1) return STATUS_OK;
    *out = build2(b, &op_Mul, n->in[0],
                  build1(b, &op_Sigmoid, build_with(b, &op_Mul, n->in[0], alpha)));
    return STATUS_OK;
}

static Status expand_cast(Builder *b, const Node *n, Value **out) {
    DType to = DTYPE_F32;
    if (dtype_is_coded(n->in[0]->type.dtype) || dtype_is_coded(node_int(n, "to", 0)))
        return expand_coded_cast(b, n, out);
    TRY(node_dtype(b->cx, n, "to", DTYPE_F32, &to));
    if (to == n->in[0]->type.dtype) *out = n->in[0];
    return STATUS_OK;
}

static Status expand_cast_like(Builder *b, const Node *n, Value **out) {
    const Attr to = INT_ATTR("to", n->in[1]->type.dtype), *saturate = node_attr(n, "saturate");
    *out = build(b, &op_Cast, VALUES(n->in[0]), saturate ? ATTRS(to, *saturate) : ATTRS(to));
    return STATUS_OK;
}

static Status infer_bit_cast(Ctx *cx, const Node *n, Type *out) {
    *out = n->in[0]->type;
    DType from = out->dtype;
    TRY(node_dtype(cx, n, "to", DTYPE_F32, &out->dtype));
    if (dtype_size(from) == dtype_size(out->dtype)) return STATUS_OK;
    return REFUSE_NODE(cx, n, "%s and %s differ in width; Cast converts between them",
                       dtype_name(from), dtype_name(out->dtype));
}

static Status prepare_bit_cast(Call *c) {
    View view = c->in[0]->view;
    view.type.dtype = c->out[0]->view.type.dtype;
    call_alias(c, 0, c->in[0], &view);
    return STATUS_OK;
}

#define CORE(least, most)                                                                          \
    .min_in = (least), .max_in = (most), .flags = OP_ELEMENTWISE, .infer = infer,                  \
    .factors = factors_elementwise, .prepare = prepare, .strided = ALL_STRIDED,                    \
    .grad = grad_elementwise
#define UNARY CORE(1, 1)
#define BINARY CORE(2, 2)
#define CAST_LIMITS "No strings or 6-bit floats, and not to float8e8m0"

DEFINE_OP(Abs, UNARY);
DEFINE_OP(Acos, UNARY);
DEFINE_OP(Acosh, .since = 9, UNARY);
DEFINE_OP(Add, BINARY);
DEFINE_OP(And, BINARY);
DEFINE_OP(Asin, UNARY);
DEFINE_OP(Asinh, .since = 9, UNARY);
DEFINE_OP(Atan, UNARY);
DEFINE_OP(Atanh, .since = 9, UNARY);
DEFINE_OP(BitCast, .since = 26, .min_in = 1, .max_in = 1, .attrs = "to:i!", .flags = OP_VIEW,
          .infer = infer_bit_cast, .factors = factors_elementwise, .prepare = prepare_bit_cast,
          .strided = ALL_STRIDED);
DEFINE_OP(BitShift, .since = 11, BINARY, .attrs = "direction:s!");
DEFINE_OP(BitwiseAnd, .since = 18, BINARY);
DEFINE_OP(BitwiseNot, .since = 18, UNARY);
DEFINE_OP(BitwiseOr, .since = 18, BINARY);
DEFINE_OP(BitwiseXor, .since = 18, BINARY);
DEFINE_OP(Cast, UNARY, .attrs = "to:i! saturate:i round_mode:s", .limits = CAST_LIMITS,
          .expand = expand_cast);
DEFINE_OP(CastLike, .since = 15, .min_in = 2, .max_in = 2, .attrs = "saturate:i round_mode:s",
          .limits = CAST_LIMITS, .expand = expand_cast_like);
DEFINE_OP(Ceil, UNARY);
DEFINE_OP(Clip, CORE(1, 3), .attrs = "min:f max:f", .expand = expand_clip);
DEFINE_OP(Cos, UNARY);
DEFINE_OP(Cosh, .since = 9, UNARY);
DEFINE_OP(Div, BINARY);
DEFINE_OP(Equal, BINARY);
DEFINE_OP(Erf, .since = 9, UNARY);
DEFINE_OP(Exp, UNARY);
DEFINE_OP(Expm1, .since = 29, UNARY);
DEFINE_OP(Floor, UNARY);
DEFINE_OP(Gelu, .since = 20, UNARY, .attrs = "approximate:s");
DEFINE_OP(Greater, BINARY);
DEFINE_OP(GreaterOrEqual, .since = 12, BINARY);
DEFINE_OP(IsNaN, .since = 9, UNARY);
DEFINE_OP(Less, BINARY);
DEFINE_OP(LessOrEqual, .since = 12, BINARY);
DEFINE_OP(Log, UNARY);
DEFINE_OP(Log1p, .since = 29, UNARY);
DEFINE_OP(Max, CORE(1, VARIADIC), .expand = expand_extremum);
DEFINE_OP(Mean, .min_in = 1, .max_in = VARIADIC, .expand = expand_sum);
DEFINE_OP(Min, CORE(1, VARIADIC), .expand = expand_extremum);
DEFINE_OP(Mod, .since = 10, BINARY, .attrs = "fmod:i");
DEFINE_OP(Mul, BINARY);
DEFINE_OP(Neg, UNARY);
DEFINE_OP(Not, UNARY);
DEFINE_OP(Or, BINARY);
DEFINE_OP(Pow, BINARY, .expand = expand_pow);
DEFINE_OP(Reciprocal, UNARY);
DEFINE_OP(Relu, UNARY);
DEFINE_OP(Round, .since = 11, UNARY);
DEFINE_OP(Sigmoid, UNARY);
DEFINE_OP(Sign, .since = 9, UNARY);
DEFINE_OP(Sin, UNARY);
DEFINE_OP(Sinh, .since = 9, UNARY);
DEFINE_OP(Softplus, UNARY);
DEFINE_OP(Sqrt, UNARY);
DEFINE_OP(Sub, BINARY);
DEFINE_OP(Sum, .min_in = 1, .max_in = VARIADIC, .expand = expand_sum);
DEFINE_OP(Swish, .since = 24, UNARY, .attrs = "alpha:f", .expand = expand_swish);
DEFINE_OP(Tan, UNARY);
DEFINE_OP(Tanh, UNARY);
DEFINE_OP(Where, .since = 9, CORE(3, 3));
DEFINE_OP(Xor, BINARY);
DEFINE_OP(to_bytes, CORE(3, 3)); /* This and the next: ops/quant/bytes.h. */
DEFINE_OP(from_bytes, CORE(3, 3));
DEFINE_OP(elementwise, .min_in = 1, .max_in = MAX_FORMULA_INPUTS, .attrs = "steps:S!",
          .flags = OP_ELEMENTWISE | OP_LOWERED, .infer = infer, .factors = factors_elementwise,
          .prepare = prepare, .strided = ALL_STRIDED);
DEFINE_OP(implicit_cast, .min_in = 1, .max_in = 1, .attrs = "to:i!",
          .flags = OP_ELEMENTWISE | OP_LOWERED, .infer = infer, .factors = factors_elementwise,
          .prepare = prepare, .strided = ALL_STRIDED, .grad = grad_elementwise);
