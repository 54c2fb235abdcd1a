#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"
#include "cli/report.h"
#include "cli/start.h"

typedef struct {
    Generator *generator;
    bool json;
    double start_ms;
} Decoding;

static Status print_token(Ctx *cx, int64_t token, void *decoding) {
    const Decoding *d = decoding;
    if (d->json)
        printf("{\"token\": %" PRId64 ", \"ms\": %.3f}\n", token, clock_ms() - d->start_ms);
    else
        printf("%" PRId64 "\n", token);
    return flush_output(cx);
}

static Status adapt(Ctx *cx, Rank *r) {
    (void)cx;
    const Decoding *d = r->user;
    return generator_adapt(d->generator, &r->model, &r->inputs);
}

static Status decode(Ctx *cx, Rank *r) {
    (void)cx;
    Decoding *d = r->user;
    d->start_ms = clock_ms();
    return generator_run(d->generator, r->session);
}

static Status read_options(Ctx *cx, const Args *args, GenerateOptions *o) {
    *o = args->generating;
    Sampler *s = &o->sampler;
    if (!o->prompt) return USAGE(cx, "missing --prompt-ids FILE, the token ids to go on from");
    if (!o->max_tokens) return USAGE(cx, "missing --max-tokens N, the most tokens to add");
    if (s->top_p > 1) return USAGE(cx, "--top-p %g: expected a probability, at most 1", s->top_p);
    if (s->temperature < 0) s->temperature = s->top_p > 0 ? 1 : 0;
    if (s->top_p == 0) s->top_p = 1;
    s->random = (uint64_t)args->seed;
    o->emit = print_token;
    for (int i = 0; i < args->end_tokens.n; i++) {
        int64_t token = 0;
        const char *wanted = read_seed(cx, args->end_tokens.at[i], &token);
        if (wanted) return USAGE(cx, "--end-token %s: %s", args->end_tokens.at[i], wanted);
        PUSH(&cx->arena, &o->end_tokens, token);
    }
    return STATUS_OK;
}

static Status run(Ctx *cx, const Args *args) {
    GenerateOptions options;
    TRY(read_options(cx, args, &options));
    Decoding decoding = {.json = args->json};
    options.user = &decoding;
    decoding.generator = generator_new(&cx->arena, &options);
    return start_job(cx, args, (JobSteps){.adapt = adapt, .lead = decode, .user = &decoding});
}

DEFINE_COMMAND(
    generate, .operand = "MODEL",
    .summary = "Continue a prompt with a decoder, and print the token ids",
    .options =
        "--prompt-ids --max-tokens --temperature --top-p --seed --end-token --json --carry "
        "--input --inputs --dim --context --then -n --threads --split --mesh --fork --memory-limit "
        "--tuning --hostfile --ranks-per-host --mpirun-args --peer-timeout " QUANTISATION_OPTIONS);
