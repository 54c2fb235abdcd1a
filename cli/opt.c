#include <stdio.h>

#include "bind/bind.h"
#include "cli/start.h"
#include "ir/text.h"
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

static Status run(Ctx *cx, const Args *args) {
    Model model;
    NamedTensors inputs;
    TRY(start_alone(cx, args, &model, &inputs));
    LowerOptions options = model_options(&cx->arena, &model, &inputs);
    Lowering l = {cx, model.source, &options, after_pass, (void *)args, .verify_each = true};
    for (int i = 0; i < args->passes.n; i++) TRY(run_pass(&l, args->passes.at[i]));
    if (!args->print_after_all || args->passes.n == 0) print_module(l.module);
    return STATUS_OK;
}

static void list_passes(void) {
    static const char row[] = "  %-22s %s\n";
    puts("\nPasses, each of which first runs those that it needs. Their names and the lowered ops\n"
         "are for debugging, and may change from one version to the next.");
    for (int i = 0; i < pipeline_length; i++) printf(row, pipeline[i].name, pipeline[i].summary);
    printf(row, "all", "every pass that is left");
    printf(row, "check", "all, then prove that no rank can hang");
}

const Command opt_command = {"opt",
                             "FILE",
                             "Run passes and print the IR",
                             LOWERING_OPTIONS "--carry --pass --print-after-all --time-passes ",
                             run,
                             list_passes};
