#include "driver/explain/explain.h"

#include <inttypes.h>
#include <stdio.h>

#include "cli/output/explain_json.h"
#include "cli/output/explain_shares.h"
#include "cli/output/report.h"
#include "cli/page/page.h"
#include "cli/start.h"
#include "driver/model/tiled.h"
#include "ir/text.h"
#include "lowering/canonical/cut.h"
#include "lowering/graph.h"
#include "lowering/names.h"

static void print_name_list(Arena *a, const char *what, StringVec names) {
    for (int i = 0; i < names.n; i++)
        printf("%-7s %s\n", i ? "  or" : what, printable(a, names.at[i]));
}

static void print_names(Arena *a, const Module *m) {
    StringVec names = {0};
    for (int f = 0; f < m->funcs.n; f++) {
        const Region *body = &m->funcs.at[f]->body;
        for (int i = 0; body == main_body(m) && i < body->args.n; i++) {
            value_names(a, body->args.at[i], &names);
            print_name_list(a, "input", names);
        }
        EACH_NESTED_NODE(n, body) {
            bool is_weight = node_is(n, &op_Constant);
            node_names(a, n, &names);
            if (!is_weight) print_name_list(a, "node", names);
            for (int i = 0; i < n->n_out; i++) {
                value_names(a, n->out[i], &names);
                print_name_list(a, is_weight ? "weight" : "value", names);
            }
        }
    }
}

static void print_meshes(Arena *a, const Module *m, const Explanation *e) {
    puts("\nMeshes");
    for (int i = 0; i < e->meshes.n; i++) {
        const MeshSummary *s = &e->meshes.at[i];
        printf("  %s [", printable(a, s->mesh->name));
        for (int d = 0; d < s->mesh->n_dims; d++)
            printf("%s%s=%d%s", d ? ", " : "", printable(a, s->mesh->dims[d].name),
                   s->mesh->dims[d].size, dim_shares_text(a, &s->mesh->dims[d]));
        printf("] on rank%s %s: %d op%s, %d of %d weights split\n", plural(s->mesh->n_devices),
               ranks_text(a, m, s->mesh), s->n_ops, plural(s->n_ops), s->n_split_weights,
               s->n_weights);
        if (s->n_ops)
            printf("    from %s\n    to   %s\n", printable(a, node_label(a, s->first_op)),
                   printable(a, node_label(a, s->last_op)));
    }
}

static void print_shares(Arena *a, const Explanation *e) {
    const ShareRows rows = share_rows(a, e->shares);
    if (rows.n)
        printf("\nShares\n  %-11s %-11s %7s %7s %13s\n", "rank", "host", "speed", "work",
               "memory limit");
    EACH_ITEM(const ShareRow, r, &rows)
        printf("  %-11s %-11s %7s %7s %13s\n", r->ranks, r->hosts, r->speed, r->work,
               r->memory_limit);
}

static void print_manual_regions(const Explanation *e) {
    if (e->manual_regions.n) puts("\nManual regions");
    for (int i = 0; i < e->manual_regions.n; i++) {
        const ManualSummary *s = &e->manual_regions.at[i];
        printf("  line %d:", node_loc(s->node).line);
        for (int k = 0; k < COUNT_OF(analysis_keys); k++)
            printf(" %s %s,", analysis_keys[k],
                   node_int(s->node, analysis_keys[k], 0) ? "true" : "false");
        puts(s->proven ? " proven" : " unproven, so not all of its DMAs may be listed");
    }
}

static void print_ranks(Arena *a, const Explanation *e) {
    printf("\nMemory\n  %-11s %10s %10s\n", "rank", "weights", "peak");
    for (int rank = 0, end; rank < e->ranks.n; rank = end) {
        const RankSummary *r = &e->ranks.at[rank];
        for (end = rank + 1; end < e->ranks.n && memcmp(r, &e->ranks.at[end], sizeof *r) == 0;)
            end++;
        printf("  %-11s %10s %10s\n",
               end > rank + 1 ? arena_printf(a, "%d-%d", rank, end - 1)
                              : arena_printf(a, "%d", rank),
               bytes_text(a, (double)r->weight_bytes), bytes_text(a, (double)r->peak_bytes));
    }
}

/* As --tile has it. */
static const char *tiles_text(Arena *a, const Layout *layout, const Type *type) {
    Text text = {.arena = a};
    for (int axis = 0; axis < max_i64(type->rank, 1); axis++) {
        int parts = 1;
        for (int d = 0; d < layout->mesh->n_dims; d++)
            if (layout->splits[d].kind != SPLIT_WHOLE && layout->splits[d].axis == axis)
                parts *= layout->mesh->dims[d].size;
        text_printf(&text, "%s%d", axis ? "x" : "the callers' tiles ", parts);
    }
    return text.data;
}

static const char *place_text(Arena *a, const Layout *layout, const Type *type) {
    if (same_text(layout->mesh->name, HOST_MESH)) return "rank 0";
    if (after_prefix(layout->mesh->name, TILE_MESH_PREFIX)) return tiles_text(a, layout, type);
    const char *name = printable(a, layout->mesh->name);
    Layout shown = *layout;
    shown.star = false;
    for (int d = 0; d < shown.mesh->n_dims; d++)
        if (shown.splits[d].kind == SPLIT_LISTED) shown.splits[d].kind = SPLIT_AXIS;
    if (layout_is_replicated(&shown, type)) return name;
    return arena_printf(a, "%s %s%s", name, printable(a, layout_text(a, &shown, type->rank, false)),
                        layout_is_listed(layout) ? ", the ranges that it reads" : "");
}

static void print_transfer(Arena *a, const TransferSummary *t) {
    printf("  %10s in %" PRId64 " message%s  %s: %s%s, %s -> %s", bytes_text(a, (double)t->bytes),
           t->messages, plural(t->messages), printable(a, t->key),
           t->count > 1 ? arena_printf(a, "%d x ", t->count) : "", type_text(a, t->type),
           place_text(a, t->from, t->type), place_text(a, t->to, t->type));
    if (t->per_trip && t->trips != TRIPS_UNKNOWN) printf("; %" PRId64 " trips", t->trips);
    if (t->sweeps) printf(" of %" PRId64 " sweeps each", t->sweeps);
    putchar('\n');
    for (int i = 0; i < t->gathered_for.n; i++)
        printf("  %10s gathered for %s\n", "", printable(a, t->gathered_for.at[i]));
}

static void print_transfers(Arena *a, const Traffic *traffic, bool per_trip) {
    const TransferSummary *all = traffic->transfers.at;
    int64_t messages = 0, n_listed = 0;
    double bytes = 0;
    for (int i = 0; i < traffic->transfers.n; i++)
        if (all[i].per_trip == per_trip)
            bytes += (double)all[i].bytes, messages += all[i].messages, n_listed++;
    if (per_trip && !n_listed) return;
    printf("\nTransfers%s: %s in all, in %" PRId64 " message%s\n",
           per_trip ? " in each trip of a loop" : "", bytes_text(a, bytes), messages,
           plural(messages));
    for (int i = 0; i < traffic->transfers.n; i++)
        if (all[i].per_trip == per_trip) print_transfer(a, &all[i]);
}

static void print_files(Arena *a, const Module *lowered) {
    const NodeVec tiles = file_tile_nodes(a, lowered);
    Map seen[2] = {0};
    for (int i = 0; i < tiles.n; i++) {
        const Node *n = tiles.at[i];
        const char *name = node_string(n, "name", "");
        void **slot = map_slot_name(a, &seen[n->n_in], name);
        if (*slot) continue;
        *slot = tiles.at[i];
        if (i == 0)
            puts("\nFiles, of which each rank moves its own tiles (only under `meshc run`)");
        printf("  %s %s: %s\n", n->n_in ? "output" : "input", printable(a, name),
               place_text(a, n->out[0]->layout, &n->out[0]->type));
    }
}

static void print_alternatives(Arena *a, const Compiled *compiled, const Explanation *e) {
    if (e->alternatives.n < 2) return;
    printf("\nSplits\n    %-32s %13s %12s %12s\n", "", "micro-batches", "predicted ms",
           "peak memory");
    Candidates rows = leading_alternatives(a, compiled, e, MAX_SHOWN_ALTERNATIVES);
    EACH_ITEM(const Candidate, c, &rows) {
        printf("  %c %-32s %13d %12.4g %12s\n", is_chosen(compiled, c) ? '*' : ' ',
               strategy_text(a, c->split), c->chosen_microbatches, c->predicted_ms,
               bytes_text(a, (double)c->peak_bytes));
    }
}

static void print_cut(Arena *a, const Rest *rest) {
    if (!rest) return;
    const CutSummary cut = summarise_cut(rest);
    printf("\nCut\n  at %s: %s decides a shape\n", printable(a, loc_text(a, rest->loc)),
           rest->wanted);
    printf("  %d value%s of %s in all pass through rank 0 to the %d op%s that follow%s\n",
           cut.n_values, plural(cut.n_values), bytes_text(a, (double)cut.bytes), cut.n_ops,
           plural(cut.n_ops), cut.n_ops == 1 ? "s" : "");
    puts("  Those are lowered during the run, and may be cut again. All else here is about the "
         "first part.");
}

static void print_text(Arena *a, const Compiled *compiled, const Explanation *e) {
    printf("%s: predicted %.4g ms\n", distribution_text(a, compiled), compiled->predicted_ms);
    print_cut(a, compiled->rest);
    print_meshes(a, compiled->lowered, e);
    print_shares(a, e);
    print_manual_regions(e);
    print_ranks(a, e);
    print_files(a, compiled->lowered);
    print_transfers(a, &e->traffic, false);
    print_transfers(a, &e->traffic, true);
    print_alternatives(a, compiled, e);
    if (e->fewer_hosts.hosts.n) printf("\n%s\n", fewer_hosts_text(a, &e->fewer_hosts));
    if (e->advice) printf("\n%s\n", e->advice);
}

static Status run(Ctx *cx, const Args *args) {
    Model model;
    if (args->names) {
        TRY(model_open(cx, args->operand, NULL, &args->lowering, &model));
        print_names(&cx->arena, model.source);
        return STATUS_OK;
    }
    NamedTensors inputs;
    TRY(start_alone_tiled(cx, args, &model, &inputs));
    Compiled compiled;
    TRY(model_lower(cx, &model, &inputs, NULL, &compiled));
    TRY(tiles_check_model(cx, &model, &compiled));
    Explanation e;
    TRY(explain(cx, &model, &inputs, &compiled, args->html != NULL, &e));
    if (args->html) TRY(page_write(&cx->arena, args->html, &model, &compiled, &e));
    if (args->json) return print_json(cx, explanation_json(&cx->arena, &compiled, &e));
    if (args->html)
        printf("%s: %s\n", printable(&cx->arena, args->html),
               distribution_text(&cx->arena, &compiled));
    else
        print_text(&cx->arena, &compiled, &e);
    return STATUS_OK;
}

DEFINE_COMMAND(explain, .operand = "MODEL",
               .summary = "Show placement, memory, traffic and predicted time, without running",
               .options = LOWERING_OPTIONS "--carry --tile --json --html --names ");
