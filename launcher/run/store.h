/* A rank's weights, and the other constants that its runs use. All the programs of a session
 * share them: a constant is read and packed once, and stays while any program refers to it. */
#pragma once

#include "bind/program.h"

enum { STORE_BUCKETS = 4096 };

/* Zero is an empty store. It is empty again once all references to it have ended. */
typedef struct {
    struct StoreEntry *buckets[STORE_BUCKETS]; /* By key. */
    int64_t bytes;                             /* Of the constants that it holds. */
} Store;

/* One program's references to the store's constants. */
typedef struct WeightRefs WeightRefs;

/* Refers to those of the program's constants that the store has. They end with `a`. */
WeightRefs *weight_refs_new(Arena *a, Store *store, const RankProgram *program);

int64_t weight_refs_missing_bytes(const WeightRefs *refs);

/* Reads and makes the missing ones. */
Status weight_refs_fill(WeightRefs *refs, int threads);

/* Whether that failed in a kernel, rather than for memory or a file. */
bool weight_refs_met_data_error(const WeightRefs *refs);

/* Of a stored buffer, after weight_refs_fill. */
char *weight_refs_address(const WeightRefs *refs, const Buffer *buffer);
