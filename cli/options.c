#include "cli/options.h"

#include <stdio.h>

#define FIELD(member) offsetof(Args, member)

static const Option options[] = {
    OPTION("-o", "FILE", read_text, plan, "the file to write"),
    OPTION("--output-dir", "DIR", read_text, output_dir,
           "write DIR/NAME.npy per output, instead of a summary"),
    OPTION("--iterations", "N", read_count, iterations, "timed runs (for bench, by default 20)"),
    OPTION("--json", NULL, read_flag, json, "print JSON"),
    OPTION("--html", "FILE", read_text, html, "write a page with figures, for a browser"),
    OPTION("--names", NULL, read_flag, names, "list the names that globs can match"),
    OPTION("--trace", "FILE", read_text, trace, "write a Chrome trace of the run, for Perfetto"),
    OPTION("--expect", "FILE", read_text, expect, "compare with the outputs in FILE instead"),
    OPTION("--rtol", "X", read_tolerance, tolerance.rtol, "relative tolerance (default: 1e-4)"),
    OPTION("--atol", "X", read_tolerance, tolerance.atol, "absolute tolerance (default: 1e-4)"),
    OPTION("--pass", "A,B", read_list, passes, "the passes to run"),
    OPTION("--print-after-all", NULL, read_flag, print_after_all, "print the IR after each pass"),
    OPTION("--time-passes", NULL, read_flag, time_passes, "report each pass's time"),
    OPTION("--sizes", "FILE", read_text, sizes, "search for these: MxNxK or BxMxNxK on each line"),
    OPTION("--spec", "S", read_each_text, specs, "their layout: mk,kn (default), km,kn or mk,nk"),
    OPTION("--compile", "MODE", read_text, compile_mode,
           "static (default), partially-dynamic or fully-dynamic"),
    OPTION("--configs", "DIR", read_text, configs, "replay the configurations in DIR"),
    OPTION("--save-dir", "DIR", read_text, save_dir, "save the winners and a results file"),
    OPTION("--object-dir", "DIR", read_text, object_dir, "compile each winner with $CC"),

    OPTION("--data", "FILE", read_text, training.data, "the examples, as .npz or .safetensors"),
    OPTION("--labels", "NAME", read_text, training.objective.labels,
           "the tensor of the data that holds the labels"),
    OPTION("--eval", "FILE", read_text, training.eval, "examples to score after each epoch"),
    OPTION("--optimizer", "NAME", read_text, optimiser, "sgd or adamw (default)"),
    OPTION("--lr", "X", read_positive, training.rate, "the learning rate (default: 1e-3)"),
    OPTION("--warmup", "N", read_count, training.warmup, "steps in which the rate rises from 0"),
    OPTION("--decay", "NAME", read_text, decay, "of the rate: none (default), linear or cosine"),
    OPTION("--clip-norm", "X", read_positive, training.clip_norm,
           "scale the gradients down to this norm"),
    OPTION("--batch-size", "N", read_count, batch_size,
           "rows in each batch, over all ranks (in training, by default 32)"),
    OPTION("--rows", "A:B", read_rows, rows, "only rows A to B - 1 of the inputs"),
    OPTION("--per-batch", NULL, read_flag, per_batch,
           "run each batch by itself, though its rows are not independent"),
    OPTION("--epochs", "N", read_count, training.epochs, "passes over the data (default: 1)"),
    OPTION("--train", "GLOB", read_each_text, training.train, "train only these weights"),
    OPTION("--freeze", "GLOB", read_each_text, training.freeze, "leave these weights as they are"),
    OPTION("--checkpoint", "DIR", read_text, training.checkpoint, "keep the latest state in DIR"),
    OPTION("--resume", NULL, read_flag, resume, "go on from where an earlier run stopped"),
    OPTION("--restart", NULL, read_flag, restart, "discard the batches of an unfinished run"),

    OPTION("--prompt", "TEXT", read_text, text, "print the reply to this, and end"),
    OPTION("--system", "TEXT", read_text, text, "the system's message, which opens a conversation"),
    OPTION("--pooling", "MODE", read_text, text,
           "mean, cls, max or last (default: as the model's folder says)"),
    OPTION("--normalize", "on|off", read_text, text,
           "scale each vector to length 1 (default: as the folder says)"),
    OPTION("--max-length", "N", read_count, max_length,
           "the most tokens of a text (default: as the folder says)"),

    OPTION("--api", "NAME", read_text, api, "kserve (default), or openai for text"),
    OPTION("--port", "P", read_text, service.port, "where to listen (default: 8000; 0 for any)"),
    OPTION("--host", "ADDRESS", read_text, service.host,
           "default: 127.0.0.1; another needs --token-file"),
    OPTION("--token-file", "FILE", read_text, service.token_file,
           "ask for the bearer token that FILE holds"),
    OPTION("--name", "NAME", read_text, service.name, "of the model (default: its file's stem)"),
    OPTION("--max-body", "SIZE", read_size, service.max_body,
           "of a request, and of its tensors (default: 256M)"),
    OPTION("--max-queue", "N", read_count, service.max_queue,
           "requests waiting or running (default: 128)"),
    OPTION("--request-timeout", "SECONDS", read_count, service.request_timeout,
           "for one upload, and for one run (default: 300)"),
    OPTION("--idle-timeout", "SECONDS", read_count, service.idle_timeout,
           "close a connection that is silent for this long (default: 60)"),

    OPTION("--prompt-ids", "FILE", read_text, prompt_ids,
           "the token ids to go on from, as text or .npy"),
    OPTION("--prompts", "FILE", read_text, prompts,
           "many prompts, as JSON lines: {\"ids\": [...], \"max_tokens\": N}"),
    OPTION("--max-tokens", "N", read_seed, prompt.max_tokens, "the most tokens to add"),
    OPTION("--temperature", "T", read_tolerance, prompt.temperature,
           "sample at this temperature (default: 0, the likeliest token)"),
    OPTION("--top-k", "K", read_seed, prompt.top_k, "sample from the K likeliest tokens"),
    OPTION("--top-p", "P", read_positive, prompt.top_p,
           "sample from the likeliest tokens that have this probability"),
    OPTION("--min-p", "P", read_tolerance, prompt.min_p,
           "sample from tokens at least P times as likely as the best"),
    OPTION("--repetition-penalty", "X", read_positive, prompt.repetition_penalty,
           "divide the logits of the text's tokens by X (default: 1)"),
    OPTION("--presence-penalty", "X", read_real, prompt.presence_penalty,
           "take X off the logit of each token that has been generated"),
    OPTION("--frequency-penalty", "X", read_real, prompt.frequency_penalty,
           "the same, for each time that it has"),
    OPTION("--logprobs", "N", read_seed, prompt.logprobs,
           "print log-probabilities, with N alternatives"),
    OPTION("--end-token", "ID", read_each_text, end_tokens, "also stop after this token"),
    OPTION("--ignore-end-tokens", NULL, read_flag, ignore_end_tokens,
           "do not stop at the model's own end tokens"),
    OPTION("--encoder", "MODEL", read_text, generator.encoder,
           "the decoder's encoder, which takes the inputs"),
    OPTION("--draft", "MODEL|lookup", read_text, generator.draft,
           "guess tokens with a small model, or from the text so far"),
    OPTION("--cache-tokens", "N", read_count, generator.cache_tokens,
           "the most tokens in the cache (default: what memory allows)"),

    OPTION("--input", "NAME=FILE", read_input, inputs.files, "one input, as .npy or ONNX .pb"),
    OPTION("--inputs", "FILE", read_each_text, inputs.archives,
           "named inputs, as .npz or .safetensors"),
    OPTION("--random-inputs", NULL, read_flag, inputs.random, "make up the other inputs, seeded"),
    OPTION("--tile", "NAME=AxB", read_tiles, lowering.resident.tiled,
           "as for meshc_open: each rank's caller has a tile of this input or output"),

#include "driver/session/session_options.def"

    OPTION("--hostfile", "FILE", read_text, hostfile, "the hosts, for mpirun"),
    OPTION("--ranks-per-host", "N", read_ranks, ranks_per_host, "ranks on each host"),
    OPTION("--mpirun-args", "WORDS", read_text, mpirun_args, "further arguments for mpirun"),
    OPTION("--min-ranks", "N", read_ranks, min_ranks,
           "go on without a lost host while N ranks are left"),
    OPTION("--no-guess", NULL, read_flag, no_guess, "leave open shapes to the first request"),
    OPTION("--generator", NULL, read_flag, is_generator, "take prompts, and stream their tokens"),
};

static bool takes(const Command *command, const Option *option) {
    return has_word(command->options, option->name);
}

Options command_options(Arena *a, const Command *command) {
    Options taken = {0};
    for (int i = 0; i < COUNT_OF(options); i++)
        if (takes(command, &options[i])) PUSH(a, &taken, &options[i]);
    return taken;
}

static Status parse_option(Ctx *cx, const Command *command, const char *const **rest, Args *args) {
    Arena *a = &cx->arena;
    const char *name = option_name(a, **rest);
    const char *advice = arena_printf(a, "see \"meshc %s --help\"", command->name);
    for (int i = 0; i < COUNT_OF(options); i++)
        if (same_text(options[i].name, name) && !takes(command, &options[i]))
            return USAGE(cx, "%s is not an option of \"%s\"; %s", name, command->name, advice);
    return option_parse(cx, command_options(a, command), advice, rest, args, &args->words);
}

static Status parse_operand(Ctx *cx, const Command *command, const char *word, Args *args) {
    const bool takes_two = command->operand && strchr(command->operand, ' ');
    const char **operand = args->operand && takes_two ? &args->second_operand : &args->operand;
    if (!command->operand || *operand)
        return USAGE(cx, "unexpected argument \"%s\"; see \"meshc %s --help\"", word,
                     command->name);
    *operand = word;
    bool looks_special = *word == '-' || same_text(word, ":");
    PUSH(&cx->arena, &args->words, looks_special ? arena_printf(&cx->arena, "./%s", word) : word);
    return STATUS_OK;
}

Status parse_args(Ctx *cx, const Command *command, char **arguments, Args *out) {
    const char *const *words = (const char *const *)arguments;
    *out = (Args){.tolerance = {-1, -1}, .prompt = DEFAULT_PROMPT};
    PUSH(&cx->arena, &out->words, command->name);
    for (bool only_operands = false; *words && !out->help;) {
        const char *word = *words;
        if (only_operands || word[0] != '-' || !word[1])
            TRY(parse_operand(cx, command, *words++, out));
        else if (same_text(word, "--help") || same_text(word, "-h"))
            out->help = true;
        else if (same_text(word, "--"))
            only_operands = true, words++;
        else
            TRY(parse_option(cx, command, &words, out));
    }
    const char *missing = command->operand;
    if (out->operand) missing = out->second_operand ? NULL : strchr(command->operand, ' ');
    if (missing && *missing != '[' && !out->help)
        return USAGE(cx, "missing %s; see \"meshc %s --help\"", missing + (*missing == ' '),
                     command->name);
    return STATUS_OK;
}

void print_command_help(const Command *command) {
    enum { HELP_COLUMN = 24 };
    printf("Usage: meshc %s%s%s [OPTIONS]\n\n%s.\n\nOptions:\n", command->name,
           command->operand ? " " : "", command->operand ? command->operand : "", command->summary);
    for (const Option *o = options; o < options + COUNT_OF(options); o++) {
        if (!takes(command, o)) continue;
        int used = printf("  %s %s", o->name, o->value ? o->value : "");
        printf("%*s %s\n", (int)max_i64(HELP_COLUMN - used, 0), "", o->help);
    }
    if (command->more_help) command->more_help();
}
