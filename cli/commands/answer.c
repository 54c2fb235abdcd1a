/* The hidden command with which a host answers a roll call (launcher/process/roll_call.h). */
#include <stdio.h>

#include "cli/options.h"
#include "launcher/process/lifeline.h"
#include "launcher/process/roll_call.h"
#include "launcher/process/task.h"

static Status run(Ctx *cx, const Args *args) {
    (void)args;
    if (!launcher_task().size)
        return USAGE(cx, "\"answer\" is for meshc's own use; see \"meshc --help\"");
    lifeline_kill_leftovers(&cx->arena);
    fputs(roll_call_answer(&cx->arena), stderr);
    return STATUS_OK;
}

DEFINE_COMMAND(answer, .options = "");
