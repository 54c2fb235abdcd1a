/* What a session needs to know of paged_attention. */
#pragma once

#include "ir/ir.h"

/* Of the op's share of the pool, on a rank whose key-value heads begin with `first_head`. */
const char *page_share_name(Arena *a, const Node *attention, int64_t first_head);
