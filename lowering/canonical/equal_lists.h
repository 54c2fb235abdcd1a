/* Exporters write a Constant for each axis and index, which makes up to half of a model's nodes.
 * What is lowered again and again has one for all those that are equal. */
#pragma once

#include "lowering/options.h"

/* If `v` is such a short list of integers: the slot in `lists` that equal ones share. Else NULL. */
void **slot_of_list(Arena *a, Map *lists, const Value *v);

/* A copy of a source module in `a`; or the module itself, if the options may name its constants. */
Module *with_lists_merged(Arena *a, Module *source, const LowerOptions *options);
