#include "cli/commands.h"

#define COMMAND(name) extern const Command name##_command;
#include "cli/commands.def"
#undef COMMAND

static const Command *const commands[] = {
#define COMMAND(name) &name##_command,
#include "cli/commands.def"
#undef COMMAND
};

Commands listed_commands(Arena *a) {
    Commands listed = {0};
    for (int i = 0; i < COUNT_OF(commands); i++)
        if (commands[i]->summary) PUSH(a, &listed, commands[i]);
    return listed;
}

const Command *command_named(const char *name) {
    for (int i = 0; i < COUNT_OF(commands); i++)
        if (same_text(commands[i]->name, name)) return commands[i];
    return NULL;
}
