#include "cli/commands/text.h"

static Status run(Ctx *cx, const Args *args) { return run_in_python(cx, args); }

DEFINE_COMMAND(
    embed, .operand = "MODEL TEXTS", .summary = "Write a vector for each line of a text file",
    .options = "-o --resume --restart --microbatches --min-ranks " POOLING_OPTIONS RANK_OPTIONS);
