#include "cli/named_files.h"

#include "base/files/data_file.h"
#include "base/files/out_file.h"
#include "base/files/overwrite.h"
#include "cli/commands.h"
#include "formats/plan.h"
#include "launcher/process/mpirun.h"

/* Every other option whose help shows a FILE or a MODEL names one that is read. */
#define TARGET_OPTIONS "-o --html --trace --save-mesh"

static bool compiles_plan_onto_itself(Ctx *cx, const Args *args) {
    if (!same_text(args->words.at[0], "compile") || !args->plan) return false;
    if (!same_file(args->plan, args->operand)) return false;
    Arena *brief = arena_child(&cx->arena);
    DataFile *file = NULL;
    const bool is_plan =
        data_file_open(brief, args->operand, &file) == STATUS_OK && file_is_plan(file);
    arena_reset(brief);
    return is_plan;
}

/* Any of mpirun's arguments may be a file, as after --hostfile. */
static Status note_words(Ctx *cx, const char *text) {
    StringVec words = {0};
    TRY(mpirun_split_words(&cx->arena, text, &words));
    for (int i = 0; i < words.n; i++)
        TRY(overwrite_note_read(cx, words.at[i], "a file of --mpirun-args"));
    return STATUS_OK;
}

static Status note_value(Ctx *cx, const Option *o, const char *value) {
    if (has_word(TARGET_OPTIONS, o->name)) return overwrite_note_target(cx, value, o->name);
    if (same_text(o->name, "--mpirun-args")) return note_words(cx, value);
    if (!strstr(o->value, "FILE") && !strstr(o->value, "MODEL")) return STATUS_OK;
    const char *what = arena_printf(&cx->arena, "the file of %s", o->name);
    if (!strchr(o->value, '=')) return overwrite_note_read(cx, value, what);
    /* In NAME=FILE, either part may hold a '='. */
    for (const char *at = strchr(value, '='); at; at = strchr(at + 1, '='))
        TRY(overwrite_note_read(cx, at + 1, what));
    return STATUS_OK;
}

static Status note_options(Ctx *cx, const Args *args, bool targets) {
    Arena *a = &cx->arena;
    const Options taken = command_options(a, command_named(args->words.at[0]));
    for (int i = 0; i < taken.n; i++) {
        const Option *o = taken.at[i];
        if (!o->value || has_word(TARGET_OPTIONS, o->name) != targets) continue;
        const char *prefix = arena_printf(a, "%s=", o->name);
        for (int k = 1; k < args->words.n; k++) {
            const char *value = after_prefix(args->words.at[k], prefix);
            if (value) TRY(note_value(cx, o, value));
        }
    }
    return STATUS_OK;
}

Status note_named_files(Ctx *cx, const Args *args) {
    /* A plan holds all that it was made from, so nothing is lost. */
    if (compiles_plan_onto_itself(cx, args)) return STATUS_OK;
    TRY(note_options(cx, args, true));
    if (args->operand) TRY(overwrite_note_read(cx, args->operand, "the model"));
    if (args->second_operand) TRY(overwrite_note_read(cx, args->second_operand, "the texts"));
    return note_options(cx, args, false);
}
