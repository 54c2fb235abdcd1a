#include "cli/output/explain_json.h"

#include "formats/json.h"
#include "lowering/canonical/cut.h"

const char *const analysis_keys[2] = {"has_communication", "has_custom_barrier"};

/* It lives until the arena ends, so that a lack of memory while it is filled leaks nothing. */
static json_t *new_list(Arena *a) { return json_keep(a, json_array()); }

static json_t *ints_json(Arena *a, const int *numbers, int n) {
    json_t *list = new_list(a);
    for (int i = 0; i < n; i++) json_array_append_new(list, json_integer(numbers[i]));
    return list;
}

static json_t *dimensions_json(Arena *a, const Mesh *mesh) {
    json_t *list = new_list(a);
    for (const MeshDim *dim = mesh->dims; dim < mesh->dims + mesh->n_dims; dim++)
        json_array_append_new(
            list, json_pack("{ss si sO?}", "name", json_safe(a, dim->name), "size", dim->size,
                            "shares", dim->shares ? ints_json(a, dim->shares, dim->size) : NULL));
    return list;
}

static json_t *shares_json(Arena *a, RankShares shares) {
    json_t *list = new_list(a);
    for (int rank = 0; rank < shares.n; rank++) {
        const RankShare *s = &shares.at[rank];
        json_array_append_new(list,
                              json_pack("{si si sf sf so?}", "rank", rank, "host", s->host, "speed",
                                        s->speed, "work", s->work, "memory_limit",
                                        s->memory_limit ? json_integer(s->memory_limit) : NULL));
    }
    return list;
}

static json_t *fewer_hosts_json(Arena *a, const FewerHosts *f) {
    if (!f->hosts.n) return json_null();
    return json_pack("{sO sO ss sf sf}", "hosts", ints_json(a, f->hosts.at, f->hosts.n), "ranks",
                     ints_json(a, f->ranks.at, f->ranks.n), "split", strategy_text(a, f->split),
                     "predicted_ms", f->predicted_ms, "with_all_ms", f->all_ms);
}

static json_t *meshes_json(Arena *a, const Module *m, const Explanation *e) {
    json_t *list = new_list(a);
    for (int i = 0; i < e->meshes.n; i++) {
        const MeshSummary *s = &e->meshes.at[i];
        json_t *ranks = new_list(a);
        for (int k = 0; k < s->mesh->n_devices; k++)
            json_array_append_new(ranks, json_integer(m->assignment.at[s->mesh->devices[k]]));
        json_array_append_new(list, json_pack("{ss sO sO si}", "name", json_safe(a, s->mesh->name),
                                              "dimensions", dimensions_json(a, s->mesh), "ranks",
                                              ranks, "ops", s->n_ops));
    }
    return list;
}

static json_t *transfer_json(Arena *a, const TransferSummary *t) {
    json_t *users = new_list(a);
    for (int i = 0; i < t->gathered_for.n; i++)
        json_array_append_new(users, json_string(json_safe(a, t->gathered_for.at[i])));
    return json_pack("{ss ss ss ss sI sI sb so? so? sO}", "key", json_safe(a, t->key), "kind",
                     json_safe(a, t->kind), "from", json_safe(a, t->from->mesh->name), "to",
                     json_safe(a, t->to->mesh->name), "bytes", (json_int_t)t->bytes, "messages",
                     (json_int_t)t->messages, "per_trip", t->per_trip, "trips",
                     t->trips == TRIPS_UNKNOWN ? NULL : json_integer(t->trips), "sweeps",
                     t->sweeps ? json_integer(t->sweeps) : NULL, "gathered_for", users);
}

/* Adds the analysis of each region, and of the whole program. */
static json_t *with_manual_regions(Arena *a, const Explanation *e, json_t *report) {
    json_t *list = new_list(a);
    for (int i = 0; i < e->manual_regions.n; i++) {
        const ManualSummary *s = &e->manual_regions.at[i];
        json_array_append_new(
            list, json_pack("{si sb}", "line", node_loc(s->node).line, "proven", s->proven));
    }
    for (int k = 0; k < COUNT_OF(analysis_keys); k++) {
        bool any = false;
        for (int i = 0; i < e->manual_regions.n; i++) {
            bool has = node_int(e->manual_regions.at[i].node, analysis_keys[k], 0);
            json_object_set_new(json_array_get(list, (size_t)i), analysis_keys[k],
                                json_boolean(has));
            any |= has;
        }
        json_object_set_new(report, analysis_keys[k], json_boolean(any));
    }
    json_object_set(report, "manual_regions", list);
    return report;
}

static json_t *cut_json(Arena *a, const Rest *rest) {
    const CutSummary cut = summarise_cut(rest);
    return json_pack("{ss ss si sI si}", "at", json_safe(a, loc_text(a, rest->loc)), "waits_for",
                     rest->wanted, "values", cut.n_values, "bytes", (json_int_t)cut.bytes,
                     "ops_after", cut.n_ops);
}

json_t *explanation_json(Arena *a, const Compiled *compiled, const Explanation *e) {
    json_t *ranks = new_list(a), *transfers = new_list(a), *alternatives = new_list(a);
    for (int rank = 0; rank < e->ranks.n; rank++)
        json_array_append_new(
            ranks, json_pack("{si sI sI sI sI}", "rank", rank, "weight_bytes",
                             (json_int_t)e->ranks.at[rank].weight_bytes, "peak_bytes",
                             (json_int_t)e->ranks.at[rank].peak_bytes, "working_bytes",
                             (json_int_t)e->ranks.at[rank].working_bytes, "messages_sent",
                             (json_int_t)e->traffic.messages_sent[rank]));
    for (int i = 0; i < e->traffic.transfers.n; i++)
        json_array_append_new(transfers, transfer_json(a, &e->traffic.transfers.at[i]));
    for (int i = 0; i < e->alternatives.n; i++) {
        const Candidate *c = &e->alternatives.at[i];
        json_array_append_new(alternatives,
                              json_pack("{ss si sf sI}", "split", strategy_text(a, c->split),
                                        "microbatches", c->chosen_microbatches, "predicted_ms",
                                        c->predicted_ms, "peak_bytes", (json_int_t)c->peak_bytes));
    }
    json_t *report = json_pack(
        "{ss si sf sO sO sO sO ss?}", "split", strategy_text(a, compiled->placement.split),
        "microbatches", compiled->placement.microbatches, "predicted_ms", compiled->predicted_ms,
        "meshes", meshes_json(a, compiled->lowered, e), "ranks", ranks, "transfers", transfers,
        "alternatives", alternatives, "advice", e->advice ? json_safe(a, e->advice) : NULL);
    json_object_set(report, "shares", shares_json(a, e->shares));
    json_object_set_new(report, "leave_out", fewer_hosts_json(a, &e->fewer_hosts));
    if (compiled->rest) json_object_set_new(report, "cut", cut_json(a, compiled->rest));
    return with_manual_regions(a, e, report);
}
