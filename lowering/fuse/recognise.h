/* What the patterns of the pass `recognise` share. */
#pragma once

#include "ops/build.h"

typedef struct {
    Module *module;
    IntVec uses;     /* By value id. Values past its end are new, and count as shared. */
    Node *root;      /* The node that a pattern is to end in. */
    Builder builder; /* Before the root. */
} Matcher;

int match_uses(const Matcher *m, const Value *v);

/* The node that defines `v`, if it may become part of one op with the root, and is an `op`; NULL
 * stands for any. All of these take NULL for `v`, and then match nothing. */
Node *match_node(const Matcher *m, const Value *v, const OpDef *op);

/* The same, if nothing else uses `v`. */
Node *match_sole(const Matcher *m, const Value *v, const OpDef *op);

/* Whether `v` is a constant of one element, and which. */
bool match_scalar(const Value *v, double *scalar);

/* If `n` multiplies or divides a value by a scalar: that value. Multiplies `*factor` by it. */
Value *match_scaled(const Node *n, double *factor);

/* A pattern builds and returns what replaces the root's result, or builds nothing and returns
 * NULL. */
Value *recognise_attention(Matcher *m);
Value *recognise_integer(Matcher *m);
Value *recognise_rows(Matcher *m);
