/* Turns reports of progress into the terminal's status line. */
#pragma once

#include "base/context.h"

/* For Ctx.on_progress. Work is shown once it has lasted a moment, and until it ends. */
void show_progress(void *user, const Progress *progress);
