/* Loops whose number of trips is a constant. */
#pragma once

#include "ir/ir.h"

/* Of a typed `while`; -1 unless it adds a constant to a counter that starts as
 * one, and compares that with a third. `for`, Scan and a Loop with a constant count have that form.
 */
int64_t counted_trips(const Node *loop);

/* Makes a counted loop start after `skipped` of its trips, and count `factor` of them at once. That
 * must divide the rest. Returns false, and changes nothing, unless the counter is a scalar. */
bool merge_trips(Module *m, Node *loop, int64_t skipped, int64_t factor);
