#include "driver/generate/draft.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

#include "base/text.h"
#include "driver/generate/carried.h"
#include "driver/session/program_cache.h"

struct Draft {
    Arena *arena;
    Model model; /* Has no source for lookup. */
    World world;
    Decoder decoder;
    int context_length;
    int64_t shared_vocabulary;
    TokenStep step;
};

Status draft_open(Arena *a, const char *name, const Model *target, Draft **out) {
    Draft *d = *out = NEW(a, Draft);
    *d = (Draft){.arena = a, .world.size = 1, .step.arena = arena_child(a)};
    if (same_text(name, "lookup")) return STATUS_OK;
    const LowerOptions *t = target->options;
    LowerOptions request = {.n_ranks = 1,
                            .threads = rank_threads(t, 0),
                            .memory_limit = stated_memory_limit(t, 0),
                            .host_memory = t->host_memory};
    TRY(model_open(a->cx, name, NULL, &request, &d->model));
    Module *canonical = NULL;
    TRY(find_canonical_decoder(a, &d->model, &(NamedTensors){0}, &canonical));
    if (!canonical) return REFUSE(a->cx, NO_LOC, "a draft needs a paged cache: %s", a->cx->message);
    const int64_t context = canonical->language.context_length;
    d->context_length = context ? (int)min_i64(context, INT_MAX) : INT_MAX;
    return decoder_adapt(a, canonical, &d->model);
}

/* Each of the two pools has been sized as if it had this rank's stated limit to itself. */
static Status share_memory(const Draft *d, const Decoder *target, int64_t *n_pages) {
    const int64_t limit = d->model.options->memory_limit;
    if (!limit) return STATUS_OK;
    const Executor *own = session_executor(d->decoder.session);
    const Executor *other = session_executor(target->session);
    const int64_t held = executor_held_bytes(own) + executor_held_bytes(other);
    const int64_t page_bytes = executor_page_bytes(own) + executor_page_bytes(other);
    const int64_t room = (int64_t)((double)(limit - held) * POOL_SHARE_OF_LIMIT) / page_bytes;
    *n_pages = min_i64(*n_pages, room);
    if (room > 0) return STATUS_OK;
    return REFUSE(d->arena->cx, FILE_LOC(d->model.source->path),
                  "this draft and rank 0's part of the model take %s, so the memory limit of %s "
                  "leaves no room for keys and values; raise it, or use a smaller draft",
                  bytes_text(d->arena, (double)held), bytes_text(d->arena, (double)limit));
}

Status draft_load(Draft *d, const Decoder *target, const ExecutorOptions *options,
                  int64_t *n_pages) {
    if (!d->model.source) return STATUS_OK;
    d->decoder = (Decoder){.session = session_new(d->arena, &d->world, &d->model, options),
                           .largest = target->largest,
                           .room = target->room};
    TRY(decoder_load(d->step.arena, &d->decoder, target->largest));
    TRY(decoder_load(d->step.arena, &d->decoder, (StepSize){1, 1}));
    /* Models of one family pad their vocabularies differently. */
    const int64_t own = d->decoder.vocabulary;
    if (llabs(own - target->vocabulary) > target->vocabulary / 100)
        return REFUSE(d->arena->cx, FILE_LOC(d->model.source->path),
                      "has %" PRId64 " tokens, but the model has %" PRId64
                      "; a draft needs the same tokenizer",
                      own, target->vocabulary);
    d->shared_vocabulary = min_i64(own, target->vocabulary);
    *n_pages = min_i64(*n_pages, session_pages(d->decoder.session));
    return share_memory(d, target, n_pages);
}

Decoder *draft_decoder(Draft *d) { return d->model.source ? &d->decoder : NULL; }

/* ---- Lookup */

/* Guesses what followed the latest of the longest earlier copies of the text's end. One equal token
 * is too little to go by, and a wrong guess costs its arithmetic. */
static void look_up(Sequence *s) {
    enum { SHORTEST_MATCH = 2, LONGEST_MATCH = 8 };
    const int *tokens = s->tokens.at, n = s->tokens.n;
    int next = 0, longest = SHORTEST_MATCH - 1;
    for (int end = n - 1; end > longest && longest < LONGEST_MATCH; end--) {
        int length = 0;
        while (length < min_i64(end, LONGEST_MATCH) &&
               tokens[end - 1 - length] == tokens[n - 1 - length])
            length++;
        if (length > longest) longest = length, next = end;
    }
    if (!next) s->n_guesses = 0;
    for (int i = 0; i < s->n_guesses; i++) s->guesses[i] = sequence_token(s, next + i);
}

/* ---- A draft model */

static void add_unread(Draft *d, Sequence *s, int end, int n_rows) {
    end = (int)min_i64(end, d->context_length);
    if (s->n_drafted >= end) return;
    step_add(&d->step, (Span){.sequence = s, .first = s->n_drafted, .end = end, .n_rows = n_rows});
    s->n_drafted = end;
}

static Status run_step(Draft *d, NamedTensors *outputs) {
    if (!d->step.spans.n) return STATUS_OK;
    const NamedTensors inputs = step_inputs(&d->decoder, &d->step);
    return session_run(d->decoder.session, &inputs, outputs);
}

/* The first round also reads what is new since the last: at most two tokens of each sequence. */
static Status guess_round(Draft *d, SequenceVec sequences, int round) {
    step_clear(&d->step);
    for (int i = 0; i < sequences.n; i++) {
        Sequence *s = sequences.at[i];
        if (s->tokens.n + s->n_guesses > d->context_length) s->n_guesses = 0;
        if (round == 0 || round < s->n_guesses)
            add_unread(d, s, s->tokens.n + round, round < s->n_guesses);
    }
    NamedTensors outputs = {0};
    TRY(run_step(d, &outputs));
    for (int i = 0, row = 0; i < d->step.spans.n; i++) {
        if (!d->step.spans.at[i].n_rows) continue;
        Sequence *s = d->step.spans.at[i].sequence;
        const int token = s->guesses[round] = choice_at(&outputs, row++)->chosen.token;
        if (token < 0 || token >= d->shared_vocabulary) s->n_guesses = round;
    }
    return STATUS_OK;
}

Status draft_guess(Draft *d, SequenceVec sequences) {
    for (int i = 0; i < sequences.n && !d->model.source; i++) look_up(sequences.at[i]);
    for (int round = 0; round < MAX_GUESSES && d->model.source; round++)
        TRY(guess_round(d, sequences, round));
    return STATUS_OK;
}

Status draft_follow(Draft *d, const TokenStep *step) {
    if (!d->model.source) return STATUS_OK;
    step_clear(&d->step);
    for (int i = 0; i < step->spans.n; i++) {
        const Span *span = &step->spans.at[i];
        add_unread(d, span->sequence, (int)min_i64(span->end, span->sequence->tokens.n), 0);
    }
    return run_step(d, &(NamedTensors){0});
}
