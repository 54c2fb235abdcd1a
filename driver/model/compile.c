#include "driver/model/compile.h"

#include "bind/steps.h"
#include "driver/model/oversize.h"
#include "lowering/canonical/cut.h"
#include "lowering/graph.h"
#include "lowering/search/fewest_ranks.h"

/* Up to here, every rank's memory is worked out. Beyond, that of those which stand for the rest. */
enum { MAX_RANKS_ALL_MEASURED = 16 };

/* Of the rank's tiles of the weights whose gradients are kept. */
static int64_t trained_bytes(const Module *lowered, int device) {
    int64_t bytes = 0;
    for (int f = 0; f < lowered->funcs.n; f++)
        EACH_NODE(n, &lowered->funcs.at[f]->body) {
            if (!node_is(n, &op_gradient)) continue;
            const Value *v = n->out[0];
            int position = mesh_position(v->layout->mesh, device);
            if (position < 0) continue;
            Tile tile = layout_tile(v->layout, &v->type, position);
            bytes += type_bytes(&tile.type);
        }
    return bytes;
}

/* By rank: the one that stands for it. Of a mesh's devices with equal shares, threads and limits,
 * the first has the largest tiles. */
static const int *choose_ranks(Arena *a, const Module *lowered, const LowerOptions *options) {
    int *chosen = NEW_ARRAY(a, int, lowered->assignment.n);
    for (int rank = 0; rank < lowered->assignment.n; rank++) chosen[rank] = -1;
    Map kinds = {0};
    for (int i = 0; i < lowered->meshes.n; i++) {
        const Mesh *mesh = lowered->meshes.at[i];
        for (int position = 0; position < mesh->n_devices; position++) {
            const int rank = lowered->assignment.at[mesh->devices[position]];
            int64_t kind[3 + MAX_MESH_DIMS] = {i, rank_threads(options, rank),
                                               rank_memory_limit(options, rank)};
            for (int d = mesh->n_dims - 1, rest = position; d >= 0; rest /= mesh->dims[d--].size)
                kind[3 + d] = dim_share(&mesh->dims[d], rest % mesh->dims[d].size);
            void **seen = map_slot(a, &kinds, kind, sizeof kind);
            if (!*seen) chosen[rank] = rank, *seen = &chosen[rank];
            if (chosen[rank] < 0) chosen[rank] = *(const int *)*seen;
        }
    }
    return chosen;
}

Status measure_ranks(Arena *a, const Module *lowered, const LowerOptions *options, Candidate *c) {
    const int n_ranks = lowered->assignment.n;
    const int *chosen = n_ranks > MAX_RANKS_ALL_MEASURED ? choose_ranks(a, lowered, options) : NULL;
    ModuleIndex index;
    TRY(index_module(a, lowered, &index));
    Arena *one_rank = arena_child(a);
    int64_t *peaks = NEW_ARRAY(a, int64_t, n_ranks);
    c->rank_peaks = peaks;
    c->peak_bytes = 0;
    c->excess_bytes = INT64_MIN;
    for (int rank = 0; rank < n_ranks; rank++) {
        if (chosen && chosen[rank] != rank) continue;
        const Target target = {.threads = rank_threads(options, rank)};
        RankProgram *program = NULL;
        TRY(bind_indexed_rank(one_rank, &index, rank, &target, &program));
        int64_t bytes = program->peak_bytes;
        if (options->moments) bytes += options->moments * trained_bytes(lowered, program->device);
        peaks[rank] = bytes;
        c->peak_bytes = max_i64(c->peak_bytes, bytes);
        const int64_t limit = rank_memory_limit(options, rank);
        if (limit && bytes - limit > c->excess_bytes)
            c->excess_bytes = bytes - limit, c->tightest_rank = rank;
        arena_reset(one_rank);
    }
    for (int rank = 0; chosen && rank < n_ranks; rank++)
        if (chosen[rank] >= 0) peaks[rank] = peaks[chosen[rank]];
    return STATUS_OK;
}

/* Then nothing is known of the ranks that could be added. */
static bool hosts_state_limits(const LowerOptions *options, int n_ranks) {
    for (int rank = 0; rank < n_ranks; rank++)
        if (stated_memory_limit(options, rank) != options->memory_limit) return true;
    return false;
}

static Status refuse_memory(const Lowering *typed, const Candidate *least) {
    const LowerOptions *options = typed->options;
    const Module *m = typed->module;
    Arena *a = m->arena;
    Strategy s = typed->placement.split;
    bool has_choice = !has_given_meshes(m, options);
    const char *advice = "split its meshes further, or use a smaller batch";
    if (options->resident.tiled.n) {
        advice = "use more ranks with smaller tiles, or a higher limit";
    } else if (has_choice && strategy_is_auto(options->split) && strategy_ranks(s) > 1) {
        advice = "use a smaller batch or a higher limit, or start again with inputs like these, "
                 "since the split was chosen for others";
    } else if (has_choice && hosts_state_limits(options, rank_count(m, options))) {
        advice = "other shares did not help, so use a smaller batch, or give the mesh "
                 "configuration more hosts or a higher memory_limit";
    } else if (has_choice) {
        /* A product that is given in full leaves no room for another count. */
        LowerOptions open = *options;
        bool fixed = s.pipeline > 0 && s.tensor > 0 && s.data > 0 && s.spatial > 0;
        if (fixed) open.split = (Strategy){0};
        Lowering other = *typed;
        other.options = &open;
        if (fixed) other.placement.split = open.split;
        RankCount count;
        TRY(fewest_ranks_that_fit(&other, measure_ranks, &count));
        const char *found = count.is_smallest ? "the smallest rank count that fits"
                                              : "the smallest rank count found to fit";
        advice = count.fitting
                     ? arena_printf(a, "%s is %d: use -n %d%s", found, count.fitting, count.fitting,
                                    fixed ? " --split auto" : "")
                     : arena_printf(a,
                                    "no rank count up to %d was found to fit%s, so use %sa smaller "
                                    "batch or a higher limit",
                                    count.searched_to,
                                    strategy_is_auto(open.split) ? "" : " with this split",
                                    count.searched_to < MAX_SUGGESTED_RANKS ? "more ranks, " : "");
    }
    const int64_t limit = rank_memory_limit(options, least->tightest_rank);
    return REFUSE(typed->cx, FILE_LOC(m->path),
                  "rank %d would need %s, above the memory limit of %s; %s", least->tightest_rank,
                  bytes_text(a, (double)(limit + least->excess_bytes)),
                  bytes_text(a, (double)limit), advice);
}

/* A rank's part of its host's memory is a guide: its neighbours may need less than theirs, and the
 * host may have swap. So it is exceeded rather than refused, up to what rank 0 has. */
static Status choose_what_fits(Lowering *l, Candidate *best, Candidates *compared) {
    bool fits = false;
    TRY(choose_split(l, measure_ranks, best, &fits, compared));
    if (fits) return STATUS_OK;
    const LowerOptions *strict = l->options;
    LowerOptions *lenient = COPY_ARRAY(&l->cx->arena, LowerOptions, strict, 1);
    lenient->overcommits = true;
    bool allows_more = false;
    for (int rank = rank_count(l->module, strict) - 1; rank >= 0; rank--)
        allows_more |= rank_memory_limit(lenient, rank) > rank_memory_limit(strict, rank);
    if (!allows_more) return refuse_memory(l, best);
    l->options = lenient;
    const int rank = best->tightest_rank;
    TRY(choose_split(l, measure_ranks, best, &fits, compared));
    if (!fits) return refuse_memory(l, best);
    ctx_notice(l->cx,
               "rank %d has %s of its host's memory, and no split keeps every rank within its "
               "own; going on, though memory may run out",
               rank, bytes_text(&l->cx->scratch, (double)rank_memory_limit(strict, rank)));
    return STATUS_OK;
}

Status compile_typed(Lowering *l, const Placement *kept, Compiled *out) {
    if (kept)
        l->placement = (Placement){.split = kept->split,
                                   .microbatches = l->placement.microbatches,
                                   .cuts = kept->cuts,
                                   .shares = kept->shares};
    Candidate best;
    Candidates compared;
    TRY(choose_what_fits(l, &best, &compared));
    l->placement.split = best.split;
    l->placement.microbatches = best.microbatches;
    l->placement.shares = best.shares;
    if (!best.lowering) TRY(lower_to(l, FORM_LOWERED));
    const Lowering *done = best.lowering ? best.lowering : l;
    if (l->options->microbatches > done->placement.microbatches)
        ctx_notice(l->cx,
                   "--microbatches %d: a batch with fewer rows is cut into one piece for each",
                   l->options->microbatches);
    *out = (Compiled){.lowered = done->module,
                      .placement = done->placement,
                      .shape_inputs = done->shape_inputs,
                      .rest = done->rest,
                      .assumes_unclamped = done->assumes_unclamped,
                      .predicted_ms = done->predicted_ms,
                      .compared = compared};
    return check_communication(l->cx, done->module);
}

/* A part's rows need not be the batch's, nor independent. */
static void leave_microbatches_open(Lowering *l) {
    LowerOptions *open = COPY_ARRAY(&l->cx->arena, LowerOptions, l->options, 1);
    open->microbatches = l->placement.microbatches = 0;
    l->options = open;
}

const LowerOptions *with_cuts_at_slices(Arena *a, const LowerOptions *options) {
    LowerOptions *copy = COPY_ARRAY(a, LowerOptions, options, 1);
    copy->cuts_at_slices = true;
    return copy;
}

Status compile_rest(Ctx *cx, const Rest *rest, const LowerOptions *options,
                    const NamedTensors *inputs, const Placement *kept, Compiled *out) {
    Lowering l = lowering_start(cx, module_clone(&cx->arena, rest->module), options,
                                (Shapes){.inputs = *inputs});
    l.may_cut = true;
    leave_microbatches_open(&l);
    const Status status = lower_until(&l, STAGE_DISTRIBUTION);
    if (status == STATUS_REFUSED && l.assumes_unclamped)
        return compile_rest(cx, rest, with_cuts_at_slices(&cx->arena, options), inputs, kept, out);
    TRY(status);
    return compile_typed(&l, kept, out);
}

Status compile(Ctx *cx, const Module *source, const LowerOptions *options, Shapes shapes,
               const Placement *kept, Compiled *out) {
    Lowering l = {0};
    const Status status = lower_checking_sizes(cx, source, options, shapes, &l);
    /* The ops after a Slice may suit only the size that it is clamped to. */
    if (status == STATUS_REFUSED && l.assumes_unclamped)
        return compile(cx, source, with_cuts_at_slices(&cx->arena, options), shapes, kept, out);
    TRY(status);
    if (l.rest && options->microbatches) {
        ctx_notice(cx, "--microbatches is left to the compiler, since data decides shapes");
        leave_microbatches_open(&l);
    }
    return compile_typed(&l, kept, out);
}
