/* Moves work from ranks that are over their memory limits to those that have room.
 *
 * A rank's memory is known only once a program is lowered, and it grows in steps, such as a head or
 * a layer. So the caller lowers, measures and asks again, a few times. */
#pragma once

#include "lowering/options.h"

typedef struct ShareFitting ShareFitting;

/* `shares` are those that the ranks would get with enough memory. `fill` is the part of its limit
 * up to which a rank should be filled, if the others can take the rest. */
ShareFitting *share_fitting_new(Arena *a, const LowerOptions *options, IntVec shares, double fill);

/* Takes the ranks' peaks under the latest shares, and gives the next to try. They are empty if the
 * latest fit, or if no others are likely to. */
IntVec share_fitting_next(ShareFitting *f, const int64_t *peak_bytes);
