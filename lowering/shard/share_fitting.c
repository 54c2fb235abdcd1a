#include "lowering/shard/share_fitting.h"

#include <math.h>

#include "lowering/shard/shares.h"

enum { MAX_TRIES = 8, MAX_FLOORS = 1 };

/* A rank gives up this much more than it seems to need to, which saves tries. */
static const double MARGIN = 0.01;
/* All ranks' memory together changes little with their shares. */
static const double HOPELESS_FILL = 1.05;

typedef struct {
    double speed, limit;               /* No limit: infinity. */
    double part;                       /* Of all work, in the latest try. */
    double most;                       /* The largest part that may yet fit. */
    double earlier_part, earlier_peak; /* Of the last try before, in which it was too full. */
    int n_floors;                      /* How often it seemed too full even with no part. */
} RankLoad;

struct ShareFitting {
    Arena *arena;
    RankLoad *ranks;
    int n_ranks, n_tries;
    double fill;
};

/* Parts in proportion to speed, but none above its most. False if those add up to too little. */
static bool deal_parts(ShareFitting *f) {
    bool *full = NEW_ARRAY(f->arena, bool, f->n_ranks);
    for (bool changed = true; changed;) {
        double left = 1, speed = 0;
        for (int r = 0; r < f->n_ranks; r++) {
            left -= full[r] ? f->ranks[r].most : 0;
            speed += full[r] ? 0 : f->ranks[r].speed;
        }
        if (speed == 0) return false;
        changed = false;
        for (int r = 0; r < f->n_ranks; r++) {
            RankLoad *rank = &f->ranks[r];
            rank->part = full[r] ? rank->most : left * rank->speed / speed;
            if (rank->part > rank->most) full[r] = changed = true;
        }
    }
    return true;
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

/* At first its memory is taken to be in proportion to its part; then to follow the line through
 * two tries. If the last step saved nothing, the next is twice as long. */
static void lighten(RankLoad *rank, double peak, double wanted) {
    const double last_step = rank->earlier_part - rank->part, saved = rank->earlier_peak - peak;
    double step = (peak - wanted) / peak * rank->part;
    if (last_step > 0)
        step = fmax(step, saved > 0 ? (peak - wanted) / saved * last_step : 2 * last_step);
    rank->n_floors += step >= rank->part;
    rank->most = fmax((rank->part - step) * (1 - MARGIN), rank->part / 8);
    rank->earlier_part = rank->part;
    rank->earlier_peak = peak;
}

IntVec share_fitting_next(ShareFitting *f, const int64_t *peak_bytes) {
    double peaks = 0, limits = 0;
    for (int r = 0; r < f->n_ranks; r++)
        peaks += (double)peak_bytes[r], limits += f->ranks[r].limit;
    if (f->n_tries++ >= MAX_TRIES || peaks > HOPELESS_FILL * limits) return (IntVec){0};
    /* Where all are fuller than they should be, they meet half way to their limits. */
    const double fill = fmin(1, fmax(f->fill, (1 + peaks / limits) / 2));
    bool fits = true;
    for (int r = 0; r < f->n_ranks; r++) {
        const double peak = (double)peak_bytes[r], wanted = fill * f->ranks[r].limit;
        if (peak > wanted) lighten(&f->ranks[r], peak, wanted), fits = false;
        if (f->ranks[r].n_floors > MAX_FLOORS) return (IntVec){0};
    }
    if (fits) return (IntVec){0};
    /* A step went too far, so the shares that fit lie between. */
    if (!deal_parts(f))
        for (int r = 0; r < f->n_ranks; r++)
            f->ranks[r].part = (f->ranks[r].most + f->ranks[r].earlier_part) / 2;
    double *parts = NEW_ARRAY(f->arena, double, f->n_ranks);
    for (int r = 0; r < f->n_ranks; r++) parts[r] = f->ranks[r].part;
    return whole_shares(f->arena, parts, f->n_ranks, MARGIN / 2);
}
