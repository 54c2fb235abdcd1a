#include "lowering/search/share_fitting.h"

#include <math.h>

#include "lowering/cost/shares.h"

enum { MAX_TRIES = 10, MAX_FLOORS = 1 };

/* A rank gives up this much more than it seems to need to, which saves tries. */
static const double MARGIN = 0.01;
/* All ranks' memory together changes little with their shares. */
static const double HOPELESS_FILL = 1.05;

typedef struct {
    double part, peak; /* No part: there was no such try. */
} Try;

typedef struct {
    double speed, limit; /* No limit: infinity. */
    double part;         /* Of all work, in the latest try. */
    double most;         /* The largest part that is likely to fit. */
    Try fitting, full;   /* The latest in which it fitted, and in which it did not. */
    bool has_relapsed;   /* It has been too full, then fitted, and then been too full again. */
    int n_floors;        /* How often it seemed too full even with no part. */
} RankLoad;

struct ShareFitting {
    Arena *arena;
    RankLoad *ranks;
    int n_ranks, n_tries;
    double fill;
    double excess; /* Of the fullest rank, in the latest try. */
    int n_stalls;  /* Tries in a row that have not changed that. */
};

/* Parts in proportion to speed, but none above its most. If those add up to too little, all are
 * raised alike. */
static void deal_parts(ShareFitting *f) {
    bool *full = NEW_ARRAY(f->arena, bool, f->n_ranks);
    for (bool changed = true; changed;) {
        double left = 1, speed = 0;
        for (int r = 0; r < f->n_ranks; r++) {
            left -= full[r] ? f->ranks[r].most : 0;
            speed += full[r] ? 0 : f->ranks[r].speed;
        }
        for (int r = 0; speed == 0 && r < f->n_ranks; r++)
            f->ranks[r].part = f->ranks[r].most / (1 - left);
        if (speed == 0) return;
        changed = false;
        for (int r = 0; r < f->n_ranks; r++) {
            RankLoad *rank = &f->ranks[r];
            rank->part = full[r] ? rank->most : left * rank->speed / speed;
            if (rank->part > rank->most) full[r] = changed = true;
        }
    }
}

ShareFitting *share_fitting_new(Arena *a, const LowerOptions *options, IntVec shares, double fill) {
    ShareFitting *f = NEW(a, ShareFitting);
    *f = (ShareFitting){
        .arena = a, .ranks = NEW_ARRAY(a, RankLoad, shares.n), .n_ranks = shares.n, .fill = fill};
    for (int r = 0; r < shares.n; r++) {
        const int64_t limit = rank_memory_limit(options, r);
        f->ranks[r] =
            (RankLoad){.speed = shares.at[r], .limit = limit ? (double)limit : INFINITY, .most = 1};
    }
    deal_parts(f);
    return f;
}

/* For a rank that has only been too full. At first its memory is taken to be in proportion to its
 * part; then to follow the line through two tries. If a step saved nothing, the next is twice as
 * long. */
static double extrapolate(RankLoad *rank, Try now, double wanted) {
    const double last_step = rank->full.part - now.part, saved = rank->full.peak - now.peak;
    double step = (now.peak - wanted) / now.peak * now.part;
    if (last_step > 0)
        step = fmax(step, saved > 0 ? (now.peak - wanted) / saved * last_step : 2 * last_step);
    rank->n_floors += step >= now.part;
    return fmax((now.part - step) * (1 - MARGIN), now.part / 8);
}

/* Memory grows in steps, so the line through the two is followed only to well before the full. */
static double interpolate(Try fitting, Try full, double wanted) {
    const double furthest = 0.8;
    const double way = (wanted - fitting.peak) / fmax(full.peak - fitting.peak, 1);
    return fitting.part + fmin(fmax(way, 0), furthest) * (full.part - fitting.part);
}

static void note_try(RankLoad *rank, double peak, double wanted) {
    const Try now = {.part = rank->part, .peak = peak};
    rank->has_relapsed |= peak > wanted && rank->fitting.part > 0 && rank->full.part > 0;
    /* Its memory also depends on the others' parts, so a try can overturn an earlier one. */
    if (peak > wanted && now.part <= rank->fitting.part) rank->fitting = (Try){0};
    if (peak <= wanted && now.part >= rank->full.part) rank->full = (Try){0};
    if (peak > wanted && rank->fitting.part == 0) rank->most = extrapolate(rank, now, wanted);
    *(peak > wanted ? &rank->full : &rank->fitting) = now;
    if (rank->full.part == 0)
        rank->most = 1;
    else if (rank->fitting.part > 0)
        rank->most = interpolate(rank->fitting, rank->full, wanted);
}

IntVec share_fitting_next(ShareFitting *f, const int64_t *peak_bytes) {
    double peaks = 0, limits = 0;
    for (int r = 0; r < f->n_ranks; r++)
        peaks += (double)peak_bytes[r], limits += f->ranks[r].limit;
    if (f->n_tries++ >= MAX_TRIES || peaks > HOPELESS_FILL * limits) return (IntVec){0};
    /* Where all are fuller than they should be, they meet half way to their limits. */
    const double fill = fmin(1, fmax(f->fill, (1 + peaks / limits) / 2));
    double excess = 0;
    for (int r = 0; r < f->n_ranks; r++) {
        const double peak = (double)peak_bytes[r], wanted = fill * f->ranks[r].limit;
        note_try(&f->ranks[r], peak, wanted);
        excess = fmax(excess, peak - wanted);
        if (f->ranks[r].n_floors > MAX_FLOORS) return (IntVec){0};
    }
    if (excess == 0) return (IntVec){0};
    /* Ranks at their limits can hand one unit to and fro. Then they all give up ever more. */
    f->n_stalls = excess == f->excess ? f->n_stalls + 1 : 0;
    f->excess = excess;
    for (int r = 0; f->n_stalls && r < f->n_ranks; r++)
        if (f->ranks[r].has_relapsed) f->ranks[r].most /= 1 + ldexp(MARGIN, f->n_stalls);
    deal_parts(f);
    double *parts = NEW_ARRAY(f->arena, double, f->n_ranks);
    for (int r = 0; r < f->n_ranks; r++) parts[r] = f->ranks[r].part;
    return whole_shares(f->arena, parts, f->n_ranks, MARGIN / 2);
}
