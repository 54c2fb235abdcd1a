#include "driver/generate/step.h"

#include "lowering/cost/shares.h"
#include "lowering/graph.h"
#include "lowering/state/paged.h"

static const int buckets[] = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, MAX_STEP_TOKENS};

void step_add(TokenStep *step, Span span) {
    PUSH(step->arena, &step->spans, span);
    step->size.tokens += span.end - span.first;
    step->size.rows += span.n_rows;
}

void step_clear(TokenStep *step) {
    arena_reset(step->arena);
    *step = (TokenStep){.arena = step->arena};
}

int bucket_above(int n_tokens) {
    int i = 0;
    while (i < COUNT_OF(buckets) - 1 && buckets[i] < n_tokens) i++;
    return buckets[i];
}

int bucket_below(int n_tokens) {
    int i = COUNT_OF(buckets) - 1;
    while (i > 0 && buckets[i] > n_tokens) i--;
    return buckets[i];
}

/* A prompt's chunk needs few rows, and the last product is a large one. So larger steps have up to
 * three programs. All of them together fit into a session's cache. */
static StepSize padded(const Decoder *d, StepSize size) {
    const int tokens = bucket_above(size.tokens);
    const int rows = size.rows <= 4 && tokens >= 16    ? 4
                     : size.rows <= 16 && tokens >= 48 ? 16
                                                       : tokens;
    return (StepSize){tokens, (int)min_i64(rows, d->largest.rows)};
}

bool decoder_next_size(const Decoder *d, StepSize *size) {
    const bool has_all_rows = size->rows == min_i64(size->tokens, d->largest.rows);
    if (has_all_rows && size->tokens == d->largest.tokens) return false;
    *size = padded(d, has_all_rows ? (StepSize){size->tokens + 1, 1}
                                   : (StepSize){size->tokens, size->rows + 1});
    return true;
}

static void *add_input(Arena *a, NamedTensors *inputs, const char *name, Type type) {
    Tensor t = {.type = type, .data = arena_alloc(a, 1, (size_t)type_bytes(&type))};
    PUSH(a, inputs, (NamedTensor){name, t});
    return t.data;
}

NamedTensors step_inputs(Decoder *d, const TokenStep *step) {
    Arena *a = step->arena;
    const StepSize size = padded(d, step->size);
    NamedTensors inputs = {0};
    int64_t *ids = add_input(a, &inputs, "input_ids", (Type){DTYPE_I64, 2, {1, size.tokens}});
    const Type places_type = {DTYPE_I32, 2, {size.tokens, PLACE_FIELDS}};
    TokenPlace *places = add_input(a, &inputs, "places", places_type);
    TokenPlace *encoded = d->has_encoder ? add_input(a, &inputs, ENCODED_INPUT, places_type) : NULL;
    int64_t *rows = add_input(a, &inputs, "rows", (Type){DTYPE_I64, 1, {size.rows}});
    Questions questions = {0};
    int n = 0;
    for (int i = 0; i < step->spans.n; i++) {
        const Span *span = &step->spans.at[i];
        const Sequence *s = span->sequence;
        for (int position = span->first; position < span->end; position++, n++) {
            const int id = sequence_token(s, position);
            ids[n] = id < d->vocabulary ? id : 0; /* A draft's may be padded less. */
            places[n] = chain_place(&s->chain, position);
            if (encoded) encoded[n] = chain_place(&s->encoded, s->encoding.length - 1);
            if (position < span->end - span->n_rows) continue;
            rows[questions.n] = n;
            PUSH(a, &questions, (Question){span->sequence, position + 1});
        }
    }
    for (; n < size.tokens; n++) {
        places[n] = (TokenPlace){.page = NO_PAGE, .previous = NO_PAGE};
        if (encoded) encoded[n] = places[n];
    }
    add_sampling_inputs(a, &d->room, questions, size.rows, &inputs);
    return inputs;
}

/* ---- Programs */

Status decoder_adapt(Arena *a, const Module *canonical, Model *model) {
    TRY(make_step_program(a, canonical, &model->source));
    append_sampling(model->source, 0);
    model->is_edited = true;
    LowerOptions request = *model->options;
    request.outputs.n = request.carry.n = request.dims.n = 0;
    return model_set_request(a, model, request);
}

typedef struct {
    Decoder decoder;
    StepSize size;
    const Model *model;
    Arena *arena;
    LowerOptions request; /* Gets what is chosen. */
} SplitSearch;

static bool has_open_split(const Model *m) {
    return strategy_is_auto(m->options->split) && rank_count(m->source, m->options) > 1 &&
           !has_given_meshes(m->source, m->options);
}

static Status search_split(Ctx *cx, void *split_search) {
    SplitSearch *s = split_search;
    const TokenStep step = {.arena = &cx->arena, .size = s->size};
    const Shapes shapes = {.inputs = step_inputs(&s->decoder, &step)};
    Lowering typed;
    TRY(lower_until_split(cx, s->model->source, s->model->options, shapes, &typed));
    s->request.shares = starting_shares(s->arena, typed.module, typed.options,
                                        rank_count(typed.module, typed.options));
    if (!has_open_split(s->model)) return STATUS_OK;
    Candidate best;
    bool fits = false;
    TRY(choose_split(&typed, measure_ranks, &best, &fits, &(Candidates){0}));
    if (fits) s->request.split = best.split;
    return STATUS_OK;
}

Status decoder_choose_split(Arena *a, const Decoder *d, int n_sequences, Model *model) {
    if (!has_open_split(model) &&
        !ranks_differ(model->options, rank_count(model->source, model->options)))
        return STATUS_OK;
    SplitSearch search = {.decoder = *d,
                          .size = {n_sequences, n_sequences},
                          .model = model,
                          .arena = a,
                          .request = *model->options};
    Ctx brief;
    ctx_init(&brief);
    ctx_guard(&brief, search_split, &search); /* Loading meets its failure again, and reports it. */
    ctx_destroy(&brief);
    return model_set_request(a, model, search.request);
}

Status decoder_load(Arena *a, Decoder *d, StepSize size) {
    const NamedTensors inputs = step_inputs(d, &(TokenStep){.arena = a, .size = size});
    TRY(session_load(d->session, &inputs));
    if (!d->vocabulary) d->vocabulary = vocabulary_size(session_compiled(d->session)->lowered);
    return STATUS_OK;
}
