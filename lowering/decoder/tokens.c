/* Follows the tokens through a traced graph by the ops' sharding rules: an op that can be split
 * along them works on each alone. Then the ops that take their shape from their type get it from
 * their operands instead. */
#include "lowering/decoder/trace.h"
#include "lowering/shard/sharding.h"

#define MIXES_TOKENS "a token's result may depend on other tokens, or on their number"

enum { BIAS_OPERAND = 3 };

typedef struct {
    Tracer *tracer;
    Module *module;
    Split *places; /* By value id: where its tokens lie. Whole if it has none. */
    Factors rule;
    Site site;
    Value *ids; /* The decoder's argument; NULL where the tokens are an encoder's. */
} Tokens;

static bool has_tokens(const Tokens *x, const Value *v) {
    return v && x->places[v->id].kind == SPLIT_AXIS;
}

static bool counts_tokens(int64_t length) { return length && length % MANY_TOKENS == 0; }

/* For a value that has a token at each index of an axis. */
static Split plain_place(const Value *v) {
    for (int axis = 0; axis < v->type.rank; axis++)
        if (v->type.dims[axis] == MANY_TOKENS)
            return (Split){.kind = SPLIT_AXIS, .axis = axis, .outer = 1, .inner = 1};
    return (Split){.kind = SPLIT_WHOLE};
}

static bool same_place(Split a, Split b) {
    return a.kind == b.kind && (a.kind == SPLIT_WHOLE ||
                                (a.axis == b.axis && a.outer == b.outer && a.inner == b.inner));
}

static void set_place(Tokens *x, const Value *v, Split place) {
    for (int axis = 0; axis < v->type.rank; axis++) {
        const int64_t length = v->type.dims[axis], beside = place.outer * place.inner;
        trace_require(x->tracer,
                      place.kind == SPLIT_AXIS && place.axis == axis
                          ? length == beside * MANY_TOKENS && !counts_tokens(beside)
                          : !counts_tokens(length),
                      MIXES_TOKENS);
    }
    x->places[v->id] = place;
}

static void follow_rule(Tokens *x, const Node *n, int first) {
    Factors *rule = &x->rule;
    load_rule(rule, n);
    const FactorSplit work = split_of_work(rule, n, INPUT_PORT(first), x->places[n->in[first]->id]);
    bool is_free = work.factor >= 0 && rule->kinds[work.factor] == FACTOR_FREE;
    for (int i = 0; is_free && i < n->n_in; i++)
        is_free = !n->in[i] ||
                  same_place(x->places[n->in[i]->id], split_of_port(rule, INPUT_PORT(i), work));
    trace_require(x->tracer, is_free, MIXES_TOKENS);
    for (int i = 0; i < n->n_out; i++)
        set_place(x, n->out[i], split_of_port(rule, RESULT_PORT(i), work));
}

static void follow_tokens(Tokens *x, const Node *n) {
    x->tracer->node = n;
    trace_require(x->tracer, !n->n_regions && !node_has(n, OP_EFFECT), MIXES_TOKENS);
    int first = 0;
    while (first < n->n_in && !has_tokens(x, n->in[first])) first++;
    if (NODE_IS_ANY(n, &op_positions, &op_causal_attention, &op_cross_attention)) {
        for (int i = 0; i < n->n_in; i++)
            trace_require(x->tracer,
                          i == BIAS_OPERAND
                              ? !has_tokens(x, n->in[i])
                              : same_place(x->places[n->in[i]->id], plain_place(n->out[0])),
                          MIXES_TOKENS);
        set_place(x, n->out[0], plain_place(n->out[0]));
    } else if (first < n->n_in) {
        follow_rule(x, n, first);
    } else {
        for (int i = 0; i < n->n_out; i++)
            set_place(x, n->out[i],
                      node_is(n, &op_expand) ? plain_place(n->out[i]) : (Split){SPLIT_WHOLE});
    }
}

/* ---- The longest sequence */

/* Whether `v` is the positions plus a constant. */
static bool is_position(const Value *v, int64_t *offset) {
    for (*offset = 0; v->def && !node_is(v->def, &op_positions); v = v->def->in[0]) {
        const Node *n = v->def;
        const Tensor *term = node_is(n, &op_Add) ? value_constant(n->in[1]) : NULL;
        if (!dtype_is_int(v->type.dtype)) return false;
        if (term && term->data && type_elements(&term->type) == 1 && tensor_int(term, 0) >= 0 &&
            tensor_int(term, 0) < MANY_TOKENS)
            *offset += tensor_int(term, 0);
        else if (!node_has(n, OP_VIEW) && !node_is(n, &op_Cast))
            return false;
    }
    return v->def != NULL;
}

static void keep_within_table(Tokens *x, const Node *n) {
    int64_t offset;
    if (!node_is(n, &op_Gather) || !is_position(n->in[1], &offset)) return;
    const int64_t rows = n->in[0]->type.dims[node_int(n, "axis", 0)];
    if (rows > offset) limit_length(x->tracer, rows - offset);
}

/* ---- Any number of tokens */

static Value *add_op(Tokens *x, const OpDef *op, Values in, Attrs attrs) {
    Node *n = add_node(x->module, x->site, op, in, attrs, 1);
    n->opset = OPSET_NEWEST;
    return n->out[0];
}

static Value *add_ints(Tokens *x, Ints list) {
    return add_op(x, &op_Constant, NO_VALUES, ATTRS(INTS_ATTR("value_ints", list.at, list.n)));
}

static Value *add_concat(Tokens *x, Values parts) {
    return add_op(x, &op_Concat, parts, ATTRS(INT_ATTR("axis", 0)));
}

/* The shape of a typed value, with `length` for the axis of its tokens. */
static Value *add_shape_with(Tokens *x, const Value *like, int64_t length) {
    Type shape = like->type;
    shape.dims[x->places[like->id].axis] = length;
    return add_ints(x, DIMS_OF(&shape));
}

static Value *add_reshape_like(Tokens *x, Value *v, const Value *like) {
    return add_op(x, &op_Reshape, VALUES(v, add_shape_with(x, like, -1)), NO_ATTRS);
}

/* As [batch, seq, dims...]. */
static Value *add_by_sequence(Tokens *x, Value *v, Ints dims) {
    Value *sequences = add_op(x, &op_Shape, VALUES(x->ids), NO_ATTRS);
    return add_op(x, &op_Reshape, VALUES(v, add_concat(x, VALUES(sequences, add_ints(x, dims)))),
                  NO_ATTRS);
}

static Value *add_expand(Tokens *x, const Node *n) {
    const Type *type = &n->out[0]->type;
    const int axis = x->places[n->out[0]->id].axis;
    Value *shape = add_shape_with(x, n->out[0], 1);
    if (!has_tokens(x, n->in[0])) {
        trace_require(x->tracer, x->ids != NULL, MIXES_TOKENS);
        Value *count = add_op(x, &op_Size, VALUES(x->ids), NO_ATTRS);
        count = add_op(x, &op_Unsqueeze, VALUES(count, add_ints(x, INTS(0))), NO_ATTRS);
        shape = add_concat(
            x, VALUES(add_ints(x, (Ints){type->dims, axis}), count,
                      add_ints(x, (Ints){type->dims + axis + 1, type->rank - axis - 1})));
    }
    return add_op(x, &op_Expand, VALUES(n->in[0], shape), NO_ATTRS);
}

static Value *add_slice(Tokens *x, const Node *n) {
    const Type *type = &n->out[0]->type;
    const Ints starts = node_ints(n, "starts"), steps = node_ints(n, "steps");
    const int own = x->places[n->out[0]->id].axis;
    trace_require(x->tracer, type->dims[own] == n->in[0]->type.dims[own] && steps.at[own] == 1,
                  MIXES_TOKENS);
    int64_t ends[MAX_RANK];
    for (int axis = 0; axis < type->rank; axis++) {
        ends[axis] = starts.at[axis] + type->dims[axis] * steps.at[axis];
        if (ends[axis] < 0) ends[axis] = INT64_MIN;
    }
    ends[own] = INT64_MAX;
    return add_op(x, &op_Slice,
                  VALUES(n->in[0], add_ints(x, starts), add_ints(x, (Ints){ends, type->rank}), NULL,
                         add_ints(x, steps)),
                  NO_ATTRS);
}

static Value *add_attention(Tokens *x, const Node *n) {
    Value **in = COPY_ARRAY(x->tracer->arena, Value *, n->in, n->n_in);
    for (int i = 0; i < n->n_in && i < BIAS_OPERAND; i++)
        in[i] = add_by_sequence(x, in[i], (Ints){in[i]->type.dims + 2, 2});
    return add_reshape_like(x, add_op(x, n->op, (Values){in, n->n_in}, node_attrs(n)), n->out[0]);
}

/* NULL if the op finds its result's shape itself. */
static Value *add_for_any_count(Tokens *x, const Node *n) {
    if (node_is(n, &op_reshape)) return add_reshape_like(x, n->in[0], n->out[0]);
    if (node_is(n, &op_expand)) return add_expand(x, n);
    if (node_is(n, &op_slice)) return add_slice(x, n);
    if (NODE_IS_ANY(n, &op_causal_attention, &op_cross_attention)) return add_attention(x, n);
    if (!node_is(n, &op_positions)) return NULL;
    return add_reshape_like(x, add_op(x, n->op, VALUES(x->ids), NO_ATTRS), n->out[0]);
}

static void replace_argument(Tokens *x, Region *body) {
    Module *m = x->module;
    Value *typed = body->args.at[0];
    const Type sequences = {.dtype = DTYPE_I64,
                            .rank = 2,
                            .dims = {module_symbol_dim(m, "batch"), module_symbol_dim(m, "seq")}};
    body->args.n = 0;
    x->ids = region_add_arg(m, body, &sequences, IDS_INPUT);
    typed->name = NULL;
    value_replace(typed, add_reshape_like(x, x->ids, typed));
}

static Value *add_logits(Tokens *x, Value *logits) {
    const Type *type = &logits->type;
    const Split place = x->places[logits->id];
    trace_require(x->tracer,
                  has_tokens(x, logits) && type->dtype == DTYPE_F32 &&
                      place.axis < type->rank - 1 &&
                      type_elements(type) == MANY_TOKENS * type->dims[type->rank - 1],
                  "its logits are not one row of floats for each token");
    return add_by_sequence(x, logits, INTS(type->dims[type->rank - 1]));
}

static void free_count(Tracer *t, Module *m, bool is_decoder) {
    Region *body = main_body(m);
    Tokens x = {.tracer = t,
                .module = m,
                .places = NEW_ARRAY(t->arena, Split, m->n_values),
                .rule = {.arena = t->arena},
                .site = {.region = body, .before = body->first, .origin = t->folder.origin}};
    set_place(&x, body->args.at[0], plain_place(body->args.at[0]));
    NodeVec on_tokens = {0};
    EACH_NODE(n, body) {
        follow_tokens(&x, n);
        keep_within_table(&x, n);
        if (n->n_out && has_tokens(&x, n->out[0])) PUSH(t->arena, &on_tokens, n);
    }
    if (is_decoder) replace_argument(&x, body);
    for (int i = 0; i < on_tokens.n; i++) {
        Node *n = on_tokens.at[i];
        t->node = x.site.before = n;
        x.site.origin = n->origin;
        Value *general = add_for_any_count(&x, n);
        if (general) value_replace(n->out[0], general);
    }
    x.site.before = NULL;
    if (is_decoder) body->results.at[0] = add_logits(&x, body->results.at[0]);
    for (int i = 0; i < on_tokens.n; i++)
        for (int k = 0; k < on_tokens.at[i]->n_out; k++) {
            Value *v = on_tokens.at[i]->out[k];
            v->type.dims[x.places[v->id].axis] = DIM_UNKNOWN;
        }
    module_resolve(m);
}

void free_token_count(Tracer *t) { free_count(t, t->builder.module, true); }

static void count_as_tokens(Type *type) {
    for (int axis = 0; axis < type->rank; axis++)
        if (type->dims[axis] % MANY_ENCODED == 0)
            type->dims[axis] = type->dims[axis] / MANY_ENCODED * MANY_TOKENS;
}

void free_encoded_length(Tracer *t, Module *m) {
    Type *states = &main_body(m)->args.at[0]->type;
    count_as_tokens(states);
    EACH_NODE(n, main_body(m))
        for (int i = 0; i < n->n_out; i++) count_as_tokens(&n->out[i]->type);
    free_count(t, m, false);
    states->dims[1] = DIM_UNKNOWN;
}
