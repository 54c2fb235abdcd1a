/* ONNX's sequences of tensors and its optional values, inside a graph.
 *
 * While a program is typed, a sequence is the result of `sequence`, whose operands are its
 * elements. The ops on it only pass those around, so `sequence` is dead once the program has its
 * types. A loop that carries one is written out, and a position or a length decides a shape.
 *
 * An optional that has a value is that value. An empty one is the result of an `Optional` without
 * an operand, and is passed around as a sequence is. */
#pragma once

#include "ops/build.h"

static inline bool value_is_sequence(const Value *v) { return v && node_is(v->def, &op_sequence); }

static inline bool value_is_empty_optional(const Value *v) {
    return v && node_is(v->def, &op_Optional);
}

/* Refuses either as the operand of an op on tensors. */
Status check_tensor_operands(Ctx *cx, const Node *n);

/* Returns `v`, or leaves by ctx_escape. */
Value *check_tensor(Builder *b, Value *v);
