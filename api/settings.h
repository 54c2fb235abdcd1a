/* The options of meshc_open. */
#pragma once

#include "lowering/options.h"

/* Zero stands for an option that was left out. */
typedef struct {
    LowerOptions lowering;
    const char *mesh, *save_mesh, *tuning;
    double peer_timeout;
    TileSpecs tiles;
    StringVec words; /* Each option with its value, as one word. */
} Settings;

/* `words` end with NULL, or are NULL. The result lives in `cx`. */
Status settings_parse(Ctx *cx, const char *const *words, Settings *out);
