/* Looks for a number of ranks on which a model fits its memory limit, for a refusal to name. */
#pragma once

#include "lowering/search/search.h"

enum { MAX_SUGGESTED_RANKS = 1024 };

typedef struct {
    int fitting;      /* 0 if none was found. */
    bool is_smallest; /* Else fewer may fit too. */
    int searched_to;  /* Less than MAX_SUGGESTED_RANKS if time ran out before that. */
} RankCount;

/* Gives up after a few seconds. */
Status fewest_ranks_that_fit(const Lowering *typed, MemoryMeter *meter, RankCount *out);
