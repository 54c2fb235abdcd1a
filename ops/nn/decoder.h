/* What others need to know of the ops on pages. */
#pragma once

#include "ir/ir.h"

/* For the cost model, which does not know the sequences. */
enum { USUAL_CONTEXT = 256 };

/* Their operands and results are [batch, tokens, heads, size]. */
enum { PAGED_HEADS_AXIS = 2 };

/* Of the op's share of the pool, on a rank whose key-value heads begin with `first_head`. */
const char *page_share_name(Arena *a, const Node *attention, int64_t first_head);
