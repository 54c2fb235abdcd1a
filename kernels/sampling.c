#include "kernels/sampling.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "kernels/simd/rows.h"

typedef struct {
    int32_t token;
    float logit, raw; /* After and before the adjustments. */
} Candidate;

typedef struct {
    int32_t n, n_alternatives; /* `n` may be a failure, such as TOKEN_OF_NAN. */
    float largest, raw_largest;
    float raw_total; /* Of e^(raw - raw_largest). */
    Candidate at[];  /* By rank: the candidates, and after their room the alternatives. */
} Shortlist;

typedef struct {
    SamplingSizes sizes;
    int64_t n_parts;
} Params;

int64_t shortlist_width(const SamplingSizes *s) {
    return ((int64_t)sizeof(Shortlist) +
            (s->candidates + s->alternatives) * (int64_t)sizeof(Candidate)) /
           4;
}

int64_t choice_width(const SamplingSizes *s) {
    return ((int64_t)sizeof(Choice) + s->alternatives * (int64_t)sizeof(ScoredToken)) / 4;
}

static Shortlist *shortlist_at(const SamplingSizes *s, void *lists, int64_t index) {
    return (Shortlist *)((int32_t *)lists + index * shortlist_width(s));
}

static void *cleared(void *row, int64_t width) { return memset(row, 0, (size_t)width * 4); }

static bool outranks(Candidate a, Candidate b) {
    return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

static int by_rank(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    return outranks(*b, *a) - outranks(*a, *b);
}

static bool is_drawn(const SamplingRow *row, float largest) {
    return row->temperature > 0 && isfinite(largest);
}

static bool has_filter(const SamplingRow *row) { return row->top_p < 1 || row->min_p > 0; }

/* ---- The race */

/* Strictly between 0 and 1, and below the noise that is made of it. */
static double uniform_of(const SamplingRow *row, int64_t token) {
    return ((double)(int64_t)(random_at(row->key, (uint64_t)token) >> 12) + 0.5) * 0x1p-52;
}

static double weight_of(const SamplingRow *row, Candidate c, float largest) {
    return exp(((double)c.logit - largest) / row->temperature);
}

static double arrival_of(const SamplingRow *row, Candidate c, float largest) {
    return -log1p(-uniform_of(row, c.token)) / weight_of(row, c, largest);
}

/* Each candidate arrives before those that outrank it. Without a filter only the first to arrive
 * is kept. */
typedef struct {
    const SamplingRow *row;
    Shortlist *list;
    int64_t room;
    double *arrivals;
} Race;

/* How many candidates `c` must beat: the last of them arrives first. */
static int count_rivals(const Race *race, Candidate c) {
    int n = race->list->n;
    while (n > 0 && has_filter(race->row) && !outranks(race->list->at[n - 1], c)) n--;
    return n;
}

static void enter_race(const Race *race, Candidate c) {
    Shortlist *list = race->list;
    double arrival = arrival_of(race->row, c, list->largest);
    int place = count_rivals(race, c);
    if (place > 0 && race->arrivals[place - 1] <= arrival) return;
    if (!has_filter(race->row)) place = 0;
    int kept = place;
    while (kept < list->n && race->arrivals[kept] >= arrival) kept++;
    size_t n_kept = (size_t)(list->n - kept);
    if (place + 1 + (int64_t)n_kept > race->room) {
        list->n = SHORTLIST_IS_FULL;
        return;
    }
    memmove(&list->at[place + 1], &list->at[kept], n_kept * sizeof c);
    memmove(&race->arrivals[place + 1], &race->arrivals[kept], n_kept * sizeof arrival);
    list->at[place] = c;
    race->arrivals[place] = arrival;
    list->n = place + 1 + (int)n_kept;
}

/* ---- One device's range of a row */

typedef struct {
    const SamplingRow *row;
    const float *raw, *logits;
    int64_t first_token, n;
    /* Scratch: */
    double *doubles; /* One more than the candidates. */
    float *weights;
    Candidate *spare; /* Twice a shortlist's. */
} Range;

static size_t range_scratch_bytes(const SamplingSizes *s) {
    return (size_t)(s->candidates + 1) * sizeof(double) + 2 * (size_t)s->n_tokens * sizeof(float) +
           2 * (size_t)(s->candidates + s->alternatives) * sizeof(Candidate);
}

static bool load_range(const SamplingSizes *s, const Work *w, Range *r) {
    const SamplingRow *row = (const SamplingRow *)w->data[1] + w->block;
    const float *raw = (const float *)w->data[0] + w->block * s->n_tokens;
    float *adjusted = (float *)((double *)w->scratch + s->candidates + 1);
    *r = (Range){.row = row,
                 .raw = raw,
                 .logits = row->n_adjustments > 0 ? adjusted : raw,
                 .first_token = s->first_token,
                 .n = s->n_tokens,
                 .doubles = w->scratch,
                 .weights = adjusted + s->n_tokens,
                 .spare = (Candidate *)(adjusted + 2 * s->n_tokens)};
    if (row->n_adjustments <= 0) return true;
    if (row->first_adjustment < 0 || row->n_adjustments > s->n_adjustments - row->first_adjustment)
        return job_fail(w, "a row's adjustments lie outside their list");
    memcpy(adjusted, raw, (size_t)r->n * sizeof *raw);
    const Adjustment *adjustments = (const Adjustment *)w->data[2] + row->first_adjustment;
    for (const Adjustment *a = adjustments; a < adjustments + row->n_adjustments; a++) {
        int64_t i = a->token - r->first_token;
        if (i < 0 || i >= r->n) continue;
        float logit = adjusted[i];
        adjusted[i] = (logit > 0 ? logit / a->penalty : logit * a->penalty) + a->bias;
    }
    return true;
}

static Candidate candidate_at(const Range *r, int64_t i) {
    return (Candidate){
        .token = (int32_t)(r->first_token + i), .logit = r->logits[i], .raw = r->raw[i]};
}

/* Sets the weights, and returns their sum. Short sums lose no small terms. */
static double weigh(const Range *r, float largest, float temperature) {
    enum { PIECE = 512 };
    const RowPasses *passes = row_passes();
    double total = 0;
    for (int64_t i = 0; i < r->n; i += PIECE) {
        int64_t n = min_i64(PIECE, r->n - i);
        float *weights = r->weights + i;
        passes->affine(r->logits + i, n, largest, fminf(1 / temperature, 1e30F), NULL, NULL,
                       weights);
        total += passes->exponentials(weights, n, 0, weights);
    }
    return total;
}

/* The index of the best-ranked token; -1 if there is a NaN. */
static int64_t find_best(const Range *r) {
    float largest = row_passes()->largest(r->logits, r->n);
    int64_t best = -1;
    for (int64_t i = r->n - 1; i >= 0; i--) {
        if (r->logits[i] < largest) continue;
        if (isnan(r->logits[i])) return -1;
        best = i;
    }
    return best;
}

static int32_t keep_best(Candidate *all, int64_t n, int64_t k, Candidate *to) {
    qsort(all, (size_t)n, sizeof *all, by_rank);
    n = min_i64(n, k);
    memmove(to, all, (size_t)n * sizeof *all);
    return (int32_t)n;
}

/* Sorts only what beats the k-th best so far, which is about k ln(n / k) tokens. */
static int32_t select_best(const Range *r, int64_t k, Candidate *to) {
    float least = -INFINITY;
    int64_t n = 0;
    for (int64_t i = 0; k > 0 && i < r->n; i++) {
        if (r->logits[i] <= least) continue;
        r->spare[n++] = candidate_at(r, i);
        if (n < 2 * k) continue;
        n = keep_best(r->spare, n, k, r->spare);
        least = r->spare[k - 1].logit;
    }
    return keep_best(r->spare, n, k, to);
}

/* A bound on its arrival rules nearly every token out, with no logarithm. */
static void run_race(const Range *r, const Race *race) {
    const double margin = 1.01; /* For the rounding of the weights. */
    weigh(r, race->list->largest, r->row->temperature);
    for (int64_t i = 0; i < r->n; i++) {
        double uniform = uniform_of(r->row, r->first_token + i), weight = margin * r->weights[i];
        if (uniform >= race->arrivals[0] * weight) continue;
        Candidate c = candidate_at(r, i);
        int n_rivals = count_rivals(race, c);
        if (n_rivals > 0 && uniform < race->arrivals[n_rivals - 1] * weight) enter_race(race, c);
        if (race->list->n < 0) return;
    }
}

static void list_alternatives(const SamplingSizes *s, Range r, Shortlist *list) {
    r.logits = r.raw;
    list->raw_largest = row_passes()->largest(r.raw, r.n);
    list->raw_total = isfinite(list->raw_largest) ? (float)weigh(&r, list->raw_largest, 1) : 1;
    list->n_alternatives =
        select_best(&r, min_i64(r.row->n_alternatives, s->alternatives), list->at + s->candidates);
}

static bool run_shortlist(const void *params, const Work *w) {
    const SamplingSizes *s = params;
    Shortlist *list = cleared(shortlist_at(s, w->data[3], w->block), shortlist_width(s));
    list->largest = list->raw_largest = -INFINITY;
    Range r;
    if (!s->n_tokens) return true;
    if (!load_range(s, w, &r)) return false;
    if (!r.row->is_used) return true;
    int64_t best = find_best(&r);
    if (best < 0) {
        list->n = TOKEN_OF_NAN;
        return true;
    }
    if (r.row->n_alternatives >= 0) list_alternatives(s, r, list);
    list->largest = r.logits[best];
    if (!is_drawn(r.row, list->largest)) {
        list->at[0] = candidate_at(&r, best);
        list->n = list->largest > -INFINITY;
    } else if (r.row->top_k > 0) {
        list->n = select_best(&r, min_i64(r.row->top_k, s->candidates), list->at);
    } else {
        Race race = {.row = r.row, .list = list, .room = s->candidates, .arrivals = r.doubles};
        enter_race(&race, candidate_at(&r, best));
        run_race(&r, &race);
    }
    return true;
}

/* ---- Whole rows */

/* A program may give any tensor for shortlists. */
static bool is_sound(const SamplingSizes *s, const Shortlist *list, const Work *w) {
    bool fits = list->n <= s->candidates && list->n_alternatives >= 0 &&
                list->n_alternatives <= s->alternatives;
    return fits || job_fail(w, "a shortlist is longer than its row");
}

/* Collects the parts' candidates, or else their alternatives, and returns how many there are. */
static int64_t collect(const Params *p, const Work *w, bool alternatives, Candidate *all) {
    const SamplingSizes *s = &p->sizes;
    int64_t n = 0;
    for (int64_t k = 0; k < p->n_parts; k++) {
        const Shortlist *part = shortlist_at(s, w->data[0], k * s->n_rows + w->block);
        for (int i = 0; i < (alternatives ? part->n_alternatives : part->n); i++)
            all[n++] = part->at[(alternatives ? s->candidates : 0) + i];
    }
    return n;
}

static double rescaled(float total, float largest, float to) {
    return largest == to ? total : total * exp((double)largest - to);
}

static bool run_merge(const void *params, const Work *w) {
    const Params *p = params;
    const SamplingSizes *s = &p->sizes;
    const SamplingRow *row = (const SamplingRow *)w->data[1] + w->block;
    Shortlist *list = cleared(shortlist_at(s, w->data[2], w->block), shortlist_width(s));
    list->largest = list->raw_largest = -INFINITY;
    for (int64_t k = 0; k < p->n_parts; k++) {
        const Shortlist *part = shortlist_at(s, w->data[0], k * s->n_rows + w->block);
        if (!is_sound(s, part, w)) return false;
        if (part->n < 0) list->n = part->n;
        float top = fmaxf(list->raw_largest, part->raw_largest);
        list->raw_total = (float)(rescaled(list->raw_total, list->raw_largest, top) +
                                  rescaled(part->raw_total, part->raw_largest, top));
        list->raw_largest = top;
        list->largest = fmaxf(list->largest, part->largest);
    }
    if (list->n < 0) return true;
    Race race = {.row = row, .list = list, .room = s->candidates, .arrivals = w->scratch};
    Candidate *all = (Candidate *)(race.arrivals + s->candidates);
    int64_t wanted = min_i64(max_i64(row->n_alternatives, 0), s->alternatives);
    list->n_alternatives =
        keep_best(all, collect(p, w, true, all), wanted, list->at + s->candidates);
    int64_t n = collect(p, w, false, all);
    if (!is_drawn(row, list->largest))
        list->n = keep_best(all, n, 1, list->at);
    else if (row->top_k > 0)
        list->n = keep_best(all, n, min_i64(row->top_k, s->candidates), list->at);
    else
        for (int64_t i = 0; i < n && list->n >= 0; i++) enter_race(&race, all[i]);
    return true;
}

static bool run_weight_ahead(const void *params, const Work *w) {
    const SamplingSizes *s = params;
    const Shortlist *list = shortlist_at(s, w->data[3], w->block);
    const SamplingRow *row = (const SamplingRow *)w->data[1] + w->block;
    float *ahead = cleared((float *)w->data[4] + w->block * (s->candidates + 1), s->candidates + 1);
    if (!s->n_tokens || list->n < 2 || row->top_k > 0 || row->top_p >= 1) return true;
    Range r;
    if (!is_sound(s, list, w) || !load_range(s, w, &r)) return false;
    ahead[s->candidates] = (float)weigh(&r, list->largest, row->temperature);
    double *between = memset(r.doubles, 0, (size_t)list->n * sizeof *between);
    const float least = list->at[list->n - 1].logit;
    for (int64_t i = 0; i < r.n; i++) {
        if (r.logits[i] < least) continue;
        int next = list->n; /* The first candidate that it outranks. */
        while (next > 0 && outranks(candidate_at(&r, i), list->at[next - 1])) next--;
        if (next < list->n) between[next] += r.weights[i];
    }
    double sum = 0;
    for (int i = 0; i < list->n; i++) ahead[i] = (float)(sum += between[i]);
    return true;
}

/* `ahead` and `total` count only without top-k, whose list is all that is left of the row. */
static int find_winner(const SamplingRow *row, const Shortlist *list, const float *ahead,
                       double total) {
    const bool is_whole = row->top_k > 0 || !ahead;
    if (is_whole) total = 0;
    for (int i = 0; is_whole && i < list->n; i++)
        total += weight_of(row, list->at[i], list->largest);
    int winner = 0;
    double first = INFINITY, sum = 0;
    for (int i = 0; i < list->n; i++) {
        double weight = weight_of(row, list->at[i], list->largest);
        bool is_outside = row->top_p < 1 && (is_whole ? sum : ahead[i]) >= row->top_p * total;
        if (i > 0 && (is_outside || weight < row->min_p)) break;
        double arrival = arrival_of(row, list->at[i], list->largest);
        if (arrival < first) first = arrival, winner = i;
        sum += weight;
    }
    return winner;
}

static ScoredToken scored(const Shortlist *list, Candidate c) {
    float below = c.raw == list->raw_largest ? 0 : c.raw - list->raw_largest;
    return (ScoredToken){c.token, below - logf(list->raw_total)};
}

static bool run_choose(const void *params, const Work *w) {
    const SamplingSizes *s = params;
    const Shortlist *list = shortlist_at(s, w->data[0], w->block);
    const SamplingRow *row = (const SamplingRow *)w->data[1] + w->block;
    const float *ahead = w->data[2] ? (float *)w->data[2] + w->block * (s->candidates + 1) : NULL;
    Choice *choice = cleared((int32_t *)w->data[3] + w->block * choice_width(s), choice_width(s));
    if (!is_sound(s, list, w)) return false;
    choice->chosen.token = list->n < 0 ? list->n : NO_TOKEN;
    if (list->n <= 0) return true;
    int winner = list->n > 1 ? find_winner(row, list, ahead, ahead ? ahead[s->candidates] : 0) : 0;
    choice->chosen.token = list->at[winner].token;
    if (row->n_alternatives < 0) return true;
    choice->chosen = scored(list, list->at[winner]);
    choice->n_alternatives = list->n_alternatives;
    for (int i = 0; i < list->n_alternatives; i++)
        choice->alternatives[i] = scored(list, list->at[s->candidates + i]);
    return true;
}

static Job job_by_rows(Arena *a, bool (*run)(const void *, const Work *), Params p,
                       size_t scratch_bytes) {
    return (Job){.run = run,
                 .params = COPY_ARRAY(a, Params, &p, 1),
                 .n_blocks = p.sizes.n_rows,
                 .scratch_bytes = scratch_bytes};
}

Job shortlist_job(Arena *a, const SamplingSizes *s) {
    return job_by_rows(a, run_shortlist, (Params){*s}, range_scratch_bytes(s));
}

Job merge_shortlists_job(Arena *a, const SamplingSizes *s, int64_t n_parts) {
    size_t n_collected = (size_t)(n_parts * max_i64(s->candidates, s->alternatives));
    return job_by_rows(a, run_merge, (Params){*s, n_parts},
                       (size_t)s->candidates * sizeof(double) + n_collected * sizeof(Candidate));
}

Job weight_ahead_job(Arena *a, const SamplingSizes *s) {
    return job_by_rows(a, run_weight_ahead, (Params){*s}, range_scratch_bytes(s));
}

Job choose_job(Arena *a, const SamplingSizes *s) {
    return job_by_rows(a, run_choose, (Params){*s}, 0);
}
