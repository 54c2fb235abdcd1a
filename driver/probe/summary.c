/* From measurements to a configuration. Figures that differ by little are made equal, so that noise
 * does not give like hosts unequal shares, and the file says only what sets a host apart. */
#include "driver/probe/probe.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/compare.h"
#include "base/map.h"
#include "base/text.h"
#include "formats/mesh_config.h"

typedef enum { OF_RANK, OF_HOST } Subject;

typedef struct {
    const char *name;
    size_t offset; /* In Costs. */
    Subject subject;
    double noise; /* Two figures with less than this ratio count as equal. */
    const char *meaning;
} Field;

#define FIELD(name, ...)                                                                           \
    { #name, offsetof(Costs, name), __VA_ARGS__ }

static const Field fields[] = {
    FIELD(gflops, OF_RANK, HOSTS_DIFFER, "GFLOP/s of f32 products, per thread"),
    FIELD(int8_gflops, OF_RANK, 1.3, "The same for the products of 8-bit models"),
    FIELD(quantised_gflops, OF_RANK, 1.3, "The same with block-quantised weights"),
    FIELD(memory_gbps, OF_RANK, 1.2, "Gigabytes a second from memory, per thread"),
    FIELD(cache_gbps, OF_RANK, 1.3, "The same for other ops, on data in the cache"),
    FIELD(host_latency_us, OF_HOST, 2, "Microseconds between ranks of one host"),
    FIELD(host_gbps, OF_HOST, 1.5, "Gigabytes a second between them, for each rank"),
    FIELD(network_latency_us, OF_HOST, 2, "Microseconds between hosts"),
    FIELD(network_gbps, OF_HOST, 1.3, "Gigabytes a second of a host's link, each way"),
};

static double *figure(Costs *c, const Field *f) { return (double *)((char *)c + f->offset); }

double median_of(double *samples, int n) {
    if (n == 0) return 0;
    qsort(samples, (size_t)n, sizeof *samples, compare_f64);
    return samples[n / 2];
}

static double to_three_digits(double x) {
    char text[32];
    snprintf(text, sizeof text, "%.2e", x);
    return parse_float(text, NULL, false);
}

/* Of `n` sorted values, the median of those that are like `x`. Classes are cut from the
 * top, since a disturbance makes a rank slower. */
static double median_of_like(double *values, int n, double x, double noise) {
    for (int end = n, first = n; end > 0; end = first) {
        while (first > 0 && values[first - 1] * noise >= values[end - 1]) first--;
        if (x >= values[first]) return values[(first + end) / 2];
    }
    return x;
}

typedef struct {
    Arena *arena;
    MeshConfig *config;
    const RankFigures *ranks;
    double *values; /* Room for one of each rank. */
} Summary;

static Costs *costs_of(const Summary *s, int rank) { return &s->config->sites.at[rank].costs; }

/* Gives each of these ranks the median of those of them that have measured the figure. */
static void pool(const Summary *s, IntVec ranks, const Field *f) {
    int n = 0;
    for (int i = 0; i < ranks.n; i++) {
        Costs measured = s->ranks[ranks.at[i]].costs;
        if (*figure(&measured, f) > 0) s->values[n++] = *figure(&measured, f);
    }
    const double median = median_of(s->values, n);
    for (int i = 0; i < ranks.n; i++) *figure(costs_of(s, ranks.at[i]), f) = median;
}

/* Ranks that differ in speed, or already by their domain, get domains of their own. */
static void summarise_host(const Summary *s, IntVec ranks) {
    double *speeds = NEW_ARRAY(s->arena, double, ranks.n);
    for (int i = 0; i < ranks.n; i++) speeds[i] = s->ranks[ranks.at[i]].costs.gflops;
    median_of(speeds, ranks.n);
    VEC(IntVec *) classes = {0};
    Map class_by_speed = {0}, domains = {0};
    int n_domains = 0;
    for (int i = 0; i < ranks.n; i++) {
        RankSite *site = &s->config->sites.at[ranks.at[i]];
        const double key[] = {
            median_of_like(speeds, ranks.n, s->ranks[ranks.at[i]].costs.gflops, RANKS_DIFFER),
            site->domain};
        void **slot = map_slot(s->arena, &class_by_speed, key, sizeof *key);
        if (!*slot) {
            *slot = NEW(s->arena, IntVec);
            PUSH(s->arena, &classes, *slot);
        }
        IntVec *alike = *slot;
        PUSH(s->arena, alike, ranks.at[i]);
        void **domain = map_slot(s->arena, &domains, key, sizeof key);
        if (!*domain) *domain = COPY_ARRAY(s->arena, int, &(int){n_domains++}, 1);
        site->domain = *(int *)*domain;
    }
    for (const Field *f = fields; f < fields + COUNT_OF(fields); f++) {
        if (f->subject != OF_RANK) pool(s, ranks, f);
        for (int i = 0; f->subject == OF_RANK && i < classes.n; i++) pool(s, *classes.at[i], f);
    }
}

/* The most usual figure becomes the file's, and ranks keep only those that differ from it. */
static void summarise_field(const Summary *s, const Field *f) {
    const int n_ranks = s->config->sites.n;
    int n = 0;
    for (int rank = 0; rank < n_ranks; rank++)
        if (*figure(costs_of(s, rank), f) > 0) s->values[n++] = *figure(costs_of(s, rank), f);
    const double median = median_of(s->values, n);
    const double usual = to_three_digits(median_of_like(s->values, n, median, f->noise));
    *figure(&s->config->costs, f) = usual;
    for (int rank = 0; rank < n_ranks; rank++) {
        double *own = figure(costs_of(s, rank), f);
        if (*own > 0) *own = to_three_digits(median_of_like(s->values, n, *own, f->noise));
        if (*own == usual) *own = 0;
    }
}

/* Such as a link between two racks or sites. */
static void note_slow_pair(const Summary *s) {
    enum { MUCH_SLOWER = 2 };
    for (int rank = 0; rank < s->config->sites.n; rank++) {
        const RankFigures *own = &s->ranks[rank];
        const double expected =
            fmin(own->costs.network_gbps, s->ranks[own->slowest_peer].costs.network_gbps);
        if (own->slowest_gbps * MUCH_SLOWER >= expected) continue;
        ctx_notice(s->arena->cx,
                   "ranks %d and %d reach each other at %.3g GB/s, and other hosts at %.3g or "
                   "more; the cost model has one link for each host, and assumes the latter",
                   rank, own->slowest_peer, own->slowest_gbps, expected);
        return;
    }
}

static void put_usual_costs(Text *t, Costs costs) {
    text_put(t, "costs {\n");
    for (const Field *f = fields; f < fields + COUNT_OF(fields); f++) {
        const double value = *figure(&costs, f);
        if (value > 0)
            text_printf(t, "  %-26s # %s\n", arena_printf(t->arena, "%s: %g", f->name, value),
                        f->meaning);
    }
    text_put(t, "}\n");
}

const char *probe_config_text(Arena *a, const MeshConfig *found, const RankFigures *ranks) {
    const int n = found->sites.n;
    const Summary s = {.arena = a,
                       .config = COPY_ARRAY(a, MeshConfig, found, 1),
                       .ranks = ranks,
                       .values = NEW_ARRAY(a, double, n)};
    s.config->sites.at = COPY_ARRAY(a, RankSite, found->sites.at, n);
    IntVec *hosts = NEW_ARRAY(a, IntVec, n);
    int n_hosts = 0;
    for (int rank = 0; rank < n; rank++) {
        IntVec *host = &hosts[config_host(found, rank)];
        n_hosts += host->n == 0;
        PUSH(a, host, rank);
    }
    for (int h = 0; h < n; h++)
        if (hosts[h].n) summarise_host(&s, hosts[h]);
    for (const Field *f = fields; f < fields + COUNT_OF(fields); f++) summarise_field(&s, f);
    note_slow_pair(&s);

    Text t = {.arena = a};
    text_printf(&t,
                "# Measured by \"meshc probe\" " MESHC_VERSION " on %d rank%s and %d host%s.\n"
                "# Give it to --mesh, for jobs that have the same ranks on the same hosts.\n\n",
                n, plural(n), n_hosts, plural(n_hosts));
    put_usual_costs(&t, s.config->costs);
    s.config->costs = (Costs){0};
    text_put(&t, "\n# Threads and memory are for each rank. A host's costs are those that differ "
                 "from the above.\n");
    text_put(&t, mesh_config_text(a, s.config));
    return text_string(&t);
}
