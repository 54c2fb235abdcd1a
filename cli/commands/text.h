/* The commands on text, which the Python package carries out. */
#pragma once

#include "cli/options.h"

#define POOLING_OPTIONS "--pooling --normalize --max-length "

/* Replaces this process by the package's program meshc-text, which gets the command's words. */
Status run_in_python(Ctx *cx, const Args *args);
