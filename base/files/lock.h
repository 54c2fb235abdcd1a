/* Keeps two commands from writing the same thing at once.
 *
 * A lock is a hidden file that the kernel locks, so it also works between hosts that share a file
 * system. It is held until `a` or the process ends, and the file that a killed process leaves
 * behind blocks nothing. `option` is the command-line option that gave the path. */
#pragma once

#include "base/context.h"

/* Refuses if another command has locked this folder for the same option. Waits a few seconds
 * first, since that one may be just about to end. */
Status lock_folder(Arena *a, const char *folder, const char *option);

/* The same for a file that is yet to be written. A pipe or device is not locked. */
Status lock_file(Arena *a, const char *path, const char *option);
