#include "lowering/search/memory_fit.h"

#include <stdlib.h>

#include "lowering/cost/shares.h"
#include "lowering/graph.h"
#include "lowering/search/share_fitting.h"
#include "lowering/state/paged.h"

/* When nothing fits otherwise: smaller pieces of the batch need less working memory. */
enum { MICROBATCHES_TO_SAVE_MEMORY = 16 };

/* Of those that do not fit, so many get other shares. Each takes several lowerings. */
enum { MAX_SPLITS_REFITTED = 4 };

/* Leaves the lowering in the candidate, and both in `trial`. */
static Status measure(Arena *trial, const Lowering *typed, MemoryMeter *meter, Candidate *c) {
    TRY(lower_candidate(trial, typed, FORM_LOWERED, c, &c->lowering));
    return meter(trial, c->lowering->module, c->lowering->options, c);
}

static void discard(Arena *trial, Candidate *c) {
    arena_reset(trial);
    c->lowering = NULL;
    c->rank_peaks = NULL;
}

Status measure_memory(const Lowering *typed, MemoryMeter *meter, Candidate *c) {
    Arena *trial = arena_child(typed->module->arena);
    const Status status = measure(trial, typed, meter, c);
    discard(trial, c);
    return status;
}

/* Keeps the lowering in the candidate if that fits. `fitting`, if any, gives `*next`. */
static Status try_memory(const Lowering *typed, MemoryMeter *meter, Candidate *c,
                         ShareFitting *fitting, IntVec *next) {
    Arena *trial = arena_child(typed->module->arena);
    const Status status = measure(trial, typed, meter, c);
    if (status == STATUS_OK && fitting) *next = share_fitting_next(fitting, c->rank_peaks);
    if (status != STATUS_OK || c->excess_bytes > 0) discard(trial, c);
    return status;
}

static bool has_cache(const Lowering *typed) {
    return is_step_program(typed->module) || typed->options->carry.n;
}

static bool may_change_shares(const Lowering *typed, const Candidate *c) {
    return c->shares.n && typed->placement.shares.n != c->shares.n;
}

/* Gives the candidate the shares that fit, or come nearest. A cache of keys and values gets what
 * its rank has to spare, so that is left some. */
static Status fit_shares(const Lowering *typed, MemoryMeter *meter, Candidate *c) {
    const double fill_beside_cache = 0.75;
    ShareFitting *fitting = share_fitting_new(typed->module->arena, typed->options, c->shares,
                                              has_cache(typed) ? fill_beside_cache : 1);
    for (IntVec shares = c->shares; shares.n;) {
        Candidate tried = *c;
        tried.shares = shares;
        TRY(try_memory(typed, meter, &tried, fitting, &shares));
        if (tried.excess_bytes <= 0 || tried.excess_bytes < c->excess_bytes) *c = tried;
    }
    return STATUS_OK;
}

Status fit_as_it_is(const Lowering *typed, MemoryMeter *meter, Candidate *c) {
    TRY(try_memory(typed, meter, c, NULL, NULL));
    const bool makes_room = c->excess_bytes <= 0 && may_change_shares(typed, c) && has_cache(typed);
    return makes_room ? fit_shares(typed, meter, c) : STATUS_OK;
}

static bool is_better(const Candidate *a, const Candidate *b) {
    return a->excess_bytes <= 0 && b->excess_bytes <= 0 ? a->predicted_ms < b->predicted_ms
                                                        : a->excess_bytes < b->excess_bytes;
}

static int nearest_to_fitting_first(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    if (a->excess_bytes != b->excess_bytes) return a->excess_bytes < b->excess_bytes ? -1 : 1;
    return a->predicted_ms != b->predicted_ms ? (a->predicted_ms < b->predicted_ms ? -1 : 1)
                                              : memcmp(&a->split, &b->split, sizeof a->split);
}

/* Measures the candidates in turn until one fits. Those that came nearest then get other shares,
 * if they `may`. Improves `*best`. */
static Status try_in_turn(const Lowering *typed, MemoryMeter *meter, Candidates list, bool may,
                          Progress *progress, Candidate *best) {
    int n = 0;
    for (bool fits = false; n < list.n && !fits; n++) {
        Candidate *c = &list.at[n];
        TRY(fit_as_it_is(typed, meter, c));
        fits = c->excess_bytes <= 0;
        if (is_better(c, best)) *best = *c;
        ctx_advance(typed->cx, progress, 1);
    }
    if (may) qsort(list.at, (size_t)n, sizeof *list.at, nearest_to_fitting_first);
    for (int i = 0, left = MAX_SPLITS_REFITTED; may && i < n && left; i++) {
        Candidate *c = &list.at[i];
        if (c->excess_bytes <= 0 ||
            (best->excess_bytes <= 0 && c->predicted_ms >= best->predicted_ms))
            continue;
        TRY(fit_shares(typed, meter, c));
        if (is_better(c, best)) *best = *c;
        left--;
    }
    return STATUS_OK;
}

/* None if they are equal already. */
static IntVec equal_shares(Arena *a, IntVec shares) {
    IntVec ones = {0};
    for (int i = shares_differ(shares) ? shares.n : 0; i > 0; i--) PUSH(a, &ones, 1);
    return ones;
}

Status fit_memory(const Lowering *typed, MemoryMeter *meter, Candidates list, Candidate *best) {
    Arena *a = typed->module->arena;
    const bool may = may_change_shares(typed, &list.at[0]);
    const IntVec equal = may ? equal_shares(a, list.at[0].shares) : (IntVec){0};
    const int n_cuts =
        !typed->placement.microbatches && !any_resident(typed->options->resident) ? 2 : 1;
    const int n_rounds = n_cuts * (equal.n ? 2 : 1);
    Progress progress = {"Fitting the memory limit", "splits", 0, n_rounds * list.n};
    ctx_progress(typed->cx, progress);
    *best = (Candidate){.excess_bytes = INT64_MAX};
    for (int round = 0; round < n_rounds && best->excess_bytes > 0; round++) {
        const bool cuts = round % n_cuts, is_equal = round >= n_cuts;
        const Candidates copy = {COPY_ARRAY(a, Candidate, list.at, list.n), list.n};
        EACH_ITEM(Candidate, c, &copy) {
            if (cuts) c->microbatches = MICROBATCHES_TO_SAVE_MEMORY;
            if (is_equal) c->shares = equal;
        }
        const Status status = try_in_turn(typed, meter, copy, may && !is_equal, &progress, best);
        if (status != STATUS_REFUSED || !cuts) TRY(status); /* Else its rows are not independent. */
    }
    ctx_finish(typed->cx, progress);
    return STATUS_OK;
}

double stored_bytes(const Module *m) {
    double bytes = 0;
    EACH_NESTED_NODE(n, main_body(m))
        if (node_has(n, OP_STORED)) bytes += (double)type_bytes(&n->out[0]->type);
    return bytes;
}

/* Far more than any rank can need: several copies of every value, with room for padding. */
static double generous_bytes(const Lowering *typed) {
    enum { COPIES = 4, PADDING_PER_OP = 16 << 10 };
    const LowerOptions *options = typed->options;
    const Region *body = main_body(typed->module);
    double bytes = 0;
    for (int i = 0; i < body->args.n; i++) bytes += (double)type_bytes(&body->args.at[i]->type);
    EACH_NESTED_NODE(n, body)
        for (int i = 0; i < n->n_out; i++)
            bytes += (double)type_bytes(&n->out[i]->type) + PADDING_PER_OP;
    /* A backward pass has about two ops for each forward one. */
    int copies = COPIES * (options->grad.n ? 3 : 1) + options->moments;
    return copies * bytes;
}

bool surely_fits(const Lowering *typed) {
    enum { SCRATCH_PER_THREAD = 16 << 20 };
    const LowerOptions *options = typed->options;
    const double bytes = generous_bytes(typed);
    for (int rank = rank_count(typed->module, options) - 1; rank >= 0; rank--) {
        const double scratch = (double)SCRATCH_PER_THREAD * (rank_threads(options, rank) + 1);
        const int64_t limit = rank_memory_limit(options, rank);
        if (limit && bytes + scratch >= (double)limit) return false;
    }
    return true;
}
