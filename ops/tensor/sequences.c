#include "ops/tensor/sequences.h"

#include "ops/compose.h"
#include "ops/defer.h"

enum { MAX_SEQUENCE_LENGTH = 1 << 16 };

/* NULL for a tensor. */
static const char *other_kind(const Value *v) {
    return value_is_sequence(v)         ? "a sequence"
           : value_is_empty_optional(v) ? "an empty optional"
                                        : NULL;
}

Status check_tensor_operands(Ctx *cx, const Node *n) {
    for (int i = 0; i < n->n_in; i++) {
        if (!other_kind(n->in[i]) ||
            NODE_IS_ANY(n, &op_Loop, &op_loop_rest, &op_Identity, &op_Optional,
                        &op_OptionalGetElement, &op_OptionalHasElement))
            continue;
        const bool takes_sequence =
            node_is(n, &op_SequenceMap) ||
            (i == 0 && NODE_IS_ANY(n, &op_SequenceAt, &op_SequenceInsert, &op_SequenceErase,
                                   &op_SequenceLength, &op_ConcatFromSequence));
        REQUIRE(cx, n, takes_sequence && value_is_sequence(n->in[i]),
                "input %d is %s, but must be a %s", i, other_kind(n->in[i]),
                takes_sequence ? "sequence" : "tensor");
    }
    return STATUS_OK;
}

Value *check_tensor(Builder *b, Value *v) {
    if (other_kind(v))
        ctx_escape(b->cx, REFUSE(b->cx, node_loc(v->def),
                                 "gives %s, which cannot be an output, or pass through a branch or "
                                 "loop that is decided during the run",
                                 other_kind(v)));
    return v;
}

static Status infer_sequence(Ctx *cx, const Node *n, Type *out) {
    for (int i = 1; i < n->n_in; i++) TRY(check_same_dtype(cx, n, 0, i));
    *out = (Type){.dtype = DTYPE_BOOL, .rank = 1};
    return STATUS_OK;
}

/* The node is added as it is, so that its elements keep their types. */
static Status make_sequence(Builder *b, Values elements, Value **out) {
    Node *n = node_new(b->module, &op_sequence, b->origin, elements, NO_ATTRS, 1);
    TRY(infer_sequence(b->cx, n, &n->out[0]->type));
    node_insert(b->region, b->before, n);
    *out = n->out[0];
    return STATUS_OK;
}

static Status expand_construct(Builder *b, const Node *n, Value **out) {
    return make_sequence(b, node_inputs(n), out);
}

static Status elements_of(Ctx *cx, const Node *n, Values *out) {
    REQUIRE(cx, n, value_is_sequence(n->in[0]), "input 0 is a tensor, but must be a sequence");
    *out = node_inputs(n->in[0]->def);
    return STATUS_OK;
}

/* One from 0 to `last`, which is also the default. It may count from the end. */
static Status require_position(Builder *b, const Node *n, int input, int length, int last,
                               int *out) {
    int64_t at = last;
    TRY(require_int(b, n, "position", input, &at));
    REQUIRE(b->cx, n, at >= -length && at <= last && last >= 0,
            "position %" PRId64 " is out of range for a sequence of %d", at, length);
    *out = (int)(at < 0 ? at + length : at);
    return STATUS_OK;
}

static Status expand_at(Builder *b, const Node *n, Value **out) {
    Values all;
    int at;
    TRY(elements_of(b->cx, n, &all));
    TRY(require_position(b, n, 1, all.n, all.n - 1, &at));
    out[0] = all.at[at];
    return STATUS_OK;
}

static Status expand_insert_or_erase(Builder *b, const Node *n, Value **out) {
    const bool inserts = node_is(n, &op_SequenceInsert);
    Values all;
    int at;
    TRY(elements_of(b->cx, n, &all));
    TRY(require_position(b, n, 1 + inserts, all.n, all.n - !inserts, &at));
    ValueVec changed = {0};
    for (int i = 0; i <= all.n; i++) {
        if (inserts && i == at) PUSH(&b->cx->scratch, &changed, n->in[1]);
        if (i < all.n && (inserts || i != at)) PUSH(&b->cx->scratch, &changed, all.at[i]);
    }
    return make_sequence(b, VALUES_OF(changed), out);
}

static Status expand_length(Builder *b, const Node *n, Value **out) {
    Values all;
    TRY(elements_of(b->cx, n, &all));
    out[0] = build_int_scalar(b, DTYPE_I64, all.n);
    return STATUS_OK;
}

static Status expand_concat(Builder *b, const Node *n, Value **out) {
    const bool stacks = node_int(n, "new_axis", 0);
    Values all;
    int axis;
    TRY(elements_of(b->cx, n, &all));
    REQUIRE(b->cx, n, all.n > 0, "its sequence is empty");
    for (int i = 1; i < all.n; i++)
        REQUIRE(b->cx, n, all.at[i]->type.rank == all.at[0]->type.rank,
                "elements 0 and %d differ in their number of axes", i);
    TRY(node_axis(b->cx, n, 0, all.at[0]->type.rank + stacks, &axis));
    out[0] = stacks ? build_stack(b, all, axis) : build_concat(b, all, axis);
    return STATUS_OK;
}

/* `split` lists the lengths, or is the one length of all pieces but the last. */
static Status expand_split(Builder *b, const Node *n, Value **out) {
    Value *x = n->in[0];
    const Value *split = node_input(n, 1);
    const bool is_listed = split && split->type.rank > 0;
    Ints lengths;
    int axis;
    TRY(node_axis(b->cx, n, 0, x->type.rank, &axis));
    TRY(require_ints(b, n, "split", 1, &lengths));
    const int64_t whole = x->type.dims[axis], each = split && !is_listed ? lengths.at[0] : 1;
    REQUIRE(b->cx, n, each > 0, "split is %" PRId64 ", but must be positive", each);
    const int64_t count = is_listed ? lengths.n : whole / each + (whole % each != 0);
    REQUIRE(b->cx, n, count <= MAX_SEQUENCE_LENGTH, "gives more than %d tensors",
            MAX_SEQUENCE_LENGTH);
    ValueVec pieces = {0};
    int64_t start = 0;
    for (int i = 0; i < count; i++) {
        const int64_t length = is_listed ? lengths.at[i] : min_i64(each, whole - start);
        if (length < 0 || length > whole - start) break;
        Value *piece = build_slice(b, x, axis, start, length);
        if (!split && !node_int(n, "keepdims", 1)) piece = build_squeeze(b, piece, axis);
        PUSH(&b->cx->scratch, &pieces, piece);
        start += length;
    }
    REQUIRE(b->cx, n, pieces.n == count && start == whole,
            "the sizes %s do not add up to axis %d of %s", ints_text(&b->cx->scratch, lengths),
            axis, type_text(&b->cx->scratch, &x->type));
    return make_sequence(b, VALUES_OF(pieces), out);
}

/* The body is written out for each element. Inputs that are tensors are the same in each. */
static Status expand_map(Builder *b, const Node *n, Value **out) {
    Arena *scratch = &b->cx->scratch;
    const Region *body = n->regions[0];
    Values first;
    TRY(elements_of(b->cx, n, &first));
    REQUIRE(b->cx, n, body->results.n >= n->n_out, "its body has %d outputs, but must have %d",
            body->results.n, n->n_out);
    for (int i = 1; i < n->n_in; i++)
        REQUIRE(b->cx, n, !value_is_sequence(n->in[i]) || n->in[i]->def->n_in == first.n,
                "input %d has %d elements, but input 0 has %d", i, n->in[i]->def->n_in, first.n);
    Builder d = builder_deferring(b, n);
    Value **args = NEW_ARRAY(scratch, Value *, n->n_in);
    Value **yielded = NEW_ARRAY(scratch, Value *, body->results.n);
    ValueVec *mapped = NEW_ARRAY(scratch, ValueVec, n->n_out);
    for (int at = 0; at < first.n; at++) {
        for (int i = 0; i < n->n_in; i++)
            args[i] = value_is_sequence(n->in[i]) ? n->in[i]->def->in[at] : n->in[i];
        build_inline(&d, body, (Values){args, n->n_in}, yielded);
        for (int k = 0; k < n->n_out; k++) PUSH(scratch, &mapped[k], yielded[k]);
    }
    for (int k = 0; k < n->n_out; k++)
        out[k] = build(&d, &op_sequence, VALUES_OF(mapped[k]), NO_ATTRS);
    return STATUS_OK;
}

#define POSITION "The position decides a shape"

DEFINE_OP(sequence, .max_in = VARIADIC, .flags = OP_LOWERED, .expand = expand_construct,
          .infer = infer_sequence);
DEFINE_OP(SequenceEmpty, .since = 11, .attrs = "dtype:i", .expand = expand_construct);
DEFINE_OP(SequenceConstruct, .since = 11, .min_in = 1, .max_in = VARIADIC,
          .expand = expand_construct);
DEFINE_OP(SequenceAt, .since = 11, .min_in = 2, .max_in = 2, .limits = POSITION,
          .expand = expand_at);
DEFINE_OP(SequenceInsert, .since = 11, .min_in = 2, .max_in = 3, .limits = POSITION,
          .expand = expand_insert_or_erase);
DEFINE_OP(SequenceErase, .since = 11, .min_in = 1, .max_in = 2, .limits = POSITION,
          .expand = expand_insert_or_erase);
DEFINE_OP(SequenceLength, .since = 11, .min_in = 1, .max_in = 1, .expand = expand_length);
DEFINE_OP(ConcatFromSequence, .since = 11, .min_in = 1, .max_in = 1, .attrs = "axis:i! new_axis:i",
          .expand = expand_concat);
DEFINE_OP(SplitToSequence, .since = 11, .min_in = 1, .max_in = 2, .attrs = "axis:i keepdims:i",
          .limits = "Up to 65,536 tensors", .expand = expand_split);
DEFINE_OP(SequenceMap, .since = 17, .min_in = 1, .max_in = VARIADIC, .max_out = VARIADIC,
          .n_regions = 1, .expand = expand_map);
