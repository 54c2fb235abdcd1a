/* What a stored run was started with, and a resumed one must share. */
#pragma once

#include "base/arena.h"

typedef struct {
    const char *key, *value;
} Setting;

typedef VEC(Setting) Settings;
