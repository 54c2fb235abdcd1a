/* What `meshc explain --json` prints. */
#pragma once

#include <jansson.h>

#include "driver/explain/explain.h"

/* The attributes of a manual region that are reported, under the same names. */
extern const char *const analysis_keys[2];

/* NULL without memory. */
json_t *explanation_json(Arena *a, const Compiled *compiled, const Explanation *e);
