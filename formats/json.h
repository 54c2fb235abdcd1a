/* Users' names in JSON. */
#pragma once

#include "base/arena.h"

/* The name as the UTF-8 that JSON needs. */
const char *json_safe(Arena *a, const char *name);

/* The same as a JSON string, with its quotes. */
const char *json_quoted(Arena *a, const char *name);
