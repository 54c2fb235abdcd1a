#include <inttypes.h>
#include <stdio.h>

#include "base/text.h"
#include "base/utf8.h"
#include "formats/mesh_config.h"

static void put_string(Text *t, const char *field, const char *value) {
    text_printf(t, " %s: \"", field);
    for (const unsigned char *c = (const unsigned char *)value; *c; c++) {
        if (*c < ' ' || *c == '"' || *c == '\\' || *c == 0x7f)
            text_printf(t, "\\%03o", *c);
        else
            text_append(t, (const char *)c, 1);
    }
    text_put(t, "\"");
}

static void put_list(Text *t, const char *field, const int *numbers, int n) {
    text_printf(t, "%s: [", field);
    for (int i = 0; i < n; i++) text_printf(t, "%s%d", i ? ", " : "", numbers[i]);
    text_put(t, "]");
}

/* With the fewest digits, from 6 on, that read back as the same number. */
static void put_cost(Text *t, const char *field, double value) {
    if (value <= 0) return;
    char number[32];
    for (int digits = 6; digits <= 17; digits++) {
        snprintf(number, sizeof number, "%.*g", digits, value);
        if (parse_float(number, NULL, false) == value) break;
    }
    text_printf(t, " %s: %s", field, number);
}

static void put_costs(Text *t, const Costs *costs, const char *before, const char *after) {
    Text fields = {.arena = t->arena};
#define PUT(field) put_cost(&fields, #field, costs->field);
    EACH_COST(PUT)
#undef PUT
    if (fields.length) text_printf(t, "%scosts {%s }%s", before, fields.data, after);
}

static void put_mesh(Text *t, const Mesh *mesh) {
    text_put(t, "mesh {");
    put_string(t, "name", mesh->name);
    for (int d = 0; d < mesh->n_dims; d++) {
        text_put(t, " mesh_dimensions {");
        put_string(t, "name", mesh->dims[d].name);
        text_printf(t, " size: %d", mesh->dims[d].size);
        if (mesh->dims[d].shares) put_list(t, " shares", mesh->dims[d].shares, mesh->dims[d].size);
        text_put(t, " }");
    }
    put_list(t, " global_device_ids", mesh->devices, mesh->n_devices);
    text_put(t, " }\n");
}

static void put_rules(Text *t, const MeshConfig *c) {
    for (int i = 0; i < c->place.n; i++) {
        text_put(t, "place {");
        put_string(t, "nodes", c->place.at[i].nodes);
        put_string(t, "mesh", c->meshes.at[c->place.at[i].mesh]->name);
        text_put(t, " }\n");
    }
    for (int i = 0; i < c->shard.n; i++) {
        const StringVec *specs = &c->shard.at[i].specs;
        text_put(t, "shard {");
        put_string(t, "tensor", c->shard.at[i].tensor);
        for (int k = 0; k < specs->n; k++)
            put_string(t, "sharding_specs", specs->at[k] ? specs->at[k] : UNSHARDED);
        text_put(t, " }\n");
    }
}

typedef VEC(IntVec) Groups;

static void join_group(Arena *a, Groups *groups, int group, int rank) {
    while (groups->n <= group) PUSH(a, groups, (IntVec){0});
    PUSH(a, &groups->at[group], rank);
}

/* Beside a limit, it has no say. */
static int64_t memory_of(const RankSite *s) { return s->memory_limit ? 0 : s->memory; }

static void put_size(Text *t, const char *field, int64_t bytes) {
    static const char *const units[] = {"", "K", "M", "G", "T"};
    if (!bytes) return;
    int unit = 0;
    for (; unit + 1 < COUNT_OF(units) && bytes % 1024 == 0; unit++) bytes /= 1024;
    text_printf(t, " %s: \"%" PRId64 "%s\"", field, bytes, units[unit]);
}

static void put_resources(Text *t, int threads, int64_t memory, int64_t memory_limit) {
    if (threads) text_printf(t, " threads: %d", threads);
    put_size(t, "memory", memory);
    put_size(t, "memory_limit", memory_limit);
}

/* Those of `a` that `b` has too, or else those that it has not. */
static Costs costs_where(Costs a, Costs b, bool equal) {
#define KEEP(field) a.field = (a.field == b.field) == equal ? a.field : 0;
    EACH_COST(KEEP)
#undef KEEP
    return a;
}

/* What all of its ranks have alike is said once, and the rest by each domain. */
static void put_host(Text *t, const MeshConfig *c, IntVec ranks) {
    const RankSite *first = &c->sites.at[ranks.at[0]];
    int threads = first->threads;
    int64_t memory = memory_of(first), limit = first->memory_limit;
    Costs costs = first->costs;
    Groups domains = {0};
    bool is_divided = false;
    for (int i = 0; i < ranks.n; i++) {
        const RankSite *site = &c->sites.at[ranks.at[i]];
        if (site->threads != threads) threads = 0;
        if (memory_of(site) != memory) memory = 0;
        if (site->memory_limit != limit) limit = 0;
        costs = costs_where(costs, site->costs, true);
        is_divided |= site->domain != first->domain;
        join_group(t->arena, &domains, site->domain, ranks.at[i]);
    }
    if (first->host_name) text_printf(t, "# %s\n", printable(t->arena, first->host_name));
    put_list(t, "host { ranks", ranks.at, ranks.n);
    put_resources(t, threads, memory, limit);
    put_costs(t, &costs, " ", "");
    for (int d = 0; is_divided && d < domains.n; d++) {
        if (!domains.at[d].n) continue;
        const RankSite *site = &c->sites.at[domains.at[d].at[0]];
        put_list(t, "\n  numa { ranks", domains.at[d].at, domains.at[d].n);
        put_resources(t, threads ? 0 : site->threads, memory ? 0 : memory_of(site),
                      limit ? 0 : site->memory_limit);
        const Costs own = costs_where(site->costs, costs, false);
        put_costs(t, &own, " ", "");
        text_put(t, " }");
    }
    text_put(t, is_divided ? "\n}\n" : " }\n");
}

const char *mesh_config_text(Arena *a, const MeshConfig *c) {
    Text t = {.arena = a};
    for (int i = 0; i < c->meshes.n; i++) put_mesh(&t, c->meshes.at[i]);
    if (c->assignment.n) {
        put_list(&t, "device_assignment", c->assignment.at, c->assignment.n);
        text_put(&t, "\n");
    }
    put_rules(&t, c);
    put_costs(&t, &c->costs, "", "\n");
    Groups hosts = {0};
    for (int rank = 0; rank < c->sites.n; rank++) join_group(a, &hosts, config_host(c, rank), rank);
    for (int h = 0; h < hosts.n; h++)
        if (hosts.at[h].n) put_host(&t, c, hosts.at[h]);
    return text_string(&t);
}
