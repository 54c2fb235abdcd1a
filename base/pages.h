/* Memory for large tensors. */
#pragma once

#include "base/arena.h"

/* As arena_try_bulk, for memory that will all be used. A large block asks for huge pages, which
 * spare the TLB, and which another rank's copy from it pins far faster. */
void *arena_try_pages(Arena *a, size_t bytes);
