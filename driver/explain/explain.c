#include "driver/explain/explain.h"

#include <math.h>

#include "bind/steps.h"
#include "driver/explain/alike.h"
#include "ir/by_name.h"
#include "lowering/cost/shares.h"
#include "lowering/graph.h"
#include "ops/build.h"

/* Twice the ranks help if they are predicted to take less than this share of the time. */
static const double HELPFUL_SHARE = 0.9;

/* Beyond this, ranks that are alike share the memory plan of the first. */
enum { MAX_RANKS_ALL_PLANNED = 64 };

static MeshSummary summarise_mesh(const Mesh *mesh, const Region *body, int microbatches) {
    MeshSummary s = {mesh};
    EACH_NESTED_NODE(n, body) {
        if (!(n->op->prepare || node_is(n, &op_per_device)) || node_has(n, OP_VIEW)) continue;
        if (is_file_tile(n)) continue;
        if (n->n_out && value_stored(n->out[0])) {
            s.n_weights += n->out[0]->type.rank > 0;
            s.n_split_weights += !layout_is_replicated(n->out[0]->layout, &n->out[0]->type);
            continue;
        }
        s.n_ops++;
        s.last_op = n;
        if (!s.first_op) s.first_op = s.last_op;
    }
    s.n_ops = (int)ceil_div(s.n_ops, max_i64(microbatches, 1));
    return s;
}

static Status summarise_ranks(Arena *a, const ModuleIndex *index, const LowerOptions *options,
                              Explanation *out) {
    const Module *lowered = index->module;
    int n_ranks = lowered->assignment.n;
    const int *alike = n_ranks > MAX_RANKS_ALL_PLANNED ? find_alike_devices(a, lowered) : NULL;
    out->ranks.at = NEW_ARRAY(a, RankSummary, n_ranks);
    out->ranks.n = out->ranks.capacity = n_ranks;
    Arena *one_rank = arena_child(a);
    Progress progress = {
        .work = "Planning memory", .unit = "ranks", .done = 0, .total = lowered->assignment.n};
    ctx_progress(a->cx, progress);
    for (int device = 0; device < n_ranks; device++) {
        int rank = lowered->assignment.at[device];
        const int threads = rank_threads(options, rank);
        const int model = alike ? lowered->assignment.at[alike[device]] : rank;
        if (model != rank && rank_threads(options, model) == threads) {
            out->ranks.at[rank] = out->ranks.at[model];
        } else {
            RankProgram *p = NULL;
            TRY(bind_indexed_rank(one_rank, index, rank, &(Target){.threads = threads}, &p));
            out->ranks.at[rank] = (RankSummary){.weight_bytes = p->weight_bytes,
                                                .peak_bytes = p->peak_bytes,
                                                .working_bytes = p->working_bytes};
            arena_reset(one_rank);
        }
        ctx_advance(a->cx, &progress, 1);
    }
    return STATUS_OK;
}

static Status advise(const Lowering *typed, Explanation *out) {
    if (typed->options->resident.tiled.n)
        return STATUS_OK; /* Other ranks would have other tiles. */
    int n = typed->options->n_ranks, fewer = n / 2;
    const Strategy *best = &out->alternatives.at[0].split;
    double now = out->alternatives.at[0].predicted_ms, other = 0;
    if (fewer >= ranks_needed(typed->module, typed->options)) {
        const Lowering halved = on_ranks(typed, fewer);
        TRY(find_best_time(&halved, best, 0, &other));
        if (now > HELPFUL_SHARE * other) {
            out->advice = arena_printf(
                typed->module->arena,
                "More ranks will not help the time: with %d it is already predicted at %.3g ms.",
                fewer, other);
            return STATUS_OK;
        }
    }
    if (2 * n > MAX_DEVICES) return STATUS_OK;
    const Lowering doubled = on_ranks(typed, 2 * n);
    TRY(find_best_time(&doubled, best, HELPFUL_SHARE * now, &other));
    if (other > HELPFUL_SHARE * now)
        out->advice = arena_printf(
            typed->module->arena,
            "More ranks will not help the time: with %d it is predicted at %.3g ms.", 2 * n, other);
    return STATUS_OK;
}

/* The same as were compiled, so that no dimension is guessed and announced again. */
static Shapes shapes_as_compiled(Ctx *cx, const Model *model, const NamedTensors *inputs,
                                 const Module *lowered) {
    Shapes shapes = {.dims = model_shapes(&cx->arena, model, inputs).dims};
    const ValueVec args = main_body(lowered)->args;
    const Map by_name = tensors_by_name(&cx->arena, inputs);
    for (int i = 0; i < args.n; i++) {
        const NamedTensor *given = map_get_name(&by_name, args.at[i]->name);
        PUSH(&cx->arena, &shapes.inputs,
             given ? *given : (NamedTensor){args.at[i]->name, {args.at[i]->type}});
    }
    return shapes;
}

static void sort_by_time(Candidates all) {
    for (int i = 1; i < all.n; i++) {
        const Candidate c = all.at[i];
        int at = i;
        for (; at > 0 && all.at[at - 1].predicted_ms > c.predicted_ms; at--)
            all.at[at] = all.at[at - 1];
        all.at[at] = c;
    }
}

/* Of the split that was asked for, and those that fit. */
static double best_time(const Compiled *compiled, const Explanation *e) {
    double ms = compiled->predicted_ms;
    for (int i = 0; i < e->alternatives.n; i++)
        if (e->alternatives.at[i].excess_bytes <= 0)
            ms = fmin(ms, e->alternatives.at[i].predicted_ms);
    return ms;
}

static Status compare_splits(const Lowering *typed, const Compiled *compiled, Explanation *out) {
    out->alternatives = compiled->compared;
    if (!out->alternatives.n) TRY(rank_splits(typed, &out->alternatives));
    if (typed->options->n_ranks > MAX_RANKS_ALL_TRIED)
        out->alternatives =
            leading_alternatives(typed->module->arena, compiled, out, MAX_SHOWN_ALTERNATIVES);
    Progress progress = {
        .work = "Planning memory", .unit = "splits", .done = 0, .total = out->alternatives.n};
    ctx_progress(typed->cx, progress);
    for (int i = 0; i < out->alternatives.n; i++) {
        Candidate *c = &out->alternatives.at[i];
        /* Memory limits may have given it other shares than it was compared with. */
        if (is_chosen(compiled, c)) c->shares = compiled->placement.shares;
        TRY(measure_memory(typed, measure_ranks, c));
        ctx_advance(typed->cx, &progress, 1);
    }
    sort_by_time(out->alternatives);
    TRY(find_hosts_to_leave_out(typed, best_time(compiled, out), &out->fewer_hosts));
    /* Where ranks differ, their number alone says little. */
    const bool is_moot =
        out->fewer_hosts.hosts.n || ranks_differ(typed->options, typed->options->n_ranks);
    return is_moot ? STATUS_OK : advise(typed, out);
}

Status explain(Ctx *cx, const Model *model, const NamedTensors *inputs, const Compiled *compiled,
               bool with_figures, Explanation *out) {
    Arena *a = &cx->arena;
    const Module *m = compiled->lowered;
    *out = (Explanation){0};
    ModuleIndex index;
    TRY(index_module(a, m, &index));
    out->traffic = count_transfers(a, &index);
    EACH_NODE(call, main_body(m)) {
        if (call->op->syntax != SYNTAX_CALL || is_own_mesh(call->mesh)) continue;
        const Region *body = &module_find_func(m, node_string(call, "callee", ""))->body;
        PUSH(a, &out->meshes, summarise_mesh(call->mesh, body, compiled->placement.microbatches));
        EACH_NESTED_NODE(n, body) {
            if (!node_is(n, &op_per_device)) continue;
            const char *doubt = NULL;
            TRY(count_dmas(a, m, n, &out->traffic, &doubt));
            PUSH(a, &out->manual_regions, (ManualSummary){n, !doubt});
        }
    }
    TRY(summarise_ranks(a, &index, model->options, out));
    bool has_choice = !has_given_meshes(model->source, model->options);
    const bool is_unequal = has_unequal_shares(m, model->options);
    if (!has_choice && !with_figures && !is_unequal) return STATUS_OK;
    LowerOptions *options = COPY_ARRAY(a, LowerOptions, model->options, 1);
    options->split = (Strategy){0};
    options->n_ranks = m->assignment.n;
    Lowering typed;
    TRY(lower_until_split(cx, model->source, options, shapes_as_compiled(cx, model, inputs, m),
                          &typed));
    if (is_unequal) out->shares = list_rank_shares(a, &typed, m);
    if (has_choice) TRY(compare_splits(&typed, compiled, out));
    if (!with_figures) return STATUS_OK;
    out->tensor_groups = list_tensor_groups(a, m);
    return predict_timeline(&typed, compiled, &out->timeline);
}

bool is_chosen(const Compiled *compiled, const Candidate *c) {
    return memcmp(&c->split, &compiled->placement.split, sizeof c->split) == 0;
}

Candidates leading_alternatives(Arena *a, const Compiled *compiled, const Explanation *e,
                                int most) {
    Candidates list = {0};
    for (int i = 0; i < e->alternatives.n; i++)
        if (i < most || is_chosen(compiled, &e->alternatives.at[i]))
            PUSH(a, &list, e->alternatives.at[i]);
    return list;
}
