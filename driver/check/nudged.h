/* Tells rounding from a fault in a model that quantises its own activations.
 *
 * A change in a value's last bit can move it to the next of 255 steps, and later layers magnify
 * that. How far is measured on one rank, between a run in which the values near a tie round up and
 * one in which they round down. */
#pragma once

#include "driver/check/check.h"

bool quantises_to_bytes(const Module *lowered);

/* On rank 0. If that explains every output that differs, marks their verdicts and sets `*all`. */
Status judge_by_nudged_runs(Ctx *cx, Check *c, bool *all);
