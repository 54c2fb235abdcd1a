/* What crosses between the ranks of a lowered program. */
#pragma once

#include "bind/steps.h"

enum { TRIPS_UNKNOWN = -1 };

/* All the transfers of one value between two meshes, one for each micro-batch; or all the DMAs of
 * one op of a manual region. */
typedef struct {
    const char *key, *kind;
    const Type *type;        /* Of the first of them. */
    const Layout *from, *to; /* For DMAs they only name the mesh. */
    int count;
    int64_t bytes, messages; /* In a loop, per trip. */
    bool per_trip;
    int64_t trips;          /* Of all the loops round it together; 1 outside any. */
    int64_t sweeps;         /* How many of the program's trips make one of those; or 0. */
    StringVec gathered_for; /* The ops that need whole what was split. */
} TransferSummary;

enum { MAX_RANK_GROUPS = 32 };

typedef struct {
    VEC(TransferSummary) transfers;
    int64_t *messages_sent; /* By rank, in all of those. */
    /* Between groups of consecutive ranks, which are single ranks unless there are too many. */
    int n, group_size;
    double *bytes; /* [from * n + to] */
} Traffic;

Traffic count_transfers(Arena *a, const ModuleIndex *index);

/* Adds the DMAs of a manual region, as far as they follow from device ids and constants. Sets
 * `doubt` as check_manual does. */
Status count_dmas(Arena *a, const Module *lowered, const Node *per_device, Traffic *traffic,
                  const char **doubt);

/* Of one run, in which a loop of unknown length makes one trip. */
double total_bytes(const Traffic *traffic);
