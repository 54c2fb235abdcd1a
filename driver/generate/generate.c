#include "driver/generate/generate.h"

#include <inttypes.h>
#include <math.h>

#include "driver/generate/batcher.h"
#include "driver/generate/carried.h"
#include "kernels/paged/pages.h"
#include "lowering/graph.h"

enum { MAX_SEQUENCE_TOKENS = 1 << 30 };

struct Generator {
    Arena *arena, *brief;
    GeneratorOptions options;
    Sequences all;
    Decoder decoder, *draft_decoder;
    CarriedDecoder *carried; /* If there is one, the decoder has just its session. */
    Batcher batcher;
    const Prompts *expected;
    GenerationConfig config;
    bool has_noted_short_start;

    int n_decoding; /* How many sequences are expected to decode in one step. */
    bool loads_largest_first;
    /* The programs for that room are loaded up to that size. */
    SamplingRoom warm_room;
    StepSize warm_size;
    bool is_warm;
};

/* ---- Getting ready */

static void expect(Generator *g, const Prompts *prompts, const LowerOptions *request) {
    Decoder *d = &g->decoder;
    d->largest = (StepSize){MAX_STEP_TOKENS, MAX_STEP_ROWS};
    g->n_decoding = 1;
    Prompt plain = DEFAULT_PROMPT;
    plain.suppressed = g->config.suppressed;
    sampling_room_grow(&d->room, &plain);
    if (!prompts) return;
    int64_t n_tokens = 0, n_decoding = 0;
    for (int i = 0; i < prompts->n; i++) {
        n_tokens += prompts->at[i].ids.n;
        n_decoding += prompts->at[i].max_tokens > 1;
        sampling_room_grow(&d->room, &prompts->at[i]);
    }
    const int64_t rows_each = g->options.draft ? 1 + MAX_GUESSES : 1;
    d->largest.rows = (int)min_i64(prompts->n * rows_each, MAX_STEP_ROWS);
    /* A draft model reads up to two tokens of each sequence at once. */
    n_tokens = max_i64(n_tokens, d->largest.rows * (g->options.draft ? 2 : 1));
    d->largest.tokens = bucket_above((int)min_i64(n_tokens, MAX_STEP_TOKENS));
    const int64_t n_stages =
        request->split.pipeline == STRATEGY_REST ? request->n_ranks : request->split.pipeline;
    g->n_decoding = (int)min_i64(ceil_div(n_decoding, max_i64(n_stages, 1)), MAX_STEP_ROWS);
}

static Status adapt_unpaged(Generator *g, Model *model, const NamedTensors *given) {
    Ctx *cx = g->arena->cx;
    if (g->options.draft || g->options.cache_tokens)
        return REFUSE(cx, NO_LOC, "%s needs a paged cache: %s",
                      g->options.draft ? "--draft" : "--cache-tokens", cx->message);
    cx->message[0] = '\0';
    g->is_warm = true;
    return carried_adapt(g->arena, model, given, &g->carried);
}

static Status find_decoder(Generator *g, Model *model, const EncoderModel *encoder,
                           const NamedTensors *given, Module **out) {
    if (!encoder) return find_canonical_decoder(g->arena, model, given, out);
    if (model->options->carry.n)
        return FAIL(g->arena->cx, STATUS_USAGE, NO_LOC,
                    "with --encoder, the cache is the outputs \"present*\"; leave --carry out");
    g->decoder.has_encoder = true;
    g->config = encoder->config;
    return encoder_new(g->arena, &encoder->model, model->source, given, out, &g->batcher.encoder);
}

Status generator_new(Arena *a, const GeneratorOptions *options, Model *model,
                     const EncoderModel *encoder, const NamedTensors *given,
                     const Prompts *expected, Generator **out) {
    Generator *g = *out = NEW(a, Generator);
    *g =
        (Generator){.arena = a, .brief = arena_child(a), .options = *options, .expected = expected};
    g->batcher = (Batcher){.all = &g->all, .decoder = &g->decoder};
    Module *canonical = NULL;
    TRY(find_decoder(g, model, encoder, given, &canonical));
    g->all = (Sequences){.arena = a, .language = (canonical ? canonical : model->source)->language};
    if (!canonical) return adapt_unpaged(g, model, given);
    if (canonical == model->source && given->n)
        return FAIL(a->cx, STATUS_USAGE, NO_LOC, "the model takes only token ids; leave \"%s\" out",
                    given->at[0].name);
    if (model->options->dims.n)
        ctx_notice(a->cx, "--dim has no effect, since each step has sizes of its own");
    if (options->draft) TRY(draft_open(a, options->draft, model, &g->batcher.draft));
    expect(g, expected, model->options);
    TRY(decoder_adapt(a, canonical, model));
    /* The pool gets all of a stated limit that the first program leaves. */
    g->loads_largest_first = states_memory_limit(model->options) || !g->n_decoding;
    if (!g->loads_largest_first || !g->n_decoding) return STATUS_OK;
    return decoder_choose_split(a, &g->decoder, g->n_decoding, model);
}

static Status load_encoder(Generator *g) {
    Decoder *d = &g->decoder;
    TRY(encoder_load(g->batcher.encoder, d->session, g->expected));
    const double before = session_loading_ms(d->session);
    const int n = g->n_decoding;
    TRY(decoder_load(g->brief, d, n ? (StepSize){n, n} : d->largest));
    if (session_loading_ms(d->session) > before)
        ctx_notice(g->arena->cx,
                   "the encoder and the decoder do not fit into memory together, so each "
                   "prompt loads both again; raise --memory-limit or -n");
    return STATUS_OK;
}

Status generator_load(Generator *g, Session *s, const ExecutorOptions *executor,
                      TokenListener listener) {
    Decoder *d = &g->decoder;
    g->all.session = d->session = s;
    g->all.listener = listener;
    if (g->carried) return STATUS_OK;
    if (g->loads_largest_first) TRY(decoder_load(g->brief, d, d->largest));
    if (g->n_decoding) TRY(decoder_load(g->brief, d, (StepSize){g->n_decoding, g->n_decoding}));
    g->batcher.n_stages = count_stages(session_compiled(s)->lowered);
    if (g->batcher.encoder) TRY(load_encoder(g));
    const int most = g->options.cache_tokens ? g->options.cache_tokens : MAX_SEQUENCE_TOKENS;
    int64_t n_pages = min_i64(session_pages(s), ceil_div(most, PAGE_TOKENS));
    if (g->batcher.draft) TRY(draft_load(g->batcher.draft, d, executor, &n_pages));
    g->draft_decoder = g->batcher.draft ? draft_decoder(g->batcher.draft) : NULL;
    if (g->draft_decoder) g->all.draft_session = g->draft_decoder->session;
    g->all.pages = page_table_new(g->arena, (int)n_pages);
    return STATUS_OK;
}

static bool has_grown(const Generator *g) {
    return memcmp(&g->warm_room, &g->decoder.room, sizeof g->warm_room) != 0;
}

bool generator_is_warm(const Generator *g) { return g->is_warm && !has_grown(g); }

/* A failure is left for a step of that size to meet and report. */
void generator_warm_up(Generator *g) {
    if (has_grown(g)) g->warm_size = (StepSize){0};
    g->warm_room = g->decoder.room;
    arena_reset(g->brief);
    g->is_warm = !decoder_next_size(&g->decoder, &g->warm_size) ||
                 decoder_load(g->brief, &g->decoder, g->warm_size) != STATUS_OK;
    if (g->is_warm || !g->draft_decoder) return;
    g->draft_decoder->room = g->warm_room;
    g->is_warm = decoder_load(g->brief, g->draft_decoder, g->warm_size) != STATUS_OK;
}

/* ---- Sequences */

static int64_t cache_room(const Generator *g) {
    return g->carried ? MAX_SEQUENCE_TOKENS
                      : (int64_t)page_counts(g->all.pages).total * PAGE_TOKENS;
}

GeneratorLimits generator_limits(const Generator *g) {
    const int64_t context = g->all.language.context_length;
    return (GeneratorLimits){.context_length =
                                 min_i64(context ? context : INT64_MAX, cache_room(g)),
                             .vocabulary = g->decoder.vocabulary,
                             .end_tokens = g->all.language.end_tokens};
}

const Module *generator_encoder(const Generator *g) {
    return g->batcher.encoder ? encoder_source(g->batcher.encoder) : NULL;
}

GeneratorCounters generator_counters(const Generator *g) {
    GeneratorCounters c = g->all.counters;
    const PageCounts pages = g->carried ? (PageCounts){0} : page_counts(g->all.pages);
    c.pages = pages.total, c.pages_in_use = pages.in_use, c.pages_cached = pages.cached;
    c.running = g->all.running.n, c.waiting = g->all.waiting.n;
    c.loading_ms = (int64_t)sequences_loading_ms(&g->all);
    c.is_warm = generator_is_warm(g);
    return c;
}

static Status check_id(const Generator *g, const Prompt *p, const char *whose, int64_t id) {
    const int64_t vocabulary = g->decoder.vocabulary ? g->decoder.vocabulary : INT32_MAX;
    if (id >= 0 && id < vocabulary) return STATUS_OK;
    return REFUSE(g->arena->cx, p->loc,
                  "%s has the id %" PRId64 ", but the model's tokens are 0 to %" PRId64, whose, id,
                  vocabulary - 1);
}

/* `encoded` is the room that the encoder's output takes in the cache. */
static Status check_length(const Generator *g, const Prompt *p, int64_t encoded) {
    Ctx *cx = g->arena->cx;
    const int64_t context = g->all.language.context_length, n_new = max_i64(p->max_tokens, 1);
    int64_t length = p->ids.n + n_new;
    if (p->may_outgrow && context && p->ids.n <= context) length = min_i64(length, context);
    if (context && length > context)
        return REFUSE(cx, p->loc,
                      "a prompt of %d token%s and %" PRId64 " new one%s exceed the model's "
                      "context length of %" PRId64,
                      p->ids.n, plural(p->ids.n), n_new, plural(n_new), context);
    if (length + encoded <= cache_room(g)) return STATUS_OK;
    const bool is_capped = cache_room(g) == round_up(g->options.cache_tokens, PAGE_TOKENS);
    return REFUSE(
        cx, p->loc,
        "a prompt of %d token%s and %" PRId64 " new one%s%s can never fit into the cache, "
        "which holds %" PRId64 "; ask for fewer, or raise %s",
        p->ids.n, plural(p->ids.n), n_new, plural(n_new),
        encoded ? arena_printf(g->brief, ", with %" PRId64 " for the encoder's output,", encoded)
                : "",
        cache_room(g), is_capped ? "--cache-tokens" : "--memory-limit or -n");
}

Status generator_check(const Generator *g, const Prompt *p) {
    if (!p->ids.n) return REFUSE(g->arena->cx, p->loc, "the prompt has no token");
    for (int i = 0; i < p->ids.n; i++) TRY(check_id(g, p, "the prompt", p->ids.at[i]));
    for (int i = 0; i < p->biases.n; i++) {
        TRY(check_id(g, p, "logit_bias", p->biases.at[i].token));
        if (!(fabs(p->biases.at[i].bias) <= 1e30))
            return REFUSE(g->arena->cx, p->loc, "a logit_bias must lie between -1e30 and 1e30");
    }
    Encoding encoding = {0};
    arena_reset(g->brief);
    if (g->batcher.encoder)
        TRY(encoder_prepare(g->batcher.encoder, g->brief, p, &encoding));
    else if (p->encoder_inputs.n)
        return REFUSE(g->arena->cx, p->loc, "has inputs for an encoder, but no --encoder is given");
    return check_length(g, p, round_up(encoding.length, PAGE_TOKENS));
}

/* After too short a prompt the model chooses the other start tokens itself, and so needs them. */
static SuppressedTokens suppressed_after(Generator *g, const Prompt *p) {
    if (p->ids.n >= g->config.n_start_tokens) return g->config.suppressed;
    if (!g->has_noted_short_start)
        ctx_notice(g->arena->cx,
                   "%s: transformers starts with %d tokens, but a prompt has only %d; after it, no "
                   "token is forced or suppressed",
                   g->config.path, g->config.n_start_tokens, p->ids.n);
    g->has_noted_short_start = true;
    return (SuppressedTokens){0};
}

Sequence *generator_add(Generator *g, const Prompt *p, void *tag) {
    Encoder *encoder = g->batcher.encoder;
    Prompt whole = *p;
    whole.suppressed = suppressed_after(g, p);
    if (encoder) whole.encoder_inputs = encoder_inputs(encoder, p);
    Sequence *s = sequence_add(&g->all, &whole, tag);
    if (encoder) encoder_prepare(encoder, s->arena, &s->prompt, &s->encoding);
    const int64_t room = cache_room(g) - round_up(s->encoding.length, PAGE_TOKENS);
    if (p->max_tokens == LEFT_OUT)
        s->prompt.max_tokens = min_i64(generator_limits(g).context_length, room) - p->ids.n;
    g->batcher.has_news = true;
    return s;
}

void generator_cancel(Generator *g, Sequence *s) {
    sequence_end(&g->all, s);
    g->batcher.has_news = true;
}

bool generator_is_idle(const Generator *g) {
    return !g->all.running.n && !g->all.waiting.n && !g->batcher.n_in_flight;
}

Status generator_poll(Generator *g) {
    if (!g->carried) return batcher_poll(&g->batcher);
    if (!generator_is_idle(g)) TRY(carried_step(g->carried, g->decoder.session, &g->all));
    return session_poll(g->decoder.session, &(const Reply *){NULL});
}
