#include "driver/generate/choices.h"

#include <limits.h>
#include <math.h>

#include "base/number_map.h"
#include "base/random.h"
#include "lowering/graph.h"

#define CHOICES "sampling.choices"

enum { ROWS, ADJUSTMENTS, ROOM, N_INPUTS };

static const char *const input_names[N_INPUTS] = {"sampling.rows", "sampling.adjustments",
                                                  "sampling.room"};

static Type input_type(int input, int64_t length) {
    if (input == ROOM) return (Type){DTYPE_I64, .rank = 1, .dims = {2}};
    if (input == ROWS)
        return (Type){DTYPE_I64, .rank = 2, .dims = {length, sizeof(SamplingRow) / 8}};
    return (Type){DTYPE_I32, .rank = 2, .dims = {length, sizeof(Adjustment) / 4}};
}

void append_sampling(Module *source, int index) {
    Func *entry = module_main(source);
    Value *in[1 + N_INPUTS] = {entry->body.results.at[index]};
    for (int i = 0; i < N_INPUTS; i++) {
        Type type = input_type(i, DIM_UNKNOWN);
        in[1 + i] = region_add_arg(source, &entry->body, &type, input_names[i]);
    }
    Site site = {.region = &entry->body, .origin = origin_new(source, FILE_LOC(source->path))};
    entry->body.results.at[index] = add_value(
        source, site, &op_choose_tokens, (Values){in, COUNT_OF(in)}, NO_ATTRS, &UNKNOWN_TYPE, NULL);
    entry->result_names.at[index] = CHOICES;
}

const Choice *choice_at(const NamedTensors *outputs, int row) {
    const Tensor *t = &named_tensor_find(outputs, CHOICES)->tensor;
    return (const Choice *)((const int32_t *)t->data + row * t->type.dims[1]);
}

int64_t vocabulary_size(const Module *lowered) {
    for (int i = 0; i < lowered->funcs.n; i++) {
        EACH_NESTED_NODE(n, &lowered->funcs.at[i]->body) {
            if (NODE_IS_ANY(n, &op_shortlist, &op_tile_shortlist)) return n->in[0]->type.dims[1];
        }
    }
    return 0;
}

/* ---- Inputs */

static SamplingRow row_of(const Prompt *p) {
    return (SamplingRow){.temperature = (float)fmin(prompt_temperature(p), 1e30),
                         .top_k = (int32_t)max_i64(p->top_k, 0),
                         .top_p = p->top_p < 0 ? 1 : (float)p->top_p,
                         .min_p = (float)fmax(p->min_p, 0),
                         .n_alternatives = (int32_t)p->logprobs,
                         .is_used = true};
}

/* The first of the tokens that the penalties count, which is `n_tokens` if they are off. */
static int first_penalised(const Prompt *p, int n_tokens) {
    if (p->repetition_penalty != 1) return 0;
    return p->presence_penalty != 0 || p->frequency_penalty != 0 ? p->ids.n : n_tokens;
}

static int most_biased(const Prompt *p) {
    return p->biases.n + p->suppressed.always.n + p->suppressed.as_first.n;
}

void sampling_room_grow(SamplingRoom *room, const Prompt *p) {
    const SamplingRow row = row_of(p);
    if (row.temperature > 0 && (row.top_k || row.top_p < 1 || row.min_p > 0))
        room->candidates =
            (int)max_i64(room->candidates,
                         row.top_k > CANDIDATES_FOR_FILTERS ? MAX_TOP_K : CANDIDATES_FOR_FILTERS);
    if (row.n_alternatives > 0) room->alternatives = MAX_ALTERNATIVES;
    /* Only distinct tokens count, so a long text grows the room as they appear. */
    enum { FEWEST_ADJUSTMENTS = 256 };
    if (!room->adjustments_per_row && (most_biased(p) || first_penalised(p, INT_MAX) < INT_MAX))
        room->adjustments_per_row = FEWEST_ADJUSTMENTS;
}

typedef struct {
    Arena *arena;
    NumberMap by_token;
    Adjustment *at;
    int n;
} Adjustments;

static Adjustment *adjustment_of(Adjustments *list, int64_t token) {
    void **slot = number_map_slot(list->arena, &list->by_token, (uint64_t)token);
    if (!*slot) {
        list->at[list->n] = (Adjustment){.token = (int32_t)token, .penalty = 1};
        *slot = &list->at[list->n++];
    }
    return *slot;
}

static void suppress(Adjustments *list, IntVec tokens) {
    for (int i = 0; i < tokens.n; i++) adjustment_of(list, tokens.at[i])->bias = -INFINITY;
}

static Adjustments list_adjustments(Arena *a, Question q) {
    const Prompt *p = &q.sequence->prompt;
    const int first = first_penalised(p, q.position);
    Adjustments list = {.arena = a,
                        .at = NEW_ARRAY(a, Adjustment, q.position - first + most_biased(p))};
    /* From the last, so that a new token is met before its copies in the prompt. */
    for (int i = q.position - 1; i >= first; i--) {
        const int n_before = list.n;
        Adjustment *adjustment = adjustment_of(&list, sequence_token(q.sequence, i));
        adjustment->penalty = (float)p->repetition_penalty;
        if (i < p->ids.n) continue;
        adjustment->bias -=
            (float)(p->frequency_penalty + (list.n - n_before) * p->presence_penalty);
    }
    for (int i = 0; i < p->biases.n; i++)
        adjustment_of(&list, p->biases.at[i].token)->bias += (float)p->biases.at[i].bias;
    suppress(&list, p->suppressed.always);
    if (q.position == p->ids.n) suppress(&list, p->suppressed.as_first);
    return list;
}

static void *add_input(Arena *a, NamedTensors *inputs, int input, int64_t length) {
    Tensor t = {.type = input_type(input, length)};
    t.data = arena_alloc(a, 1, (size_t)type_bytes(&t.type));
    PUSH(a, inputs, (NamedTensor){input_names[input], t});
    return t.data;
}

void add_sampling_inputs(Arena *a, SamplingRoom *room, Questions questions, int n_rows,
                         NamedTensors *inputs) {
    Adjustments *lists = NEW_ARRAY(a, Adjustments, questions.n);
    for (int i = 0; i < questions.n; i++) {
        sampling_room_grow(room, &questions.at[i].sequence->prompt);
        lists[i] = list_adjustments(a, questions.at[i]);
        while (room->adjustments_per_row < lists[i].n) room->adjustments_per_row *= 4;
    }
    SamplingRow *rows = add_input(a, inputs, ROWS, n_rows);
    Adjustment *all =
        add_input(a, inputs, ADJUSTMENTS, max_i64((int64_t)n_rows * room->adjustments_per_row, 1));
    for (int i = 0, n = 0; i < questions.n; n += lists[i++].n) {
        const Question q = questions.at[i];
        rows[i] = row_of(&q.sequence->prompt);
        rows[i].key = random_at(q.sequence->key, (uint64_t)q.position);
        rows[i].first_adjustment = n, rows[i].n_adjustments = lists[i].n;
        for (int k = 0; k < lists[i].n; k++) all[n + k] = lists[i].at[k];
    }
    int64_t *sizes = add_input(a, inputs, ROOM, 0);
    sizes[0] = max_i64(room->candidates, 1), sizes[1] = room->alternatives;
}
