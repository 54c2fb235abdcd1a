/* ONNX's If, Loop and Scan, as `if`, `while`, or steps that are written out. */
#include "ops/control/loop.h"
#include "ops/defer.h"
#include "ops/evaluate.h"

static Value **new_values(Builder *b, int n) { return NEW_ARRAY(&b->cx->scratch, Value *, n + 1); }

static Status check_body(Ctx *cx, const Node *n, const Region *body, int n_args, int n_results) {
    if (body->args.n != n_args)
        return REFUSE_NODE(cx, n, "its body has %d inputs, but must have %d", body->args.n, n_args);
    if (body->results.n < n_results)
        return REFUSE_NODE(cx, n, "its body has %d outputs, but must have %d", body->results.n,
                           n_results);
    return STATUS_OK;
}

static Status check_given(Ctx *cx, const Node *n, int from) {
    for (int i = from; i < n->n_in; i++)
        if (!n->in[i]) return REFUSE_NODE(cx, n, "input %d cannot be left out", i);
    return STATUS_OK;
}

/* A node may leave its last results out. */
static void keep_results(const Node *n, Value *const *all, Value **out) {
    for (int i = 0; i < n->n_out; i++) out[i] = all[i];
}

static Status expand_if(Builder *b, const Node *n, Value **out) {
    for (int r = 0; r < 2; r++) TRY(check_body(b->cx, n, n->regions[r], 0, n->n_out));
    Value **results = new_values(b, n->regions[0]->results.n);
    Builder d = builder_deferring(b, n);
    build_if(&d, n->in[0], n->regions[0], n->regions[1], results);
    keep_results(n, results, out);
    return STATUS_OK;
}

/* ---- Loop. Its state is the condition, then the carried values.
 *
 * loop_rest is what is left of a Loop after `done` steps. It has the same operands, and then the
 * `stacks` of those steps' scan outputs. */

static Value *checked_scalar(Builder *b, Value *v, DType dtype, const char *what) {
    if (v->type.dtype != dtype || type_elements(&v->type) != 1)
        ctx_escape(b->cx, REFUSE(b->cx, b->origin->loc, "%s is %s, but must be one %s", what,
                                 type_text(&b->cx->scratch, &v->type), dtype_name(dtype)));
    return build_reshape(b, v, NO_DIMS);
}

static Value *trip_limit(Builder *b, const Node *n) {
    if (!node_input(n, 0)) return NULL;
    Value *limit = checked_scalar(b, n->in[0], DTYPE_I64, "the trip count");
    const int64_t done = node_int(n, "done", 0);
    return done ? build2(b, &op_Sub, limit, build_int_scalar(b, DTYPE_I64, done)) : limit;
}

static Value **inline_body(Builder *b, const Node *n, Value *index, Values state) {
    const Region *body = n->regions[0];
    const int64_t done = node_int(n, "done", 0);
    Value **args = new_values(b, state.n + 1), **yielded = new_values(b, body->results.n);
    args[0] = done ? build2(b, &op_Add, index, build_int_scalar(b, DTYPE_I64, done)) : index;
    for (int i = 0; i < state.n; i++) args[1 + i] = state.at[i];
    /* Some exporters declare the index and the condition as lists of one. */
    for (int i = 0; i < 2; i++)
        if (body->args.at[i]->type.rank == 1) args[i] = build_unsqueeze(b, args[i], 0);
    build_inline(b, body, (Values){args, state.n + 1}, yielded);
    return yielded;
}

static void loop_step(Builder *b, const void *node, Value *index, Values state, Value **results) {
    Value **yielded = inline_body(b, node, index, state);
    results[0] = checked_scalar(b, yielded[0], DTYPE_BOOL, "the body's condition");
    for (int i = 1; i < max_i64(state.n, 1 + ((const Node *)node)->n_out); i++)
        results[i] = yielded[i];
}

/* Whether the body hands on its condition, or a constant true. */
static bool never_breaks(const Builder *b, const Region *body) {
    Value *v = body->results.at[0];
    while (node_is(v->def, &op_Identity) ||
           (node_is(v->def, &op_Cast) && node_int(v->def, "to", 0) == DTYPE_BOOL))
        v = v->def->in[0];
    if (v == body->args.at[1]) return true;
    const Tensor *t = value_constant(cloner_get(b->scope, v));
    return t && t->data && type_elements(&t->type) == 1 && tensor_double(t, 0) != 0;
}

static Value *build_goes_on(Builder *b, const Node *n, Value *index, Value *condition) {
    Value *limit = trip_limit(b, n);
    return limit ? build2(b, &op_And, condition, build2(b, &op_Less, index, limit)) : condition;
}

/* For a loop that stacks nothing, and so may end whenever its data says. */
static void build_open_loop(Builder *b, const Steps *s, Value **results) {
    int n_state = s->first.n;
    Value **first = new_values(b, n_state + 1), **next = new_values(b, n_state + 1);
    for (int i = 0; i < n_state; i++) first[i] = s->first.at[i];
    first[n_state] = build_int_scalar(b, DTYPE_I64, 0);
    Value *starts = build_goes_on(b, s->user, first[n_state], first[0]);
    Builder body = build_while(b, starts, (Values){first, n_state + 1});
    Value *index = body.trips->counter = body.region->args.at[n_state];
    loop_step(&body, s->user, index, (Values){body.carried, n_state}, next);
    next[n_state] = build2(&body, &op_Add, index, build_int_scalar(&body, DTYPE_I64, 1));
    build_while_end(&body, build_goes_on(&body, s->user, next[n_state], next[0]),
                    (Values){next, n_state + 1}, results);
}

static bool required_condition(Builder *b, Values state) {
    return tensor_int(build_require(b, state.at[0], "the condition of this loop"), 0);
}

/* For a loop whose shapes depend on how often it runs, which must then be known. */
static void build_known_loop(Builder *b, const Steps *s, Value **results) {
    const Node *n = s->user;
    Value *limit = trip_limit(b, n);
    Steps known = *s;
    if (limit) known.count = max_i64(tensor_int(build_require(b, limit, "the trip count"), 0), 0);
    if (known.count && !required_condition(b, s->first)) known.count = 0;
    if (known.count == 0 || (limit && never_breaks(b, n->regions[0])))
        build_steps(b, &known, results);
    else
        build_unrolled(b, &known, required_condition, results);
}

static void build_whole_loop(Builder *b, const Steps *s, Value **results) {
    const Node *n = s->user;
    Value *limit = trip_limit(b, n);
    bool endless = never_breaks(b, n->regions[0]), constant_start = build_peek(b, s->first.at[0]);
    if (!limit && endless && constant_start && required_condition(b, s->first))
        ctx_escape(b->cx,
                   REFUSE_NODE(b->cx, n,
                               "never ends: it has no trip count, and its condition stays true"));
    if (s->n_stacked || (limit && endless && constant_start && build_peek(b, limit))) {
        build_known_loop(b, s, results);
    } else if (!build_loop_attempt(b, build_open_loop, build_known_loop, s, results)) {
        const char *cause = arena_strdup(&b->cx->scratch, b->cx->message);
        if (!build_attempt(b, build_known_loop, s, results))
            ctx_escape(b->cx,
                       REFUSE(b->cx, NO_LOC, "%s; nor can the loop be written out step by step: %s",
                              cause, b->cx->message));
    }
    for (int k = 0, given = (int)node_int(n, "stacks", 0); k < given; k++) {
        Value **stack = &results[s->first.n + k];
        *stack = build_concat(b, VALUES(n->in[n->n_in - given + k], *stack), 0);
    }
}

/* How many steps are left at most. */
static int64_t required_trips(Builder *b, const Steps *s) {
    Value *limit = trip_limit(b, s->user);
    int64_t trips = limit ? tensor_int(build_require(b, limit, "the trip count"), 0) : INT64_MAX;
    return trips > 0 && required_condition(b, s->first) ? trips : 0;
}

/* Of a loop that takes no step, and whose body cannot be typed without taking one. */
static Status build_empty_stack(Builder *b, const Node *n, const Type *row, Value **out) {
    if (!row->dtype)
        return REFUSE_NODE(b->cx, n, "takes no step, so its body must declare its outputs' types");
    int64_t dims[MAX_RANK + 1] = {0};
    for (int i = 0; i < row->rank; i++) dims[1 + i] = max_i64(row->dims[i], 0);
    *out = build_full(b, row->dtype, (Ints){dims, 1 + (int)max_i64(row->rank, 0)}, 0);
    return STATUS_OK;
}

/* `results` are the state and the stacks after `done` further steps. */
static void defer_rest(Builder *d, const Steps *s, int64_t done, Value **results) {
    const Node *n = s->user;
    const int count = s->first.n + s->n_stacked;
    Value **in = new_values(d, 1 + count);
    in[0] = node_input(n, 0);
    for (int k = 0; k < count; k++) in[1 + k] = results[k];
    Node *rest = node_new(
        d->module, &op_loop_rest, n->origin, (Values){in, 1 + count},
        ATTRS(INT_ATTR("done", node_int(n, "done", 0) + done), INT_ATTR("stacks", s->n_stacked)),
        count - 1);
    rest->regions = n->regions, rest->mesh = n->mesh, rest->fork = n->fork;
    d->deferral->wanted = "the next step";
    defer_node(d, rest, results + 1);
}

/* For a loop in which data decides shapes: writes steps out until one has to wait for a run, and
 * puts the others off. `results` hold the state and the stacks so far. */
static Status peel_steps(Builder *b, const Steps *s, Value **results) {
    const Node *n = s->user;
    const int n_state = s->first.n, count = n_state + s->n_stacked;
    const int64_t trips = required_trips(b, s);
    Builder d = builder_deferring(b, n);
    for (int k = n_state; trips == 0 && k < count; k++)
        TRY(build_empty_stack(b, n, &n->regions[0]->results.at[k]->type, &results[k]));
    for (int64_t step = 0; step < trips;) {
        Value **yielded =
            inline_body(&d, n, build_int_scalar(b, DTYPE_I64, step), (Values){results, n_state});
        bool waits = ++step == MAX_UNROLLED_STEPS;
        for (int k = 0; k < count; k++) {
            Value *v = yielded[k];
            if (k >= n_state) v = build2(&d, &op_Unsqueeze, v, build_ints(b, INTS(0).at, 1));
            if (k >= n_state && results[k])
                v = build(&d, &op_Concat, VALUES(results[k], v), ATTRS(INT_ATTR("axis", 0)));
            results[k] = v;
            waits |= value_is_deferred(b, v);
        }
        if (step == trips) break;
        if (waits || evaluator_dependence(b->evaluator, results[0]) > DEPENDS_ON_INPUTS) {
            defer_rest(&d, s, step, results);
            break;
        }
        results[0] = checked_scalar(b, results[0], DTYPE_BOOL, "the body's condition");
        if (!required_condition(b, (Values){results, n_state})) break;
    }
    return STATUS_OK;
}

static Status expand_loop(Builder *b, const Node *n, Value **out) {
    const int64_t n_stacks = node_int(n, "stacks", 0);
    if (n_stacks < 0 || (n_stacks && n->n_out != n->n_in - 2) || n_stacks > n->n_out)
        return REFUSE_NODE(b->cx, n, "needs one stack for each scan output");
    const int n_carried = (int)max_i64(n->n_in - 2 - n_stacks, 0);
    const int n_results = (int)max_i64(n_carried, n->n_out);
    TRY(check_given(b->cx, n, 2));
    TRY(check_body(b->cx, n, n->regions[0], 2 + n_carried, 1 + n_results));
    Value **first = new_values(b, 1 + n_results), **results = new_values(b, 2 + n_results);
    first[0] = node_input(n, 1) ? checked_scalar(b, n->in[1], DTYPE_BOOL, "the condition")
                                : build_scalar(b, DTYPE_BOOL, 1);
    for (int i = 2; i < n->n_in; i++) first[i - 1] = n->in[i];
    Steps steps = {INT64_MAX, {first, 1 + n_carried}, n_results - n_carried, loop_step, n};

    if (n_stacks && required_trips(b, &steps) == 0) {
        results = first;
    } else if (!build_attempt(b, build_whole_loop, &steps, results)) {
        if (b->deferrable != n || !b->deferral->is_blocked) return STATUS_REFUSED;
        results = COPY_ARRAY(&b->cx->scratch, Value *, first, 1 + n_results);
        TRY(peel_steps(b, &steps, results));
    }
    keep_results(n, results + 1, out);
    return STATUS_OK;
}

/* ---- Scan */

typedef struct {
    const Region *body;
    Values state, inputs; /* The inputs are scanned along axis 0. */
    Ints backwards;       /* By input. */
    int64_t length;
} Scan;

static int64_t entry_or_zero(Ints list, int i) { return i < list.n ? list.at[i] : 0; }

static void scan_step(Builder *b, const void *user, Value *index, Values state, Value **results) {
    const Scan *scan = user;
    Value **args = new_values(b, state.n + scan->inputs.n);
    for (int i = 0; i < state.n; i++) args[i] = state.at[i];
    for (int i = 0; i < scan->inputs.n; i++) {
        Value *at = index;
        if (entry_or_zero(scan->backwards, i))
            at = build2(b, &op_Sub, build_int_scalar(b, DTYPE_I64, scan->length - 1), index);
        args[state.n + i] = build_gather(b, scan->inputs.at[i], at, 0);
    }
    build_inline(b, scan->body, (Values){args, state.n + scan->inputs.n}, results);
}

static void build_scan(Builder *b, const Scan *scan, Value **results) {
    int n_stacked = scan->body->results.n - scan->state.n;
    build_steps(b, &(Steps){scan->length, scan->state, n_stacked, scan_step, scan}, results);
}

static Values gather_each(Builder *b, Values all, Value *index) {
    Value **rows = new_values(b, all.n);
    for (int i = 0; i < all.n; i++) rows[i] = build_gather(b, all.at[i], index, 0);
    return (Values){rows, all.n};
}

static void batch_step(Builder *b, const void *user, Value *index, Values state, Value **results) {
    Scan scan = *(const Scan *)user;
    (void)state;
    scan.state = gather_each(b, scan.state, index);
    scan.inputs = gather_each(b, scan.inputs, index);
    build_scan(b, &scan, results);
}

static Status common_length(Ctx *cx, const Node *n, Values all, int axis, int64_t *length) {
    for (int i = 0; i < all.n; i++) {
        const Type *t = &all.at[i]->type;
        if (t->rank <= axis || (i > 0 && t->dims[axis] != *length))
            return REFUSE_NODE(cx, n, "its inputs must be equally long, but %s does not match %s",
                               type_text(&cx->scratch, t),
                               type_text(&cx->scratch, &all.at[0]->type));
        *length = t->dims[axis];
    }
    return STATUS_OK;
}

/* In opset 8 every input and result has a batch axis first. */
static Status scan_batches(Builder *b, const Node *n, Scan *scan, Value **results) {
    if (n->in[0])
        return REFUSE_NODE(b->cx, n, "sequence_lens is not supported; use opset 9 or later");
    Steps batches = {.n_stacked = scan->body->results.n, .step = batch_step, .user = scan};
    scan->backwards = node_ints(n, "directions");
    TRY(common_length(b->cx, n, (Values){n->in + 1, n->n_in - 1}, 0, &batches.count));
    TRY(common_length(b->cx, n, scan->inputs, 1, &scan->length));
    build_steps(b, &batches, results);
    return STATUS_OK;
}

static Status scan_axes(Builder *b, const Node *n, Scan *scan, Value **results) {
    Ints in_axes = node_ints(n, "scan_input_axes"), out_axes = node_ints(n, "scan_output_axes");
    Value **inputs = new_values(b, scan->inputs.n);
    int axis;
    for (int i = 0; i < scan->inputs.n; i++) {
        Value *x = scan->inputs.at[i];
        TRY(normalise_axis(b->cx, n, entry_or_zero(in_axes, i), x->type.rank, &axis));
        inputs[i] = build_move_axis(b, x, axis, 0);
    }
    scan->inputs.at = inputs;
    scan->backwards = node_ints(n, "scan_input_directions");
    TRY(common_length(b->cx, n, scan->inputs, 0, &scan->length));
    build_scan(b, scan, results);
    Value **stacks = results + scan->state.n;
    for (int i = 0; scan->state.n + i < n->n_out; i++) {
        if (entry_or_zero(node_ints(n, "scan_output_directions"), i))
            stacks[i] = build_flip(b, stacks[i], 0);
        TRY(normalise_axis(b->cx, n, entry_or_zero(out_axes, i), stacks[i]->type.rank, &axis));
        stacks[i] = build_move_axis(b, stacks[i], 0, axis);
    }
    return STATUS_OK;
}

static Status expand_scan(Builder *b, const Node *n, Value **out) {
    for (int i = 0; i < n->n_attrs; i++) {
        const char *name = n->attrs[i].name;
        if (n->opset < 9 ? after_prefix(name, "scan_") != NULL : same_text(name, "directions"))
            return REFUSE_NODE(b->cx, n, "has no attribute \"%s\" in opset %d", name, n->opset);
    }
    int first = n->opset < 9, n_args = n->n_in - first;
    int64_t n_inputs = node_int(n, "num_scan_inputs", 0);
    if (n_inputs < 1 || n_inputs > n_args)
        return REFUSE_NODE(b->cx, n, "num_scan_inputs is %" PRId64 ", but must be from 1 to %d",
                           n_inputs, n_args);
    int n_state = n_args - (int)n_inputs;
    Scan scan = {n->regions[0], {n->in + first, n_state}, {n->in + first + n_state, (int)n_inputs}};
    TRY(check_given(b->cx, n, first));
    TRY(check_body(b->cx, n, scan.body, n_args, (int)max_i64(n_state, n->n_out)));
    Value **results = new_values(b, scan.body->results.n);
    TRY((first ? scan_batches : scan_axes)(b, n, &scan, results));
    keep_results(n, results, out);
    return STATUS_OK;
}

DEFINE_OP(If, .min_in = 1, .max_in = 1, .max_out = VARIADIC, .n_regions = 2,
          .limits = "If the branches differ in shape, the condition decides a shape",
          .expand = expand_if);
DEFINE_OP(
    Loop, .max_in = VARIADIC, .max_out = VARIADIC, .n_regions = 1,
    .limits =
        "With scan outputs or changing shapes, the trip count and the condition decide a shape",
    .flags = OP_MAY_OMIT, .expand = expand_loop);
DEFINE_OP(loop_rest, .max_in = VARIADIC, .max_out = VARIADIC, .n_regions = 1,
          .attrs = "done:i! stacks:i!", .flags = OP_MAY_OMIT | OP_LOWERED, .expand = expand_loop);
DEFINE_OP(Scan, .since = 8, .max_in = VARIADIC, .max_out = VARIADIC, .n_regions = 1,
          .attrs = "num_scan_inputs:i! directions:I scan_input_axes:I scan_input_directions:I "
                   "scan_output_axes:I scan_output_directions:I",
          .limits = "No sequence_lens (opset 8)", .flags = OP_MAY_OMIT, .expand = expand_scan);
