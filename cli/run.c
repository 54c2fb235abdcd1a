#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "cli/report.h"
#include "cli/start.h"
#include "driver/outputs.h"

enum { SHOWN_ELEMENTS = 8 };

static void print_element(const Tensor *t, int64_t i) {
    DType dtype = t->type.dtype;
    if (dtype_is_float(dtype))
        printf("%.6g", tensor_double(t, i));
    else if (dtype == DTYPE_BOOL)
        fputs(tensor_int(t, i) ? "true" : "false", stdout);
    else
        printf(dtype == DTYPE_U64 ? "%" PRIu64 : "%" PRId64, tensor_int(t, i));
}

static void print_statistics(const Tensor *t) {
    int64_t n = type_elements(&t->type), n_nan = 0;
    double least = INFINITY, most = -INFINITY, sum = 0;
    for (int64_t i = 0; i < n; i++) {
        double x = tensor_double(t, i);
        least = x < least ? x : least;
        most = x > most ? x : most;
        sum += isnan(x) ? 0 : x;
        n_nan += isnan(x) != 0;
    }
    if (n_nan < n)
        printf("  min %.6g  max %.6g  mean %.6g", least, most, sum / (double)(n - n_nan));
    if (n_nan) printf("  %" PRId64 " NaN", n_nan);
}

static void print_summary(Arena *a, const NamedTensor *output) {
    const Tensor *t = &output->tensor;
    int64_t n = type_elements(&t->type);
    printf("%s: %s = [", printable(a, output->name), type_text(a, &t->type));
    for (int64_t i = 0; i < min_i64(n, SHOWN_ELEMENTS); i++) {
        if (i) fputs(", ", stdout);
        print_element(t, i);
    }
    fputs(n > SHOWN_ELEMENTS ? ", ...]" : "]", stdout);
    if (n > SHOWN_ELEMENTS) print_statistics(t);
    putchar('\n');
}

static Status deliver(Ctx *cx, void *rank) {
    const Rank *r = rank;
    const NamedTensors *outputs = session_outputs(r->session);
    if (r->args->output_dir) return outputs_write(&cx->arena, r->args->output_dir, outputs);
    for (int i = 0; i < outputs->n; i++) print_summary(&cx->arena, &outputs->at[i]);
    return STATUS_OK;
}

static Status run_once(Ctx *cx, Rank *r) {
    Record record;
    TRY(r->args->trace ? session_run_recorded(r->session, &record) : session_run(r->session));
    TRY(on_rank_0(cx, r, deliver, r));
    return write_trace_if_asked(cx, r, &record);
}

static Status run(Ctx *cx, const Args *args) { return start_job(cx, args, run_once); }

const Command run_command = {"run", "MODEL", "Run a model once",
                             JOB_OPTIONS "--output-dir --trace ", run};
