/* Gradients of the elementwise ops. At a kink they follow PyTorch. */
#include <math.h>

#include "ops/grad/grad.h"
#include "ops/quant/bytes.h"

/* One use of a rule. All values are in the working type. */
typedef struct {
    Builder *b;
    const Node *n;
    int input;
    Value *x, *other; /* That input, and of two the other. */
    Value *y, *dy;
} Point;

static Value *mul(const Point *p, Value *a, Value *c) { return build2(p->b, &op_Mul, a, c); }
static Value *over(const Point *p, Value *a, Value *c) { return build2(p->b, &op_Div, a, c); }
static Value *times(const Point *p, Value *a, double c) { return build_with(p->b, &op_Mul, a, c); }
static Value *plus(const Point *p, Value *a, double c) { return build_with(p->b, &op_Add, a, c); }
static Value *square(const Point *p, Value *a) { return mul(p, a, a); }
static Value *of(const Point *p, const OpDef *function, Value *a) {
    return build1(p->b, function, a);
}

static Value *one_minus(const Point *p, Value *a) {
    return build2(p->b, &op_Sub, build_like(p->b, a, 1), a);
}

static Value *only_where(const Point *p, Value *condition, Value *a) {
    return build_where(p->b, condition, a, build_like(p->b, a, 0));
}

static Value *gelu_slope(const Point *p) {
    Value *below = plus(p, times(p, of(p, &op_Erf, times(p, p->x, M_SQRT1_2)), 0.5), 0.5);
    Value *density = of(p, &op_Exp, times(p, square(p, p->x), -0.5));
    return build2(p->b, &op_Add, below,
                  mul(p, times(p, p->x, M_2_SQRTPI * M_SQRT1_2 / 2), density));
}

/* The slope of x s, where s = sigmoid(u) and `rate` is x du/dx. */
static Value *gated_slope(const Point *p, Value *u, Value *rate) {
    Value *gate = of(p, &op_Sigmoid, u);
    return mul(p, gate, plus(p, mul(p, rate, one_minus(p, gate)), 1));
}

static Value *gelu_tanh_slope(const Point *p) {
    const double linear = 2 * M_2_SQRTPI * M_SQRT1_2, cubic = 0.044715 * linear;
    Value *squared = square(p, p->x);
    return gated_slope(p, mul(p, p->x, plus(p, times(p, squared, cubic), linear)),
                       mul(p, p->x, plus(p, times(p, squared, 3 * cubic), linear)));
}

/* x^e is flat in x where e is 0, and in e where x is 0; the formulas would give NaN there. */
static Value *pow_slope(const Point *p) {
    Value *slope = p->input ? mul(p, p->y, of(p, &op_Log, p->other))
                            : mul(p, p->other, build2(p->b, &op_Pow, p->x, plus(p, p->other, -1)));
    return build_overwrite(p->b, slope, build_with(p->b, &op_Equal, p->other, 0), 0);
}

/* Equal operands share the gradient. */
static Value *extremum_slope(const Point *p, const OpDef *beats) {
    Value *ties = build2(p->b, &op_Equal, p->x, p->other);
    Value *wins = build_cast(p->b, build2(p->b, beats, p->x, p->other), p->x->type.dtype);
    return build_overwrite(p->b, wins, ties, 0.5);
}

/* Clip is min(max(x, low), high). */
static Value *clip_gradient(const Point *p) {
    Builder *b = p->b;
    Value *const *in = p->n->in;
    Value *lowered = build2(b, &op_Greater, build2(b, &op_Max, in[0], in[1]), in[2]);
    if (p->input == 2) return only_where(p, lowered, p->dy);
    Value *wins = build2(b, p->input ? &op_Less : &op_GreaterOrEqual, in[0], in[1]);
    return build_overwrite(b, only_where(p, wins, p->dy), lowered, 0);
}

static Value *mod_slope(const Point *p) {
    return of(p, &op_Round, over(p, build2(p->b, &op_Sub, p->y, p->other), p->x));
}

#define RULES(RULE)                                                                                \
    RULE(Abs, mul(p, dy, of(p, &op_Sign, x)))                                                      \
    RULE(Acos, of(p, &op_Neg, over(p, dy, of(p, &op_Sqrt, one_minus(p, square(p, x))))))           \
    RULE(Acosh, over(p, dy, of(p, &op_Sqrt, plus(p, square(p, x), -1))))                           \
    RULE(Add, dy)                                                                                  \
    RULE(Asin, over(p, dy, of(p, &op_Sqrt, one_minus(p, square(p, x)))))                           \
    RULE(Asinh, over(p, dy, of(p, &op_Sqrt, plus(p, square(p, x), 1))))                            \
    RULE(Atan, over(p, dy, plus(p, square(p, x), 1)))                                              \
    RULE(Atanh, over(p, dy, one_minus(p, square(p, x))))                                           \
    RULE(Ceil, NULL)                                                                               \
    RULE(Clip, clip_gradient(p))                                                                   \
    RULE(Cos, of(p, &op_Neg, mul(p, dy, of(p, &op_Sin, x))))                                       \
    RULE(Cosh, mul(p, dy, of(p, &op_Sinh, x)))                                                     \
    RULE(from_bytes,                                                                               \
         mul(p, dy, build_from_bytes(p->b, p->n->in[0], build_like(p->b, x, 1), p->n->in[2])))     \
    RULE(Div, p->input ? of(p, &op_Neg, mul(p, dy, over(p, y, x))) : over(p, dy, p->other))        \
    RULE(Erf, mul(p, times(p, dy, M_2_SQRTPI), of(p, &op_Exp, of(p, &op_Neg, square(p, x)))))      \
    RULE(Exp, mul(p, dy, y))                                                                       \
    RULE(Expm1, mul(p, dy, plus(p, y, 1)))                                                         \
    RULE(Floor, NULL)                                                                              \
    RULE(FMod, p->input ? mul(p, dy, mod_slope(p)) : dy)                                           \
    RULE(Gelu, mul(p, dy, gelu_slope(p)))                                                          \
    RULE(GeluTanh, mul(p, dy, gelu_tanh_slope(p)))                                                 \
    RULE(Log, over(p, dy, x))                                                                      \
    RULE(Log1p, over(p, dy, plus(p, x, 1)))                                                        \
    RULE(Max, mul(p, dy, extremum_slope(p, &op_Greater)))                                          \
    RULE(Min, mul(p, dy, extremum_slope(p, &op_Less)))                                             \
    RULE(Mod, p->input ? mul(p, dy, mod_slope(p)) : dy)                                            \
    RULE(Mul, mul(p, dy, p->other))                                                                \
    RULE(Neg, of(p, &op_Neg, dy))                                                                  \
    RULE(Pow, mul(p, dy, pow_slope(p)))                                                            \
    RULE(Reciprocal, of(p, &op_Neg, mul(p, dy, square(p, y))))                                     \
    RULE(Relu, only_where(p, build_with(p->b, &op_Greater, y, 0), dy))                             \
    RULE(Round, NULL)                                                                              \
    RULE(Sigmoid, mul(p, dy, mul(p, y, one_minus(p, y))))                                          \
    RULE(Sign, NULL)                                                                               \
    RULE(Sin, mul(p, dy, of(p, &op_Cos, x)))                                                       \
    RULE(Sinh, mul(p, dy, of(p, &op_Cosh, x)))                                                     \
    RULE(Softplus, mul(p, dy, of(p, &op_Sigmoid, x)))                                              \
    RULE(Sqrt, over(p, times(p, dy, 0.5), y))                                                      \
    RULE(Sub, p->input ? of(p, &op_Neg, dy) : dy)                                                  \
    RULE(Swish, mul(p, dy, gated_slope(p, x, x)))                                                  \
    RULE(Tan, mul(p, dy, plus(p, square(p, y), 1)))                                                \
    RULE(Tanh, mul(p, dy, one_minus(p, square(p, y))))                                             \
    RULE(Where, p->input == 1 ? only_where(p, p->n->in[0], dy)                                     \
                              : build_overwrite(p->b, dy, p->n->in[0], 0))

static Value *gradient_at(const Point *p) {
    const char *function = elementwise_function(p->n);
    Value *x = p->x, *y = p->y, *dy = p->dy;
    if (node_is(p->n, &op_Cast) || is_implicit_cast(p->n)) return dy;
#define TRY_RULE(name, gradient)                                                                   \
    if (same_text(function, #name)) return gradient;
    RULES(TRY_RULE)
    refuse_gradient(p->b->cx, p->n, p->n->op->name);
}

Value *grad_elementwise(Builder *b, const Node *n, int input, Value *dy) {
    const Type *type = &n->in[input]->type;
    Point p = {.b = b, .n = n, .input = input, .x = build_widened(b, n->in[input])};
    p.other = n->n_in == 2 ? build_widened(b, n->in[1 - input]) : NULL;
    p.y = build_widened(b, n->out[0]);
    p.dy = build_widened(b, dy);
    Value *dx = gradient_at(&p);
    return dx ? build_cast(b, build_unbroadcast(b, dx, type), type->dtype) : NULL;
}
