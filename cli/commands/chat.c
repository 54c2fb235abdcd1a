#include "cli/commands/text.h"

static Status run(Ctx *cx, const Args *args) { return run_in_python(cx, args); }

DEFINE_COMMAND(chat, .operand = "MODEL", .summary = "Talk with a language model in the terminal",
               .options = "--prompt --system " GENERATION_OPTIONS "--context " RANK_OPTIONS);
