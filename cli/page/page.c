#include "cli/page/page.h"

#include <math.h>
#include <stdlib.h>

#include "base/files/out_file.h"
#include "cli/output/explain_shares.h"
#include "cli/output/report.h"
#include "lowering/graph.h"

enum { MAX_INPUTS = 6, MAX_MESHES = 32, MAX_ROWS = 10 };

static void put_rest(Text *page, int shown, int all) {
    if (all > shown) text_printf(page, "<p class=\"note\">And %d more.</p>", all - shown);
}

static void put_bar(Text *page, double share) {
    text_printf(page, "<td class=\"bar\"><i style=\"width:%.1f%%\"></i></td>", 100 * share);
}

static void put_head(Text *page, const char *path, const Compiled *compiled) {
    Arena *a = page->arena;
    const char *title = html_name(a, basename(path), LONG_NAME);
    text_printf(page,
                "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
                "<meta http-equiv=\"Content-Security-Policy\" "
                "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
                "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
                "<title>%s: %s</title>\n<style>\n%s</style></head><body>\n"
                "<header><h1>%s <span>on %s</span></h1>\n<p class=\"type\">",
                title, distribution_text(a, compiled), page_style, title,
                distribution_text(a, compiled));
    const ValueVec inputs = main_body(compiled->lowered)->args;
    for (int i = 0; i < min_i64(inputs.n, MAX_INPUTS); i++)
        text_printf(page, "<span>%s: %s</span> ", html_name(a, inputs.at[i]->name, LONG_NAME),
                    type_text(a, &inputs.at[i]->type));
    if (inputs.n > MAX_INPUTS) text_printf(page, "and %d more", inputs.n - MAX_INPUTS);
    text_put(page, "</p></header>\n");
}

static void put_figure(Text *page, const char *value, const char *label) {
    text_printf(page, "<div><dt>%s</dt><dd>%s</dd></div>", label, value);
}

static void put_summary(Text *page, const Explanation *e) {
    Arena *a = page->arena;
    const Timeline *t = &e->timeline;
    double peak = 0, weights = 0, busy = 0;
    for (int i = 0; i < e->ranks.n; i++) {
        peak = fmax(peak, (double)e->ranks.at[i].peak_bytes);
        weights += (double)e->ranks.at[i].weight_bytes;
    }
    for (int i = 0; i < t->rows.n; i++)
        busy += t->rows.at[i].busy_ms * t->rows.at[i].mesh->n_devices / e->ranks.n;
    text_put(page, "<dl>");
    put_figure(page, duration_text(a, t->total_ms), "Predicted time");
    put_figure(page, arena_printf(a, "%.0f%%", busy > 0 ? 100 * busy / t->total_ms : 0),
               "Ranks busy");
    put_figure(page, bytes_text(a, peak), "Fullest rank");
    put_figure(page, bytes_text(a, weights), "Weights on all ranks");
    put_figure(page, bytes_text(a, total_bytes(&e->traffic)), "Traffic per run");
    text_put(page, "</dl>\n");
    if (e->fewer_hosts.hosts.n)
        text_printf(page, "<p class=\"advice\">%s</p>\n", fewer_hosts_text(a, &e->fewer_hosts));
    if (e->advice) text_printf(page, "<p class=\"advice\">%s</p>\n", e->advice);
}

/* An exporter's own name for a node says little, so its scope is shown where it has one. */
static const char *op_name(Arena *a, const Node *n) {
    if (!n) return "";
    StringVec aliases = n->origin->aliases;
    return html_name(a, aliases.n ? aliases.at[aliases.n - 1] : node_label(a, n), LONG_NAME);
}

static void put_meshes(Text *page, const Module *m, const Explanation *e) {
    Arena *a = page->arena;
    if (!e->meshes.n) return;
    text_put(page, "<section id=\"meshes\"><h2>Meshes and stages</h2><div class=\"wide\"><table>\n"
                   "<tr><th>Mesh<th>Shape<th>Ranks<th class=\"n\">Ops<th class=\"n\">Weights split"
                   "<th>First op<th>Last op\n");
    for (int i = 0; i < min_i64(e->meshes.n, MAX_MESHES); i++) {
        const MeshSummary *s = &e->meshes.at[i];
        text_printf(page, "<tr><td><b>%s</b><td class=\"line\">",
                    html_name(a, s->mesh->name, LONG_NAME));
        for (int d = 0; d < s->mesh->n_dims; d++)
            text_printf(page, "%s%s=%d%s", d ? " × " : "",
                        html_name(a, s->mesh->dims[d].name, SHORT_NAME), s->mesh->dims[d].size,
                        dim_shares_text(a, &s->mesh->dims[d]));
        text_printf(page,
                    "%s<td class=\"line\">%s<td class=\"n\">%d<td class=\"n\">%d of %d<td "
                    "class=\"names\">%s"
                    "<td class=\"names\">%s\n",
                    s->mesh->n_dims ? "" : "one rank",
                    html_name(a, ranks_text(a, m, s->mesh), 2 * SHORT_NAME), s->n_ops,
                    s->n_split_weights, s->n_weights, op_name(a, s->first_op),
                    op_name(a, s->last_op));
    }
    text_put(page, "</table></div>");
    put_rest(page, MAX_MESHES, e->meshes.n);
    text_put(page, "</section>\n");
}

static void put_shares(Text *page, const Explanation *e) {
    const ShareRows rows = share_rows(page->arena, e->shares);
    if (!rows.n) return;
    double most = 0;
    for (int i = 0; i < rows.n; i++) most = fmax(most, rows.at[i].first->work);
    text_put(page, "<section id=\"shares\"><h2>Each rank's share</h2><div class=\"wide\"><table>\n"
                   "<tr><th>Ranks<th>Hosts<th class=\"n\">Memory limit<th class=\"n\">Speed"
                   "<th class=\"n\">Work<th>\n");
    for (const ShareRow *r = rows.at; r < rows.at + min_i64(rows.n, MAX_MESHES); r++) {
        text_printf(page, "<tr><td>%s<td>%s<td class=\"n\">%s<td class=\"n\">%s<td class=\"n\">%s",
                    r->ranks, r->hosts, r->memory_limit, r->speed, r->work);
        put_bar(page, most > 0 ? r->first->work / most : 0);
    }
    text_put(page, "</table></div>");
    put_rest(page, MAX_MESHES, rows.n);
    text_put(page, "</section>\n");
}

static int heaviest_first(const void *left, const void *right) {
    const TransferSummary *x = left, *y = right;
    return x->bytes != y->bytes ? (x->bytes < y->bytes) - (x->bytes > y->bytes)
                                : strcmp(x->key, y->key);
}

/* The compiler's transfers of one kind and type make one row. The program's own keep their keys.
 * Here a row's key is its first two cells. */
static void put_transfers(Text *page, const Explanation *e) {
    Arena *a = page->arena;
    TransferSummary *rows = NEW_ARRAY(a, TransferSummary, e->traffic.transfers.n);
    int n_rows = 0;
    Map by_key = {0};
    for (int i = 0; i < e->traffic.transfers.n; i++) {
        TransferSummary t = e->traffic.transfers.at[i];
        t.key = arena_printf(a, "%s%s<td class=\"type\">%s",
                             html_name(a, same_text(t.kind, "send") ? t.key : t.kind, LONG_NAME),
                             t.per_trip ? ", per trip" : "", type_text(a, t.type));
        void **slot = map_slot_name(a, &by_key, t.key);
        TransferSummary *row = *slot = *slot ? *slot : &rows[n_rows++];
        *row = (TransferSummary){
            .key = t.key, .count = row->count + t.count, .bytes = row->bytes + t.bytes};
    }
    if (!n_rows) return;
    qsort(rows, (size_t)n_rows, sizeof *rows, heaviest_first);
    text_put(page, "<section id=\"transfers\"><h2>What is sent</h2><div class=\"wide\"><table>\n"
                   "<tr><th>Transfer<th>Tensor<th class=\"n\">Times<th class=\"n\">Traffic<th>\n");
    for (int i = 0; i < min_i64(n_rows, MAX_ROWS); i++) {
        const TransferSummary *t = &rows[i];
        text_printf(page, "<tr><td>%s<td class=\"n\">%d<td class=\"n\">%s", t->key, t->count,
                    bytes_text(a, (double)t->bytes));
        put_bar(page, (double)t->bytes / (double)max_i64(rows[0].bytes, 1));
    }
    text_put(page, "</table></div>");
    put_rest(page, MAX_ROWS, n_rows);
    text_put(page, "</section>\n");
}

static void put_alternatives(Text *page, const Compiled *compiled, const Explanation *e) {
    Arena *a = page->arena;
    if (e->alternatives.n < 2) return;
    Candidates rows = leading_alternatives(a, compiled, e, MAX_ROWS);
    double slowest = rows.at[rows.n - 1].predicted_ms;
    text_put(page, "<section id=\"splits\"><h2>Other splits</h2><div class=\"wide\"><table>\n"
                   "<tr><th>--split<th class=\"n\">Fullest rank<th class=\"n\">Predicted<th>\n");
    EACH_ITEM(const Candidate, c, &rows) {
        text_printf(page, "<tr%s><td class=\"type\">%s<td class=\"n\">%s<td class=\"n\">%s",
                    is_chosen(compiled, c) ? " class=\"chosen\"" : "", strategy_text(a, c->split),
                    bytes_text(a, (double)c->peak_bytes), duration_text(a, c->predicted_ms));
        put_bar(page, slowest > 0 ? c->predicted_ms / slowest : 0);
    }
    text_put(page, "</table></div>");
    put_rest(page, rows.n, e->alternatives.n);
    text_put(page, "</section>\n");
}

static void put_foot(Text *page, const CostModel *model) {
    const Costs *c = &model->costs;
    text_put(page, "<footer>Times come from a model, not a measurement: ");
    if (model->are_alike)
        text_printf(page, "%d thread%s per rank, each of %g GFLOP/s and %g GB/s; ", model->threads,
                    plural(model->threads), c->gflops, c->memory_gbps);
    else
        text_put(page, "each rank's own threads and costs; ");
    text_printf(page, "%g µs and %g GB/s between ranks", c->host_latency_us, c->host_gbps);
    if (model->host_of_rank.n)
        text_printf(page, " of a host, and %g µs and %g GB/s between hosts", c->network_latency_us,
                    c->network_gbps);
    else
        text_put(page, ", all on one host");
    if (!model->are_alike) text_put(page, ", except where the configuration gives a rank its own");
    text_put(
        page,
        ". A loop without a constant count is taken to run once. Written by meshc " MESHC_VERSION
        ".</footer>\n</body></html>\n");
}

Status page_write(Arena *a, const char *path, const Model *model, const Compiled *compiled,
                  const Explanation *e) {
    Text page = {.arena = a};
    put_head(&page, model->source->path, compiled);
    put_summary(&page, e);
    put_timeline(&page, &e->timeline, compiled->placement.microbatches);
    text_put(&page, "<div class=\"pair\">");
    put_memory(&page, e);
    put_traffic(&page, e);
    text_put(&page, "</div>");
    put_meshes(&page, compiled->lowered, e);
    put_shares(&page, e);
    put_tensor_groups(&page, &e->tensor_groups, compiled->placement.microbatches);
    text_put(&page, "<div class=\"pair\">");
    put_transfers(&page, e);
    put_alternatives(&page, compiled, e);
    text_put(&page, "</div>");
    put_foot(&page, &e->timeline.model);
    return write_whole_file(a, path, page.data, page.length);
}
