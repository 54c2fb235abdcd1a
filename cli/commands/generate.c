#include <math.h>
#include <stdio.h>

#include "base/clock.h"
#include "cli/output/report.h"
#include "cli/start.h"
#include "formats/json.h"

enum { MOST_WAITING = 256 }; /* Of a file's prompts; the others are added as these start. */

/* What a line of a prompts file has got so far. */
typedef struct {
    int index;
    Arena *arena;
    Text ids, logprobs;
    double first_ms;
} Answer;

typedef struct {
    const Args *args;
    Prompt defaults;
    Prompts prompts;
    Generator *generator;
    double start_ms;
    VEC(Answer *) unused;
    int n_failed;
} Decoding;

/* ---- Printing */

static void put_logprob(Text *t, float logprob) {
    if (isfinite(logprob))
        text_printf(t, "%.9g", logprob);
    else
        text_put(t, "\"-Infinity\"");
}

/* The members of an object. */
static void put_logprobs(Text *t, const Choice *c) {
    text_put(t, "\"logprob\": ");
    put_logprob(t, c->chosen.logprob);
    text_put(t, ", \"alternatives\": [");
    for (int i = 0; i < c->n_alternatives; i++) {
        text_printf(t, "%s[%d, ", i ? ", " : "", c->alternatives[i].token);
        put_logprob(t, c->alternatives[i].logprob);
        text_put(t, "]");
    }
    text_put(t, "]");
}

static Status print_token(Ctx *cx, const TokenEvent *event, void *decoding) {
    const Decoding *d = decoding;
    TRY(event->status);
    if (!d->args->json) {
        printf("%d\n", event->choice->chosen.token);
        return flush_output(cx);
    }
    Arena *a = ((const Answer *)event->tag)->arena;
    Text line = {.arena = a};
    text_printf(&line, "{\"token\": %d, \"ms\": %.3f", event->choice->chosen.token,
                clock_ms() - d->start_ms);
    if (event->n_generated == 1) text_printf(&line, ", \"prompt_ms\": %.3f", event->prompt_ms);
    if (d->defaults.logprobs >= 0) {
        text_put(&line, ", ");
        put_logprobs(&line, event->choice);
    }
    printf("%s}\n", line.data);
    arena_reset(a);
    return flush_output(cx);
}

static Status print_answer(Ctx *cx, const TokenEvent *event, void *decoding) {
    Decoding *d = decoding;
    Answer *answer = event->tag;
    const bool has_logprobs = d->prompts.at[answer->index].logprobs >= 0;
    const double working_ms = clock_ms() - d->start_ms - event->loading_ms;
    if (event->n_generated == 1) answer->first_ms = working_ms;
    if (event->choice) {
        const char *comma = event->n_generated > 1 ? ", " : "";
        text_printf(&answer->ids, "%s%d", comma, event->choice->chosen.token);
        if (has_logprobs) {
            text_printf(&answer->logprobs, "%s{", comma);
            put_logprobs(&answer->logprobs, event->choice);
            text_put(&answer->logprobs, "}");
        }
        if (!event->finish) return STATUS_OK;
    }
    printf("{\"index\": %d, \"ids\": [%s]", answer->index, text_string(&answer->ids));
    if (has_logprobs) printf(", \"logprobs\": [%s]", text_string(&answer->logprobs));
    if (!event->choice) {
        printf(", \"error\": %s", json_quoted(answer->arena, cx->message));
        d->n_failed++;
    } else if (d->args->json) {
        printf(", \"finish_reason\": \"%s\", \"cached_tokens\": %d, \"prompt_ms\": %.3f, "
               "\"first_ms\": %.3f, \"ms\": %.3f",
               event->finish == FINISHED_BY_LENGTH ? "length" : "end", event->n_cached,
               event->prompt_ms, answer->first_ms, working_ms);
    }
    printf("}\n");
    arena_reset(answer->arena);
    PUSH(&cx->arena, &d->unused, answer);
    return flush_output(cx);
}

/* ---- On rank 0 */

static Status adapt(Ctx *cx, Rank *r) {
    Decoding *d = r->user;
    const Args *args = d->args;
    if (args->prompts) {
        TRY(prompts_read(&cx->arena, args->prompts, &d->defaults, &d->prompts));
    } else {
        Prompt p = d->defaults;
        p.loc = FILE_LOC(args->prompt_ids);
        /* An ONNX file does not tell its user how many positions it has. */
        p.may_outgrow = !r->model.source->language.context_length;
        TRY(token_ids_read(&cx->arena, args->prompt_ids, &p.ids));
        PUSH(&cx->arena, &d->prompts, p);
    }
    return generator_new(&cx->arena, &args->generator, &r->model, r->encoder, &r->inputs,
                         &d->prompts, &d->generator);
}

static void add_prompt(Arena *a, Decoding *d, int index) {
    Answer *answer = d->unused.n ? d->unused.at[--d->unused.n] : NEW(a, Answer);
    Arena *own = answer->arena ? answer->arena : arena_child(a);
    *answer = (Answer){.index = index, .arena = own, .ids.arena = own, .logprobs.arena = own};
    generator_add(d->generator, &d->prompts.at[index], answer);
}

static Status decode(Ctx *cx, Rank *r) {
    Decoding *d = r->user;
    Generator *g = d->generator;
    d->start_ms = clock_ms();
    const TokenListener listener = {d->args->prompts ? print_answer : print_token, d};
    TRY(generator_load(g, r->session, &r->options, listener));
    for (int i = 0; i < d->prompts.n; i++) TRY(generator_check(g, &d->prompts.at[i]));
    for (int next = 0; next < d->prompts.n || !generator_is_idle(g);) {
        while (next < d->prompts.n && generator_counters(g).waiting < MOST_WAITING)
            add_prompt(&cx->arena, d, next++);
        TRY(generator_poll(g));
    }
    if (!d->n_failed) return STATUS_OK;
    return FAIL(cx, STATUS_FAILED, NO_LOC, "%d of %d prompts failed; the last: %s", d->n_failed,
                d->prompts.n, cx->message);
}

/* ---- Options */

static Status read_options(Ctx *cx, const Args *args, Prompt *p) {
    *p = args->prompt;
    p->seed = args->lowering.seed;
    if (!args->prompt_ids && !args->prompts)
        return USAGE(cx,
                     "missing --prompt-ids FILE, the token ids to go on from, or --prompts FILE");
    if (args->prompt_ids && p->max_tokens == LEFT_OUT)
        return USAGE(cx, "missing --max-tokens N, the most tokens to add");
    if (args->prompt_ids && p->logprobs != LEFT_OUT && !args->json)
        return USAGE(cx, "--logprobs needs --json, to print them");
    for (const PromptSetting *s = prompt_settings; s->name; s++) {
        char *flag = arena_printf(&cx->arena, "--%s", s->name);
        for (char *c = flag; (c = strchr(c, '_'));) *c = '-';
        const char *word = option_find_given(args->words, flag);
        if (word && !prompt_set(p, s, prompt_get(p, s)))
            return USAGE(cx, "%s %s: expected %s", flag, word + strlen(flag) + 1, s->expected);
    }
    p->ignore_end_tokens = args->ignore_end_tokens;
    for (int i = 0; i < args->end_tokens.n; i++) {
        int64_t token = 0;
        const char *wanted = read_seed(cx, args->end_tokens.at[i], &token);
        if (wanted) return USAGE(cx, "--end-token %s: %s", args->end_tokens.at[i], wanted);
        PUSH(&cx->arena, &p->end_tokens, token);
    }
    return STATUS_OK;
}

static Status run(Ctx *cx, const Args *args) {
    Decoding d = {.args = args};
    TRY(read_options(cx, args, &d.defaults));
    return start_job(cx, args,
                     (JobSteps){.adapt = adapt, .lead = decode, .overlaps = true, .user = &d});
}

DEFINE_COMMAND(generate, .operand = "MODEL",
               .summary = "Continue prompts with a decoder, and print the token ids",
               .options =
                   "--prompt-ids --prompts --logprobs --json --carry --encoder " GENERATION_OPTIONS
                   "--input --inputs --dim --context --then " RANK_OPTIONS);
