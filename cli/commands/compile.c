#include <stdio.h>

#include "cli/output/report.h"
#include "cli/start.h"
#include "driver/model/tiled.h"

static Status run(Ctx *cx, const Args *args) {
    if (!args->plan) return USAGE(cx, "missing -o PLAN, the file to write");
    Model model;
    NamedTensors inputs;
    TRY(start_alone_tiled(cx, args, &model, &inputs));
    Compiled compiled;
    TRY(model_lower(cx, &model, &inputs, NULL, &compiled));
    TRY(tiles_check_model(cx, &model, &compiled));
    TRY(model_save_plan(&cx->arena, &model, &compiled, args->plan));
    printf("%s: %s\n", printable(&cx->arena, args->plan), distribution_text(&cx->arena, &compiled));
    return STATUS_OK;
}

DEFINE_COMMAND(compile, .operand = "MODEL",
               .summary = "Lower and check a model, and write one self-contained plan",
               .options = LOWERING_OPTIONS "--tile -o ");
