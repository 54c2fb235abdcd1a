/* A folder under TMPDIR that only this user can enter. */
#pragma once

#include "base/arena.h"

/* Its name starts with `stem`. It goes with `a`, and so does all that is in it. NULL on failure,
 * with errno set. */
const char *make_private_folder(Arena *a, const char *stem);

/* Removes this user's folders that were made with `stem`. Returns whether there were any. */
bool remove_private_folders(const char *stem);
