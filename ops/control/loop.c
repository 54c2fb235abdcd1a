#include "ops/control/loop.h"

#include "ops/defer.h"
#include "ops/half.h"
#include "ops/tensor/computed_slice.h"

enum { FEW_STEPS = 8 }; /* So many cost less written out than as a loop. */

/* Values never change, so a loop copies its whole stack to add a row. To keep that from costing
 * the square of the length, loops nest, and none adds to its stack more often than this. */
enum { MAX_STACKINGS = 16 };

#define ESCAPE(b, ...) ctx_escape((b)->cx, REFUSE((b)->cx, (b)->origin->loc, __VA_ARGS__))

static Value **new_values(Builder *b, int n) { return NEW_ARRAY(&b->cx->scratch, Value *, n + 1); }

static Value *build_index(Builder *b, int64_t index) {
    return build_int_scalar(b, DTYPE_I64, index);
}

void build_unrolled(Builder *b, const Steps *s, bool (*goes_on)(Builder *b, Values state),
                    Value **results) {
    Values state = s->first;
    ValueVec *rows = NEW_ARRAY(&b->cx->scratch, ValueVec, s->n_stacked + 1);
    for (int64_t i = 0; i < s->count && (!goes_on || goes_on(b, state)); i++) {
        if (i == MAX_UNROLLED_STEPS)
            ESCAPE(b,
                   "its shapes depend on the step, so it is written out step by step, and "
                   "passes the limit of %d steps",
                   MAX_UNROLLED_STEPS);
        Value **next = new_values(b, state.n + s->n_stacked);
        s->step(b, s->user, build_index(b, i), state, next);
        for (int k = 0; k < s->n_stacked; k++) PUSH(&b->cx->scratch, &rows[k], next[state.n + k]);
        state.at = next;
    }
    for (int k = 0; k < state.n; k++) results[k] = state.at[k];
    for (int k = 0; k < s->n_stacked; k++)
        results[state.n + k] = build_stack(b, VALUES_OF(rows[k]), 0);
}

/* Makes carried value `slot` a stack of `count` rows, and returns it with `row` at `index`. The
 * loop was opened with a stand-in there, because only its body shows the type of a row. */
static Value *carry_stack(Builder *body, int slot, int64_t count, Value *index, Value *row) {
    Node *loop = body->region->owner;
    Builder outside = builder_around(body);
    row = build_unsqueeze(body, row, 0);
    Type type = build_widened(body, row)->type;
    type.dims[0] = count;
    loop->in[1 + slot] = build_full(&outside, type.dtype, DIMS_OF(&type), 0);
    body->region->args.at[slot]->type = loop->out[slot]->type = type;
    Value *stack = build_cast(body, body->region->args.at[slot], row->type.dtype);
    body->carried[slot] = stack;
    return build(body, &op_ScatterElements,
                 VALUES(stack, build_expand(body, index, DIMS_OF(&row->type)), row),
                 ATTRS(INT_ATTR("axis", 0)));
}

static void roll(Builder *b, const Steps *s, Value *start, Value **results);

/* One `while` of `turns` turns, which each take `stride` steps. */
static void roll_turns(Builder *b, const Steps *s, Value *start, int64_t turns, int64_t stride,
                       Value **results) {
    int n_state = s->first.n, n_results = n_state + s->n_stacked;
    Value **first = new_values(b, n_results + 1), **next = new_values(b, n_results + 1);
    Value *zero = build_index(b, 0);
    for (int k = 0; k <= n_results; k++) first[k] = k < n_state ? s->first.at[k] : zero;
    Builder body =
        build_while(b, build_scalar(b, DTYPE_BOOL, turns > 0), (Values){first, n_results + 1});
    Value *turn = body.trips->counter = body.region->args.at[n_results];
    Value *index = stride == 1 ? turn : build2(&body, &op_Mul, turn, build_index(&body, stride));
    if (start) index = build2(&body, &op_Add, start, index);

    Steps inner = *s;
    inner.count = stride, inner.first.at = body.carried;
    if (stride == 1)
        s->step(&body, s->user, index, inner.first, next);
    else
        roll(&body, &inner, index, next);
    for (int k = n_state; k < n_results; k++) next[k] = carry_stack(&body, k, turns, turn, next[k]);
    next[n_results] = build2(&body, &op_Add, turn, build_index(&body, 1));
    Value *again = build2(&body, &op_Less, next[n_results], build_index(&body, turns));
    Value **last = new_values(b, n_results + 1);
    build_while_end(&body, again, (Values){next, n_results + 1}, last);

    for (int k = 0; k < n_results; k++) {
        Type merged = last[k]->type;
        if (k >= n_state && stride > 1) {
            merged.dims[1] *= merged.dims[0];
            last[k] = build_reshape(b, last[k], (Ints){merged.dims + 1, merged.rank - 1});
        }
        results[k] = last[k];
    }
}

/* The steps from index `start`, or from 0 if that is NULL. */
static void roll(Builder *b, const Steps *s, Value *start, Value **results) {
    int64_t stride = 1;
    while (s->n_stacked && (s->count - 1) / stride >= MAX_STACKINGS) stride *= MAX_STACKINGS;
    roll_turns(b, s, start, s->count / stride, stride, results);

    Steps rest = *s;
    rest.count %= stride, rest.first.at = results;
    if (rest.count == 0) return;
    Value *done = build_index(b, s->count - rest.count);
    Value **more = new_values(b, s->first.n + s->n_stacked);
    roll(b, &rest, start ? build2(b, &op_Add, start, done) : done, more);
    for (int k = 0; k < s->first.n + s->n_stacked; k++)
        results[k] = k < s->first.n ? more[k] : build_concat(b, VALUES(results[k], more[k]), 0);
}

static void build_rolled(Builder *b, const Steps *s, Value **results) { roll(b, s, NULL, results); }

typedef struct {
    BuildSteps build;
    Builder *builder;
    const Steps *steps;
    Value **results;
} Attempt;

static Status run_attempt(Ctx *cx, void *argument) {
    const Attempt *a = argument;
    (void)cx;
    a->build(a->builder, a->steps, a->results);
    return STATUS_OK;
}

static void take_back(const Builder *b, const Node *kept) {
    while (last_built(b) != kept) node_unlink(last_built(b));
}

bool build_attempt(Builder *b, BuildSteps attempt, const Steps *steps, Value **results) {
    Status status = build_guarded(b, run_attempt, &(Attempt){attempt, b, steps, results});
    if (status != STATUS_OK && status != STATUS_REFUSED) ctx_escape(b->cx, status);
    return status == STATUS_OK;
}

bool build_loop_attempt(Builder *b, BuildSteps rolled, BuildSteps written_out, const Steps *steps,
                        Value **results) {
    const Node *kept = last_built(b), *n = NULL;
    if (!build_attempt(b, rolled, steps, results)) return false;
    for (n = last_built(b); n != kept && !slices_at_counter(n);) n = n->prev;
    if (n == kept) return true;
    take_back(b, kept);
    return build_attempt(b, written_out, steps, results) ||
           build_attempt(b, rolled, steps, results);
}

static void build_all_steps(Builder *b, const Steps *s, Value **results) {
    build_unrolled(b, s, NULL, results);
}

void build_steps(Builder *b, const Steps *s, Value **results) {
    bool can_unroll = s->count <= MAX_UNROLLED_STEPS && (s->count > 0 || s->n_stacked == 0);
    if (!can_unroll)
        build_rolled(b, s, results);
    else if (s->count <= FEW_STEPS ||
             !build_loop_attempt(b, build_rolled, build_all_steps, s, results))
        build_all_steps(b, s, results);
}
