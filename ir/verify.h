/* Checks that a module is well formed, and keeps the promises of its form. */
#pragma once

#include "ir/ir.h"

/* Counts of inputs and results, and attribute names and kinds, against the node's op. */
Status verify_signature(Ctx *cx, const Node *n);

Status verify_module(const Module *m);
