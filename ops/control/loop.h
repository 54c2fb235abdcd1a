/* Loops of a known length that carry a state and stack one row per step: Scan, recurrent layers. */
#pragma once

#include "ops/shape.h"

enum { MAX_UNROLLED_STEPS = 1 << 14 };

typedef struct {
    int64_t count;
    Values first; /* The state before the first step. */
    int n_stacked;
    /* Builds step `index`, an i64 scalar, with which build_gather reads a row of an input. Fills
     * `results` with the next state, then the rows. It is called any number of times. */
    void (*step)(Builder *b, const void *user, Value *index, Values state, Value **results);
    const void *user;
} Steps;

/* Fills `results` with the last state, then the stacks, each [count, ...]. A few steps are written
 * out, and so are steps whose shapes differ. Others become `while` loops. */
void build_steps(Builder *b, const Steps *steps, Value **results);

/* The same, always written out. `goes_on` is asked before each step, and may end the loop before
 * `count`, though not before the first step if rows are stacked. It may be NULL. */
void build_unrolled(Builder *b, const Steps *steps, bool (*goes_on)(Builder *b, Values state),
                    Value **results);

typedef void (*BuildSteps)(Builder *b, const Steps *steps, Value **results);

/* Calls `attempt`. If that is refused, takes back what it built and returns false. */
bool build_attempt(Builder *b, BuildSteps attempt, const Steps *steps, Value **results);

/* An attempt at `rolled`. If the loop slices at its counter, `written_out` is tried in its place:
 * there a slice may be shorter in the last step, as ONNX allows. */
bool build_loop_attempt(Builder *b, BuildSteps rolled, BuildSteps written_out, const Steps *steps,
                        Value **results);
