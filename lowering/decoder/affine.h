/* Affine forms in a tensor's indices and a decoder's lengths, and inequalities between them. */
#pragma once

#include "base/arena.h"

enum { MAX_FIELD_RANK = 6 };

/* Axes count from the last, so that broadcasting renames no index. */
typedef enum {
    VAR_INDEX,                                          /* One for each axis. */
    VAR_INDEX_TIMES_PAST = VAR_INDEX + MAX_FIELD_RANK,  /* Likewise. Flat indices have these. */
    VAR_TOKENS = VAR_INDEX_TIMES_PAST + MAX_FIELD_RANK, /* How many a run adds. */
    VAR_PAST,                                           /* How many the cache has before it. */
    VAR_ENCODED,                                        /* The length of an encoder's output. */
    VAR_MASK,                                           /* An element of the padding mask. */
    N_VARIABLES,
} Variable;

typedef struct {
    int64_t constant, of[N_VARIABLES];
    bool is_unknown; /* It is not affine, or has overflowed. It then equals nothing. */
} Affine;

static inline Affine affine_constant(int64_t value) { return (Affine){.constant = value}; }

Affine affine_variable(int variable);

/* a + times * b */
Affine affine_add(Affine a, int64_t times, Affine b);

static inline Affine affine_minus(Affine a, Affine b) { return affine_add(a, -1, b); }

static inline Affine affine_plus(Affine a, int64_t constant) {
    return affine_add(a, constant, affine_constant(1));
}

static inline Affine affine_negated(Affine a) { return affine_minus(affine_constant(0), a); }

/* What is at least 0 just where `a` is not. */
static inline Affine affine_opposite(Affine a) { return affine_plus(affine_negated(a), -1); }

Affine affine_times(Affine a, Affine b);

/* Unknown unless the division is exact. */
Affine affine_over(Affine a, int64_t divisor);

bool affine_equal(Affine a, Affine b);
bool affine_is_constant(Affine a);

static inline bool affine_is(Affine a, int64_t value) {
    return affine_is_constant(a) && a.constant == value;
}

/* With `indices[k]` in place of index k. */
Affine affine_substitute(Affine a, const Affine indices[MAX_FIELD_RANK]);

/* Each form is at least 0. */
typedef VEC(Affine) Inequalities;

/* False only if it is proved that no integers satisfy all of the lists at once. */
bool may_hold(const Inequalities *lists, int n_lists);
