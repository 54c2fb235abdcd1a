#include "driver/generate/sequences.h"

#include <inttypes.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/random.h"

double sequences_loading_ms(const Sequences *all) {
    return session_loading_ms(all->session) +
           (all->draft_session ? session_loading_ms(all->draft_session) : 0);
}

static double working_ms(const Sequences *all) { return clock_ms() - sequences_loading_ms(all); }

static void remove_from(SequenceVec *list, const Sequence *s) {
    int n = 0;
    for (int i = 0; i < list->n; i++)
        if (list->at[i] != s) list->at[n++] = list->at[i];
    list->n = n;
}

Sequence *sequence_add(Sequences *all, const Prompt *p, void *tag) {
    Sequence *s = all->unused.n ? all->unused.at[--all->unused.n] : NEW(all->arena, Sequence);
    Arena *a = s->arena ? s->arena : arena_child(all->arena);
    *s = (Sequence){.arena = a,
                    .tag = tag,
                    .prompt = prompt_copy(a, p),
                    .key = random_at((uint64_t)p->seed, 0),
                    .arrival_ms = working_ms(all),
                    .guesses_wanted = MAX_GUESSES / 2};
    /* With the seed alone, the noise would favour the same tokens after every prompt. */
    for (int i = 0; i < p->ids.n; i++) {
        PUSH(a, &s->tokens, (int)p->ids.at[i]);
        s->key = random_at(s->key, (uint64_t)p->ids.at[i]);
    }
    /* A sum, since the order of the inputs must not matter. */
    for (int i = 0; i < p->encoder_inputs.n; i++) {
        const Tensor *t = &p->encoder_inputs.at[i].tensor;
        s->key += XXH3_64bits(t->data, (size_t)type_bytes(&t->type));
    }
    PUSH(all->arena, &all->waiting, s);
    return s;
}

void sequence_release(Sequences *all, Sequence *s) {
    chain_release(all->pages, &s->chain);
    chain_release(all->pages, &s->encoded);
}

Sequence *sequence_admit(Sequences *all) {
    Sequence *s = all->waiting.at[0];
    remove_from(&all->waiting, s);
    PUSH(all->arena, &all->running, s);
    return s;
}

void sequence_preempt(Sequences *all) {
    Sequence *s = all->running.at[--all->running.n];
    sequence_release(all, s);
    SequenceVec *waiting = &all->waiting;
    PUSH(all->arena, waiting, s);
    for (int i = waiting->n - 1; i > 0; i--) waiting->at[i] = waiting->at[i - 1];
    waiting->at[0] = s;
    all->counters.preemptions++;
}

static void free_if_unused(Sequences *all, Sequence *s) {
    if (!s->is_over || s->steps_in_flight) return;
    arena_reset(s->arena);
    PUSH(all->arena, &all->unused, s);
}

void sequence_end(Sequences *all, Sequence *s) {
    remove_from(&all->running, s);
    remove_from(&all->waiting, s);
    sequence_release(all, s);
    s->is_over = true;
    free_if_unused(all, s);
}

void sequence_leave_step(Sequences *all, Sequence *s) {
    s->steps_in_flight--;
    free_if_unused(all, s);
}

Status sequence_fail(Sequences *all, Sequence *s, Status status) {
    const TokenEvent event = {.tag = s->tag, .status = status};
    sequence_end(all, s);
    return all->listener.on_token(all->arena->cx, &event, all->listener.user);
}

static bool is_end_token(const Sequences *all, const Prompt *p, int token) {
    for (int i = 0; i < p->end_tokens.n; i++)
        if (p->end_tokens.at[i] == token) return true;
    for (int i = 0; i < all->language.end_tokens.n && !p->ignore_end_tokens; i++)
        if (all->language.end_tokens.at[i] == token) return true;
    return false;
}

Status sequence_append(Sequences *all, Sequence *s, const Choice *choice) {
    Ctx *cx = all->arena->cx;
    const int token = choice->chosen.token;
    if (token < 0) {
        ctx_fail(cx, STATUS_FAILED, s->prompt.loc, "after %d tokens, the logits %s", s->tokens.n,
                 token == TOKEN_OF_NAN ? "have a NaN"
                 : token == NO_TOKEN   ? "leave no possible token"
                                       : "leave too many candidates; use another seed");
        return sequence_fail(all, s, STATUS_FAILED);
    }
    if (s->tokens.n == s->prompt.ids.n) s->prompt_ms = working_ms(all) - s->arrival_ms;
    PUSH(s->arena, &s->tokens, token);
    all->counters.generated_tokens++;
    const TokenEvent event = {.tag = s->tag,
                              .choice = choice,
                              .finish = is_end_token(all, &s->prompt, token) ? FINISHED_BY_END_TOKEN
                                        : tokens_left(s) == 0                ? FINISHED_BY_LENGTH
                                                                             : NOT_FINISHED,
                              .n_generated = s->tokens.n - s->prompt.ids.n,
                              .n_cached = s->n_cached,
                              .prompt_ms = s->prompt_ms,
                              .loading_ms = sequences_loading_ms(all)};
    if (event.finish) sequence_end(all, s);
    TRY(all->listener.on_token(cx, &event, all->listener.user));
    const int64_t context = all->language.context_length;
    if (event.finish || !context || s->tokens.n <= context) return STATUS_OK;
    ctx_fail(cx, STATUS_FAILED, s->prompt.loc,
             "the text has outgrown the model's %" PRId64 " positions", context);
    return sequence_fail(all, s, STATUS_FAILED);
}
