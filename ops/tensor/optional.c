/* The ops on optional values. ops/tensor/sequences.h says what such a value is. */
#include "ops/compose.h"
#include "ops/tensor/sequences.h"

static Status infer_empty(Ctx *cx, const Node *n, Type *out) {
    REQUIRE(cx, n, !node_input(n, 0), "has a value, so it must be replaced by that");
    *out = (Type){.dtype = DTYPE_BOOL, .rank = 1};
    return STATUS_OK;
}

/* An empty one stays. */
static Status expand_optional(Builder *b, const Node *n, Value **out) {
    if (node_input(n, 0)) out[0] = build1(b, &op_Identity, n->in[0]);
    return STATUS_OK;
}

static bool has_element(const Node *n) {
    return node_input(n, 0) && !value_is_empty_optional(n->in[0]);
}

static Status expand_has_element(Builder *b, const Node *n, Value **out) {
    out[0] = build_int_scalar(b, DTYPE_BOOL, has_element(n));
    return STATUS_OK;
}

static Status expand_get_element(Builder *b, const Node *n, Value **out) {
    REQUIRE(b->cx, n, has_element(n), "its optional is empty");
    out[0] = build1(b, &op_Identity, n->in[0]);
    return STATUS_OK;
}

DEFINE_OP(Optional, .since = 15, .max_in = 1, .expand = expand_optional, .infer = infer_empty);
DEFINE_OP(OptionalHasElement, .since = 15, .max_in = 1, .expand = expand_has_element);
DEFINE_OP(OptionalGetElement, .since = 15, .min_in = 1, .max_in = 1, .expand = expand_get_element);
