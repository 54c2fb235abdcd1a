/* The hidden command with which the build writes the manual page and the shells' completions.
 * They come from the tables that the help comes from, so they cannot drift from the program. */
#include <stdio.h>

#include "cli/commands.h"

typedef enum { TAKES_NOTHING, TAKES_FILE, TAKES_FOLDER, TAKES_CHOICE, TAKES_TEXT } ValueKind;

/* Derived from the value's name in the help. */
static ValueKind value_kind(const Option *o) {
    if (!o->value) return TAKES_NOTHING;
    if (strstr(o->value, "FILE")) return TAKES_FILE;
    if (same_text(o->value, "DIR")) return TAKES_FOLDER;
    return strchr(o->value, '|') ? TAKES_CHOICE : TAKES_TEXT;
}

/* Prints `text` with `escape` before each of the `special` characters. */
static void put_escaped(const char *text, const char *special, const char *escape) {
    for (; *text; text++) printf("%s%c", strchr(special, *text) ? escape : "", *text);
}

static void put_choices(const Option *o) {
    for (const char *c = o->value; *c; c++) putchar(*c == '|' ? ' ' : *c);
}

/* ---- The manual page */

static void put_roff(const char *before, const char *text, const char *after) {
    fputs(before, stdout);
    put_escaped(text, "-\\", "\\");
    fputs(after, stdout);
}

static void print_command_section(Arena *a, const Command *c) {
    printf(".SS meshc %s%s%s [OPTIONS]\n", c->name, c->operand ? " " : "",
           c->operand ? c->operand : "");
    put_roff("\\&", c->summary, ".\n");
    Options options = command_options(a, c);
    for (int i = 0; i < options.n; i++) {
        const Option *o = options.at[i];
        put_roff(".TP\n\\fB", o->name, "\\fR");
        if (o->value) put_roff(" \\fI", o->value, "\\fR");
        put_roff("\n\\&", o->help, "\n");
    }
}

static void print_manual(Arena *a, Commands commands) {
    puts(".TH MESHC 1 \"\" \"meshc " MESHC_VERSION "\" \"User Commands\"\n"
         ".SH NAME\nmeshc \\- run one tensor graph across MPI ranks\n"
         ".SH SYNOPSIS\n\\fBmeshc\\fR \\fICOMMAND\\fR [\\fIMODEL\\fR] [\\fIOPTIONS\\fR]\n"
         ".br\n\\fBmeshc\\fR [\\fICOMMAND\\fR] \\fB\\-\\-help\\fR\n"
         ".br\n\\fBmeshc \\-\\-version\\fR");
    put_roff(".SH DESCRIPTION\n", PROGRAM_SUMMARY, "\n.SH COMMANDS\n");
    for (int i = 0; i < commands.n; i++) print_command_section(a, commands.at[i]);
    put_roff(".SH EXIT STATUS\n", EXIT_STATUSES, "\n");
    put_roff(".SH EXAMPLE\n", PROGRAM_EXAMPLE, "\n");
    puts(".SH SEE ALSO\n.BR mpirun (1),\nand the pages in\n.I share/doc/meshc");
}

/* ---- Completion */

static void print_bash_case(const Command *c, const Option *o) {
    ValueKind kind = value_kind(o);
    if (kind == TAKES_NOTHING) return;
    printf("    '%s %s') ", c->name, o->name);
    if (kind == TAKES_FILE) fputs("compopt -o default", stdout);
    if (kind == TAKES_FOLDER) fputs("compopt -o dirnames", stdout);
    if (kind == TAKES_CHOICE) {
        fputs("words='", stdout);
        put_choices(o);
        putchar('\'');
    }
    puts(" ;;");
}

static void print_bash(Arena *a, Commands commands) {
    puts("_meshc() {\n"
         "    local word=$2 before=$3 words=\n"
         "    # The shell makes a word of each `=`, as in --mesh=FILE and --input NAME=FILE.\n"
         "    local at=$COMP_CWORD\n"
         "    [[ ${COMP_WORDS[at]} != = ]] || at=$((at + 1))\n"
         "    while ((at > 3)) && [[ ${COMP_WORDS[at - 1]} == = ]]; do\n"
         "        before=${COMP_WORDS[at - 2]}\n"
         "        [[ $before != -* ]] || break\n"
         "        at=$((at - 2)) before=${COMP_WORDS[at - 1]}\n"
         "    done\n"
         "    local name=${COMP_WORDS[1]}\n"
         "    ((COMP_CWORD > 1)) || name=help\n"
         "    case \"$name $before\" in");
    fputs("    'help '*) words='--help --version", stdout);
    for (int i = 0; i < commands.n; i++) printf(" %s", commands.at[i]->name);
    puts("' ;;");
    for (int i = 0; i < commands.n; i++) {
        const Command *c = commands.at[i];
        Options options = command_options(a, c);
        for (int k = 0; k < options.n; k++) print_bash_case(c, options.at[k]);
        printf("    '%s '*) [[ $word == -* ]] && words='--help", c->name);
        for (int k = 0; k < options.n; k++) printf(" %s", options.at[k]->name);
        puts("' || compopt -o default ;;");
    }
    puts("    esac\n"
         "    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$word\")\n"
         "}\n"
         "complete -F _meshc meshc");
}

/* Within double quotes, and in a specification of _arguments. */
static void put_zsh(const char *text) { put_escaped(text, "\"$`\\[]:", "\\"); }

static void print_zsh_value(const Option *o) {
    ValueKind kind = value_kind(o);
    putchar(':');
    put_zsh(o->value);
    putchar(':');
    if (kind == TAKES_FILE)
        fputs(strchr(o->value, '=') ? "{compset -P '*='; _files}" : "_files", stdout);
    if (kind == TAKES_FOLDER) fputs("_files -/", stdout);
    if (kind == TAKES_CHOICE) {
        putchar('(');
        put_choices(o);
        putchar(')');
    }
}

static void print_zsh_option(const Option *o) {
    printf(" \\\n        \"*%s%s[", o->name, !o->value ? "" : o->name[1] == '-' ? "=" : "+");
    put_zsh(o->help);
    putchar(']');
    if (o->value) print_zsh_value(o);
    putchar('"');
}

static void print_zsh(Arena *a, Commands commands) {
    puts("#compdef meshc\n"
         "if ((CURRENT == 2)); then\n"
         "    local -a names=(");
    for (int i = 0; i < commands.n; i++) {
        printf("        \"%s:", commands.at[i]->name);
        put_zsh(commands.at[i]->summary);
        puts("\"");
    }
    puts("    )\n"
         "    _describe command names\n"
         "    return\n"
         "fi\n"
         "shift words\n"
         "((CURRENT--))\n"
         "case $words[1] in");
    for (int i = 0; i < commands.n; i++) {
        printf("%s)\n    _arguments --help '*:file:_files'", commands.at[i]->name);
        Options options = command_options(a, commands.at[i]);
        for (int k = 0; k < options.n; k++) print_zsh_option(options.at[k]);
        puts("\n    ;;");
    }
    puts("esac");
}

static Status run(Ctx *cx, const Args *args) {
    static const struct {
        const char *name;
        void (*print)(Arena *, Commands);
    } forms[] = {{"man", print_manual}, {"bash", print_bash}, {"zsh", print_zsh}};
    for (int i = 0; i < COUNT_OF(forms); i++)
        if (args->operand && same_text(args->operand, forms[i].name)) {
            forms[i].print(&cx->arena, listed_commands(&cx->arena));
            return STATUS_OK;
        }
    return USAGE(cx, "\"describe\" is for meshc's own build, and takes man, bash or zsh");
}

DEFINE_COMMAND(describe, .operand = "[FORM]", .options = "");
