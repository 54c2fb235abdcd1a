/* Picks tokens from rows of logits, of which each device may hold just a range.
 *
 * A draw is a race, which is the Gumbel-max trick: token i arrives at the time E / p(i), where E is
 * exponential noise that depends on the row's key and on i alone. The first to arrive among the
 * tokens that the filters keep is an exact sample, however the row is split.
 *
 * Tokens rank by their logits, and equals by their ids. Every filter keeps the best-ranked ones. So
 * without top-k, only a token that arrives before all that outrank it can win. A row of n tokens
 * has about ln(n) of those or fewer, and they are its shortlist. With top-k, the best k are. */
#pragma once

#include "kernels/job.h"

/* The structs below are the rows of integer tensors. */

typedef struct {
    uint64_t key;
    float temperature; /* 0 takes the best-ranked token. */
    /* The filters act in this order, each on what the one before has left. */
    int32_t top_k; /* 0 for none. At most the room for candidates counts. */
    float top_p, min_p;
    int32_t n_alternatives; /* Negative for no log-probabilities at all. */
    int32_t first_adjustment, n_adjustments;
    int32_t is_used; /* 0 for padding. */
} SamplingRow;

/* Before all else, a positive logit is divided by `penalty` and another multiplied by it. Then
 * `bias` is added. */
typedef struct {
    int32_t token;
    float penalty, bias;
} Adjustment;

/* Log-probabilities are those of the logits as they came, at temperature 1. */
typedef struct {
    int32_t token;
    float logprob;
} ScoredToken;

enum { NO_TOKEN = -1, TOKEN_OF_NAN = -2, SHORTLIST_IS_FULL = -3 };

typedef struct {
    ScoredToken chosen; /* Or one of those failures for a token. */
    int32_t n_alternatives;
    ScoredToken alternatives[]; /* The likeliest first. */
} Choice;

/* With room for this many candidates, a shortlist is full less than once in 10^20 draws. One
 * candidate is enough for a row that has no filter. */
enum { CANDIDATES_FOR_FILTERS = 64 };

typedef struct {
    int64_t n_rows, n_adjustments;
    int64_t candidates, alternatives; /* The room in a shortlist. */
    int64_t first_token, n_tokens;    /* Of this device's logits. */
} SamplingSizes;

/* In i32 elements. */
int64_t shortlist_width(const SamplingSizes *s);
int64_t choice_width(const SamplingSizes *s);

/* Operands: logits f32[rows, tokens], rows, adjustments, and the shortlists. */
Job shortlist_job(Arena *a, const SamplingSizes *s);

/* Operands: the shortlists of `n_parts` ranges, as [parts, rows, width]; rows; and the result. */
Job merge_shortlists_job(Arena *a, const SamplingSizes *s, int64_t n_parts);

/* What top-p needs: for each candidate the weight of the tokens that outrank it, and last that of
 * all. Operands: logits, rows, adjustments, the whole rows' shortlists, and f32[rows, candidates +
 * 1], which adds up over the ranges. */
Job weight_ahead_job(Arena *a, const SamplingSizes *s);

/* Operands: shortlists, rows, the weights ahead or NULL, and the Choices. */
Job choose_job(Arena *a, const SamplingSizes *s);
