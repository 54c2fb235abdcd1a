/* The part of the search that keeps each rank within its memory limit. A candidate that fits comes
 * back with its lowering. */
#pragma once

#include "lowering/search/search.h"

/* Of all weights, as the model stores them. */
double stored_bytes(const Module *m);

/* So that no candidate need be measured. */
bool surely_fits(const Lowering *typed);

/* Measures the candidate. Its shares change only to leave room for a cache of keys and values. */
Status fit_as_it_is(const Lowering *typed, MemoryMeter *meter, Candidate *c);

/* The first of `list` that fits; or else the one that comes nearest. If none
 * fits as it is, other shares or smaller micro-batches may. Equal shares come last, so that what
 * fits on equal ranks also fits where some are faster. */
Status fit_memory(const Lowering *typed, MemoryMeter *meter, Candidates list, Candidate *best);
