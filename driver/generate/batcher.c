#include "driver/generate/batcher.h"

#include "kernels/paged/pages.h"

enum {
    /* Where a chunk holds others up: beside their tokens, or at the start of a pipeline. */
    SHORT_STEP_TOKENS = 128,
    /* A step of its own costs about as much as this many tokens, since it reads every weight. */
    MOST_PADDING = 16,
    /* Beyond this many tokens a step is bound by arithmetic, and guesses only add to that. */
    MOST_TOKENS_WITH_GUESSES = 16,
};

static int uncomputed(const Sequence *s) { return s->tokens.n - s->n_computed; }

static bool has_read_prompt(const Sequence *s) { return uncomputed(s) <= 1; }

static void add_span(Batcher *b, TokenStep *step, Sequence *s, int end) {
    const int n_rows = (int)max_i64(end - s->tokens.n + 1, 0);
    step_add(step, (Span){.sequence = s, .first = s->n_computed, .end = end, .n_rows = n_rows});
    s->n_computed = (int)min_i64(end, s->tokens.n);
    s->steps_in_flight++;
    if (!b->encoder) chain_publish(b->all->pages, &s->chain, s->tokens.at, s->n_computed);
}

/* ---- Sequences that decode */

/* False if it must wait for the youngest one's step, or has itself given way. */
static bool make_room(Sequences *all, Sequence *s) {
    while (!chain_extend(all->pages, s->arena, &s->chain, s->tokens.n, 0)) {
        const Sequence *youngest = all->running.at[all->running.n - 1];
        if (youngest->steps_in_flight) return false;
        sequence_preempt(all);
        if (youngest == s) return false;
    }
    return true;
}

/* Each stage of a pipeline gets an equal share of them. False if pages have run out. */
static bool choose_decoding(Batcher *b, Arena *a, SequenceVec *chosen) {
    const SequenceVec *running = &b->all->running;
    int n_decoding = 0;
    for (int i = 0; i < running->n; i++) n_decoding += has_read_prompt(running->at[i]);
    const int64_t share = min_i64(ceil_div(n_decoding, b->n_stages), b->decoder->largest.rows);
    for (int i = 0; i < running->n && chosen->n < share; i++) {
        Sequence *s = running->at[i];
        if (uncomputed(s) != 1 || s->awaits_encoder) continue;
        if (!make_room(b->all, s)) return false;
        PUSH(a, chosen, s);
    }
    return true;
}

static Status add_guesses(Batcher *b, SequenceVec chosen) {
    const int64_t most = min_i64(MOST_TOKENS_WITH_GUESSES, b->decoder->largest.rows);
    const int64_t context = b->all->language.context_length;
    for (int i = 0; i < chosen.n; i++) {
        Sequence *s = chosen.at[i];
        int64_t n = min_i64(min_i64(s->guesses_wanted, most / chosen.n - 1), tokens_left(s) - 1);
        if (context) n = min_i64(n, context - s->tokens.n);
        bool fits =
            n > 0 && chain_extend(b->all->pages, s->arena, &s->chain, s->tokens.n + (int)n, 0);
        s->n_guesses = fits ? (int)n : 0;
    }
    return draft_guess(b->draft, chosen);
}

/* ---- Prompts */

/* It gets pages for all its tokens, and leaves one for each of the others to grow by. */
static bool admit_next(Batcher *b) {
    Sequences *all = b->all;
    if (!all->waiting.n || all->running.n >= b->n_stages * b->decoder->largest.rows) return false;
    Sequence *s = all->waiting.at[0];
    chain_adopt(all->pages, s->arena, &s->chain, s->tokens.at, s->tokens.n - 1);
    if (!chain_extend(all->pages, s->arena, &s->encoded, s->encoding.length, 0) ||
        !chain_extend(all->pages, s->arena, &s->chain, s->tokens.n, all->running.n)) {
        sequence_release(all, s);
        return false;
    }
    const bool is_new = s->n_computed == 0;
    s->n_computed = s->n_drafted = s->chain.n_published * PAGE_TOKENS;
    if (is_new) all->counters.cached_tokens += s->n_cached = s->n_computed;
    sequence_admit(all);
    return true;
}

/* What is left for the next step fits its own size better. */
static int without_much_padding(int n_before, int n_tokens) {
    const int total = n_before + n_tokens, lower = bucket_below(total);
    return bucket_above(total) - total > MOST_PADDING && lower > n_before ? lower - n_before
                                                                          : n_tokens;
}

/* One is admitted only once those before it have been taken whole, so it finds their pages. */
static void add_chunks(Batcher *b, TokenStep *step) {
    const SequenceVec *running = &b->all->running;
    const StepSize largest = b->decoder->largest;
    const bool is_short = step->spans.n > 0 || b->n_stages > 1;
    const int budget = (int)min_i64(largest.tokens, is_short ? SHORT_STEP_TOKENS : MAX_STEP_TOKENS);
    for (int i = 0; step->size.tokens < budget && step->size.rows < largest.rows; i++) {
        const bool is_new = i == running->n;
        if (is_new && (b->encoder || !admit_next(b))) return;
        Sequence *s = running->at[i];
        if (!is_new && (has_read_prompt(s) || s->awaits_encoder)) continue;
        int n = (int)min_i64(uncomputed(s), budget - step->size.tokens);
        if (i == running->n - 1 && !b->all->waiting.n)
            n = without_much_padding(step->size.tokens, n);
        add_span(b, step, s, s->n_computed + n);
        if (uncomputed(s)) return;
    }
}

/* ---- Steps */

/* A step that decodes for each stage keeps a pipeline full, and more would only make them smaller.
 * But a further chunk covers the time that its predecessors spend on the links. */
static Status fill_step(Batcher *b, TokenStep *step) {
    SequenceVec chosen = {0};
    int n_decoding = 0;
    for (int i = 0; i < COUNT_OF(b->steps); i++) n_decoding += b->steps[i].decodes;
    const bool has_pages = n_decoding >= b->n_stages || choose_decoding(b, step->arena, &chosen);
    step->decodes = chosen.n > 0;
    if (b->draft) TRY(add_guesses(b, chosen));
    for (int i = 0; i < chosen.n; i++)
        add_span(b, step, chosen.at[i], chosen.at[i]->tokens.n + chosen.at[i]->n_guesses);
    if (has_pages) add_chunks(b, step);
    return b->draft ? draft_follow(b->draft, step) : STATUS_OK;
}

/* Its steps wait for the reply, so that inputs which the encoder cannot take fail it alone. */
static void start_encoder(Batcher *b, TokenStep *step) {
    Sequence *s = b->all->running.at[b->all->running.n - 1];
    step->encodes = s->awaits_encoder = true;
    step_add(step, (Span){.sequence = s});
    s->steps_in_flight++;
    Request request = encoder_request(b->encoder, step->arena, &s->encoding, &s->encoded);
    request.tag = step;
    session_submit(b->decoder->session, request);
    b->n_in_flight++;
}

static Status start_step(Batcher *b) {
    TokenStep *step = b->steps;
    while (step->spans.n) step++;
    if (!step->arena) step->arena = arena_child(b->all->arena);
    step_clear(step);
    if (b->encoder && admit_next(b)) {
        start_encoder(b, step);
        return STATUS_OK;
    }
    const int64_t preemptions = b->all->counters.preemptions;
    TRY(fill_step(b, step));
    b->has_news = step->spans.n > 0 || b->all->counters.preemptions > preemptions;
    if (!step->spans.n) return STATUS_OK;
    session_submit(b->decoder->session,
                   (Request){.inputs = step_inputs(b->decoder, step), .tag = step, .runs = 1});
    b->n_in_flight++;
    b->all->counters.steps++;
    b->all->counters.computed_tokens += step->size.tokens;
    return STATUS_OK;
}

/* Each row after the first rests on a guess, and counts only if that was right. */
static Status take_tokens(Sequences *all, const Span *span, const NamedTensors *outputs, int row) {
    Sequence *s = span->sequence;
    int n_right = 0;
    for (;; n_right++) {
        const Choice *choice = choice_at(outputs, row + n_right);
        TRY(sequence_append(all, s, choice));
        if (s->is_over || n_right == s->n_guesses || s->guesses[n_right] != choice->chosen.token)
            break;
    }
    all->counters.drafted_tokens += s->n_guesses;
    all->counters.accepted_tokens += n_right;
    if (s->n_guesses && n_right == s->n_guesses)
        s->guesses_wanted = (int)min_i64(2 * s->guesses_wanted + 1, MAX_GUESSES);
    else if (2 * n_right < s->n_guesses - 1)
        s->guesses_wanted = (int)max_i64(s->guesses_wanted / 2, 1);
    s->n_guesses = 0;
    s->n_computed = s->tokens.n - 1;
    s->n_drafted = (int)min_i64(s->n_drafted, s->n_computed);
    return STATUS_OK;
}

/* Any running sequence may rely on what the step should have written. */
static Status fail_running(Sequences *all, Status status) {
    while (all->running.n) TRY(sequence_fail(all, all->running.at[0], status));
    page_table_forget(all->pages);
    return STATUS_OK;
}

static Status finish_step(Batcher *b, const Reply *reply) {
    TokenStep *step = reply->tag;
    Sequence *first = step->spans.at[0].sequence;
    if (step->encodes) first->awaits_encoder = false;
    if (reply->status != STATUS_OK && !step->encodes)
        TRY(fail_running(b->all, reply->status));
    else if (reply->status != STATUS_OK && !first->is_over)
        TRY(sequence_fail(b->all, first, reply->status));
    for (int i = 0, row = 0; i < step->spans.n; row += step->spans.at[i++].n_rows) {
        const Span *span = &step->spans.at[i];
        if (span->n_rows && !span->sequence->is_over)
            TRY(take_tokens(b->all, span, &reply->outputs, row));
        sequence_leave_step(b->all, span->sequence);
    }
    step_clear(step);
    b->n_in_flight--;
    b->has_news = true;
    return STATUS_OK;
}

Status batcher_poll(Batcher *b) {
    Session *session = b->decoder->session;
    const int64_t most = b->n_stages == 1 ? 1 : min_i64(b->n_stages + 1, COUNT_OF(b->steps));
    if (b->has_news && b->n_in_flight < most && session_has_room(session)) TRY(start_step(b));
    const Reply *reply;
    TRY(session_poll(session, &reply));
    return reply ? finish_step(b, reply) : STATUS_OK;
}
