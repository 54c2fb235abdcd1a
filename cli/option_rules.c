#include "cli/option_rules.h"

#include <stdlib.h>

#include "launcher/process/mpirun.h"
#include "launcher/process/startup.h"

typedef struct {
    enum { REFUSED, NOTED } outcome;
    enum { WITHOUT, WITH } condition;
    const char *commands, *options, *fact, *reason;
} Rule;

static const Rule rules[] = {
#define RULE(what, in, these, how, that, why)                                                      \
    {.outcome = (what),                                                                            \
     .commands = (in),                                                                             \
     .options = (these),                                                                           \
     .condition = (how),                                                                           \
     .fact = (that),                                                                               \
     .reason = (why)},
#include "cli/option_rules.def"
#undef RULE
};

static bool holds(const Args *args, const char *fact) {
    if (same_text(fact, "MODEL")) return args->operand;
    if (same_text(fact, "openai")) return args->api && same_text(args->api, "openai");
    if (same_text(fact, "job")) return launcher_task().size && !getenv(LAUNCHED_MARK);
    if (same_text(fact, "sampling")) return args->prompts || prompt_temperature(&args->prompt) > 0;
    return option_find_given(args->words, fact);
}

Status check_option_rules(Ctx *cx, const Command *command, const Args *args) {
    Arena *a = &cx->arena;
    for (const Rule *r = rules; r < rules + COUNT_OF(rules); r++) {
        if (!has_word(r->commands, command->name)) continue;
        if (holds(args, r->fact) != (r->condition == WITH)) continue;
        for (int i = 0; i < args->words.n; i++) {
            const char *name = option_name(a, args->words.at[i]);
            bool is_first = option_find_given(args->words, name) == args->words.at[i];
            if (!has_word(r->options, name) || !is_first) continue;
            if (r->outcome == REFUSED) return USAGE(cx, "%s %s", name, r->reason);
            ctx_notice(cx, "%s %s", name, r->reason);
        }
    }
    return STATUS_OK;
}
