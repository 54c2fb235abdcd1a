#include "ops/control/counted.h"

#include "ops/call.h"
#include "ops/compose.h"

static const Value *before_transfers(const Value *v) {
    while (node_is(v->def, &op_transfer)) v = v->def->in[0];
    return v;
}

/* The bound keeps the sums below from overflowing. */
static bool read_constant(const Value *v, int64_t *out) {
    const int64_t bound = INT64_C(1) << 60;
    const Tensor *t = value_constant(before_transfers(v));
    if (!t || !t->data || type_elements(&t->type) != 1 ||
        !((INDEX_TYPES | BOOL_TYPES) & DTYPE_BIT(t->type.dtype)))
        return false;
    *out = tensor_int(t, 0);
    return *out > -bound && *out < bound;
}

/* A carried value to which each trip adds a constant. */
typedef struct {
    int index;       /* Among the carried values. */
    Value **operand; /* The constant, in the Add or Sub. */
    int64_t first, step;
} Counter;

/* If `next` is what the loop yields for a counter. */
static bool read_counter(const Node *loop, const Value *next, Counter *out) {
    const Region *body = loop->regions[0];
    const Node *n = next->def;
    if (!NODE_IS_ANY(n, &op_Add, &op_Sub) || n->n_in != 2) return false;
    for (int i = 0; i < (node_is(n, &op_Add) ? 2 : 1); i++) {
        const Value *counter = before_transfers(n->in[i]);
        if (counter->def || counter->region != body ||
            before_transfers(body->results.at[1 + counter->index]) != next ||
            !read_constant(loop->in[1 + counter->index], &out->first) ||
            !read_constant(n->in[1 - i], &out->step))
            continue;
        if (node_is(n, &op_Sub)) out->step = -out->step;
        out->index = counter->index;
        out->operand = &n->in[1 - i];
        return true;
    }
    return false;
}

static int64_t count_trips(const Node *loop, Counter *counter) {
    int64_t starts = 0, limit = 0;
    if (!node_is(loop, &op_while) || !read_constant(loop->in[0], &starts)) return -1;
    if (!starts) return 0;
    const Node *test = before_transfers(loop->regions[0]->results.at[0])->def;
    if (!NODE_IS_ANY(test, &op_Less, &op_LessOrEqual, &op_Greater, &op_GreaterOrEqual)) return -1;
    int side = read_constant(test->in[0], &limit);
    const Value *next = before_transfers(test->in[side]);
    if (!read_constant(test->in[!side], &limit) || !read_counter(loop, next, counter)) return -1;
    const int64_t first = counter->first, step = counter->step;
    int sign = NODE_IS_ANY(test, &op_Less, &op_LessOrEqual) == (side == 0) ? 1 : -1;
    if (sign * step <= 0) return -1;
    int64_t distance =
        sign * (limit - first) + NODE_IS_ANY(test, &op_LessOrEqual, &op_GreaterOrEqual);
    int64_t trips = distance > 0 ? ceil_div(distance, sign * step) : 1, last = first + trips * step;
    bool wraps = next->type.dtype == DTYPE_I32 && (last < INT32_MIN || last > INT32_MAX);
    return wraps ? -1 : trips;
}

int64_t counted_trips(const Node *loop) {
    if (node_is(loop, &op_while) && node_is(loop->in[0]->def, &op_counted))
        return node_int(loop->in[0]->def, "trips", -1);
    return count_trips(loop, &(Counter){0});
}

bool merge_trips(Module *m, Node *loop, int64_t skipped, int64_t factor) {
    Counter c = {0};
    if (count_trips(loop, &c) < skipped + factor || !c.operand) return false;
    Builder b = builder_before(m, loop);
    b.mesh = NULL;
    const DType dtype = (*c.operand)->type.dtype;
    int64_t added = 0;
    read_constant(*c.operand, &added);
    if (loop->out[c.index]->type.rank || (*c.operand)->type.rank) return false;
    *c.operand = build_int_scalar(&b, dtype, added * factor);
    loop->in[1 + c.index] = build_int_scalar(&b, dtype, c.first + skipped * c.step);
    return true;
}

static Status infer_counted(Ctx *cx, const Node *n, Type *out) {
    int64_t trips = 0;
    *out = (Type){DTYPE_BOOL};
    return node_bounded(cx, n, "trips", 0, 0, INT64_MAX, &trips);
}

static Status prepare_counted(Call *c) {
    (void)c;
    return STATUS_OK;
}

/* Stands for the condition of a lowered `while` that makes so many trips. Its result is never read:
 * the launcher counts. */
DEFINE_OP(counted, .attrs = "trips:i!", .flags = OP_LOWERED | OP_EFFECT, .infer = infer_counted,
          .prepare = prepare_counted);
