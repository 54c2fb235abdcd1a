/* The list of all ops. Each is a constant, op_NAME, so the C compiler checks every use of a name.
 */
#pragma once

#include "ir/op.h"

/* Defines an op, which also needs its entry in ops.def. */
#define DEFINE_OP(id, ...) const OpDef op_##id = {.name = #id, __VA_ARGS__}

/* ONNX Runtime's own ops. Some share a name with one of ONNX's, so each is op_ms_NAME in C and
 * OP(ms_NAME) in ops.def, and has its domain before its name in a program's text. */
#define CONTRIB_DOMAIN "com.microsoft"
#define DEFINE_CONTRIB_OP(id, ...)                                                                 \
    const OpDef op_ms_##id = {.name = CONTRIB_DOMAIN "." #id, __VA_ARGS__}

/* Classical machine learning, in the same way: op_ml_NAME and OP(ml_NAME). */
#define ML_DOMAIN "ai.onnx.ml"
#define DEFINE_ML_OP(id, ...) const OpDef op_ml_##id = {.name = ML_DOMAIN "." #id, __VA_ARGS__}

#define OP(id) extern const OpDef op_##id;
#include "ops/ops.def"
#undef OP

/* For the readers, which find ops by their names. */
const OpList *all_ops(void);
