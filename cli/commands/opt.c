#include <stdio.h>

#include "bind/bind.h"
#include "cli/start.h"
#include "driver/model/tiled.h"
#include "ir/text.h"
#include "lowering/canonical/cut.h"
#include "lowering/pipeline.h"

static void print_module(const Module *m) {
    Text text = {.arena = arena_child(m->arena)};
    ir_print(m, &(PrintOptions){0}, &text);
    fwrite(text_string(&text), 1, text.length, stdout);
    arena_reset(text.arena);
}

static void after_pass(void *user, const char *pass, const Module *m, double milliseconds) {
    const Args *args = user;
    if (args->time_passes) fprintf(stderr, "%10.3f ms  %s\n", milliseconds, pass);
    if (!args->print_after_all) return;
    printf("// After %s\n", pass);
    print_module(m);
    putchar('\n');
}

static Status run_pass(Lowering *l, const char *name) {
    bool check = same_text(name, "check");
    if (!check && !same_text(name, "all")) return lower_pass(l, name);
    TRY(lower_to(l, FORM_LOWERED));
    return check ? check_communication(l->cx, l->module) : STATUS_OK;
}

/* A partly lowered program may be past the pass that would apply an option. */
static Status check_options_apply(Ctx *cx, const Args *args, const Module *m) {
    const LowerOptions *o = &args->lowering;
    bool past_selection = m->form > FORM_FLAT || m->wrt.n;
    const struct {
        const char *name;
        bool too_late;
    } options[] = {
        {"--output", o->outputs.n && past_selection},
        {"--grad", o->grad.n && past_selection},
        {"--loss", o->loss && past_selection},
        {"--mesh", args->mesh && m->form > FORM_FLAT},
        {"--dim", o->dims.n && m->form > FORM_SORTED},
        {"-n", o->n_ranks && m->form > FORM_TYPED && o->n_ranks != m->assignment.n},
        {"--split", !strategy_is_auto(o->split) && m->form > FORM_PLACED},
        {"--microbatches", o->microbatches && m->form > FORM_SHARDED},
        {"--carry", o->carry.n && m->form > FORM_SHARDED},
        {"--tile", o->resident.tiled.n && m->form != FORM_SOURCE},
    };
    for (int i = 0; i < COUNT_OF(options); i++)
        if (options[i].too_late)
            return REFUSE(cx, FILE_LOC(m->path),
                          "is lowered too far for %s; give that with the program that it came from",
                          options[i].name);
    return STATUS_OK;
}

static Status run(Ctx *cx, const Args *args) {
    Model model;
    NamedTensors inputs;
    TRY(start_alone_tiled(cx, args, &model, &inputs));
    TRY(check_options_apply(cx, args, model.source));
    TRY(tiles_check_model(cx, &model, NULL));
    Lowering l =
        lowering_start(cx, model.source, model.options, model_shapes(&cx->arena, &model, &inputs));
    l.may_cut = may_be_cut(model.source, model.options);
    l.after_pass = after_pass;
    l.user = (void *)args;
    l.verify_each = true;
    for (int i = 0; i < args->passes.n; i++) TRY(run_pass(&l, args->passes.at[i]));
    if (!args->print_after_all || args->passes.n == 0) print_module(l.module);
    return STATUS_OK;
}

/* A pass that runs again later is listed at its first place. */
static bool is_repeat(int row) {
    for (int i = 0; i < row; i++)
        if (same_text(pipeline[i].name, pipeline[row].name)) return true;
    return false;
}

static void list_passes(void) {
    static const char row[] = "  %-22s %s\n";
    puts("\nPasses, each of which first runs all those before it. Their names and the lowered ops\n"
         "are for debugging, and may change from one version to the next.");
    for (int i = 0; i < pipeline_length; i++)
        if (!is_repeat(i)) printf(row, pipeline[i].name, pipeline[i].summary);
    printf(row, "all", "every pass that is left");
    printf(row, "check", "all, then prove that no rank can hang");
}

DEFINE_COMMAND(opt, .operand = "FILE", .summary = "Run passes and print the IR",
               .options = LOWERING_OPTIONS "--carry --tile --pass --print-after-all --time-passes ",
               .more_help = list_passes);
