/* Putting ops off until a run has told the values that their shapes depend on.
 *
 * An op that asks build_require for computed data is *blocked*. The builder then moves it, untyped,
 * to a region of its own, and so every op that uses its results. The others are typed as usual.
 * lowering/canonical/cut.h makes two programs of the two regions. */
#pragma once

#include "ops/build.h"

struct Deferral {
    Region later;
    bool is_blocked; /* The refusal under way is only for want of a value. */
    /* The operand that was last wanted, and the op that was first put off for one. */
    const char *wanted, *first_wanted;
    const Origin *first;
};

static inline bool value_is_deferred(const Builder *b, const Value *v) {
    return b->deferral && v && value_region(v) == &b->deferral->later;
}

/* Its op only says how its operands are to be understood, so it is they that cross a cut. */
static inline bool value_is_wrapped(const Value *v) {
    return NODE_IS_ANY(v->def, &op_implicit_cast, &op_coded, &op_sequence, &op_Optional);
}

/* For the `expand` of `n`. If `n` itself could be put off, then so can each op that the result
 * builds or inlines. So the values that it gives may have no type yet, and are only for handing on:
 * to `build` with that builder, or as results of `n`. */
static inline Builder builder_deferring(const Builder *b, const Node *n) {
    Builder deferring = *b;
    deferring.defers = b->deferrable == n;
    return deferring;
}

static inline Node *last_built(const Builder *b) {
    return b->before ? b->before->prev : b->region->last;
}

/* Puts off `n`, which is in no region and may borrow its regions from the source. */
void defer_node(Builder *b, Node *n, Value **out);

/* For a builder that defers: calls `settle`, or puts `n` off. */
void settle_or_defer(Builder *b, Node *n, Value **out,
                     void (*settle)(Builder *b, Node *n, Value **out));

/* Runs `body`. If that is refused, takes back the nodes that it has built. */
Status build_guarded(Builder *b, Status (*body)(Ctx *, void *), void *argument);
