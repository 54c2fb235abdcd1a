/* The hidden command that compiles an upload to /v1/lower (service/lower.h). */
#include "service/lower.h"

#include <stdlib.h>

#include "base/files/out_file.h"
#include "base/utf8.h"
#include "cli/start.h"
#include "driver/workers/child.h"
#include "ir/text.h"

static Status run(Ctx *cx, const Args *args) {
    const char *slash = strrchr(args->operand, '/');
    if (!slash || !args->plan)
        return USAGE(cx, "\"lower\" is for meshc's own use; see \"meshc compile --help\"");
    child_follow_parent();
    transcode_prepare(); /* An upload may be UTF-16. */
    TRY(confine_to(cx, arena_strndup(&cx->arena, args->operand, (size_t)(slash - args->operand))));
    Args inside = *args;
    inside.operand = slash + 1;
    /* This host's cores say nothing. The request and its mesh file win over the variable. */
    setenv("OMP_NUM_THREADS", "1", 1);

    Model model;
    NamedTensors inputs;
    TRY(start_alone(cx, &inside, &model, &inputs));
    Compiled compiled;
    TRY(model_lower(cx, &model, &inputs, NULL, &compiled));
    if (same_text(args->plan, LOWERED_PLAN))
        return model_save_plan(&cx->arena, &model, &compiled, args->plan);
    Text text = {.arena = &cx->arena};
    ir_print(compiled.lowered, &(PrintOptions){0}, &text);
    return write_whole_file(&cx->arena, args->plan, text.data, text.length);
}

DEFINE_COMMAND(lower, .operand = "MODEL", .options = LOWERING_OPTIONS "-o ");
