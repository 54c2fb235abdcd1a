/* Tries splits on a typed module, by lowering a copy under each. */
#pragma once

#include "lowering/pipeline.h"

typedef struct {
    Strategy split;
    int microbatches; /* As asked for; 0 leaves it to the compiler. */
    IntVec shares;    /* Of the ranks; see shares.h. */
    int chosen_microbatches;
    double predicted_ms;
    int64_t peak_bytes; /* Of the fullest rank; 0 if it was not worked out. */
    /* The rank that is furthest above its limit, or least below it, and by how much it is above. */
    int tightest_rank;
    int64_t excess_bytes;
    const int64_t *rank_peaks; /* By rank. Only until the meter's arena is reset. */
    const Lowering *lowering;  /* The finished one, if choose_split had to make it. */
} Candidate;

typedef VEC(Candidate) Candidates;

/* Sets the candidate's memory. That takes the binder, a layer above this. */
typedef Status MemoryMeter(Arena *a, const Module *lowered, const LowerOptions *options,
                           Candidate *c);

/* Lowers a copy of `source` as far as no split matters. */
Status lower_until_split(Ctx *cx, const Module *source, const LowerOptions *options, Shapes shapes,
                         Lowering *out);

/* Lowers a copy, which lives in `a`, as the candidate says. Sets what is predicted of that. */
Status lower_candidate(Arena *a, const Lowering *typed, Form goal, Candidate *c,
                       const Lowering **out);

/* The same module, under a request for another number of ranks. */
Lowering on_ranks(const Lowering *typed, int n_ranks);

/* The splits that its placement leaves open. */
Candidates list_splits(const Lowering *typed);

/* The factors in which two splits differ. */
int count_differences(Strategy a, Strategy b);

enum { MAX_RANKS_ALL_TRIED = 32 };

/* Those of list_splits, with their predicted times, the fastest first. On more ranks than the
 * above, only those on the way to one that none of its neighbours beats. */
Status rank_splits(const Lowering *typed, Candidates *out);

/* The least time of the same search, or the first below `enough_ms`. Its way starts at `near`: a
 * good split for half or twice the ranks. */
Status find_best_time(const Lowering *typed, const Strategy *near, double enough_ms, double *ms);

/* Sets the candidate's peak_bytes. */
Status measure_memory(const Lowering *typed, MemoryMeter *meter, Candidate *c);

/* The fastest candidate within every rank's limit, or one nearly as fast that needs far less
 * memory. Unless the placement has shares, those of
 * unequal ranks are changed to that end. If there is none, `*fits` is false, and `out` is
 * the one that comes nearest. `compared` is like the list of rank_splits, or empty if there was no
 * choice. */
Status choose_split(const Lowering *typed, MemoryMeter *meter, Candidate *out, bool *fits,
                    Candidates *compared);
