/* Each rank runs a few small programs in sessions of its own, so the figures are those of the
 * kernels and the threads that run models. The ranks start together and go on for the same time:
 * a slow one stays as disturbed by its neighbours as a fast one. A figure is the one for which the
 * cost model predicts the best round's time. */
#include "driver/probe/probe.h"

#include <math.h>

#include "base/clock.h"
#include "driver/random_inputs.h"
#include "driver/session/session.h"
#include "ir/text.h"
#include "lowering/pipeline.h"
#include "ops/registry.h"

/* Long enough to average over a scheduler's time slices, and over a cgroup's usual period. */
static const double SAMPLE_MS = 100;

typedef struct {
    const char *text;
    double work; /* Of a run: operations or bytes. */
    const char *quantize;
} Program;

enum { ROWS_PER_THREAD = 256, DEPTH = 1024, COLUMNS = 1024 };

static double product_operations(const Probe *p) {
    return 2.0 * ROWS_PER_THREAD * p->share.threads * DEPTH * COLUMNS;
}

static Program float_product(Arena *a, const Probe *p) {
    return (Program){arena_printf(a,
                                  "func @main(%%x: f32[%d,%d]) {\n"
                                  "%%w = Constant() {value = f32[%d,%d] [0.01]}\n"
                                  "%%y = MatMul(%%x, %%w)\n"
                                  "return %%y }",
                                  ROWS_PER_THREAD * p->share.threads, DEPTH, DEPTH, COLUMNS),
                     product_operations(p)};
}

static Program quantised_product(Arena *a, const Probe *p) {
    Program program = float_product(a, p);
    program.quantize = "q4_0";
    return program;
}

static Program integer_product(Arena *a, const Probe *p) {
    return (Program){arena_printf(a,
                                  "func @main(%%x: u8[%d,%d]) {\n"
                                  "%%w = Constant() {value = i8[%d,%d] [3]}\n"
                                  "%%scale = Constant() {value = f32[] [0.1]}\n"
                                  "%%zero = Constant() {value = u8[] [128]}\n"
                                  "%%none = Constant() {value = i8[] [0]}\n"
                                  "%%y = QLinearMatMul(%%x, %%scale, %%zero, %%w, %%scale, %%none, "
                                  "%%scale, %%zero)\n"
                                  "return %%y }",
                                  ROWS_PER_THREAD * p->share.threads, DEPTH, DEPTH, COLUMNS),
                     product_operations(p)};
}

/* One row times more weights than the host's caches hold. They differ, or they would be shared. */
static Program streamed_weights(Arena *a, const Probe *p) {
    enum { WIDTH = 2048, LAYER_BYTES = 4 * WIDTH * WIDTH, LAYERS_PER_HOST = 16, MAX_LAYERS = 64 };
    const World *w = p->world;
    int neighbours = 0;
    for (int rank = 0; rank < w->size; rank++)
        neighbours += first_rank_on_host(w, rank) == first_rank_on_host(w, w->rank);
    int64_t wanted =
        max_i64(LAYERS_PER_HOST / max_i64(neighbours, 1), 2 * (int64_t)p->share.threads);
    int layers = (int)min_i64(wanted, max_i64(p->share.memory / 4 / LAYER_BYTES, 1));
    layers = (int)min_i64(layers, MAX_LAYERS);
    Text t = {.arena = a};
    text_printf(&t, "func @main(%%x0: f32[1,%d]) {\n", WIDTH);
    text_printf(&t, "%%shape = Constant() {value = i64[2] [%d, %d]}\n", WIDTH, WIDTH);
    for (int i = 0; i < layers; i++)
        text_printf(&t,
                    "%%w%d = ConstantOfShape(%%shape) {value = f32[1] [%de-6]}\n"
                    "%%x%d = MatMul(%%x%d, %%w%d)\n",
                    i, 450 + i, i + 1, i, i);
    text_printf(&t, "return %%x%d }", layers);
    return (Program){text_string(&t), (double)layers * LAYER_BYTES};
}

/* Normalisations stand for the ops between products: they cannot be fused into one. */
static Program cached_rows(Arena *a, const Probe *p) {
    enum { ROWS = 64, WIDTH = 512, LAYERS = 16 };
    const int rows = ROWS * p->share.threads;
    Text t = {.arena = a};
    text_printf(&t, "func @main(%%x0: f32[%d,%d], %%scale: f32[%d]) {\n", rows, WIDTH, WIDTH);
    for (int i = 0; i < LAYERS; i++)
        text_printf(&t, "%%x%d = LayerNormalization(%%x%d, %%scale, %%scale)\n", i + 1, i);
    text_printf(&t, "return %%x%d }", LAYERS);
    return (Program){text_string(&t), 2.0 * LAYERS * rows * WIDTH * sizeof(float)};
}

static const struct {
    Program (*write)(Arena *a, const Probe *p);
    size_t figure; /* In Costs. */
} workloads[] = {
    {float_product, offsetof(Costs, gflops)},
    {integer_product, offsetof(Costs, int8_gflops)},
    {quantised_product, offsetof(Costs, quantised_gflops)},
    {streamed_weights, offsetof(Costs, memory_gbps)},
    {cached_rows, offsetof(Costs, cache_gbps)},
};

typedef struct {
    Model model;
    NamedTensors inputs;
    Session *session;
    double work;
    double best_rate; /* Per thread, in 1e9 a second. A disturbance can only lower it. */
} Workload;

typedef struct {
    const Probe *probe;
    Arena *arena;
    World alone;
    ExecutorOptions options;
    Workload all[COUNT_OF(workloads)];
    int current;
    Costs costs;
} Speeds;

static Status run_once(Workload *w) {
    return session_run(w->session, &w->inputs, &(NamedTensors){0});
}

static Status load_all(Ctx *cx, void *speeds) {
    Speeds *s = speeds;
    for (int i = 0; i < COUNT_OF(workloads); i++) {
        Workload *w = &s->all[i];
        Program program = workloads[i].write(s->arena, s->probe);
        w->work = program.work;
        TRY(ir_read(cx, all_ops(), "probe", program.text, strlen(program.text), NULL,
                    &w->model.source));
        LowerOptions request = {
            .n_ranks = 1, .threads = s->options.threads, .quantize = program.quantize};
        TRY(model_set_request(s->arena, &w->model, request));
        TRY(add_random_inputs(s->arena, &w->model, &w->inputs));
        w->session = session_new(s->arena, &s->alone, &w->model, &s->options);
        TRY(run_once(w));
    }
    return STATUS_OK;
}

static Status take_sample(Ctx *cx, void *speeds) {
    (void)cx;
    Speeds *s = speeds;
    Workload *w = &s->all[s->current];
    double start = clock_ms(), elapsed_ms = 0, work = 0;
    while (elapsed_ms < SAMPLE_MS) {
        TRY(run_once(w));
        work += w->work;
        elapsed_ms = clock_ms() - start;
    }
    w->best_rate = fmax(w->best_rate, work / elapsed_ms * 1e-6 / s->options.threads);
    return STATUS_OK;
}

static Status take_round(Ctx *cx, Speeds *s) {
    for (s->current = 0; s->current < COUNT_OF(workloads); s->current++)
        TRY(world_together(cx, s->probe->world, take_sample, s));
    return STATUS_OK;
}

/* In the speed of their f32 products. */
static Status ranks_differ(Ctx *cx, const Speeds *s, bool *differ) {
    int least = (int)fmin(1e3 * s->all[0].best_rate, INT32_MAX), most_negated = -least;
    TRY(world_least(cx, s->probe->world, &least));
    TRY(world_least(cx, s->probe->world, &most_negated));
    *differ = -most_negated > HOSTS_DIFFER * least;
    return STATUS_OK;
}

static double *figure_of(Costs *costs, int workload) {
    return (double *)((char *)costs + workloads[workload].figure);
}

static Status predict(Ctx *cx, const Workload *w, const Costs *costs, double *out_ms) {
    LowerOptions request = *w->model.options;
    request.config = &(MeshConfig){.costs = *costs};
    Lowering l = lowering_start(cx, module_clone(&cx->arena, w->model.source), &request,
                                model_shapes(&cx->arena, &w->model, &w->inputs));
    l.placement.split = unsplit_strategy();
    TRY(lower_to(&l, FORM_SCHEDULED));
    *out_ms = l.predicted_ms;
    return STATUS_OK;
}

/* No program does one thing alone: a product also reads its operands. So the figures are raised to
 * those for which the cost model predicts the times that were measured. */
static Status fit_figures(Ctx *cx, void *speeds) {
    enum { PASSES = 6, MOST_RAISED = 2 };
    Speeds *s = speeds;
    Costs measured = {0};
    for (int i = 0; i < COUNT_OF(workloads); i++) *figure_of(&measured, i) = s->all[i].best_rate;
    s->costs = measured;
    for (int step = 0; step < PASSES * COUNT_OF(workloads); step++) {
        const int i = step % COUNT_OF(workloads);
        const double rate = *figure_of(&measured, i);
        const double measured_ms = s->all[i].work / (rate * s->options.threads) * 1e-6;
        double predicted_ms = 0, *figure = figure_of(&s->costs, i);
        TRY(predict(cx, &s->all[i], &s->costs, &predicted_ms));
        *figure = fmin(*figure * predicted_ms / measured_ms, MOST_RAISED * rate);
    }
    return STATUS_OK;
}

Status probe_speeds(Ctx *cx, const Probe *p, RankFigures *own) {
    Speeds *s = NEW(&cx->arena, Speeds);
    *s = (Speeds){.probe = p,
                  .arena = arena_child(&cx->arena),
                  .alone.size = 1,
                  .options.threads = p->share.threads};
    TRY(world_together(cx, p->world, load_all, s));
    for (int round = 0; round < p->rounds; round++) {
        TRY(take_round(cx, s));
        ctx_advance(cx, p->progress, 1);
    }
    /* A rank that only seems slow would get too small a share, so it has a second chance. */
    bool differ = true;
    for (int round = 0; differ && round < p->rounds; round++) {
        TRY(ranks_differ(cx, s, &differ));
        if (differ) TRY(take_round(cx, s));
    }
    TRY(world_together(cx, p->world, fit_figures, s));
    own->costs = s->costs;
    arena_reset(s->arena);
    return STATUS_OK;
}
