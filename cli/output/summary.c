#include "cli/output/summary.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/text.h"
#include "cli/output/report.h"

typedef struct OutputSummary {
    const char *name;
    Type type; /* Of all rows so far. */
    Statistics all;
} OutputSummary;

void summary_add(Summary *s, const NamedTensors *outputs, const Statistics *statistics) {
    for (int i = 0; i < outputs->n; i++) {
        const Tensor *t = &outputs->at[i].tensor;
        const Statistics more = statistics ? statistics[i] : statistics_of(t);
        if (i == s->outputs.n) {
            const OutputSummary first = {
                .name = arena_strdup(s->arena, outputs->at[i].name), .type = t->type, .all = more};
            PUSH(s->arena, &s->outputs, COPY_ARRAY(s->arena, OutputSummary, &first, 1));
            continue;
        }
        OutputSummary *o = s->outputs.at[i];
        statistics_join(&o->all, &more, type_elements(&o->type), t->type.dtype);
        o->type.dims[0] += t->type.dims[0];
    }
}

static void print_element(const Tensor *t, int64_t i) {
    DType dtype = t->type.dtype;
    if (dtype_is_float(dtype))
        printf("%.6g", tensor_double(t, i));
    else if (dtype == DTYPE_BOOL)
        fputs(tensor_int(t, i) ? "true" : "false", stdout);
    else
        printf(dtype == DTYPE_U64 ? "%" PRIu64 : "%" PRId64, tensor_int(t, i));
}

static void print_output(Arena *a, OutputSummary *o) {
    const Statistics *s = &o->all;
    const Tensor shown = {.type = o->type, .data = o->all.first};
    int64_t n = type_elements(&o->type);
    printf("%s: %s = [", printable(a, o->name), type_text(a, &o->type));
    for (int64_t i = 0; i < min_i64(n, SHOWN_ELEMENTS); i++) {
        if (i) fputs(", ", stdout);
        print_element(&shown, i);
    }
    fputs(n > SHOWN_ELEMENTS ? ", ...]" : "]", stdout);
    if (n > SHOWN_ELEMENTS && s->n_nan < n)
        printf("  min %.6g  max %.6g  mean %.6g", s->least, s->most,
               s->sum / (double)(n - s->n_nan));
    if (n > SHOWN_ELEMENTS && s->n_nan) printf("  %" PRId64 " NaN", s->n_nan);
    putchar('\n');
}

void summary_print(const Summary *s) {
    for (int i = 0; i < s->outputs.n; i++) print_output(s->arena, s->outputs.at[i]);
}
