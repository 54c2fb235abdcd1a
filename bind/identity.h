/* Keys that say what a constant holds, so that lowerings of one model can share it. Equal keys
 * mean equal bytes, on one rank and for one Target. */
#pragma once

#include "bind/program.h"
#include "ops/call.h"

/* Of all that job `index` of the call depends on, but for its operands' contents. `node_key` starts
 * as zero, and keeps what the call's jobs have in common. */
Key job_key(const Call *c, int index, int device, Key *node_key);

/* By buffer id. Zero for buffers that are not constants. */
const Key *constant_keys(Arena *a, const RankProgram *p);
