#include "ops/build.h"

#include "ir/verify.h"
#include "ops/defer.h"
#include "ops/evaluate.h"
#include "ops/half.h"
#include "ops/quant/codes.h"
#include "ops/tensor/sequences.h"

/* Larger constant results are left to the ranks, which each compute their own tile at load. */
enum { MAX_FOLDED_ELEMENTS = 256 };

/* Of expansions within expansions, regions included. */
enum { MAX_BUILD_DEPTH = 8 * MAX_NESTING };

#define ESCAPE(b, ...) ctx_escape((b)->cx, REFUSE((b)->cx, (b)->origin->loc, __VA_ARGS__))

static void must(Builder *b, Status status) {
    if (status != STATUS_OK) ctx_escape(b->cx, status);
}

Builder builder_before(Module *m, Node *n) {
    return (Builder){m->cx, m, n->parent, n, n->origin, n->mesh, n->fork};
}

static Evaluator *evaluator_of(Builder *b) {
    if (!b->evaluator) b->evaluator = evaluator_new(b->module);
    return b->evaluator;
}

static Node *new_node(Builder *b, const OpDef *op, Values in, Attrs attrs, int n_out) {
    if (b->module->n_nodes > 4 * MAX_NODES)
        ESCAPE(b, "the program grows past the limit of %d ops", MAX_NODES);
    Node *n = node_new(b->module, op, b->origin, in, attrs, n_out);
    n->opset = OPSET_NEWEST;
    n->mesh = b->mesh;
    n->fork = b->fork;
    return n;
}

static bool is_foldable(const Node *n) {
    if (n->n_in == 0 || !n->op->prepare || (n->op->flags & OP_EFFECT) || node_is(n, &op_transfer) ||
        is_implicit_cast(n) || node_is(n, &op_coded))
        return false;
    for (int i = 0; i < n->n_in; i++) {
        if (!n->in[i]) continue;
        const Tensor *t = value_constant(n->in[i]);
        if (!t || !t->data || n->in[i]->layout) return false;
    }
    for (int i = 0; i < n->n_out; i++)
        if (type_elements(&n->out[i]->type) > MAX_FOLDED_ELEMENTS) return false;
    return true;
}

/* An op that fails on its constants stays, and fails the run only if it is reached. */
static bool fold(Builder *b, const Node *n, Value **out) {
    for (int i = 0; i < n->n_out; i++) {
        const Tensor *t = build_peek(b, n->out[i]);
        if (!t) return false;
        out[i] = build_tensor(b, t);
    }
    return true;
}

static void add_core(Builder *b, Node *n, Value **out) {
    if (!n->op->infer) ESCAPE(b, "%s cannot be used here", n->op->name);
    if (build_on_codes(b, n, out)) return;
    Type one, *types = n->n_out == 1 ? &one : NEW_ARRAY(&b->cx->scratch, Type, n->n_out);
    for (int i = 0; i < n->n_out; i++) types[i] = n->out[i]->type;
    must(b, n->op->infer(b->cx, n, types));
    for (int i = 0; i < n->n_out; i++) {
        if (!type_is_static(&types[i]))
            ESCAPE(b, "its result %s has no static shape of at most 2^48 elements",
                   type_text(&b->cx->scratch, &types[i]));
        n->out[i]->type = types[i];
    }
    n->opset = OPSET_NEWEST;
    if (build_in_f32(b, n, out) || (is_foldable(n) && fold(b, n, out))) return;
    node_insert(b->region, b->before, n);
    for (int i = 0; i < n->n_out; i++) out[i] = n->out[i];
}

/* `n` is in no region, and has the builder's origin. */
static void settle(Builder *b, Node *n, Value **out) {
    if (b->depth > MAX_BUILD_DEPTH) ESCAPE(b, "is nested too deeply");
    for (int i = 0; i < n->n_out; i++) out[i] = NULL;
    if (b->defers) {
        settle_or_defer(b, n, out, settle);
        return;
    }
    must(b, check_tensor_operands(b->cx, n));
    if (n->op->expand) {
        evaluator_of(b);
        Builder inner = *b;
        inner.depth++;
        must(b, n->op->expand(&inner, n, out));
        if (!n->op->infer || out[0]) return;
    }
    add_core(b, n, out);
}

void build_many(Builder *b, const OpDef *op, Values in, Attrs attrs, const Type *declared,
                int n_out, Value **out) {
    Node *n = new_node(b, op, in, attrs, n_out);
    must(b, verify_signature(b->cx, n));
    for (int i = 0; declared && i < n_out; i++) n->out[i]->type = declared[i];
    settle(b, n, out);
}

Value *build_typed(Builder *b, const OpDef *op, Values in, Attrs attrs, const Type *type) {
    Value *out = NULL;
    build_many(b, op, in, attrs, type, 1, &out);
    return out;
}

Value *build(Builder *b, const OpDef *op, Values in, Attrs attrs) {
    return build_typed(b, op, in, attrs, NULL);
}

Value *build_cast(Builder *b, Value *x, DType to) {
    if (x->type.dtype == to) return x;
    bool implicit = dtype_is_half(to) && b->module->form < FORM_TYPED;
    return build(b, implicit ? &op_implicit_cast : &op_Cast, VALUES(x), ATTRS(INT_ATTR("to", to)));
}

Value *build_transfer(Builder *b, Value *x, const Layout *to) {
    Value *moved = build1(b, &op_transfer, value_unrounded(x));
    moved->def->mesh = to->mesh;
    moved->layout = to;
    return build_cast(b, moved, x->type.dtype);
}

const Tensor *build_peek(Builder *b, Value *v) {
    const Tensor *t = value_constant(v);
    if (t && t->data) return t;
    if (evaluator_dependence(evaluator_of(b), v) != DEPENDS_ON_CONSTANTS) return NULL;
    return evaluate(b->evaluator, v, &t) == STATUS_OK ? t : NULL;
}

const Tensor *build_require(Builder *b, Value *v, const char *what) {
    v = value_unrounded(v);
    const Tensor *t = value_constant(v);
    if (t && t->data) return t;
    const Dependence dependence = evaluator_dependence(evaluator_of(b), v);
    if (b->deferral && dependence > DEPENDS_ON_INPUTS) {
        b->deferral->is_blocked = true;
        b->deferral->wanted = what;
        ESCAPE(b, "%s decides a shape, but depends on computed data", what);
    }
    if (dependence == DEPENDS_ON_DATA)
        ESCAPE(b,
               "%s decides a shape, but depends on computed data, and the graph cannot be cut "
               "here: not in a `while`, nor with gradients, carried state, tiles or batches",
               what);
    if (evaluate(b->evaluator, v, &t) != STATUS_OK)
        ESCAPE(b, "%s decides a shape: %s", what, b->cx->message);
    return t;
}

/* Gives `v` what the source said of `declared`. A value older than `first_new_id` belongs to
 * another op, so a layout then takes a transfer. */
static Value *adopt(Builder *b, Value *v, const Value *declared, int first_new_id) {
    Arena *scratch = &b->cx->scratch;
    if (value_is_deferred(b, v)) {
        if (v->id < first_new_id) return v;
        if (declared->type.dtype) v->type = declared->type;
        if (declared->layout) v->layout = declared->layout;
        if (declared->name) v->name = declared->name;
        return v;
    }
    if (!type_fits(&v->type, &declared->type))
        ESCAPE(b, "its result is %s, but is declared as %s", type_text(scratch, &v->type),
               type_text(scratch, &declared->type));
    if (declared->layout) {
        must(b, layout_check(b->cx, b->origin->loc, declared->layout, &v->type));
        const Value *own = value_unrounded(v);
        if (own->id < first_new_id || (own->layout && own->layout != declared->layout)) {
            v = build_transfer(b, v, declared->layout);
            if (b->mesh) value_unrounded(v)->def->mesh = b->mesh;
        }
        value_unrounded(v)->layout = declared->layout;
    }
    Value *forms[] = {v, value_unrounded(v)};
    for (int i = 0; declared->name && i < COUNT_OF(forms); i++)
        if (forms[i]->id >= first_new_id || !forms[i]->name) forms[i]->name = declared->name;
    return v;
}

static void inline_node(const Builder *outer, const Node *source) {
    Builder b = *outer;
    b.origin = source->origin;
    if (source->mesh) b.mesh = source->mesh;
    if (source->fork) b.fork = source->fork;
    b.stores_state = false;
    for (int i = 0; i < source->n_out; i++) b.stores_state |= source->out[i]->is_state;
    int first_new_id = b.module->n_values;
    Node *n = new_node(&b, source->op, node_inputs(source), node_attrs(source), source->n_out);
    n->opset = source->opset;
    n->regions = source->regions;
    for (int i = 0; i < n->n_in; i++) n->in[i] = cloner_get(b.scope, n->in[i]);
    for (int i = 0; i < n->n_out; i++) n->out[i]->type = source->out[i]->type;
    for (int i = 0; n->n_regions && i < n->n_out; i++) n->out[i]->layout = source->out[i]->layout;
    Value **out = NEW_ARRAY(&b.cx->scratch, Value *, n->n_out + 1);
    settle(&b, n, out);
    for (int i = 0; i < n->n_out; i++) {
        if (!out[i]) ESCAPE(&b, "its result number %d is not supported", i + 1);
        cloner_map(b.scope, source->out[i], adopt(&b, out[i], source->out[i], first_new_id));
    }
}

void build_inline(Builder *b, const Region *source, Values args, Value **results) {
    if (args.n != source->args.n)
        ESCAPE(b, "its body takes %d values, but gets %d", source->args.n, args.n);
    evaluator_of(b);
    if (!b->scope) {
        b->scope = NEW(&b->cx->scratch, Cloner);
        *b->scope = (Cloner){.module = b->module, .arena = &b->cx->scratch};
    }
    for (int i = 0; i < args.n; i++) cloner_map(b->scope, source->args.at[i], args.at[i]);
    EACH_NODE(n, source) inline_node(b, n);
    for (int i = 0; i < source->results.n; i++)
        results[i] = cloner_get(b->scope, source->results.at[i]);
}

static Value *checked_condition(Builder *b, Value *condition) {
    if (condition->type.dtype != DTYPE_BOOL || type_elements(&condition->type) != 1)
        ESCAPE(b, "its condition is %s, but must be one bool",
               type_text(&b->cx->scratch, &condition->type));
    return condition;
}

static Builder builder_inside(Builder *b, Region *r) {
    evaluator_of(b);
    Builder inner = *b;
    inner.region = r;
    inner.before = NULL;
    inner.defers = false;
    inner.depth++;
    return inner;
}

Builder build_while(Builder *b, Value *condition, Values first) {
    Node *loop = new_node(b, &op_while, first, NO_ATTRS, first.n);
    for (int i = 0; i < first.n; i++)
        loop->in[i] = build_widened(b, check_not_coded(b, check_tensor(b, first.at[i])));
    node_insert_operand(b->module, loop, 0, checked_condition(b, condition));
    node_insert(b->region, b->before, loop);
    Builder body = builder_inside(b, loop->regions[0]);
    body.trips = COPY_ARRAY(&b->cx->scratch, Trips, &(Trips){.outer = b->trips}, 1);
    body.carried = NEW_ARRAY(&b->cx->scratch, Value *, first.n + 1);
    for (int i = 0; i < first.n; i++) {
        loop->out[i]->type = loop->in[1 + i]->type;
        Value *arg = region_add_arg(b->module, body.region, &loop->out[i]->type, NULL);
        body.carried[i] = build_cast(&body, arg, first.at[i]->type.dtype);
    }
    return body;
}

Builder builder_around(const Builder *body) {
    Builder outside = *body;
    outside.before = body->region->owner;
    outside.region = outside.before->parent;
    return outside;
}

void build_while_end(Builder *body, Value *again, Values next, Value **results) {
    const Node *loop = body->region->owner;
    Arena *scratch = &body->cx->scratch;
    if (next.n != loop->n_out)
        ESCAPE(body, "carries %d values, but yields %d", loop->n_out, next.n);
    PUSH(body->module->arena, &body->region->results, checked_condition(body, again));
    Builder after = builder_around(body);
    after.before = loop->next;
    for (int i = 0; i < next.n; i++) {
        const Type *type = &body->carried[i]->type;
        if (!same_type(&next.at[i]->type, type))
            ESCAPE(body, "carried value %d changes from %s to %s; a loop must keep its types",
                   i + 1, type_text(scratch, type), type_text(scratch, &next.at[i]->type));
        Value *yielded = build_widened(body, check_tensor(body, next.at[i]));
        PUSH(body->module->arena, &body->region->results, yielded);
        results[i] = build_cast(&after, loop->out[i], type->dtype);
    }
}

typedef struct {
    Builder *builder;
    Node *node;
    const Region *sources[2];
} Branches;

/* Gives a branch that yields `absent` zeros of the type that the other branch yields. */
static void fill_absent(const Branches *job, int r, int index) {
    if (!node_is(job->sources[r]->results.at[index]->def, &op_absent)) return;
    Builder branch = builder_inside(job->builder, job->node->regions[r]);
    const Type *type = &job->node->regions[!r]->results.at[index]->type;
    Value *zero = build_scalar(&branch, type->dtype, 0);
    branch.region->results.at[index] =
        build_typed(&branch, &op_expand, VALUES(zero), NO_ATTRS, type);
}

static Status build_branches(Ctx *cx, void *argument) {
    const Branches *job = argument;
    Node *n = job->node;
    Value **yielded = NEW_ARRAY(&cx->scratch, Value *, n->n_out);
    for (int r = 0; r < 2; r++) {
        Builder branch = builder_inside(job->builder, n->regions[r]);
        build_inline(&branch, job->sources[r], NO_VALUES, yielded);
        for (int i = 0; i < n->n_out; i++)
            PUSH(branch.module->arena, &n->regions[r]->results,
                 check_not_coded(&branch, check_tensor(&branch, yielded[i])));
    }
    for (int i = 0; i < n->n_out; i++) {
        for (int r = 0; r < 2; r++) fill_absent(job, r, i);
        const Type *first = &n->regions[0]->results.at[i]->type;
        const Type *second = &n->regions[1]->results.at[i]->type;
        if (!same_type(first, second))
            return REFUSE_NODE(cx, n, "result %d is %s in one branch and %s in the other", i + 1,
                               type_text(&cx->scratch, first), type_text(&cx->scratch, second));
        n->out[i]->type = *first;
    }
    return STATUS_OK;
}

/* A 16-bit result that either branch computes leaves the `if` in f32. */
static Value *unrounded_result(Builder *b, Node *n, int index) {
    Value **yields[] = {&n->regions[0]->results.at[index], &n->regions[1]->results.at[index]};
    Value *result = n->out[index];
    if (!is_implicit_cast((*yields[0])->def) && !is_implicit_cast((*yields[1])->def)) return result;
    for (int r = 0; r < 2; r++) {
        Builder branch = builder_inside(b, n->regions[r]);
        *yields[r] = build_widened(&branch, *yields[r]);
    }
    DType declared = result->type.dtype;
    result->type.dtype = DTYPE_F32;
    return build_cast(b, result, declared);
}

void build_if(Builder *b, Value *condition, const Region *then, const Region *otherwise,
              Value **results) {
    if (then->results.n != otherwise->results.n)
        ESCAPE(b, "one branch yields %d values and the other %d", then->results.n,
               otherwise->results.n);
    const Tensor *known = build_peek(b, checked_condition(b, condition));
    if (!known) {
        Node *n = new_node(b, &op_if, VALUES(condition), NO_ATTRS, then->results.n);
        Status status = ctx_guard(b->cx, build_branches, &(Branches){b, n, {then, otherwise}});
        if (status == STATUS_OK) {
            node_insert(b->region, b->before, n);
            for (int i = 0; i < n->n_out; i++) results[i] = unrounded_result(b, n, i);
            return;
        }
        /* Exporters guard ops that suit only some shapes this way. A hand-written `if` has the
         * same types in both branches, or is wrong. */
        bool from_onnx = b->origin->loc.op && same_text(b->origin->loc.op, "If");
        bool can_be_known =
            b->deferral || evaluator_dependence(b->evaluator, condition) != DEPENDS_ON_DATA;
        if (status != STATUS_REFUSED || !can_be_known ||
            !(from_onnx || (b->deferral && b->deferral->is_blocked)))
            ctx_escape(b->cx, status);
        known = build_require(b, condition, "the condition");
    }
    build_inline(b, tensor_int(known, 0) ? then : otherwise, NO_VALUES, results);
}
