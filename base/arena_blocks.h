/* What an arena and its children have allocated. Both take time by the number of their blocks. */
#pragma once

#include "base/arena.h"

int64_t arena_bytes(const Arena *a);

bool arena_holds(const Arena *a, const void *address);
