#include "lowering/decoder/affine.h"

#include <string.h>

static const Affine UNKNOWN = {.is_unknown = true};

Affine affine_variable(int variable) {
    Affine a = {0};
    a.of[variable] = 1;
    return a;
}

static bool add_overflows(int64_t *sum, int64_t times, int64_t term) {
    return __builtin_mul_overflow(times, term, &term) || __builtin_add_overflow(*sum, term, sum) ||
           *sum == INT64_MIN;
}

Affine affine_add(Affine a, int64_t times, Affine b) {
    if (times == 0) return a;
    bool fails = a.is_unknown || b.is_unknown || add_overflows(&a.constant, times, b.constant);
    for (int v = 0; v < N_VARIABLES && !fails; v++) fails = add_overflows(&a.of[v], times, b.of[v]);
    return fails ? UNKNOWN : a;
}

static bool has_only(Affine a, int from, int to) {
    for (int v = 0; v < N_VARIABLES; v++)
        if (a.of[v] && (v < from || v >= to)) return false;
    return !a.is_unknown;
}

bool affine_is_constant(Affine a) { return has_only(a, 0, 0); }

static Affine times_past(Affine a) {
    if (!has_only(a, VAR_INDEX, VAR_INDEX + MAX_FIELD_RANK)) return UNKNOWN;
    Affine product = {.of[VAR_PAST] = a.constant};
    for (int k = 0; k < MAX_FIELD_RANK; k++)
        product.of[VAR_INDEX_TIMES_PAST + k] = a.of[VAR_INDEX + k];
    return product;
}

/* `length` has no variable but the past. */
static Affine times_length(Affine a, Affine length) {
    return affine_add(affine_add(affine_constant(0), length.constant, a), length.of[VAR_PAST],
                      times_past(a));
}

Affine affine_times(Affine a, Affine b) {
    if (affine_is_constant(a)) return times_length(b, a);
    if (has_only(b, VAR_PAST, VAR_PAST + 1)) return times_length(a, b);
    return has_only(a, VAR_PAST, VAR_PAST + 1) ? times_length(b, a) : UNKNOWN;
}

Affine affine_over(Affine a, int64_t divisor) {
    if (divisor <= 0 || a.constant % divisor) return UNKNOWN;
    a.constant /= divisor;
    for (int v = 0; v < N_VARIABLES; v++) {
        if (a.of[v] % divisor) return UNKNOWN;
        a.of[v] /= divisor;
    }
    return a;
}

static bool same_terms(const Affine *a, const Affine *b) {
    return memcmp(a->of, b->of, sizeof a->of) == 0;
}

bool affine_equal(Affine a, Affine b) {
    return !a.is_unknown && !b.is_unknown && a.constant == b.constant && same_terms(&a, &b);
}

Affine affine_substitute(Affine a, const Affine indices[MAX_FIELD_RANK]) {
    Affine result = a;
    memset(result.of, 0, VAR_TOKENS * sizeof *result.of);
    for (int k = 0; k < MAX_FIELD_RANK; k++) {
        int64_t plain = a.of[VAR_INDEX + k], scaled = a.of[VAR_INDEX_TIMES_PAST + k];
        if (plain) result = affine_add(result, plain, indices[k]);
        if (scaled) result = affine_add(result, scaled, times_past(indices[k]));
    }
    return result;
}

/* ---- Fourier-Motzkin elimination. Leaving an inequality out can only lose a proof. */

enum { MAX_ROWS = 64 };

typedef struct {
    Affine rows[MAX_ROWS];
    int n;
    bool is_contradictory;
} System;

static int64_t common_divisor(int64_t a, int64_t b) {
    for (int64_t rest; b; a = b, b = rest) rest = a % b;
    return a < 0 ? -a : a;
}

/* Since the variables are integers, the constant is rounded down. */
static void add_row(System *s, Affine row) {
    if (row.is_unknown) return;
    int64_t divisor = 0;
    for (int v = 0; v < N_VARIABLES; v++) divisor = common_divisor(divisor, row.of[v]);
    s->is_contradictory |= divisor == 0 && row.constant < 0;
    if (divisor == 0) return;
    for (int v = 0; divisor > 1 && v < N_VARIABLES; v++) row.of[v] /= divisor;
    row.constant = row.constant / divisor - (row.constant % divisor < 0);
    for (int i = 0; i < s->n; i++) {
        if (!same_terms(&s->rows[i], &row)) continue;
        s->rows[i].constant = min_i64(s->rows[i].constant, row.constant);
        return;
    }
    if (s->n < MAX_ROWS) s->rows[s->n++] = row;
}

static void eliminate(System *s, int variable) {
    Affine bounds[MAX_ROWS];
    int n_bounds = 0, n_rows = s->n;
    s->n = 0;
    for (int i = 0; i < n_rows; i++)
        *(s->rows[i].of[variable] ? &bounds[n_bounds++] : &s->rows[s->n++]) = s->rows[i];
    for (int i = 0; i < n_bounds; i++)
        for (int k = 0; bounds[i].of[variable] > 0 && k < n_bounds; k++) {
            if (bounds[k].of[variable] > 0) continue;
            Affine upper = affine_add(affine_constant(0), bounds[i].of[variable], bounds[k]);
            add_row(s, affine_add(upper, -bounds[k].of[variable], bounds[i]));
        }
}

bool may_hold(const Inequalities *lists, int n_lists) {
    System s;
    s.n = 0;
    s.is_contradictory = false;
    for (int i = 0; i < n_lists; i++)
        for (int k = 0; k < lists[i].n; k++) add_row(&s, lists[i].at[k]);
    for (int v = 0; v < N_VARIABLES && !s.is_contradictory; v++) eliminate(&s, v);
    return !s.is_contradictory;
}
