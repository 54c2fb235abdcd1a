/* More ranks do not always need less each, since tiles are uneven. So doubling finds a count that
 * fits, and the counts below it are then tried in turn. */
#include "lowering/search/fewest_ranks.h"

#include <time.h>

#include "lowering/cost/shares.h"
#include "lowering/graph.h"
#include "lowering/search/memory_fit.h"

/* Of processor time: to find a count among the likely splits, and then to try all the others. */
static const double LIKELY_SECONDS = 8, THOROUGH_SECONDS = 3;

enum { MAX_COUNTS_TRIED_IN_TURN = 64 }; /* Then the search bisects. */

typedef struct {
    const Lowering *typed;
    MemoryMeter *meter;
    bool is_thorough;
    double deadline;
    bool is_late;  /* A split was left out for lack of time. */
    Strategy near; /* Came nearest to fitting on the latest count. At first, auto. */
} CountSearch;

static double processor_seconds(void) {
    struct timespec t;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

/* Rank 0 holds the inputs and outputs whole, unless some are tiled, and some rank holds each
 * weight. */
static int fewest_conceivable(const Module *typed, const LowerOptions *options) {
    enum { MOST_QUANTISE_SAVES = 8 };
    int64_t limit = 0; /* The greatest, of the listed ranks and of further ones. */
    for (int rank = options->config ? options->config->sites.n : 0; rank >= 0; rank--) {
        const int64_t own = rank_memory_limit(options, rank);
        limit = max_i64(limit, own ? own : INT64_MAX);
    }
    const Region *body = main_body(typed);
    const double weights = stored_bytes(typed);
    double inputs = 0, largest_output = 0;
    const bool is_tiled = options->resident.tiled.n > 0 || wants_file_tiles(typed, &options->files);
    for (int i = 0; !is_tiled && i < body->args.n; i++)
        inputs += (double)type_bytes(&body->args.at[i]->type);
    for (int i = 0; !is_tiled && i < body->results.n; i++)
        if ((double)type_bytes(&body->results.at[i]->type) > largest_output)
            largest_output = (double)type_bytes(&body->results.at[i]->type);
    double ranks = weights / (options->quantize ? MOST_QUANTISE_SAVES : 1) / (double)limit;
    bool hopeless =
        inputs > (double)limit || largest_output > (double)limit || ranks > MAX_SUGGESTED_RANKS;
    return hopeless ? MAX_SUGGESTED_RANKS + 1 : (int)max_i64((int)ranks, 1);
}

/* At first, a split that copies no weights, or that gives all ranks to the batch or its positions.
 * Then one that doubles a factor of the nearest so far. */
static bool is_likely(const CountSearch *s, Strategy split, int n_ranks) {
    if (!strategy_is_auto(s->near)) return count_differences(s->near, split) <= 1;
    return split.data * split.spatial == 1 || split.data == n_ranks || split.spatial == n_ranks;
}

static Status fits_on(CountSearch *s, int n_ranks, bool *fits) {
    const Lowering *typed = s->typed;
    *fits = false;
    if (n_ranks < ranks_needed(typed->module, typed->options)) return STATUS_OK;
    Lowering other = on_ranks(typed, n_ranks);
    /* Fitting shares for every count would take too long. A job falls back on equal ones. */
    other.placement.shares = (IntVec){0};
    for (int rank = ranks_differ(other.options, n_ranks) ? n_ranks : 0; rank > 0; rank--)
        PUSH(typed->module->arena, &other.placement.shares, 1);
    const Candidates all = list_splits(&other);
    Candidate nearest = {.excess_bytes = INT64_MAX}, tried;
    for (int i = 0; i < all.n && !*fits; i++) {
        if (!s->is_thorough && all.n > 1 && !is_likely(s, all.at[i].split, n_ranks)) continue;
        s->is_late = processor_seconds() > s->deadline;
        if (s->is_late) break;
        TRY(fit_memory(&other, s->meter, (Candidates){&all.at[i], 1}, &tried));
        if (tried.excess_bytes < nearest.excess_bytes) nearest = tried;
        *fits = tried.excess_bytes <= 0;
    }
    s->near = nearest.split;
    return STATUS_OK;
}

static Status double_until_it_fits(CountSearch *s, int count, RankCount *out) {
    for (; count <= MAX_SUGGESTED_RANKS; count *= 2) {
        bool fits = false;
        TRY(fits_on(s, count, &fits));
        if (fits) out->fitting = count;
        if (fits || s->is_late) return STATUS_OK;
        out->searched_to = (int)max_i64(out->searched_to, count);
    }
    out->searched_to = MAX_SUGGESTED_RANKS;
    return STATUS_OK;
}

Status fewest_ranks_that_fit(const Lowering *typed, MemoryMeter *meter, RankCount *out) {
    const int step = strategy_ranks(typed->placement.split);
    int low = (int)round_up(fewest_conceivable(typed->module, typed->options), step);
    *out = (RankCount){.searched_to = low - 1};
    CountSearch s = {
        .typed = typed, .meter = meter, .deadline = processor_seconds() + LIKELY_SECONDS};
    TRY(double_until_it_fits(&s, low, out));
    if (s.is_late) return STATUS_OK;
    s.is_thorough = true;
    s.deadline = processor_seconds() + THOROUGH_SECONDS;
    if (!out->fitting) TRY(double_until_it_fits(&s, low, out));
    bool has_skipped = false;
    for (int tried = 0; low < out->fitting && !s.is_late; tried++) {
        const int count =
            tried < MAX_COUNTS_TRIED_IN_TURN ? low : (low + out->fitting) / 2 / step * step;
        bool fits = false;
        TRY(fits_on(&s, count, &fits));
        has_skipped |= !fits && count > low;
        if (fits)
            out->fitting = count;
        else
            low = count + step;
    }
    out->is_smallest = !s.is_late && !has_skipped && !ranks_differ(typed->options, out->fitting);
    return STATUS_OK;
}
