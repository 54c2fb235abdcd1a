/* The commands, and what the help and the manual page say of the program as a whole. */
#pragma once

#include "cli/options.h"

#define PROGRAM_SUMMARY                                                                            \
    "Runs one tensor graph across MPI ranks. MODEL is an .onnx, .gguf, .meshir or .plan file,\n"   \
    "or a Hugging Face folder."
#define PROGRAM_EXAMPLE "meshc run model.onnx -n 4 --inputs batch.npz --output-dir out"
#define EXIT_STATUSES                                                                              \
    "0 done, 1 input refused, 2 wrong usage, 3 failed while running,\n"                            \
    "4 \"check\" found a difference."

typedef VEC(const Command *) Commands;

/* All but the hidden ones, in the order of the help. */
Commands listed_commands(Arena *a);

/* Finds hidden ones too. NULL if there is none. */
const Command *command_named(const char *name);
