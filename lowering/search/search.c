#include "lowering/search/search.h"

#include "lowering/canonical/cut.h"
#include "lowering/cost/shares.h"
#include "lowering/graph.h"
#include "lowering/search/memory_fit.h"
#include "lowering/search/near_ties.h"
#include "lowering/shard/split_positions.h"
#include "lowering/shard/split_propagation.h"
#include "lowering/state/paged.h"

/* The search for a split ends when no neighbour of so many of the fastest is left to try. */
enum { LEADERS_FOLLOWED = 2 };

Status lower_until_split(Ctx *cx, const Module *source, const LowerOptions *options, Shapes shapes,
                         Lowering *out) {
    if (source->form != FORM_SOURCE)
        return REFUSE(cx, FILE_LOC(source->path),
                      "is partly lowered, and such a program is only for `meshc opt`; give the "
                      "program that it came from");
    *out = lowering_start(cx, module_clone(&cx->arena, source), options, shapes);
    out->may_cut = may_be_cut(source, options);
    return lower_until(out, STAGE_DISTRIBUTION);
}

Status lower_candidate(Arena *a, const Lowering *typed, Form goal, Candidate *c,
                       const Lowering **out) {
    Lowering *l = NEW(a, Lowering);
    *l = lowering_copy(a, typed);
    l->placement.split = c->split;
    l->placement.microbatches = c->microbatches;
    l->placement.shares = c->shares;
    TRY(lower_to(l, goal));
    c->predicted_ms = l->predicted_ms;
    c->chosen_microbatches = l->placement.microbatches;
    *out = l;
    return STATUS_OK;
}

static bool has_positions(const Lowering *typed) {
    return !typed->options->resident.carried.n && find_position_split(typed->module);
}

/* Where the batch can take the ranks evenly, splitting it does the same and sends less. */
static bool leaves_room_for_positions(int64_t rows, int ranks) {
    enum { MANY_ROWS_EACH = 8 };
    return rows < 2 || (rows % ranks && rows < (int64_t)MANY_ROWS_EACH * ranks);
}

Candidates list_splits(const Lowering *typed) {
    Arena *a = typed->module->arena;
    const LowerOptions *options = typed->options;
    Candidates list = {0};
    Candidate c = {typed->placement.split, typed->placement.microbatches, typed->placement.shares};
    int n = rank_count(typed->module, options), n_ops = 0;
    if (c.shares.n != n && n <= MAX_DEVICES)
        c.shares = starting_shares(a, typed->module, options, n);
    if (!strategy_is_auto(typed->placement.split) || has_given_meshes(typed->module, options) ||
        n > MAX_DEVICES) {
        PUSH(a, &list, c);
        /* Left to itself, a configured mesh splits the batch if it can. */
        bool has_choice = false;
        for (int i = 0; options->config && i < options->config->meshes.n; i++)
            has_choice |= options->config->meshes.at[i]->n_devices > 1;
        if (!has_choice || !strategy_is_auto(typed->placement.split) || options->config->shard.n)
            return list;
        c.split = unsplit_strategy(), c.split.tensor = STRATEGY_REST;
        PUSH(a, &list, c);
        c.split = unsplit_strategy(), c.split.spatial = STRATEGY_REST;
        if (has_positions(typed)) PUSH(a, &list, c);
        return list;
    }
    int64_t rows = 0;
    const bool spatial = n > 1 && has_positions(typed), has_batch = !is_step_program(typed->module);
    if (spatial) propagate_row_split(typed->module, &rows);
    EACH_NODE(node, main_body(typed->module))
        n_ops += node->n_in > 0 && !(node->op->flags & OP_VIEW);
    for (int stages = 1; stages <= min_i64(n, max_i64(n_ops, 1)); stages++)
        for (int ways = 1; n % stages == 0 && ways <= n / stages; ways++) {
            int rest = n / stages % ways ? 0 : n / stages / ways;
            int most = spatial && rest && leaves_room_for_positions(rows, rest) ? rest : rest > 0;
            for (int parts = 1; parts <= most; parts++) {
                c.split = (Strategy){
                    .pipeline = stages, .tensor = ways, .data = rest / parts, .spatial = parts};
                if (rest % parts == 0 && (has_batch || rest == 1)) PUSH(a, &list, c);
            }
        }
    return list;
}

typedef struct {
    const Lowering *typed;
    Arena *trial;
    Candidates all;
    bool *tried;
    IntVec ranking;   /* Of those tried: the fastest first, and equals in the order of `all`. */
    double enough_ms; /* A split that takes less ends the search. */
    Progress progress;
} Search;

static Search search_start(const Lowering *typed) {
    Arena *a = typed->module->arena;
    Search s = {.typed = typed, .trial = arena_child(a), .all = list_splits(typed)};
    s.tried = NEW_ARRAY(a, bool, s.all.n);
    return s;
}

static bool has_ended(const Search *s) {
    return s->ranking.n && s->all.at[s->ranking.at[0]].predicted_ms < s->enough_ms;
}

static Status try_split(Search *s, int index) {
    if (has_ended(s)) return STATUS_OK;
    Candidate *c = &s->all.at[index];
    const Lowering *scheduled = NULL;
    TRY(lower_candidate(s->trial, s->typed, FORM_SCHEDULED, c, &scheduled));
    arena_reset(s->trial);
    s->tried[index] = true;
    int at = s->ranking.n;
    PUSH(s->typed->module->arena, &s->ranking, index);
    for (; at > 0; at--) {
        int other = s->ranking.at[at - 1];
        double lead = s->all.at[other].predicted_ms - c->predicted_ms;
        if (lead < 0 || (lead == 0 && other < index)) break;
        s->ranking.at[at] = other;
    }
    s->ranking.at[at] = index;
    ctx_advance(s->typed->cx, &s->progress, 1);
    return STATUS_OK;
}

static bool is_prime(int n) {
    for (int divisor = 2; divisor * divisor <= n; divisor++)
        if (n % divisor == 0) return false;
    return n > 1;
}

/* So that the search needs no change for a further kind of split. */
typedef struct {
    int at[sizeof(Strategy) / sizeof(int)];
} SplitFactors;

static SplitFactors factors_of(Strategy s) {
    SplitFactors factors;
    memcpy(factors.at, &s, sizeof factors.at);
    return factors;
}

int count_differences(Strategy a, Strategy b) {
    SplitFactors x = factors_of(a), y = factors_of(b);
    int n = 0;
    for (int i = 0; i < COUNT_OF(x.at); i++) n += x.at[i] != y.at[i];
    return n;
}

/* Two factors share their ranks differently: by a prime, or in the next way that they can. */
static bool are_neighbours(Strategy a, Strategy b) {
    if (count_differences(a, b) != 2) return false;
    SplitFactors x = factors_of(a), y = factors_of(b);
    int shared = 1, low = 1, high = 1;
    for (int i = 0; i < COUNT_OF(x.at); i++) {
        if (x.at[i] != y.at[i]) shared *= x.at[i];
        if (x.at[i] < y.at[i]) low = x.at[i], high = y.at[i];
    }
    int next = low + 1;
    while (shared % next) next++;
    return next == high || (high % low == 0 && is_prime(high / low));
}

/* One factor has all the ranks. Such a pipeline is slow to lower, and seldom near the best. */
static bool is_starting_point(Strategy s) {
    SplitFactors factors = factors_of(s);
    int n = 0;
    for (int i = 0; i < COUNT_OF(factors.at); i++) n += factors.at[i] > 1;
    return n == 1 && s.pipeline == 1;
}

/* An untried neighbour of one of the fastest splits; -1 if there is none. */
static int next_neighbour(const Search *s) {
    for (int place = 0; place < min_i64(s->ranking.n, LEADERS_FOLLOWED); place++)
        for (int i = 0; i < s->all.n; i++)
            if (!s->tried[i] &&
                are_neighbours(s->all.at[s->ranking.at[place]].split, s->all.at[i].split))
                return i;
    return -1;
}

static Status descend(Search *s, const Strategy *near) {
    for (int i = 0; near && i < s->all.n; i++)
        if (count_differences(*near, s->all.at[i].split) == 1) TRY(try_split(s, i));
    for (int i = 0, n_near = s->ranking.n; !n_near && i < s->all.n; i++)
        if (is_starting_point(s->all.at[i].split)) TRY(try_split(s, i));
    for (int i; !has_ended(s) && (i = next_neighbour(s)) >= 0;) TRY(try_split(s, i));
    return STATUS_OK;
}

static Status predict_times(Search *s, bool of_all, const Strategy *near, Candidates *out) {
    s->progress = (Progress){
        .work = "Comparing splits", .unit = "splits", .done = s->ranking.n, .total = s->all.n};
    ctx_progress(s->typed->cx, s->progress);
    if (of_all || rank_count(s->typed->module, s->typed->options) <= MAX_RANKS_ALL_TRIED ||
        s->all.n <= 2) {
        for (int i = 0; i < s->all.n; i++)
            if (!s->tried[i]) TRY(try_split(s, i));
    } else {
        TRY(descend(s, near));
    }
    if (s->ranking.n < s->all.n) ctx_finish(s->typed->cx, s->progress);
    *out = (Candidates){0};
    for (int i = 0; i < s->ranking.n; i++)
        PUSH(s->typed->module->arena, out, s->all.at[s->ranking.at[i]]);
    return STATUS_OK;
}

Status rank_splits(const Lowering *typed, Candidates *out) {
    Search s = search_start(typed);
    return predict_times(&s, false, NULL, out);
}

Status find_best_time(const Lowering *typed, const Strategy *near, double enough_ms, double *ms) {
    Search s = search_start(typed);
    s.enough_ms = enough_ms;
    Candidates list;
    TRY(predict_times(&s, false, near, &list));
    *ms = list.at[0].predicted_ms;
    return STATUS_OK;
}

Status choose_split(const Lowering *typed, MemoryMeter *meter, Candidate *out, bool *fits,
                    Candidates *compared) {
    Search s = search_start(typed);
    Candidates list = s.all;
    if (list.n > 1) TRY(predict_times(&s, false, NULL, &list));
    TRY(settle_near_ties(typed, meter, list));
    *compared = list.n > 1 ? list : (Candidates){0};
    *out = list.at[0];
    *fits = true;
    if (surely_fits(typed)) return STATUS_OK;
    if (list.n < s.all.n) {
        TRY(fit_as_it_is(typed, meter, out));
        if (out->excess_bytes <= 0) return STATUS_OK;
        /* The fastest that fits may be anywhere. */
        TRY(predict_times(&s, true, NULL, &list));
        TRY(settle_near_ties(typed, meter, list));
        *compared = list;
    }
    TRY(fit_memory(typed, meter, list, out));
    *fits = out->excess_bytes <= 0;
    return STATUS_OK;
}

Lowering on_ranks(const Lowering *typed, int n_ranks) {
    LowerOptions *options = COPY_ARRAY(typed->module->arena, LowerOptions, typed->options, 1);
    options->n_ranks = n_ranks;
    Lowering other = *typed;
    other.options = options;
    return other;
}
