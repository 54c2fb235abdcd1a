/* The files that a command line names, for base/files/overwrite.h. */
#pragma once

#include "cli/options.h"

/* Refuses an output that is one of the named inputs. From then on, so is the reading of any other
 * file that an output would replace, such as a model's external weights. */
Status note_named_files(Ctx *cx, const Args *args);
