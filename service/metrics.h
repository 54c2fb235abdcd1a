/* What a service counts, in Prometheus's text form. Any thread may use it. */
#pragma once

#include <pthread.h>

#include "base/text.h"

enum { MAX_SERIES = 128, N_BUCKETS = 16 };

typedef struct {
    const char *route; /* A literal. */
    int code;
    int64_t count;
} Series;

/* The seconds that an inference takes. */
typedef struct {
    double reading, running, answering;
} Phases;

/* Start one as `{PTHREAD_MUTEX_INITIALIZER}`. */
typedef struct {
    pthread_mutex_t lock;
    struct Counts {
        Series series[MAX_SERIES];
        int n_series;
        int64_t buckets[N_BUCKETS];
        double seconds, failed_seconds;
        Phases phases; /* Like `seconds` and `buckets`, of inferences that succeeded. */
        int64_t failures;
        int64_t latest_ms; /* When one last succeeded, since 1970. */
    } counts;
} Metrics;

void metrics_count_request(Metrics *m, const char *route, int code);
void metrics_time_inference(Metrics *m, Phases phases);
void metrics_time_failure(Metrics *m, double seconds);
struct Counts metrics_counts(Metrics *m);

/* How things stand at the moment. */
typedef struct {
    const char *model; /* NULL without one. */
    bool ready;
    int queued, ranks, restarts;
    int64_t merged;
} Gauges;

void metrics_write(Metrics *m, const Gauges *now, Text *out);
