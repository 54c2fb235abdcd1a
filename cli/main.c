/* Finds the command, runs it, and turns its status into the exit status. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/names.h"
#include "cli/commands.h"
#include "cli/named_files.h"
#include "cli/option_rules.h"
#include "cli/output/progress.h"
#include "cli/output/report.h"
#include "cli/output/terminal.h"
#include "driver/environment.h"
#include "launcher/process/mpirun.h"
#include "launcher/process/startup.h"

static void print_help(Arena *a) {
    puts("Usage: meshc COMMAND [MODEL] [OPTIONS]\n\n" PROGRAM_SUMMARY "\n\nCommands:");
    Commands commands = listed_commands(a);
    for (int i = 0; i < commands.n; i++)
        printf("  %-8s %s\n", commands.at[i]->name, commands.at[i]->summary);
    puts(
        "\nFor example:\n  " PROGRAM_EXAMPLE "\n\n"
        "\"meshc COMMAND --help\" lists a command's options, and \"meshc --version\" the version.\n"
        "Exit status: " EXIT_STATUSES);
}

static Status find_command(Ctx *cx, const char *name, const Command **out) {
    *out = command_named(name);
    if (*out) return STATUS_OK;
    if (strchr(name, '.'))
        return USAGE(cx, "missing command; did you mean \"meshc run %s\"?", name);
    Nearest nearest = {.typed = name};
    Commands commands = listed_commands(&cx->arena);
    for (int i = 0; i < commands.n; i++) nearest_offer(&nearest, commands.at[i]->name);
    nearest_offer(&nearest, "--help");
    nearest_offer(&nearest, "--version");
    return USAGE(cx, "unknown command \"%s\"%s", name,
                 nearest.best ? nearest_hint(&cx->arena, &nearest) : "; see \"meshc --help\"");
}

static Status check_and_run(Ctx *cx, const Command *command, const Args *args) {
    /* One process gives these notices for a whole job: the one that the user started, or rank 0. */
    if (getenv(LAUNCHED_MARK) || launcher_task().rank > 0) cx->on_notice = NULL;
    TRY(check_environment(cx));
    TRY(check_option_rules(cx, command, args));
    /* Hosts may see different files. So in a job rank 0 does this, once all can hear of it. */
    const bool is_in_job = launcher_task().size > 1 && has_word(command->options, "--hostfile");
    if (!is_in_job) TRY(note_named_files(cx, args));
    cx->on_notice = report_notice_once;
    return command->run(cx, args);
}

static Status dispatch(Ctx *cx, void *argument) {
    char **words = argument;
    if (!words[0]) return USAGE(cx, "missing command; see \"meshc --help\"");
    if (same_text(words[0], "--version")) {
        puts("meshc " MESHC_VERSION);
        return STATUS_OK;
    }
    bool help =
        same_text(words[0], "--help") || same_text(words[0], "-h") || same_text(words[0], "help");
    if (help && !words[1]) {
        print_help(&cx->arena);
        return STATUS_OK;
    }
    const Command *command;
    TRY(find_command(cx, words[help ? 1 : 0], &command));
    Args args = {.help = help};
    if (!help) TRY(parse_args(cx, command, words + 1, &args));
    if (!args.help) return check_and_run(cx, command, &args);
    if (!command->summary)
        return USAGE(cx, "\"%s\" is for meshc's own use, and has no help; see \"meshc --help\"",
                     command->name);
    print_command_help(command);
    return STATUS_OK;
}

/* If one is closed, the next file to be opened would get its number, and so our output. */
static void fill_standard_descriptors(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDONLY);
}

int main(int argc, char **argv) {
    signal(SIGXFSZ, SIG_IGN); /* A file past the user's limit is an error like a full disk. */
    fill_standard_descriptors();
    static Ctx cx;
    ctx_init(&cx);
    cx.on_notice = report_notice_once;
    if (terminal_open()) cx.on_progress = show_progress;
    Status status = ctx_guard(&cx, dispatch, argv + (argc > 0));
    if (status == STATUS_OK) status = flush_output(&cx);
    /* Every task of a job finds the same wrong usage. Only rank 0 reports it. The others exit with
     * 0, or the launcher could kill rank 0 before it has printed the error. */
    if (status == STATUS_USAGE && launcher_task().rank > 0) status = STATUS_OK;
    if (status != STATUS_OK) report_error(&cx);
    terminal_status("");
    ctx_destroy(&cx);
    return (int)status;
}
