/* Chooses among splits whose predicted times are too close to decide. */
#pragma once

#include "lowering/search/search.h"

/* Moves a candidate to the front of `list`, which is sorted, if it is nearly as fast as the first
 * and divides the batch more ways among unequal ranks. Then one within the same margin that needs
 * far less memory: it has fewer weights to read, so it also suits smaller inputs. */
Status settle_near_ties(const Lowering *typed, MemoryMeter *meter, Candidates list);
