/* The words for shares that the text and the page of `meshc explain` have in common. None of them
 * comes from the model, so they are safe in HTML. */
#pragma once

#include "driver/explain/shares.h"

/* " shares [2, 1]", or nothing if they are equal. A long list is cut short. */
const char *dim_shares_text(Arena *a, const MeshDim *dim);

/* Neighbouring ranks whose figures read the same. */
typedef struct {
    const RankShare *first;
    const char *ranks, *hosts, *speed, *work, *memory_limit;
} ShareRow;

typedef VEC(ShareRow) ShareRows;

ShareRows share_rows(Arena *a, RankShares shares);

const char *fewer_hosts_text(Arena *a, const FewerHosts *f);
