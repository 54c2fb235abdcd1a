/* The texts that the user typed, kept so that a message can quote its line.
 *
 * Only a text that a reader was given is ever quoted: no file is opened for it. So it works for
 * a pipe, and a place that a plan or a model claims cannot reveal another file. */
#pragma once

#include "base/context.h"

/* `text` is UTF-8 whose lines end in "\n". It must live as long as `a`, and is forgotten when `a`
 * is reset. */
void source_remember(Arena *a, const char *path, const char *text, size_t length);

void source_forget_all(Ctx *cx);

/* If cx->message starts with a line of a remembered text, appends that line and a caret. The
 * message may have come from another context or rank. Allocates from no arena. */
void source_quote(Ctx *cx);
