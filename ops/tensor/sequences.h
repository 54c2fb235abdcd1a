/* ONNX's sequences of tensors, inside a graph.
 *
 * While a program is typed, a sequence is the result of `sequence`, whose operands are its
 * elements. The ops on it only pass those around, so `sequence` is dead once the program has its
 * types. A loop that carries one is written out, and a position or a length decides a shape. */
#pragma once

#include "ops/build.h"

static inline bool value_is_sequence(const Value *v) { return v && node_is(v->def, &op_sequence); }

/* Refuses a sequence as the operand of an op on tensors. */
Status check_sequence_operands(Ctx *cx, const Node *n);

/* Returns `v`, or leaves by ctx_escape. */
Value *check_not_sequence(Builder *b, Value *v);
