/* How unequal ranks divide the work, and whether the job would be faster without some of them. */
#pragma once

#include "driver/model/compile.h"

typedef struct {
    int host;
    double speed;         /* On this model, as a part of all ranks' speeds together. */
    double work;          /* Its part of all ranks' arithmetic. */
    int64_t memory_limit; /* 0 for none. */
} RankShare;

typedef VEC(RankShare) RankShares;

/* Whether the ranks differ, or a mesh states shares. */
bool has_unequal_shares(const Module *lowered, const LowerOptions *options);

/* By rank. */
RankShares list_rank_shares(Arena *a, const Lowering *typed, const Module *lowered);

typedef struct {
    IntVec hosts, ranks; /* Those to leave out. None if that would not help. */
    Strategy split;      /* Of the others. */
    double predicted_ms;
    double all_ms; /* With every host. */
} FewerHosts;

/* Tries the slowest few kinds of host: without one of the kind, without all of it, and without all
 * that are no faster. The rest must have the memory. `typed` has an open split. */
Status find_hosts_to_leave_out(const Lowering *typed, double all_ms, FewerHosts *out);
