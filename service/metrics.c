#include "service/metrics.h"

#include <inttypes.h>
#include <math.h>
#include <time.h>

#include "formats/json.h"

static const double bounds[N_BUCKETS] = {0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,
                                         0.25,   0.5,   1,      2.5,   5,    10,    60,   INFINITY};

void metrics_count_request(Metrics *m, const char *route, int code) {
    pthread_mutex_lock(&m->lock);
    struct Counts *c = &m->counts;
    int i = 0;
    while (i < c->n_series && (c->series[i].code != code || !same_text(c->series[i].route, route)))
        i++;
    if (i == c->n_series && i < MAX_SERIES) c->series[c->n_series++] = (Series){route, code};
    if (i < MAX_SERIES) c->series[i].count++;
    pthread_mutex_unlock(&m->lock);
}

void metrics_time_inference(Metrics *m, Phases phases) {
    const double seconds = phases.reading + phases.running + phases.answering;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    pthread_mutex_lock(&m->lock);
    for (int i = 0; i < N_BUCKETS; i++) m->counts.buckets[i] += seconds <= bounds[i];
    m->counts.seconds += seconds;
    m->counts.phases.reading += phases.reading;
    m->counts.phases.running += phases.running;
    m->counts.phases.answering += phases.answering;
    m->counts.latest_ms = (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
    pthread_mutex_unlock(&m->lock);
}

void metrics_time_failure(Metrics *m, double seconds) {
    pthread_mutex_lock(&m->lock);
    m->counts.failures++;
    m->counts.failed_seconds += seconds;
    pthread_mutex_unlock(&m->lock);
}

struct Counts metrics_counts(Metrics *m) {
    pthread_mutex_lock(&m->lock);
    struct Counts c = m->counts;
    pthread_mutex_unlock(&m->lock);
    return c;
}

static const char *model_label(Arena *a, const char *name) {
    Text t = {.arena = a};
    text_put(&t, "model=\"");
    for (const char *c = json_safe(a, name); *c; c++) {
        if (*c == '\\' || *c == '"' || *c == '\n') text_put(&t, "\\");
        text_append(&t, *c == '\n' ? "n" : c, 1);
    }
    text_put(&t, "\"");
    return t.data;
}

static const char *declare(Text *t, const char *name, const char *type, const char *help) {
    text_printf(t, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
    return name;
}

static void write_model(Text *t, const struct Counts *c, const Gauges *now) {
    const char *model = model_label(t->arena, now->model);
    const struct {
        const char *name, *type, *help;
        int64_t value;
    } rows[] = {
        {"meshc_ready", "gauge", "Whether inference requests are being taken.", now->ready},
        {"meshc_ranks", "gauge", "Ranks that the model is ready on.", now->ranks},
        {"meshc_queued_requests", "gauge", "Inference requests waiting or running.", now->queued},
        {"meshc_restarts_total", "counter", "Times the ranks were started again.", now->restarts},
        {"meshc_merged_requests_total", "counter", "Requests that shared a batch.", now->merged},
    };
    for (int i = 0; i < COUNT_OF(rows); i++) {
        declare(t, rows[i].name, rows[i].type, rows[i].help);
        text_printf(t, "%s{%s} %" PRId64 "\n", rows[i].name, model, rows[i].value);
    }
    const char *name = declare(t, "meshc_inference_seconds", "histogram",
                               "From a whole request to its outputs, for those that succeeded.");
    for (int i = 0; i < N_BUCKETS; i++)
        text_printf(t, "%s_bucket{%s,le=\"%s\"} %" PRId64 "\n", name, model,
                    isinf(bounds[i]) ? "+Inf" : arena_printf(t->arena, "%g", bounds[i]),
                    c->buckets[i]);
    text_printf(t, "%s_sum{%s} %.6f\n%s_count{%s} %" PRId64 "\n", name, model, c->seconds, name,
                model, c->buckets[N_BUCKETS - 1]);
}

void metrics_write(Metrics *m, const Gauges *now, Text *out) {
    struct Counts c = metrics_counts(m);
    const char *name = declare(out, "meshc_requests_total", "counter", "Requests answered.");
    for (int i = 0; i < c.n_series; i++)
        text_printf(out, "%s{route=\"%s\",code=\"%d\"} %" PRId64 "\n", name, c.series[i].route,
                    c.series[i].code, c.series[i].count);
    if (now->model) write_model(out, &c, now);
}
