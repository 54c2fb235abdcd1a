/* Appends one program to another, joined by names. */
#pragma once

#include "ir/ir.h"

/* A source module that grows. Start one as `Joined j = {first}`. */
typedef struct {
    Module *module;
    Map outputs; /* Of every graph so far, by name; a later one hides an earlier. */
    StringVec output_names;
} Joined;

/* Each input of `next` takes the output of its name, or else the module's input of its name, or
 * else becomes one. The module's outputs become those of `next`, which must take at least one of
 * the earlier ones. `next` is used up, and its arena must last as long as the module. */
Status module_append(Joined *j, Module *next);
