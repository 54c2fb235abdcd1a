/* The names that the globs of `place` and `shard` rules see. */
#pragma once

#include "ir/ir.h"

/* Each sets `out`. An op of a mesh program goes by the names of its results. */
void node_names(Arena *a, const Node *n, StringVec *out);
void value_names(Arena *a, const Value *v, StringVec *out);
