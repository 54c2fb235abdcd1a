/* Reads a mesh program from its file. */
#pragma once

#include "ir/ir.h"

/* Gives a verified module in cx->arena. The text may be UTF-8 or UTF-16, with either kind of line
 * end. File-backed tensors must lie in the program's folder; without an offset they are `.npy`
 * files. Call under a ctx_guard. */
Status meshir_load(Ctx *cx, const char *path, Module **out);
