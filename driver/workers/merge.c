#include "driver/workers/merge.h"

#include <xxhash.h>

#include "base/pages.h"
#include "ir/by_name.h"
#include "lowering/pipeline.h"
#include "lowering/shard/row_function.h"
#include "ops/build.h"

enum { MAX_VERDICTS = 4096 };

/* A batch gains by reading each weight once, and by sharing what every run costs. Past these sums
 * of work it gains no more, and only makes its first request wait. */
static const double FLOPS_PER_WEIGHT = 1024, FLOPS_PER_RUN = 5e7;

/* Of the model typed for one set of shapes. */
typedef struct {
    int64_t most_rows; /* 0 unless the rows are independent. */
    uint64_t row_function;
} Verdict;

struct Merger {
    const Model *model;
    Arena *known, *brief;
    Map verdicts; /* By the inputs' names and types. */
};

Merger *merger_new(Arena *a, const Model *model) {
    Merger *m = NEW(a, Merger);
    *m = (Merger){.model = model, .known = arena_child(a), .brief = arena_child(a)};
    return m;
}

static int64_t rows_of(const NamedTensor *t) {
    return t->tensor.type.rank ? t->tensor.type.dims[0] : 0;
}

int64_t request_rows(const NamedTensors *inputs) {
    for (int i = 1; i < inputs->n; i++)
        if (rows_of(&inputs->at[i]) != rows_of(&inputs->at[0])) return 0;
    return inputs->n ? rows_of(&inputs->at[0]) : 0;
}

bool requests_are_alike(const NamedTensors *x, const NamedTensors *y) {
    if (x->n != y->n || !request_rows(y)) return false;
    for (int i = 0, next = 0; i < x->n; i++) {
        const NamedTensor *other = tensor_find_next(y, x->at[i].name, &next);
        Type type = x->at[i].tensor.type;
        type.dims[0] = rows_of(&y->at[0]);
        if (!other || !same_type(&type, &other->tensor.type)) return false;
    }
    return true;
}

static int64_t rows_worth_merging(Module *typed, int64_t rows) {
    double flops = 1, weights = 0;
    EACH_NESTED_NODE(n, &module_main(typed)->body) {
        if (n->op->flops) flops += n->op->flops(n);
        if (n->n_out && value_constant(n->out[0]))
            weights += (double)type_elements(&n->out[0]->type);
    }
    const double most = (double)rows * (FLOPS_PER_WEIGHT * weights + FLOPS_PER_RUN) / flops;
    return most < MAX_MERGED_ROWS ? max_i64((int64_t)most, 1) : MAX_MERGED_ROWS;
}

typedef struct {
    const Model *model;
    NamedTensors inputs; /* Only their types. */
    Verdict verdict;
} Probe;

static Status probe(Ctx *cx, void *argument) {
    Probe *p = argument;
    const int64_t rows = request_rows(&p->inputs);
    Module *typed = module_clone(&cx->arena, p->model->source);
    Lowering l = lowering_start(cx, typed, p->model->options,
                                model_shapes(&cx->arena, p->model, &p->inputs));
    TRY(lower_until(&l, STAGE_RECOGNITION));
    const ValueVec args = module_main(typed)->body.args;
    InputUse *uses = NEW_ARRAY(&cx->arena, InputUse, args.n);
    for (int i = 0, next = 0; i < args.n; i++)
        uses[i] =
            tensor_find_next(&p->inputs, args.at[i]->name, &next) ? INPUT_BY_ROW : INPUT_WHOLE;
    const RowFunction f = row_function(typed, rows, uses);
    if (f.dependence.cause || f.quantiser) return STATUS_OK;
    for (int i = 0; i < f.steps.n; i++)
        p->verdict.row_function =
            XXH3_64bits_withSeed(&f.steps.at[i].hash, sizeof(uint64_t), p->verdict.row_function);
    p->verdict.most_rows = rows_worth_merging(typed, rows);
    return STATUS_OK;
}

static Verdict verdict_for(Merger *m, const NamedTensors *inputs, int64_t rows) {
    arena_reset(m->brief);
    Probe p = {.model = m->model};
    Text key = {.arena = m->brief};
    for (int i = 0; i < inputs->n; i++) {
        NamedTensor input = {.name = inputs->at[i].name, .tensor.type = inputs->at[i].tensor.type};
        input.tensor.type.dims[0] = rows;
        PUSH(m->brief, &p.inputs, input);
        text_printf(&key, "%zu %s %s", strlen(input.name), input.name,
                    type_text(m->brief, &input.tensor.type));
    }
    if (m->verdicts.n >= MAX_VERDICTS) {
        arena_reset(m->known);
        m->verdicts = (Map){0};
    }
    const Verdict *known = map_get_name(&m->verdicts, key.data);
    if (known) return *known;
    Ctx cx;
    ctx_init(&cx);
    ctx_guard(&cx, probe, &p); /* Shapes that the model refuses are left for the run to report. */
    ctx_destroy(&cx);
    *map_slot_name(m->known, &m->verdicts, arena_strdup(m->known, key.data)) =
        COPY_ARRAY(m->known, Verdict, &p.verdict, 1);
    return p.verdict;
}

int64_t merger_most_rows(Merger *m, const NamedTensors *inputs) {
    const bool can_be_typed = m->model->source->form == FORM_SOURCE && !m->model->options->grad.n;
    return can_be_typed ? verdict_for(m, inputs, request_rows(inputs)).most_rows : 0;
}

bool merger_keeps_answer(Merger *m, const NamedTensors *inputs, int64_t rows) {
    const Verdict alone = verdict_for(m, inputs, request_rows(inputs));
    const Verdict merged = verdict_for(m, inputs, rows);
    return alone.most_rows && merged.most_rows && alone.row_function == merged.row_function;
}

bool merge_requests(Arena *a, const NamedTensors *requests, int n, NamedTensors *out) {
    *out = (NamedTensors){0};
    for (int i = 0; i < requests[0].n; i++) {
        NamedTensor all = requests[0].at[i];
        for (int k = 1; k < n; k++) all.tensor.type.dims[0] += request_rows(&requests[k]);
        char *to = arena_try_pages(a, (size_t)type_bytes(&all.tensor.type));
        if (!to) return false;
        all.tensor.data = to;
        for (int k = 0; k < n; k++) {
            const Tensor *part = &tensor_find_next(&requests[k], all.name, &(int){i})->tensor;
            const size_t bytes = (size_t)type_bytes(&part->type);
            if (bytes) to = mempcpy(to, part->data, bytes);
        }
        PUSH(a, out, all);
    }
    return true;
}

NamedTensors take_rows(Arena *a, const NamedTensors *tensors, int64_t first, int64_t rows) {
    NamedTensors parts = {0};
    for (int i = 0; i < tensors->n; i++) {
        NamedTensor part = tensors->at[i];
        const int64_t skipped = type_bytes(&part.tensor.type) / rows_of(&part) * first;
        if (skipped) part.tensor.data = (char *)part.tensor.data + skipped;
        part.tensor.type.dims[0] = rows;
        PUSH(a, &parts, part);
    }
    return parts;
}
